//! Backups of a whole service, in a folder or a bucket.
//!
//! | Name | Content |
//! | --- | --- |
//! | `berth-backups` | Nothing. It says that the place holds backups |
//! | `backups/ID.begun` | Nothing. It is written first |
//! | `backups/ID.v1.zst` | The index, which lists the backup's parts. It is written last |
//! | `manifests/NAME` | The list of one part's chunks |
//! | `chunks/NAME` | A chunk, which only the parts of one tenant, or only databases, share |
//! | `locks/NAME` | Who is writing to the place |

mod create;
mod index;
mod lock;
mod prune;
mod restore;
mod verify;

use std::{
    collections::{BTreeSet, HashMap},
    io,
    time::SystemTime,
};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};

use self::index::{Index, Part};
pub use self::{
    create::{Export, Failure, Keys, NewBackup, Source, Subject},
    restore::{Restored, Rows},
};
use crate::{
    Error,
    config::SnapshotLocation,
    snapshots::place::OWNER_FILE,
    storage::{
        Storage,
        chunks::{self, Chunk},
        is_damage,
    },
};

const MARKER: &str = "berth-backups";
const BACKUPS: &str = "backups";
const MANIFESTS: &str = "manifests";
const BEGUN: &str = "begun";
const INDEX: &str = "v1.zst";

/// Bytes on their way into a backup.
pub type Data = BoxStream<'static, Result<Bytes, Failure>>;

/// Is told how a backup, a check or a restore gets on.
pub trait Progress: Sync {
    /// This many parts are done, of `total`. A part is a database, a workspace or a snapshot.
    fn parts(&self, done: usize, total: usize);
    /// This many more bytes have been read.
    fn bytes(&self, count: u64);
}

/// A backup, as a listing shows it.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// Its name in its place. Later backups sort after earlier ones.
    pub id: String,
    /// When it was begun, if its index can be read.
    pub created_at: Option<SystemTime>,
    /// How many workspaces it holds.
    pub workspaces: usize,
    /// How many snapshots it holds.
    pub snapshots: usize,
    /// The names of the agent's databases that it holds.
    pub agent_databases: Vec<String>,
    /// Whether it holds the key that opens secrets.
    pub has_keys: bool,
    /// The ids and names of the images that its files are changes to, and that no registry is known to have.
    pub local_images: BTreeSet<(String, String)>,
    /// The size of all that it holds.
    pub bytes: u64,
    /// The room that it took besides earlier backups.
    pub added_bytes: u64,
    /// What is wrong with it. It is whole if this is empty.
    pub problems: Vec<String>,
}

/// A folder or a bucket that holds backups.
pub struct Repository {
    storage: Storage,
    name: String,
}

impl Repository {
    /// Opens the backups in a folder, or at `s3://BUCKET/PREFIX`.
    pub async fn open(place: &str) -> Result<Self, Error> {
        let repository = Self::at(place)?;
        match repository.storage.size(MARKER).await {
            Err(cause) if is_damage(&cause) => Err(Error(format!(
                "{place} holds no backups; name the place that `berth backup create` was given"
            ))),
            found => found.map_err(repository.failed()).map(|_| repository),
        }
    }

    /// Works like [`Self::open`], and makes the place one for backups if it is not.
    pub async fn create(place: &str) -> Result<Self, Error> {
        let repository = Self::at(place)?;
        let storage = &repository.storage;
        storage.prepare().await.map_err(repository.failed())?;
        if storage.size(MARKER).await.is_err() {
            // Whatever no backup uses in these subfolders is deleted, so they must not hold anything else.
            let mut is_used = storage.size(OWNER_FILE).await.is_ok();
            for folder in [chunks::FOLDER, MANIFESTS, BACKUPS, lock::FOLDER] {
                is_used |= !storage.list(folder).await.map_err(repository.failed())?.is_empty();
            }
            if is_used {
                return Err(Error(format!(
                    "{place} holds other data; give the backups a folder or a prefix of their own"
                )));
            }
            storage.put(MARKER, Bytes::new()).await.map_err(repository.failed())?;
        }
        Ok(repository)
    }

