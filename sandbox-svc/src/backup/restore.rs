//! Turns a backup into a data folder.
//!
//! This needs no runtime. Each workspace becomes a hidden snapshot, from which its sandbox is filled when it first
//! starts, whether that is on Docker or on Kubernetes.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    pin::Pin,
};

use berth_proto::v1::Cause;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::io::AsyncBufRead;

use super::{
    Progress, Repository, Summary,
    index::{Index, Part},
};
use crate::{
    DataDir, Error,
    access::INITIAL_TOKEN,
    domain::{CallError, Record},
    new_id, snapshots,
    storage::{
        Storage,
        chunks::{Chunk, path_of},
        is_damage,
    },
    store::{Form, Snapshot, Store},
};

const COPIES_AT_ONCE: usize = 8;
/// The names that an agent's databases can have. An index could name any path.
const AGENT_DATABASES: [&str; 2] = ["agent.db", "agent-service.db"];
/// What a restore puts in a data folder.
const RESTORED: [&str; 7] =
    ["agent.db", "agent-service.db", "berth.db", "instance", "keys.json", "snapshots", "token"];
/// What an empty data folder may hold all the same.
const HARMLESS: [&str; 2] = ["lock", "lost+found"];

/// The rows of a database.
pub type Rows = Pin<Box<dyn AsyncBufRead + Send>>;

/// What a restore has brought back.
pub struct Restored {
    /// The backup.
    pub backup: Summary,
    /// How many secrets cannot be opened until the old `keys.json` is put in the data folder.
    pub locked_secrets: u64,
}

impl Repository {
    /// Restores a backup, by default the newest, into an empty data folder. After a failure that folder is as it
    /// was. `load_agent_database` makes one of the agent's databases at the path that it is given.
    pub async fn restore(
        &self,
        id: Option<&str>,
        data: &DataDir,
        load_agent_database: impl AsyncFn(&Path, Rows) -> Result<(), String>,
        progress: &dyn Progress,
    ) -> Result<Restored, Error> {
        let id = self.choose(id).await?;
        let index = self.index(&id).await?.map_err(|problem| {
            Error(format!("cannot restore backup {id}, since {problem}; choose another with --backup, from `berth backup ls`"))
        })?;
        let existed = data.path().exists();
        check_empty(data)?;
        let had_lock = data.path().join("lock").exists();
        let lock = data.hold().await?;

        let draft = DataDir::new(data.restoring());
        let restored = async {
            remove_leftovers(data).map_err(|cause| data.unusable(cause))?;
            draft.create()?;
            let mut restore =
                Restore { repository: self, id: &id, draft: &draft, copied: HashSet::new(), progress };
            let locked_secrets = restore.service(&index).await?;
            for name in AGENT_DATABASES {
                let Some(part) = index.agent_databases.get(name) else { continue };
                let rows = self.read(part).await.map_err(restore.unreadable(part))?;
                load_agent_database(&draft.path().join(name), rows).await.map_err(Error)?;
            }
            publish(data).map_err(|cause| data.unusable(cause))?;
            Ok(Restored { backup: index.summary(&id), locked_secrets })
        };
        let restored: Result<Restored, Error> = restored.await;
        if restored.is_err() {
            let _ = remove_leftovers(data);
            if !had_lock {
                let _ = fs::remove_file(data.path().join("lock"));
            }
            if !existed {
                let _ = fs::remove_dir(data.path());
            }
        }
        drop(lock);
        restored.map_err(|error| Error(format!("{error}; nothing was restored")))
    }
}

fn entries_of(data: &DataDir) -> io::Result<Vec<PathBuf>> {
    let mut paths =
        fs::read_dir(data.path())?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| !HARMLESS.iter().any(|name| path.ends_with(name)));
    Ok(paths)
}

/// A folder that has only a restore's draft, or what that was moving up, counts as empty.
fn check_empty(data: &DataDir) -> Result<(), Error> {
    let is_restored =
        |path: &PathBuf| path.file_name().is_some_and(|name| RESTORED.iter().any(|known| name == *known));
    match entries_of(data) {
        Ok(entries) if entries.is_empty() => Ok(()),
        Ok(entries)
            if data.restoring().exists()
                && entries.iter().all(|path| *path == data.restoring() || is_restored(path)) =>
        {
            Ok(())
        }
        Ok(_) => Err(Error(format!(
            "{} is not empty; name a new or empty folder with --data-dir",
            data.path().display()
        ))),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(cause) => Err(data.unusable(cause)),
    }
}

/// Empties a data folder that was empty when a restore began.
fn remove_leftovers(data: &DataDir) -> io::Result<()> {
    let mut entries = entries_of(data)?;
    // The draft goes last, since it is what shows that the rest may be deleted.
    entries.sort_by_key(|path| *path == data.restoring());
    entries
        .iter()
        .try_for_each(|path| if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) })
}

/// Moves the draft's files up into the data folder.
fn publish(data: &DataDir) -> io::Result<()> {
    for entry in fs::read_dir(data.restoring())? {
        let entry = entry?;
        fs::rename(entry.path(), data.path().join(entry.file_name()))?;
    }
    fs::remove_dir(data.restoring())?;
    File::open(data.path())?.sync_all()
}

