//! What replicas say to each other. Two releases meet during an upgrade, so a message only ever gains
//! fields that have defaults.

use std::{collections::HashSet, time::SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::domain::Owner;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Envelope {
    Question { from: i64, number: u64, message: Message },
    Answer { from: i64, number: u64, answer: Value },
}

/// One that says that something has changed names it, and the hearer reads it from the store.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Message {
    /// Answered with what replicas must agree on.
    Joined,
    Sandbox {
        owner: Owner,
    },
    Token {
        id: String,
    },
    Tenant {
        id: String,
    },
    /// With no key, the whole tenant has been erased.
    Erased {
        tenant: String,
        key: Option<String>,
    },
    Secret {
        tenant: String,
        name: String,
        key: String,
    },
    /// Answered with when the sandbox was last called and last worked in. With `idle_since`, the
    /// hearer stops passing calls to it unless it has worked after that.
    Use {
        owner: Owner,
        idle_since: Option<SystemTime>,
    },
    /// The sender has closed its link, and will not know these times any more.
    Left {
        owner: Owner,
        last_call: SystemTime,
        last_work: SystemTime,
    },
    /// Answered with a sandbox that may be stopped for the tenant's sake, and how idle it must be.
    Victim {
        tenant: String,
        on_host: bool,
        /// The fingerprints of those that have been tried.
        #[serde(default)]
        asked: HashSet<u32>,
    },
    /// Answered with whether a warm sandbox was given up.
    ShrinkPool,
    /// Answered with how many of the tenant's commands run, and whether that with this digest is one.
    Commands {
        tenant: String,
        digest: String,
    },
    FlushAudit,
    #[serde(other)]
    Unknown,
}
