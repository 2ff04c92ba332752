//! The `read_file` tool.

use std::sync::Arc;

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::json;

use super::bound::{Kept, keep_lines};
use crate::{
    Block, Context, Invocation, Tool, ToolCall, ToolError, ToolSpec,
    backend::{BackendError, Content, Files, Page},
    run::{Output, object_schema, text_output},
};

const DEFAULT_LINES: i64 = 100;

pub(super) struct ReadFile(pub(super) Arc<dyn Files>);

#[derive(Deserialize)]
struct Arguments {
    file_path: String,
    offset: Option<i64>,
    limit: Option<i64>,
}

#[async_trait]
impl Tool for ReadFile {
    fn spec(&self) -> ToolSpec {
        let description = "Read lines of a text file, or look at a PNG, JPEG, GIF or WebP image. The lines follow an @@ \
            header, which is not part of the file and gives the next offset if there is more.";
        let properties = json!({
            "file_path": {"type": "string"},
            "offset": {"type": "integer", "description": "Lines to skip. Default 0."},
            "limit": {"type": "integer", "description": "Most lines to read. Default 100."},
        });
        ToolSpec::new("read_file", description, object_schema(properties, &["file_path"]))
    }

    fn is_repeatable(&self, _: &ToolCall) -> bool {
        true
    }

    async fn call(&self, invocation: &Invocation, context: &Context) -> Output {
        let Arguments { file_path, offset, limit } = invocation.call.parse()?;
        let (Ok(offset), Ok(limit @ 1..)) =
            (u64::try_from(offset.unwrap_or(0)), u64::try_from(limit.unwrap_or(DEFAULT_LINES)))
        else {
            return Err(ToolError::new(
                "no lines were read: offset must be at least 0, and limit at least 1",
            ));
        };
        let mut content = self.0.read(&file_path, offset, limit, context).await?;
        if let Content::Binary(bytes) = &content
            && let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] = bytes[..]
            && let Ok(decoded) = berth_files::decode_text(&file_path, bytes)
        {
            content = berth_files::read_bytes(&file_path, decoded.as_bytes(), offset, limit)
                .map_err(BackendError::from)?;
        }
        match content {
            Content::Text(page) if page.start_line == 0 => {
                text_output(format!("{file_path} exists, with empty contents"))
            }
            // That is how UTF-16 with no byte order mark looks, when it is valid UTF-8 too.
            Content::Text(page) if page.text.matches('\0').count() > page.text.len() / 8 => {
                Err(ToolError::new(format!(
                    "{file_path} cannot be shown: it is full of NUL bytes, so it is binary, or UTF-16 text to convert to UTF-8"
                )))
            }
            Content::Text(page) => text_output(show_page(&page, context)),
            Content::Binary(bytes) => show_binary(&file_path, &bytes),
            _ => Err(ToolError::new(format!("{file_path} cannot be shown; inspect it with a command"))),
        }
    }
}

fn show_page(page: &Page, context: &Context) -> String {
    let (lines, cut) = match keep_lines(&page.text, context) {
        Kept::All => (page.text.as_str(), page.truncated.then_some("truncated due to size")),
        Kept::Lines(lines) => (lines, Some("truncated due to size")),
        Kept::PartOfFirstLine(part) => (part, Some("truncated mid-line")),
    };
    let end = page.start_line.saturating_add(lines.matches('\n').count() as u64);
    let mut header = format!("lines {}-{end}", page.start_line);
    header.extend(page.total_lines.map(|total| format!(" of {total}")));
    let next_offset = if end < page.end_line { Some(end) } else { page.next_offset };
    header.extend(next_offset.map(|offset| format!(" | next offset {offset}")));
    header.extend(cut.map(|cut| format!(" | {cut}")));
    format!("@@ {header} @@\n{}", lines.strip_prefix('\u{feff}').unwrap_or(lines))
}

fn show_binary(path: &str, bytes: &[u8]) -> Output {
    let size = bytes.len();
    if let Some(media_type) = image_type(bytes) {
        return Ok(vec![
            Block::text(format!("{path} is an image ({media_type}, {size} bytes)")),
            Block::image(media_type, bytes),
        ]);
    }
    let cause = match berth_files::media_type(path) {
        Some(media_type) => {
            format!("by its name it is {media_type}, and it is not a valid PNG, JPEG, GIF or WebP image")
        }
        None => {
            "it is binary, or text in an encoding other than UTF-8, such as GBK or Latin-1; convert it".into()
        }
    };
    Err(ToolError::new(format!("{path} ({size} bytes) cannot be shown: {cause}")))
}

/// The formats that models take, by content: servers refuse a request whose image is misnamed.
pub(super) fn image_type(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}
