//! Reads the messages that LangGraph's clients send.

use std::collections::HashSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use berth_proto::v1;
use serde_json::{Value, json};

use super::exchange::{HttpError, HttpResult};
use crate::{Block, Message, Role, ToolCall, ToolResult, conversation::arguments_text, tools::images};

/// agent-chat-ui makes up results for calls that have none. The agent does that itself.
const MADE_UP_PREFIX: &str = "do-not-render-";

enum Part {
    Text(String),
    File { name: Option<String>, media_type: String, content: Vec<u8> },
}

/// Puts a run's input into its request. Messages whose ids are `known` are in the thread already.
pub(super) fn read(
    input: &Value,
    known: &HashSet<String>,
    request: &mut v1::StartRunRequest,
) -> HttpResult<()> {
    if input.as_object().is_some_and(|fields| fields.get("files").is_some_and(|files| !is_empty(files))) {
        return Err(HttpError::invalid(
            "`input.files` is not supported; send files as blocks of the message",
        ));
    }
    let given = match &input["messages"] {
        Value::Array(messages) => messages.as_slice(),
        Value::Null => return Err(HttpError::invalid("`input` must be an object with `messages`")),
        one => std::slice::from_ref(one),
    };
    let is_new = |message: &&Value| {
        message["id"].as_str().is_none_or(|id| !id.starts_with(MADE_UP_PREFIX) && !known.contains(id))
    };
    let mut given: Vec<_> = given.iter().filter(is_new).map(normalized).collect();
    let last = given.pop().filter(|last| role_of(last).is_ok_and(|role| role == Role::User));
    let last =
        last.ok_or_else(|| HttpError::invalid("`input.messages` must end with a new message from the user"))?;

    let mut earlier: Vec<Message> = Vec::new();
    for message in &given {
        match (earlier.last_mut(), convert(message)?) {
            (Some(results), next) if results.role == Role::Tool && next.role == Role::Tool => {
                results.blocks.extend(next.blocks);
            }
            (_, next) if next.blocks.is_empty() => {}
            (_, next) => earlier.push(next),
        }
    }
    request.messages = earlier.iter().map(|message| json!(message).to_string()).collect();
    request.message_id = last["id"].as_str().unwrap_or_default().into();
    let mut texts = Vec::new();
    for part in parts(&last["content"])? {
        match part {
            Part::Text(text) => texts.push(text),
            Part::File { name, media_type, content } => {
                let name = name.unwrap_or_else(|| name_for(&media_type));
                request.attachments.push(v1::Attachment { name, content: content.into() });
            }
        }
    }
    request.prompt = texts.join("\n");
    if request.prompt.trim().is_empty() && request.attachments.is_empty() {
        return Err(HttpError::invalid("the last message is empty; say what the agent is to do"));
    }
    Ok(())
}

pub(super) fn is_empty(value: &Value) -> bool {
    value.is_null() || value.as_object().is_some_and(|fields| fields.is_empty())
}

/// LangChain also takes a bare text, and a pair of a role and a text.
fn normalized(message: &Value) -> Value {
    match message {
        Value::String(text) => json!({"role": "user", "content": text}),
        Value::Array(pair) if pair.len() == 2 => json!({"role": pair[0], "content": pair[1]}),
        other => other.clone(),
    }
}

fn role_of(message: &Value) -> HttpResult<Role> {
    match message["role"].as_str().or(message["type"].as_str()) {
        // The system prompt is the operator's, so a caller's system message has only a user's weight.
        Some("user" | "human" | "system" | "developer") => Ok(Role::User),
        Some("assistant" | "ai") => Ok(Role::Assistant),
        Some("tool") => Ok(Role::Tool),
        _ => {
            Err(HttpError::invalid("each message needs a `role` or a `type`, such as \"user\" or \"human\""))
        }
    }
}

