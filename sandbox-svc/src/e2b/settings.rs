//! What E2B knows of a sandbox and Berth does not. It is kept in two of the sandbox's labels, which also mark the
//! sandbox as one that this front door may reach.

use std::collections::BTreeMap;

use berth_proto::v1::{Reason, Sandbox, SandboxRef, SandboxState};
use serde::{Deserialize, Serialize};

use super::Result;
use crate::{domain::CallError, service::Call};

/// Its value is [`Settings`], as JSON.
pub(super) const SETTINGS_LABEL: &str = "berth.e2b";
/// Its value lists the ids of the latest tokens that have connected, with commas. A signed URL or a visitor to a port
/// names no token, and so acts as one of these.
pub(super) const TOKENS_LABEL: &str = "berth.e2b.tokens";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Settings {
    /// The template, as the caller named it.
    pub(super) template: String,
    /// The timeout that it was created with, in seconds.
    pub(super) timeout: u64,
    pub(super) auto_pause: bool,
    pub(super) auto_resume: bool,
    /// Whether its ports are open without the traffic token. If the caller has not said, they are so only to the
    /// service's own machine.
    pub(super) public: Option<bool>,
    /// How many seconds it is kept once it is paused.
    pub(super) retention: Option<u64>,
}

/// A sandbox that was made through this front door.
#[derive(Clone)]
pub(super) struct Found {
    pub(super) sandbox: Sandbox,
    pub(super) settings: Settings,
}

impl Found {
    pub(super) fn of(sandbox: Sandbox) -> Option<Self> {
        let settings = serde_json::from_str(sandbox.labels.get(SETTINGS_LABEL)?).ok()?;
        (sandbox.state() != SandboxState::Destroying).then_some(Self { sandbox, settings })
    }

    pub(super) fn reference(&self) -> Option<SandboxRef> {
        Some(SandboxRef { key: self.sandbox.key.clone(), id: self.sandbox.id.clone() })
    }

    /// A sandbox that Berth has paused or stopped by itself wakes when it is used, and so counts as running.
    pub(super) fn is_paused(&self) -> bool {
        self.sandbox.paused_on_request
    }

    pub(super) fn metadata(&self) -> BTreeMap<&String, &String> {
        self.sandbox.labels.iter().filter(|(name, _)| !name.starts_with(SETTINGS_LABEL)).collect()
    }
}

pub(super) async fn find(call: Call, id: &str) -> Result<Found> {
    call.sandbox_with_id(id).await?.and_then(Found::of).ok_or_else(|| not_found(id))
}

pub(super) fn not_found(id: &str) -> CallError {
    let message =
        format!("sandbox {id:.64} was not found: it was killed, its timeout has passed, or it is paused");
    CallError::new(Reason::SandboxNotFound, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sandboxes keep this label across upgrades, so its form must not change.
    #[test]
    fn the_stored_label_opens() {
        let label = r#"{"auto_pause":true,"auto_resume":true,"public":false,"retention":7200,"template":"base","timeout":60}"#;
        let sandbox =
            Sandbox { labels: [(SETTINGS_LABEL.into(), label.into())].into(), ..Default::default() };
        let settings = serde_json::json!(Found::of(sandbox).unwrap().settings);
        assert_eq!(settings, serde_json::from_str::<serde_json::Value>(label).unwrap());
    }
}
