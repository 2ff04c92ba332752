//! What a caller asks of the lifecycle: which sandbox, how to make it, and what to change in it.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use berth_proto::{limits, v1::Reason};
use futures_util::future::BoxFuture;

use super::hosts;
use crate::clock;
use crate::{
    audit::Audit,
    config::Template,
    domain::{CallError, Limits, Owner, Record, Rule, short_image_name},
    snapshots::Files,
    store::AuditEntry,
};

/// The sandbox that a call is for.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub(crate) owner: Owner,
    /// If this is set, only the sandbox with this id is meant, and not another one of the same owner.
    pub(crate) id: Option<String>,
}

impl Target {
    pub(crate) fn exactly(record: &Record) -> Self {
        Self { owner: record.owner.clone(), id: Some(record.id.clone()) }
    }

    pub(super) fn accepts(&self, record: &Record) -> bool {
        self.id.as_ref().is_none_or(|id| *id == record.id)
    }

    /// Returns the record if it is the target's, and otherwise the error that says the sandbox does not
    /// exist.
    pub(super) fn pick(&self, found: Option<Record>) -> Result<Record, CallError> {
        found.filter(|record| self.accepts(record)).ok_or_else(|| {
            let key = &self.owner.key;
            if self.id.is_some() {
                return CallError::destroyed(format!(
                    "the sandbox of key {key:?} has been destroyed; acquire the key for a new one"
                ));
            }
            let message =
                format!("no sandbox has the key {key:?}; `berth ls` lists them, and `berth exec` makes one");
            CallError::new(Reason::SandboxNotFound, message)
        })
    }
}

/// The files with which to fill new storage. Nothing is read until the future is awaited.
pub(crate) type FileSource = BoxFuture<'static, Result<Files, CallError>>;

/// How to make the owner's sandbox if it has none.
#[derive(Default)]
pub(crate) struct SandboxSpec {
    pub(crate) template: String,
    /// Whether an existing sandbox must have that template.
    pub(crate) requires_template: bool,
    /// The image that the caller has asked for. An existing sandbox must have it too.
    pub(crate) image: Option<String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) allow: Option<Vec<Rule>>,
    /// Whether the caller may widen the list of hosts. A tenant or an admin may, and the key's own token
    /// may not.
    pub(crate) may_widen: bool,
    pub(crate) limits: Limits,
    pub(crate) e2b_user: bool,
    pub(crate) lifetime: Option<Duration>,
    pub(crate) abandon_after: Option<Duration>,
    pub(crate) files: Option<FileSource>,
    /// The audit record of the creation. It is written only if there is no sandbox yet, and then even if
    /// the caller has hung up.
    pub(crate) audit: Option<(Arc<Audit>, AuditEntry)>,
    /// The request id of a fork. A fork accepts an existing sandbox only if this very request made it.
    pub(crate) fork_id: Option<String>,
}

impl SandboxSpec {
    /// Whether the spec's list of hosts must be applied to a sandbox that exists. Without this, a key's
    /// token could escape the list by making the sandbox before its tenant does.
    pub(super) fn narrows(&self, record: &Record) -> bool {
        self.may_widen
            && self.allow.is_some()
            && record.details.made_by_key
            && record.details.granted_hosts().is_none()
    }

    /// Fails if an existing sandbox cannot stand in for the one that the spec describes.
    pub(super) fn accepts(&self, record: &Record, template_image: &str) -> Result<(), CallError> {
        let key = &record.owner.key;
        let template = &record.details.template;
        if self.fork_id.as_ref().is_some_and(|id| *id != record.details.request_id) {
            let message = format!(
                "key {key:?} has a sandbox already; fork to another key, or remove that sandbox first"
            );
            return Err(CallError::new(Reason::SandboxExists, message));
        }
        if self.requires_template && self.template != *template {
            let message = format!(
                "the sandbox of key {key:?} has template {template:?}, not {:?}; use another key, or remove it first",
                self.template
            );
            return Err(CallError::new(Reason::TemplateMismatch, message));
        }
        let image = record.details.image.as_ref().map_or(template_image, |image| &image.name);
        if let Some(asked) =
            self.image.as_ref().filter(|asked| short_image_name(asked) != short_image_name(image))
        {
            let message = format!(
                "the sandbox of key {key:?} has the image {image:?}, not {asked:?}; use another key, or remove it first"
            );
            return Err(CallError::new(Reason::TemplateMismatch, message));
        }
        Ok(())
    }
}

/// A change to a record that needs no running sandbox.
pub(crate) enum Change {
    Renew(Option<Duration>),
    KeepAwake { duration: Duration, then_pause: bool },
    Labels { set: BTreeMap<String, String>, remove: Vec<String> },
    Allow { rules: Option<Vec<Rule>>, may_widen: bool },
}

impl Change {
    pub(super) fn apply(self, record: &mut Record, template: &Template) -> Result<(), CallError> {
        match self {
            Self::Renew(lifetime) => record.details.expires_at = expiry(lifetime, template)?,
            Self::KeepAwake { duration, then_pause } => {
                record.details.awake_until = Some(clock::now() + duration);
                record.details.pauses_after_awake = then_pause;
                // The end of an earlier request may have paused the sandbox a moment ago.
                record.details.paused_on_request = false;
            }
            Self::Allow { rules, may_widen } => {
                hosts::apply(&mut record.details, rules, may_widen, &template.allow)?;
            }
            Self::Labels { set, remove } => {
                record.labels.retain(|name, _| !remove.contains(name));
                record.labels.extend(set);
                if record.labels.len() > limits::LABELS {
                    return Err(CallError::new(
                        Reason::TooLarge,
                        format!("a sandbox has at most {} labels; remove some", limits::LABELS),
                    ));
                }
            }
        }
        Ok(())
    }
}

/// Returns when a lifetime that begins now ends. The template's lifetime is both the default and the limit.
pub(super) fn expiry(asked: Option<Duration>, template: &Template) -> Result<Option<SystemTime>, CallError> {
    match (asked, template.lifetime) {
        (Some(asked), Some(most)) if asked > most => {
            let most = humantime::format_duration(most);
            Err(CallError::new(
                Reason::InvalidArgument,
                format!("the template's lifetime is {most}; ask for no more, and renew it in time"),
            ))
        }
        _ => Ok(asked.or(template.lifetime).map(|lifetime| clock::now() + lifetime)),
    }
}
