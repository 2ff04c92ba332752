//! Putting tool calls together from their streamed fragments.

use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::DIALECT;
use crate::{
    Native, StopReason, ToolCall,
    conversation::arguments_text,
    model::{
        failure::Failure,
        wire::{self, CallMaker},
    },
};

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
        let arguments = arguments_text(&fragment["function"]["arguments"]);
        let same_call =
            |call: &PartialCall| (index.is_none() || call.index == index) && (id.is_empty() || call.id == id);
        let position = match self.0.iter().rposition(same_call) {
            Some(position) if !self.0[position].is_followed_by(name, &arguments) => position,
            _ => {
                wire::check_room(self.0.len())?;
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

    /// The calls in order of arrival.
    pub(super) fn finish(self, stop: &StopReason) -> Vec<ToolCall> {
        let mut maker = CallMaker::new(stop);
        let calls = self
            .0
            .into_iter()
            .filter(|call| !(call.id.is_empty() && call.name.is_empty() && call.arguments.is_empty()));
        let finish = |partial: PartialCall| {
            let mut call = maker.make(&partial.id, &partial.name, &partial.arguments);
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
