//! Keeps room on the disk that holds the sandboxes' files. Disk limits are not reservations, so that disk can fill.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use berth_proto::v1::Reason;
use bytesize::ByteSize;
use futures_util::future::join_all;

use super::Sandboxes;
use crate::{
    domain::{CallError, Record},
    host::{self, Disk, Pressure},
    lock,
};

/// Every command is checked, so the disk is measured no more often than this.
const MEASURE_EVERY: Duration = Duration::from_millis(100);

/// With more free room than this, commands cannot fill the disk between two looks at it.
const PLENTY_BYTES: u64 = 16 << 30;
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A command writes some tens of megabytes to memory in this time.
const CHECK_WRITES_EVERY: Duration = Duration::from_millis(10);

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
            let disk = self.runtime.storage_folder().and_then(|folder| Disk::of(&folder));
            let spare = disk.map(|disk| disk.free.saturating_sub(disk.threshold(Pressure::NoGrowth) / 4));
            let spare = spare.filter(|&spare| spare < PLENTY_BYTES);
            if spare.is_some() || has_limits {
                has_limits = disks.limit_growth(spare.unwrap_or(u64::MAX)).await.is_err() || spare.is_some();
            }
            let is_tight = spare.is_some_and(|spare| spare < PLENTY_BYTES / 8);
            tokio::time::sleep(if is_tight { MEASURE_EVERY } else { LOOK_EVERY }).await;
        }
    }

    /// Has commands killed that would take the last eighth of that rest, as they can by overwriting shared blocks.
    /// Their data would otherwise be accepted and then lost, and so would other sandboxes'. It never returns.
    pub(super) async fn keep_checking_writes(self: Arc<Self>) {
        if self.runtime.shared_disks().is_none() {
            return;
        }
        let spare = || {
            let disk = self.runtime.storage_folder().and_then(|folder| Disk::of(&folder));
            disk.map_or(u64::MAX, |disk| disk.free.saturating_sub(disk.threshold(Pressure::NoGrowth) / 8))
        };
        let mut host_is_full = false;
        loop {
            // Much of this may be for other disks, so it only says whether the sandboxes must be asked.
            let at_most = host::unwritten_bytes();
            let room = spare();
            let was_full = host_is_full;
            host_is_full = room <= at_most && room <= self.unwritten_in_sandboxes(was_full).await;
            let pause = match room.saturating_sub(at_most) {
                // The guests must hear of it at once.
                _ if host_is_full && !was_full => continue,
                PLENTY_BYTES.. => LOOK_EVERY,
                left if left > PLENTY_BYTES / 4 => MEASURE_EVERY,
                _ => CHECK_WRITES_EVERY,
            };
            tokio::time::sleep(pause).await;
        }
    }

    async fn unwritten_in_sandboxes(&self, host_is_full: bool) -> u64 {
        let links: Vec<_> = lock(&self.slots).values().filter_map(|slot| slot.link_to_hard_disk()).collect();
        let replies = join_all(links.iter().map(|link| link.check_writes(host_is_full, MEASURE_EVERY))).await;
        replies.into_iter().flatten().fold(0, u64::saturating_add)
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
