//! Pauses the commands while the service is down and the host's disk is nearly full.
//!
//! A sandbox's file system accepts writes for which the host has no room, and would then lose them. The service
//! prevents that by watching all sandboxes together. A guest knows too little to tell whom to kill, so it takes
//! the step that can be undone.

use std::{
    fs,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use berth_proto::{guest::HostDisk, sandbox::HOST_DISK_FOLDER};
use tokio::{sync::watch, time::sleep};

use super::{Processes, hold::Hold};
use crate::{gvisor, lock};

/// All of a host's sandboxes together are taken to write no faster than this.
const MOST_BYTES_A_SECOND: f64 = 16e9;
const SHORTEST_WAIT: Duration = Duration::from_millis(10);
const LONGEST_WAIT: Duration = Duration::from_secs(1);
const WAIT_WHILE_PAUSED: Duration = Duration::from_millis(250);
/// A service that has just linked needs a moment before it counts this sandbox's writes.
const TAKEOVER_TIME: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct HostDiskGuard {
    disk: Mutex<Option<HostDisk>>,
    /// When the commands were last found paused.
    paused_at: Mutex<Option<Instant>>,
}

impl HostDiskGuard {
    pub(crate) fn describe(&self, disk: Option<HostDisk>) {
        *lock(&self.disk) = disk;
    }

    pub(super) fn has_paused_since(&self, time: Instant) -> bool {
        lock(&self.paused_at).is_some_and(|paused_at| paused_at >= time)
    }

    /// Returns how much more the host can certainly store, or `None` if this sandbox does not depend on that.
    fn room(&self) -> Option<u64> {
        let disk = (*lock(&self.disk))?;
        // This is read first, so that data which is written meanwhile is counted twice rather than not at all.
        let unwritten = unwritten_on_host().unwrap_or(disk.most_unwritten_bytes);
        let host = rustix::fs::statvfs(HOST_DISK_FOLDER).ok().filter(|host| host.f_blocks > 0)?;
        // Data gathers in memory when commands write quickly, and those take more room before they stop.
        let margin = unwritten.min(2 * disk.reserve_bytes);
        Some((host.f_bavail * host.f_frsize).saturating_sub(disk.reserve_bytes + unwritten + margin))
    }
}

/// Returns how much file data the host has yet to write. gVisor does not tell.
fn unwritten_on_host() -> Option<u64> {
    if gvisor::is_kernel() {
        return None;
    }
    let text = fs::read_to_string("/proc/vmstat").ok()?;
    let pages = |name| text.lines().find_map(|line| line.strip_prefix(name)?.parse::<u64>().ok());
    Some((pages("nr_dirty ")? + pages("nr_writeback ")?) * rustix::param::page_size() as u64)
}

impl Processes {
    /// Guards the host's disk whenever no service is linked.
    pub(crate) async fn guard_host_disk(self: Arc<Self>, mut is_linked: watch::Receiver<bool>) {
        let mut hold = None;
        while is_linked.wait_for(|&linked| !linked).await.is_ok() {
            tokio::select! {
                () = self.pause_when_short_of_room(&mut hold) => {}
                _ = is_linked.wait_for(|&linked| linked) => {}
            }
            if hold.is_some() {
                sleep(TAKEOVER_TIME).await;
            }
            // If the link has gone again already, the pause goes on.
            if *is_linked.borrow() {
                hold = None;
            }
        }
    }

    /// It never returns.
    async fn pause_when_short_of_room(&self, hold: &mut Option<Hold>) {
        loop {
            let room = self.host_disk.room().unwrap_or(u64::MAX);
            if room > 0 {
                *hold = None;
            } else if let Ok(renewed) = self.begin_hold().await {
                // A hold is renewed, since a command may have been starting when the link went.
                *hold = renewed;
            }
            let wait = if hold.is_some() {
                *lock(&self.host_disk.paused_at) = Some(Instant::now());
                WAIT_WHILE_PAUSED
            } else {
                let time_to_fill = Duration::from_secs_f64(room as f64 / MOST_BYTES_A_SECOND);
                time_to_fill.clamp(SHORTEST_WAIT, LONGEST_WAIT)
            };
            sleep(wait).await;
        }
    }
}
