//! The harness through its public API, against a model server that is faked at the wire.

mod execute;
mod failures;
mod file_tools;
mod middleware;
mod requests;
mod server;
mod steps;
mod streams;
