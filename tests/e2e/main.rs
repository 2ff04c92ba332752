//! End-to-end tests of the built binary against real containers.

mod agent;
mod api;
mod bad_input;
mod cli;
mod commands;
mod compose;
mod confinement;
mod files;
mod lifecycle;
mod local;
mod output;
mod resuming;
mod runaway;
#[path = "../support/mod.rs"]
mod support;
mod transfers;
