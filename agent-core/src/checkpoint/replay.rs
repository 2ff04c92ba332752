//! Rebuilds a thread's state from its cached copy and its checkpoints.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::{
    Checkpoints,
    cache::{Backlog, Cached},
    change::CheckpointRecord,
};
use crate::{Error, ErrorKind, Result, State};

/// A thread as its first `checkpoints` checkpoints have it.
#[derive(Default)]
pub(crate) struct Replay {
    pub(crate) state: State,
    pub(crate) checkpoints: u64,
    pub(super) backlog: Backlog,
}

impl Replay {
    /// The latest start that is known at or before the checkpoint `last`, and every record after that start.
    pub(crate) async fn start(store: &dyn Checkpoints, id: &str, last: u64) -> Result<(Self, Vec<String>)> {
        let json = store.cached_state(id).await?.unwrap_or_default();
        if let Ok(cached) = serde_json::from_str::<Cached>(&json)
            && cached.checkpoint <= last
        {
            let mut records = store.records_from(id, cached.checkpoint).await?.into_iter();
            if records.next().is_some_and(|record| cached.is_of(&record)) {
                let start = Self {
                    state: cached.state.into_owned(),
                    checkpoints: cached.checkpoint,
                    backlog: Backlog::after_copy_of(json.len()),
                };
                return Ok((start, records.collect()));
            }
        }
        Ok((Self::default(), store.records(id).await?))
    }

    /// Goes on to the next checkpoint, and returns when that was made.
    pub(crate) fn apply(&mut self, id: &str, json: &str) -> Result<SystemTime> {
        self.checkpoints += 1;
        let record: CheckpointRecord = serde_json::from_str(json).map_err(|error| {
            let message =
                format!("cannot read checkpoint {} of the thread {id:?}: {error}", self.checkpoints);
            Error::new(ErrorKind::Storage, message)
        })?;
        let at = UNIX_EPOCH + Duration::from_millis(record.at_millis);
        let removed_bytes = record.apply(&mut self.state);
        self.backlog.add(json, removed_bytes);
        Ok(at)
    }

    /// A new copy for the cache, if one is due. `record` is the last checkpoint's.
    pub(crate) fn take_copy(&mut self, record: &str) -> Option<String> {
        self.backlog.take_copy(self.checkpoints, record, &self.state)
    }
}
