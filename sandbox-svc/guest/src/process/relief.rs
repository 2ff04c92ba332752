//! What the guest kills of its own accord, to keep a sandbox usable and within the limits that are watched.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use berth_proto::v1::{Notice, NoticeKind};

use super::{Process, Processes, handle::Cause, notice, standstill::Standstill};
use crate::{
    lock,
    supervisor::descendants::{self, Member, Table},
};

/// A supervisor, a shell, and a program for it to run.
const PIDS_FOR_A_COMMAND: u64 = 3;
/// What an ordinary script needs. Only background processes that hold most pids give way for this.
const PIDS_FOR_A_PIPELINE: u64 = 8;
/// Below this, no background process is killed to make room.
const CROWDED_PERCENT: u64 = 75;
/// The count of a fork bomb wavers just under the limit, so it counts as full this far below.
const NEARLY_FULL_PERCENT: u64 = 90;
const KILL_WAIT: Duration = Duration::from_secs(5);
const COUNT_EVERY: Duration = Duration::from_millis(50);

impl Processes {
    /// Background children that hold every pid would make the sandbox useless for good, since not
    /// even `kill` could start. So the largest group that an ended command left gives way.
    pub(super) async fn free_pids(&self) -> Option<Notice> {
        let (limit, used) = (self.settings.pids, self.cgroup.pids());
        let refused_forks = self.cgroup.refused_forks();
        if used * 100 < limit * CROWDED_PERCENT {
            self.refused_forks_when_calm.store(refused_forks, Relaxed);
            return None;
        }
        self.list().iter().find(|process| in_background(process) && process.state().supervisor.is_some())?;
        let is_nearly_full = used * 100 >= limit * NEARLY_FULL_PERCENT;
        let is_full =
            used + PIDS_FOR_A_COMMAND > limit || (is_nearly_full && self.forks_are_being_refused().await);
        // A shell sleeps for seconds before it tries a fork again, and then takes whatever is free.
        let has_been_full = refused_forks > self.refused_forks_when_calm.load(Relaxed);
        if !is_full && !has_been_full && used + PIDS_FOR_A_PIPELINE <= limit {
            return None;
        }
        let standstill = Standstill::if_crowded(used);
        let left_behind = self.families().filter(|(process, _)| in_background(process));
        let sizes: Vec<_> = left_behind.map(|(process, members)| (process, threads(&members))).collect();
        let is_their_doing = sizes.iter().map(|(_, size)| size).sum::<u64>() > used / 2;
        if !is_full && !is_their_doing {
            // Running commands hold the pids, so there is no need to look again until more are refused.
            self.refused_forks_when_calm.store(refused_forks, Relaxed);
            return None;
        }
        let (largest, _) = sizes.into_iter().max_by_key(|(_, size)| *size)?;
        drop(standstill);
        let _ = tokio::time::timeout(KILL_WAIT, largest.cancel()).await;
        Some(self.background_was_killed(&largest))
    }

    /// For a pod, whose node allows more processes than its template. So many can take all of its
    /// memory and processor, and leave the guest too slow to answer.
    pub(super) async fn stop_process_overruns(self: Arc<Self>) {
        loop {
            self.launched.notified().await;
            let mut used = 0;
            while self.list().iter().any(|process| process.state().supervisor.is_some()) {
                tokio::time::sleep(COUNT_EVERY).await;
                let before = std::mem::replace(&mut used, self.cgroup.pids());
                if used <= self.settings.pids {
                    continue;
                }
                // A fork bomb would outrun the search. Small commands that together stay past the limit would not.
                let standstill = if used > before { Standstill::if_crowded(used) } else { None };
                let killed = self.kill_overruns();
                drop(standstill);
                for process in killed {
                    let _ = tokio::time::timeout(KILL_WAIT, process.gone()).await;
                    used = 0;
                }
            }
        }
    }

    /// It does not wait for the supervisor: a fork bomb fills the memory in less time than that takes.
    fn kill_overruns(&self) -> Vec<Arc<Process>> {
        let mut killed = Vec::new();
        for (process, members) in self.families().filter(|(_, members)| threads(members) > self.settings.pids)
        {
            if in_background(&process) {
                *lock(&self.untold_kill) = Some(self.background_was_killed(&process));
            }
            process.kill(Cause::ProcessLimit);
            descendants::kill(&members);
            killed.push(process);
        }
        killed
    }

    /// Each command that has live descendants, with them.
    fn families(&self) -> impl Iterator<Item = (Arc<Process>, Vec<Member>)> + use<> {
        let mut table = Table::read();
        self.list().into_iter().filter_map(move |process| {
            let supervisor = process.state().supervisor?;
            Some((process, table.below(supervisor)))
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

fn threads(members: &[Member]) -> u64 {
    members.iter().map(|member| member.threads).sum()
}
