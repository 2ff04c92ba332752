//! Gives a unit the files that it is to begin with: as its disk where that works, and otherwise through its guest.

use berth_proto::{guest::HelloRequest, v1::DiskLimit};
use tracing::warn;

use super::{Sandboxes, driver::Driver, pool::WarmSandbox};
use crate::{
    config::Template,
    domain::{CallError, Record},
    link::Link,
    runtime::DiskCopy,
    snapshots::{Content, Files},
};

/// Files that take less room than this reach a warm guest as a tar sooner than a container starts.
const QUICK_TO_UNPACK_BYTES: u64 = 4 << 20;

impl Sandboxes {
    /// Returns the disk that has these files, if a sandbox of `template` can use it as it is.
    fn usable_disk<'a>(&self, files: &'a Files, template: &Template) -> Option<&'a DiskCopy> {
        let Content::Disk(copy) = &files.content else { return None };
        // Files that were made without an image must be given to the user of the one that they move to.
        let has_right_owners = files.image.is_some() == template.kept.is_some();
        (has_right_owners && self.runtime.shared_disks()?.fits(copy, template)).then_some(copy)
    }

    fn can_plug_in(&self, template: &Template) -> bool {
        self.runtime.shared_disks().is_some_and(|disks| disks.can_plug_in(template))
    }

    /// Whether a warm sandbox gets to these files sooner than a new one.
    pub(super) fn is_quicker_warm(&self, files: Option<&Files>, template: &Template) -> bool {
        let disk = files.and_then(|files| self.usable_disk(files, template));
        disk.is_none_or(|disk| self.can_plug_in(template) || disk.used_bytes < QUICK_TO_UNPACK_BYTES)
    }

    async fn install(&self, unit: &str, copy: &DiskCopy) -> Result<(), CallError> {
        let Some(disks) = self.runtime.shared_disks() else { return Ok(()) };
        Ok(disks.install(unit, copy).await?)
    }

    /// Has a warm guest start again on the disk that was installed for it. Returns `None` if that does not work,
    /// and its container must then be started again.
    async fn restart_on_disk(
        &self,
        unit: &str,
        link: Link,
        template: &Template,
        hello: HelloRequest,
    ) -> Option<Link> {
        let disks = self.runtime.shared_disks()?;
        let restarted = async {
            disks.plug_in(unit, template).await?;
            link.restart().await?;
            self.open_link(unit, hello).await
        };
        restarted.await.inspect_err(|error| warn!("cannot use a warm sandbox: {}", error.message())).ok()
    }

    /// Takes a warm sandbox, and gives it a copy of a stopped sandbox's disk. Its room is given up, since the
    /// stopped sandbox is about to take the same.
    pub(super) async fn warm_up_with_disk(
        &self,
        record: &Record,
        template: &Template,
    ) -> Option<WarmSandbox> {
        let name = &record.details.template;
        let offered = self.template(name).ok()?;
        if self.pool.ready(name) == 0 || !self.can_plug_in(template) || offered.limits() != template.limits()
        {
            return None;
        }
        let disks = self.runtime.shared_disks()?;
        let disk = disks.stopped_disk(&record.unit).await.filter(|disk| disks.fits(disk, template))?;
        let warm = self.pool.take(name, &offered)?;
        // A spare unit that holds no room is destroyed after a crash, so no second copy of the files is left.
        if self.store.release(&warm.unit).await.is_ok()
            && disks.install(&warm.unit, &disk).await.is_ok()
            && let Some(link) =
                self.restart_on_disk(&warm.unit, warm.link.clone(), template, HelloRequest::default()).await
        {
            return Some(WarmSandbox { link, ..warm });
        }
        self.discard(&warm.unit).await;
        None
    }
}

impl Driver {
    /// Gets a new unit's guest running with `files`, and returns a link to it. `warm` is the link to a guest that
    /// runs already, and has not been told of its owner.
    pub(super) async fn start_with_files(
        &self,
        record: &mut Record,
        template: &Template,
        warm: Option<Link>,
        files: Option<Files>,
    ) -> Result<Link, CallError> {
        let sandboxes = &self.sandboxes;
        let disk = files.as_ref().and_then(|files| sandboxes.usable_disk(files, template));
        if let Some(disk) = disk.filter(|_| warm.is_none() || sandboxes.can_plug_in(template)) {
            sandboxes.install(&record.unit, disk).await?;
            if let Some(warm) = warm
                && let Some(link) =
                    sandboxes.restart_on_disk(&record.unit, warm, template, sandboxes.hello(record)).await
            {
                return Ok(link);
            }
            return self.start_unit(record, template).await;
        }
        let link = match warm {
            Some(link) if link.hello(sandboxes.hello(record)).await.is_ok() => link,
            _ => self.start_unit(record, template).await?,
        };
        if let Some(files) = files {
            let with_root = files.image.is_some();
            let (tar, plain) = sandboxes.snapshots.tar_of(files).await?;
            link.fill(tar, plain, with_root).await?;
        }
        Ok(link)
    }

    async fn start_unit(&self, record: &mut Record, template: &Template) -> Result<Link, CallError> {
        let tenant = self.sandboxes.access.tenant(&self.owner.tenant)?;
        // The image may have been removed while the sandbox waited for room. Its record now keeps it.
        self.sandboxes.fetch_image(template).await?;
        let _start_permit = self.sandboxes.start_queue.start_permit(Some(&tenant)).await;
        record.details.hard_disk =
            self.sandboxes.runtime.start(&record.unit, template).await? == DiskLimit::Hard;
        record.details.image = self.sandboxes.confirm_image(&record.unit, template).await?;
        let link = self.sandboxes.open_link(&record.unit, self.sandboxes.hello(record)).await?;
        record.details.isolation = self.sandboxes.confirm_isolation(&link, template)?.into();
        Ok(link)
    }
}
