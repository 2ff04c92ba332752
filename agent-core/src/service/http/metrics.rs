//! Serves what has been spent in Prometheus's text format. The sums are the database's, so every replica has the same.

use std::fmt::Write;

use axum::{http::header::CONTENT_TYPE, response::IntoResponse};
use berth_proto::v1::Spending;
use serde::Deserialize;

use super::exchange::{Call, HttpResult, Query};
use crate::service::ServiceError;

type Value = fn(&Spending) -> f64;

const COUNTERS: [(&str, &str, Value); 5] = [
    ("model_calls", "Calls of models", |row| row.calls as f64),
    ("input_tokens", "Input tokens, cached or not", |row| row.usage.unwrap_or_default().input_tokens as f64),
    ("cache_read_tokens", "Input tokens from a cache", |row| {
        row.usage.unwrap_or_default().cache_read_tokens as f64
    }),
    ("output_tokens", "Output tokens", |row| row.usage.unwrap_or_default().output_tokens as f64),
    ("cost", "Cost, in the currency of the config's prices", |row| row.cost),
];

#[derive(Deserialize)]
pub(super) struct Grouping {
    by: Option<By>,
}

/// A series for each user is more than most Prometheus servers should hold, so it must be asked for.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum By {
    User,
}

fn escaped(label: &str) -> String {
    label.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

pub(super) async fn metrics(
    call: Call,
    Query(Grouping { by }): Query<Grouping>,
) -> HttpResult<impl IntoResponse> {
    call.caller.require_application("read the metrics")?;
    let tenant = (!call.caller.is_admin).then_some(&*call.caller.tenant);
    let rows = call.core.table.all_spending(tenant, by.is_some()).await.map_err(ServiceError::from)?;
    let mut text = String::new();
    for (name, help, value) in COUNTERS {
        let name = format!("berth_agent_{name}_total");
        let _ = writeln!(text, "# HELP {name} {help}.\n# TYPE {name} counter");
        for (tenant, row) in &rows {
            let mut labels = format!(r#"tenant="{}",model="{}""#, escaped(tenant), escaped(&row.model));
            if by.is_some() {
                let _ = write!(labels, r#",user="{}""#, escaped(&row.user));
            }
            let _ = writeln!(text, "{name}{{{labels}}} {}", value(row));
        }
    }
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}
