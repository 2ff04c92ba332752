//! Threads, runs and messages in the form that LangGraph's clients read.

use std::collections::HashMap;
use std::time::{Duration, UNIX_EPOCH};

use berth_proto::v1::{self, ThreadStatus, WhenBusy};
use serde_json::{Map, Value, json};

use super::assistants::assistant_id;
use crate::{
    Approval, Block, Message, Role, State, Todos, ToolCall, service::threads::with_id, state::Structured,
};

/// A larger file of a thread's own is left out of its values, which are sent again at every step.
const SHOWN_FILE_BYTES: usize = 256 << 10;

pub(super) fn time(seconds: i64, nanos: i32) -> String {
    let at = UNIX_EPOCH + Duration::new(seconds as u64, nanos as u32);
    // Python before 3.11 does not read a `Z`.
    humantime::format_rfc3339_micros(at).to_string().replace('Z', "+00:00")
}

pub(super) fn public_id(thread: &v1::Thread) -> &str {
    if thread.external_id.is_empty() { &thread.id } else { &thread.external_id }
}

pub(super) fn thread_status(thread: &v1::Thread) -> &'static str {
    match thread.status() {
        ThreadStatus::Running => "busy",
        ThreadStatus::Waiting => "interrupted",
        ThreadStatus::Failed | ThreadStatus::TimedOut => "error",
        _ => "idle",
    }
}

pub(super) fn thread(thread: &v1::Thread, state: &State) -> Value {
    let mut metadata: Map<String, Value> = serde_json::from_str(&thread.metadata).unwrap_or_default();
    if !thread.agent.is_empty() {
        metadata.insert("graph_id".into(), json!(thread.agent));
        metadata.insert("assistant_id".into(), json!(assistant_id(&thread.agent)));
    }
    let by_task =
        |interrupt: Value| (interrupt["id"].as_str().unwrap_or_default().to_owned(), json!([interrupt]));
    let updated_at = thread.updated_at.map(|at| time(at.seconds, at.nanos));
    json!({
        "thread_id": public_id(thread),
        "created_at": thread.created_at.map(|at| time(at.seconds, at.nanos)),
        "updated_at": updated_at,
        "state_updated_at": updated_at,
        "metadata": metadata,
        "status": thread_status(thread),
        "values": values(&thread.id, state, usize::MAX),
        "interrupts": interrupt(&waiting(thread, state)).map(by_task).into_iter().collect::<Map<_, _>>(),
    })
}

/// A running thread's saved state can still show calls that have just been decided.
pub(super) fn waiting(thread: &v1::Thread, state: &State) -> Vec<Approval> {
    if thread.status() == ThreadStatus::Waiting { state.approvals() } else { Vec::new() }
}

pub(super) fn run_status(run: &v1::AgentRun) -> &'static str {
    match run.status() {
        ThreadStatus::Idle | ThreadStatus::Unspecified => "pending",
        ThreadStatus::Running => "running",
        ThreadStatus::Finished | ThreadStatus::Waiting => "success",
        ThreadStatus::Cancelled => "interrupted",
        ThreadStatus::Failed => "error",
        ThreadStatus::TimedOut => "timeout",
    }
}

pub(super) fn run(thread: &v1::Thread, run: &v1::AgentRun) -> Value {
    let strategy = match run.when_busy() {
        WhenBusy::Unspecified => "reject",
        WhenBusy::Interrupt => "interrupt",
        WhenBusy::Enqueue => "enqueue",
    };
    let mut metadata: Map<String, Value> = serde_json::from_str(&run.metadata).unwrap_or_default();
    metadata.shift_remove(super::translator::MODES_FIELD);
    json!({
        "run_id": run.id,
        "thread_id": public_id(thread),
        "assistant_id": assistant_id(&thread.agent),
        "created_at": run.created_at.map(|at| time(at.seconds, at.nanos)),
        "updated_at": run.ended_at.or(run.started_at).or(run.created_at).map(|at| time(at.seconds, at.nanos)),
        "metadata": metadata,
        "multitask_strategy": strategy,
        "status": run_status(run),
        "error": Some(&run.error).filter(|error| !error.is_empty()),
    })
}

/// All of the calls that wait make one interrupt.
pub(super) fn interrupt(approvals: &[Approval]) -> Option<Value> {
    let request = |Approval { call, gate, .. }: &Approval| json!({"name": call.name, "args": arguments(call), "description": gate.description});
    let config = |Approval { call, gate, .. }: &Approval| json!({"action_name": call.name, "allowed_decisions": gate.allowed, "needs_reviewer": gate.needs_reviewer});
    let value = json!({
        "action_requests": approvals.iter().map(request).collect::<Value>(),
        "review_configs": approvals.iter().map(config).collect::<Value>(),
    });
    Some(json!({"id": approvals.first()?.id, "value": value}))
}

