//! Putting tool calls together from their streamed fragments.

use std::collections::HashSet;

use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::DIALECT;
use crate::{Native, ToolCall, model::failure::Failure};

/// Far above any real reply. It bounds the search that each fragment makes.
const MOST_CALLS: usize = 1000;

#[derive(Default)]
pub(super) struct Calls(Vec<PartialCall>);

#[derive(Default)]
struct PartialCall {
    index: Option<u64>,
    id: String,
    name: String,
    arguments: String,
    unknown: Map<String, Value>,
}

impl Calls {
    pub(super) fn add(&mut self, fragment: &Value) -> Result<(), Failure> {
        let index = fragment["index"].as_u64();
        let id = fragment["id"].as_str().unwrap_or_default();
        let name = fragment["function"]["name"].as_str().unwrap_or_default();
        let arguments = match &fragment["function"]["arguments"] {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            parsed => parsed.to_string(),
        };
        let same_call =
            |call: &PartialCall| (index.is_none() || call.index == index) && (id.is_empty() || call.id == id);
        let position = match self.0.iter().rposition(same_call) {
            Some(position) if !self.0[position].is_followed_by(name, &arguments) => position,
            _ if self.0.len() == MOST_CALLS => {
                return Err(Failure::unusable(format!(
                    "sent more than {MOST_CALLS} tool calls in one reply"
                )));
            }
            _ => {
                self.0.push(PartialCall { index, id: id.into(), ..PartialCall::default() });
                self.0.len() - 1
            }
        };
        let call = &mut self.0[position];
        if call.name.is_empty() {
            call.name = name.into();
        }
        call.arguments += &arguments;
        call.keep_unknown(fragment);
        Ok(())
    }

    /// The calls in order of arrival. `cut_off` says that the reply ended against the model's will.
    pub(super) fn finish(self, cut_off: bool) -> Vec<ToolCall> {
        let mut ids = HashSet::new();
        let calls = self
            .0
            .into_iter()
            .filter(|call| !(call.id.is_empty() && call.name.is_empty() && call.arguments.is_empty()));
        let finish = |partial: PartialCall| {
            let id = if partial.id.is_empty() || !ids.insert(partial.id.clone()) {
                invented_id()
            } else {
                partial.id
            };
            // Servers refuse a history with a nameless call.
            let name = if partial.name.is_empty() { "unnamed" } else { &partial.name };
            let mut call = ToolCall::new(id, name, &partial.arguments);
            if cut_off && (call.malformed.is_some() || partial.arguments.trim().is_empty()) {
                call.malformed =
                    Some("the reply was cut off before they ended; send less in one call".into());
            }
            call.native = (!partial.unknown.is_empty()).then(|| Native::new(DIALECT, partial.unknown));
            call
        };
        calls.map(finish).collect()
    }
}

impl PartialCall {
    /// Whether a fragment begins another call, though neither its id nor its index says so. Some
    /// servers send whole calls that all have index 0; others repeat the name in each fragment.
    fn is_followed_by(&self, name: &str, arguments: &str) -> bool {
        let starts_over = || {
            arguments.trim_start().starts_with('{')
                && serde_json::from_str::<IgnoredAny>(&self.arguments).is_ok()
        };
        !name.is_empty() && !self.name.is_empty() && (name != self.name || starts_over())
    }

    fn keep_unknown(&mut self, fragment: &Value) {
        for (name, value) in fields_except(fragment, &["index", "id", "type", "function"]) {
            self.unknown.insert(name.clone(), value.clone());
        }
        for (name, value) in fields_except(&fragment["function"], &["name", "arguments"]) {
            self.unknown.entry("function").or_insert(Value::Null)[name] = value.clone();
        }
    }
}

fn fields_except<'a>(object: &'a Value, known: &'a [&str]) -> impl Iterator<Item = (&'a String, &'a Value)> {
    object
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, value)| !value.is_null() && !known.contains(&name.as_str()))
}

fn invented_id() -> String {
    format!("call_{}", uuid::Uuid::new_v4().simple())
}
