//! The service's agents, as LangGraph's assistants.

use axum::{Json, extract::Path, http::StatusCode};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::{
    exchange::{Call, HttpError, HttpResult, JsonBody, window},
    objects::time,
};

/// Clients tell an assistant's id from a graph's by its being a UUID.
pub(super) fn assistant_id(agent: &str) -> String {
    let mut bytes = [0; 16];
    bytes.copy_from_slice(&Sha256::digest(agent)[..16]);
    uuid::Builder::from_random_bytes(bytes).into_uuid().to_string()
}

impl Call {
    /// The name of the agent that has this name or this assistant's id.
    pub(super) fn agent(&self, id: &str) -> Option<String> {
        self.core.agents.keys().find(|name| *name == id || assistant_id(name) == id).cloned()
    }

    pub(super) fn no_such_assistant(&self) -> HttpError {
        let names = self.core.agents_for(&self.caller).join(", ");
        HttpError::new(StatusCode::NOT_FOUND, format!("there is no such assistant; choose from: {names}"))
    }
}

fn assistant(name: &str) -> Value {
    json!({
        "assistant_id": assistant_id(name),
        "graph_id": name,
        "name": name,
        "config": {},
        "context": {},
        "version": 1,
        "created_at": time(0, 0),
        "updated_at": time(0, 0),
        "metadata": {"created_by": "system"},
    })
}

#[derive(Deserialize)]
pub(super) struct Search {
    graph_id: Option<String>,
    metadata: Option<Map<String, Value>>,
    limit: Option<u32>,
    offset: Option<u32>,
}

pub(super) async fn search(call: Call, JsonBody(search): JsonBody<Search>) -> Json<Value> {
    let (skipped, count) = window(search.offset, search.limit);
    let is_wanted = |assistant: &Value| {
        search.graph_id.as_ref().is_none_or(|name| assistant["graph_id"] == *name)
            && search.metadata.iter().flatten().all(|(name, value)| assistant["metadata"][name] == *value)
    };
    let names = call.core.agents_for(&call.caller);
    Json(names.iter().map(|name| assistant(name)).filter(is_wanted).skip(skipped).take(count).collect())
}

pub(super) async fn get(call: Call, Path(id): Path<String>) -> HttpResult<Json<Value>> {
    let name = call.agent(&id).filter(|name| call.core.agents_for(&call.caller).contains(name));
    Ok(Json(assistant(&name.ok_or_else(|| call.no_such_assistant())?)))
}
