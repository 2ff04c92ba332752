//! Results for a person or, with `--json`, for a program. Both come from the same JSON objects.

use std::{process::ExitCode, time::SystemTime};

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::{Value, json};

use crate::terminal;

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Format {
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

impl Format {
    /// Prints a JSON array, or a table of the fields named in `columns`.
    pub(crate) fn list(self, objects: impl IntoIterator<Item = Value>, columns: &[&str]) -> Result<ExitCode> {
        let objects: Vec<Value> = objects.into_iter().collect();
        let row = |object: &Value| columns.iter().map(|name| cell(name, &object[name])).collect();
        let heading = columns.iter().map(|name| title(name).to_uppercase()).collect();
        let table = terminal::table([heading].into_iter().chain(objects.iter().map(row)));
        self.either(&json!(objects), table)
    }

    /// Prints a JSON object, or a line for each of its fields.
    pub(crate) fn object(self, object: &Value) -> Result<ExitCode> {
        let mut rows = Vec::new();
        flatten("", object, &mut rows);
        self.either(object, terminal::table(rows))
    }

    /// Prints `object` as JSON, or else `text`. An empty `text` prints nothing.
    pub(crate) fn either(self, object: &Value, text: impl AsRef<str>) -> Result<ExitCode> {
        if self.json {
            terminal::print(format_args!("{object:#}"))?;
        } else if !text.as_ref().is_empty() {
            terminal::print(text.as_ref())?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn flatten(prefix: &str, object: &Value, rows: &mut Vec<Vec<String>>) {
    for (name, value) in object.as_object().into_iter().flatten() {
        if value.is_object() && name != "labels" {
            flatten(&format!("{prefix}{}: ", title(name)), value, rows);
        } else {
            rows.push(vec![format!("{prefix}{}", title(name)), cell(name, value)]);
        }
    }
}

fn title(name: &str) -> String {
    name.trim_end_matches("_bytes").trim_end_matches("_at").replace('_', " ")
}

pub(crate) fn cell(name: &str, value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::Number(bytes) if name.ends_with("_bytes") => {
            ByteSize(bytes.as_u64().unwrap_or_default()).to_string()
        }
        Value::String(time) if name == "at" || name.ends_with("_at") => format!("{time:.19}Z"),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(|item| cell("", item)).collect::<Vec<_>>().join(","),
        Value::Object(pairs) => {
            let pairs: Vec<_> =
                pairs.iter().map(|(name, value)| format!("{name}={}", cell("", value))).collect();
            pairs.join(",")
        }
        other => other.to_string(),
    }
}

pub(crate) fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}
