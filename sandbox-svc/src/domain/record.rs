//! What the service knows of one sandbox. The store keeps one such record for each.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use berth_proto::v1::Cause;
use serde::{Deserialize, Serialize};

use super::{Limits, Rule, State};

/// A sandbox's identity.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Owner {
    /// The tenant's id.
    pub(crate) tenant: String,
    pub(crate) key: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    pub(crate) id: String,
    /// 0 until it is first saved.
    pub(crate) version: i64,
    /// The runtime's name for its container and storage. A restore changes it.
    pub(crate) unit: String,
    pub(crate) owner: Owner,
    pub(crate) state: State,
    /// Of the latest change of state.
    pub(crate) cause: Cause,
    /// Whether its limits count toward quotas: from before it starts until it has stopped.
    pub(crate) awake: bool,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) details: Details,
}

/// What no query selects by.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Details {
    pub(crate) template: String,
    pub(crate) env: BTreeMap<String, String>,
    /// The hosts that it has been narrowed to.
    pub(crate) allow: Option<Vec<Rule>>,
    /// The key's own token made it, and its tenant has not set its hosts since.
    pub(crate) made_by_key: bool,
    /// The key's own token has narrowed `allow`, from `granted`.
    pub(crate) narrowed_by_key: bool,
    pub(crate) granted: Option<Vec<Rule>>,
    /// What the client asked for.
    pub(crate) lowered: Limits,
    /// What it was last started with.
    pub(crate) limits: Limits,
    pub(crate) hard_disk: bool,
    pub(crate) abandon_after: Option<Duration>,
    pub(crate) created_at: Option<SystemTime>,
    pub(crate) expires_at: Option<SystemTime>,
    pub(crate) awake_until: Option<SystemTime>,
    /// The guest's idle clock, for while the guest cannot be asked. A running sandbox has this only
    /// while it is awake for nothing but a copy of its files.
    pub(crate) idle_since: Option<SystemTime>,
    /// It was started only so that its files could be copied, and stops again afterwards.
    pub(crate) stop_after_copy: bool,
    pub(crate) starts: u64,
    pub(crate) stopped_at: Option<SystemTime>,
    /// A `berth.v1.Cause`.
    pub(crate) stop_cause: i32,
    /// What the runtime said of a guest that died.
    pub(crate) stop_detail: String,
    /// The replica that keeps its timers and takes its connections, if there are several.
    pub(crate) keeper: i64,
    /// The key in its storage, if it was recovered under another.
    pub(crate) claimed_key: Option<String>,
    /// Likewise, the tenant's id.
    pub(crate) claimed_tenant: Option<String>,
    /// It came from the pool, and its storage may not name its owner yet.
    pub(crate) maybe_unclaimed: bool,
    /// Its storage is gone or damaged, as `stop_detail` says.
    pub(crate) storage_lost: bool,
    /// Of the fork that made it, or its latest restore.
    pub(crate) request_id: String,
}

impl Details {
    /// The hosts that its tenant has narrowed it to.
    pub(crate) fn granted_hosts(&self) -> Option<&Vec<Rule>> {
        if self.narrowed_by_key { self.granted.as_ref() } else { self.allow.as_ref() }
    }
}

impl Record {
    pub(crate) fn is_awake_only_for_copy(&self) -> bool {
        self.state == State::Running && self.details.idle_since.is_some()
    }
}
