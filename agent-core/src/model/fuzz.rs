//! Mutated replies in each dialect, read with no server.

use std::{
    collections::HashSet,
    io,
    sync::{Arc, LazyLock, Mutex},
};

use berth_fuzz::Rng;
use futures_util::stream;
use regex::Regex;
use serde_json::{Value, json};

use super::{ApiModel, failure::Failure, http::Body};
use crate::{Block, Context, Event, Message, ModelRequest, Reply, Role, ToolResult};

const WORDS: &[&str] = &[
    "\n",
    "\r",
    "\n\n",
    "data: ",
    "data: [DONE]\n\n",
    "event: error\n",
    ": ping\n",
    "retry: x\n",
    "id: \0\n",
    "\u{feff}",
    "\"",
    "\\ud800",
    "[",
    "{",
    "漢",
];
/// How much deeper a message lies in the checkpoint of a subagent's subagent, with room to spare.
const CHECKPOINT_DEPTH: usize = 32;

#[test]
fn fuzz_chat_completions() {
    let delta = |delta| json!({"choices": [{"index": 0, "delta": delta}]});
    let call = |index, id, name, arguments| json!({"index": index, "id": id, "function": {"name": name, "arguments": arguments}, "extra_content": {"a": 1}});
    let detail = json!({"type": "reasoning.text", "index": 0, "text": "Hm", "signature": "s"});
    let usage =
        json!({"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}});
    let events = [
        delta(json!({"reasoning_content": "Hm", "reasoning_details": [detail, detail]})),
        delta(json!({"content": "Héllo", "extra_content": {"google": {}}})),
        delta(json!({"tool_calls": [call(0, "a", "ls", "{\"path\":")]})),
        delta(json!({"tool_calls": [call(0, "", "", "\"/\"}"), call(1, "b", "ls", "{}")]})),
        json!({"choices": [{"delta": {"content": [{"text": "!"}]}, "finish_reason": "tool_calls"}]}),
        json!({"choices": [], "usage": usage}),
    ];
    let message = json!({"content": "Hi", "reasoning": "Hm", "tool_calls": [call(0, "a", "ls", "{}")]});
    fuzz(
        "openai-chat:m",
        &events,
        &json!({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}),
    );
}

#[test]
fn fuzz_responses() {
    let items = [
        json!({"type": "reasoning", "id": "r", "summary": [{"text": "Hm"}], "encrypted_content": "e"}),
        json!({"type": "message", "id": "m", "role": "assistant", "content": [{"type": "output_text", "text": "Héllo"}]}),
        json!({"type": "function_call", "id": "f", "call_id": "a", "name": "ls", "arguments": "{\"path\":\"/\"}"}),
        json!({"type": "web_search_call", "action": {"query": "q"}}),
    ];
    let whole =
        json!({"status": "completed", "output": items, "usage": {"input_tokens": 9, "output_tokens": 2}});
    let mut events = vec![json!({"type": "response.output_text.delta", "delta": "Héllo"})];
    events.extend(items.map(|item| json!({"type": "response.output_item.done", "item": item})));
    events.push(json!({"type": "response.completed", "response": whole}));
    fuzz("openai:m", &events, &whole);
}

#[test]
fn fuzz_messages() {
    let parts = [
        (json!({"type": "thinking", "thinking": "H"}), json!({"thinking": "m", "signature": "s"})),
        (json!({"type": "text", "text": "H"}), json!({"text": "éllo"})),
        (
            json!({"type": "tool_use", "id": "a", "name": "ls", "input": {}}),
            json!({"partial_json": "{\"path\":\"/\"}"}),
        ),
        (
            json!({"type": "server_tool_use", "id": "b", "input": {}}),
            json!({"partial_json": "{\"query\":\"q\"}"}),
        ),
    ];
    let usage = json!({"input_tokens": 9, "cache_read_input_tokens": 4, "output_tokens": 2});
    let mut events = vec![json!({"type": "message_start", "message": {"usage": usage}})];
    for (index, (block, delta)) in parts.iter().enumerate() {
        events.push(json!({"type": "content_block_start", "index": index, "content_block": block}));
        events.push(json!({"type": "content_block_delta", "index": index, "delta": delta}));
    }
    events.push(json!({"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": usage}));
    events.push(json!({"type": "message_stop"}));
    let content = parts.map(|(block, _)| block);
    fuzz("anthropic:m", &events, &json!({"content": content, "stop_reason": "end_turn", "usage": usage}));
}

#[test]
fn json_that_a_checkpoint_could_not_hold_is_left_out_or_refused() {
    let deep = nested(json!(1), 120);
    let whole =
        json!({"choices": [{"message": {"extra_content": deep}, "finish_reason": "stop"}]}).to_string();
    let refusal = read(&model("openai-chat:m"), false, vec![whole.as_bytes()]).0.unwrap_err();
    assert!(refusal.what.contains("nested more than 64 deep"), "{refusal:?}");

    let events = [
        json!({"type": "content_block_start", "content_block": {"type": "server_tool_use"}}),
        json!({"type": "content_block_delta", "delta": {"partial_json": deep.to_string()}}),
        json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}}),
    ];
    let model = model("anthropic:m");
    let stream = events.map(|event| format!("data: {event}\n\n")).concat();
    assert_usable(&model, read(&model, true, vec![stream.as_bytes()]).0.unwrap().message);
}

#[test]
fn a_part_with_no_type_is_not_kept() {
    let whole =
        json!({"status": "completed", "output": [{}, 1], "stop_reason": "end_turn", "content": [{}, 1]});
    for spec in ["openai:m", "anthropic:m"] {
        let reply = read(&model(spec), false, vec![whole.to_string().as_bytes()]).0.unwrap();
        assert_eq!(reply.message.blocks, []);
    }
}

