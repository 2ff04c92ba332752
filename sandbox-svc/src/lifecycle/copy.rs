//! Gets at a sandbox's files for a snapshot, a fork or a backup, none of which counts as use of the sandbox.
//!
//! A disk that shares blocks is copied from outside, whatever the sandbox's state. Other files come from the guest.
//! For a snapshot or a fork, that wakes the sandbox, which afterwards goes back to the state that it was in.

use std::sync::Arc;

use berth_proto::{
    guest::HelloRequest,
    v1::{Cause, Reason},
};
use futures_util::FutureExt;
use tokio::sync::oneshot;
use tracing::warn;

use super::{
    FileSource, Lease, Purpose, Sandboxes, Target,
    driver::{Driver, Request, Responder, raced},
};
use crate::{
    domain::{CallError, KeptImage, Record, State, Transition},
    link::{Link, holding},
    runtime::{DiskCopy, RuntimeError},
    snapshots::{Content, Files},
};

/// A sandbox whose files can be read any number of times.
#[derive(Clone)]
pub(crate) struct Original {
    pub(crate) record: Record,
    source: Source,
}

#[derive(Clone)]
enum Source {
    /// The sandbox has not run since it came from a backup, and its files are in the snapshot with this id.
    Backup(String),
    Disk(DiskCopy),
    /// The guest runs for as long as the second value is kept.
    Guest(Link, Arc<dyn Send + Sync>),
}

impl Original {
    fn leased(lease: Lease) -> Self {
        Self { record: lease.record().clone(), source: Source::Guest(lease.link().clone(), Arc::new(lease)) }
    }
}

impl Sandboxes {
    /// Finds a sandbox's files for a snapshot or a fork. Call [`Self::undo_wake_for_copy`] after dropping the result.
    pub(crate) async fn original(self: &Arc<Self>, target: &Target) -> Result<Original, CallError> {
        // A sandbox whose client still calls it is not abandoned.
        drop(self.lease_from_slot(target, Purpose::Copy));
        self.ask(&target.owner, |reply| Request::Copy(target.clone(), reply)).await
    }

    /// Finds a sandbox's files for a backup, which changes neither its state nor any timer.
    pub(crate) async fn original_for_backup(
        self: &Arc<Self>,
        target: &Target,
    ) -> Result<Original, CallError> {
        self.ask(&target.owner, |reply| Request::Backup(target.clone(), reply)).await
    }

    pub(crate) fn files_of(&self, original: &Original) -> FileSource {
        let (disk, image) = (original.record.details.limits.disk, self.image_of(&original.record));
        match original.source.clone() {
            Source::Backup(id) => self.files_from_backup(id),
            Source::Disk(copy) => async { Ok(Files { content: Content::Disk(copy), image }) }.boxed(),
            Source::Guest(link, running) => async move {
                let tar = holding(running, link.pack(disk, image.as_ref()).await?);
                Ok(Files { content: Content::Tar { tar, plain: false }, image })
            }
            .boxed(),
        }
    }

    pub(super) fn files_from_backup(&self, id: String) -> FileSource {
        let snapshots = self.snapshots.clone();
        async move { snapshots.files(snapshots.find(&id).await?.ok_or_else(raced)?).await }.boxed()
    }

    /// Removes the files that the sandbox had from a backup, if the store has marked them for that. If this fails,
    /// the next start of the service does it.
    pub(super) async fn remove_files_from_backup(&self, record: &Record) {
        let _ =
            self.snapshots.remove_condemned(Vec::from_iter(record.details.files_from_backup.clone())).await;
    }

    /// Returns the image whose changes belong in a copy of the sandbox. A root sandbox that has run since before
    /// an upgrade has such changes and no image yet. Its guest then refuses the copy, and does not leave them out.
    fn image_of(&self, record: &Record) -> Option<KeptImage> {
        // Only a guest from before that upgrade names no working folder.
        let is_old = record.details.workdir.is_empty();
        let of_old_guest = || self.template_of(record).ok().filter(|template| template.root && is_old)?.kept;
        record.details.image.clone().or_else(of_old_guest)
    }

