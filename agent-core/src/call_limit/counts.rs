//! How many calls each of one agent's limits has let through.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Call;
use crate::{CallLimit, Result, Slot, state::Slots};

/// How many ids each limit remembers. An id is needed only until its caller's next checkpoint.
const RECENT_CALLS: usize = 32;

/// The calls that one agent's limits have let through, by the key of each limit.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Counts {
    recent: Recent,
    earlier: Earlier,
}

/// The ids of the latest tool calls, so that one which is resumed counts once.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Recent(BTreeMap<String, Vec<String>>);

impl Slot for Recent {
    const KEY: &'static str = "berth.calls";
}

/// The number of all other calls. A checkpoint holds a changed slot whole, so their ids are not kept.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Earlier(BTreeMap<String, usize>);

impl Slot for Earlier {
    const KEY: &'static str = "berth.call_counts";
}

impl Counts {
    pub(crate) fn read(slots: &Slots) -> Result<Self> {
        Ok(Self { recent: slots.get()?, earlier: slots.get()? })
    }

    pub(crate) fn write(&self, slots: &mut Slots) -> Result<()> {
        slots.set(&self.recent)?;
        slots.set(&self.earlier)
    }

    /// Starts the limits that are for each prompt over.
    pub(crate) fn begin_prompt(&mut self) {
        self.recent.0.retain(|key, _| CallLimit::is_per_thread(key));
        self.earlier.0.retain(|key, _| CallLimit::is_per_thread(key));
    }

    /// Counts the call against all of `limits`, or against none and returns one that is reached.
    pub(crate) fn take(&mut self, limits: &[CallLimit], call: &Call) -> Option<CallLimit> {
        let uncounted: Vec<_> = limits.iter().filter(|limit| !self.remembers(&limit.key(), call)).collect();
        if let Some(reached) = uncounted.iter().find(|limit| self.total(&limit.key()) >= limit.most()) {
            return Some((*reached).clone());
        }
        for key in uncounted.into_iter().map(CallLimit::key) {
            match call {
                Call::Model => *self.earlier.0.entry(key).or_default() += 1,
                Call::Tool { id, .. } => self.recent.0.entry(key).or_default().push(id.clone()),
            }
        }
        self.forget_ids(RECENT_CALLS);
        None
    }

    pub(crate) fn give_back(&mut self, limits: &[CallLimit], call: &Call) {
        for key in limits.iter().map(CallLimit::key) {
            if let Call::Tool { id, .. } = call
                && self.remembers(&key, call)
            {
                self.recent.0.entry(key).or_default().retain(|known| known != id);
            } else if let Some(count) = self.earlier.0.get_mut(&key) {
                *count = count.saturating_sub(1);
            }
        }
    }

    fn remembers(&self, key: &str, call: &Call) -> bool {
        matches!(call, Call::Tool { id, .. } if self.recent.0.get(key).is_some_and(|ids| ids.contains(id)))
    }

    fn total(&self, key: &str) -> usize {
        self.recent.0.get(key).map_or(0, Vec::len) + self.earlier.0.get(key).copied().unwrap_or(0)
    }

    /// Keeps only the number of all but the latest `kept` calls of each limit.
    pub(crate) fn forget_ids(&mut self, kept: usize) {
        for (key, ids) in &mut self.recent.0 {
            let excess = ids.len().saturating_sub(kept);
            ids.drain(..excess);
            *self.earlier.0.entry(key.clone()).or_default() += excess;
        }
    }
}
