//! Counting calls against the limits of every agent in a lineage.
//!
//! A call is counted before it is made, and a tool call's count is durable before the tool runs.
//! So neither parallel calls nor a crash can take a family past a limit.

use std::sync::Arc;

use async_trait::async_trait;

use super::{GuardChain, Level};
use crate::{
    CallLimit, Result,
    call_limit::{Call, Counts},
    run::StateLocation,
    shared::Handle,
    state::Slots,
};

/// Whether a call may be made.
pub(crate) enum Admission {
    Unlimited,
    Counted,
    Refused(CallLimit),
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
    /// The counts are in the slots of that agent's state, which is saved at `location`.
    InState { slots: Handle<Slots>, location: StateLocation },
    /// The counts are in an agent service, where background tasks reach them too.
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
    counts.write(&mut slots)?;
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

impl GuardChain {
    /// Counts a call against every limit that covers it, or against none.
    pub(crate) async fn admit(&self, call: &Call) -> Result<Admission> {
        let mut admission = Admission::Unlimited;
        // The innermost limits go first, so that a call which they refuse never holds a shared one.
        for index in (0..self.0.len()).rev() {
            let limits = self.0[index].limits_on(call);
            let counted = call.clone();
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
            if let Counter::InState {
                slots,
                location: StateLocation { journal: Some(journal), subagent_path, .. },
            } = &level.counter
                && level.guards.has_limits()
            {
                journal.save_slots(subagent_path, slots).await?;
            }
        }
        Ok(())
    }
}

async fn give_back(levels: &[Level], call: &Call) -> Result<()> {
    for level in levels {
        let limits = level.limits_on(call);
        let call = call.clone();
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
