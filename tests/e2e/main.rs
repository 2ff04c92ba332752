//! End-to-end tests of the built binary against real containers.

mod agent;
mod agent_cli;
mod agent_crashes;
mod agent_examples;
mod api;
mod bad_input;
mod cli;
mod commands;
mod compose;
mod confinement;
mod disk;
mod every_rpc;
mod faults;
mod files;
mod idle;
mod lifecycle;
mod local;
mod monitor;
mod output;
mod pool;
mod quotas;
mod recovery;
mod resuming;
mod runaway;
mod snapshots;
mod state_machine;
#[path = "../support/mod.rs"]
mod support;
mod templates;
mod tls;
mod tokens;
mod traces;
mod transfers;
