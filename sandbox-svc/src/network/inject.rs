//! Putting secrets into a request, and keeping them out of its reply: many servers quote a key
//! that they refuse, and some echo every header.

use std::{collections::BTreeSet, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use http::{
    HeaderMap, HeaderValue, Response,
    header::{ACCEPT_ENCODING, CONTENT_ENCODING},
};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use memchr::memmem;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{relay::Body, secrets::Secret};

/// Returns what must not come back.
pub(super) fn inject(headers: &mut HeaderMap, secrets: &[Arc<Secret>]) -> Blanker {
    let mut hidden = Vec::new();
    for (placeholder, secret) in
        secrets.iter().filter_map(|secret| Some((secret.placeholder(), secret.usable.as_ref()?)))
    {
        hidden.extend(spellings(&secret.value));
        let http::header::Entry::Occupied(mut values) = headers.entry(&secret.header) else { continue };
        for value in values.iter_mut() {
            let Ok(text) = value.to_str() else { continue };
            let basic = text.get(..6).filter(|scheme| scheme.eq_ignore_ascii_case("basic "));
            let pair =
                basic.and_then(|_| String::from_utf8(BASE64_STANDARD.decode(text[6..].trim()).ok()?).ok());
            let filled = match pair.filter(|pair| pair.contains(&placeholder)) {
                Some(pair) => {
                    let encoded = BASE64_STANDARD.encode(pair.replacen(&placeholder, &secret.value, 1));
                    hidden.push(encoded.trim_end_matches('=').into());
                    format!("Basic {encoded}")
                }
                None => text.replacen(&placeholder, &secret.value, 1),
            };
            if let Ok(mut filled) = HeaderValue::try_from(filled) {
                filled.set_sensitive(true);
                *value = filled;
            }
        }
    }
    if !hidden.is_empty() {
        // A compressed reply could not be searched.
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
    // One secret may be part of another.
    hidden.sort_by_key(|value| std::cmp::Reverse(value.len()));
    Blanker { hidden, held: Vec::new() }
}

/// The value as it is, and as JSON and URLs would quote it.
fn spellings(value: &str) -> BTreeSet<String> {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    let json = value.replace('\\', r"\\").replace('"', r#"\""#);
    [value.into(), json.replace('/', r"\/"), json, utf8_percent_encode(value, RESERVED).to_string()].into()
}

/// Overwrites secrets with stars, so that lengths stay true.
pub(super) struct Blanker {
    hidden: Vec<String>,
    /// The end of the bytes so far, if it could be the start of a secret.
    held: Vec<u8>,
}

impl Blanker {
    /// `None` for a reply that cannot be searched.
    pub(super) fn clean(self, response: Response<Body>) -> Option<Response<Body>> {
        if self.hidden.is_empty() {
            return Some(response);
        }
        let (mut head, body) = response.into_parts();
        if head.headers.get_all(CONTENT_ENCODING).iter().any(|coding| coding != "identity") {
            return None;
        }
        head.extensions.clear();
        for value in head.headers.values_mut() {
            let mut bytes = value.as_bytes().to_vec();
            self.blank(&mut bytes);
            *value = HeaderValue::from_bytes(&bytes).ok()?;
        }
        let pieces = stream::try_unfold(Some((self, body.into_data_stream())), async |state| {
            let Some((mut this, mut body)) = state else { return Ok(None) };
            Ok(Some(match body.try_next().await? {
                Some(data) => (this.pass(&data), Some((this, body))),
                None => (this.held.into(), None),
            }))
        });
        Some(Response::from_parts(head, StreamBody::new(pieces.map_ok(Frame::data)).boxed_unsync()))
    }

    fn blank(&self, bytes: &mut [u8]) {
        for secret in &self.hidden {
            let starts: Vec<_> = memmem::find_iter(bytes, secret).collect();
            starts.into_iter().for_each(|start| bytes[start..start + secret.len()].fill(b'*'));
        }
    }

    /// Holds back whatever could be the start of any secret: holding only true starts would let a
    /// sandbox guess one by the character. A line end holds nothing, so events are not delayed.
    fn pass(&mut self, data: &[u8]) -> Bytes {
        let mut bytes = std::mem::take(&mut self.held);
        bytes.extend_from_slice(data);
        self.blank(&mut bytes);
        let longest = self.hidden.first().map_or(0, String::len);
        let printable = bytes.iter().rev().take(longest).take_while(|byte| matches!(byte, b' '..=b'~'));
        let start = bytes.len() - printable.count();
        self.held = bytes.split_off(start);
        bytes.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_held_back_tells_nothing_of_the_secret() {
        let passed = |guess: &str| {
            Blanker { hidden: vec!["plum-pie".into()], held: Vec::new() }.pass(guess.as_bytes())
        };
        assert_eq!(passed("is it really plu"), passed("is it really pla"));
        assert_eq!(Vec::from_iter(spellings("a/b+")), ["a%2Fb%2B", "a/b+", r"a\/b+"]);
    }

    #[test]
    fn a_secret_is_blanked_wherever_the_pieces_break() {
        for size in 1..30 {
            let mut blanker = Blanker { hidden: vec!["sk-sk-plum".into()], held: Vec::new() };
            let mut passed: Vec<u8> = b"a sk-sk-sk-plum, sk-sk-plum\n\n"
                .chunks(size)
                .flat_map(|piece| blanker.pass(piece))
                .collect();
            assert!(blanker.held.is_empty());
            passed.extend(blanker.pass(b"sk-s").into_iter().chain(blanker.held));
            assert_eq!(str::from_utf8(&passed).unwrap(), "a sk-**********, **********\n\nsk-s");
        }
    }
}