    fn at(place: &str) -> Result<Self, Error> {
        let location = SnapshotLocation::try_from(place.to_owned())
            .map_err(|remedy| Error(format!("{place:?} is no place for backups; {remedy}")))?;
        let storage =
            Storage::at(&location).map_err(|cause| Error(format!("cannot use {place}: {cause}")))?;
        Ok(Self { storage, name: place.into() })
    }

    /// Lists the backups, oldest first. It reads only their indexes.
    pub async fn list(&self) -> Result<Vec<Summary>, Error> {
        let mut summaries = Vec::new();
        for id in self.ids().await? {
            summaries.push(match self.index(&id).await? {
                Ok(index) => index.summary(&id),
                Err(problem) => Summary { id, problems: vec![problem], ..Summary::default() },
            });
        }
        Ok(summaries)
    }

    /// Lists the ids, oldest first. It fails if any backup has a newer format, since nothing could then be safely
    /// shared or deleted.
    async fn ids(&self) -> Result<Vec<String>, Error> {
        let mut ids = BTreeSet::new();
        for (name, _) in self.storage.list(BACKUPS).await.map_err(self.failed())? {
            match name.split_once('.') {
                Some((id, BEGUN | INDEX)) => _ = ids.insert(id.to_owned()),
                Some((id, kind)) if !id.is_empty() && kind.starts_with('v') && !kind.starts_with("v1.") => {
                    return Err(Error(format!(
                        "backup {id} in {} has a newer format; upgrade Berth",
                        self.name
                    )));
                }
                _ => {}
            }
        }
        Ok(ids.into_iter().collect())
    }

    /// Reads a backup's index. The inner error says what is wrong with the backup itself.
    async fn index(&self, id: &str) -> Result<Result<Index, String>, Error> {
        match self.storage.get_json(&format!("{BACKUPS}/{id}.{INDEX}")).await {
            Ok(index) => Ok(Ok(index)),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                Ok(Err("it is unfinished: it was cut short, or is still being made".into()))
            }
            Err(cause) if is_damage(&cause) => Ok(Err(format!("it is damaged: {cause}"))),
            Err(cause) => Err(self.failed()(cause)),
        }
    }

    async fn chunk_sizes(&self) -> io::Result<ChunkSizes> {
        Ok(ChunkSizes(self.storage.list(chunks::FOLDER).await?.into_iter().collect()))
    }

    async fn manifest_unless_damaged(&self, part: &Part) -> io::Result<Option<Vec<Chunk>>> {
        match self.manifest(part).await {
            Err(cause) if is_damage(&cause) => Ok(None),
            manifest => manifest.map(Some),
        }
    }

    async fn manifest(&self, part: &Part) -> io::Result<Vec<Chunk>> {
        let name = format!("{MANIFESTS}/{}", part.manifest);
        self.storage.get_manifest(&name).await.map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => io::Error::new(cause.kind(), format!("the file {name} is missing")),
            _ => cause,
        })
    }

    async fn read(&self, part: &Part) -> io::Result<Rows> {
        let data =
            self.storage.read_chunks(self.manifest(part).await?, 0).map_err(|unreadable| unreadable.cause);
        Ok(Box::pin(tokio_util::io::StreamReader::new(data.boxed())))
    }

    fn failed(&self) -> impl Fn(io::Error) -> Error + use<> {
        let name = self.name.clone();
        move |cause| {
            Error(format!(
                "cannot use {name} ({cause}); check its rights and free space, or its bucket and the AWS_ variables"
            ))
        }
    }
}

/// The size of each chunk's file, by its name.
struct ChunkSizes(HashMap<String, u64>);

impl ChunkSizes {
    /// Whether the chunk's file is there, and has not been cut.
    fn has(&self, chunk: &Chunk) -> bool {
        self.0.get(&chunk.name) == Some(&chunk.stored_bytes)
    }
}
