//! Turns a run's stored events into LangGraph's.
//!
//! A stream that is rejoined translates the run again from its start, and leaves out what the client has had. So
//! nothing is kept for a client between its connections, and any replica can serve it.

use std::collections::HashMap;

use axum::response::sse;
use berth_proto::v1;
use serde_json::{Value, json};

use super::{
    exchange::{Call, HttpError, HttpResult},
    objects,
    runs::ThreadRun,
};
use crate::{Block, Event, Message, Reply, Role, State};

/// The field of a run's metadata that holds the [flags](Modes::flags) of the modes with which it was made.
pub(super) const MODES_FIELD: &str = "berth/stream";

/// The kinds of event that a client has asked for.
#[derive(Clone, Copy, Default)]
pub(super) struct Modes {
    values: bool,
    messages: bool,
    updates: bool,
    pub(super) subgraphs: bool,
}

impl Modes {
    /// Reads a name or a list of names. Those for which Berth has no events are ignored, as UIs ask for several.
    pub(super) fn read(given: &Value, subgraphs: bool) -> HttpResult<Self> {
        let names = match given {
            Value::Null => &[],
            Value::Array(names) => names.as_slice(),
            name => std::slice::from_ref(name),
        };
        let has = |wanted: &str| names.iter().any(|name| name == wanted);
        let modes = Self {
            values: names.is_empty() || has("values"),
            messages: has("messages-tuple"),
            updates: has("updates"),
            subgraphs,
        };
        if !(modes.values || modes.messages || modes.updates) {
            return Err(HttpError::invalid("`stream_mode` must have values, messages-tuple or updates"));
        }
        Ok(modes)
    }

    pub(super) fn of_run(run: &v1::AgentRun) -> Self {
        let metadata: Value = serde_json::from_str(&run.metadata).unwrap_or_default();
        Self::from_flags(metadata[MODES_FIELD].as_str().unwrap_or("v"))
    }

    /// One letter for each mode.
    pub(super) fn flags(self) -> String {
        let flags = [(self.values, 'v'), (self.messages, 'm'), (self.updates, 'u'), (self.subgraphs, 's')];
        flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)).collect()
    }

    fn from_flags(flags: &str) -> Self {
        let [values, messages, updates, subgraphs] = ['v', 'm', 'u', 's'].map(|flag| flags.contains(flag));
        Self { values, messages, updates, subgraphs }
    }
}

/// The id of a sent event: the offset of the stored event, its place among those made from that, and the modes.
#[derive(Clone, Copy)]
pub(super) struct Position {
    offset: u64,
    part: u64,
    pub(super) modes: Modes,
}

impl Position {
    pub(super) fn parse(id: &str) -> HttpResult<Self> {
        let parse = || {
            let [offset, part, flags] = id.split('-').collect::<Vec<_>>()[..] else { return None };
            let modes = Modes::from_flags(flags);
            Some(Self { offset: offset.parse().ok()?, part: part.parse().ok()?, modes })
        };
        parse().ok_or_else(|| {
            HttpError::invalid("`Last-Event-ID` is not the id of an event; send -1 for all of them")
        })
    }

    fn id(self) -> String {
        format!("{}-{}-{}", self.offset, self.part, self.modes.flags())
    }
}

pub(super) fn failure(name: &str, message: &str) -> Value {
    json!({"error": name, "message": message})
}

/// What is known of the agent, or of one subagent, between its events.
#[derive(Default)]
struct Speaker {
    /// The id of the reply whose pieces have been sent.
    reply_id: Option<String>,
    /// A subagent's conversation is in no saved state for long, so it is put together from its events.
    messages: Vec<Message>,
}

pub(super) struct Translator {
    call: Call,
    found: ThreadRun,
    modes: Modes,
    last_seen: Option<Position>,
    /// By namespace, which is empty for the agent itself.
    speakers: HashMap<String, Speaker>,
    /// How many of the thread's messages have been reported.
    reported: Option<usize>,
    state: Option<State>,
    offset: u64,
    /// The names and data of what the current event has become.
    output: Vec<(String, Value)>,
}