    /// Pauses or stops the sandbox again after a copy has ended. If this fails, a timer does the same a
    /// moment later.
    pub(crate) async fn undo_wake_for_copy(self: &Arc<Self>, target: &Target) {
        let _ = self.ask(&target.owner, Request::UndoWakeForCopy).await;
    }
}

impl Driver {
    pub(super) async fn copy(&mut self, target: &Target) -> Result<Original, CallError> {
        let record = target.pick(self.settled().await?)?;
        self.delete_if_due(&record).await?;
        match self.copy_without_guest(&target.pick(self.record.clone())?).await? {
            Some(original) => Ok(original),
            None => self.wake(Purpose::Copy).await.map(Original::leased),
        }
    }

    async fn copy_without_guest(&self, record: &Record) -> Result<Option<Original>, CallError> {
        let original = |source| Original { record: record.clone(), source };
        if let Some(id) = &record.details.files_from_backup {
            return Ok(Some(original(Source::Backup(id.clone()))));
        }
        let Some(disks) = self.sandboxes.runtime.shared_disks() else { return Ok(None) };
        let template = self.sandboxes.template_or_default(record).lowered(record.details.lowered);
        // Until such a sandbox has started, root's changes may be in its container alone.
        if self.sandboxes.image_of(record) != record.details.image {
            return Ok(None);
        }
        match disks.capture(&record.unit, &template).await {
            Ok(copy) => Ok(copy.map(Source::Disk).map(original)),
            // A start finds out whether the disk is damaged.
            Err(RuntimeError::Refused(cause)) => {
                warn!("{cause}");
                Ok(None)
            }
            Err(cause) => Err(cause.into()),
        }
    }

    pub(super) async fn copy_for_backup(&mut self, target: &Target, reply: Responder<Original>) {
        let found = async {
            let record = target.pick(self.settled().await?)?;
            if let Some(original) = self.copy_without_guest(&record).await? {
                return Ok(Some(original));
            }
            let is_running = record.state == State::Running && self.relink().await?;
            let lease = is_running.then(|| self.slot.lease(Purpose::Backup, |_| true).ok_or_else(raced));
            Ok(lease.transpose()?.map(Original::leased))
        };
        match found.await.transpose() {
            Some(found) => drop(reply.send(found)),
            None => self.lend_guest(reply).await,
        }
    }

    /// Runs the guest of a paused or stopped sandbox outside every quota, and stores no change of state. That ends
    /// when the backup has the files, or as soon as anyone else wants the sandbox.
    async fn lend_guest(&mut self, reply: Responder<Original>) {
        let Ok(mut record) = self.current() else { return drop(reply.send(Err(raced()))) };
        let sandboxes = self.sandboxes.clone();
        let is_paused = record.state == State::Paused;
        let opened = async {
            if is_paused {
                sandboxes.runtime.set_paused(&record.unit, false).await?;
                return sandboxes.open_link(&record.unit, HelloRequest::default()).await;
            }
            let template = sandboxes.template_of(&record)?;
            let link = self.resume_unit(&mut record, &template).await?;
            link.begin(String::new()).await.map(|()| link)
        };
        match opened.await {
            Ok(link) => {
                let (loan, returned) = oneshot::channel::<()>();
                let source = Source::Guest(link.clone(), Arc::new(loan));
                drop(reply.send(Ok(Original { record: record.clone(), source })));
                tokio::select! {
                    _ = returned => {}
                    () = self.slot.until_wanted() => {}
                    () = sandboxes.tasks.closing().cancelled() => {}
                }
                link.close();
            }
            Err(error) if error.reason() == Reason::StorageLost => {
                drop(reply.send(Err(self.note_if_lost(error).await)))
            }
            Err(error) => drop(reply.send(Err(error))),
        }
        // If this fails, the reconciler does it.
        let _ = if is_paused {
            sandboxes.runtime.set_paused(&record.unit, true).await
        } else {
            sandboxes.runtime.stop(&record.unit).await
        };
    }

    pub(super) async fn undo_wake_for_copy(&mut self) -> Result<(), CallError> {
        let Some(record) = self.settled().await?.filter(|record| record.is_awake_only_for_copy()) else {
            return Ok(());
        };
        let step =
            if record.details.stop_after_copy { Transition::Stop(Cause::Idle) } else { Transition::Pause };
        self.go_idle(step, self.idle_since(&record)).await
    }
}
