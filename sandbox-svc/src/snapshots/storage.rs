//! Where the files of snapshots are: a folder, or a bucket of S3-compatible storage.

use std::{
    io,
    path::{Path, PathBuf},
};

use berth_proto::v1::Reason;
use bytes::Bytes;
use futures_util::TryStreamExt;

use super::{
    DESCRIPTION, TAR,
    backend::{Backend, Content, Draft},
    folder::Folder,
};
use crate::{Error, config::SnapshotLocation, domain::CallError, host::is_disk_full};

/// This file holds the name of the instance whose snapshots these are.
const OWNER_FILE: &str = "instance";

pub(crate) struct SnapshotStorage(Box<dyn Backend>);

impl SnapshotStorage {
    pub(crate) fn folder(path: PathBuf) -> Result<Self, Error> {
        Ok(Self(Box::new(Folder::create(path).map_err(unwritable)?)))
    }

    pub(crate) fn at(location: &SnapshotLocation) -> Result<Self, Error> {
        match location {
            SnapshotLocation::Folder(path) => Self::folder(path.clone()),
            #[cfg(feature = "s3")]
            SnapshotLocation::Bucket { name, prefix } => {
                Ok(Self(Box::new(super::bucket::Bucket::new(name, prefix).map_err(unwritable)?)))
            }
            #[cfg(not(feature = "s3"))]
            SnapshotLocation::Bucket { .. } => Err(Error(crate::missing_feature("s3"))),
        }
    }

    /// Finds wrong credentials or a missing bucket before a user does.
    pub(crate) async fn check(&self) -> Result<(), CallError> {
        self.0.check().await.map_err(unwritable)
    }

    /// Fails if the snapshots here are another instance's. A service with a copy of that instance's
    /// database would delete them, and `berth recover` would adopt them.
    pub(crate) async fn claim(&self, instance: &str) -> Result<(), Error> {
        let owner = match self.read_small(OWNER_FILE).await {
            Ok(owner) => owner,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Vec::new(),
            Err(cause) => return Err(unwritable(cause).into()),
        };
        if owner.is_empty() {
            // A full disk must not keep the service from starting, and the next start tries again.
            let _ = self.write_small(OWNER_FILE, instance.to_owned().into()).await;
        } else if owner != instance.as_bytes() {
            return Err(Error(format!(
                "the place that `snapshots` names belongs to the instance {:?}, and two instances would delete each \
                 other's snapshots; give this service a folder or prefix of its own, or, if that instance no longer \
                 uses this one, delete the file `{OWNER_FILE}` in it",
                String::from_utf8_lossy(&owner)
            )));
        }
        Ok(())
    }

    pub(super) async fn read_small(&self, name: &str) -> io::Result<Vec<u8>> {
        let (_, content) = self.open(name, 0).await?;
        let pieces: Vec<Bytes> = content.try_collect().await?;
        Ok(pieces.concat())
    }

    pub(super) async fn write_small(&self, name: &str, content: Bytes) -> io::Result<()> {
        let mut file = self.create(name).await?;
        file.write(content).await?;
        file.finish().await
    }

    pub(super) fn local_folder(&self) -> Option<&Path> {
        self.0.local_folder()
    }

    pub(super) fn buffer_bytes(&self) -> usize {
        self.0.buffer_bytes()
    }

    pub(super) async fn create(&self, name: &str) -> io::Result<Box<dyn Draft>> {
        self.0.create(name).await
    }

    /// The size of the whole file, and its bytes from `offset` on.
    pub(super) async fn open(&self, name: &str, offset: u64) -> io::Result<(u64, Content)> {
        self.0.open(name, offset).await
    }

    /// Removes a file, and succeeds if there is none.
    pub(super) async fn remove(&self, name: &str) -> io::Result<()> {
        match self.0.remove(name).await {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    pub(super) async fn names(&self) -> io::Result<Vec<String>> {
        self.0.names().await
    }

    /// Copies both files of one snapshot, unless they are here. The description is written last.
    pub(crate) async fn copy_from(&self, source: &Self, id: &str) -> Result<(), CallError> {
        if self.open(&format!("{id}.{DESCRIPTION}"), 0).await.is_ok_and(|(size, _)| size > 0) {
            return Ok(());
        }
        for name in [TAR, DESCRIPTION].map(|kind| format!("{id}.{kind}")) {
            let (_, mut content) = source.open(&name, 0).await.map_err(super::unreadable(id))?;
            let mut draft = self.create(&name).await.map_err(unwritable)?;
            while let Some(data) = content.try_next().await.map_err(super::unreadable(id))? {
                draft.write(data).await.map_err(unwritable)?;
            }
            draft.finish().await.map_err(unwritable)?;
        }
        Ok(())
    }
}

pub(super) fn unwritable(cause: io::Error) -> CallError {
    if is_disk_full(&cause) {
        return CallError::data_folder_full("the disk of the service's snapshots is full");
    }
    let remedy = "check the disk that holds them, or their bucket and the AWS_ variables";
    CallError::new(Reason::Internal, format!("cannot store snapshots ({cause}); {remedy}"))
}
