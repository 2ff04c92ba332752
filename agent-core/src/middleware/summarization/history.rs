//! Messages as plain text: for the history file, and for the model that summarizes them.

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::{Block, Context, Message, Result, Role, middleware::offload::keep};

pub(crate) fn transcript<'a>(messages: impl IntoIterator<Item = &'a Message>) -> String {
    let mut text = String::new();
    for message in messages {
        match message.role {
            Role::User => text += "## User\n",
            Role::Assistant => text += "## Assistant\n",
            Role::Tool => {}
        }
        write_blocks(&message.blocks, &mut text);
    }
    text
}

fn write_blocks(blocks: &[Block], out: &mut String) {
    for block in blocks {
        match block {
            Block::Text { text } => *out += &format!("{text}\n"),
            Block::Image { .. } => *out += "[image]\n",
            Block::ToolCall(call) => *out += &format!("Call {}: {} {}\n", call.id, call.name, call.arguments),
            Block::ToolResult(result) => {
                *out += &format!("## Result of {}\n", result.call_id);
                write_blocks(&result.blocks, out);
            }
            _ => {}
        }
    }
}

/// Writes the messages to `STEM.md` and their images beside it. Returns the path, if it was written.
pub(super) async fn write(stem: &str, messages: &[Message], context: &Context) -> Result<Option<String>> {
    let mut text =
        format!("# Summarized at {}\n", humantime::format_rfc3339_seconds(std::time::SystemTime::now()));
    text += &transcript(messages);
    let mut images = Vec::new();
    for message in messages {
        for block in message.blocks.iter().chain(message.tool_results().flat_map(|result| &result.blocks)) {
            if let Block::Image { media_type, base64 } = block {
                let extension = media_type
                    .rsplit('/')
                    .next()
                    .unwrap_or_default()
                    .replace(|c: char| !c.is_alphanumeric(), "");
                images.push((format!("{stem}-image-{}.{extension}", images.len() + 1), base64));
            }
        }
    }
    for (path, base64) in images {
        if keep(&path, BASE64_STANDARD.decode(base64).unwrap_or_default(), context).await? {
            text += &format!("An image from above: {path}\n");
        }
    }
    let path = format!("{stem}.md");
    Ok(keep(&path, text.into(), context).await?.then_some(path))
}
