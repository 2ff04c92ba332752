//! Gives read, grep and edit the same text for a file, whatever its encoding.
//!
//! A byte order mark decides. Otherwise the first bytes that are not ASCII do, wherever in the file they are, so
//! no operation has to read further than it would anyway.

use std::io::{self, BufRead, Read};

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Decoder, Encoding, GB18030, GBK, UTF_8, UTF_16BE, UTF_16LE};

use crate::limits::{KIB, SNIFF_BYTES};

const CHUNK_BYTES: usize = 64 * KIB;
/// This much, from the first byte that is not ASCII, decides the encoding.
const SAMPLE_BYTES: usize = 64 * KIB;
/// The detector also looks at this many bytes before that one.
const CONTEXT_BYTES: usize = 2;

/// Returns whether a file that starts with these bytes is not text.
pub(crate) fn is_binary(start: &[u8]) -> bool {
    let start = &start[..start.len().min(SNIFF_BYTES)];
    if utf16_of(start).is_some() {
        return false;
    }
    let nuls = memchr::memchr_iter(0, start).count();
    let is_control = |byte: &u8| matches!(byte, 1..=8 | 14..=25 | 28..=31);
    let has_controls = || nuls > start.len() / 16 || start.iter().any(is_control);
    nuls > (start.len() / 8).max(1) || (!is_utf8(start) && has_controls())
}

fn utf16_of(start: &[u8]) -> Option<&'static Encoding> {
    // The mark of UTF-32 begins with that of UTF-16.
    let (encoding, _) = Encoding::for_bom(start).filter(|_| !start.starts_with(b"\xff\xfe\0\0"))?;
    Some(encoding).filter(|&encoding| encoding != UTF_8)
}

/// UTF-8 with a few damaged bytes, as in a log, still counts, and so does a character that the sample's end has cut.
fn is_utf8(sample: &[u8]) -> bool {
    if str::from_utf8(sample).is_ok() {
        return true;
    }
    let (mut whole, mut damaged) = (0, 0);
    for chunk in sample.utf8_chunks() {
        whole += chunk.valid().bytes().filter(|&byte| byte >= 0xc0).count();
        damaged += usize::from(!chunk.invalid().is_empty());
    }
    whole >= 4 * damaged
}

/// A file's bytes as UTF-8. Damaged bytes in a file that is UTF-8 already are passed on as they are.
pub(crate) struct Text<R> {
    input: R,
    /// This is `None` for as long as the file has been ASCII.
    encoding: Option<&'static Encoding>,
    decoder: Option<Decoder>,
    is_guess: bool,
    /// The last bytes of the previous chunk, and `None` before the first.
    context: Option<Vec<u8>>,
    ready: Vec<u8>,
    taken: usize,
    has_ended: bool,
}

impl<R: Read> Text<R> {
    pub(crate) fn new(input: R) -> Self {
        Self {
            input,
            encoding: None,
            decoder: None,
            is_guess: false,
            context: None,
            ready: Vec::new(),
            taken: 0,
            has_ended: false,
        }
    }

    /// Returns the name of the encoding, if what has been read so far needed a guess.
    pub(crate) fn guess(&self) -> Option<String> {
        self.encoding.filter(|_| self.is_guess).map(|encoding| encoding.name().into())
    }

    fn fill_to(&mut self, length: usize) -> io::Result<()> {
        let wanted = length.saturating_sub(self.ready.len());
        if !self.has_ended {
            self.has_ended = self.input.by_ref().take(wanted as u64).read_to_end(&mut self.ready)? < wanted;
        }
        Ok(())
    }

    fn next_chunk(&mut self) -> io::Result<()> {
        self.ready.clear();
        self.taken = 0;
        self.fill_to(CHUNK_BYTES)?;
        if self.encoding.is_none() {
            self.choose_encoding()?;
        }
        if let Some(decoder) = &mut self.decoder {
            let room = decoder.max_utf8_buffer_length(self.ready.len()).unwrap_or_default();
            let mut text = String::with_capacity(room);
            let _ = decoder.decode_to_string(&self.ready, &mut text, self.has_ended);
            self.ready = text.into_bytes();
        }
        Ok(())
    }

