//! The text of a Word file or of PowerPoint slides, with a line for each paragraph and each row of a table.

use std::{
    error::Error,
    io::{BufReader, Cursor, Read},
};

use quick_xml::{
    Reader,
    escape::resolve_predefined_entity,
    events::{BytesStart, Event},
};
use zip::ZipArchive;

use super::Lines;

const WORD_BODY: &str = "word/document.xml";
const WORD_NOTES: [(&str, &str); 3] = [
    ("word/footnotes.xml", "Footnotes"),
    ("word/endnotes.xml", "Endnotes"),
    ("word/comments.xml", "Comments"),
];
const WORD_MARGINS: [(&str, &str); 2] = [("word/header", "Page header"), ("word/footer", "Page footer")];
const LIST_NOTE: &str =
    "[A line that starts with - has a bullet or an automatic number, which is not shown.]";

/// Returns `None` if the archive is neither kind of file.
pub(super) fn read(bytes: &[u8], lines: &mut Lines) -> Option<Result<(), String>> {
    let mut archive = ZipArchive::new(Cursor::new(bytes)).ok()?;
    let mut has = |name: &str| archive.by_name(name).is_ok();
    let parts: Vec<(String, Option<String>)> = if has(WORD_BODY) {
        let notes = WORD_NOTES.into_iter().filter(|(name, _)| has(name));
        let notes = notes.map(|(name, heading)| (name.into(), Some(format!("## {heading}"))));
        let mut parts: Vec<_> = [(WORD_BODY.into(), None)].into_iter().chain(notes).collect();
        for (start, heading) in WORD_MARGINS {
            let names = archive.file_names().filter_map(Result::ok).filter(|name| name.starts_with(start));
            parts.extend(names.map(|name| (name.into(), Some(format!("## {heading}")))));
        }
        parts
    } else {
        let number =
            |name: &str| name.strip_prefix("ppt/slides/slide")?.strip_suffix(".xml")?.parse::<u32>().ok();
        let mut numbers: Vec<u32> = archive.file_names().filter_map(|name| number(&name.ok()?)).collect();
        numbers.sort_unstable();
        let slide = |number| (format!("ppt/slides/slide{number}.xml"), Some(format!("## Slide {number}")));
        numbers.into_iter().map(slide).collect()
    };
    parts.first()?;
    let read_all =
        parts.into_iter().try_for_each(|(name, heading)| read_part(archive.by_name(&name)?, heading, lines));
    Some(read_all.map_err(|cause| format!("it is a damaged Office file ({cause})")))
}

/// `heading` is written only if the part has text.
fn read_part(xml: impl Read, mut heading: Option<String>, lines: &mut Lines) -> Result<(), Box<dyn Error>> {
    let mut reader = Reader::from_reader(BufReader::new(xml));
    let (mut buffer, mut line) = (Vec::new(), String::new());
    let (mut is_in_text, mut open_rows) = (false, 0u32);
    let mut list_note = Some(LIST_NOTE);
    while !lines.is_enough() {
        buffer.clear();
        match reader.read_event_into(&mut buffer)? {
            Event::Start(element) => match element.local_name().as_ref() {
                "t" => is_in_text = true,
                "tr" => open_rows += 1,
                "numPr" if line.trim_start_matches(['#', ' ']).is_empty() => {
                    list_note.take().into_iter().for_each(|note| lines.push(note));
                    line += "- ";
                }
                // These hold a second copy of a text box, text that has moved, and the positions of tabs.
                "Fallback" | "moveFrom" | "tabs" | "tabLst" => {
                    reader.read_to_end_into(element.name(), &mut Vec::new())?;
                }
                _ => {}
            },
            Event::Empty(element) => line += &mark_for(&element),
            Event::Text(text) if is_in_text => line += &text,
            Event::GeneralRef(name) if is_in_text => {
                line.extend(name.resolve_char_ref()?);
                line.extend(resolve_predefined_entity(&name));
            }
            Event::End(element) => match (element.local_name().as_ref(), open_rows) {
                ("t", _) => is_in_text = false,
                ("tc", _) => line = format!("{}\t", line.trim_end_matches(' ')),
                ("p", 1..) => line.push(' '),
                ("tr", 2..) => open_rows -= 1,
                ("p" | "tr", _) => {
                    open_rows = 0;
                    if !line.trim().is_empty() {
                        heading.take().into_iter().for_each(|heading| lines.push(heading));
                        lines.push(line.trim_end());
                    }
                    line.clear();
                }
                _ => {}
            },
            Event::Eof => break,
            _ => {}
        }
    }
    Ok(())
}

/// Returns the text that stands for an element with no content.
fn mark_for(element: &BytesStart<'_>) -> String {
    let heading_level =
        || element.try_get_attribute("w:val").ok()??.value.strip_prefix("Heading")?.parse::<usize>().ok();
    match element.local_name().as_ref() {
        "tab" | "br" | "cr" => " ".into(),
        "noBreakHyphen" => "-".into(),
        "blip" => "[image]".into(),
        "pStyle" => heading_level().map(|level| "#".repeat(level.min(6)) + " ").unwrap_or_default(),
        _ => String::new(),
    }
}
