//! Keeps two services with one instance name and different databases from acting on the same
//! containers. Each would stop or destroy what only the other knows to be in use.
//!
//! The runtime holds a lock that names the database whose services own the instance. A crash leaves
//! the lock behind, so a service with another database challenges it by making a second lock. A live
//! owner removes that within a second, and the challenger gives up. If nobody does, it takes over.

use std::{
    sync::Mutex,
    time::{Duration, SystemTime},
};

use berth_proto::v1::Reason;
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::{
    Error,
    domain::CallError,
    lock,
    runtime::{Result, Runtime},
};

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// How long a challenge must go unanswered before the challenger takes over.
const CHALLENGE_TIME: Duration = Duration::from_secs(15);
/// An owner that has not checked for this long, as after being frozen, does so before it acts.
const TRUST_TIME: Duration = Duration::from_secs(5);

pub(crate) struct InstanceLock {
    instance: String,
    name: String,
    challenge: String,
    /// The name under which this service holds the lock, which is a digest of its database's fingerprint.
    holder: String,
    /// When the lock was last checked. This is wall-clock time, which also passes while a machine is
    /// suspended.
    checked_at: Mutex<SystemTime>,
    lost: CancellationToken,
}

impl InstanceLock {
    /// Fails if a service with another database is running under this instance's name.
    pub(crate) async fn take(runtime: &dyn Runtime, instance: &str, database: &str) -> Result<Self, Error> {
        // The instance's name is hashed, because it may not be a valid name on Kubernetes.
        let name = format!("berth-lock-{:.16}", hex::encode(Sha256::digest(instance)));
        let own = Self {
            instance: instance.into(),
            challenge: format!("{name}-challenge"),
            name,
            holder: format!("{:.32}", hex::encode(Sha256::digest(database))),
            checked_at: Mutex::new(SystemTime::now()),
            lost: CancellationToken::new(),
        };
        let is_own = own.contest(runtime).await.map_err(CallError::from)?;
        if is_own { Ok(own) } else { Err(Error(own.conflict("is running"))) }
    }

    async fn contest(&self, runtime: &dyn Runtime) -> Result<bool> {
        let incumbent = runtime.make_lock(&self.name, &self.holder).await?;
        if incumbent == self.holder {
            return Ok(true);
        }
        info!("a service with another database has used this instance; waiting to see whether it still runs");
        let challenger = runtime.make_lock(&self.challenge, &self.holder).await?;
        let began = Instant::now();
        while runtime.lock_holder(&self.challenge).await?.as_ref() == Some(&challenger) {
            if began.elapsed() > CHALLENGE_TIME {
                // Another challenger may have taken over just now.
                if runtime.lock_holder(&self.name).await?.as_ref() == Some(&incumbent) {
                    runtime.remove_lock(&self.name).await?;
                }
                runtime.make_lock(&self.name, &self.holder).await?;
                runtime.remove_lock(&self.challenge).await?;
            }
            sleep(CHECK_EVERY / 5).await;
        }
        // The winner may be another replica of this service.
        Ok(runtime.make_lock(&self.name, &self.holder).await? == self.holder)
    }

    /// Answers challenges. It never returns.
    pub(crate) async fn defend(&self, runtime: &dyn Runtime) {
        loop {
            // A failure is harmless: while the runtime is down, nobody can make a challenge either.
            let _ = self.check(runtime).await;
            sleep(CHECK_EVERY).await;
        }
    }

    /// Fails unless this service still owns the instance. Call this before changing anything in the
    /// runtime.
    pub(crate) async fn confirm(&self, runtime: &dyn Runtime) -> Result<(), CallError> {
        let is_fresh = lock(&self.checked_at).elapsed().is_ok_and(|age| age < TRUST_TIME);
        let checked = if is_fresh { Ok(()) } else { self.check(runtime).await };
        if self.lost.is_cancelled() {
            return Err(CallError::new(Reason::Unavailable, self.conflict("has taken over")));
        }
        Ok(checked?)
    }

    async fn check(&self, runtime: &dyn Runtime) -> Result<()> {
        let began = SystemTime::now();
        let is_challenged = runtime.lock_holder(&self.challenge).await?.is_some();
        let holder = match runtime.lock_holder(&self.name).await? {
            Some(holder) => holder,
            // The lock was pruned, or a replica removed it as it left.
            None => runtime.make_lock(&self.name, &self.holder).await?,
        };
        if holder != self.holder {
            self.lost.cancel();
        } else if is_challenged {
            runtime.remove_lock(&self.challenge).await?;
        }
        *lock(&self.checked_at) = began;
        Ok(())
    }

    /// Resolves if another service has taken the instance, after which this one must not go on.
    pub(crate) async fn lost(&self) -> Error {
        self.lost.cancelled().await;
        Error(self.conflict("has taken over"))
    }

    /// Removes the lock, so that the next service need not wait. If this fails, that service only starts
    /// later.
    pub(crate) async fn release(&self, runtime: &dyn Runtime) {
        if runtime.lock_holder(&self.name).await.is_ok_and(|holder| holder.as_ref() == Some(&self.holder)) {
            let _ = runtime.remove_lock(&self.name).await;
        }
    }

    fn conflict(&self, action: &str) -> String {
        format!(
            "another service with the instance name {:?} and a different database {action}, and the two would remove each other's sandboxes; \
             stop one of them, or give this one another `instance` in its config",
            self.instance
        )
    }
}
