//! What the service knows of one sandbox. The store keeps one such record for each.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use berth_proto::v1::Cause;
use serde::{Deserialize, Serialize};

use super::{KeptImage, Limits, Rule, State};

/// The tenant and the key that a sandbox belongs to. An owner has at most one sandbox at a time.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Owner {
    /// The tenant's id.
    pub(crate) tenant: String,
    pub(crate) key: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    pub(crate) id: String,
    /// The version of the stored record. It is 0 until the record is first saved.
    pub(crate) version: i64,
    /// The runtime's name for the sandbox's container and storage. A restore changes it.
    pub(crate) unit: String,
    pub(crate) owner: Owner,
    pub(crate) state: State,
    /// The cause of the latest change of state.
    pub(crate) cause: Cause,
    /// Whether the sandbox's limits count toward quotas, which they do from before it starts until it has
    /// stopped.
    pub(crate) awake: bool,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) details: Details,
}

/// The fields of a record that no query selects by. They are stored together, under these names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Details {
    pub(crate) template: String,
    /// The image that the sandbox stays on. Without one, it follows its template's image.
    pub(crate) image: Option<KeptImage>,
    /// The folder in which commands start, as its guest last named it.
    pub(crate) workdir: String,
    pub(crate) env: BTreeMap<String, String>,
    /// The hosts that the sandbox has been narrowed to. `None` stands for the template's list.
    pub(crate) allow: Option<Vec<Rule>>,
    /// Whether the key's own token made the sandbox, and its tenant has not set its hosts since.
    pub(crate) made_by_key: bool,
    /// Whether the key's own token has narrowed `allow`. The tenant's list is then in `granted`.
    pub(crate) narrowed_by_key: bool,
    pub(crate) granted: Option<Vec<Rule>>,
    /// The lower limits that the client asked for.
    pub(crate) lowered: Limits,
    /// The limits that the sandbox was last started with.
    pub(crate) limits: Limits,
    pub(crate) hard_disk: bool,
    /// The isolation that its guest last had, as the number of a `berth.v1.Isolation`.
    pub(crate) isolation: i32,
    pub(crate) abandon_after: Option<Duration>,
    pub(crate) created_at: Option<SystemTime>,
    pub(crate) expires_at: Option<SystemTime>,
    pub(crate) awake_until: Option<SystemTime>,
    /// Whether the sandbox is to be paused at `awake_until`.
    pub(crate) pauses_after_awake: bool,
    /// Whether a caller has had the sandbox paused, and nothing has used it since.
    pub(crate) paused_on_request: bool,
    /// Whether its user has the name and the home that programs for E2B expect.
    pub(crate) e2b_user: bool,
    /// Since when the sandbox has been idle, kept here for while the guest cannot be asked. A running
    /// sandbox has this only while it is awake for nothing but a copy of its files.
    pub(crate) idle_since: Option<SystemTime>,
    /// Whether the sandbox was started only so that its files could be copied, and stops again afterwards.
    pub(crate) stop_after_copy: bool,
    pub(crate) starts: u64,
    pub(crate) stopped_at: Option<SystemTime>,
    /// The cause of the last stop, as the number of a `berth.v1.Cause`.
    pub(crate) stop_cause: i32,
    /// What the runtime said of a guest that died.
    pub(crate) stop_detail: String,
    /// The replica that runs the sandbox's timers and takes its outward connections, if there are several.
    pub(crate) keeper: i64,
    /// The key that the sandbox's storage names, if the sandbox was recovered under another key.
    pub(crate) claimed_key: Option<String>,
    /// The tenant's id that the sandbox's storage names, if the sandbox was recovered into another tenant.
    pub(crate) claimed_tenant: Option<String>,
    /// Whether the sandbox came from the warm pool so recently that its storage may not name its owner yet.
    pub(crate) maybe_unclaimed: bool,
    /// Whether the sandbox's storage is gone or damaged. `stop_detail` then says how.
    pub(crate) storage_lost: bool,
    /// The hidden snapshot that has the sandbox's files, from the restore of a backup until it first starts. Its
    /// unit has no storage meanwhile.
    pub(crate) files_from_backup: Option<String>,
    /// The request id of the fork that made the sandbox, or of its latest restore, by which a retry is
    /// recognised.
    pub(crate) request_id: String,
}

impl Details {
    /// The hosts that the tenant has narrowed the sandbox to.
    pub(crate) fn granted_hosts(&self) -> Option<&Vec<Rule>> {
        if self.narrowed_by_key { self.granted.as_ref() } else { self.allow.as_ref() }
    }
}

impl Record {
    pub(crate) fn is_awake_only_for_copy(&self) -> bool {
        self.state == State::Running && self.details.idle_since.is_some()
    }
}
