//! Saving a state as a list of changes, and rebuilding it from them.

pub(crate) mod cache;
mod change;
mod journal;
mod replay;

use std::time::SystemTime;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub(crate) use self::{journal::Journal, replay::Replay};
use crate::{Result, State};

const TITLE_CHARS: usize = 80;

pub(crate) fn title_of(prompt: &str) -> String {
    prompt.trim_start().chars().take_while(|c| !matches!(c, '\r' | '\n')).take(TITLE_CHARS).collect()
}

/// Where threads are kept: for each, a list of records that only grows.
#[async_trait]
pub trait Checkpoints: Send + Sync {
    /// Adds records to the thread `info.id`, all or none, and keeps `info`. If the thread would
    /// then not have exactly `info.checkpoints` records, it fails with [`Conflict`](crate::ErrorKind::Conflict).
    async fn append(&self, info: &ThreadInfo, records: Vec<String>) -> Result<()>;

    /// The records of a thread, oldest first. An unknown thread has none.
    async fn records(&self, id: &str) -> Result<Vec<String>>;

    /// Like [`Self::records`], from the record with the number `first`. Numbers start at 1.
    async fn records_from(&self, id: &str, first: u64) -> Result<Vec<String>> {
        Ok(self.records(id).await?.into_iter().skip(first.saturating_sub(1) as usize).collect())
    }

    /// Keeps one text for a thread, in place of the last, until the thread is deleted. If there is no
    /// such thread, it keeps nothing. A store that leaves this out has every record replayed at each open.
    async fn cache_state(&self, _id: &str, _state: String) -> Result<()> {
        Ok(())
    }

    /// The text that [`Self::cache_state`] last kept.
    async fn cached_state(&self, _id: &str) -> Result<Option<String>> {
        Ok(None)
    }

    /// Every thread, the most recently changed first.
    async fn threads(&self) -> Result<Vec<ThreadInfo>>;

    /// Removes a thread, and says whether there was one.
    async fn delete_thread(&self, id: &str) -> Result<bool>;
}

/// A thread in a list.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ThreadInfo {
    /// The thread's id.
    pub id: String,
    /// The start of its first prompt.
    pub title: String,
    /// What the thread needs next.
    pub standing: Standing,
    /// How many checkpoints it has.
    pub checkpoints: u64,
    /// When the last checkpoint was made.
    pub updated: SystemTime,
}

impl ThreadInfo {
    /// A description with these fields.
    pub fn new(id: &str, title: &str, standing: Standing, checkpoints: u64, updated: SystemTime) -> Self {
        Self { id: id.into(), title: title.into(), standing, checkpoints, updated }
    }
}

/// What a saved state needs next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Standing {
    /// The run has finished, so the state needs a prompt.
    Finished,
    /// The state needs a person's decision.
    Paused,
    /// The state needs more steps. It is running now, or was stopped.
    Unfinished,
}

impl Standing {
    /// The standing of `state`.
    pub fn of(state: &State) -> Self {
        match (state.is_finished(), state.approvals().is_empty()) {
            (true, _) => Self::Finished,
            (false, false) => Self::Paused,
            (false, true) => Self::Unfinished,
        }
    }
}

/// One point in a thread's history.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The checkpoint's number. The first is 1.
    pub number: u64,
    /// When it was made.
    pub at: SystemTime,
    /// How many messages the conversation had.
    pub messages: usize,
    /// What the state needed next.
    pub standing: Standing,
}