impl Translator {
    pub(super) fn new(call: Call, found: ThreadRun, modes: Modes, last_seen: Option<Position>) -> Self {
        let (speakers, reported, state, offset, output) = Default::default();
        Self { call, found, modes, last_seen, speakers, reported, state, offset, output }
    }

    pub(super) fn metadata(&self) -> Option<sse::Event> {
        let id = Position { offset: 0, part: 0, modes: self.modes }.id();
        let data = json!({"run_id": self.found.run.id, "attempt": 1});
        self.last_seen
            .is_none()
            .then(|| sse::Event::default().event("metadata").data(data.to_string()).id(id))
    }

    pub(super) async fn translate(&mut self, event: v1::WatchThreadResponse) -> HttpResult<Vec<sse::Event>> {
        self.offset = event.offset;
        let data: Value = serde_json::from_str(&event.data).unwrap_or_default();
        let count = |name: &str| data[name].as_u64().unwrap_or(0) as usize;
        match &*event.r#type {
            // After a restart, the reply that was under way is made again under another id.
            "run_started" => self.speakers.values_mut().for_each(|speaker| speaker.reply_id = None),
            "reply_started" => self.speaker("").reply_id = data["id"].as_str().map(Into::into),
            "messages_saved" => {
                self.reported.get_or_insert(count("from"));
                self.report_messages(count("to")).await?;
            }
            "run_ended" => self.end(&data).await?,
            kind => {
                if let Ok(event) = serde_json::from_value(json!({"type": kind, "data": data})) {
                    self.agent_event("", event);
                }
            }
        }
        let mut events = Vec::new();
        for (part, (name, data)) in (1..).zip(self.output.drain(..)) {
            if self.last_seen.is_none_or(|last| (event.offset, part) > (last.offset, last.part)) {
                let id = Position { offset: event.offset, part, modes: self.modes }.id();
                events.push(sse::Event::default().event(name).data(data.to_string()).id(id));
            }
        }
        Ok(events)
    }

    fn speaker(&mut self, namespace: &str) -> &mut Speaker {
        self.speakers.entry(namespace.into()).or_default()
    }

    fn is_replaying(&self) -> bool {
        self.last_seen.is_some_and(|last| self.offset < last.offset)
    }

    fn emit(&mut self, kind: &str, namespace: &str, data: Value) {
        self.output.push((format!("{kind}{namespace}"), data));
    }

    fn emit_message(&mut self, namespace: &str, node: &str, message: Value) {
        let metadata = json!({
            "run_id": self.found.run.id,
            "thread_id": objects::public_id(&self.found.thread),
            "graph_id": self.found.thread.agent,
            "langgraph_node": node,
            "langgraph_checkpoint_ns": namespace.trim_start_matches('|'),
        });
        if self.modes.messages {
            self.emit("messages", namespace, json!([message, metadata]));
        }
    }

    fn agent_event(&mut self, namespace: &str, event: Event) {
        match event {
            Event::TextDelta(text) => self.chunk(namespace, json!({"content": text})),
            Event::ReasoningDelta(text) => {
                self.chunk(
                    namespace,
                    json!({"content": "", "additional_kwargs": {"reasoning_content": text}}),
                );
            }
            Event::Retry(_) => self.speaker(namespace).reply_id = None,
            Event::Reply(reply) => self.reply(namespace, reply),
            Event::ToolFinished(result) if !namespace.is_empty() => {
                self.add_to_subagent(namespace, Message::new(Role::Tool, vec![Block::ToolResult(result)]));
            }
            Event::Subagent(inner) if self.modes.subgraphs => {
                self.agent_event(&format!("{namespace}|tools:{}", inner.id), inner.event);
            }
            _ => {}
        }
    }

    fn chunk(&mut self, namespace: &str, mut chunk: Value) {
        let new_id = format!("{}-{}", self.found.run.id, self.offset);
        chunk["type"] = json!("AIMessageChunk");
        chunk["id"] = json!(self.speaker(namespace).reply_id.get_or_insert(new_id));
        if chunk.get("tool_call_chunks").is_none() {
            chunk["tool_call_chunks"] = json!([]);
        }
        self.emit_message(namespace, "model", chunk);
    }

    fn reply(&mut self, namespace: &str, Reply { mut message, usage, .. }: Reply) {
        let speaker = self.speaker(namespace);
        let text = if speaker.reply_id.is_some() { String::new() } else { message.text() };
        speaker.reply_id = speaker.reply_id.take().or(message.id.clone());
        let call = |(index, call): (usize, &crate::ToolCall)| json!({"type": "tool_call_chunk", "index": index, "id": call.id, "name": call.name, "args": call.arguments});
        let chunk = json!({
            "content": text,
            "tool_call_chunks": message.tool_calls().enumerate().map(call).collect::<Value>(),
            "usage_metadata": {
                "input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens, "total_tokens": usage.total(),
            },
            "chunk_position": "last",
        });
        self.chunk(namespace, chunk);
        message.id = self.speaker(namespace).reply_id.take();
        if !namespace.is_empty() {
            self.add_to_subagent(namespace, message);
        }
    }

    fn add_to_subagent(&mut self, namespace: &str, message: Message) {
        let mut all = std::mem::take(&mut self.speaker(namespace).messages);
        all.push(message);
        let name = namespace.rsplit(':').next().unwrap_or_default();
        self.report_new(namespace, objects::messages(name, &all, all.len() - 1, all.len()));
        if self.modes.values && !self.is_replaying() {
            self.emit("values", namespace, json!({"messages": objects::messages(name, &all, 0, all.len())}));
        }
        self.speaker(namespace).messages = all;
    }

    fn report_new(&mut self, namespace: &str, messages: Vec<Value>) {
        for group in messages.chunk_by(|a, b| a["type"] == b["type"]) {
            let node = match group[0]["type"].as_str() {
                Some("ai") => "model",
                Some("tool") => "tools",
                _ => continue,
            };
            if node == "tools" {
                group.iter().for_each(|result| self.emit_message(namespace, node, result.clone()));
            }
            if self.modes.updates {
                self.emit("updates", namespace, json!({node: {"messages": group}}));
            }
        }
    }

    /// Returns a state that has at least `count` messages, if the thread has.
    async fn state_with(&mut self, count: usize) -> HttpResult<&State> {
        let state = match self.state.take().filter(|state| state.messages().len() >= count) {
            Some(state) => state,
            None => self.call.core.state_of_run(&self.call.caller, &self.found.run).await?,
        };
        Ok(self.state.insert(state))
    }

    async fn report_messages(&mut self, count: usize) -> HttpResult<()> {
        let from = self.reported.replace(count).unwrap_or(count);
        if self.is_replaying() {
            return Ok(());
        }
        let (id, has_values) = (self.found.thread.id.clone(), self.modes.values);
        let state = self.state_with(count).await?;
        let mut new = objects::messages(&id, state.messages(), from, count);
        let values = has_values.then(|| objects::values(&id, state, count));
        // What comes before a prompt is the caller's own input.
        let input = new.iter().rposition(|message| message["type"] == "human").unwrap_or(0);
        self.report_new("", new.split_off(input));
        if let Some(values) = values {
            self.emit("values", "", values);
        }
        Ok(())
    }

    async fn end(&mut self, end: &Value) -> HttpResult<()> {
        let id = self.found.thread.id.clone();
        let run = self.call.run(&id, &self.found.run.id).await?;
        let count = run.messages as usize;
        // A crash can lose the event of the last save.
        if self.reported != Some(count) {
            self.report_messages(count).await?;
        }
        if let Some(interrupt) = objects::interrupt_of_end(end) {
            if self.modes.updates {
                self.emit("updates", "", json!({"__interrupt__": [interrupt]}));
            }
            if self.modes.values {
                let mut values = objects::values(&id, self.state_with(count).await?, count);
                values["__interrupt__"] = json!([interrupt]);
                self.emit("values", "", values);
            }
        }
        if !run.error.is_empty() {
            self.emit("error", "", failure("RunError", &run.error));
        }
        Ok(())
    }
}
