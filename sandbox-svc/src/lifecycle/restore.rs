//! A restore fills a new unit and then swaps it in, in one write to the store. Until that write the
//! old files are untouched, so no failure or crash can leave a mixture, and the disk limit need not
//! have room for both. It works without the old unit, which may be the very thing that is broken.

use berth_proto::{
    guest::RecallRequest,
    v1::{Cause, Reason},
};
use futures_util::future::OptionFuture;

use super::{FileSource, Purpose, Target, driver::Driver};
use crate::{
    audit,
    domain::{CallError, Record, Transition},
    link::Link,
    new_id,
    snapshots::Files,
};

/// As many as a guest's ledger holds.
const REMEMBERED_IDS: u32 = 65_536;

impl Driver {
    pub(super) async fn restore(
        &mut self,
        target: &Target,
        seed: FileSource,
        request_id: String,
    ) -> Result<Record, CallError> {
        let record = target.pick(self.settled().await?)?;
        if record.details.request_id == request_id {
            return Ok(record);
        }
        // What can be found wrong beforehand costs the sandbox none of its processes.
        self.shared.runtime.check(&self.template_of(&record)?).await?;
        let files = seed.await?;
        let old = match self.wake(Purpose::Work).await {
            Ok(lease) => Some(lease.link().clone()),
            // A pod whose volume is on a dead node finds no place, which looks like a full host.
            Err(error) => match error.reason() {
                Reason::StorageLost | Reason::SandboxFailed | Reason::HostFull => None,
                _ => return Err(error),
            },
        };
        // A start that failed may not have been undone yet.
        self.settle().await?;
        self.replace_unit(old, Cause::Restored, Some(files), request_id).await?;
        target.pick(self.record.clone())
    }

    /// `old` is the link to the present guest, if that runs.
    pub(super) async fn replace_unit(
        &mut self,
        old: Option<Link>,
        cause: Cause,
        files: Option<Files>,
        request_id: String,
    ) -> Result<(), CallError> {
        let before = self.current()?;
        let limits = self.template_of(&before)?.limits();
        let restoring = self.next(Transition::Restore { cause, limits })?;
        if before.awake && restoring.details.limits == before.details.limits {
            self.save(restoring).await?;
        } else {
            self.admit(restoring).await?;
        }

        let unit = new_id();
        let swapped = self.swap(old, &unit, files, request_id).await;
        self.shared.discard(if swapped.is_ok() { &before.unit } else { &unit }).await;
        let settled = self.settled().await;
        swapped.and(settled.map(drop))
    }

    async fn swap(
        &mut self,
        old: Option<Link>,
        unit: &str,
        files: Option<Files>,
        request_id: String,
    ) -> Result<(), CallError> {
        self.last_look().await;
        self.take_link().inspect(Link::retire);
        // The ledger moves across, so that no command of the old unit can run again in the new one.
        let ledger = OptionFuture::from(old.as_ref().map(Link::seal)).await.and_then(Result::ok);
        // One at a time, so the two never hold more memory than the quota knows of.
        self.shared.runtime.stop(&self.current()?.unit).await?;
        self.shared.store.add_spare(unit, self.shared.replicas.id, None).await?;
        let mut record = self.next(Transition::Restored { unit: unit.into(), request_id })?;
        let template = self.template_of(&record)?;
        let new = self.start_unit(&mut record, &template).await?;
        match ledger {
            Some(ledger) => _ = new.inherit(ledger).await?,
            None => _ = new.recall(self.used_ids(&record).await?).await?,
        }
        if let Some(files) = files {
            new.fill(files.tar, files.plain).await?;
        }
        self.run_on(record, new).await
    }

    /// The audit log stands in for a ledger that cannot be read: it has each id before the guest does.
    async fn used_ids(&self, record: &Record) -> Result<RecallRequest, CallError> {
        self.shared.audit.flush_all().await?;
        let mut ids = RecallRequest::default();
        for (action, id) in self.shared.store.used_ids(record, REMEMBERED_IDS).await?.into_iter().rev() {
            if action == audit::COMMAND { ids.process_ids.push(id) } else { ids.request_ids.push(id) }
        }
        Ok(ids)
    }
}
