//! Stands in for Linux's out-of-memory killer.

use std::{
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, getpid, kill_process};

use super::{
    shared_memory::Segments,
    usage::{MemoryInfo, resident_bytes},
};
use crate::supervisor::{Freeze, descendants::Table};

/// A command that has lost this many processes in a row replaces them as fast as they are killed, or has
/// very many. It then loses all of them.
const KILLS_BEFORE_ALL: usize = 8;
/// Kills count as being in a row while they are less than this far apart.
const KILLS_IN_A_ROW: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_millis(10);
/// gVisor frees memory in the background. It is taken to be done when none has been freed for this long.
const RELEASE_LULL: Duration = Duration::from_millis(100);
/// It gets longer before a further command loses a process, since a busy gVisor frees memory in bursts.
const LULL_BEFORE_ANOTHER_COMMAND: Duration = Duration::from_secs(3);
/// A process that is stuck in the kernel must not keep the sandbox frozen for longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// A process of a command.
struct Candidate {
    pid: Pid,
    supervisor: Pid,
    bytes: u64,
}

pub(super) struct Killer<'a> {
    memory: &'a MemoryInfo,
    limit: u64,
    kills: &'a AtomicU64,
    segments: Segments,
    /// The supervisor of each process that was killed in the present row of kills.
    row: Vec<Pid>,
    last_kill: Instant,
    freeze: Option<Freeze>,
}

impl<'a> Killer<'a> {
    pub(super) fn new(memory: &'a MemoryInfo, limit: u64, kills: &'a AtomicU64) -> Self {
        let segments = Segments::default();
        Self { memory, limit, kills, segments, row: Vec::new(), last_kill: Instant::now(), freeze: None }
    }

    /// Kills the largest processes, one by one, until the sandbox is within its limit. The freeze lasts
    /// until then.
    pub(super) fn free_memory(&mut self, freeze: Option<Freeze>) {
        self.freeze = freeze;
        if self.last_kill.elapsed() > KILLS_IN_A_ROW {
            self.row.clear();
        }
        let mut candidates = self.candidates();
        let mut last_victim = None;
        loop {
            if self.segments.remove_unattached() {
                self.wait_for_release(RELEASE_LULL);
            }
            if let (Some(last), Some(next)) = (last_victim, candidates.last())
                && last != next.supervisor
            {
                self.wait_for_release(LULL_BEFORE_ANOTHER_COMMAND);
                // The last command may have made new processes since the list was read.
                candidates = self.candidates();
            }
            let Some(largest) = candidates.pop().filter(|_| self.is_over()) else { break };
            let supervisor = largest.supervisor;
            last_victim = Some(supervisor);
            self.row.push(supervisor);
            if self.row.iter().filter(|&&other| other == supervisor).count() > KILLS_BEFORE_ALL {
                self.kill_all_below(supervisor);
                self.row.retain(|&other| other != supervisor);
                candidates.retain(|candidate| candidate.supervisor != supervisor);
            } else {
                self.kill(&[largest.pid]);
            }
            self.wait_for_release(RELEASE_LULL);
            self.last_kill = Instant::now();
        }
        self.freeze = None;
    }

    fn is_over(&self) -> bool {
        self.memory.held_bytes() > self.limit
    }

    /// A process that was forking when the freeze came has a child that the freeze missed.
    fn renew_freeze(&self) {
        self.freeze.as_ref().inspect(|freeze| freeze.renew());
    }

    fn pause(&self) {
        self.renew_freeze();
        sleep(LOOK_EVERY);
    }

    /// Lists the processes of all commands, the smallest first.
    fn candidates(&self) -> Vec<Candidate> {
        let mut table = Table::read_while(|| self.renew_freeze());
        let mut candidates = Vec::new();
        for supervisor in table.children(getpid()) {
            for member in table.below(supervisor).into_iter().filter(|member| member.alive) {
                candidates.push(Candidate { pid: member.pid, supervisor, bytes: resident_bytes(member.pid) });
            }
        }
        candidates.sort_by_key(|candidate| candidate.bytes);
        candidates
    }

    fn kill_all_below(&self, supervisor: Pid) {
        let began = Instant::now();
        while began.elapsed() < LONGEST_WAIT {
            let members = Table::read_while(|| self.renew_freeze()).below(supervisor);
            let alive: Vec<Pid> =
                members.iter().filter(|member| member.alive).map(|member| member.pid).collect();
            if alive.is_empty() {
                return;
            }
            self.kill(&alive);
        }
    }

    /// Kills the processes, and waits until they have let go of their memory.
    fn kill(&self, victims: &[Pid]) {
        // The count rises first, so that a command which ends by this kill finds it.
        self.kills.fetch_add(victims.len() as u64, SeqCst);
        for &victim in victims {
            let _ = kill_process(victim, Signal::KILL);
        }
        let began = Instant::now();
        for &victim in victims {
            while resident_bytes(victim) > 0 && began.elapsed() < LONGEST_WAIT {
                self.pause();
            }
        }
    }

    /// A reading that came too soon would cost another process its life.
    fn wait_for_release(&self, lull: Duration) {
        let mut least = u64::MAX;
        let mut fell_at = Instant::now();
        while fell_at.elapsed() < lull {
            let held = self.memory.held_bytes();
            if held <= self.limit {
                return;
            }
            if held < least {
                least = held;
                fell_at = Instant::now();
            }
            self.pause();
        }
    }
}