    fn choose_encoding(&mut self) -> io::Result<()> {
        if self.context.is_none() {
            self.encoding =
                utf16_of(&self.ready).or(self.ready.starts_with(b"\xef\xbb\xbf").then_some(UTF_8));
        }
        let first = Encoding::ascii_valid_up_to(&self.ready);
        let before = [
            self.context.as_deref().unwrap_or_default(),
            &self.ready[first.saturating_sub(CONTEXT_BYTES)..first],
        ]
        .concat();
        let before = &before[before.len().saturating_sub(CONTEXT_BYTES)..];
        if self.encoding.is_none() && first < self.ready.len() {
            self.fill_to(first + SAMPLE_BYTES + 1)?;
            let is_rest = self.ready.len() <= first + SAMPLE_BYTES;
            let sample = &self.ready[first..self.ready.len().min(first + SAMPLE_BYTES)];
            self.is_guess = !is_utf8(without_cut_end(sample, is_rest));
            self.encoding = Some(if self.is_guess { guess(before, sample, is_rest) } else { UTF_8 });
        }
        self.context = Some(before.into());
        self.decoder =
            self.encoding.filter(|&found| found != UTF_8).map(Encoding::new_decoder_with_bom_removal);
        Ok(())
    }
}

fn without_cut_end(sample: &[u8], is_rest: bool) -> &[u8] {
    match str::from_utf8(sample) {
        Err(error) if !is_rest && error.error_len().is_none() => &sample[..error.valid_up_to()],
        _ => sample,
    }
}

fn guess(before: &[u8], sample: &[u8], is_rest: bool) -> &'static Encoding {
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(before, false);
    detector.feed(sample, is_rest);
    detector.guess(None, Utf8Detection::Deny)
}

impl<R: Read> BufRead for Text<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.taken == self.ready.len() && !self.has_ended {
            self.next_chunk()?;
        }
        Ok(&self.ready[self.taken..])
    }

    fn consume(&mut self, count: usize) {
        self.taken += count;
    }
}

impl<R: Read> Read for Text<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

/// Returns all the text of a file that is held in memory, as a read gives it but with its own line ends.
pub fn text_of(bytes: &[u8]) -> String {
    let mut text = Vec::new();
    // Reading from memory cannot fail.
    let _ = Text::new(bytes).read_to_end(&mut text);
    String::from_utf8_lossy(&text).into()
}

/// Returns the encoding of a file that is held in memory, unless that is UTF-8.
pub(crate) fn other_than_utf8(bytes: &[u8]) -> Option<&'static Encoding> {
    let mut text = Text::new(bytes);
    while text.encoding.is_none() && !text.has_ended {
        text.next_chunk().ok()?;
    }
    text.encoding.filter(|&encoding| encoding != UTF_8)
}

/// Returns the encoding in which `text` is exactly `bytes`, given that they were read as `encoding`.
pub(crate) fn exact_encoding(
    encoding: &'static Encoding,
    text: &str,
    bytes: &[u8],
) -> Option<&'static Encoding> {
    // Both have one decoder, and the second can write more characters.
    let candidates = [encoding].into_iter().chain((encoding == GBK).then_some(GB18030));
    candidates.into_iter().find(|&candidate| encode(candidate, text).is_some_and(|again| again == bytes))
}

/// Returns `None` if the encoding lacks one of the characters. UTF-16 gets its byte order mark.
pub(crate) fn encode(encoding: &'static Encoding, text: &str) -> Option<Vec<u8>> {
    let units = || [0xfeff].into_iter().chain(text.encode_utf16());
    if encoding == UTF_16LE {
        return Some(units().flat_map(u16::to_le_bytes).collect());
    }
    if encoding == UTF_16BE {
        return Some(units().flat_map(u16::to_be_bytes).collect());
    }
    let (bytes, _, lacks_some) = encoding.encode(text);
    (!lacks_some).then(|| bytes.into())
}
