//! Writing a thread's checkpoints in order, for an agent and its parallel subagents.

use std::{
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use tokio::sync::{mpsc, oneshot};

use super::{Checkpoints, Standing, ThreadInfo, cache, change::CheckpointRecord, replay::Replay};
use crate::{
    Error, ErrorKind, Result, Role, State,
    shared::Handle,
    state::{FileTable, Slots},
};

#[derive(Clone)]
pub(crate) struct Journal {
    thread_id: Arc<str>,
    /// The thread as its checkpoints have it, once all that are queued are written.
    saved: Handle<Replay>,
    queue: mpsc::UnboundedSender<Entry>,
}

struct Entry {
    /// An entry with no record only waits for the entries before it.
    record: Option<String>,
    /// The state after `record`, if the cache is due for it.
    copy: Option<String>,
    title: String,
    standing: Standing,
    written: oneshot::Sender<Result<()>>,
}

impl Journal {
    /// The writer is a task of its own, so a run that is dropped leaves no write half done, and
    /// no subagent holds a lock while its parent is not polling it.
    pub(crate) fn start(store: Arc<dyn Checkpoints>, thread_id: &str, saved: Replay) -> Self {
        let (queue, entries) = mpsc::unbounded_channel();
        tokio::spawn(write(store, thread_id.to_owned(), saved.checkpoints, entries));
        Self { thread_id: thread_id.into(), saved: Handle::new(saved), queue }
    }

    pub(crate) fn thread_id(&self) -> &str {
        &self.thread_id
    }

    pub(crate) async fn save(
        &self,
        subagent_path: &[String],
        state: &State,
        files: &Handle<FileTable>,
    ) -> Result<()> {
        self.append(|saved| CheckpointRecord::between(saved, subagent_path, state, &files.lock())).await
    }

    /// Saves only the slots of the state at `subagent_path`, which is in the middle of a step.
    pub(crate) async fn save_slots(&self, subagent_path: &[String], slots: &Handle<Slots>) -> Result<()> {
        self.append(|saved| (CheckpointRecord::of_slots(saved, subagent_path, &slots.lock()), 0)).await
    }

    /// `record` brings the saved state up to date, and also says how many bytes that removed from it.
    async fn append<'a>(
        &self,
        record: impl FnOnce(&mut State) -> (CheckpointRecord<'a>, usize),
    ) -> Result<()> {
        let (written, outcome) = oneshot::channel();
        {
            let mut saved = self.saved.lock();
            let (mut record, removed_bytes) = record(&mut saved.state);
            record.at_millis =
                SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
            let record = (!record.is_empty()).then(|| serde_json::to_string(&record)).transpose();
            let record = record.map_err(|error| Error::new(ErrorKind::Storage, error.to_string()))?;
            let copy = record.as_deref().and_then(|record| {
                saved.checkpoints += 1;
                saved.backlog.add(record, removed_bytes);
                saved.take_copy(record)
            });
            let _ = self.queue.send(Entry {
                record,
                copy,
                title: title(&saved.state),
                standing: Standing::of(&saved.state),
                written,
            });
        }
        let gone =
            || Error::new(ErrorKind::Storage, "the runtime that opened this thread has ended; open it again");
        outcome.await.unwrap_or_else(|_| Err(gone()))
    }
}

fn title(state: &State) -> String {
    let first = state.messages().iter().find(|message| message.role == Role::User);
    let text = first.into_iter().flat_map(|message| &message.blocks).find_map(crate::Block::as_text);
    super::title_of(text.unwrap_or_default())
}

async fn write(
    store: Arc<dyn Checkpoints>,
    id: String,
    mut checkpoints: u64,
    mut queue: mpsc::UnboundedReceiver<Entry>,
) {
    // Each record builds on the one before, so after one failure none may follow.
    let mut outcome = Ok(());
    let mut batch = Vec::new();
    while queue.recv_many(&mut batch, usize::MAX).await > 0 {
        let records: Vec<_> = batch.iter_mut().filter_map(|entry| entry.record.take()).collect();
        if outcome.is_ok()
            && !records.is_empty()
            && let Some(last) = batch.last()
        {
            checkpoints += records.len() as u64;
            let info = ThreadInfo::new(&id, &last.title, last.standing, checkpoints, SystemTime::now());
            outcome = store.append(&info, records).await;
        }
        let copy = batch.iter_mut().rev().find_map(|entry| entry.copy.take());
        if outcome.is_ok()
            && let Some(copy) = copy
        {
            cache::store(&*store, &id, copy).await;
        }
        for entry in batch.drain(..) {
            let _ = entry.written.send(outcome.clone());
        }
    }
}
