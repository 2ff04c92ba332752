//! Keeps room on the disk that holds the sandboxes' files. Disk limits are not reservations, so that disk can fill.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use berth_proto::{guest::HostDisk, v1::Reason};
use bytesize::ByteSize;

use super::Sandboxes;
use crate::{
    domain::{CallError, Record},
    host::{self, Disk, Pressure},
    lock,
};

/// Every command is checked, so the disk is measured no more often than this.
pub(super) const MEASURE_EVERY: Duration = Duration::from_millis(100);

/// With more free room than this, commands cannot fill the disk between two looks at it.
pub(super) const PLENTY_BYTES: u64 = 16 << 30;
pub(super) const LOOK_EVERY: Duration = Duration::from_secs(1);

/// The last measurement, and its time.
#[derive(Default)]
pub(super) struct DiskGauge(Mutex<Option<(Instant, Option<Disk>)>>);

impl Sandboxes {
    /// Refuses to make a sandbox or a copy of one if the disk is nearly full. The rest of it is left to the
    /// sandboxes that exist.
    pub(crate) fn check_room_for_copies(&self) -> Result<(), CallError> {
        self.check_room(|disk| disk.threshold(Pressure::NoGrowth))
    }

    /// Refuses a command or a write if half of that rest has gone too. A sandbox with a disk of its own believes
    /// that it has room, so on a full host it would get I/O errors.
    pub(crate) fn check_room_for_writes(&self, record: &Record) -> Result<(), CallError> {
        if !record.details.hard_disk {
            return Ok(());
        }
        self.check_room(|disk| disk.threshold(Pressure::NoGrowth) / 2)
    }

    /// Keeps the commands that are already running from the last quarter of that rest. It never returns.
    pub(super) async fn keep_limiting_growth(self: Arc<Self>) {
        let Some(disks) = self.runtime.shared_disks() else { return };
        // An earlier service may have left limits behind.
        let mut has_limits = true;
        loop {
            let spare = |disk: Disk| disk.free.saturating_sub(last_quarter(disk));
            let short = self.host_disk().filter(|&disk| spare(disk) < PLENTY_BYTES);
            if short.is_some() || has_limits {
                has_limits = disks.limit_growth(short.map(last_quarter)).await.is_err() || short.is_some();
            }
            let is_tight = short.is_some_and(|disk| spare(disk) < PLENTY_BYTES / 8);
            tokio::time::sleep(if is_tight { MEASURE_EVERY } else { LOOK_EVERY }).await;
        }
    }

    /// Tells a guest how to keep that last quarter free while no service is there to do it.
    pub(super) fn host_disk_for_guest(&self) -> Option<HostDisk> {
        self.runtime.shared_disks()?;
        Some(HostDisk {
            reserve_bytes: last_quarter(self.host_disk()?),
            most_unwritten_bytes: host::most_unwritten_bytes(),
        })
    }

    pub(super) fn host_disk(&self) -> Option<Disk> {
        Disk::of(&self.runtime.storage_folder()?)
    }

    fn check_room(&self, reserve: impl Fn(Disk) -> u64) -> Result<(), CallError> {
        let mut last = lock(&self.disk_gauge.0);
        if last.is_none_or(|(at, _)| at.elapsed() > MEASURE_EVERY) {
            *last = Some((Instant::now(), self.host_disk()));
        }
        let Some(disk) = last.and_then(|(_, disk)| disk).filter(|&disk| disk.free < reserve(disk)) else {
            return Ok(());
        };
        let message = format!(
            "the disk of the sandboxes' files (`disks`, or Docker's `data-root`) has {} free, and the service keeps {} in reserve; \
             delete files, snapshots or sandboxes, or ask the operator for more room",
            ByteSize(disk.free),
            ByteSize(reserve(disk)),
        );
        Err(CallError::new(Reason::HostFull, message))
    }
}

fn last_quarter(disk: Disk) -> u64 {
    disk.threshold(Pressure::NoGrowth) / 4
}