/// The interrupt with which a run ended, from the data of its last event.
pub(super) fn interrupt_of_end(end: &Value) -> Option<Value> {
    let approvals: Vec<Approval> = serde_json::from_value(end["approvals"].clone()).ok()?;
    interrupt(&approvals).filter(|_| end["status"] == "waiting")
}

/// The values of a thread, with only its first `count` messages.
pub(super) fn values(thread_id: &str, state: &State, count: usize) -> Value {
    let mut values = json!({"messages": messages(thread_id, state.messages(), 0, count)});
    if let Ok(Todos(todos)) = state.slot()
        && !todos.is_empty()
    {
        values["todos"] = json!(todos);
    }
    if let Ok(Structured(Some(response))) = state.slot()
        && count >= state.messages().len()
    {
        values["structured_response"] = response;
    }
    let text_file = |path: String| {
        let content = state.file(&path).filter(|content| content.len() <= SHOWN_FILE_BYTES)?;
        Some((path, json!(str::from_utf8(&content).ok()?)))
    };
    let files: Map<_, _> = state.file_paths().into_iter().filter_map(text_file).collect();
    if !files.is_empty() {
        values["files"] = files.into();
    }
    values
}

/// Converts the messages from the index `from` until `to`. A message of results becomes one for each call.
pub(super) fn messages(thread_id: &str, all: &[Message], from: usize, to: usize) -> Vec<Value> {
    let mut converted = Vec::new();
    let mut names = tool_names(all.iter().take(from).rfind(|earlier| earlier.role != Role::Tool));
    for (index, stored) in all.iter().enumerate().take(to).skip(from) {
        let message = with_id(stored, thread_id, index);
        let id = message.id.as_deref().unwrap_or_default();
        if message.role != Role::Tool {
            converted.push(self::message(&message, id));
            names = tool_names(Some(stored));
            continue;
        }
        for (number, result) in message.tool_results().enumerate() {
            converted.push(json!({
                "type": "tool",
                "id": if number == 0 { id.into() } else { format!("{id}-{number}") },
                "content": content(&result.blocks),
                "tool_call_id": result.call_id,
                "name": names.get(&*result.call_id),
                "status": if result.is_error { "error" } else { "success" },
            }));
        }
    }
    converted
}

/// The tool of each of a message's calls, by the call's id.
fn tool_names(message: Option<&Message>) -> HashMap<&str, &str> {
    message.into_iter().flat_map(Message::tool_calls).map(|call| (&*call.id, &*call.name)).collect()
}

fn message(message: &Message, id: &str) -> Value {
    let mut converted = json!({
        "type": if message.role == Role::Assistant { "ai" } else { "human" },
        "id": id,
        "content": content(&message.blocks),
        "additional_kwargs": {},
        "response_metadata": {"created_at": message.created_at},
    });
    if message.role == Role::Assistant {
        let call = |call: &ToolCall| json!({"type": "tool_call", "id": call.id, "name": call.name, "args": arguments(call)});
        converted["content"] = json!(message.text());
        converted["tool_calls"] = message.tool_calls().map(call).collect();
        let thought = |block: &Block| match block {
            Block::Reasoning { text, .. } => text.clone(),
            _ => String::new(),
        };
        let reasoning: String = message.blocks.iter().map(thought).collect();
        if !reasoning.is_empty() {
            converted["additional_kwargs"]["reasoning_content"] = reasoning.into();
        }
    }
    converted
}

fn arguments(call: &ToolCall) -> Value {
    call.parse().unwrap_or_else(|_| json!({}))
}

fn content(blocks: &[Block]) -> Value {
    if !blocks.iter().any(|block| matches!(block, Block::Image { .. })) {
        return crate::conversation::text_of(blocks).into();
    }
    let convert = |block: &Block| match block {
        Block::Text { text } => Some(json!({"type": "text", "text": text})),
        // Python's clients read `mime_type`, and JavaScript's `mimeType`.
        Block::Image { media_type, base64 } => Some(json!({
            "type": "image", "source_type": "base64", "mime_type": media_type, "mimeType": media_type, "data": base64,
        })),
        _ => None,
    };
    blocks.iter().filter_map(convert).collect()
}
