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
    store::{AuditEntry, SEATS, Store, without_nul},
};

pub(crate) const COMMAND: &str = "command";
const BATCH_TIME: Duration = Duration::from_millis(200);
/// If the database takes nothing for this much, calls are refused rather than left unrecorded.
const BACKLOG_BYTES: usize = 64 << 20;

pub(crate) struct Audit {
    store: Store,
    replicas: Arc<Replicas>,
    admission: Admission,
    recent: Mutex<Recent>,
    /// The batch on its way to the database, kept until it is there.
    leaving: tokio::sync::Mutex<String>,
    written: Notify,
}

struct Recent {
    journal: Option<Journal>,
    /// JSON objects, each after a comma.
    batch: String,
    latest: i64,
}

/// A record that has begun.
pub(crate) struct Pending {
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
        let recent =
            Mutex::new(Recent { journal, batch: String::new(), latest: store.latest_audit().await? });
        Ok(Arc::new(Self {
            store,
            replicas,
            admission,
            recent,
            leaving: Default::default(),
            written: Notify::new(),
        }))
    }

    /// Moves what the last service left in the folder's journal to the database.
    pub(crate) async fn replay(store: &Store, folder: &Path) -> Result<(), CallError> {
        let mut journal = Journal::open(folder).map_err(unwritable)?;
        store.add_audit(serde_json::json!(journal.read().map_err(unwritable)?).to_string()).await?;
        journal.clear().map_err(unwritable)
    }

    /// Returns the commands that a replica left running. Its other open records end as unknown.
    pub(crate) async fn inherit(self: &Arc<Self>, replica: i64) -> Result<Vec<Pending>, CallError> {
        let open = self.store.inherit_audit(replica, self.replicas.id).await?;
        let open = open.into_iter().map(|entry| Pending { audit: self.clone(), entry });
        Ok(open.filter(|pending| pending.entry.action == COMMAND).collect())
    }

    pub(crate) fn begin(self: &Arc<Self>, mut entry: AuditEntry) -> Result<Pending, CallError> {
        self.admission.admit(&entry)?;
        let mut recent = lock(&self.recent);
        if recent.batch.len() > BACKLOG_BYTES {
            return Err(unwritable(std::io::Error::other("the database takes no records")));
        }
        recent.latest = AuditEntry::micros(SystemTime::now()).max(recent.latest + 1);
        if self.replicas.is_shared() {
            // The time is the record's key, so each replica has microseconds of its own.
            recent.latest += (self.replicas.id - recent.latest).rem_euclid(SEATS);
        }
        (entry.at, entry.replica) = (recent.latest, self.replicas.id);
        self.write(&mut recent, &entry).map_err(unwritable)?;
        Ok(Pending { audit: self.clone(), entry })
    }

    fn write(&self, recent: &mut Recent, entry: &AuditEntry) -> std::io::Result<()> {
        let mut line = serde_json::to_string(entry)?;
        if line.contains("\\u0000") {
            let [key, id, detail] = [&entry.key, &entry.id, &entry.detail].map(|text| without_nul(text));
            let outcome = entry.outcome.as_deref().map(without_nul);
            line = serde_json::to_string(&AuditEntry { key, id, detail, outcome, ..entry.clone() })?;
        }
        let journalled = recent.journal.as_mut().map_or(Ok(()), |journal| journal.append(&line));
        // An essential action goes ahead, and its record still reaches the database, which has room of its own in reserve.
        let journalled =
            journalled.or_else(|cause| if is_essential(&entry.action) { Ok(()) } else { Err(cause) });
        // An action that is refused for want of a journal never began, but an end has happened.
        if journalled.is_ok() || entry.outcome.is_some() {
            if recent.batch.is_empty() {
                self.written.notify_one();
            }
            recent.batch.push(',');
            recent.batch.push_str(&line);
        }
        journalled
    }

    /// Returns once the database has everything written so far.
    pub(crate) async fn flush(&self) -> Result<(), CallError> {
        let mut leaving = self.leaving.lock().await;
        self.send(&mut leaving).await?;
        {
            let mut recent = lock(&self.recent);
            *leaving = std::mem::take(&mut recent.batch);
            if let Some(journal) = recent.journal.as_mut().filter(|_| !leaving.is_empty()) {
                journal.turn_over();
            }
        }
        self.send(&mut leaving).await
    }

    /// Likewise, for every replica.
    pub(crate) async fn flush_all(&self) -> Result<(), CallError> {
        tokio::try_join!(self.flush(), self.replicas.tell(Message::FlushAudit)).map(drop)
    }

    async fn send(&self, leaving: &mut String) -> Result<(), CallError> {
        if let Some(objects) = leaving.strip_prefix(',') {
            self.store.add_audit(format!("[{objects}]")).await?;
            *leaving = String::new();
            if let Some(journal) = &lock(&self.recent).journal {
                journal.clear_previous().map_err(unwritable)?;
            }
        }
        Ok(())
    }

    /// Never returns.
    pub(crate) async fn keep_measuring(self: Arc<Self>) {
        self.admission.keep_measuring(&self.store).await;
    }

    /// Never returns.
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

impl Pending {
    /// Only the first end counts.
    pub(crate) fn end(&mut self, outcome: String, ran: bool) {
        if self.entry.outcome.is_none() {
            let now = AuditEntry::micros(SystemTime::now());
            (self.entry.outcome, self.entry.ended_at, self.entry.ran) = (Some(outcome), Some(now), ran);
            if let Err(cause) = self.audit.write(&mut lock(&self.audit.recent), &self.entry) {
                error!("cannot write the audit journal: {cause}");
            }
        }
    }

    pub(crate) fn end_with<T>(mut self, result: Result<T, CallError>) -> Result<T, CallError> {
        self.end(result.as_ref().map_or_else(failure, |_| "ok".into()), false);
        result
    }
}

impl Drop for Pending {
    /// A command outlives its call and this service, so its record stays open for the next one.
    fn drop(&mut self) {
        if self.entry.action != COMMAND {
            self.end("unknown".into(), false);
        }
    }
}

/// The reason alone: a message may quote a file or a value.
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
