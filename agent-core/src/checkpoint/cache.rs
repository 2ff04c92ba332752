//! A copy of a thread's whole state, so that opening it replays only the checkpoints since.
//!
//! The checkpoints stay the truth: a copy that is missing or does not fit them is ignored.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Checkpoints;
use crate::State;

/// Less than this is replayed too quickly to be worth a copy.
const LEAST_BACKLOG_BYTES: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
pub(super) struct Cached<'a> {
    /// The number of the checkpoint whose state it is.
    pub(super) checkpoint: u64,
    /// The SHA-256 of that checkpoint's record. A thread can be deleted and made again under one id.
    record_digest: String,
    pub(super) state: Cow<'a, State>,
}

impl<'a> Cached<'a> {
    pub(super) fn new(checkpoint: u64, record: &str, state: &'a State) -> Self {
        Self { checkpoint, record_digest: digest(record), state: Cow::Borrowed(state) }
    }

    pub(super) fn is_of(&self, record: &str) -> bool {
        self.record_digest == digest(record)
    }
}

fn digest(record: &str) -> String {
    hex::encode(Sha256::digest(record))
}

/// A failure costs only time, so it ends no run, and a thread still opens on a full disk.
pub(crate) async fn store(store: &dyn Checkpoints, id: &str, cached: String) {
    if let Err(error) = store.cache_state(id, cached).await {
        tracing::warn!(thread = id, "cannot cache the thread's state, so it will open more slowly: {error}");
    }
}

/// Says when a new copy is due: once the work of replaying has outgrown the last one.
///
/// Opening then reads at most a few times the current state. Each copy is paid for by as many bytes of
/// checkpoints, so what is written still grows in step with the thread.
#[derive(Clone, Copy, Default)]
pub(super) struct Backlog {
    cached_bytes: usize,
    bytes: usize,
}

impl Backlog {
    pub(super) fn after_copy_of(cached_bytes: usize) -> Self {
        Self { cached_bytes, bytes: 0 }
    }

    /// What a record removes counts double, so that a state which has halved gets a new copy.
    pub(super) fn add(&mut self, record: &str, removed_bytes: usize) {
        self.bytes += record.len() + 2 * removed_bytes;
    }

    /// The new copy, if one is due. `state` is that after `record`, which is checkpoint `number`.
    pub(super) fn take_copy(&mut self, number: u64, record: &str, state: &State) -> Option<String> {
        if self.bytes <= self.cached_bytes.max(LEAST_BACKLOG_BYTES) {
            return None;
        }
        let copy = serde_json::to_string(&Cached::new(number, record, state)).ok()?;
        *self = Self::after_copy_of(copy.len());
        Some(copy)
    }
}
