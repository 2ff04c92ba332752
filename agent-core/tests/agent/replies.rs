//! One reply, in the form of any dialect.

use serde_json::{Value, json};

use crate::server::*;

pub(crate) const PROVIDERS: [&str; 3] = ["openai-chat", "openai", "anthropic"];

/// How a reply ends.
#[derive(Clone, Copy)]
pub(crate) enum Stop {
    Normal,
    Length,
    Filtered,
    Unknown,
}

/// A reply with this text, and with a call if it has an id, a name and arguments.
pub(crate) fn reply(provider: &str, text: &str, call: Option<(&str, &str, Value)>, stop: Stop) -> Scripted {
    let word =
        |words: [&'static str; 3]| [words[0], words[1], words[2], "MALFORMED_FUNCTION_CALL"][stop as usize];
    let body = match provider {
        "openai" => {
            let message = json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]});
            let call = call.map(|(id, name, input)| json!({"type": "function_call", "call_id": id, "name": name, "arguments": input.to_string()}));
            let status = if matches!(stop, Stop::Normal) { "completed" } else { "incomplete" };
            let output: Vec<_> = [message].into_iter().chain(call).collect();
            json!({"status": status, "incomplete_details": {"reason": word(["", "max_output_tokens", "content_filter"])}, "output": output})
        }
        "anthropic" => {
            let call = call
                .map(|(id, name, input)| json!({"type": "tool_use", "id": id, "name": name, "input": input}));
            let content: Vec<_> = [json!({"type": "text", "text": text})].into_iter().chain(call).collect();
            json!({"content": content, "stop_reason": word(["end_turn", "max_tokens", "refusal"])})
        }
        _ => {
            let call = call.map(|(id, name, input)| json!({"id": id, "function": {"name": name, "arguments": input.to_string()}}));
            let message = json!({"content": text, "tool_calls": Vec::from_iter(call)});
            json!({"choices": [{"message": message, "finish_reason": word(["stop", "length", "content_filter"])}]})
        }
    };
    Scripted::json(200, body)
}

pub(crate) fn answer(provider: &str, text: &str) -> Scripted {
    reply(provider, text, None, Stop::Normal)
}

pub(crate) fn refusal(status: u16, message: &str) -> Scripted {
    Scripted::json(status, json!({"error": {"message": message}}))
}
