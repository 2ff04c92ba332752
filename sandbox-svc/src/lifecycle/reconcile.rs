//! The reconciler compares the store with the units that the runtime holds, when the service starts and
//! periodically from then on.
//!
//! It changes no sandbox itself, but asks the sandbox's driver to check. It destroys retired units, which
//! are those that the store has marked for removal, and it counts the units that the store does not know.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use berth_proto::v1::Reason;
use futures_util::{StreamExt, stream};
use tracing::{info, warn};

use super::{Sandboxes, driver::Request, recover::UNKNOWN_UNITS_LOCK};
use crate::clock;
use crate::{
    domain::{CallError, Owner, State},
    lock,
    runtime::GuestState,
    store::UnitUse,
};

/// How long the store remembers a retired unit. It is far longer than the runtime can take over a call that
/// outlived the service which made it, and that could bring the unit back.
const REMEMBER_RETIRED: Duration = Duration::from_hours(1);
/// Listing storage is slow on a large host, so after the first passes only one pass in this many does it.
const STORAGE_EVERY: u32 = 10;

impl Sandboxes {
    pub(crate) fn start_background_work(self: &Arc<Self>) {
        let sandboxes = self.clone();
        self.tasks.spawn(async move {
            if let Some(instance_lock) = &sandboxes.instance_lock {
                instance_lock.defend(&*sandboxes.runtime).await;
            }
        });
        self.tasks.spawn(self.clone().keep_reconciling());
        self.tasks.spawn(self.clone().keep_limiting_growth());
        self.tasks.spawn(self.clone().keep_checking_overwrites());
        self.keep_pools_filled();
    }

    /// Gives a driver to this replica's share of the sandboxes whose keeper has gone. That resumes
    /// whatever was left half done.
    pub(crate) async fn adopt_orphaned(self: &Arc<Self>) -> Result<(), CallError> {
        let mut records = self.store.all_sandboxes().await?;
        let live = Vec::from_iter(self.replicas.live());
        records.retain(|record| {
            let share = record.id.bytes().map(usize::from).sum::<usize>() % live.len();
            let is_own = if live.contains(&record.details.keeper) {
                self.keeps(record) && !lock(&self.slots).contains_key(&record.owner)
            } else {
                live[share] == self.replicas.id
            };
            is_own && self.needs_keeper(record)
        });
        let checker = self.clone();
        self.tasks.spawn(async move {
            checker.check(records.into_iter().map(|record| record.owner).collect()).await
        });
        Ok(())
    }

    async fn check(self: &Arc<Self>, owners: Vec<Owner>) {
        let check = |owner: Owner| async move { drop(self.ask(&owner, Request::Check).await) };
        stream::iter(owners).for_each_concurrent(self.runtime.starts_at_once(), check).await;
    }

    /// Removes sandboxes that the store already has as `Destroying`. If this fails, their drivers go on
    /// trying.
    pub(crate) async fn finish_destroying(self: &Arc<Self>, owners: Vec<Owner>) -> Result<(), CallError> {
        self.check(owners.clone()).await;
        for owner in owners {
            if self.store.find(&owner).await?.is_some_and(|record| record.state == State::Destroying) {
                return Err(CallError::new(
                    Reason::RuntimeUnavailable,
                    "the erasure is recorded, but a workspace cannot be removed yet; it goes as soon as the runtime allows",
                ));
            }
        }
        Ok(())
    }

    async fn keep_reconciling(self: Arc<Self>) {
        let mut passes = 0;
        let mut failing = false;
        loop {
            if !self.replicas.is_oldest() {
                let is_up = self.runtime.survey().await.is_ok();
                self.metrics.engine_up.set(is_up.into());
                tokio::time::sleep(self.config.reconcile_every).await;
                continue;
            }
            let began = Instant::now();
            let with_storage = passes < 2 || passes % STORAGE_EVERY == 0;
            let reconciled = self.reconcile(with_storage).await;
            match &reconciled {
                Err(error) if !failing => warn!("cannot reconcile: {}", error.message()),
                Ok(()) if failing => info!("reconciled again"),
                _ => {}
            }
            failing = reconciled.is_err();
            passes = passes.wrapping_add(reconciled.is_ok().into());
            // The store logs its own failures, and the next pass tries again.
            let _ = self.prune_history().await;
            let wait = if failing {
                self.config.reconcile_every.min(Duration::from_secs(2))
            } else {
                self.config.reconcile_every
            };
            tokio::time::sleep(wait.max(began.elapsed())).await;
        }
    }

