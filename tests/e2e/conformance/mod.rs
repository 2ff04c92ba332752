//! What a sandbox is promised on every engine and runtime. `scripts/conformance` points these tests at one.
//!
//! Where hosts rightly differ, a test asks [`crate::support::host`] which result to expect.

mod commands;
mod confinement;
mod direct_connections;
mod disk;
mod doctor;
mod egress;
mod environment;
mod files;
mod folders;
mod guest_memory;
mod host;
mod images;
mod interpreter;
mod limits;
mod output;
mod ports;
mod restorable;
mod resuming;
mod root;
mod runaway;
mod secrets;
mod sharing;
mod snapshots;
mod templates;
mod terminal;
mod transfers;
mod unread_output;
