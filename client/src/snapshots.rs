//! Saving, restoring and copying a sandbox's files.

use std::time::SystemTime;

use berth_proto::v1::{self, import_snapshot_request::Part};
use bytes::Bytes;
use tokio::io::AsyncRead;

use crate::{
    Client, Error, Result, Sandbox,
    connection::{call, list_all, new_id},
    retry::Resuming,
    upload::Envelope,
    wire::{required_time, unless_empty},
};

/// The saved files of a sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// An opaque id.
    pub id: String,
    /// The key that it was saved from or imported for. It may be empty.
    pub key: String,
    /// The caller's note on it.
    pub name: String,
    /// The name of the image whose changes it holds, if it holds more than the durable folders.
    pub image: Option<String>,
    /// The size of its tar. While `sha256` is empty, it is the room that its files take.
    pub size: u64,
    /// The SHA-256 of its tar, in hexadecimal. For a large snapshot that shares blocks, it is empty until
    /// [`Client::snapshot`] has been called.
    pub sha256: String,
    /// What it counts toward the quotas, besides what is counted for other snapshots.
    pub stored_bytes: u64,
    /// When it was begun.
    pub created_at: SystemTime,
}

impl Snapshot {
    fn of(snapshot: Option<v1::Snapshot>) -> Result<Self> {
        let v1::Snapshot { id, key, name, image, size_bytes, sha256, stored_bytes, created_at } =
            snapshot.ok_or_else(|| Error::malformed("snapshot"))?;
        Ok(Self {
            id,
            key,
            name,
            image: unless_empty(image),
            size: size_bytes,
            sha256,
            stored_bytes,
            created_at: required_time(created_at),
        })
    }
}

impl Sandbox {
    /// Saves its files. `name` is a note, and may be empty.
    pub async fn snapshot(&self, name: &str) -> Result<Snapshot> {
        let request =
            v1::CreateSnapshotRequest { sandbox: self.reference(), name: name.into(), request_id: new_id() };
        Snapshot::of(call!(self.connection, snapshots.create_snapshot(request))?.snapshot)
    }

    /// Ends its processes and replaces its files by a snapshot's. After a failure the files are as they were.
    pub async fn restore(&self, snapshot_id: &str) -> Result<()> {
        let request = v1::RestoreRequest {
            sandbox: self.reference(),
            snapshot_id: snapshot_id.into(),
            request_id: new_id(),
        };
        call!(self.connection, snapshots.restore(request)).map(drop)
    }

    /// Copies it to a key that has no sandbox.
    pub async fn fork(&self, new_key: impl Into<String>) -> Result<Sandbox> {
        self.fork_many([new_key]).await?.pop().ok_or_else(|| Error::malformed("sandbox"))
    }

    /// Copies it to each of up to 256 keys that have no sandbox. It makes all of the copies or none.
    pub async fn fork_many(&self, new_keys: impl IntoIterator<Item: Into<String>>) -> Result<Vec<Sandbox>> {
        let mut keys = new_keys.into_iter().map(Into::into);
        let Some(new_key) = keys.next() else { return Ok(Vec::new()) };
        let further_keys: Vec<String> = keys.collect();
        let count = further_keys.len();
        let request =
            v1::ForkRequest { sandbox: self.reference(), new_key, further_keys, request_id: new_id() };
        let reply = call!(self.connection, snapshots.fork(request))?;
        if reply.further_sandboxes.len() != count {
            return Err(Error::malformed("further copies"));
        }
        let copies = [reply.sandbox].into_iter().chain(reply.further_sandboxes.into_iter().map(Some));
        copies.map(|copy| Sandbox::new(self.connection.clone(), copy)).collect()
    }
}

impl Client {
    /// Describes one snapshot.
    pub async fn snapshot(&self, id: &str) -> Result<Snapshot> {
        let request = v1::GetSnapshotRequest { snapshot_id: id.into() };
        Snapshot::of(call!(self.connection, snapshots.get_snapshot(request))?.snapshot)
    }

    /// Returns one key's snapshots, or all, oldest first.
    pub async fn snapshots(&self, key: Option<&str>) -> Result<Vec<Snapshot>> {
        let request = v1::ListSnapshotsRequest { key: key.unwrap_or_default().into(), ..Default::default() };
        let snapshots = list_all!(self.connection, snapshots.list_snapshots(request).snapshots);
        snapshots.map(|snapshot| Snapshot::of(Some(snapshot))).collect()
    }

    /// Removes a snapshot for good.
    pub async fn delete_snapshot(&self, id: &str) -> Result<()> {
        let request = v1::DeleteSnapshotRequest { snapshot_id: id.into() };
        call!(self.connection, snapshots.delete_snapshot(request)).map(drop)
    }

    /// Opens a snapshot's tar for streaming out. Treat that tar as untrusted.
    pub async fn export_snapshot(&self, id: &str) -> Result<SnapshotExport> {
        let snapshot = self.snapshot(id).await?;
        Ok(SnapshotExport { client: self.clone(), snapshot, offset: 0, replies: Resuming::new() })
    }

    /// Stores an export, or any other uncompressed tar, which then stands for `/workspace`.
    /// `key` and `name` may be empty. It is not repeated after a fault, since `tar` cannot be read again.
    pub async fn import_snapshot(
        &self,
        key: &str,
        name: &str,
        tar: impl AsyncRead + Unpin,
    ) -> Result<Snapshot> {
        let message = |part| v1::ImportSnapshotRequest { part: Some(part) };
        let envelope = Envelope {
            first: message(Part::Header(v1::ImportSnapshotHeader { key: key.into(), name: name.into() })),
            data: |data| v1::ImportSnapshotRequest { part: Some(Part::Data(data)) },
            last: Some(message(Part::Commit(v1::Commit {}))),
        };
        let call = |messages| async { self.connection.snapshots().import_snapshot(messages).await };
        Snapshot::of(envelope.send(&self.connection, tar, call).await?.snapshot)
    }
}

/// A download of a snapshot's tar. It resumes if its connection drops.
#[derive(Debug)]
pub struct SnapshotExport {
    client: Client,
    snapshot: Snapshot,
    offset: u64,
    replies: Resuming<v1::ExportSnapshotResponse>,
}

impl SnapshotExport {
    /// Returns what is being exported.
    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// Returns the next bytes, or `None` once all have arrived.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        if self.offset >= self.snapshot.size {
            return Ok(None);
        }
        let connection = &self.client.connection;
        let id = &self.snapshot.id;
        let offset = self.offset;
        let open = || async {
            let request = v1::ExportSnapshotRequest { snapshot_id: id.clone(), offset };
            connection.once(connection.snapshots().export_snapshot(request)).await
        };
        let data = self.replies.next(connection, false, open).await?.unwrap_or_default().data;
        self.offset += data.len() as u64;
        Ok(Some(data))
    }
}
