//! The audit log. A record is in the journal before its action begins, and reaches the database
//! in a batch a moment later, so it costs a call microseconds and still outlives SIGKILL.

mod admission;
mod journal;
mod mask;
mod secret;

use std::{
    path::Path,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use berth_database::replace_nul;
use berth_proto::v1::Reason;
use tokio::sync::Notify;
use tracing::error;

pub(crate) use mask::{command_detail, mask};

pub(crate) use self::admission::Admission;
use self::{admission::is_essential, journal::Journal};
use crate::{
    domain::{CallError, Label},
    host::is_disk_full,
    lock,
    replicas::{Message, Replicas},
    store::{AuditEntry, MAX_REPLICAS, Store},
};

pub(crate) const COMMAND: &str = "command";
const BATCH_TIME: Duration = Duration::from_millis(200);
/// Once this much waits for the database, calls are refused rather than left unrecorded.
const BACKLOG_BYTES: usize = 64 << 20;

pub(crate) struct Audit {
    store: Store,
    replicas: Arc<Replicas>,
    admission: Admission,
    buffer: Mutex<Buffer>,
    /// The batch on its way to the database, kept until it is there.
    sending: tokio::sync::Mutex<String>,
    written: Notify,
}

/// The records that have not yet been sent to the database.
struct Buffer {
    journal: Option<Journal>,
    /// The records as JSON objects, each of which follows a comma.
    batch: String,
    /// The time of the newest record, in microseconds. The next record's time must be later.
    latest: i64,
}

/// The record of an action that has begun and not yet ended.
pub(crate) struct OpenRecord {
    audit: Arc<Audit>,
    pub(crate) entry: AuditEntry,
}

impl Audit {
    pub(crate) async fn open(
        store: Store,
        replicas: Arc<Replicas>,
        folder: Option<&Path>,
        admission: Admission,
    ) -> Result<Arc<Self>, CallError> {
        if let Some(folder) = folder {
            Self::replay(&store, folder).await?;
        }
        let journal = folder.map(Journal::open).transpose().map_err(unwritable)?;
        let latest = store.latest_audit().await?;
        let buffer = Mutex::new(Buffer { journal, batch: String::new(), latest });
        Ok(Arc::new(Self {
            store,
            replicas,
            admission,
            buffer,
            sending: Default::default(),
            written: Notify::new(),
        }))
    }

    /// Moves what the last service left in the folder's journal to the database.
    pub(crate) async fn replay(store: &Store, folder: &Path) -> Result<(), CallError> {
        let mut journal = Journal::open(folder).map_err(unwritable)?;
        let entries = journal.read().map_err(unwritable)?;
        store.add_audit(serde_json::json!(entries).to_string()).await?;
        journal.clear().map_err(unwritable)
    }

    /// Returns the commands that a replica left running. Its other open records end as unknown.
    pub(crate) async fn inherit(self: &Arc<Self>, replica: i64) -> Result<Vec<OpenRecord>, CallError> {
        let open = self.store.inherit_audit(replica, self.replicas.id).await?;
        let open = open.into_iter().map(|entry| OpenRecord { audit: self.clone(), entry });
        Ok(open.filter(|pending| pending.entry.action == COMMAND).collect())
    }

    pub(crate) fn begin(self: &Arc<Self>, mut entry: AuditEntry) -> Result<OpenRecord, CallError> {
        self.admission.admit(&entry)?;
        let mut buffer = lock(&self.buffer);
        if buffer.batch.len() > BACKLOG_BYTES {
            return Err(unwritable(std::io::Error::other("the database takes no records")));
        }
        buffer.latest = AuditEntry::micros(SystemTime::now()).max(buffer.latest + 1);
        if self.replicas.is_shared() {
            // The time is the record's key, so each replica has microseconds of its own.
            buffer.latest += (self.replicas.id - buffer.latest).rem_euclid(MAX_REPLICAS);
        }
        entry.at = buffer.latest;
        entry.replica = self.replicas.id;
        self.write(&mut buffer, &entry).map_err(unwritable)?;
        Ok(OpenRecord { audit: self.clone(), entry })
    }

    fn write(&self, buffer: &mut Buffer, entry: &AuditEntry) -> std::io::Result<()> {
        let mut line = serde_json::to_string(entry)?;
        if line.contains("\\u0000") {
            let [key, id, detail] = [&entry.key, &entry.id, &entry.detail].map(|text| replace_nul(text));
            let outcome = entry.outcome.as_deref().map(replace_nul);
            line = serde_json::to_string(&AuditEntry { key, id, detail, outcome, ..entry.clone() })?;
        }
        let journalled = buffer.journal.as_mut().map_or(Ok(()), |journal| journal.append(&line));
        // An essential action goes ahead without the journal. Its record still reaches the database,
        // which has room of its own in reserve.
        let journalled =
            journalled.or_else(|cause| if is_essential(&entry.action) { Ok(()) } else { Err(cause) });
        // If the journal cannot take a beginning, the action is refused and needs no record. An end has
        // happened regardless, so it always goes to the database.
        if journalled.is_ok() || entry.outcome.is_some() {
            if buffer.batch.is_empty() {
                self.written.notify_one();
            }
            buffer.batch.push(',');
            buffer.batch.push_str(&line);
        }
        journalled
    }

    /// Returns once the database has everything written so far.
    pub(crate) async fn flush(&self) -> Result<(), CallError> {
        let mut sending = self.sending.lock().await;
        self.send(&mut sending).await?;
        {
            let mut buffer = lock(&self.buffer);
            *sending = std::mem::take(&mut buffer.batch);
            if let Some(journal) = buffer.journal.as_mut().filter(|_| !sending.is_empty()) {
                journal.rotate();
            }
        }
        self.send(&mut sending).await
    }

    /// Returns once the database has everything that any replica has written so far.
    pub(crate) async fn flush_all(&self) -> Result<(), CallError> {
        tokio::try_join!(self.flush(), self.replicas.tell(Message::FlushAudit)).map(drop)
    }

    async fn send(&self, sending: &mut String) -> Result<(), CallError> {
        if let Some(objects) = sending.strip_prefix(',') {
            self.store.add_audit(format!("[{objects}]")).await?;
            *sending = String::new();
            if let Some(journal) = &lock(&self.buffer).journal {
                journal.clear_previous().map_err(unwritable)?;
            }
        }
        Ok(())
    }

    /// Measures the log at intervals, for its quotas. It never returns.
    pub(crate) async fn keep_measuring(self: Arc<Self>) {
        self.admission.keep_measuring(&self.store).await;
    }

    /// Sends new records to the database in batches. It never returns.
    pub(crate) async fn keep_flushing(&self) {
        loop {
            self.written.notified().await;
            tokio::time::sleep(BATCH_TIME).await;
            while self.flush().await.is_err() {
                tokio::time::sleep(Duration::from_secs(2)).await;
            }
        }
    }
}

impl OpenRecord {
    /// Records the action's outcome. Any call after the first does nothing.
    pub(crate) fn end(&mut self, outcome: String, ran: bool) {
        if self.entry.outcome.is_none() {
            let now = AuditEntry::micros(SystemTime::now());
            self.entry.outcome = Some(outcome);
            self.entry.ended_at = Some(now);
            self.entry.ran = ran;
            if let Err(cause) = self.audit.write(&mut lock(&self.audit.buffer), &self.entry) {
                error!("cannot write the audit journal: {cause}");
            }
        }
    }

    pub(crate) fn end_with<T>(mut self, result: Result<T, CallError>) -> Result<T, CallError> {
        self.end(result.as_ref().map_or_else(failure, |_| "ok".into()), false);
        result
    }
}

impl Drop for OpenRecord {
    /// A command outlives its call and this service, so its record stays open for the next service to
    /// end.
    fn drop(&mut self) {
        if self.entry.action != COMMAND {
            self.end("unknown".into(), false);
        }
    }
}

/// The outcome of a failed action. It holds only the reason, because the message may quote a file or a
/// value.
pub(crate) fn failure(error: &CallError) -> String {
    format!("failed: {}", error.reason().label())
}

fn unwritable(cause: std::io::Error) -> CallError {
    if is_disk_full(&cause) {
        return CallError::data_folder_full(
            "the disk of the service's data folder is full, so the audit log cannot be written",
        );
    }
    let message =
        format!("cannot write the audit log ({cause}); check the disk that holds the service's data folder");
    CallError::new(Reason::Internal, message)
}
