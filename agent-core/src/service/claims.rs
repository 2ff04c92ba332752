//! Which users and sandboxes have threads at work.

use std::sync::{Arc, Mutex, Weak};

use berth_proto::{error_with_hint, v1::Reason};

use super::{Answer, Record, Refusal, lock};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    /// A run, if the user has fewer than this many.
    Run(usize),
    /// The sandbox with no thread running in it.
    Sandbox,
}

impl Need {
    /// For work that was accepted earlier.
    pub(super) const OWED_RUN: Self = Self::Run(usize::MAX);
}

/// It counts until it is dropped.
pub(super) struct Claim {
    tenant: String,
    user: String,
    sandbox_key: Option<String>,
    need: Need,
}

#[derive(Default)]
pub(super) struct Claims(Mutex<Vec<Weak<Claim>>>);

impl Claims {
    pub(super) fn take(&self, record: &Record, need: Need) -> Answer<Arc<Claim>> {
        let mut all = lock(&self.0);
        all.retain(|claim| claim.strong_count() > 0);
        let tenants: Vec<_> =
            all.iter().filter_map(Weak::upgrade).filter(|claim| claim.tenant == record.tenant).collect();
        let mut sharing = tenants
            .iter()
            .filter(|claim| claim.sandbox_key.is_some() && claim.sandbox_key == record.sandbox_key);
        let busy = |message| Err(Refusal::new(Reason::ThreadBusy, message));
        match need {
            Need::Sandbox if sharing.next().is_some() => {
                return busy("another thread is at work in this sandbox; wait for it, or cancel it");
            }
            Need::Run(_) if sharing.any(|claim| claim.need == Need::Sandbox) => {
                return busy("another thread is rewinding this sandbox; try again in a moment");
            }
            Need::Run(most) if tenants.iter().filter(|claim| claim.user == record.user).count() >= most => {
                let message = format!("the user has {most} runs already; wait for one, or cancel it");
                let hint = Some(std::time::Duration::from_secs(1));
                return Err(Refusal(error_with_hint(Reason::QuotaExceeded, message, hint)));
            }
            _ => {}
        }
        let (tenant, user, sandbox_key) =
            (record.tenant.clone(), record.user.clone(), record.sandbox_key.clone());
        let claim = Arc::new(Claim { tenant, user, sandbox_key, need });
        all.push(Arc::downgrade(&claim));
        Ok(claim)
    }
}
