//! Makes a backup from what a running service sends.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};

use super::{
    BACKUPS, BEGUN, Data, INDEX, MANIFESTS, Progress, Repository, Summary,
    index::{Index, Part},
    lock::Lock,
};
use crate::{
    Error, Identity,
    domain::{CallError, State},
    new_id,
    storage::{Splitter, chunks::Chunk},
    store::Store,
};

/// A sandbox that stops, starts or is restored cuts the stream of its files.
const ATTEMPTS: u32 = 4;
/// Each round reads only what is new since the one before, so they grow shorter. A busy service may never stand still.
const ROUNDS: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Whose files are wanted.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    /// The sandbox with this id.
    Sandbox(&'a str),
    /// The snapshot with this id.
    Snapshot(&'a str),
}

/// A tar, with what the service says of it.
pub struct Export {
    /// The image whose changes it holds, as JSON. It is empty if there is none.
    pub image: String,
    /// Whether it holds only the content of `/workspace`.
    pub plain: bool,
    /// The tar.
    pub data: Data,
}

/// Why something could not be saved.
#[derive(Debug)]
pub enum Failure {
    /// It has been deleted since the backup began.
    Gone,
    /// The rest of the backup can go on without it.
    Part(String),
    /// The backup cannot go on.
    Whole(String),
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        Self::Whole(format!("cannot write the backup ({cause}); check its place's rights and free space"))
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Gone => Self("it has been deleted".into()),
            Failure::Part(message) | Failure::Whole(message) => Self(message),
        }
    }
}

/// The service that is backed up.
#[async_trait]
pub trait Source: Sync {
    /// Returns the instance's name, the digest of its keys, and the database.
    async fn database(&self) -> Result<(String, String, Data), Failure>;

    /// Returns the files of a sandbox or a snapshot.
    async fn files(&self, subject: Subject<'_>) -> Result<Export, Failure>;
}

/// Whether a backup gets the key that opens secrets, and the admin's token.
pub enum Keys {
    /// It does not.
    LeftOut,
    /// It gets those of this identity.
    From(Identity),
}

/// A backup that is being made.
pub struct NewBackup<'a> {
    repository: &'a Repository,
    lock: Lock,
    progress: &'a dyn Progress,
    id: String,
    created_at: SystemTime,
    previous: Option<Index>,
    /// The chunks that can be shared, by tenant and then by hash.
    known: HashMap<String, HashMap<String, Chunk>>,
    /// The names of the previous backup's manifests whose chunks are all there.
    whole: HashSet<String>,
    agent_databases: BTreeMap<String, Part>,
    added_bytes: u64,
    has_begun: bool,
}

impl Repository {
    /// Begins a backup. Unless it is `full`, it stores only what the last one lacks.
    pub async fn begin<'a>(&'a self, full: bool, progress: &'a dyn Progress) -> Result<NewBackup<'a>, Error> {
        let lock = self.lock().await?;
        // What a cut backup has written can never be used, and may be all the room that this one lacks.
        if let Some(last) = self.ids().await?.last()
            && self.index(last).await?.is_err()
        {
            self.prune_locked(usize::MAX, &lock).await?;
        }
        let previous = self.newest_index().await?;
        // Ids sort by time, and a backup that seemed older than the last would be the first to be pruned.
        let after_previous = previous.as_ref().map(|previous| previous.created_at + Duration::from_millis(1));
        let created_at = SystemTime::now().max(after_previous.unwrap_or(SystemTime::UNIX_EPOCH));
        let id = humantime::format_rfc3339_millis(created_at)
            .to_string()
            .replace(['-', ':'], "")
            .replace('.', "-");
        let mut backup = NewBackup {
            repository: self,
            lock,
            progress,
            id,
            created_at,
            previous: None,
            known: HashMap::new(),
            whole: HashSet::new(),
            agent_databases: BTreeMap::new(),
            added_bytes: 0,
            has_begun: false,
        };
        if let Some(index) = previous.as_ref().filter(|_| !full) {
            backup.learn_chunks(index).await.map_err(self.failed())?;
        }
        Ok(NewBackup { previous, ..backup })
    }

