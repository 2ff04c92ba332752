//! Recovery of units that the runtime has and the store does not know, as after the loss of a database.
//!
//! Such a unit is deleted only if its guest reports it as pristine, which means that it was never claimed
//! and holds no file, or if its owner has been erased. The rest are kept until an admin runs `berth
//! recover`, which gives them back to their owners.

use std::{collections::BTreeSet, sync::Arc, time::SystemTime};

use berth_proto::{
    guest::{self, HelloRequest, HelloResponse},
    limits::KEY_BYTES,
    v1::{Cause, Reason, RecoverResponse, Recovered},
};
use futures_util::{StreamExt, stream};
use tracing::info;

use super::{Sandboxes, driver::Request, metadata::RecoveryMetadata};
use crate::clock;
use crate::{
    config::{MIN_DISK, Template},
    domain::{CallError, Details, KeptImage, Owner, Record, State, validate},
    new_id,
    runtime::GuestState,
    store::Saved,
};

/// The name of the lock that a replica holds while it examines unknown units.
pub(super) const UNKNOWN_UNITS_LOCK: &str = "unknown units";

impl Sandboxes {
    /// Stops an unknown unit whose guest is running, since no quota counts it. A pristine one is destroyed.
    pub(super) async fn stop_orphan(&self, unit: &str) -> Result<(), CallError> {
        if self.read_owner(unit).await.is_ok_and(|answer| answer.pristine) {
            info!(unit, "removing an orphan that never had an owner");
            self.runtime.destroy(unit).await?;
        }
        Ok(())
    }

    pub(crate) async fn recover(self: &Arc<Self>, dry_run: bool) -> Result<RecoverResponse, CallError> {
        let _replica_lock = self.replicas.lock(UNKNOWN_UNITS_LOCK).await?;
        let mut unknown = self.unknown_units.lock().await;
        let stored = self.runtime.list_storage().await?;
        let holders = self.store.holders().await?;
        *unknown = stored.units.into_iter().filter(|unit| !holders.contains_key(unit)).collect();
        let answers = stream::iter(unknown.clone())
            .map(|unit: String| async move { (self.read_owner(&unit).await, unit) });
        let mut answers: Vec<_> = answers.buffered(self.runtime.starts_at_once()).collect().await;
        // The newest units come first, so that of two that claim one key, the newer gets it.
        answers.sort_by_cached_key(|(answer, _)| {
            let claim = answer.as_ref().ok().and_then(|answer| answer.owner.as_ref());
            let created_at = claim.and_then(|claim| RecoveryMetadata::read(claim).created_at);
            std::cmp::Reverse(created_at)
        });
        let mut found = Vec::new();
        for (answer, unit) in answers {
            let mut report = Recovered { unit: unit.clone(), ..Default::default() };
            if let Ok(answer) = &answer
                && (answer.pristine || self.was_erased(answer).await?)
            {
                if !dry_run {
                    self.runtime.destroy(&unit).await?;
                    unknown.remove(&unit);
                }
                continue;
            }
            let adopted = match answer {
                Ok(HelloResponse { owner: Some(owner), .. }) => {
                    report.key = owner.key.clone();
                    self.adopt(&unit, &owner, &mut report.tenant, dry_run).await
                }
                Ok(_) => Err(CallError::new(
                    Reason::SandboxFailed,
                    "it has files but names no owner; look into its volumes by hand",
                )),
                Err(error) => Err(error),
            };
            match adopted {
                Ok(key) => {
                    report.recovered_key = key;
                    if !dry_run {
                        unknown.remove(&unit);
                    }
                }
                Err(error) => report.problem = error.message().into(),
            }
            found.push(report);
        }
        self.metrics.unknown_workspaces.set(unknown.len() as i64);
        let other_instances: BTreeSet<String> = stored.foreign_units.into_values().collect();
        Ok(RecoverResponse { found, other_instances: other_instances.into_iter().collect() })
    }

