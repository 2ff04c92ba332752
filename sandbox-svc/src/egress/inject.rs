//! Puts secrets into a request, and keeps them out of its reply: many servers quote a key that they
//! refuse, and some echo every header.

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

use super::{
    relay::Body,
    secrets::{Secret, Unsealed},
};

/// Replaces the placeholders in `headers` with their secrets. Returns the redactor for the reply.
pub(super) fn inject(headers: &mut HeaderMap, secrets: &[Arc<Secret>]) -> Redactor {
    let unsealed =
        secrets.iter().filter_map(|secret| Some((secret.placeholder(), secret.unsealed.as_ref()?)));
    fill(headers, unsealed)
}

fn fill<'a>(headers: &mut HeaderMap, secrets: impl Iterator<Item = (String, &'a Unsealed)>) -> Redactor {
    let mut hidden = Vec::new();
    for (placeholder, secret) in secrets {
        hidden.extend(spellings(&secret.value));
        let http::header::Entry::Occupied(mut values) = headers.entry(&secret.header) else { continue };
        for value in values.iter_mut() {
            let Ok(text) = value.to_str() else { continue };
            let credentials =
                basic_credentials(text).filter(|credentials| credentials.contains(&placeholder));
            let filled = match credentials {
                Some(credentials) => {
                    let encoded =
                        BASE64_STANDARD.encode(credentials.replacen(&placeholder, &secret.value, 1));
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
    Redactor { hidden, ..Redactor::default() }
}

/// Decodes the `USER:PASSWORD` in a header of HTTP's Basic scheme.
fn basic_credentials(header: &str) -> Option<String> {
    let (scheme, encoded) = header.split_at_checked(6)?;
    if !scheme.eq_ignore_ascii_case("basic ") {
        return None;
    }
    let decoded = BASE64_STANDARD.decode(encoded.trim()).ok()?;
    String::from_utf8(decoded).ok()
}

/// The value as it is, and as JSON and URLs would quote it.
fn spellings(value: &str) -> BTreeSet<String> {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    let json = value.replace('\\', r"\\").replace('"', r#"\""#);
    [value.into(), json.replace('/', r"\/"), json, utf8_percent_encode(value, RESERVED).to_string()].into()
}

/// Overwrites secrets with stars, so that lengths stay true.
#[derive(Default)]
pub(super) struct Redactor {
    hidden: Vec<String>,
    /// The end of the bytes so far, if it could be the start of a secret.
    held: Vec<u8>,
    /// The bytes of `held` as they arrived, without stars. One secret may be part of another, which stars
    /// would hide from the search.
    held_original: Vec<u8>,
}

impl Redactor {
    /// Redacts a reply's headers and body. Returns `None` for a compressed reply, which cannot be
    /// searched.
    pub(super) fn redact_response(self, response: Response<Body>) -> Option<Response<Body>> {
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
            self.redact(value.as_bytes(), &mut bytes);
            *value = HeaderValue::from_bytes(&bytes).ok()?;
        }
        let pieces = stream::try_unfold(Some((self, body.into_data_stream())), async |state| {
            let Some((mut redactor, mut body)) = state else { return Ok(None) };
            Ok(Some(match body.try_next().await? {
                Some(data) => (redactor.pass(&data), Some((redactor, body))),
                None => (redactor.held.into(), None),
            }))
        });
        Some(Response::from_parts(head, StreamBody::new(pieces.map_ok(Frame::data)).boxed_unsync()))
    }

    /// Puts stars in `copy` wherever `original` has a secret.
    fn redact(&self, original: &[u8], copy: &mut [u8]) {
        for secret in &self.hidden {
            for start in memmem::find_iter(original, secret) {
                // The search skips matches that overlap this one, as in a secret that repeats itself.
                let near = &original[start..original.len().min(start + 2 * secret.len() - 1)];
                let last = memmem::rfind(near, secret.as_bytes()).unwrap_or(0);
                copy[start..start + last + secret.len()].fill(b'*');
            }
        }
    }

    /// Redacts one piece of the body. It holds back whatever could be the start of any secret: holding
    /// only true starts would let a sandbox guess one by the character. A line end holds nothing, so
    /// events are not delayed.
    fn pass(&mut self, data: &[u8]) -> Bytes {
        let original = [self.held_original.as_slice(), data].concat();
        let mut bytes = [self.held.as_slice(), data].concat();
        self.redact(&original, &mut bytes);
        let longest = self.hidden.iter().map(String::len).max().unwrap_or(0);
        let printable = bytes.iter().rev().take(longest).take_while(|byte| matches!(byte, b' '..=b'~'));
        let start = bytes.len() - printable.count();
        self.held = bytes.split_off(start);
        self.held_original = original[start..].to_vec();
        bytes.into()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use http::header::AUTHORIZATION;

    use super::*;
    use crate::domain::Destination;

    #[test]
    fn what_is_held_back_tells_nothing_of_the_secret() {
        let passed = |guess: &str| {
            Redactor { hidden: vec!["plum-pie".into()], ..Redactor::default() }.pass(guess.as_bytes())
        };
        assert_eq!(passed("is it really plu"), passed("is it really pla"));
        assert_eq!(Vec::from_iter(spellings("a/b+")), ["a%2Fb%2B", "a/b+", r"a\/b+"]);
    }

    #[test]
    fn a_secret_is_blanked_wherever_the_pieces_break() {
        for size in 1..30 {
            let mut redactor = Redactor { hidden: vec!["sk-sk-plum".into()], ..Redactor::default() };
            let mut passed: Vec<u8> = b"a sk-sk-sk-plum, sk-sk-plum\n\n"
                .chunks(size)
                .flat_map(|piece| redactor.pass(piece))
                .collect();
            assert!(redactor.held.is_empty());
            passed.extend(redactor.pass(b"sk-s").into_iter().chain(redactor.held));
            assert_eq!(str::from_utf8(&passed).unwrap(), "a sk-**********, **********\n\nsk-s");
        }
    }

    /// The secrets' placeholders are `<0>`, `<1>` and so on.
    fn filled(headers: &mut HeaderMap, values: &[&str]) -> Redactor {
        let destination = Destination::new("a.test", 443).unwrap();
        let unsealed = |value: &&str| Unsealed {
            destination: destination.clone(),
            header: AUTHORIZATION,
            value: (*value).into(),
        };
        let secrets: Vec<_> = values.iter().map(unsealed).collect();
        fill(headers, secrets.iter().enumerate().map(|(index, secret)| (format!("<{index}>"), secret)))
    }

    fn redacted(redactor: Redactor, pieces: Vec<&[u8]>) -> Vec<u8> {
        let frames: Vec<_> =
            pieces.into_iter().map(|piece| Ok(Frame::data(Bytes::copy_from_slice(piece)))).collect();
        let reply = redactor
            .redact_response(Response::new(StreamBody::new(stream::iter(frames)).boxed_unsync()))
            .unwrap();
        reply.into_body().collect().now_or_never().unwrap().unwrap().to_bytes().into()
    }

    #[test]
    fn secrets_that_overlap_are_blanked_whole() {
        for (secrets, reply) in [
            (["sk-plum-1", "sk-plum-1-and-pear"], "sk-plum-1-and-pear"),
            (["sk-plum-1-and-pear", "and-pear-tree"], "sk-plum-1-and-pear-tree"),
            (["abababab", "abababab"], "ababababab"),
        ] {
            for size in [1, 9, 99] {
                let pieces = reply.as_bytes().chunks(size).collect();
                assert_eq!(
                    redacted(filled(&mut HeaderMap::new(), &secrets), pieces),
                    vec![b'*'; reply.len()]
                );
            }
        }
    }

    #[test]
    fn fuzz_secrets_in_requests_and_replies() {
        let values =
            ["sk-plum-1", "sk-plum-1-and-pear", "and-pear-tree", "abababab", r#"a/b+c"d\e f"#, "**star**"];
        let words = ["<0>", "<1>", "Basic ", "ab", "sk-plum-1", "-tree", " ", "=", "\n", "é"];
        berth_fuzz::run(1000, |rng| {
            let secrets = [*rng.pick(&values), *rng.pick(&values)];
            let basic = format!("basic {}", BASE64_STANDARD.encode(rng.mutate(b"user:<1>", &words)));
            let sample = *rng.pick(&["Bearer <0>", "<1>,<0>", &basic]);
            let Ok(value) = HeaderValue::from_bytes(&rng.mutate(sample.as_bytes(), &words)) else {
                return false;
            };
            let request =
                HeaderMap::from_iter([AUTHORIZATION, http::header::COOKIE].map(|name| (name, value.clone())));
            let mut sent = request.clone();
            let redactor = filled(&mut sent, &secrets);
            assert_eq!(sent[http::header::COOKIE], value);

            // The server quotes the header, and the secrets in each spelling.
            let mut quotes: Vec<_> =
                secrets.iter().flat_map(|secret| spellings(secret)).map(Vec::from).collect();
            quotes.push(sent[AUTHORIZATION].as_bytes().into());
            rng.rearrange(&mut quotes);
            let reply = quotes.join(*rng.pick(&[&b""[..], b"\n"]));
            let reply = rng.mutate(&reply, &words);
            let whole = redacted(redactor, vec![&reply]);
            let cut = redacted(filled(&mut request.clone(), &secrets), rng.pieces(&reply));
            assert_eq!(cut.escape_ascii().to_string(), whole.escape_ascii().to_string(), "{secrets:?}");
            assert_eq!(whole.len(), reply.len());
            assert!(whole.iter().zip(&reply).all(|(new, old)| new == old || *new == b'*'));
            for secret in secrets.map(str::as_bytes) {
                for (old, new) in reply.windows(secret.len()).zip(whole.windows(secret.len())) {
                    assert!(old != secret || new.iter().all(|byte| *byte == b'*'), "{}", new.escape_ascii());
                }
            }
            sent[AUTHORIZATION] != value
        });
    }
}
