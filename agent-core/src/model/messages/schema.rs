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
