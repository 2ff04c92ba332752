//! Has commands killed that would fill the host's disk by overwriting files.
//!
//! A file system cannot refuse to overwrite a file, yet that takes room on the host if a fork or a snapshot shares
//! the file's blocks. The data would be accepted and then lost, and so would other sandboxes'. The writes are
//! counted on the host, since a guest under gVisor cannot see them.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio_util::task::AbortOnDropHandle;

use super::{
    Sandboxes,
    host_disk::{LOOK_EVERY, MEASURE_EVERY, PLENTY_BYTES},
};
use crate::{
    host::{self, Pressure},
    link::Link,
    lock,
    runtime::{WriteCounters, Writes},
};

/// A command writes some tens of megabytes to memory in this time.
const CHECK_EVERY: Duration = Duration::from_millis(10);
/// A sandbox may still write this much to a full host, which is enough for a shell to tidy up.
const SLACK_BYTES: u64 = 1 << 20;
/// The kernel's counters are not read at one instant, so a growing file can seem to have this many overwrites.
const FEW_OVERWRITES_BYTES: u64 = 16 << 20;

/// A running sandbox whose writes are counted.
struct Writer {
    link: Link,
    counters: Arc<OnceLock<WriteCounters>>,
    /// Finding the counters takes a call to the engine, for which the other sandboxes must not wait.
    _search: AbortOnDropHandle<()>,
    /// It is set while the host is full.
    allowance: Option<Allowance>,
}

impl Writer {
    fn enforce_allowance(&mut self, now: Writes) {
        if self.allowance.get_or_insert(Allowance::new(now)).is_exceeded_by(now) {
            self.allowance = Some(Allowance::new(now));
            let link = self.link.clone();
            tokio::spawn(async move { link.kill_writers().await });
        }
    }
}

/// Tells new writes to a full host from the storing of data that was accepted earlier.
struct Allowance {
    first: Writes,
    last_dirty: u64,
    /// The sum of all rises in dirty data, which shows most writes sooner than the total does.
    dirtied: u64,
}

impl Allowance {
    fn new(first: Writes) -> Self {
        Self { first, last_dirty: first.dirty, dirtied: 0 }
    }

    fn is_exceeded_by(&mut self, now: Writes) -> bool {
        self.dirtied += now.dirty.saturating_sub(self.last_dirty);
        self.last_dirty = now.dirty;
        self.dirtied > SLACK_BYTES || now.total_at_least > self.first.total_at_most + SLACK_BYTES
    }
}

/// The room on the host that sandboxes may take.
struct Room {
    bytes: u64,
    most_margin: u64,
}

impl Room {
    /// Overwrites gather in memory when they are quicker than the disk. A command that is so quick writes much
    /// more before a kill reaches it, so those count twice.
    fn needed_for(&self, unwritten: u64, overwrites: u64) -> u64 {
        unwritten + overwrites.min(self.most_margin)
    }
}

impl Sandboxes {
    /// Keeps the last eighth of the disk's reserve free. It never returns.
    pub(super) async fn keep_checking_overwrites(self: Arc<Self>) {
        if self.runtime.shared_disks().is_none() {
            return;
        }
        let mut writers = HashMap::new();
        loop {
            // Much of this may be for other disks, so it only says whether the sandboxes must be looked at.
            let unwritten_on_host = host::unwritten_bytes();
            let room = self.room();
            let left = room.bytes.saturating_sub(room.needed_for(unwritten_on_host, unwritten_on_host));
            if left < PLENTY_BYTES {
                self.update_writers(&mut writers);
            } else {
                writers.clear();
            }
            if left == 0 {
                self.check_writers(&mut writers);
            } else {
                writers.values_mut().for_each(|writer| writer.allowance = None);
            }
            let pause = match left {
                PLENTY_BYTES.. => LOOK_EVERY,
                left if left > PLENTY_BYTES / 4 => MEASURE_EVERY,
                _ => CHECK_EVERY,
            };
            tokio::time::sleep(pause).await;
        }
    }

    fn room(&self) -> Room {
        let Some(disk) = self.host_disk() else { return Room { bytes: u64::MAX, most_margin: 0 } };
        let reserve = disk.threshold(Pressure::NoGrowth);
        Room { bytes: disk.free.saturating_sub(reserve / 8), most_margin: reserve / 2 }
    }

    fn check_writers(&self, writers: &mut HashMap<String, Writer>) {
        let read = |writer: &Writer| writer.counters.get().map(WriteCounters::read);
        let readings: Vec<_> =
            writers.values_mut().filter_map(|writer| Some((read(writer)?, writer))).collect();
        let is_overwriting = |writes: &Writes| writes.overwrites > FEW_OVERWRITES_BYTES;
        let all = || readings.iter().map(|(writes, _)| *writes);
        let unwritten = all().map(|writes| writes.unwritten).sum();
        let overwrites = all().filter(is_overwriting).map(|writes| writes.overwrites).sum();
        let room = self.room();
        let is_full = unwritten >= room.bytes;
        let is_nearly_full = room.needed_for(unwritten, overwrites) >= room.bytes;
        for (writes, writer) in readings {
            if is_full || (is_nearly_full && is_overwriting(&writes)) {
                writer.enforce_allowance(writes);
            } else {
                writer.allowance = None;
            }
        }
    }

    /// Makes `writers` list the units that are running now.
    fn update_writers(self: &Arc<Self>, writers: &mut HashMap<String, Writer>) {
        let running: HashMap<_, _> =
            lock(&self.slots).values().filter_map(|slot| slot.unit_and_link()).collect();
        // A unit that has been started again has a new link, and new counters.
        writers.retain(|unit, writer| running.contains_key(unit) && writer.link.is_open());
        for (unit, link) in running.into_iter().filter(|(_, link)| link.is_open()) {
            writers.entry(unit).or_insert_with_key(|unit| {
                let counters = Arc::default();
                let search = tokio::spawn(self.clone().find_counters(unit.clone(), Arc::clone(&counters)));
                Writer { link, counters, _search: AbortOnDropHandle::new(search), allowance: None }
            });
        }
    }

    async fn find_counters(self: Arc<Self>, unit: String, counters: Arc<OnceLock<WriteCounters>>) {
        let Some(disks) = self.runtime.shared_disks() else { return };
        loop {
            match disks.write_counters(&unit).await {
                Ok(Some(found)) => return drop(counters.set(found)),
                Ok(None) => return,
                Err(_) => tokio::time::sleep(LOOK_EVERY).await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each reading has the mebibytes that are dirty, being written and stored.
    fn is_exceeded(readings: &[[u64; 3]]) -> bool {
        let mut readings = readings.iter().map(|reading| {
            let [dirty, being_written, stored] = reading.map(|mebibytes| mebibytes << 20);
            let unwritten = dirty + being_written;
            Writes {
                dirty,
                unwritten,
                overwrites: dirty,
                total_at_least: stored + dirty,
                total_at_most: stored + unwritten,
            }
        });
        let mut allowance = Allowance::new(readings.next().unwrap());
        readings.any(|now| allowance.is_exceeded_by(now))
    }

    #[test]
    fn only_new_writes_count() {
        let sync = [[100, 0, 0], [60, 40, 0], [60, 40, 40], [0, 60, 70], [0, 0, 100]];
        assert!(!is_exceeded(&sync));
        let writes_during_a_sync = [[60, 40, 0], [20, 80, 0], [23, 80, 0]];
        assert!(is_exceeded(&writes_during_a_sync));
        let direct_writes = [[0, 0, 7], [0, 0, 9]];
        assert!(is_exceeded(&direct_writes));
    }
}
