//! Moves the disks that Berth 0.1 kept inside their volumes into the pool.

use std::{
    fs::{self, File},
    io::{self, Read, Seek},
    os::unix::fs::MetadataExt,
    time::{Duration, Instant},
};

use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};
use tracing::{info, warn};

use super::{DockerRuntime, disk::HardDisks, loop_device};
use crate::{
    host::{Disk, Pressure},
    runtime::{Result, shared_disks::give_name},
};

/// The reconciler waits while disks are moved, so it starts no further one after this long.
const MOVING_TIME: Duration = Duration::from_secs(20);

impl DockerRuntime {
    /// Moves the unit's disk if it is still in its volume. If that fails, the disk goes on working from there.
    pub(super) async fn move_old_disk(&self, unit: &str) -> Result<Option<impl Send + use<>>> {
        if !self.hard_disks.as_ref().is_ok_and(|disks| disks.old_image(unit).exists()) {
            return Ok(None);
        }
        let no_other_move = self.lock(&format!("disk of {unit}")).await?;
        let name = unit.to_owned();
        if let Err(cause) = self.on_disks("move an old disk", move |disks| move_to_pool(disks, &name)).await {
            warn!(unit, "{cause}");
        }
        Ok(Some(no_other_move))
    }

    /// Moves the disks of stopped units, which may not start for a long time.
    pub(super) async fn move_old_disks(&self) -> Result<()> {
        let Ok(disks) = &self.hard_disks else { return Ok(()) };
        let began = Instant::now();
        for unit in self.survey_volumes().await?.units {
            let is_unused = || File::open(disks.old_image(&unit)).is_ok_and(|image| image.try_lock().is_ok());
            if began.elapsed() < MOVING_TIME && is_unused() {
                self.move_old_disk(&unit).await?;
            }
        }
        Ok(())
    }
}

fn move_to_pool(disks: &HardDisks, unit: &str) -> io::Result<()> {
    let path = disks.old_image(unit);
    if !path.exists() {
        return Ok(());
    }
    let old = loop_device::lock_detached(&path)?;
    let pool = disks.pool.open()?;
    // A disk has a name in the pool only once it is whole, so one that is there was moved before a crash.
    if !pool.disk_of(unit).try_exists()? {
        let needed = old.metadata()?.blocks() * 512;
        if Disk::of(&disks.pool.path)
            .is_some_and(|disk| disk.free < needed + disk.threshold(Pressure::NoGrowth))
        {
            return Err(io::ErrorKind::StorageFull.into());
        }
        info!(unit, "moving a disk out of its volume");
        let new = pool.new_file()?;
        copy_sparse(&old, &new)?;
        give_name(&new, &pool.disk_of(unit))?;
    }
    fs::remove_file(path)
}

fn copy_sparse(mut from: &File, mut to: &File) -> io::Result<()> {
    to.set_len(from.metadata()?.len())?;
    let mut end = 0;
    loop {
        let start = match seek(from, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(()),
            start => start?,
        };
        end = seek(from, SeekFrom::Hole(start))?;
        from.seek(io::SeekFrom::Start(start))?;
        to.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut from.take(end - start), &mut to)?;
    }
}
