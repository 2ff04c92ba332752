//! The Rust client of Berth's sandbox service, and with [`AgentClient`] of its agent service.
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

mod admin;
mod agent_accounts;
mod agent_memory;
mod agents;
mod backup;
mod builder;
mod cell;
mod client;
mod command;
mod connection;
mod encoded;
mod error;
mod file_types;
mod files;
mod monitor;
mod network;
mod outcome;
mod process;
mod retry;
mod run;
mod sandbox;
mod sandbox_info;
mod snapshots;
mod thread_info;
mod transfer;
mod upload;
mod watch;
mod wire;

pub use admin::{
    Erasure, Identity, NewToken, Quota, QuotaChange, QuotaField, Recovered, Recovery, Role, Tenant, Token,
};
pub use agent_accounts::{AgentAuditRecord, Budget, BudgetUse, Spending};
pub use agent_memory::{MemoryFile, MemoryMatch, MemoryMatches};
pub use agents::{AgentClient, Decision, NewThread, Prompt, ThreadEvent, ThreadEvents};
pub use backup::{DatabaseExport, ExportData, FilesExport};
pub use builder::ClientBuilder;
pub use bytes::Bytes;
pub use cell::{CellError, CellResult, Context};
pub use client::{Acquire, Client, SandboxPage};
pub use command::{Capture, Command, OutputMode};
pub use error::{Error, ErrorKind, Result};
pub use file_types::{Content, Entry, EntryKind, Found, Grep, Match, Page, Truncation};
pub use monitor::{
    AuditPage, AuditQuery, AuditRecord, EventQuery, SandboxEvent, SandboxEvents, SandboxUsage, TenantUsage,
    Totals,
};
pub use network::{NewSecret, Preview, Secret, Tunnel};
pub use outcome::{Captured, End, Notice, NoticeKind, Outcome, Output, ProcessInfo, RunResult};
pub use process::{Event, Events, Process, Stdin};
pub use sandbox::Sandbox;
pub use sandbox_info::{
    Cause, DiskLimit, Isolation, Limits, ProcessLimit, SandboxInfo, SandboxState, Template,
};
pub use snapshots::{Snapshot, SnapshotExport};
pub use thread_info::{Approval, RestorePoint, RunInfo, ThreadInfo, ThreadStatus};
pub use transfer::{Download, TreeDownload};
pub use watch::{Change, ChangeKind, Changes, Watch};
