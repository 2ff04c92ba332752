//! A response's schema, reduced to what the server takes. The whole schema is checked on arrival.

use schemars::{
    Schema,
    transform::{RecursiveTransform, Transform},
};
use serde_json::Value;

const REFUSED: [&str; 10] = [
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "uniqueItems",
];

pub(super) fn reduced(schema: &Value) -> Value {
    let Ok(mut reduced) = Schema::try_from(schema.clone()) else { return schema.clone() };
    RecursiveTransform(|schema: &mut Schema| {
        REFUSED.iter().for_each(|keyword| drop(schema.remove(*keyword)));
        if schema.get("properties").is_some() {
            schema.insert("additionalProperties".into(), false.into());
        }
        if let Some(choices) = schema.remove("oneOf") {
            schema.insert("anyOf".into(), choices);
        }
    })
    .transform(&mut reduced);
    reduced.into()
}

/// Returns whether the server can hold an answer to this schema. It takes only objects with fixed properties, lists of
/// one type, enums of one type, and no recursion.
pub(crate) fn can_enforce(schema: &Value) -> bool {
    const REFUSED_WHOLE: [&str; 7] =
        ["prefixItems", "patternProperties", "propertyNames", "not", "if", "contains", "allOf"];
    let Ok(mut copy) = Schema::try_from(schema.clone()) else { return false };
    let mut fits = !schema["$defs"].to_string().contains("\"$ref\"");
    RecursiveTransform(|part: &mut Schema| {
        let part = part.as_value();
        let is_object = part["type"] == "object"
            || part["type"].as_array().is_some_and(|kinds| kinds.contains(&"object".into()));
        let is_map = is_object && (part["properties"].is_null() || part["additionalProperties"].is_object());
        let is_nullable_enum = part["enum"]
            .as_array()
            .is_some_and(|options| options.contains(&Value::Null) || part["type"].is_array());
        let is_refused = REFUSED_WHOLE.iter().any(|keyword| part.get(keyword).is_some());
        fits &=
            !(is_map || is_nullable_enum || is_refused || part["items"].is_array() || part["$ref"] == "#");
    })
    .transform(&mut copy);
    fits
}
