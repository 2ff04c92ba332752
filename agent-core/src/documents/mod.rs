//! Turns images and documents into what a model can take.
//!
//! The files are untrusted and their parsers are large, so each is parsed in a process of its own, with limits.

mod confined;
mod images;
mod office;
mod pdf;
mod workbook;

use std::{fmt::Write, time::Duration};

use bytes::Bytes;

/// The most text that is taken from one document.
const TEXT_BYTES: usize = 32 << 20;
const TIME_LIMIT: Duration = Duration::from_secs(30);

/// The text of a document, as far as a reader wants it.
struct Lines {
    text: String,
    count: u64,
    wanted: u64,
}

impl Lines {
    fn push(&mut self, line: impl std::fmt::Display) {
        let start = self.text.len();
        let _ = writeln!(self.text, "{line}");
        self.count += self.text[start..].matches('\n').count() as u64;
    }

    /// One line more than is wanted tells the reader that there is another page.
    fn is_enough(&self) -> bool {
        self.count > self.wanted || self.text.len() > TEXT_BYTES
    }
}

/// The first lines of a document's text.
pub(crate) struct Extract {
    pub(crate) text: Vec<u8>,
    /// Whether they are all of it.
    pub(crate) is_whole: bool,
}

type Reader = fn(&[u8], &mut Lines) -> Result<(), String>;

fn reader_for(bytes: &[u8]) -> Option<Reader> {
    match bytes {
        [b'P', b'K', 3, 4, ..] => {
            Some(|bytes, lines| office::read(bytes, lines).unwrap_or_else(|| workbook::read(bytes, lines)))
        }
        [0xd0, 0xcf, 0x11, 0xe0, ..] => Some(workbook::read),
        // A PDF may have other bytes before its header.
        _ => bytes[..bytes.len().min(1024)].windows(5).any(|start| start == b"%PDF-").then_some(pdf::read),
    }
}

/// Returns at least `wanted` lines of a PDF, a workbook, a Word file or slides. It returns `None` for any other file.
/// An error completes "it cannot be shown, because".
pub(crate) async fn text(bytes: Bytes, wanted: u64) -> Option<Result<Extract, String>> {
    let read = reader_for(&bytes)?;
    let work = move || {
        let mut lines = Lines { text: String::new(), count: 0, wanted };
        read(&bytes, &mut lines)?;
        if lines.text.len() > TEXT_BYTES {
            lines.push("[The rest of the document is left out. Read it with a command.]");
        }
        let is_whole = !lines.is_enough();
        Ok([lines.text.as_bytes(), &[u8::from(is_whole)]].concat())
    };
    let output = confined::run(work, TIME_LIMIT).await;
    Some(output.map(|mut text| Extract { is_whole: text.pop() == Some(1), text }))
}

/// Returns an image as a PNG, JPEG, GIF or WebP file of a size that every provider takes, with a few words on its
/// size. It returns `None` for any other file.
pub(crate) async fn image(bytes: Bytes) -> Option<Result<(Vec<u8>, String), String>> {
    images::is_image(&bytes).then_some(())?;
    let work = move || images::fit(&bytes).map(|(file, size)| [size.as_bytes(), b"\n", &file].concat());
    let output = confined::run(work, TIME_LIMIT).await;
    Some(output.map(|output| {
        let mut parts = output.splitn(2, |&byte| byte == b'\n');
        let size = String::from_utf8_lossy(parts.next().unwrap_or_default()).into();
        (parts.next().unwrap_or_default().into(), size)
    }))
}
