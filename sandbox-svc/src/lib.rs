//! Berth's sandbox service: the gRPC API, the lifecycle of sandboxes, their store and their runtime.
//!
//! This crate is internal to the `berth` binary. Programs use the service through `berth-client`.

mod access;
mod api;
mod audit;
mod budget;
mod commands;
mod config;
mod data_dir;
mod doctor;
mod duties;
mod erase;
mod host;
mod identity;
mod instance_lock;
mod lifecycle;
mod link;
mod listener;
mod metrics;
mod migrate;
mod network;
mod replicas;
mod reserve;
mod runtime;
mod server;
mod snapshots;
mod store;
mod transport;

use std::time::{Duration, SystemTime};

pub use config::{Config, Tls, read_toml};
pub use data_dir::DataDir;
pub use doctor::{Finding, Verdict, examine_host, examine_metrics};
pub use identity::Identity;
pub use listener::{Pems, listen, local_url};
pub use migrate::migrate;
pub use runtime::kubernetes::inside::run_in_pod;
pub use server::Server;

/// The `tracing` target of the spans that are meant for export, and not for the log.
pub const TRACE_TARGET: &str = "berth::trace";

/// Any longer time is taken as this, so that adding one to a clock never overflows.
const FOREVER: Duration = Duration::from_hours(100 * 365 * 24);

/// Why the service cannot start or go on. The message names the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// No critical section here leaves its data half changed, so a panic elsewhere need not spread.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

fn new_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// Waits for a time of day, or for ever. It looks at the clock again each minute, as that can jump.
async fn sleep_until(time: Option<SystemTime>) {
    let Some(time) = time else { return std::future::pending().await };
    while let Ok(left) = time.duration_since(SystemTime::now()) {
        tokio::time::sleep(left.min(Duration::from_mins(1))).await;
    }
}

/// The name of an enum's variant as words: `TimedOut` gives "timed out".
fn words(variant: impl std::fmt::Debug) -> String {
    let mut words = String::new();
    for letter in format!("{variant:?}").chars() {
        words.extend((letter.is_uppercase() && !words.is_empty()).then_some(' '));
        words.push(letter.to_ascii_lowercase());
    }
    words
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Self {
        Self(status.message().into())
    }
}
