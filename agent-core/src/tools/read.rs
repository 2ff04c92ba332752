//! The `read_file` tool.

use std::{path::Path, sync::Arc};

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::json;

use super::{
    bound::{Kept, keep_lines},
    images, turns,
};
use crate::{
    Block, Context, Invocation, Tool, ToolCall, ToolError, ToolSpec,
    backend::{BackendError, Bytes, Content, Files, Page},
    run::{Output, object_schema, text_output},
};

const DEFAULT_LINES: i64 = 100;
/// A file with one of these endings is fetched whole, since a read of a large binary file fails.
const FETCHED_WHOLE: [&str; 15] = [
    "bmp", "docx", "gif", "jpeg", "jpg", "ods", "pdf", "png", "pptx", "tif", "tiff", "webp", "xls", "xlsm",
    "xlsx",
];

pub(super) struct ReadFile(pub(super) Arc<dyn Files>);

#[derive(Deserialize)]
struct Arguments {
    file_path: String,
    offset: Option<i64>,
    limit: Option<i64>,
    column: Option<usize>,
}

/// The part of a file that a call asks for.
#[derive(Clone, Copy)]
struct Wanted<'a> {
    path: &'a str,
    offset: u64,
    limit: u64,
    /// How many characters of the first line are skipped.
    column: usize,
}

#[async_trait]
impl Tool for ReadFile {
    fn spec(&self) -> ToolSpec {
        let kinds = if cfg!(feature = "documents") {
            "a text file, PDF, workbook, Word file or slides"
        } else {
            "a text file"
        };
        let description = format!(
            "Read lines of {kinds}, or look at an image. The lines follow an @@ header, which is not part of the file \
            and says where to go on if there is more."
        );
        let properties = json!({
            "file_path": {"type": "string"},
            "offset": {"type": "integer", "description": "Lines to skip. Default 0."},
            "limit": {"type": "integer", "description": "Most lines to read. Default 100."},
            "column": {"type": "integer", "description": "Characters to skip in a long line. Default 0."},
        });
        ToolSpec::new("read_file", description, object_schema(properties, &["file_path"]))
    }

    fn is_repeatable(&self, _: &ToolCall) -> bool {
        true
    }

    async fn call(&self, invocation: &Invocation, context: &Context) -> Output {
        let Arguments { file_path: path, offset, limit, column } = invocation.call.parse()?;
        let (Ok(offset), Ok(limit @ 1..)) =
            (u64::try_from(offset.unwrap_or(0)), u64::try_from(limit.unwrap_or(DEFAULT_LINES)))
        else {
            return Err(ToolError::new(
                "no lines were read: offset must be at least 0, and limit at least 1",
            ));
        };
        let wanted = Wanted { path: &path, offset, limit, column: column.unwrap_or(0) };
        let ending = Path::new(&path).extension().unwrap_or_default().to_ascii_lowercase();
        if wanted.column == 0 && !FETCHED_WHOLE.iter().any(|known| ending == *known) {
            match self.0.read(&path, offset, limit, context).await {
                Ok(Content::Text(page)) => return text_output(show_page(&page, wanted, context)),
                Ok(Content::Binary(bytes)) => return show_file(bytes.into(), wanted, context).await,
                Err(error) if !error.to_string().contains("Binary file exceeds") => return Err(error.into()),
                _ => {}
            }
        }
        let _turn = turns::wait(context).await;
        show_file(self.0.download(&path, context).await?, wanted, context).await
    }
}

/// Shows as much of a file as one result holds.
pub(crate) async fn show_start(path: &str, bytes: Bytes, context: &Context) -> Output {
    show_file(bytes, Wanted { path, offset: 0, limit: 100_000, column: 0 }, context).await
}