struct Restore<'a> {
    repository: &'a Repository,
    id: &'a str,
    draft: &'a DataDir,
    /// The names of the chunks that the draft has.
    copied: HashSet<String>,
    progress: &'a dyn Progress,
}

impl Restore<'_> {
    /// Restores the sandbox service's data, and returns how many secrets lack their key.
    async fn service(&mut self, index: &Index) -> Result<u64, Error> {
        let rows = self.repository.read(&index.database).await.map_err(self.unreadable(&index.database))?;
        let store = Store::load(&self.draft.database(), rows, |_| true).await?;
        let filled = self.fill(&store, index).await;
        store.close().await;
        filled
    }

    async fn fill(&mut self, store: &Store, index: &Index) -> Result<u64, Error> {
        let total = index.snapshots.len() + index.workspaces.len();
        let mut done = 0;
        self.progress.parts(done, total);
        let snapshots = store.all_snapshots().await.map_err(CallError::from)?;
        store.forget_all_snapshots().await.map_err(CallError::from)?;
        for snapshot in snapshots {
            if let Some(part) = index.snapshots.get(&snapshot.id) {
                self.add_snapshot(store, snapshot, part).await?;
                done += 1;
                self.progress.parts(done, total);
            }
        }
        for record in store.all_sandboxes().await.map_err(CallError::from)? {
            let mut files = None;
            if let Some(part) = index.workspaces.get(&record.id) {
                let snapshot = hidden_snapshot(&record, index);
                files = Some(snapshot.id.clone());
                self.add_snapshot(store, snapshot, part).await?;
                done += 1;
                self.progress.parts(done, total);
            } else if !index.unsaved.contains_key(&record.id) {
                store.forget_sandbox(&record.id).await.map_err(CallError::from)?;
                continue;
            }
            store.overwrite_stopped(&stopped(record, files, index)).await.map_err(CallError::from)?;
        }

        let marked = Storage::folder(self.draft.snapshots())
            .put(snapshots::place::RESTORED_FILE, Vec::new().into())
            .await;
        marked.map_err(|cause| self.draft.unusable(cause))?;

        let mut identity: BTreeMap<_, _> = index.identity.clone();
        identity.insert("instance".into(), index.instance.clone());
        self.draft.identity().write_files(&identity)?;
        if !index.identity.is_empty() {
            return Ok(0);
        }
        // The service makes a new token for its data folder, and clients that have the old one go on working.
        let renamed = store
            .rename_token(INITIAL_TOKEN, &format!("{:.16}", new_id()), "the data folder's, before a restore")
            .await;
        Ok(renamed.and(store.count_secrets().await).map_err(CallError::from)?)
    }

    async fn add_snapshot(&mut self, store: &Store, snapshot: Snapshot, part: &Part) -> Result<(), Error> {
        let storage = Storage::folder(self.draft.snapshots());
        let manifest = self.repository.manifest(part).await.map_err(self.unreadable(part))?;
        let mut missing = manifest.clone();
        missing.retain(|chunk| self.copied.insert(chunk.name.clone()));
        let copy = async |chunk: Chunk| {
            let path = path_of(&chunk.name);
            let read = self.repository.storage.get_chunk(chunk).await;
            let (content, piece) = read.map_err(|unreadable| self.unreadable(part)(unreadable.cause))?;
            self.progress.bytes(piece.len() as u64);
            storage.put(&path, content).await.map_err(|cause| self.draft.unusable(cause))
        };
        stream::iter(missing).map(Ok).try_for_each_concurrent(COPIES_AT_ONCE, copy).await?;
        let Part { size, sha256, plain, image, .. } = part.clone();
        Ok(snapshots::register(
            store,
            &storage,
            Snapshot { size, sha256, plain, image, ..snapshot },
            &manifest,
        )
        .await?)
    }

    fn unreadable(&self, part: &Part) -> impl Fn(io::Error) -> Error + use<> {
        let (failed, id, title) = (self.repository.failed(), self.id.to_owned(), part.title.clone());
        move |cause| match is_damage(&cause) {
            true => Error(format!(
                "in backup {id}, {title} is damaged ({cause}); `berth backup verify` shows which backups are whole"
            )),
            false => failed(cause),
        }
    }
}

fn hidden_snapshot(record: &Record, index: &Index) -> Snapshot {
    Snapshot {
        id: new_id(),
        tenant: record.owner.tenant.clone(),
        key: record.owner.key.clone(),
        name: "the workspace, from a backup".into(),
        size: 0,
        sha256: String::new(),
        form: Form::Chunks,
        stored_bytes: 0,
        hidden: true,
        plain: false,
        image: None,
        // An erasure covers what is older than it, and the sandbox is younger than any that is on record.
        created_at: record.details.created_at.unwrap_or(index.created_at),
    }
}

/// Returns the record of a sandbox that has no storage yet. Without `files`, it will report that as lost.
fn stopped(mut record: Record, files: Option<String>, index: &Index) -> Record {
    record.unit = new_id();
    record.cause = Cause::Recovered;
    let details = &mut record.details;
    details.storage_lost &= files.is_none();
    details.files_from_backup = files;
    details.keeper = 0;
    details.stop_after_copy = false;
    details.idle_since.get_or_insert(index.created_at);
    record
}