    /// Whether the unit's owner was erased while the database did not know of the unit.
    async fn was_erased(&self, answer: &HelloResponse) -> Result<bool, CallError> {
        let Some(claim) = &answer.owner else { return Ok(false) };
        let RecoveryMetadata { tenant_name, created_at, .. } = RecoveryMetadata::read(claim);
        let made_at = created_at.unwrap_or(SystemTime::UNIX_EPOCH);
        let successor =
            self.access.successor(&claim.tenant, tenant_name.as_ref().unwrap_or(&claim.tenant), made_at);
        for tenant in [claim.tenant.clone()].into_iter().chain(successor.map(|tenant| tenant.id.clone())) {
            if self.store.is_erased(&Owner { tenant, key: claim.key.clone() }, made_at).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Asks the unit's guest who its owner is, and leaves the unit stopped.
    pub(super) async fn read_owner(&self, unit: &str) -> Result<HelloResponse, CallError> {
        self.confirm_instance().await?;
        let asked = async {
            let _start_permit = self.start_queue.start_permit(None).await;
            match self.runtime.guest_state(unit).await? {
                GuestState::Running => {}
                GuestState::Paused => self.runtime.set_paused(unit, false).await?,
                GuestState::Stopped => self.runtime.revive(unit, &self.any_template().await?).await?,
            }
            let link = self.open_link(unit, HelloRequest::default()).await?;
            Ok::<_, CallError>(link.greeting().clone())
        };
        let answer = asked.await;
        self.runtime.stop(unit).await?;
        answer
    }

    /// Returns a template with which to start an unknown unit. Any usable one will do, since the guest runs
    /// in any image. Its disk limit is the smallest possible, so that no disk is grown, and with `sudo` the
    /// guest leaves the owners of its folders as they are.
    async fn any_template(&self) -> Result<Template, CallError> {
        let mut failure = CallError::new(Reason::TemplateNotFound, "the config has no template");
        for template in self.templates().values() {
            let plain = Template {
                disk: MIN_DISK,
                root: false,
                sudo: true,
                workdir: None,
                volumes: Vec::new(),
                ..(**template).clone()
            };
            match self.runtime.check(&plain).await {
                Ok(_) => return Ok(plain),
                Err(cause) => failure = cause.into(),
            }
        }
        Err(failure)
    }

    /// Stores a record for an unknown unit. Returns the key that the sandbox has now, and sets
    /// `reported_tenant` to its tenant's name. No quota applies, since the files exist either way.
    async fn adopt(
        self: &Arc<Self>,
        unit: &str,
        claim: &guest::Owner,
        reported_tenant: &mut String,
        dry_run: bool,
    ) -> Result<String, CallError> {
        let RecoveryMetadata {
            mut id,
            tenant_name,
            labels,
            env,
            allow,
            narrowed_by_key,
            granted,
            lowered,
            e2b_user,
            image,
            created_at,
        } = RecoveryMetadata::read(claim);
        let name = tenant_name.unwrap_or_else(|| claim.tenant.clone());
        let made_at = created_at.unwrap_or(SystemTime::UNIX_EPOCH);
        reported_tenant.clone_from(&name);
        validate::key(&claim.key)?;
        validate::labels(&labels)?;
        validate::env(&env)?;
        image.iter().try_for_each(KeptImage::check).map_err(validate::invalid)?;
        let tenant = if dry_run {
            self.access.successor(&claim.tenant, &name, made_at)
        } else {
            Some(self.access.recover_tenant(&claim.tenant, &name, made_at).await?)
        };
        let mut owner = Owner { tenant: claim.tenant.clone(), key: claim.key.clone() };
        if let Some(tenant) = tenant {
            owner.tenant = tenant.id.clone();
            *reported_tenant = tenant.name.clone();
        }
        if self.store.find(&owner).await?.is_some() {
            let suffix = format!(".recovered-{unit:.8}");
            let end = claim.key.floor_char_boundary(KEY_BYTES - suffix.len());
            owner.key = format!("{}{suffix}", &claim.key[..end]);
            id.clear();
        }
        if dry_run {
            return Ok(owner.key);
        }
        let template = self.template(&claim.template).unwrap_or_default().lowered(lowered);
        let record = Record {
            id: if id.len() == unit.len() { id } else { new_id() },
            version: 0,
            unit: unit.into(),
            owner: owner.clone(),
            state: State::Stopped,
            cause: Cause::Recovered,
            awake: false,
            labels,
            details: Details {
                template: claim.template.clone(),
                env,
                allow,
                narrowed_by_key,
                granted,
                lowered,
                e2b_user,
                image,
                limits: template.limits(),
                created_at,
                idle_since: Some(clock::now()),
                claimed_key: Some(claim.key.clone()).filter(|key| *key != owner.key),
                claimed_tenant: Some(claim.tenant.clone()).filter(|tenant| *tenant != owner.tenant),
                ..Details::default()
            },
        };
        let Saved::Done(_) = self.store.save(None, &record, None).await? else {
            return Err(CallError::new(
                Reason::Unavailable,
                "its key or id was taken meanwhile; run `berth recover` again",
            ));
        };
        self.ask(&owner, Request::Check).await?;
        Ok(owner.key)
    }
}
