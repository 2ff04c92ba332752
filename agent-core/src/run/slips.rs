//! Mends the harmless slips that models and servers make in a tool call, before anything else sees the call.
//!
//! A value is changed only if its tool's schema does not allow it as it is, and it has just one meaning.

use serde_json::{Map, Value};

use crate::{ToolCall, ToolSpec};

const DEEPEST: u32 = 16;

pub(crate) fn mend(call: &mut ToolCall, tools: &[ToolSpec]) {
    let Some(tool) = tool_named(&call.name, tools) else { return };
    if tool.name != call.name {
        call.name.clone_from(&tool.name);
    }
    let Ok(mut arguments) = serde_json::from_str::<Value>(&call.arguments) else { return };
    if mend_value(&mut arguments, &tool.parameters, &tool.parameters, 0) {
        call.arguments = arguments.to_string();
    }
}

/// Besides the exact name, this takes the likes of `functions.ls`, `default_api:ls`, `ls<|channel|>x` and `LS`.
fn tool_named<'a>(name: &str, tools: &'a [ToolSpec]) -> Option<&'a ToolSpec> {
    tools.iter().find(|tool| tool.name == name).or_else(|| {
        let bare = name.split("<|").next()?.rsplit(['.', ':']).next()?.trim();
        let mut alike = tools.iter().filter(|tool| tool.name.eq_ignore_ascii_case(bare));
        alike.next().filter(|_| alike.next().is_none())
    })
}

/// Returns the schemas of which a value must fit one. The list is empty if that cannot be told.
fn alternatives<'a>(schema: &'a Value, root: &'a Value, depth: u32) -> Vec<&'a Value> {
    if depth > DEEPEST {
        return Vec::new();
    }
    if let Some(target) = schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)) {
        return alternatives(target, root, depth + 4);
    }
    let Some(choices) =
        schema["anyOf"].as_array().or(schema["oneOf"].as_array()).filter(|_| schema["type"].is_null())
    else {
        return vec![schema];
    };
    let each: Option<Vec<_>> = choices
        .iter()
        .map(|choice| Some(alternatives(choice, root, depth + 4)).filter(|all| !all.is_empty()))
        .collect();
    each.unwrap_or_default().concat()
}

fn allows(schema: &Value, value: &Value) -> bool {
    let is_of = |kind: &Value| match kind.as_str() {
        Some("string") => value.is_string(),
        Some("integer") => value.is_i64() || value.is_u64(),
        Some("number") => value.is_number(),
        Some("boolean") => value.is_boolean(),
        Some("array") => value.is_array(),
        Some("object") => value.is_object(),
        Some("null") => value.is_null(),
        _ => true,
    };
    let has_type =
        schema["type"].as_array().map_or_else(|| is_of(&schema["type"]), |kinds| kinds.iter().any(is_of));
    has_type && schema["enum"].as_array().is_none_or(|allowed| allowed.contains(value))
}

/// Returns whether it has changed anything.
fn mend_value(value: &mut Value, schema: &Value, root: &Value, depth: u32) -> bool {
    let choices = alternatives(schema, root, depth);
    let mut is_changed = false;
    if !choices.iter().any(|choice| allows(choice, value))
        && let Some(meant) =
            choices.iter().find_map(|choice| meanings(value, choice).find(|meant| allows(choice, meant)))
    {
        *value = meant;
        is_changed = true;
    }
    let [schema] = choices.into_iter().filter(|choice| allows(choice, value)).collect::<Vec<_>>()[..] else {
        return is_changed;
    };
    match value {
        Value::Object(fields) => mend_fields(fields, schema, root, depth + 1) | is_changed,
        Value::Array(items) => items.iter_mut().fold(is_changed, |is_changed, item| {
            mend_value(item, &schema["items"], root, depth + 1) | is_changed
        }),
        _ => is_changed,
    }
}

fn mend_fields(fields: &mut Map<String, Value>, schema: &Value, root: &Value, depth: u32) -> bool {
    let mut is_changed = false;
    fields.retain(|name, value| {
        let own = &schema["properties"][name];
        let is_required =
            schema["required"].as_array().is_some_and(|names| names.iter().any(|each| each == name));
        let is_refused = || {
            let choices = alternatives(own, root, depth);
            !choices.is_empty() && !choices.iter().any(|choice| allows(choice, value))
        };
        // Models fill in an optional argument that they do not want.
        let is_left_out = !is_required && (value.is_null() || value == "" || value == "null") && is_refused();
        is_changed |= is_left_out || mend_value(value, own, root, depth);
        !is_left_out
    });
    is_changed
}

/// Returns what else the model may have meant by a value.
fn meanings(value: &Value, schema: &Value) -> impl Iterator<Item = Value> {
    let mut all = Vec::new();
    if let Value::String(text) = value {
        let is_alike =
            |option: &&Value| option.as_str().is_some_and(|option| option.eq_ignore_ascii_case(text.trim()));
        all.extend(schema["enum"].as_array().into_iter().flatten().find(is_alike).cloned());
        all.extend(text.trim().to_ascii_lowercase().parse::<bool>().ok().map(Value::from));
        all.extend(serde_json::from_str::<Value>(text).ok().filter(|parsed| !parsed.is_string()));
    }
    // The text of any other number may not be what the model wrote, as with 1.10.
    if value.is_i64() || value.is_u64() || value.is_boolean() {
        all.push(value.to_string().into());
    }
    let whole =
        |number: &Value| number.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < 1e15);
    all.extend(
        whole(all.last().filter(|_| value.is_string()).unwrap_or(value))
            .map(|number| Value::from(number as i64)),
    );
    all.into_iter()
}
