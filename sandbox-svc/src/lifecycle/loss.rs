//! What happens when a sandbox's storage is lost.
//!
//! The sandbox stays stopped, and every call to it reports the loss, until it is restored or reset. Each
//! call checks again, so storage that was only out of reach is used as soon as it is back.

use berth_proto::{
    guest::HelloRequest,
    v1::{Cause, DiskLimit, Reason},
};
use tracing::error;

use super::{Purpose, Target, driver::Driver};
use crate::{
    config::Template,
    domain::{CallError, Record, State, Transition},
    link::Link,
    runtime::RuntimeError,
};

pub(super) fn is_loss(error: &CallError) -> bool {
    error.reason() == Reason::StorageLost
}

impl Driver {
    /// Starts the guest on the storage that the sandbox had.
    pub(super) async fn resume_unit(
        &self,
        record: &mut Record,
        template: &Template,
    ) -> Result<Link, CallError> {
        let sandboxes = &self.sandboxes;
        let tenant = sandboxes.access.tenant(&self.owner.tenant)?;
        sandboxes.fetch_image(template).await?;
        let _start_permit = sandboxes.start_queue.start_permit(Some(&tenant)).await;
        record.details.hard_disk = sandboxes.runtime.resume(&record.unit, template).await? == DiskLimit::Hard;
        record.details.image = sandboxes.confirm_image(&record.unit, template).await?;
        let link = sandboxes.open_link(&record.unit, HelloRequest::default()).await?;
        self.claim_again(record, &link, template).await?;
        Ok(link)
    }

    /// Tells a guest that has just started on the sandbox's storage who its owner is.
    pub(super) async fn claim_again(
        &self,
        record: &mut Record,
        link: &Link,
        template: &Template,
    ) -> Result<(), CallError> {
        record.details.isolation = self.sandboxes.confirm_isolation(link, template)?.into();
        // The runtime cannot detect a volume that was emptied, or made again under its old name, so the
        // guest is asked.
        if link.greeting().pristine && !record.details.maybe_unclaimed {
            return Err(
                RuntimeError::Lost("its volume is empty, and no longer names its owner".into()).into()
            );
        }
        link.hello(self.sandboxes.hello(record)).await.map(drop)
    }

    /// Fails if the storage of a stopped sandbox is missing.
    pub(super) async fn check_storage(&mut self) -> Result<(), CallError> {
        let record = self.current()?;
        if record.details.files_from_backup.is_some() {
            return Ok(());
        }
        match self.sandboxes.runtime.check_storage(&record.unit).await {
            Ok(()) => Ok(()),
            Err(cause) => Err(self.note_if_lost(cause.into()).await),
        }
    }

    /// Records a loss, with its event, and returns the error for the caller. Any other failure is
    /// returned as it is.
    pub(super) async fn note_if_lost(&mut self, failure: CallError) -> CallError {
        if !is_loss(&failure) {
            return failure;
        }
        let how = failure.message();
        if let Some(record) = self.record.clone().filter(|record| record.state == State::Stopped)
            && !record.details.storage_lost
        {
            error!(id = record.id, "the sandbox has lost its storage: {how}");
            // If this fails, the next call finds the loss again.
            let _ = self.apply(Transition::LoseStorage { detail: how.into() }).await;
        }
        let message = format!(
            "the sandbox of key {:?} has lost its storage: {how}. Bring back a snapshot with \
             `berth snapshot restore KEY ID`, or start with no files with `berth reset KEY`",
            self.owner.key
        );
        CallError::new(Reason::StorageLost, message)
    }

    pub(super) async fn reset(&mut self, target: &Target) -> Result<(Record, bool), CallError> {
        let record = target.pick(self.settled().await?)?;
        let is_suspect = record.state == State::Stopped
            && (record.details.storage_lost || self.check_storage().await.is_err());
        if !is_suspect {
            return Ok((record, false));
        }
        // A start is tried first, because storage that has come back must not be thrown away.
        match self.wake(Purpose::Work).await {
            Ok(lease) => Ok((lease.record().clone(), false)),
            Err(error) if is_loss(&error) => {
                self.replace_unit(None, Cause::Reset, None, String::new()).await?;
                Ok((target.pick(self.record.clone())?, true))
            }
            Err(error) => Err(error),
        }
    }
}
