//! What the guest kills of its own accord, to keep a sandbox usable and within the limits that are watched.

use std::{sync::Arc, time::Duration};

use berth_proto::v1::{Notice, NoticeKind};

use super::{Process, Processes, handle::Cause, notice};
use crate::{lock, supervisor::descendants::Table};

/// A supervisor, a shell, and a program for it to run.
const PIDS_FOR_A_COMMAND: u64 = 3;
/// The count of a fork bomb wavers just under the limit, so it counts as full this far below.
const NEARLY_FULL_PERCENT: u64 = 90;
const KILL_WAIT: Duration = Duration::from_secs(5);
const COUNT_EVERY: Duration = Duration::from_millis(100);

impl Processes {
    /// Background children that hold every pid would make the sandbox useless for good, since not
    /// even `kill` could start. So the largest group that an ended command left gives way.
    pub(super) async fn free_pids(&self) -> Option<Notice> {
        let (limit, used) = (self.settings.pids, self.cgroup.pids());
        if used * 100 < limit * NEARLY_FULL_PERCENT {
            return None;
        }
        if used + PIDS_FOR_A_COMMAND <= limit && !self.forks_are_being_refused().await {
            return None;
        }
        let sized = self.families().filter(|(_, process)| in_background(process));
        let (_, largest) = sized.max_by_key(|(size, _)| *size)?;
        let _ = tokio::time::timeout(KILL_WAIT, largest.cancel()).await;
        Some(self.background_was_killed(&largest))
    }

    /// For a pod, whose node allows more processes than its template. So many can take all of its
    /// memory and processor, and leave the guest too slow to answer.
    pub(super) async fn stop_process_overruns(self: Arc<Self>) {
        let limit = self.settings.pids;
        loop {
            self.launched.notified().await;
            while self.list().iter().any(|process| process.state().supervisor.is_some()) {
                tokio::time::sleep(COUNT_EVERY).await;
                if self.cgroup.pids() <= limit {
                    continue;
                }
                for (_, process) in self.families().filter(|(size, _)| *size > limit) {
                    if in_background(&process) {
                        *lock(&self.untold_kill) = Some(self.background_was_killed(&process));
                    }
                    process.kill(Cause::ProcessLimit);
                    let _ = tokio::time::timeout(KILL_WAIT, process.gone()).await;
                }
            }
        }
    }

    /// Each command that has live descendants, after the count of their threads.
    fn families(&self) -> impl Iterator<Item = (u64, Arc<Process>)> + use<> {
        let mut table = Table::read();
        self.list().into_iter().filter_map(move |process| {
            let supervisor = process.state().supervisor?;
            Some((table.below(supervisor).iter().map(|member| member.threads).sum(), process))
        })
    }

    fn background_was_killed(&self, process: &Process) -> Notice {
        let message = format!(
            "The sandbox was at its limit of {} processes, so those left in the background by `{}` were killed.",
            self.settings.pids, process.summary,
        );
        notice(NoticeKind::ProcessLimit, message)
    }

    async fn forks_are_being_refused(&self) -> bool {
        let before = self.cgroup.refused_forks();
        tokio::time::sleep(Duration::from_millis(20)).await;
        self.cgroup.refused_forks() > before
    }

    /// The writer is not known, so running commands go first, and background ones if that is not enough.
    pub(super) async fn stop_disk_overruns(self: Arc<Self>) {
        loop {
            self.disk.overrun().await;
            let alive = self.list().into_iter().filter(|process| process.state().supervisor.is_some());
            let (background, running): (Vec<_>, Vec<_>) = alive.partition(|process| in_background(process));
            for process in if running.is_empty() { background } else { running } {
                process.kill(Cause::DiskLimit);
            }
        }
    }
}

fn in_background(process: &Process) -> bool {
    process.state().end().is_some()
}
