//! The harness through its public API, against a model server that is faked at the wire.

mod approvals;
mod backends;
mod config;
mod context_window;
mod databases;
mod dialects;
mod execute;
mod failures;
mod file_tools;
mod guards;
mod link_races;
mod long_threads;
mod middleware;
mod permissions;
mod postgres;
mod ready_made;
mod redaction;
mod requests;
mod server;
mod skills;
mod steps;
mod streams;
mod subagents;
mod threads;
mod tools;
mod wrapped_guards;
