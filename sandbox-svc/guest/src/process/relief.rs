//! What the guest kills of its own accord, to keep a sandbox usable and within its disk limit.

use std::{sync::Arc, time::Duration};

use berth_proto::v1::{Notice, NoticeKind};

use super::{Process, Processes, handle::Cause, notice};
use crate::supervisor::descendants::Table;

/// A supervisor, a shell, and a program for it to run.
const PIDS_FOR_A_COMMAND: u64 = 3;
/// The count of a fork bomb wavers just under the limit, so it counts as full this far below.
const NEARLY_FULL_PERCENT: u64 = 90;
const KILL_WAIT: Duration = Duration::from_secs(5);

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
        let mut table = Table::read();
        let sized = self.list().into_iter().filter(|process| in_background(process)).filter_map(|process| {
            let supervisor = process.state().supervisor?;
            Some((table.below(supervisor).iter().map(|member| member.threads).sum::<u64>(), process))
        });
        let (_, largest) = sized.max_by_key(|(size, _)| *size)?;
        let _ = tokio::time::timeout(KILL_WAIT, largest.cancel()).await;
        let message = format!(
            "The sandbox was at its limit of {limit} processes, so those left in the background by `{}` were killed.",
            largest.summary,
        );
        Some(notice(NoticeKind::ProcessLimit, message))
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
