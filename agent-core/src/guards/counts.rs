//! Counting calls against the limits of every agent in a lineage.
//!
//! A call is counted before it is made, and a tool call's count is durable before the tool runs.
//! So neither parallel calls nor a crash can take a family past a limit.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Level, Lineage};
use crate::{CallLimit, Invocation, Result, Slot, context::Place, shared::Handle, state::Slots};

/// How many ids each limit remembers. An id is needed only until its caller's next checkpoint.
const RECENT_CALLS: usize = 32;

/// A call that is about to be made.
#[derive(Clone)]
pub(crate) enum Call {
    Model,
    Tool { name: String, id: String },
}

impl Call {
    pub(crate) fn tool(invocation: &Invocation) -> Self {
        Self::Tool { name: invocation.call.name.clone(), id: format!("{:.8}", invocation.execution_id) }
    }
}

/// Whether a call may be made.
pub(crate) enum Admission {
    Unlimited,
    Counted,
    Refused(CallLimit),
}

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

    /// Starts the limits that are for each prompt over.
    pub(crate) fn begin_prompt(&mut self) {
        self.recent.0.retain(|key, _| CallLimit::is_per_thread(key));
        self.earlier.0.retain(|key, _| CallLimit::is_per_thread(key));
    }

    /// Counts the call against all of `limits`, or against none and returns one that is reached.
    fn take(&mut self, limits: &[CallLimit], call: &Call) -> Option<CallLimit> {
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

    fn give_back(&mut self, limits: &[CallLimit], call: &Call) {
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
    fn forget_ids(&mut self, kept: usize) {
        for (key, ids) in &mut self.recent.0 {
            let excess = ids.len().saturating_sub(kept);
            ids.drain(..excess);
            *self.earlier.0.entry(key.clone()).or_default() += excess;
        }
    }
}

/// A change to counts, which returns the limit that refused it, if one did.
pub(crate) type CountsChange = Box<dyn FnOnce(&mut Counts) -> Option<CallLimit> + Send>;

/// Counts that several threads use at once.
#[async_trait]
pub(crate) trait SharedCounts: Send + Sync {
    /// Makes the change with no other in between, and returns once it is durable.
    async fn change(&self, change: CountsChange) -> Result<Option<CallLimit>>;
}

/// Where the calls under one agent's limits are counted.
#[derive(Clone)]
pub(crate) enum Counter {
    /// In the slots of that agent's state, which is saved at `place`.
    InState { slots: Handle<Slots>, place: Place },
    /// In an agent service, where background tasks reach them too.
    Shared(Arc<dyn SharedCounts>),
}

impl Counter {
    async fn change(&self, change: CountsChange) -> Result<Option<CallLimit>> {
        match self {
            Self::InState { slots, .. } => change_slots(slots, change),
            Self::Shared(counts) => counts.change(change).await,
        }
    }
}

fn change_slots<T>(slots: &Handle<Slots>, change: impl FnOnce(&mut Counts) -> T) -> Result<T> {
    let mut slots = slots.lock();
    let mut counts = Counts::read(&slots)?;
    let output = change(&mut counts);
    slots.set(&counts.recent)?;
    slots.set(&counts.earlier)?;
    Ok(output)
}

impl Level {
    /// A limit that is given twice counts once.
    fn limits_on(&self, call: &Call) -> Vec<CallLimit> {
        let mut limits: Vec<_> =
            self.guards.limits.iter().filter(|limit| limit.covers(call)).cloned().collect();
        limits.sort_by_key(CallLimit::key);
        limits.dedup_by_key(|limit| limit.key());
        limits
    }
}

impl Lineage {
    /// Counts a call against every limit that covers it, or against none.
    pub(crate) async fn admit(&self, call: &Call) -> Result<Admission> {
        let mut admission = Admission::Unlimited;
        // The innermost limits go first, so that a call which they refuse never holds a shared one.
        for index in (0..self.0.len()).rev() {
            let (limits, counted) = (self.0[index].limits_on(call), call.clone());
            if limits.is_empty() {
                continue;
            }
            let take = Box::new(move |counts: &mut Counts| counts.take(&limits, &counted));
            if let Some(reached) = self.0[index].counter.change(take).await? {
                give_back(&self.0[index + 1..], call).await?;
                return Ok(Admission::Refused(reached));
            }
            admission = Admission::Counted;
        }
        Ok(admission)
    }

    /// Takes back the count of a call that was admitted and then gave nothing.
    pub(crate) async fn give_back(&self, call: &Call) -> Result<()> {
        give_back(&self.0, call).await
    }

    /// Starts the running agent's limits for each prompt over. A service does so for the counts that
    /// it keeps, since only it can tell a user's prompt from the news of a background task.
    pub(crate) fn begin_prompt(&self) -> Result<()> {
        self.change_own(Counts::begin_prompt)
    }

    /// Notes that the running agent has no call in flight, so that none can be resumed.
    pub(crate) fn end_turn(&self) -> Result<()> {
        self.change_own(|counts| counts.forget_ids(0))
    }

    fn change_own(&self, change: impl FnOnce(&mut Counts)) -> Result<()> {
        match self.0.last() {
            Some(Level { guards, counter: Counter::InState { slots, .. } }) if guards.has_limits() => {
                change_slots(slots, change)
            }
            _ => Ok(()),
        }
    }

    /// Saves what the running agent has counted in the states above its own.
    pub(crate) async fn save_counts(&self) -> Result<()> {
        for level in &self.0[..self.0.len().saturating_sub(1)] {
            if let Counter::InState { slots, place: Place { journal: Some(journal), lane, .. } } =
                &level.counter
                && level.guards.has_limits()
            {
                journal.save_slots(lane, slots).await?;
            }
        }
        Ok(())
    }
}

async fn give_back(levels: &[Level], call: &Call) -> Result<()> {
    for level in levels {
        let (limits, call) = (level.limits_on(call), call.clone());
        if !limits.is_empty() {
            let change = move |counts: &mut Counts| {
                counts.give_back(&limits, &call);
                None
            };
            level.counter.change(Box::new(change)).await?;
        }
    }
    Ok(())
}