    async fn reconcile(self: &Arc<Self>, with_storage: bool) -> Result<(), CallError> {
        let _replica_lock = self.replicas.lock(UNKNOWN_UNITS_LOCK).await?;
        let mut unknown = self.unknown_units.lock().await;
        let guests = async {
            self.confirm_instance().await?;
            Ok::<_, CallError>(self.runtime.survey().await?)
        };
        let guests = guests.await;
        self.metrics.engine_up.set(guests.is_ok().into());
        let guests = guests?;
        let stored = if with_storage { self.runtime.list_storage().await?.units } else { BTreeSet::new() };
        // The store is read last. A unit is recorded before it is made, so one that is being made now
        // cannot be mistaken for an orphan.
        let holders = self.store.holders().await?;

        for (unit, holder) in &holders {
            let lacks_storage = with_storage && !stored.contains(unit);
            match (holder, guests.get(unit).unwrap_or(&GuestState::Stopped)) {
                (UnitUse::Sandbox(owner, state), guest_state)
                    if *state != state_of(*guest_state) || lacks_storage =>
                {
                    self.send(owner, Request::Check(tokio::sync::oneshot::channel().0));
                }
                (UnitUse::Retired { holds_room }, _)
                    if *holds_room || guests.contains_key(unit) || stored.contains(unit) =>
                {
                    self.discard(unit).await;
                }
                _ => {}
            }
        }

        let known_before = unknown.len();
        if with_storage {
            let orphans = guests.iter().filter(|(unit, _)| !holders.contains_key(*unit));
            for (unit, &guest_state) in orphans {
                if !stored.contains(unit) {
                    info!(unit, "removing an orphan that has no storage");
                    self.runtime.destroy(unit).await?;
                } else if guest_state != GuestState::Stopped {
                    self.stop_orphan(unit).await?;
                }
            }
            if stored.iter().any(|unit| !holders.contains_key(unit)) || !unknown.is_empty() {
                let still_stored = self.runtime.list_storage().await?.units;
                *unknown = &stored & &still_stored;
                unknown.retain(|unit| !holders.contains_key(unit));
            }
            self.runtime.tidy(false).await;
            self.store.forget_retired(REMEMBER_RETIRED).await?;
        }
        // An unknown unit may stay on any image.
        let has_chosen_images = self.templates().values().any(|template| !template.images.is_empty());
        if unknown.is_empty() && (with_storage || has_chosen_images) {
            self.tidy_images().await?;
        }
        if unknown.len() > known_before {
            warn!(
                "the engine has {} workspaces that the database does not know; they are kept, and `berth recover` finds their owners",
                unknown.len()
            );
        }
        self.metrics.unknown_workspaces.set(unknown.len() as i64);
        Ok(())
    }

    /// Records that the database is in use, and deletes old audit records, events and ended tokens.
    async fn prune_history(&self) -> Result<(), CallError> {
        self.store.beat().await?;
        if let Some(before) = self.config.audit.delete_after.and_then(|age| clock::now().checked_sub(age)) {
            self.store.forget_audit(before).await?;
            self.store.forget_events(before).await?;
            self.access.forget_tokens(before).await?;
        }
        Ok(())
    }
}

fn state_of(guest_state: GuestState) -> State {
    match guest_state {
        GuestState::Running => State::Running,
        GuestState::Paused => State::Paused,
        GuestState::Stopped => State::Stopped,
    }
}
