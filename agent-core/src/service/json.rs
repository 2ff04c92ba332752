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
/// This is enough for 10,000 messages with a tool call in each.
const MOST_VALUES: usize = 250_000;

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

    /// Reads a thread's metadata. Applications find a user's threads by `user_id`, so no user may claim another's.
    pub(super) fn thread_metadata(&self, json: &str) -> ServiceResult<Object> {
        let metadata = metadata(json)?;
        if let Some(own) = self.user(String::new())?
            && metadata.get("user_id").is_some_and(|given| user_name(given).as_ref() != Some(&own))
        {
            let message =
                format!("this token is for the user {own:?}; give that as `user_id`, or leave it out");
            return Err(ServiceError::new(Reason::Forbidden, message));
        }
        Ok(metadata)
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

/// Reads the `user_id` of some metadata.
pub(super) fn user_name(value: &Value) -> Option<String> {
    match value {
        Value::String(name) if !name.is_empty() => Some(name.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

/// Refuses JSON texts with very many values before they are parsed, since a value takes far more memory than its text.
pub(super) fn check_values<'a>(texts: impl IntoIterator<Item = &'a [u8]>) -> ServiceResult<()> {
    if texts.into_iter().map(count_values).sum::<usize>() > MOST_VALUES {
        let message = format!("the request has over {MOST_VALUES} JSON values; send a shorter conversation");
        return Err(ServiceError::new(Reason::TooLarge, message));
    }
    Ok(())
}

/// Every value but the outermost follows a comma or an opening bracket.
fn count_values(json: &[u8]) -> usize {
    let mut count = 1;
    let mut is_in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => drop(bytes.next()),
            b',' | b'[' | b'{' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_counted_outside_of_strings() {
        assert_eq!(count_values(br#"{"a": [1, "x,\",[{\\"], "b": null}"#), 5);
    }
}
