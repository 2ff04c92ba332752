//! Berth's sandbox service: the gRPC API, the lifecycle of sandboxes, their store and their runtime.
//!
//! This crate is internal to the `berth` binary. Programs use the service through `berth-client`.

mod api;
mod config;
mod data_dir;
mod doctor;
mod lifecycle;
mod link;
mod runtime;
mod server;
mod store;

pub use config::Config;
pub use data_dir::DataDir;
pub use doctor::{Finding, Verdict, examine_host};
pub use server::Server;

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
