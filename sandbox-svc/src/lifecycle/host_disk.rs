//! Keeps room on the disk that holds the sandboxes' files. Disk limits are not reservations, so that disk can fill.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use berth_proto::v1::Reason;
use bytesize::ByteSize;

use super::Sandboxes;
use crate::{
    domain::{CallError, Record},
    host::{Disk, Pressure},
    lock,
};

/// Every command is checked, so the disk is measured no more often than this.
const MEASURE_EVERY: Duration = Duration::from_millis(100);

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

    fn check_room(&self, reserve: impl Fn(Disk) -> u64) -> Result<(), CallError> {
        let mut last = lock(&self.disk_gauge.0);
        if last.is_none_or(|(at, _)| at.elapsed() > MEASURE_EVERY) {
            *last =
                Some((Instant::now(), self.runtime.storage_folder().and_then(|folder| Disk::of(&folder))));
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
