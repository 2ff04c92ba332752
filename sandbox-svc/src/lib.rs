//! Berth's sandbox service.
//!
//! The modules form layers that depend on each other in one direction. From the top:
//!
//! | Layer | Modules | Job |
//! | --- | --- | --- |
//! | Front doors | `server`, `api`, `e2b`, `transport` | Speak gRPC and E2B's protocol, and only translate |
//! | Core | `service`, `commands`, `previews` | Decides what a caller may do, records it, and does it |
//! | Sandboxes | `lifecycle`, `egress`, `snapshots`, `link` | Changes their state, and carries their traffic |
//! | Resources | `store`, `storage`, `runtime`, `replicas`, `access`, `audit` | The database, the containers, and who is who |
//! | Domain | `domain`, `config` | Types and rules, with no I/O |
//!
//! `layers.txt` has the full order, which `scripts/check-layers` enforces.
//!
//! This crate is internal to the `berth` binary. Programs use the service through `berth-client`.

// A smaller build still reads the whole config, in order to say which feature it lacks.
#![cfg_attr(not(all(feature = "kubernetes", feature = "s3")), allow(dead_code))]

mod access;
mod api;
mod audit;
pub mod backup;
mod budget;
mod clock;
mod commands;
mod config;
mod data_dir;
mod doctor;
mod domain;
mod e2b;
mod egress;
mod guest_rpc;
mod host;
mod identity;
mod instance_lock;
mod lifecycle;
mod link;
mod listener;
mod metrics;
mod migrate;
mod previews;
mod replicas;
mod reserve;
mod runtime;
mod server;
mod service;
mod snapshots;
mod storage;
mod store;
mod tasks;
mod transport;

use std::time::Duration;

pub use config::Config;
pub use data_dir::DataDir;
pub use doctor::{Examination, examine_host, examine_metrics};
pub use domain::{Finding, Verdict};
pub use e2b::{e2b_routes, e2b_variables};
pub use identity::Identity;
pub use migrate::migrate;
#[cfg(feature = "kubernetes")]
pub use runtime::kubernetes::inside::run_in_pod;
pub use server::Server;

/// The `tracing` target of the spans that are meant for export, and not for the log.
pub const TRACE_TARGET: &str = "berth::trace";

/// Any longer time is taken as this, so that adding one to a clock never overflows.
const FOREVER: Duration = Duration::from_hours(100 * 365 * 24);

/// The body of an HTTP request that is not a gRPC call.
type RequestBody = berth_common::DrainOnDrop<hyper::body::Incoming>;

/// Why the service cannot start or go on. The message names the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl From<berth_common::Error> for Error {
    fn from(error: berth_common::Error) -> Self {
        Self(error.to_string())
    }
}

/// The message for a config that needs a part which was left out of this build.
#[cfg(not(all(feature = "kubernetes", feature = "s3")))]
fn missing_feature(feature: &str) -> String {
    format!(
        "this `berth` was built without the feature `{feature}`; install a full build, as `cargo install` makes"
    )
}

/// No critical section here leaves its data half changed, so a panic elsewhere need not spread.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// The provider is named outright, since a program that links two of them has no default.
fn crypto() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    std::sync::Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn new_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}
