//! The recovery metadata, which a guest keeps in its storage so that a lost database can be rebuilt.

use std::{collections::BTreeMap, time::SystemTime};

use berth_proto::{
    guest::{self, HelloRequest},
    v1::Reason,
};
use serde::{Deserialize, Serialize};

use super::{driver::Driver, loss::is_loss};
use crate::{
    domain::{CallError, KeptImage, Limits, Record, Rule, State},
    link::Link,
};

/// The parts of a record that recovery brings back. The lifetime is left out, since it may have been
/// renewed after the metadata was written.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct RecoveryMetadata {
    pub(super) id: String,
    /// The tenant's name. If it is missing, the name is the same as the id.
    pub(super) tenant_name: Option<String>,
    pub(super) labels: BTreeMap<String, String>,
    pub(super) env: BTreeMap<String, String>,
    pub(super) allow: Option<Vec<Rule>>,
    pub(super) narrowed_by_key: bool,
    pub(super) granted: Option<Vec<Rule>>,
    pub(super) lowered: Limits,
    pub(super) e2b_user: bool,
    pub(super) image: Option<KeptImage>,
    pub(super) created_at: Option<SystemTime>,
}

impl RecoveryMetadata {
    pub(super) fn of(record: &Record, tenant_name: String) -> String {
        let details = record.details.clone();
        let metadata = Self {
            id: record.id.clone(),
            tenant_name: Some(tenant_name),
            labels: record.labels.clone(),
            env: details.env,
            allow: details.allow,
            narrowed_by_key: details.narrowed_by_key,
            granted: details.granted,
            lowered: details.lowered,
            e2b_user: details.e2b_user,
            image: details.image,
            created_at: details.created_at,
        };
        serde_json::json!(metadata).to_string()
    }

    pub(super) fn read(owner: &guest::Owner) -> Self {
        serde_json::from_str(&owner.details).unwrap_or_default()
    }
}

impl Driver {
    /// Brings the metadata up to date, whatever the sandbox's state, and leaves it in that state. The
    /// guest of a stopped sandbox runs for a moment, outside every quota, and takes no call.
    pub(super) async fn write_recovery_metadata(&mut self) -> Result<(), CallError> {
        if self.current()?.state == State::Running {
            self.relink().await?;
        }
        let mut record = self.current()?;
        let sandboxes = self.sandboxes.clone();
        let written = match (record.state, self.slot.link()) {
            (State::Running, Some(link)) => self.send_metadata(&link, &record).await,
            // Its first start writes the metadata.
            _ if record.details.files_from_backup.is_some() => Ok(()),
            (State::Paused, _) => {
                sandboxes.runtime.set_paused(&record.unit, false).await?;
                let link = sandboxes.open_link(&record.unit, HelloRequest::default()).await;
                let written = async { self.send_metadata(&link?, &record).await }.await;
                sandboxes.runtime.set_paused(&record.unit, true).await?;
                written
            }
            _ => {
                let template = sandboxes.template_of(&record)?;
                let link = self.resume_unit(&mut record, &template).await;
                let written = async { self.send_metadata(&link?, &record).await }.await;
                sandboxes.runtime.stop(&record.unit).await?;
                written
            }
        };
        // A sandbox that has lost its storage cannot be recovered with outdated metadata either, so that is
        // no failure.
        written.or_else(|error| if is_loss(&error) { Ok(()) } else { Err(error) })
    }

    /// Sends the metadata to the guest, and reads it back to make sure that the guest could store it.
    async fn send_metadata(&self, link: &Link, record: &Record) -> Result<(), CallError> {
        let hello = self.sandboxes.hello(record);
        link.hello(hello.clone()).await?;
        if link.hello(HelloRequest::default()).await?.owner == hello.owner {
            return Ok(());
        }
        Err(CallError::new(Reason::DiskFull, "the sandbox's disk has no room for it; free some"))
    }
}
