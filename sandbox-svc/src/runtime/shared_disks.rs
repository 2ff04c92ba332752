//! Disks that share blocks with their copies, so that copying one takes the same time at any size.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use rustix::fs::{AtFlags, CWD, linkat};

use super::{Result, WriteCounters, extents};
use crate::{
    config::Template,
    domain::{CallError, KeptImage},
};

/// What a runtime can do whose disks share blocks.
#[async_trait]
pub(crate) trait SharedDisks: Send + Sync {
    /// Copies the unit's files as they are at one instant, whether or not its guest runs. Returns `None` if the
    /// unit has no such disk, or one that is larger than `template` allows.
    async fn capture(&self, unit: &str, template: &Template) -> Result<Option<DiskCopy>>;

    /// Whether a sandbox of this template can have the copy as its disk.
    fn fits(&self, copy: &DiskCopy, template: &Template) -> bool;

    /// Makes the copy the disk of a unit that has had no owner. The unit has it from its next start on.
    async fn install(&self, unit: &str, copy: &DiskCopy) -> Result<()>;

    /// Whether [`Self::plug_in`] can work for units of this template.
    fn can_plug_in(&self, template: &Template) -> bool;

    /// Mounts the disk that was installed in the unit's running container. Its guest must then be restarted.
    async fn plug_in(&self, unit: &str, template: &Template) -> Result<()>;

    /// Returns the whole disk of a stopped unit, with the guest's own files. Nothing can mount that disk until
    /// the result is dropped.
    async fn stopped_disk(&self, unit: &str) -> Option<DiskCopy>;

    /// Streams the copy's files as a snapshot's tar, which is the same each time.
    async fn pack(
        &self,
        copy: &DiskCopy,
        image: Option<&KeptImage>,
    ) -> Result<BoxStream<'static, Result<Bytes, CallError>>>;

    /// Keeps a running unit's disk mounted until the result is dropped. The last unmount drops all of the disk's
    /// cached files, which takes longer the more there are, and a stop would otherwise wait for that.
    async fn keep_mounted(&self, unit: &str) -> Option<File>;

    /// Keeps the running units' disks from growing into this much of the host's room, until it is called again.
    /// `None` lifts the limits.
    async fn limit_growth(&self, reserve_bytes: Option<u64>) -> Result<()>;

    /// Finds the counters of a running unit's writes. Returns `None` if the unit has no disk of its own.
    async fn write_counters(&self, unit: &str) -> Result<Option<WriteCounters>>;

    /// The folder in which copies can be kept. It is `None` until a unit has had a disk that shares blocks.
    fn snapshot_folder(&self) -> Option<PathBuf>;
}

/// The image of a disk that nothing writes to. Unless it is kept under a name, it goes with its last clone.
#[derive(Clone)]
pub(crate) struct DiskCopy {
    pub(super) image: Arc<File>,
    /// The room that the files on the disk take.
    pub(crate) used_bytes: u64,
}

impl DiskCopy {
    pub(crate) fn open(path: &Path, used_bytes: u64) -> io::Result<Self> {
        Ok(Self { image: Arc::new(File::open(path)?), used_bytes })
    }

    /// Gives the copy a name in the snapshot folder. It returns once that would outlive a power loss.
    pub(crate) fn keep_as(&self, path: &Path) -> io::Result<()> {
        give_name(&self.image, path)
    }

    /// Returns the size of the blocks that this copy does not share with `other`.
    pub(crate) fn bytes_not_in(&self, other: Option<&Self>) -> io::Result<u64> {
        extents::unshared_bytes(&self.image, other.map(|other| &*other.image))
    }
}

/// Links a file that has no name to `path`, in place of any file there, and syncs both.
pub(super) fn give_name(file: &File, path: &Path) -> io::Result<()> {
    file.sync_all()?;
    let _ = fs::remove_file(path);
    link(file, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

pub(super) fn link(file: &File, path: &Path) -> io::Result<()> {
    Ok(linkat(CWD, format!("/proc/self/fd/{}", file.as_raw_fd()), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
}
