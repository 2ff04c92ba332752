//! The call that copies a sandbox to new keys.

use std::{
    collections::HashSet,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use berth_proto::{limits, v1::*};
use futures_util::{StreamExt, stream};
use tokio::sync::oneshot;
use tracing::Instrument;

use super::{CallResult, call::Call};
use crate::{
    domain::{CallError, Owner, Record, validate},
    lifecycle::{SandboxSpec, Target},
};

/// A guest serves only a few copies of its files at a time, and starts queue anyway.
const COPIES_AT_ONCE: usize = 4;

impl Call {
    /// The work goes on if the caller hangs up, which would otherwise leave some of the copies made.
    pub(crate) async fn fork_sandbox(self, request: ForkRequest) -> CallResult<ForkResponse> {
        let (reply, replied) = oneshot::channel();
        let tasks = self.service.tasks.clone();
        tasks.spawn(async move { drop(reply.send(self.fork(request).await)) }.in_current_span());
        let stopped = |_| CallError::new(Reason::Unavailable, "the service is shutting down; try again");
        replied.await.map_err(stopped)?
    }

    async fn fork(self, request: ForkRequest) -> CallResult<ForkResponse> {
        let ForkRequest { sandbox, new_key, further_keys, mut request_id } = request;
        let target = self.target(sandbox)?;
        if further_keys.len() >= limits::FORKS {
            let message =
                format!("one call makes at most {} copies; make the rest in another", limits::FORKS);
            return Err(CallError::new(Reason::TooLarge, message));
        }
        let owners = [new_key].into_iter().chain(further_keys).map(|key| self.owner(key));
        let owners = owners.collect::<CallResult<Vec<Owner>>>()?;
        if owners.iter().collect::<HashSet<_>>().len() < owners.len() {
            return Err(validate::invalid("a new key is named twice; give each copy a key of its own"));
        }
        validate::id_or_new(&mut request_id)?;
        let audits =
            owners.iter().map(|owner| self.begin_audit("sandbox.fork", &owner.key, "", &target.owner.key));
        let audits = audits.collect::<CallResult<Vec<_>>>()?;

        let forked = self.make_copies(&target, owners, format!("fork {request_id}")).await;
        self.service.sandboxes.undo_wake_for_copy(&target).await;
        for audit in audits {
            let _ = audit.end_with(forked.as_ref().map(drop).map_err(CallError::clone));
        }
        let mut copies = forked?.into_iter().map(|record| self.describe(&record));
        Ok(ForkResponse { sandbox: copies.next(), further_sandboxes: copies.collect() })
    }

    /// Makes every copy, or none.
    async fn make_copies(
        &self,
        target: &Target,
        owners: Vec<Owner>,
        fork_id: String,
    ) -> CallResult<Vec<Record>> {
        let sandboxes = &self.service.sandboxes;
        // The original is asked before any new key's driver, so that two forks of each other's keys cannot wait for
        // each other.
        let original = sandboxes.original(target).await?;
        let Record { labels, details, .. } = &original.record;
        let copy = |owner| {
            let spec = SandboxSpec {
                template: details.template.clone(),
                env: details.env.clone(),
                allow: details.allow.clone(),
                labels: labels.clone(),
                limits: details.lowered,
                e2b_user: details.e2b_user,
                files: Some(sandboxes.files_of(&original)),
                fork_id: Some(fork_id.clone()),
                ..SandboxSpec::default()
            };
            sandboxes.acquire(owner, spec)
        };
        let has_failed = AtomicBool::new(false);
        let owners = owners.into_iter().take_while(|_| !has_failed.load(Relaxed));
        let mut copies = stream::iter(owners).map(copy).buffered(COPIES_AT_ONCE).boxed();
        let (mut made, mut failure) = (Vec::new(), None);
        while let Some(copy) = copies.next().await {
            match copy {
                Ok((record, _)) => made.push(record),
                Err(error) => {
                    has_failed.store(true, Relaxed);
                    failure.get_or_insert(error);
                }
            }
        }
        let Some(failure) = failure else { return Ok(made) };
        for record in &made {
            let _ = sandboxes.destroy(Target::exactly(record)).await;
        }
        Err(failure)
    }
}
