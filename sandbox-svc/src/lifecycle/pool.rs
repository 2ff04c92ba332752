//! Unowned sandboxes that are running and linked, so that a new key waits for no container.
//! They belong to this process, so no two replicas can claim one, and another config starts with none.

use std::{
    collections::{HashMap, VecDeque},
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
    config::Template, domain::CallError, link::Link, lock, new_id, replicas::Message, runtime::GuestState,
};

/// How soon a rebuilt image, a dead spare or free room is noticed.
const CHECK_EVERY: Duration = Duration::from_secs(2);
/// Starting a replacement waits for this long a lull in claims, so that it slows no new owner's first
/// command. Claims that are refused may never let up, so it waits at most until the next check.
const REFILL_DELAY: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Pool {
    /// By template.
    ready: Mutex<HashMap<String, VecDeque<Spare>>>,
    taken: watch::Sender<()>,
    /// Read-locked while a spare holds room but is not in `ready`.
    in_flux: RwLock<()>,
}

pub(super) struct Spare {
    pub(super) unit: String,
    pub(super) link: Link,
    /// What the runtime's check said when it was made.
    image: String,
}

impl Pool {
    pub(super) fn ready(&self, template: &str) -> usize {
        lock(&self.ready).get(template).map_or(0, VecDeque::len)
    }

    pub(super) fn take(&self, template: &str) -> Option<Spare> {
        let spare = self.take_where(Some(template), |spare| spare.link.is_open())?;
        self.taken.send_replace(());
        Some(spare)
    }

    fn take_where(&self, template: Option<&str>, wanted: impl Fn(&Spare) -> bool) -> Option<Spare> {
        let mut ready = lock(&self.ready);
        let mut lists =
            ready.iter_mut().filter(|(name, _)| template.is_none_or(|template| template == *name));
        lists.find_map(|(_, spares)| spares.remove(spares.iter().position(&wanted)?))
    }

    fn add(&self, template: &str, spare: Spare) {
        lock(&self.ready).entry(template.into()).or_default().push_back(spare);
    }
}

impl Sandboxes {
    pub(super) fn keep_pools_filled(self: &Arc<Self>) {
        for (name, _) in self.config.templates.iter().filter(|(_, template)| template.warm > 0) {
            // Not cancelled at shutdown, so that no half-made spare is left.
            self.tasks.spawn_uncancelled(self.clone().keep_pool_filled(name.clone()));
        }
    }

    async fn keep_pool_filled(self: Arc<Self>, name: String) {
        let (mut taken, mut failures) = (self.pool.taken.subscribe(), 0);
        while !self.tasks.closing().is_cancelled() {
            match self.tend_pool(&name, &self.config.templates[&name]).await {
                Ok(true) => continue,
                Ok(false) => failures = 0,
                Err(error) => {
                    if failures == 0 {
                        warn!(template = name, "cannot fill the pool: {}", error.message());
                    }
                    failures += 1;
                }
            }
            let rest = async {
                if timeout(CHECK_EVERY * failures.clamp(1, 5), taken.changed()).await.is_ok() {
                    let lull = async { while timeout(REFILL_DELAY, taken.changed()).await.is_ok() {} };
                    let _ = timeout(CHECK_EVERY, lull).await;
                }
            };
            self.tasks.closing().run_until_cancelled(rest).await;
        }
    }

    /// Takes one step, and says whether there may be another.
    async fn tend_pool(&self, name: &str, template: &Template) -> Result<bool, CallError> {
        let image = self.runtime.check(template).await?;
        let _in_flux = self.pool.in_flux.read().await;
        if let Some(stale) =
            self.pool.take_where(Some(name), |spare| spare.image != image || !spare.link.is_open())
        {
            info!(template = name, "replacing a warm sandbox that is outdated or dead");
            self.discard(&stale.unit).await;
            return Ok(true);
        }
        if self.pool.ready(name) >= template.warm as usize || self.queue.is_wanting() {
            return Ok(false);
        }
        let unit = new_id();
        if !self
            .store
            .add_spare(&unit, self.replicas.id, Some((template.limits(), &self.config.capacity)))
            .await?
        {
            return Ok(false);
        }
        let started = async {
            let _turn = self.queue.start_permit(None).await;
            self.runtime.start(&unit, template).await?;
            self.open_link(&unit, HelloRequest::default()).await
        };
        match started.await {
            Ok(link) => self.pool.add(name, Spare { unit, link, image }),
            Err(error) => {
                self.discard(&unit).await;
                return Err(error);
            }
        }
        Ok(true)
    }

    /// For a spare whose claim was refused. After any other failure the claim may have been stored.
    pub(super) async fn put_back(&self, template: &str, spare: Option<Spare>, failure: &CallError) {
        match (spare, failure.reason()) {
            (Some(spare), Reason::QuotaExceeded | Reason::HostFull) => self.pool.add(template, spare),
            (Some(spare), _) => self.discard(&spare.unit).await,
            (None, _) => {}
        }
    }

    /// Gives up a spare's room to a sandbox that has an owner. False if the pool holds none.
    pub(super) async fn shrink_pool(&self) -> bool {
        self.shrink_own_pool().await
            || self
                .replicas
                .ask::<bool>(Message::ShrinkPool)
                .await
                .is_ok_and(|answers| answers.contains(&true))
    }

    /// For another replica, which does not wait for one that is being made.
    pub(crate) async fn give_up_spare(&self) -> bool {
        let Some(spare) = self.pool.take_where(None, |_| true) else { return false };
        self.discard(&spare.unit).await;
        true
    }

    async fn shrink_own_pool(&self) -> bool {
        let waited = self.pool.in_flux.try_write().is_err();
        let _alone = self.pool.in_flux.write().await;
        self.give_up_spare().await || waited
    }

    /// Removes the pool of a replica that has gone.
    pub(crate) async fn inherit_pool(self: &Arc<Self>, replica: i64) -> Result<(), CallError> {
        let units = self.store.inherit_spares(replica, self.replicas.id).await?;
        self.tasks.spawn(self.clone().clear_inherited(units));
        Ok(())
    }

    /// Each is asked first: if the database is a backup, it may have an owner by now.
    async fn clear_inherited(self: Arc<Self>, units: Vec<String>) {
        for unit in units {
            let mut refusals = 0;
            while let Err(error) = self.clear_one(&unit).await {
                refusals += u32::from(error.reason() != Reason::RuntimeUnavailable);
                if refusals >= 5 && self.store.forget_spare(&unit).await.is_ok() {
                    warn!(unit, "an old warm sandbox cannot be examined, and is kept: {}", error.message());
                    break;
                }
                sleep(CHECK_EVERY / 2).await;
            }
        }
    }

    async fn clear_one(&self, unit: &str) -> Result<(), CallError> {
        let _in_flux = self.pool.in_flux.read().await;
        let is_there = self.runtime.guest_state(unit).await? != GuestState::Stopped
            || self.runtime.stored().await?.units.contains(unit);
        if is_there && !self.read_owner(unit).await?.pristine {
            return Ok(self.store.forget_spare(unit).await?);
        }
        self.discard(unit).await;
        Ok(())
    }

    pub(super) async fn empty_pool(&self) {
        let spares = std::iter::from_fn(|| self.pool.take_where(None, |_| true));
        join_all(spares.map(async |spare| self.discard(&spare.unit).await)).await;
    }

    /// Destroys a unit that is no sandbox's. What fails here, the reconciler does later.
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
