//! Finds the entries of the root file system that differ from the image's.

use std::{
    cell::RefCell,
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, BufWriter, Read, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use berth_files::tree::{self, Changes, Contents, Holes, Root};
use berth_proto::sandbox::{BERTH_FOLDER, GuestSettings, PRIVATE_FOLDER, RootFiles, UPPER_FOLDER};
use rustix::fs::Stat;

use super::FIRST_START_MARKER;
use crate::{disk::other_mounts, gvisor};

/// The fingerprints of the image's entries. This file exists only where the image's folders can be renamed.
const IMAGE_INDEX: &str = "/.berth/image-index";

/// The sorted fingerprints of some entries, each as it was at one time.
#[derive(Default)]
pub(super) struct Index(Vec<u64>);

impl Index {
    pub(super) fn of(mut fingerprints: Vec<u64>) -> Self {
        fingerprints.sort_unstable();
        Self(fingerprints)
    }

    pub(super) fn contains(&self, fingerprint: u64) -> bool {
        self.0.binary_search(&fingerprint).is_ok()
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn read(path: &str) -> Option<Self> {
        let mut bytes = Vec::new();
        File::open(path).ok()?.read_to_end(&mut bytes).ok()?;
        Some(Self(bytes.as_chunks().0.iter().map(|&chunk| u64::from_le_bytes(chunk)).collect()))
    }

    pub(super) fn write(&self, path: &str) -> io::Result<()> {
        let draft = format!("{path}.new");
        let mut file = BufWriter::new(File::create(&draft)?);
        self.0.iter().try_for_each(|fingerprint| file.write_all(&fingerprint.to_le_bytes()))?;
        file.flush()?;
        fs::rename(draft, path)
    }
}

/// Returns a number that changes when the entry is changed or moved. It is stored only in the container's own
/// layer, which no other build of the guest ever reads.
pub(super) fn fingerprint(path: &Path, stat: &Stat) -> u64 {
    let mut hasher = DefaultHasher::new();
    (path, stat.st_ctime, stat.st_ctime_nsec, stat.st_size, stat.st_mode).hash(&mut hasher);
    hasher.finish()
}

/// What tells a changed entry from one of the image's.
enum Evidence {
    /// The entry is in this upper folder of the overlay.
    InUpper(PathBuf),
    /// The entry has changed since this time, in seconds and nanoseconds.
    ChangedSince(i64, i64),
    /// The entry is not in this index of the image.
    NotIn(Index),
}

pub(crate) struct ImageChanges {
    excluded: Vec<PathBuf>,
    evidence: Evidence,
}

impl ImageChanges {
    /// Returns `None` for a sandbox that keeps no changes to its image.
    pub(crate) fn of(settings: &GuestSettings, is_first_start: bool) -> io::Result<Option<Self>> {
        let evidence = match settings.root_files {
            RootFiles::Nowhere => return Ok(None),
            RootFiles::OnDisk => Evidence::InUpper(Path::new(PRIVATE_FOLDER).join(UPPER_FOLDER)),
            RootFiles::Saved => {
                let marker = fs::metadata(FIRST_START_MARKER)?;
                Evidence::ChangedSince(marker.mtime(), marker.mtime_nsec())
            }
        };
        let own = settings.mounts_to_carry().into_iter().chain([BERTH_FOLDER]);
        let absolute = own.map(|folder| fs::canonicalize(folder).unwrap_or_else(|_| folder.into()));
        let relative = |path: PathBuf| Some(path.strip_prefix("/").ok()?.to_owned());
        let excluded = absolute.chain(other_mounts().unwritable).filter_map(relative).collect();
        let mut changes = Self { excluded, evidence };
        if settings.root_files == RootFiles::Saved {
            if is_first_start && can_rename_image_folders()? {
                changes.index(|_, _| true)?.write(IMAGE_INDEX)?;
            }
            if let Some(index) = Index::read(IMAGE_INDEX) {
                changes.evidence = Evidence::NotIn(index);
            }
        }
        Ok(Some(changes))
    }

    pub(crate) fn root(&self) -> Root<'_> {
        Root { dir: Path::new("/"), excluded: &self.excluded }
    }

    /// Returns whether an entry that counted as changed can come to count as the image's again, as when its
    /// folder is renamed and then renamed back.
    pub(super) fn can_revert(&self) -> bool {
        matches!(self.evidence, Evidence::NotIn(_))
    }

    pub(super) fn differs(&self, path: &Path, stat: &Stat) -> bool {
        match &self.evidence {
            Evidence::InUpper(_) => true,
            Evidence::ChangedSince(seconds, nanoseconds) => {
                (stat.st_ctime, stat.st_ctime_nsec as i64) >= (*seconds, *nanoseconds)
            }
            Evidence::NotIn(image) => !image.contains(fingerprint(path, stat)),
        }
    }

    /// Calls `work` with what a snapshot needs to find the changes.
    pub(crate) fn with<T>(&self, work: impl FnOnce(Changes<'_>) -> T) -> T {
        let may_differ = |path: &Path| match &self.evidence {
            Evidence::InUpper(upper) => !upper
                .join(path)
                .symlink_metadata()
                .is_err_and(|cause| cause.kind() == io::ErrorKind::NotFound),
            _ => true,
        };
        work(Changes {
            root: self.root(),
            may_differ: &may_differ,
            differs: &|path, stat| self.differs(path, stat),
        })
    }

    /// Packs the entries that `wanted` accepts, and nothing of the durable folders.
    pub(super) fn pack(
        &self,
        wanted: &dyn Fn(&Path, &Stat) -> bool,
        link_memory: u32,
        out: impl Write,
    ) -> io::Result<()> {
        let changes = Some(Changes { root: self.root(), may_differ: &|_| true, differs: wanted });
        let holes = if gvisor::is_kernel() { Holes::Scan } else { Holes::Ask };
        let contents = Contents { notes: &[], parts: &[], changes, link_memory, holes };
        tree::pack_snapshot(contents, out).map(drop).map_err(io::Error::other)
    }

    /// Indexes the entries that `wanted` accepts.
    pub(super) fn index(&self, wanted: impl Fn(&Path, &Stat) -> bool) -> io::Result<Index> {
        let found = RefCell::new(Vec::new());
        let note = |path: &Path, stat: &Stat| {
            found.borrow_mut().extend(wanted(path, stat).then(|| fingerprint(path, stat)));
            false
        };
        self.pack(&note, 0, io::sink())?;
        Ok(Index::of(found.into_inner()))
    }
}

/// Most engines make a program copy a folder of the image to move it, which gives each file a new time of
/// change. Where a folder can be renamed, its files move with no sign of that.
fn can_rename_image_folders() -> io::Result<bool> {
    // gVisor's own overlay copies the folder as it renames it, so trying would be slow and would fill the disk.
    if gvisor::is_kernel() && rustix::fs::statfs("/")?.f_type == libc::OVERLAYFS_SUPER_MAGIC {
        return Ok(false);
    }
    let holds_no_mount = ["/usr/share", "/usr/lib", "/usr/bin", "/bin"].map(Path::new);
    let is_folder = |folder: &&Path| folder.symlink_metadata().is_ok_and(|found| found.is_dir());
    let Some(folder) = holds_no_mount.into_iter().find(is_folder) else { return Ok(true) };
    let other_name = folder.with_extension("berth");
    match fs::rename(folder, &other_name) {
        Ok(()) => fs::rename(other_name, folder).map(|()| true),
        Err(cause) => Ok(cause.kind() != io::ErrorKind::CrossesDevices),
    }
}
