//! The warm pool: sandboxes with no owner that are running and linked, so that a new key need not wait for
//! a container to start.
//!
//! They belong to this process. So no two replicas can claim the same one, and a service that restarts with
//! another config begins with none. The store records their units as spare units.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::{Arc, Mutex},
    time::Duration,
};

use berth_proto::{guest::HelloRequest, v1::Reason};
use futures_util::future::join_all;
use tokio::{
    sync::{RwLock, watch},
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::Sandboxes;
use crate::{
    config::Template,
    domain::{CallError, KeptImage},
    link::Link,
    lock, new_id,
    replicas::Message,
    runtime::GuestState,
};

/// How often the pool looks for a rebuilt image, a dead warm sandbox or free room.
const CHECK_EVERY: Duration = Duration::from_secs(2);
/// A replacement is started only after this long without a claim, so that it does not slow a new owner's
/// first command. Refused claims may never let up, so the wait ends after `CHECK_EVERY` at the latest.
const REFILL_DELAY: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Pool {
    /// The warm sandboxes that can be claimed, by the name of their template.
    ready: Mutex<HashMap<String, VecDeque<WarmSandbox>>>,
    /// The names of the templates that have a task to refill their pool.
    tended: Mutex<HashSet<String>>,
    /// Signals each claim and each change of the templates to the tasks that refill the pool.
    taken: watch::Sender<()>,
    /// This is read-locked while a warm sandbox holds room but is not in `ready`, because it is being made
    /// or removed.
    changing: RwLock<()>,
}

pub(super) struct WarmSandbox {
    pub(super) unit: String,
    pub(super) link: Link,
    /// The image, as the runtime's check identified it when this sandbox was made.
    pub(super) image: String,
    /// The template as it was then.
    pub(super) template: Arc<Template>,
    /// The image that the sandbox stays on, if it does.
    pub(super) kept: Option<KeptImage>,
}

impl Pool {
    pub(super) fn ready(&self, template: &str) -> usize {
        lock(&self.ready).get(template).map_or(0, VecDeque::len)
    }

    pub(super) fn take(&self, name: &str, template: &Template) -> Option<WarmSandbox> {
        let warm = self.take_where(Some(name), |warm| warm.link.is_open() && *warm.template == *template)?;
        self.taken.send_replace(());
        Some(warm)
    }

    fn take_where(
        &self,
        template: Option<&str>,
        wanted: impl Fn(&WarmSandbox) -> bool,
    ) -> Option<WarmSandbox> {
        let mut ready = lock(&self.ready);
        let mut lists =
            ready.iter_mut().filter(|(name, _)| template.is_none_or(|template| template == *name));
        lists.find_map(|(_, list)| {
            let index = list.iter().position(&wanted)?;
            list.remove(index)
        })
    }

    fn add(&self, template: &str, warm: WarmSandbox) {
        lock(&self.ready).entry(template.into()).or_default().push_back(warm);
    }
}

impl Sandboxes {
    pub(super) fn keep_pools_filled(self: &Arc<Self>) {
        self.pool.taken.send_replace(());
        for (name, template) in self.templates().iter() {
            if template.warm > 0 && lock(&self.pool.tended).insert(name.clone()) {
                // The task is not cancelled at shutdown, so that it leaves no half-made warm sandbox.
                self.tasks.spawn_uncancelled(self.clone().keep_pool_filled(name.clone()));
            }
        }
    }

    async fn keep_pool_filled(self: Arc<Self>, name: String) {
        let mut taken = self.pool.taken.subscribe();
        let mut failures = 0;
        while !self.tasks.closing().is_cancelled() {
            match self.refill_step(&name).await {
                Ok(true) => continue,
                Ok(false) => failures = 0,
                Err(error) => {
                    if failures == 0 {
                        warn!(template = name, "cannot fill the pool: {}", error.message());
                    }
                    failures += 1;
                }
            }
            let wait = async {
                if timeout(CHECK_EVERY * failures.clamp(1, 5), taken.changed()).await.is_ok() {
                    let lull = async { while timeout(REFILL_DELAY, taken.changed()).await.is_ok() {} };
                    let _ = timeout(CHECK_EVERY, lull).await;
                }
            };
            self.tasks.closing().run_until_cancelled(wait).await;
        }
    }

    /// Removes one outdated warm sandbox or starts one new one, and says whether there may be more to do.
    async fn refill_step(&self, name: &str) -> Result<bool, CallError> {
        // A template that has been removed counts as one with no pool.
        let offered = self.template(name).unwrap_or_default();
        let template = &(*offered).clone().on_image(None);
        let image = if template.warm > 0 { self.runtime.check(template).await? } else { String::new() };
        let _changing = self.pool.changing.read().await;
        let is_stale =
            |warm: &WarmSandbox| warm.image != image || warm.template != offered || !warm.link.is_open();
        let stale = self.pool.take_where(Some(name), is_stale);
        if let Some(stale) = stale {
            info!(template = name, "replacing a warm sandbox that is outdated or dead");
            self.discard(&stale.unit).await;
            return Ok(true);
        }
        if self.pool.ready(name) >= template.warm as usize || self.start_queue.is_room_awaited() {
            return Ok(false);
        }
        let unit = new_id();
        let room = (template.limits(), &self.config.capacity);
        let fits = self.store.add_spare(&unit, self.replicas.id, Some(room)).await?;
        if !fits {
            return Ok(false);
        }
        let started = async {
            let _start_permit = self.start_queue.start_permit(None).await;
            self.runtime.start(&unit, template).await?;
            let link = self.open_link(&unit, HelloRequest::default()).await?;
            self.confirm_isolation(&link, template)?;
            Ok((link, self.confirm_image(&unit, template).await?))
        };
        match started.await {
            Ok((link, kept)) => {
                self.pool.add(name, WarmSandbox { unit, link, image, template: offered, kept })
            }
            Err(error) => {
                self.discard(&unit).await;
                return Err(error);
            }
        }
        Ok(true)
    }

    /// Returns a warm sandbox to the pool if its claim was refused for lack of room. After any other
    /// failure the claim may have been stored, so the sandbox is discarded instead.
    pub(super) async fn put_back(&self, template: &str, warm: Option<WarmSandbox>, failure: &CallError) {
        match (warm, failure.reason()) {
            (Some(warm), Reason::QuotaExceeded | Reason::HostFull) => self.pool.add(template, warm),
            (Some(warm), _) => self.discard(&warm.unit).await,
            (None, _) => {}
        }
    }

    /// Removes one warm sandbox, on any replica, to free its room for a sandbox that has an owner. Returns
    /// false if no pool holds any.
    pub(super) async fn shrink_pool(&self) -> bool {
        if self.shrink_own_pool().await {
            return true;
        }
        let answers = self.replicas.ask::<bool>(Message::ShrinkPool).await;
        answers.is_ok_and(|answers| answers.contains(&true))
    }

    /// Removes one warm sandbox that is ready, and says whether there was one. It does not wait for one
    /// that is still being made, so another replica that asks for room gets its answer soon.
    pub(crate) async fn remove_warm_sandbox(&self) -> bool {
        let Some(warm) = self.pool.take_where(None, |_| true) else { return false };
        self.discard(&warm.unit).await;
        true
    }

    async fn shrink_own_pool(&self) -> bool {
        let waited = self.pool.changing.try_write().is_err();
        let _exclusive = self.pool.changing.write().await;
        self.remove_warm_sandbox().await || waited
    }

    /// Removes the pool of a replica that has gone.
    pub(crate) async fn inherit_pool(self: &Arc<Self>, replica: i64) -> Result<(), CallError> {
        let units = self.store.inherit_spares(replica, self.replicas.id).await?;
        self.tasks.spawn(self.clone().remove_inherited(units));
        Ok(())
    }

    /// Removes inherited warm sandboxes. Each one's guest is asked first, because if the database was
    /// restored from a backup, the unit may have an owner by now.
    async fn remove_inherited(self: Arc<Self>, units: Vec<String>) {
        for unit in units {
            let mut refusals = 0;
            while let Err(error) = self.remove_if_unclaimed(&unit).await {
                refusals += u32::from(error.reason() != Reason::RuntimeUnavailable);
                if refusals >= 5 && self.store.forget_spare(&unit).await.is_ok() {
                    warn!(unit, "an old warm sandbox cannot be examined, and is kept: {}", error.message());
                    break;
                }
                sleep(CHECK_EVERY / 2).await;
            }
        }
    }

    async fn remove_if_unclaimed(&self, unit: &str) -> Result<(), CallError> {
        let _changing = self.pool.changing.read().await;
        let is_there = self.runtime.guest_state(unit).await? != GuestState::Stopped
            || self.runtime.list_storage().await?.units.contains(unit);
        if is_there && !self.read_owner(unit).await?.pristine {
            return Ok(self.store.forget_spare(unit).await?);
        }
        self.discard(unit).await;
        Ok(())
    }

    pub(super) async fn empty_pool(&self) {
        let sandboxes = std::iter::from_fn(|| self.pool.take_where(None, |_| true));
        join_all(sandboxes.map(async |warm| self.discard(&warm.unit).await)).await;
    }

    /// Destroys a unit, unless it belongs to a sandbox. If this fails, the reconciler destroys it later.
    pub(super) async fn discard(&self, unit: &str) {
        let discarded = async {
            self.confirm_instance().await?;
            if self.store.retire(unit).await? {
                self.runtime.destroy(unit).await?;
                self.store.release(unit).await?;
            }
            Ok::<_, CallError>(())
        };
        if let Err(error) = discarded.await {
            warn!(unit, "could not be removed yet: {}", error.message());
        }
    }
}