/// `events` are a streamed reply, and `whole` is one from a server that does not stream.
fn fuzz(spec: &str, events: &[Value], whole: &Value) {
    let model = model(spec);
    berth_fuzz::run(300, |rng| {
        let streamed = !rng.one_in(4);
        let mut values = if streamed { events.to_vec() } else { vec![whole.clone()] };
        for _ in 0..rng.below(4) {
            let index = rng.below(values.len());
            mutate_json(rng, &mut values[index]);
        }
        let mut bytes = values[0].to_string().into_bytes();
        if streamed {
            rng.rearrange(&mut values);
            let end = rng.pick(&["\n", "\r\n", "\r"]);
            bytes = values.iter().flat_map(|value| format!("data: {value}{end}{end}").into_bytes()).collect();
        }
        if rng.one_in(2) {
            bytes = rng.mutate(&bytes, WORDS);
        }
        let (reply, shown) = read(&model, streamed, vec![&bytes]);
        let (again, shown_again) = read(&model, streamed, rng.pieces(&bytes));
        assert_eq!((outline(&reply), shown), (outline(&again), shown_again), "{}", bytes.escape_ascii());
        reply.map(|reply| assert_usable(&model, reply.message)).is_ok()
    });
}

fn model(spec: &str) -> ApiModel {
    ApiModel::builder(spec).base_url("http://model.invalid").api_key("none").build().unwrap()
}

/// Also gives the text that was shown on the way.
fn read(model: &ApiModel, streamed: bool, pieces: Vec<&[u8]>) -> (Result<Reply, Failure>, String) {
    let pieces: Vec<io::Result<_>> = pieces.into_iter().map(|piece| Ok(piece.to_vec())).collect();
    let response = axum::http::Response::builder()
        .header("content-type", if streamed { "text/event-stream" } else { "application/json" })
        .body(reqwest::Body::wrap_stream(stream::iter(pieces)));
    let shown = Arc::new(Mutex::new(String::new()));
    let screen = shown.clone();
    let context = Context::new().on_event(move |event| {
        if let Event::TextDelta(text) | Event::ReasoningDelta(text) = event {
            screen.lock().unwrap().push_str(&text);
        }
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let reply = runtime.block_on(model.read(Body(response.unwrap().into()), &context));
    (reply, shown.lock().unwrap().clone())
}

/// All of a result but the ids that were made up for it.
fn outline(result: &Result<Reply, Failure>) -> String {
    static MADE_UP: LazyLock<Regex> = LazyLock::new(|| Regex::new("call_[0-9a-f]{32}").unwrap());
    MADE_UP.replace_all(&format!("{result:?}"), "call").into_owned()
}

/// A reply stays in its thread for good, so it must be fit to answer, to store and to send back.
fn assert_usable(model: &ApiModel, message: Message) {
    let mut ids = HashSet::new();
    for call in message.tool_calls() {
        assert!(!call.id.is_empty() && !call.name.is_empty() && ids.insert(&call.id), "{call:?}");
        assert!(serde_json::from_str::<Value>(&call.arguments).unwrap().is_object(), "{call:?}");
    }
    let stored = nested(json!(message), CHECKPOINT_DEPTH).to_string();
    let mut loaded: Value = serde_json::from_str(&stored).unwrap();
    let loaded = loaded.pointer_mut(&"/0".repeat(CHECKPOINT_DEPTH)).unwrap().take();
    assert_eq!(serde_json::from_value::<Message>(loaded).unwrap().text(), message.text());

    let results = message.tool_calls().map(|call| Block::ToolResult(ToolResult::error(call, "no")));
    let history = vec![Message::user("Go."), message.clone(), Message::new(Role::Tool, results.collect())];
    let request = model.body(&ModelRequest::new(history), &Context::new()).to_string();
    // A dialect may spell other ids anew.
    let mut plain = ids.iter().filter(|id| id.bytes().all(|byte| byte.is_ascii_alphanumeric()));
    assert!(plain.all(|id| request.matches(&format!("\"{id}\"")).count() >= 2), "{request}");
}

fn nested(value: Value, depth: usize) -> Value {
    (0..depth).fold(value, |value, _| Value::Array(vec![value]))
}

/// Changes one place in `value`, and leaves it JSON.
pub(crate) fn mutate_json(rng: &mut Rng, value: &mut Value) {
    let mut children: Vec<&mut Value> = match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    };
    if !children.is_empty() && !rng.one_in(5) {
        let index = rng.below(children.len());
        return mutate_json(rng, children.swap_remove(index));
    }
    let keys =
        ["type", "error", "content", "function", "input", "text", "id", "index", "refusal", "role", "name"];
    let words = [
        "",
        "a",
        "length",
        "max_tokens",
        "error",
        "text",
        "thinking",
        "tool_use",
        "message",
        "function_call",
        "{}",
    ];
    let odd = [
        json!(null),
        json!(true),
        json!(-1),
        json!(u64::MAX),
        json!(0.5),
        json!([]),
        json!({}),
        json!([null]),
    ];
    let new = match rng.below(8) {
        0..=2 => rng.pick(&odd).clone(),
        3..=5 => json!(rng.pick(&words)),
        6 => nested(json!(1), rng.below(130)),
        _ => nested(json!(1), rng.below(130)).to_string().into(),
    };
    match value {
        Value::Object(fields) if !rng.one_in(3) => drop(fields.insert((*rng.pick(&keys)).into(), new)),
        Value::Array(items) if rng.one_in(2) => rng.rearrange(items),
        Value::String(text) if rng.one_in(2) => *text = rng.mutate_text(text, WORDS),
        _ => *value = new,
    }
}
