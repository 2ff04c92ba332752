//! The text of a PDF, page by page.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pdf_extract::{Document, PlainTextOutput, output_doc_page};

use super::Lines;

pub(super) fn read(bytes: &[u8], lines: &mut Lines) -> Result<(), String> {
    let mut document = Document::load_mem(bytes).map_err(|cause| format!("it is a damaged PDF ({cause})"))?;
    // Many PDFs are encrypted only to forbid changes, and open with no password.
    if document.is_encrypted() && document.decrypt("").is_err() {
        return Err("it is a PDF that needs a password".into());
    }
    let pages = document.get_pages();
    if pages.is_empty() {
        return Err("it is a PDF in which no page can be found, so it is damaged or needs a password".into());
    }
    for &number in pages.keys() {
        lines.push(format_args!("## Page {number} of {}", pages.len()));
        let mut text = String::new();
        // The library panics at fonts that it does not know, which must not hide the other pages.
        let extract = || output_doc_page(&document, &mut PlainTextOutput::new(&mut text), number);
        let is_whole = matches!(catch_unwind(AssertUnwindSafe(extract)), Ok(Ok(())));
        text.split(['\n', '\r'])
            .map(str::trim)
            .filter(|line| !line.is_empty())
            .for_each(|line| lines.push(line));
        if !is_whole {
            lines.push("[Some text of this page cannot be read. Try a command, such as pdftotext.]");
        } else if text.trim().is_empty() {
            lines.push(
                "[This page has no text, and may be a scan. To see it, make it an image, as with pdftoppm.]",
            );
        }
        if lines.is_enough() {
            break;
        }
    }
    Ok(())
}