fn convert(given: &Value) -> HttpResult<Message> {
    let role = role_of(given)?;
    let block = |part| match part {
        Part::Text(text) => Block::text(text),
        Part::File { name, media_type, content } => match images::media_type(&content) {
            Some(media_type) => Block::image(media_type, &content),
            None => {
                Block::text(format!("[A file was here, and is left out: {}]", name.unwrap_or(media_type)))
            }
        },
    };
    // A conversation from elsewhere can have any provider's blocks, and its sender cannot change them any more.
    let left_out =
        |given: &Value| Some(Part::Text(format!("[A block is left out: {:.40}]", given["type"].to_string())));
    let parts = match &given["content"] {
        Value::Array(all) => {
            all.iter().filter_map(|each| part(each).unwrap_or_else(|_| left_out(each))).collect()
        }
        other => parts(other)?,
    };
    let mut blocks: Vec<_> = parts.into_iter().map(block).collect();
    blocks.retain(|block| block.as_text() != Some(""));
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    for call in given["tool_calls"].as_array().filter(|_| role == Role::Assistant).into_iter().flatten() {
        // The second of each pair is OpenAI's form.
        let name = call.get("name").unwrap_or(&call["function"]["name"]);
        let arguments = call.get("args").unwrap_or(&call["function"]["arguments"]);
        blocks.push(Block::ToolCall(ToolCall::new(
            text(&call["id"]),
            text(name),
            &arguments_text(arguments),
        )));
    }
    if role == Role::Tool {
        let result = ToolResult {
            call_id: text(&given["tool_call_id"]),
            blocks,
            is_error: given["status"] == "error",
        };
        blocks = vec![Block::ToolResult(result)];
    }
    Ok(Message { id: given["id"].as_str().map(Into::into), ..Message::new(role, blocks) })
}

fn parts(content: &Value) -> HttpResult<Vec<Part>> {
    match content {
        Value::Null => Ok(Vec::new()),
        Value::String(text) => Ok(vec![Part::Text(text.clone())]),
        Value::Array(blocks) => blocks.iter().filter_map(|block| part(block).transpose()).collect(),
        _ => Err(HttpError::invalid("a message's `content` is a text or a list of blocks")),
    }
}

/// Reads a block in the form of LangChain's Python or JavaScript, of OpenAI or of Anthropic.
fn part(block: &Value) -> HttpResult<Option<Part>> {
    let first = |pointers: &[&str]| pointers.iter().find_map(|pointer| block.pointer(pointer)?.as_str());
    match block["type"].as_str() {
        None | Some("text" | "input_text" | "output_text") => {
            let text = first(&["", "/text"])
                .ok_or_else(|| HttpError::invalid("a block needs a `type`, and a text its `text`"))?;
            return Ok(Some(Part::Text(text.into())));
        }
        // A message's calls are also in its `tool_calls`, and reasoning is of use only to the model that did it.
        Some("tool_use" | "tool_call" | "function_call" | "thinking" | "redacted_thinking" | "reasoning") => {
            return Ok(None);
        }
        Some(_) => {}
    }
    let name = first(&[
        "/filename",
        "/name",
        "/title",
        "/file/filename",
        "/metadata/filename",
        "/metadata/name",
        "/extras/filename",
    ]);
    let name = name.map(String::from);
    let mut media_type = first(&["/mime_type", "/mimeType", "/source/media_type"]).unwrap_or_default();
    if let Some(text) = first(&["/text"]) {
        return Ok(Some(Part::File { name, media_type: "text/plain".into(), content: text.into() }));
    }
    let data = first(&[
        "/base64",
        "/data",
        "/source/data",
        "/file/file_data",
        "/file_data",
        "/url",
        "/image_url",
        "/image_url/url",
    ]);
    let mut data = data.unwrap_or(":");
    if let Some((kind, rest)) = data.strip_prefix("data:").and_then(|url| url.split_once(";base64,")) {
        (media_type, data) = (kind, rest);
    }
    let content = BASE64_STANDARD.decode(data.replace(['\r', '\n'], "")).map_err(|_| {
        HttpError::invalid(format!(
            "a block of type {:.40} has no content in Base64; send the file itself, since no URL is fetched",
            block["type"].to_string()
        ))
    })?;
    Ok(Some(Part::File { name, media_type: media_type.into(), content }))
}

