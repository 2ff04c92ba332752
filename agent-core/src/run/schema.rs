//! Rewrites a tool's JSON Schema to what providers take. What a portable schema loses is told to the model in words,
//! and is checked when a call arrives. What a plain one loses is left to the tool, which checks its own arguments.

use std::borrow::Cow;

use serde_json::{Map, Value, json};

/// Anthropic, OpenAI or both refuse these at the top of a tool's schema.
const NOT_AT_THE_TOP: [&str; 5] = ["allOf", "anyOf", "oneOf", "not", "enum"];
/// Providers' regular expressions lack these constructs.
const UNUSUAL_PATTERNS: [&str; 5] = ["\\p{", "\\P{", "(?=", "(?!", "(?<"];
/// Every provider takes these keywords.
const PLAIN: [&str; 4] = ["type", "description", "enum", "required"];
/// How many references are followed in one schema, which bounds a recursive one.
const MOST_REFERENCES: u32 = 64;
/// Servers also limit how deeply a request is nested.
const DEEPEST_REFERENCE: u32 = 6;
/// Alternatives can have alternatives, and through a reference themselves.
const DEEPEST_ALTERNATIVE: u32 = 2;

/// Returns the schema without the parts that a major provider is known to refuse.
pub(crate) fn portable(schema: &Value) -> Cow<'_, Value> {
    if NOT_AT_THE_TOP.iter().all(|keyword| schema.get(keyword).is_none()) && !has_unusual_pattern(schema) {
        return Cow::Borrowed(schema);
    }
    let mut adapted = flattened(schema, schema, 0);
    describe_patterns(&mut adapted);
    Cow::Owned(adapted)
}

fn is_unusual(pattern: &Value) -> bool {
    pattern.as_str().is_some_and(|pattern| UNUSUAL_PATTERNS.iter().any(|part| pattern.contains(part)))
}

fn has_unusual_pattern(value: &Value) -> bool {
    match value {
        Value::Object(fields) => is_unusual(&value["pattern"]) || fields.values().any(has_unusual_pattern),
        Value::Array(items) => items.iter().any(has_unusual_pattern),
        _ => false,
    }
}

fn describe_patterns(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            if fields.get("pattern").is_some_and(is_unusual) {
                let pattern = fields.shift_remove("pattern").unwrap_or_default();
                add_words(fields, &format!("It must match {}", pattern.as_str().unwrap_or_default()));
            }
            fields.values_mut().for_each(describe_patterns);
        }
        Value::Array(items) => items.iter_mut().for_each(describe_patterns),
        _ => {}
    }
}

fn add_words(schema: &mut Map<String, Value>, words: &str) {
    let earlier = schema.get("description").and_then(Value::as_str).unwrap_or_default();
    schema.insert("description".into(), format!("{earlier} {words}").trim().into());
}

fn resolved<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)).unwrap_or(schema)
}

/// Makes one object of the alternatives at the top, with the properties of them all.
fn flattened(schema: &Value, root: &Value, depth: u32) -> Value {
    let Some(mut top) = schema.as_object().filter(|_| depth <= DEEPEST_ALTERNATIVE).cloned() else {
        return schema.clone();
    };
    let names = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let mut properties = schema["properties"].as_object().cloned().unwrap_or_default();
    let mut required = names(&schema["required"]);
    for keyword in NOT_AT_THE_TOP {
        let Some(Value::Array(branches)) = top.shift_remove(keyword) else { continue };
        let branches: Vec<_> =
            branches.iter().map(|branch| flattened(resolved(branch, root), root, depth + 1)).collect();
        for (name, own) in branches.iter().filter_map(|branch| branch["properties"].as_object()).flatten() {
            match properties.get_mut(name) {
                None => drop(properties.insert(name.clone(), own.clone())),
                Some(earlier)
                    if earlier != own && keyword != "allOf" && schema["properties"].get(name).is_none() =>
                {
                    match earlier.get_mut("anyOf").and_then(Value::as_array_mut) {
                        Some(choices) => choices.push(own.clone()),
                        None => *earlier = json!({"anyOf": [earlier.take(), own]}),
                    }
                }
                Some(_) => {}
            }
        }
        let needs: Vec<_> = branches.iter().map(|branch| names(&branch["required"])).collect();
        for name in needs.iter().flatten() {
            if !required.contains(name)
                && (keyword == "allOf" || needs.iter().all(|each| each.contains(name)))
            {
                required.push(name.clone());
            }
        }
        if keyword != "allOf" && needs.iter().any(|each| !each.is_empty()) {
            add_words(&mut top, &format!("Give one of these sets of arguments: {}", json!(needs)));
        }
    }
    top.insert("properties".into(), properties.into());
    top.insert("required".into(), required.into());
    top.into()
}

/// Returns a portable schema with only the commonest keywords and no references, for a provider that has refused more.
pub(crate) fn plain(schema: &Value) -> Value {
    plain_part(schema, schema, 0, &mut 0)
}

fn plain_part(schema: &Value, root: &Value, depth: u32, references: &mut u32) -> Value {
    let choices = schema["anyOf"].as_array().or(schema["oneOf"].as_array()).or(schema["allOf"].as_array());
    let inner = match choices {
        Some(choices) => choices.iter().find(|choice| choice["type"] != "null"),
        None => schema.get("$ref").map(|_| resolved(schema, root)),
    };
    *references += u32::from(schema.get("$ref").is_some());
    let depth = depth + u32::from(schema.get("$ref").is_some());
    let is_enough = *references > MOST_REFERENCES || depth > DEEPEST_REFERENCE;
    let mut kept = match inner {
        Some(_) if is_enough && choices.is_none() => json!({"type": "object"}),
        Some(inner) => plain_part(inner, root, depth, references),
        None => json!({}),
    };
    PLAIN
        .iter()
        .filter_map(|&name| Some((name, schema.get(name)?)))
        .for_each(|(name, value)| kept[name] = value.clone());
    if let Some(kind) = schema["type"].as_array().and_then(|kinds| kinds.iter().find(|kind| *kind != "null"))
    {
        kept["type"] = kind.clone();
    }
    if let Some(only) = schema.get("const") {
        kept["enum"] = json!([only]);
    }
    for (name, own) in schema["properties"].as_object().into_iter().flatten() {
        kept["properties"][name] = plain_part(own, root, depth, references);
    }
    if schema["type"] == "array" || schema.get("items").is_some() {
        kept["items"] = plain_part(&schema["items"], root, depth, references);
    }
    // A choice among several schemas keeps none of them, so that it forbids nothing which they allow.
    let Some(fields) = kept.as_object_mut() else { return kept };
    if let Some(choices) =
        choices.filter(|choices| choices.iter().filter(|choice| choice["type"] != "null").count() > 1)
    {
        fields.retain(|name, _| {
            name == "description"
                || (name == "type" && choices.iter().all(|choice| choice["type"] == choices[0]["type"]))
        });
        add_words(fields, &format!("It must fit one of: {}", json!(choices)));
    }
    if let Some(Value::Array(options)) = fields.get_mut("enum") {
        options.retain(|option| !option.is_null());
    }
    kept
}
