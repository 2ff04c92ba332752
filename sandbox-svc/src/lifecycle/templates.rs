//! The templates that are in force, which the operator can replace while the service runs.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock, atomic::Ordering},
};

use berth_proto::v1::Reason;
use tracing::Span;

use super::{Sandboxes, driver::Request};
use crate::{
    config::Template,
    domain::{CallError, Record},
    lock,
};

pub(crate) type Templates = BTreeMap<String, Arc<Template>>;

/// The settings for a sandbox whose template has been removed from the config.
static FALLBACK: LazyLock<Arc<Template>> = LazyLock::new(Arc::default);

pub(super) fn shared(templates: BTreeMap<String, Template>) -> Arc<Templates> {
    Arc::new(templates.into_iter().map(|(name, template)| (name, Arc::new(template))).collect())
}

impl Sandboxes {
    pub(crate) fn templates(&self) -> Arc<Templates> {
        lock(&self.templates).clone()
    }

    pub(crate) fn template(&self, name: &str) -> Result<Arc<Template>, CallError> {
        let templates = self.templates();
        templates.get(name).cloned().ok_or_else(|| {
            let offered: Vec<&str> = templates.keys().map(String::as_str).collect();
            let message = format!(
                "the service's config has no template {name:?}; add it, or choose from: {}",
                offered.join(", ")
            );
            CallError::new(Reason::TemplateNotFound, message)
        })
    }

    /// Returns the sandbox's template, or the default settings if the config no longer has it.
    pub(super) fn template_or_default(&self, record: &Record) -> Arc<Template> {
        self.template(&record.details.template).unwrap_or_else(|_| FALLBACK.clone())
    }

    /// Returns the template as it applies to one sandbox, with that sandbox's own limits and image.
    pub(crate) fn template_of(&self, record: &Record) -> Result<Template, CallError> {
        let details = &record.details;
        let template = self.template(&details.template)?.lowered(details.lowered);
        Ok(template.on_image(details.image.clone()).with_e2b_user(details.e2b_user))
    }

    /// Puts new templates in force. Running sandboxes get their hosts, variables and timers at once, and the
    /// rest when they next start.
    pub(crate) async fn replace_templates(
        self: &Arc<Self>,
        new: BTreeMap<String, Template>,
    ) -> Result<(), CallError> {
        let old = std::mem::replace(&mut *lock(&self.templates), shared(new));
        let slots: Vec<_> = lock(&self.slots).values().cloned().collect();
        for slot in slots {
            if let Some((record, link)) = slot.record().zip(slot.link()) {
                let old_runtime = old.get(&record.details.template).map(|old| &old.runtime);
                slot.update(record.clone(), self.policy(&record));
                // The next command then sends a hello first, as it does after a secret has changed.
                link.secrets_generation().store(u64::MAX, Ordering::Relaxed);
                if old_runtime != Some(&self.template_or_default(&record).runtime) {
                    // A new link begins with a check of the sandbox's isolation.
                    link.close();
                }
            }
            let _ = slot.requests.send((Request::TemplatesChanged, Span::none()));
        }
        self.keep_pools_filled();
        // A stopped sandbox may have a timer now.
        self.adopt_orphaned().await
    }
}
