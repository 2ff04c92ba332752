//! A thread's state and its earlier states, which are made from its restore points.
//!
//! Each prompt gives two states: one from before it, to which an edit goes back, and one that ends with it, from
//! which a reply is made again. The newest state is named as the one before the next prompt will be.

use std::{collections::HashMap, fmt};

use axum::{Json, extract::Path};
use berth_proto::v1::{self, ThreadStatus};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    exchange::{Call, HttpError, HttpResult, JsonBody, window},
    objects,
};
use crate::State;

/// Each state has all of its messages, so a history ends early once it has this much.
const HISTORY_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) struct Checkpoint {
    pub(super) point: u64,
    pub(super) messages: usize,
}

/// Clients compare the ids as text, so later ones must sort later.
impl fmt::Display for Checkpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:010}-{:010}", self.point, self.messages)
    }
}

impl Checkpoint {
    pub(super) fn parse(id: &str) -> HttpResult<Self> {
        let parse = || {
            let (point, messages) = id.split_once('-')?;
            Some(Self { point: point.parse().ok()?, messages: messages.parse().ok()? })
        };
        parse().ok_or_else(|| {
            HttpError::invalid("that is not one of this thread's checkpoints; get its history")
        })
    }

    fn object(self, thread: &v1::Thread) -> Value {
        json!({"thread_id": objects::public_id(thread), "checkpoint_ns": "", "checkpoint_id": self.to_string()})
    }
}

pub(super) fn next_point(thread: &v1::Thread) -> u64 {
    thread.points.last().map_or(0, |last| last.number) + 1
}

/// Lists the checkpoints that lead to the present state, newest first, each with its time.
fn checkpoints(thread: &v1::Thread, state: &State) -> Vec<(Checkpoint, Option<String>)> {
    let now = Checkpoint { point: next_point(thread), messages: state.messages().len() };
    let mut found = vec![(now, thread.updated_at.map(|at| objects::time(at.seconds, at.nanos)))];
    // After a rewind, some points are of prompts that the thread no longer has. A prompt that was repeated has two.
    let points: HashMap<_, _> = thread.points.iter().map(|point| (&point.message_id, point)).collect();
    for (index, message) in state.messages().iter().enumerate().rev() {
        let Some(point) = message.id.as_ref().and_then(|id| points.get(id)) else { continue };
        let at = point.at.map(|at| objects::time(at.seconds, at.nanos));
        found.push((Checkpoint { point: point.number, messages: index + 1 }, at.clone()));
        found.push((Checkpoint { point: point.number, messages: point.messages as usize }, at));
    }
    found
}

fn states(thread: &v1::Thread, state: &State, before: Option<Checkpoint>, count: usize) -> Vec<Value> {
    let all = checkpoints(thread, state);
    let mut states = Vec::new();
    let mut bytes = 0;
    for (index, (checkpoint, at)) in all.iter().enumerate() {
        if states.len() >= count || bytes > HISTORY_BYTES {
            break;
        }
        if before.is_some_and(|before| *checkpoint >= before) {
            continue;
        }
        let mut object = json!({
            "values": {"messages": objects::messages(&thread.id, state.messages(), 0, checkpoint.messages)},
            "next": if index % 2 == 1 { json!(["model"]) } else { json!([]) },
            "tasks": [],
            "interrupts": [],
            "checkpoint": checkpoint.object(thread),
            "parent_checkpoint": all.get(index + 1).map(|(parent, _)| parent.object(thread)),
            "metadata": {"source": "loop", "step": checkpoint.messages, "parents": {}},
            "created_at": at,
        });
        if index == 0 {
            add_present(&mut object, thread, state);
        }
        bytes += object.to_string().len();
        states.push(object);
    }
    states
}

fn add_present(object: &mut Value, thread: &v1::Thread, state: &State) {
    object["values"] = objects::values(&thread.id, state, usize::MAX);
    if matches!(thread.status(), ThreadStatus::Idle | ThreadStatus::Finished | ThreadStatus::Cancelled) {
        return;
    }
    let interrupts = Vec::from_iter(objects::interrupt(&objects::waiting(thread, state)));
    let name = if state.pending_calls().next().is_some() { "tools" } else { "model" };
    let id = interrupts.first().map_or(json!(thread.run_id), |interrupt| interrupt["id"].clone());
    let error = Some(&thread.error).filter(|error| !error.is_empty());
    object["next"] = json!([name]);
    object["tasks"] = json!([{"id": id, "name": name, "error": error, "interrupts": interrupts}]);
    object["interrupts"] = json!(interrupts);
}

pub(super) async fn state(call: Call, Path(id): Path<String>) -> HttpResult<Json<Value>> {
    let thread = call.thread(&id).await?;
    let state = call.core.state(&thread.id).await?;
    Ok(Json(states(&thread, &state, None, 1).pop().unwrap_or_default()))
}

#[derive(Deserialize)]
pub(super) struct History {
    limit: Option<u32>,
    before: Option<Value>,
}

pub(super) async fn history(
    call: Call,
    Path(id): Path<String>,
    JsonBody(History { limit, before }): JsonBody<History>,
) -> HttpResult<Json<Value>> {
    let thread = call.thread(&id).await?;
    // It is an id, a checkpoint, or a config that holds one.
    let parse = |before: Value| {
        let forms = [&before, &before["checkpoint_id"], &before["configurable"]["checkpoint_id"]];
        Checkpoint::parse(forms.into_iter().find_map(Value::as_str).unwrap_or_default())
    };
    let before = before.map(parse).transpose()?;
    let state = call.core.state(&thread.id).await?;
    Ok(Json(states(&thread, &state, before, window(None, limit).1).into()))
}