/// Shows a file by what it holds, whatever its name says.
async fn show_file(bytes: Bytes, wanted: Wanted<'_>, context: &Context) -> Output {
    let (path, size) = (wanted.path, bytes.len());
    let refusal = |cause: &str| ToolError::new(format!("{path} ({size} bytes) cannot be shown: {cause}"));
    // Text can begin as a bitmap does, and a PDF can be all text.
    let is_text = matches!(berth_files::read_bytes("", &bytes, 0, 0), Ok(Content::Text(_)));
    if is_text && !bytes.starts_with(b"%PDF-") && images::media_type(&bytes).is_none() {
        return text_output(show_page(&page_of(&bytes, wanted)?, wanted, context));
    }
    if let Some(fitted) = images::fit(bytes.clone()).await {
        let (image, about) = fitted.map_err(|cause| refusal(&cause))?;
        return Ok(vec![Block::text(format!("{path} is an image ({about}, {size} bytes)")), image]);
    }
    #[cfg(feature = "documents")]
    if let Some(extract) = crate::documents::text(bytes, wanted.offset.saturating_add(wanted.limit)).await {
        let extract = extract.map_err(|cause| refusal(&cause))?;
        if extract.text.is_empty() {
            return text_output(format!("{path} is a document with no text"));
        }
        let mut page = page_of(&extract.text, wanted)?;
        page.total_lines = page.total_lines.filter(|_| extract.is_whole);
        return text_output(show_page(&page, wanted, context));
    }
    Err(refusal(&match berth_files::media_type(path) {
        Some(media_type) => format!(
            "by its name it is {media_type}, and it is no image or document that can be read; convert it"
        ),
        None => "it is binary, or UTF-16 text with no byte order mark; inspect or convert it with a command"
            .into(),
    }))
}

fn page_of(bytes: &[u8], Wanted { path, offset, limit, column }: Wanted<'_>) -> Result<Page, ToolError> {
    // The name is changed, since one such as `report.pdf` would make this a binary read.
    let read = berth_files::read_bytes(
        &format!("{path} (its text)"),
        bytes,
        offset,
        if column > 0 { 1 } else { limit },
    );
    let Content::Text(mut page) = read.map_err(BackendError::from)? else {
        return Err(ToolError::new(format!("the text of {path} cannot be shown; inspect it with a command")));
    };
    if column > 0 {
        let text = berth_files::text_of(bytes);
        let mut lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
        let line = lines.nth(offset as usize).unwrap_or_default();
        let (start, _) = line.char_indices().nth(column).ok_or_else(|| {
            ToolError::new(format!("line {} has only {} characters", offset + 1, line.chars().count()))
        })?;
        (page.text, page.truncated) = (line[start..].into(), false);
    }
    Ok(page)
}

fn show_page(page: &Page, wanted: Wanted<'_>, context: &Context) -> String {
    if page.start_line == 0 {
        return format!("{} exists, with empty contents", wanted.path);
    }
    let text = page.text.strip_prefix('\u{feff}').unwrap_or(&page.text);
    let (lines, cut) = match keep_lines(text, context) {
        Kept::All => (text, page.truncated.then(|| "truncated due to size".into())),
        Kept::Lines(lines) => (lines, Some("truncated due to size".into())),
        Kept::PartOfFirstLine(part) => {
            let column = wanted.column + part.chars().count();
            (
                part,
                Some(format!(
                    "truncated mid-line; its rest is at offset {} and column {column}",
                    wanted.offset
                )),
            )
        }
    };
    let end = page.start_line.saturating_add(lines.matches('\n').count() as u64);
    let mut header = format!("lines {}-{end}", page.start_line);
    header.extend(page.total_lines.map(|total| format!(" of {total}")));
    let next_offset = if end < page.end_line { Some(end) } else { page.next_offset };
    header.extend(next_offset.map(|offset| format!(" | next offset {offset}")));
    header.extend(cut.map(|cut| format!(" | {cut}")));
    header.extend(page.guessed_encoding.iter().map(|name| format!(" | read as {name:.20}, a guess")));
    if lines.contains(char::REPLACEMENT_CHARACTER) {
        header +=
            " | \u{fffd} stands for bytes that are damaged or in another encoding, which grep cannot match";
    }
    format!("@@ {header} @@\n{lines}")
}
