//! A restore fills a new unit and then swaps it in, in one write to the store. Until that write the
//! old files are untouched, so no failure or crash can leave a mixture, and the disk limit need not
//! have room for both.

use std::time::SystemTime;

use berth_proto::v1::Cause;
use tonic::Status;

use super::{Files, Seed, Target, Use, driver::Driver};
use crate::{
    link::Link,
    new_id,
    store::{Record, State},
};

impl Driver {
    pub(super) async fn restore(
        &mut self,
        target: &Target,
        seed: Seed,
        request_id: String,
    ) -> Result<Record, Status> {
        let record = target.pick(self.settled().await?)?;
        if record.details.request_id == request_id {
            return Ok(record);
        }
        // What can be found wrong beforehand costs the sandbox none of its processes.
        self.shared.runtime.check(&self.template_of(&record)?).await?;
        let files = seed.await?;
        let lease = self.wake(Use::Work).await?;
        let old = self.current()?;
        let mut restoring = Record { state: State::Restoring, cause: Cause::Restored, ..old.clone() };
        restoring.details.limits = self.template_of(&old)?.limits();
        if restoring.details.limits == old.details.limits {
            self.save(restoring).await?;
        } else {
            self.admit(restoring).await?;
        }

        let unit = new_id();
        let swapped = self.swap(lease.link(), &unit, files, request_id).await;
        self.shared.discard(if swapped.is_ok() { &old.unit } else { &unit }).await;
        let settled = self.settled().await;
        swapped.and(target.pick(settled?))
    }

    async fn swap(&mut self, old: &Link, unit: &str, files: Files, request_id: String) -> Result<(), Status> {
        let mut record = self.current()?;
        self.last_look().await;
        self.take_link().inspect(Link::retire);
        // The ledger moves across, so that no command of the old unit can run again in the new one.
        let ledger = old.seal().await?;
        // One at a time, so the two never hold more memory than the quota knows of.
        self.shared.runtime.stop(&record.unit).await?;
        self.shared.store.add_spare(unit, self.shared.replicas.id, None).await?;
        (record.unit, record.details.request_id, record.details.claimed_key) =
            (unit.into(), request_id, None);
        (record.details.stopped_at, record.details.stop_cause) =
            (Some(SystemTime::now()), Cause::Restored.into());
        record.details.stop_detail.clear();
        let template = self.template_of(&record)?;
        let new = self.start_unit(&mut record, &template).await?;
        new.inherit(ledger).await?;
        new.fill(files.tar, files.plain).await?;
        self.run_on(record, new).await
    }
}
