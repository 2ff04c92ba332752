//! Kills processes that overrun a limit which the guest watches, or that leave no pids for a new command.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use berth_proto::v1::{Notice, NoticeKind};

use super::{Process, Processes, handle::Cause, notice};
use crate::supervisor::{
    Freeze,
    descendants::{self, Member, Table},
};

/// A command needs a pid for its supervisor, one for a shell, and one for the program that the shell runs.
const PIDS_FOR_A_COMMAND: u64 = 3;
/// An ordinary script needs this many pids. Background processes are killed to free them only if they hold
/// most of those in use.
const PIDS_FOR_A_PIPELINE: u64 = 8;
/// No background process is killed to make room while less than this share of the pids is in use.
const CROWDED_PERCENT: u64 = 75;
/// A fork bomb's count hovers just under the limit, so the sandbox counts as nearly full from this share.
const NEARLY_FULL_PERCENT: u64 = 90;
/// Hundreds of processes take many seconds to end under gVisor.
const KILL_WAIT: Duration = Duration::from_secs(20);
const COUNT_EVERY: Duration = Duration::from_millis(50);

impl Processes {
    /// Kills the largest group of background processes if a new command would have too few pids.
    /// Otherwise they could make the sandbox useless for good, since not even `kill` could start.
    pub(super) async fn free_pids(&self) -> Option<Notice> {
        let limit = self.settings.pids;
        let used = self.counters.pids();
        let times_at_limit = self.counters.times_at_process_limit();
        if used * 100 < limit * CROWDED_PERCENT {
            self.times_at_limit_when_calm.store(times_at_limit, Relaxed);
            return None;
        }
        let has_background =
            |process: &Arc<Process>| in_background(process) && process.state().supervisor.is_some();
        if !self.list().iter().any(has_background) {
            return None;
        }
        let is_nearly_full = used * 100 >= limit * NEARLY_FULL_PERCENT;
        let is_full =
            used + PIDS_FOR_A_COMMAND > limit || (is_nearly_full && self.forks_are_being_refused().await);
        // A shell sleeps for seconds before it tries a fork again, and then takes whatever is free.
        let has_been_full = times_at_limit > self.times_at_limit_when_calm.load(Relaxed);
        if !is_full && !has_been_full && used + PIDS_FOR_A_PIPELINE <= limit {
            return None;
        }
        let sizes: Vec<_> = {
            let _freeze = Freeze::if_crowded(used);
            let left_behind = self.process_trees().filter(|(process, _)| in_background(process));
            left_behind.map(|(process, members)| (process, threads(&members))).collect()
        };
        let background_holds_most = sizes.iter().map(|(_, size)| size).sum::<u64>() > used / 2;
        if !is_full && !background_holds_most {
            // Running commands hold the pids, so there is no need to look again until more are refused.
            self.times_at_limit_when_calm.store(times_at_limit, Relaxed);
            return None;
        }
        let (largest, _) = sizes.into_iter().max_by_key(|(_, size)| *size)?;
        let _ = tokio::time::timeout(KILL_WAIT, largest.cancel()).await;
        Some(self.background_was_killed(&largest))
    }

    /// Enforces the process limit in a pod, whose node allows more processes than its template does.
    /// That many could take all of its memory and processor, and leave the guest too slow to answer.
    pub(super) async fn stop_process_overruns(self: Arc<Self>) {
        loop {
            self.launched.notified().await;
            let mut used = 0;
            while self.list().iter().any(|process| process.state().supervisor.is_some()) {
                tokio::time::sleep(COUNT_EVERY).await;
                let before = std::mem::replace(&mut used, self.counters.pids());
                if used <= self.settings.pids {
                    continue;
                }
                // The sandbox is frozen only while the count rises, since only a fork bomb outruns the
                // search.
                let killed = {
                    let _freeze = if used > before { Freeze::if_crowded(used) } else { None };
                    self.kill_overruns()
                };
                for process in killed {
                    let _ = tokio::time::timeout(KILL_WAIT, process.gone()).await;
                    used = 0;
                }
            }
        }
    }

    /// Kills each command that alone passes the limit. It sends the signals itself, because a fork bomb
    /// would fill the memory before a supervisor could act.
    fn kill_overruns(&self) -> Vec<Arc<Process>> {
        let mut killed = Vec::new();
        for (process, members) in
            self.process_trees().filter(|(_, members)| threads(members) > self.settings.pids)
        {
            if in_background(&process) {
                self.pending.add(NoticeKind::ProcessLimit, self.background_was_killed(&process).message);
            }
            process.kill(Cause::ProcessLimit);
            descendants::kill(&members);
            killed.push(process);
        }
        killed
    }

    /// Returns each command that has live descendants, together with those descendants.
    fn process_trees(&self) -> impl Iterator<Item = (Arc<Process>, Vec<Member>)> + use<> {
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
        let before = self.counters.times_at_process_limit();
        tokio::time::sleep(Duration::from_millis(20)).await;
        self.counters.times_at_process_limit() > before
    }

    /// Kills commands when the disk overruns its limit. The writer is not known, so running commands are
    /// killed first, and background processes only if no command is running.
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
    let state = process.state();
    state.end().is_some() || state.is_idle
}

fn threads(members: &[Member]) -> u64 {
    members.iter().map(|member| member.threads).sum()
}
