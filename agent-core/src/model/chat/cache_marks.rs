//! Marks a request for the prompt cache. Through OpenRouter, the models of Anthropic and Qwen cache nothing unmarked.

use serde_json::{Value, json};

use super::request::messages;
use crate::ModelRequest;

pub(in crate::model) fn needs_cache_marks(provider: &str, model: &str) -> bool {
    provider == "openrouter"
        && ["anthropic/", "qwen/"].iter().any(|maker| model.trim_start_matches('~').starts_with(maker))
}

/// Works like [`super::add_messages`], and marks the system prompt and the ends of this request and the last one.
pub(in crate::model) fn add_marked_messages(body: &mut String, request: &ModelRequest, provider: &str) {
    let system = request.system();
    let mut all = Vec::from_iter(
        (!system.is_empty()).then(|| json!({"role": "system", "content": system.join("\n\n")})),
    );
    all.iter_mut().for_each(mark);
    all.extend(messages(request.messages(), provider, &mut false));
    let last_reply = all.iter().rposition(|message| message["role"] == "assistant");
    for end in last_reply.into_iter().chain([all.len()]) {
        all[..end].last_mut().into_iter().for_each(mark);
    }
    body.pop();
    *body += &format!(r#","messages":{}}}"#, Value::from(all));
}

fn mark(message: &mut Value) {
    let content = &mut message["content"];
    if content.as_str().is_some_and(|text| !text.trim().is_empty()) {
        *content = json!([{"type": "text", "text": content.take()}]);
    }
    if let Some(text) =
        content.as_array_mut().and_then(|parts| parts.iter_mut().rfind(|part| part["type"] == "text"))
    {
        text["cache_control"] = json!({"type": "ephemeral"});
    }
}