fn name_for(media_type: &str) -> String {
    let ending = match media_type.split(['/', ';', '+']).nth(1).unwrap_or_default() {
        "plain" => "txt",
        "vnd.openxmlformats-officedocument.spreadsheetml.sheet" => "xlsx",
        "vnd.openxmlformats-officedocument.wordprocessingml.document" => "docx",
        short if (1..=5).contains(&short.len()) && short.chars().all(char::is_alphanumeric) => short,
        _ => "bin",
    };
    format!("{}.{ending}", if media_type.starts_with("image/") { "image" } else { "file" })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request_of(messages: Value) -> HttpResult<v1::StartRunRequest> {
        let mut request = v1::StartRunRequest::default();
        read(&json!({"messages": messages}), &HashSet::from(["old".into()]), &mut request).map(|()| request)
    }

    #[test]
    fn a_block_that_cannot_be_read_is_refused_only_in_the_new_message() {
        let blocks = json!([{"type": "server_tool_use", "id": "s"}, {"type": "image_url", "image_url": "https://a/b"}]);
        let request = request_of(json!([["user", "a"], ["ai", blocks], ["user", "b"]])).ok().unwrap();
        assert_eq!(request.messages[1].matches("is left out").count(), 2);
        assert!(request_of(json!([["user", blocks]])).is_err());
    }

    #[test]
    fn every_clients_form_of_a_file_is_read() {
        let url = "data:application/pdf;base64,aGk=";
        for (block, name) in [
            (
                json!({"type": "image", "mimeType": "image/png", "data": "aGk=", "metadata": {"name": "a.png"}}),
                "a.png",
            ),
            (json!({"type": "file", "mime_type": "text/csv", "base64": "aGk="}), "file.csv"),
            (json!({"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,aGk="}}), "image.jpeg"),
            (json!({"type": "file", "file": {"filename": "b.pdf", "file_data": url}}), "b.pdf"),
            (
                json!({"type": "document", "source": {"media_type": "application/pdf", "data": "aGk="}}),
                "file.pdf",
            ),
            (json!({"type": "text-plain", "text": "hi"}), "file.txt"),
        ] {
            let request = request_of(json!([{"role": "user", "content": ["look", block]}])).unwrap();
            assert_eq!(request.attachments, [v1::Attachment { name: name.into(), content: "hi".into() }]);
            assert_eq!(request.prompt, "look");
        }
        let remote =
            json!([{"role": "user", "content": [{"type": "image", "url": "https://example.com/a.png"}]}]);
        assert!(request_of(remote).unwrap_err().message.contains("no URL is fetched"));
    }

    #[test]
    fn fuzz_a_runs_input() {
        let file = json!({"type": "file", "file": {"file_data": "data:application/pdf;base64,aGk="}});
        let sample = json!([
            "Hello",
            {"type": "ai", "content": [{"type": "text", "text": "Hm"}], "tool_calls": [{"id": "c", "name": "ls", "args": {}}]},
            {"role": "tool", "tool_call_id": "c", "content": [file], "status": "error"},
            ["user", ["Look", file, {"type": "image", "mimeType": "image/png", "data": "aGk="}]],
        ]);
        berth_fuzz::run(1000, |rng| {
            let mut messages = sample.clone();
            for _ in 0..=rng.below(3) {
                crate::model::fuzz::mutate_json(rng, &mut messages);
            }
            let Ok(request) = request_of(messages) else { return false };
            assert!(!request.prompt.trim().is_empty() || !request.attachments.is_empty());
            for message in &request.messages {
                serde_json::from_str::<Message>(message).unwrap();
            }
            true
        });
    }

    #[test]
    fn known_and_made_up_messages_are_dropped() {
        let request = request_of(json!([
            {"type": "human", "id": "old", "content": "before"},
            {"type": "tool", "id": "do-not-render-1", "tool_call_id": "c", "content": "Handled."},
            {"type": "human", "id": "new", "content": "now"},
        ]));
        let v1::StartRunRequest { messages, prompt, message_id, .. } = request.unwrap();
        assert_eq!((messages.len(), &*prompt, &*message_id), (0, "now", "new"));
    }
}
