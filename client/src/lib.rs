//! The Rust client of Berth's sandbox service.
//!
//! ```no_run
//! use berth_client::{Client, Command};
//!
//! # async fn example() -> Result<(), berth_client::Error> {
//! let sandbox = Client::from_env()?.sandbox("ada@example.com").await?;
//! sandbox.write("hello.py", "print(6 * 7)").await?;
//! let result = sandbox.run(Command::shell("python hello.py")).await?;
//! assert_eq!(result.text(), "42\n");
//! # Ok(())
//! # }
//! ```
//!
//! Calls that meet a passing fault are repeated under their first id, so nothing runs twice, and
//! streams resume from the byte where they were cut.

mod client;
mod command;
mod connection;
mod error;
mod file_types;
mod files;
mod outcome;
mod process;
mod run;
mod sandbox;
mod transfer;

pub use client::{Acquire, Client, ClientBuilder, SandboxPage, Template};
pub use command::{Capture, Command, OutputMode};
pub use error::{Error, ErrorKind, Result};
pub use file_types::{Content, Entry, EntryKind, Found, Grep, Match, Page, Truncation};
pub use outcome::{Captured, End, Notice, NoticeKind, Outcome, Output, ProcessInfo, RunResult};
pub use process::{Event, Events, Process, Stdin};
pub use sandbox::{Sandbox, SandboxInfo, SandboxState};
pub use transfer::{Download, TreeDownload};