    async fn newest_index(&self) -> Result<Option<Index>, Error> {
        for id in self.ids().await?.iter().rev() {
            if let Ok(index) = self.index(id).await? {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }
}

impl NewBackup<'_> {
    /// Notes which chunks of a backup can be shared. One whose file is missing or cut is written again.
    async fn learn_chunks(&mut self, index: &Index) -> io::Result<()> {
        let sizes = self.repository.chunk_sizes().await?;
        let is_there = |chunk: &Chunk| sizes.has(chunk);
        for part in index.parts() {
            let Some(manifest) = self.repository.manifest_unless_damaged(part).await? else { continue };
            if manifest.iter().all(is_there) {
                self.whole.insert(part.manifest.clone());
            }
            let chunks = manifest.into_iter().filter(is_there).map(|chunk| (chunk.hash().to_owned(), chunk));
            self.known.entry(part.tenant.clone()).or_default().extend(chunks);
        }
        Ok(())
    }

    /// Adds one of the agent's databases, under the name of its file. Add these first, so that the backup has the
    /// sandboxes and snapshots that their threads name.
    pub async fn add_agent_database(&mut self, name: &str, rows: Data) -> Result<(), Error> {
        let part =
            self.store(Part { title: format!("the database {name}"), ..Part::default() }, rows).await?;
        self.agent_databases.insert(name.into(), part);
        Ok(())
    }

    /// Adds all that the service has, and ends the backup.
    pub async fn finish(mut self, source: &dyn Source, keys: Keys) -> Result<Summary, Error> {
        let finished = self.add_service(source, keys).await;
        self.lock.release().await;
        finished
    }

    async fn add_service(&mut self, source: &dyn Source, keys: Keys) -> Result<Summary, Error> {
        let (repository, id) = (self.repository, self.id.clone());
        let (instance, keys_digest, rows) = source.database().await?;
        if let Some(previous) = self.previous.as_ref().filter(|previous| previous.instance != instance) {
            return Err(Error(format!(
                "{} holds backups of the instance {:?}, and this service is {instance:?}; give each service a place of its own",
                repository.name, previous.instance
            )));
        }
        let identity = match keys {
            Keys::LeftOut => BTreeMap::new(),
            Keys::From(identity) => identity.secret_files(&keys_digest)?,
        };
        let database = self.store_database(rows).await?;
        let mut index = Index {
            created_at: self.created_at,
            instance,
            identity,
            database,
            agent_databases: std::mem::take(&mut self.agent_databases),
            workspaces: BTreeMap::new(),
            snapshots: BTreeMap::new(),
            unsaved: BTreeMap::new(),
            added_bytes: 0,
        };
        // What was deleted meanwhile may live on in a fork or a snapshot that the stored database does not name yet.
        let mut round = 1;
        while self.add_all_files(source, &mut index).await? == Listed::SomeGone && round < ROUNDS {
            let (_, _, rows) = source.database().await?;
            index.database = self.store_database(rows).await?;
            round += 1;
        }
        index.added_bytes = self.added_bytes;
        self.lock.confirm().await.map_err(repository.failed())?;
        repository
            .storage
            .put_json(&format!("{BACKUPS}/{id}.{INDEX}"), &index)
            .await
            .map_err(repository.failed())?;
        Ok(index.summary(&id))
    }

    async fn store_database(&mut self, rows: Data) -> Result<Part, Failure> {
        self.store(Part { title: "the service's database".into(), ..Part::default() }, rows).await
    }

    /// Makes the index hold the files that its database names. Those that it has already are not read again.
    async fn add_all_files(&mut self, source: &dyn Source, index: &mut Index) -> Result<Listed, Error> {
        let wanted = self.list_files(&index.database).await?;
        let mut workspaces = std::mem::take(&mut index.workspaces);
        let mut snapshots = std::mem::take(&mut index.snapshots);
        index.unsaved.clear();
        let mut listed = Listed::AllThere;
        let total = wanted.len();
        for (done, Wanted { is_sandbox, id, part }) in wanted.into_iter().enumerate() {
            self.progress.parts(done, total);
            let title = part.title.clone();
            let (subject, earlier, saved) = match is_sandbox {
                true => (Subject::Sandbox(&id), workspaces.remove(&id), &mut index.workspaces),
                false => (Subject::Snapshot(&id), snapshots.remove(&id), &mut index.snapshots),
            };
            let added = match earlier {
                Some(part) => Ok(part),
                None => self.add_files(source, subject, part).await,
            };
            match added {
                Ok(part) => _ = saved.insert(id, part),
                Err(Failure::Gone) => listed = Listed::SomeGone,
                Err(Failure::Part(cause)) => {
                    _ = index.unsaved.insert(id, format!("it lacks {title}: {cause}"))
                }
                Err(failure) => return Err(failure.into()),
            }
        }
        self.progress.parts(total, total);
        Ok(listed)
    }

    /// Lists the workspaces and snapshots that the stored database names.
    async fn list_files(&self, database: &Part) -> Result<Vec<Wanted>, Error> {
        let scratch =
            tempfile::tempdir().map_err(|cause| Error(format!("cannot make a folder in TMPDIR: {cause}")))?;
        let rows = self.repository.read(database).await.map_err(self.repository.failed())?;
        let is_needed = |table: &str| ["tenants", "sandboxes", "snapshots"].contains(&table);
        let store = Store::load(&scratch.path().join("berth.db"), rows, is_needed).await?;
        let listed = async {
            let mut wanted = Vec::new();
            for record in store.all_sandboxes().await? {
                // Nobody was told of the one, and the other is as good as gone.
                if matches!(record.state, State::Creating | State::Destroying) {
                    continue;
                }
                let tenant = record.owner.tenant;
                let title = format!(
                    "the workspace of {:?} in tenant {}",
                    record.owner.key,
                    store.tenant_name(&tenant).await?
                );
                let version = if record.state == State::Stopped {
                    format!("{} {}", record.unit, record.version)
                } else {
                    String::new()
                };
                wanted.push(Wanted {
                    is_sandbox: true,
                    id: record.id,
                    part: Part { title, tenant, version, ..Part::default() },
                });
            }
            for snapshot in store.all_snapshots().await?.into_iter().filter(|snapshot| !snapshot.hidden) {
                let (title, version) = (format!("snapshot {}", snapshot.id), snapshot.position());
                let part = Part { title, tenant: snapshot.tenant, version, ..Part::default() };
                wanted.push(Wanted { is_sandbox: false, id: snapshot.id, part });
            }
            Ok::<_, CallError>(wanted)
        };
        let listed = listed.await;
        store.close().await;
        Ok(listed?)
    }

    async fn add_files(
        &mut self,
        source: &dyn Source,
        subject: Subject<'_>,
        part: Part,
    ) -> Result<Part, Failure> {
        let earlier = self.previous.as_ref().and_then(|previous| match subject {
            Subject::Sandbox(id) => previous.workspaces.get(id),
            Subject::Snapshot(id) => previous.snapshots.get(id),
        });
        let unchanged = earlier.filter(|earlier| !part.version.is_empty() && earlier.version == part.version);
        if let Some(same) = unchanged.filter(|earlier| self.whole.contains(&earlier.manifest)) {
            return Ok(same.clone());
        }
        let mut attempt = 1;
        loop {
            let stored = async {
                let Export { image, plain, data } = source.files(subject).await?;
                let image = (!image.is_empty()).then(|| serde_json::from_str(&image)).transpose();
                let image =
                    image.map_err(|cause| Failure::Part(format!("its image cannot be read: {cause}")))?;
                self.store(Part { image, plain, ..part.clone() }, data).await
            };
            match stored.await {
                Err(Failure::Part(_)) if attempt < ATTEMPTS => {
                    tokio::time::sleep(RETRY_PAUSE * attempt).await
                }
                stored => return stored,
            }
            attempt += 1;
        }
    }

    async fn store(&mut self, part: Part, data: Data) -> Result<Part, Failure> {
        let (storage, progress) = (&self.repository.storage, self.progress);
        // Only this file shows that there are chunks to free if the backup is cut.
        if !std::mem::replace(&mut self.has_begun, true) {
            storage.put(&format!("{BACKUPS}/{}.{BEGUN}", self.id), Bytes::new()).await?;
        }
        let mut splitter = Splitter::new(data.inspect_ok(|data| progress.bytes(data.len() as u64)).boxed());
        let known = self.known.entry(part.tenant.clone()).or_default();
        let (chunks, added_bytes) = storage.put_stream(&mut splitter, known).await?;
        let manifest = new_id();
        self.added_bytes +=
            added_bytes + storage.put_json(&format!("{MANIFESTS}/{manifest}"), &chunks).await?;
        Ok(Part { manifest, size: splitter.size, sha256: splitter.sha256(), ..part })
    }
}

/// What became of the workspaces and snapshots that a database names.
#[derive(PartialEq)]
enum Listed {
    AllThere,
    SomeGone,
}

/// A workspace or a snapshot that belongs in the backup, with what the database says of it.
struct Wanted {
    is_sandbox: bool,
    id: String,
    part: Part,
}
