//! The processes that are kept in memory, within a budget.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use berth_proto::{
    error, limits,
    v1::{EndKind, Reason},
};
use tonic::Status;

use super::handle::{Phase, Process, State};

/// Old output beyond this is dropped even when the budget has room, as it is the user's memory.
const OLD_OUTPUT_BYTES: usize = 4 << 20;
/// Output counts as new for this long, which is longer than a client goes on retrying.
const NEW_FOR: Duration = Duration::from_secs(60);
/// The unread output of an ended, streamed command is kept for this long, even if the budget is full.
const UNREAD_FOR: Duration = Duration::from_secs(600);

pub(super) struct Table {
    budget: usize,
    by_id: HashMap<String, Arc<Process>>,
    /// The ended processes, oldest first, each with the memory that it holds.
    ended: VecDeque<(Arc<Process>, usize)>,
    ended_bytes: usize,
    running_bytes: usize,
}

impl Table {
    pub(super) fn new(memory_limit: u64) -> Self {
        let budget = (memory_limit as usize / 4).max(2 * limits::OUTPUT_BYTES);
        Self { budget, by_id: HashMap::new(), ended: VecDeque::new(), ended_bytes: 0, running_bytes: 0 }
    }

    pub(super) fn get(&self, id: &str) -> Option<Arc<Process>> {
        self.by_id.get(id).cloned()
    }

    pub(super) fn all(&self) -> Vec<Arc<Process>> {
        self.by_id.values().cloned().collect()
    }

    /// Drops as much old output as it must for a command that may buffer `bytes` to fit.
    pub(super) fn make_room(&mut self, bytes: usize) -> Result<(), Status> {
        let mut index = 0;
        loop {
            let full = self.by_id.len() >= limits::PROCESSES
                || self.running_bytes + self.ended_bytes + bytes > self.budget;
            match self.ended.get(index) {
                Some((process, held)) if full || self.ended_bytes > OLD_OUTPUT_BYTES => {
                    if may_drop(process, full) {
                        self.ended_bytes -= held;
                        self.by_id.remove(&process.id);
                        self.ended.remove(index);
                    } else {
                        index += 1;
                    }
                }
                None if full => return Err(self.busy()),
                _ => return Ok(()),
            }
        }
    }

    pub(super) fn add(&mut self, process: Arc<Process>, bytes: usize) {
        self.running_bytes += bytes;
        self.by_id.insert(process.id.clone(), process);
    }

    /// Releases the `bytes` that a process was added with. It is called once, when that has ended or been
    /// refused.
    pub(super) fn settle(&mut self, process: &Arc<Process>, bytes: usize) {
        self.running_bytes -= bytes;
        let state = process.state();
        if state.end().is_none() {
            self.by_id.remove(&process.id);
            return;
        }
        self.ended_bytes += state.memory();
        self.ended.push_back((process.clone(), state.memory()));
    }

    fn busy(&self) -> Status {
        let message = format!(
            "the sandbox has no room for another command: {} are running or unread, with {} for their output; \
             wait for some, cancel some, or lower `max_output_bytes`",
            self.by_id.len(),
            crate::size(self.budget as u64),
        );
        error(Reason::SandboxBusy, message)
    }
}

fn may_drop(process: &Process, needed: bool) -> bool {
    let state = process.state();
    let Phase::Ended(_, at) = &state.phase else { return false };
    let is_old = at.elapsed() > NEW_FOR && !is_unread(&state);
    // A process with background children stays in the table, so that they can still be cancelled.
    state.supervisor.is_none() && !is_promised_to_a_reader(&state) && (needed || is_old)
}

fn is_unread(state: &State) -> bool {
    state.log.awaits_reader() && state.end().is_some_and(|end| end.kind() != EndKind::Cancelled)
}

/// Returns whether this is an ended command whose output neither the budget nor a stop may drop yet.
pub(super) fn is_promised_to_a_reader(state: &State) -> bool {
    is_unread(state) && matches!(&state.phase, Phase::Ended(_, at) if at.elapsed() <= UNREAD_FOR)
}

#[cfg(test)]
mod tests {
    use std::time::{Instant, SystemTime};

    use berth_proto::v1::{End, OutputMode};

    use super::*;
    use crate::{
        ledger::Record,
        process::output::{OutputLog, Stream},
    };

    /// Makes a table with the smallest budget, which holds one ended command with 5 MiB of output.
    fn table_with(mode: OutputMode, ended_seconds_ago: u64) -> Table {
        let record = Record { id: [0; 16], request: [0; 16], began: SystemTime::now(), result: None };
        let mut table = Table::new(0);
        let process = Process::from_record("old", record);
        process.state.send_modify(|state| {
            state.log = OutputLog::new(mode, limits::OUTPUT_BYTES);
            state.log.append(Stream::Stdout, &vec![0; 5 << 20]);
            state.phase =
                Phase::Ended(End::default(), Instant::now() - Duration::from_secs(ended_seconds_ago));
        });
        table.add(process.clone(), 0);
        table.settle(&process, 0);
        table
    }

    #[test]
    fn output_beyond_4_mib_goes_after_a_minute_or_when_room_is_needed() {
        for (seconds, wanted, is_kept) in [(50, 0, true), (61, 0, false), (0, 12 << 20, false)] {
            let mut table = table_with(OutputMode::Buffered, seconds);
            table.make_room(wanted).unwrap();
            assert_eq!(table.get("old").is_some(), is_kept, "after {seconds} s");
        }
    }

    #[test]
    fn unread_output_is_kept_for_ten_minutes_even_if_room_is_needed() {
        let refusal = table_with(OutputMode::Streamed, 590).make_room(12 << 20).unwrap_err();
        assert_eq!(berth_proto::reason_of(&refusal), Some(Reason::SandboxBusy));
        table_with(OutputMode::Streamed, 601).make_room(12 << 20).unwrap();
    }
}
