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

/// A message about a change only names what has changed, and the receiver reads that from the store.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Message {
    /// A replica has started. The answer is the settings that replicas must agree on.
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
    /// The answer is when the sandbox was last called and last worked in. With `idle_since`, the receiver
    /// stops passing calls to it unless it has worked after that.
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
    /// The answer is a sandbox that may be stopped for the tenant's sake, and how idle it must be.
    Victim {
        tenant: String,
        on_host: bool,
        /// The fingerprints of the sandboxes that have been tried.
        #[serde(default)]
        asked: HashSet<u32>,
    },
    /// The answer is whether a warm sandbox was given up.
    ShrinkPool,
    /// The answer is how many of the tenant's commands run, and whether the command with this digest is
    /// among them.
    Commands {
        tenant: String,
        digest: String,
    },
    FlushAudit,
    #[serde(other)]
    Unknown,
}
