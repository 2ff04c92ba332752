//! A restore fills a new unit and then swaps it in, in one write to the store. Until that write the
//! old files are untouched, so no failure or crash can leave a mixture, and the disk limit need not
//! have room for both. It works without the old unit, which may be the very thing that is broken.

use berth_proto::{
    guest::RecallRequest,
    v1::{Cause, Reason},
};
use futures_util::future::OptionFuture;

use super::{FileSource, Purpose, Target, driver::Driver, images::check_snapshot_image};
use crate::{
    audit,
    domain::{CallError, Record, Transition},
    link::Link,
    new_id,
    snapshots::Files,
};

/// How many used ids a new guest is told of. It is as many as a guest's ledger of commands and requests
/// holds.
const REMEMBERED_IDS: u32 = 65_536;

impl Driver {
    pub(super) async fn restore(
        &mut self,
        target: &Target,
        source: FileSource,
        request_id: String,
    ) -> Result<Record, CallError> {
        let record = target.pick(self.settled().await?)?;
        if record.details.request_id == request_id {
            return Ok(record);
        }
        // The snapshot and the image are checked first, so that a fault in either ends none of the
        // sandbox's processes.
        let files = source.await?;
        let mut template = self.sandboxes.template_of(&record)?;
        if let Some(image) = &files.image {
            check_snapshot_image(&record.details.template, &template, image)?;
            template = template.on_image(Some(image.clone()));
        }
        self.sandboxes.fetch_image(&template).await?;
        self.sandboxes.runtime.check(&template).await?;
        self.sandboxes.check_room_for_copies()?;
        let old = if record.details.files_from_backup.is_some() { None } else { self.old_guest().await? };
        // A start that failed may not have been undone yet.
        self.settle().await?;
        self.replace_unit(old, Cause::Restored, Some(files), request_id).await?;
        target.pick(self.record.clone())
    }

    /// Wakes the sandbox for its ledger, and returns the link. One that cannot start is restored without that.
    async fn old_guest(&mut self) -> Result<Option<Link>, CallError> {
        match self.wake(Purpose::Work).await {
            Ok(lease) => Ok(Some(lease.link().clone())),
            // A pod whose volume is on a dead node finds no place, which looks like a full host.
            Err(error) => match error.reason() {
                Reason::StorageLost | Reason::SandboxFailed | Reason::HostFull | Reason::ImageNotFound => {
                    Ok(None)
                }
                _ => Err(error),
            },
        }
    }

    /// Gives the sandbox a new unit, filled with `files`. `old` is the link to the present guest, if that
    /// runs.
    pub(super) async fn replace_unit(
        &mut self,
        old: Option<Link>,
        cause: Cause,
        files: Option<Files>,
        request_id: String,
    ) -> Result<(), CallError> {
        let before = self.current()?;
        let limits = self.sandboxes.template_of(&before)?.limits();
        let restoring = self.next(Transition::Restore { cause, limits })?;
        if before.awake && restoring.details.limits == before.details.limits {
            self.save(restoring).await?;
        } else {
            self.admit(restoring).await?;
        }

        let disks = self.sandboxes.runtime.shared_disks();
        let old_disk = OptionFuture::from(disks.map(|disks| disks.keep_mounted(&before.unit))).await;
        let unit = new_id();
        let swapped = self.swap(old, &unit, files, request_id).await;
        let unused_unit = if swapped.is_ok() { &before.unit } else { &unit };
        self.sandboxes.discard(unused_unit).await;
        tokio::task::spawn_blocking(move || drop(old_disk));
        self.sandboxes.remove_files_from_backup(&before).await;
        // The sandbox is settled even if the swap has failed.
        let settled = self.settled().await;
        swapped?;
        settled?;
        Ok(())
    }

    async fn swap(
        &mut self,
        old: Option<Link>,
        unit: &str,
        files: Option<Files>,
        request_id: String,
    ) -> Result<(), CallError> {
        self.store_final_usage().await;
        self.retire_link();
        let contexts = OptionFuture::from(old.as_ref().map(Link::contexts)).await.unwrap_or_default();
        // The ledger moves across, so that no command of the old unit can run again in the new one.
        let ledger = OptionFuture::from(old.as_ref().map(Link::seal)).await.and_then(Result::ok);
        // The old unit stops before the new one starts, so the two never hold more memory than the quota
        // counts.
        self.save_root(&self.current()?).await;
        self.sandboxes.runtime.stop(&self.current()?.unit).await?;
        self.sandboxes.store.add_spare(unit, self.sandboxes.replicas.id, None).await?;
        let mut record = self.next(Transition::Restored { unit: unit.into(), request_id })?;
        if let Some(image) = files.as_ref().and_then(|files| files.image.clone()) {
            record.details.image = Some(image);
        }
        let template = self.sandboxes.template_of(&record)?;
        let new = self.start_with_files(&mut record, &template, None, files).await?;
        if let Some(ledger) = ledger {
            new.inherit(ledger).await?;
            if !contexts.is_empty() {
                new.recall(RecallRequest { contexts, ..Default::default() }).await?;
            }
        } else {
            let used_ids = self.used_ids(&record).await?;
            new.recall(used_ids).await?;
        }
        self.run_on(record, new).await
    }

    /// Lists the ids that the sandbox has used, for when its ledger cannot be read. The audit log can stand
    /// in for the ledger because it gets each id before the guest does.
    async fn used_ids(&self, record: &Record) -> Result<RecallRequest, CallError> {
        self.sandboxes.audit.flush_all().await?;
        let mut ids = RecallRequest::default();
        for (action, id) in self.sandboxes.store.used_ids(record, REMEMBERED_IDS).await?.into_iter().rev() {
            if action == audit::COMMAND { ids.process_ids.push(id) } else { ids.request_ids.push(id) }
        }
        Ok(ids)
    }
}
