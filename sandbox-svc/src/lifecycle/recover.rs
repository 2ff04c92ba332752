//! Units that the store does not know. One is deleted only if its guest says that it was never
//! claimed and holds no file; the rest wait until an admin has them given back to their owners.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use berth_proto::{
    error,
    guest::{self, HelloRequest, HelloResponse},
    limits::KEY_BYTES,
    v1::{Cause, Reason, RecoverResponse, Recovered},
};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tonic::Status;
use tracing::info;

use super::{Sandboxes, driver::Request};
use crate::{
    api::check,
    config::{Limits, MIN_DISK, Template},
    network::Rule,
    new_id,
    runtime::Condition,
    store::{Details, Owner, Record, Saved, State},
};

/// The turn for looking at such units.
pub(super) const UNKNOWN: &str = "unknown units";

/// What a guest keeps for the service. It has no lifetime, which may have been renewed since.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Keepsake {
    id: String,
    labels: BTreeMap<String, String>,
    env: BTreeMap<String, String>,
    allow: Option<Vec<Rule>>,
    lowered: Limits,
    created_at: Option<SystemTime>,
}

impl Keepsake {
    pub(super) fn of(record: &Record) -> String {
        let Details { env, allow, lowered, created_at, .. } = record.details.clone();
        serde_json::json!(Self {
            id: record.id.clone(),
            labels: record.labels.clone(),
            env,
            allow,
            lowered,
            created_at
        })
        .to_string()
    }
}

impl Sandboxes {
    /// For an unknown unit whose guest runs, outside every quota.
    pub(super) async fn quieten(&self, unit: &str) -> Result<(), Status> {
        if self.question(unit).await.is_ok_and(|answer| answer.pristine) {
            info!(unit, "removing an orphan that never had an owner");
            self.runtime.destroy(unit).await?;
        }
        Ok(())
    }

    pub(crate) async fn recover(self: &Arc<Self>, dry_run: bool) -> Result<RecoverResponse, Status> {
        let (_turn, mut unknown) = (self.replicas.turn(UNKNOWN).await?, self.unknown.lock().await);
        let stored = self.runtime.stored().await?;
        let holders = self.store.holders().await?;
        *unknown = stored.units.into_iter().filter(|unit| !holders.contains_key(unit)).collect();
        let answers = stream::iter(unknown.clone())
            .map(|unit: String| async move { (self.question(&unit).await, unit) });
        let mut answers: Vec<_> = answers.buffered(self.runtime.starts_at_once()).collect().await;
        // Of two that claim one key, the newer gets it.
        answers.sort_by_cached_key(|(answer, _)| {
            std::cmp::Reverse(
                answer.as_ref().ok().and_then(|answer| keepsake(answer.owner.as_ref()?).created_at),
            )
        });
        let mut found = Vec::new();
        for (answer, unit) in answers {
            let mut report = Recovered { unit: unit.clone(), ..Default::default() };
            let adopted = match answer {
                Ok(HelloResponse { pristine: true, .. }) => {
                    if !dry_run {
                        self.runtime.destroy(&unit).await?;
                        unknown.remove(&unit);
                    }
                    continue;
                }
                Ok(HelloResponse { owner: Some(owner), .. }) => {
                    (report.tenant, report.key) = (owner.tenant.clone(), owner.key.clone());
                    self.adopt(&unit, &owner, dry_run).await
                }
                Ok(_) => Err(error(
                    Reason::SandboxFailed,
                    "it has files but names no owner; look into its volumes by hand",
                )),
                Err(status) => Err(status),
            };
            match adopted {
                Ok(key) => {
                    report.recovered_key = key;
                    unknown.retain(|other| dry_run || *other != unit);
                }
                Err(status) => report.problem = status.message().into(),
            }
            found.push(report);
        }
        self.metrics.unknown_workspaces.set(unknown.len() as i64);
        Ok(RecoverResponse { found, other_instances: stored.other_instances.into_iter().collect() })
    }

    /// Asks the unit's guest whose it is, and leaves it stopped.
    pub(super) async fn question(&self, unit: &str) -> Result<HelloResponse, Status> {
        let asked = async {
            let _turn = self.queue.turn(None).await;
            match self.runtime.condition(unit).await? {
                Condition::Running => {}
                Condition::Paused => self.runtime.set_paused(unit, false).await?,
                Condition::Stopped => self.runtime.revive(unit, &self.any_template().await?).await?,
            }
            Ok::<_, Status>(self.open_link(unit, HelloRequest::default()).await?.greeting().clone())
        };
        let answer = asked.await;
        self.runtime.stop(unit).await?;
        answer
    }

    /// The guest runs in any image. The least disk limit makes sure that no disk is grown.
    async fn any_template(&self) -> Result<Template, Status> {
        let mut failure = error(Reason::TemplateNotFound, "the config has no template");
        for template in self.config.templates.values() {
            match self.runtime.check(template).await {
                Ok(_) => return Ok(Template { disk: MIN_DISK, root: false, ..template.clone() }),
                Err(cause) => failure = cause.into(),
            }
        }
        Err(failure)
    }

    /// Returns the key that it has now. No quota applies, since the files exist either way.
    async fn adopt(
        self: &Arc<Self>,
        unit: &str,
        claim: &guest::Owner,
        dry_run: bool,
    ) -> Result<String, Status> {
        let Keepsake { mut id, labels, env, allow, lowered, created_at } = keepsake(claim);
        check::key(&claim.key).and(check::labels(&labels)).and(check::env(&env))?;
        let mut owner = Owner { tenant: claim.tenant.clone(), key: claim.key.clone() };
        if self.store.find(&owner).await?.is_some() {
            let suffix = format!(".recovered-{unit:.8}");
            owner.key =
                format!("{}{suffix}", &claim.key[..claim.key.floor_char_boundary(KEY_BYTES - suffix.len())]);
            id.clear();
        }
        if dry_run {
            return Ok(owner.key);
        }
        self.access.ensure_tenant(&owner.tenant).await?;
        let template = self.template(&claim.template).cloned().unwrap_or_default().lowered(lowered);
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
                lowered,
                limits: template.limits(),
                created_at,
                idle_since: Some(SystemTime::now()),
                claimed_key: Some(claim.key.clone()).filter(|key| *key != owner.key),
                ..Details::default()
            },
        };
        let Saved::Done(_) = self.store.save(None, &record, None).await? else {
            return Err(error(
                Reason::Unavailable,
                "its key or id was taken meanwhile; run `berth recover` again",
            ));
        };
        self.ask(&owner, Request::Check).await.map(|()| owner.key)
    }
}

fn keepsake(owner: &guest::Owner) -> Keepsake {
    serde_json::from_str(&owner.details).unwrap_or_default()
}
