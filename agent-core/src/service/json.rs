//! The JSON objects that callers store with threads and runs, or give to tools.

use berth_proto::v1::Reason;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Caller, ServiceError, ServiceResult};

pub(super) type Object = Map<String, Value>;

const METADATA_BYTES: usize = 16 << 10;
/// A context can travel in a header, and servers take about twice this much of those.
const CONTEXT_BYTES: usize = 4 << 10;
/// The record that holds an object adds levels of its own, and must stay within what the JSON parser reads.
const DEEPEST: usize = 32;

/// A context for a run's tools, and who gave it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum GivenContext {
    Application(Object),
    User(Object),
}

impl Caller {
    /// Reads the context of a request, if it has one.
    pub(super) fn context(&self, json: &str) -> ServiceResult<Option<GivenContext>> {
        let kind = if self.is_application() { GivenContext::Application } else { GivenContext::User };
        Ok(parse(json, "context", CONTEXT_BYTES)?.map(kind))
    }

    /// Reads a context that is to stay with a thread.
    pub(super) fn lasting_context(&self, json: &str) -> ServiceResult<Option<Object>> {
        let context = parse(json, "context", CONTEXT_BYTES)?;
        if context.is_some() {
            self.require_application("set a thread's context")?;
        }
        Ok(context)
    }
}

pub(super) fn metadata(json: &str) -> ServiceResult<Object> {
    Ok(parse(json, "metadata", METADATA_BYTES)?.unwrap_or_default())
}

pub(super) fn text(object: &Object) -> String {
    serde_json::json!(object).to_string()
}

fn parse(json: &str, name: &str, most_bytes: usize) -> ServiceResult<Option<Object>> {
    if json.is_empty() {
        return Ok(None);
    }
    if json.len() > most_bytes {
        let message =
            format!("the {name} has over {} KiB; keep the rest in your own database", most_bytes >> 10);
        return Err(ServiceError::new(Reason::TooLarge, message));
    }
    let object: Object = serde_json::from_str(json)
        .map_err(|cause| ServiceError::invalid(format!("the {name} is not a JSON object: {cause}")))?;
    if object.values().any(|value| depth(value) > DEEPEST) {
        return Err(ServiceError::invalid(format!("the {name} is nested over {DEEPEST} deep; flatten it")));
    }
    Ok(Some(object))
}

pub(super) fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
