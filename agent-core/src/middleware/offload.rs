//! Moving a large result into a file, and showing the model its ends.

use async_trait::async_trait;

use crate::{
    Context, Invocation, Middleware, NextTool, Result,
    backend::BackendErrorKind,
    conversation::{replace_text, text_of},
    offloaded,
    run::{Output, is_name_character},
    text::first_chars,
    tools::READING_TOOLS,
};

pub(crate) const NAME: &str = "offload";
const PREVIEW_LINES: usize = 5;
const PREVIEW_LINE_CHARS: usize = 1000;

pub(crate) struct Offload;

#[async_trait]
impl Middleware for Offload {
    fn name(&self) -> Option<&str> {
        Some(NAME)
    }

    async fn wrap_tool_call(&self, invocation: Invocation, context: &Context, next: NextTool<'_>) -> Output {
        // What these tools return is in a file already.
        if READING_TOOLS.contains(&invocation.call.name.as_str()) {
            return next.run(invocation, context).await;
        }
        let id = invocation.call.id.clone();
        let mut blocks = next.run(invocation, context).await?;
        let text = text_of(&blocks);
        let limit = context.scope.backend.result_chars;
        if first_chars(&text, limit).len() < text.len()
            && let Some(stub) = stub("Tool result", &result_path(&id, context), &text, limit, context).await?
        {
            replace_text(&mut blocks, stub);
        }
        Ok(blocks)
    }
}

/// A call's id alone is not unique among turns, or among the threads that share a sandbox.
pub(super) fn result_path(call_id: &str, context: &Context) -> String {
    let id: String = call_id.chars().take(64).map(|c| if is_name_character(c) { c } else { '_' }).collect();
    offloaded::new_path(offloaded::RESULTS, &format!("{id}-"), context)
}

/// Writes a file, and says whether that worked. A full disk is no reason to end a run.
pub(super) async fn keep(path: &str, content: Vec<u8>, context: &Context) -> Result<bool> {
    if let Some(host) = context.host() {
        host.note_offloading().await?;
    }
    match context.files().write(path, content.into(), context).await {
        Err(error) if error.kind() != BackendErrorKind::Unavailable => {
            context.emit(crate::Event::Warning(format!(
                "cannot keep text that is too long for the model: {error}"
            )));
            Ok(false)
        }
        written => Ok(written.map(|()| true)?),
    }
}

/// Writes `text` to `path`, and returns what stands for it in well under `room` characters.
pub(super) async fn stub(
    what: &str,
    path: &str,
    text: &str,
    room: usize,
    context: &Context,
) -> Result<Option<String>> {
    if !keep(path, text.into(), context).await? {
        return Ok(None);
    }
    let width = PREVIEW_LINE_CHARS.min(room / (4 * PREVIEW_LINES));
    let lines: Vec<_> = text.lines().collect();
    let skipped = lines.len().saturating_sub(2 * PREVIEW_LINES);
    let mut stub = format!(
        "{what} too large to show ({} lines). All of it is in {path}: search it with grep, or read parts with \
         read_file. Its ends:",
        lines.len()
    );
    for (index, line) in lines.iter().enumerate() {
        if index < PREVIEW_LINES || index >= PREVIEW_LINES + skipped {
            let shown = first_chars(line, width);
            stub += &format!("\n{}: {shown}{}", index + 1, if shown.len() < line.len() { "..." } else { "" });
        } else if index == PREVIEW_LINES {
            stub += &format!("\n... [{skipped} lines truncated] ...");
        }
    }
    Ok(Some(stub))
}
