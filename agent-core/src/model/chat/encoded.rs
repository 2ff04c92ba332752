//! Every request carries the whole conversation, so each message is encoded once and kept.

use serde_json::{Value, json};

use super::request::messages;
use crate::{Message, ModelRequest, Role, conversation::Encoded};

/// Adds the field `messages` to `body`, which is a JSON object with other fields.
pub(in crate::model) fn add_messages(body: &mut String, request: &ModelRequest, provider: &'static str) {
    let all = request.messages();
    // Results go out as a group, and the last group may still grow.
    let settled = all.iter().rposition(|message| message.role != Role::Tool).map_or(0, |last| last + 1);
    let mut encoded = request.encoded.lock();
    advance(&mut encoded, &all[..settled], provider);

    let system = request.system();
    body.pop();
    body.push_str(r#","messages":["#);
    append(body, (!system.is_empty()).then(|| json!({"role": "system", "content": system.join("\n\n")})));
    let mut last = String::new();
    append(&mut last, messages(&all[settled..], provider, &mut false));
    body.reserve(encoded.json.len() + last.len() + 2);
    body.extend([&*encoded.json, &*last]);
    body.truncate(body.trim_end_matches(',').len());
    body.push_str("]}");
}

/// Extends `encoded` to cover all of `settled`. It starts over if the earlier messages would now differ.
fn advance(encoded: &mut Encoded, settled: &[Message], provider: &'static str) {
    if encoded.provider != provider || encoded.count > settled.len() {
        *encoded = Encoded { provider, ..Encoded::default() };
    }
    let thought = encoded.thinks;
    let mut new = messages(&settled[encoded.count..], provider, &mut encoded.thinks);
    if encoded.thinks != thought && encoded.count > 0 {
        encoded.json.clear();
        new = messages(settled, provider, &mut encoded.thinks);
    }
    append(&mut encoded.json, new);
    encoded.count = settled.len();
}

fn append(json: &mut String, values: impl IntoIterator<Item = Value>) {
    values.into_iter().for_each(|value| json.extend([&*value.to_string(), ","]));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Block, Native, ToolCall, ToolResult, model::chat::DIALECT};

    #[test]
    fn what_is_kept_never_changes_what_is_sent() {
        let call = |id| Block::ToolCall(ToolCall::new(id, "ls", "{}"));
        let image = || Block::image("image/png", &b"png"[..]);
        let result = |id: &str| {
            let result = ToolResult { call_id: id.into(), blocks: vec![image()], is_error: false };
            Message::new(Role::Tool, vec![Block::ToolResult(result)])
        };
        let fields = [("reasoning_content".to_owned(), Value::Null)].into_iter().collect();
        let native = Some(Native { dialect: DIALECT.into(), fields });
        let thread = [
            Message::user("a,"),
            Message::new(Role::Assistant, vec![call("1"), call("2")]),
            result("1"),
            result("2"),
            Message::new(Role::Assistant, vec![Block::Reasoning { text: "hm".into(), native }]),
            Message::user("b"),
            Message::new(Role::Assistant, vec![Block::text("c")]),
        ];
        let kept = ModelRequest::new(Vec::new());
        let lengths = (0..=thread.len()).chain([2, 7]).map(|length| (length, "ollama"));
        for (length, provider) in lengths.chain([(7, "gemini")]) {
            let request = ModelRequest { messages: thread[..length].to_vec().into(), ..kept.clone() };
            let mut body = r#"{"model":"m"}"#.to_owned();
            add_messages(&mut body, &request, provider);
            let afresh = json!({"model": "m", "messages": messages(&thread[..length], provider, &mut false)});
            assert_eq!(body, afresh.to_string());
        }
    }
}
