//! Keeps room on the data folder's disk, so that the calls which free room work however full the disk
//! gets.
//!
//! The service stops its own growth early: first snapshots and new sandboxes, and then every call that
//! would add to the audit log. Other programs can fill the disk too, so the service allocates blocks in
//! advance. The blocks of SQLite's write-ahead log let commits go on, and a ballast file is given up
//! slice by slice.

mod disks;

use std::{
    fs::{File, OpenOptions},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use bytesize::ByteSize;
use rustix::fs::{FallocateFlags, fallocate};
use tracing::{info, warn};

pub(crate) use self::disks::{Disks, Role};
use crate::{
    DataDir,
    domain::CallError,
    host::{Disk, LARGEST_BALLAST, Pressure},
    lock,
};

const SLICES: u64 = 8;
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// Refuses if the disk of `folder` is at `level` or worse. `setting` says how the folder is chosen.
pub(crate) fn check(folder: &Path, level: Pressure, setting: &str) -> Result<(), CallError> {
    match Disk::of(folder) {
        Some(disk) if disk.pressure() >= level => Err(CallError::data_folder_full(format!(
            "the disk of {setting} has {} free, and the service keeps {} in reserve",
            ByteSize(disk.free),
            ByteSize(disk.threshold(level)),
        ))),
        _ => Ok(()),
    }
}

/// The blocks that the service holds in its data folder.
pub(crate) struct Reserve {
    data: DataDir,
    ballast: Mutex<Option<File>>,
    /// The ballast's full size. The write-ahead log is given as much.
    pub(crate) bytes: u64,
}

impl Reserve {
    /// Opens the reserve, and gives up some of the ballast if the service could not start otherwise.
    pub(crate) fn open(data: &DataDir) -> Arc<Self> {
        let bytes = Disk::of(data.path()).map_or(LARGEST_BALLAST, Disk::ballast);
        let reserve = Self { data: data.clone(), ballast: Mutex::default(), bytes };
        reserve.with_ballast(|ballast| reserve.release(ballast, 1, 0));
        Arc::new(reserve)
    }

    fn disk(&self) -> Option<Disk> {
        Disk::of(self.data.path())
    }

    pub(crate) fn check(&self, level: Pressure) -> Result<(), CallError> {
        check(self.data.path(), level, "the service's data folder (`--data-dir`)")
    }

    /// Makes room for the records of a call that frees room. The last slice is kept for a restart.
    pub(crate) fn make_room(&self, is_large: bool) {
        if self.disk().is_none_or(|disk| disk.pressure() == Pressure::Full) {
            let slices = if is_large { SLICES / 2 } else { 1 };
            self.with_ballast(|ballast| self.release(ballast, slices, 1));
        }
    }

    /// Takes the blocks again whenever there is room, and logs each change. It never returns.
    pub(crate) async fn keep_filled(self: Arc<Self>) {
        let mut reported = Pressure::None;
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            let reserve = self.clone();
            let Ok(Some(disk)) = tokio::task::spawn_blocking(move || reserve.fill()).await else { continue };
            match disk.pressure() {
                same if same == reported => {}
                Pressure::None => info!("the data folder's disk has enough room again"),
                _ => warn!("{}", Role::Data.examine(disk).text),
            }
            reported = disk.pressure();
        }
    }

    /// Takes whatever blocks are missing, if there is room. Returns the disk's room as it was before.
    pub(crate) fn fill(&self) -> Option<Disk> {
        let disk = self.disk();
        // Even on a full disk the log takes what it can, since timers and audit records commit through it.
        // This is only a precaution, and not every file system can do it.
        let _ = self.fill_log(self.bytes).or_else(|_| self.fill_log(self.bytes / 4));
        if disk.is_none_or(|disk| disk.pressure() < Pressure::Full) {
            self.with_ballast(|ballast| grow(ballast, self.bytes));
        }
        disk
    }

    /// Allocates blocks for the write-ahead log. SQLite keeps its locks on other files, so closing this
    /// one releases none of them.
    #[cfg(target_os = "linux")]
    fn fill_log(&self, bytes: u64) -> io::Result<()> {
        use std::os::unix::fs::MetadataExt;
        let path = self.data.database().with_extension("db-wal");
        if path.metadata()?.blocks() * 512 < bytes {
            let log = OpenOptions::new().write(true).open(path)?;
            fallocate(log, FallocateFlags::KEEP_SIZE, 0, bytes)?;
        }
        Ok(())
    }

    #[cfg(not(target_os = "linux"))]
    fn fill_log(&self, _: u64) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Gives up `slices` of the ballast, and keeps at least `kept`, unless the disk has that room.
    fn release(&self, ballast: &File, slices: u64, kept: u64) -> io::Result<()> {
        let slice = self.bytes / SLICES;
        let length = ballast.metadata()?.len();
        if self.disk().is_some_and(|disk| disk.free >= slices * slice) {
            return Ok(());
        }
        // Root may use blocks that do not count as free, so only an attempt shows whether there is room.
        if grow(ballast, length + slices * slice).is_ok() {
            return ballast.set_len(length);
        }
        let shortened = length.saturating_sub(slices * slice).max(kept * slice);
        ballast.set_len(shortened.min(length))
    }

    /// The service goes on without a ballast if it cannot have one.
    fn with_ballast(&self, work: impl FnOnce(&File) -> io::Result<()>) {
        let mut ballast = lock(&self.ballast);
        if ballast.is_none() {
            let mut options = OpenOptions::new();
            *ballast = options.write(true).create(true).truncate(false).mode(0o600).open(self.path()).ok();
        }
        if let Some(file) = ballast.as_ref()
            && let Err(cause) = work(file)
        {
            tracing::debug!("cannot resize {}: {cause}", self.path().display());
        }
    }

    fn path(&self) -> PathBuf {
        self.data.path().join("reserve")
    }
}

/// Lengthens a file with blocks that are really allocated. A failure leaves it as it was.
fn grow(file: &File, length: u64) -> io::Result<()> {
    let old = file.metadata()?.len();
    if old >= length {
        return Ok(());
    }
    let grown = match fallocate(file, FallocateFlags::empty(), old, length - old) {
        Err(rustix::io::Errno::OPNOTSUPP) => file.write_all_at(&vec![0; (length - old) as usize], old),
        allocated => allocated.map_err(io::Error::from),
    };
    if grown.is_err() {
        let _ = file.set_len(old);
    }
    grown
}
