//! A chosen image keeps its files under `/workspace` and the usual home folder. The sandbox's storage is mounted
//! over those folders, so it begins with a copy of them, which belongs to the sandbox's user.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::lchown,
    path::{Path, PathBuf},
    thread,
};

use berth_files::tree::{self, Contents, Holes, Part};
use berth_proto::sandbox::{GuestSettings, PRIVATE_FOLDER, SEEDED_FILE};
use berth_system::accounts::Account;

const LINK_MEMORY: u32 = 16 << 20;

/// This file is in the private storage once the folders have been seeded.
pub(crate) fn marker() -> PathBuf {
    Path::new(PRIVATE_FOLDER).join(SEEDED_FILE)
}

pub(crate) fn is_due(settings: &GuestSettings) -> bool {
    !settings.seeded_folders().is_empty() && !marker().exists()
}

/// Copies each folder from below `from` to the same place below `to`.
pub(crate) fn copy(settings: &GuestSettings, from: &str, to: &str) -> io::Result<()> {
    for folder in settings.seeded_folders() {
        let source = PathBuf::from(format!("{from}{folder}"));
        if source.is_dir() {
            copy_folder(&source, Path::new(&format!("{to}{folder}"))).map_err(|cause| {
                io::Error::other(format!(
                    "cannot copy the image's {folder} to the sandbox's disk ({cause}); check the template's `disk`"
                ))
            })?;
        }
    }
    Ok(())
}

fn copy_folder(from: &Path, to: &Path) -> io::Result<()> {
    let (reader, writer) = io::pipe()?;
    thread::scope(|scope| {
        let packing = scope.spawn(|| {
            let parts = &[Part { name: "files", dir: from }];
            let contents =
                Contents { notes: &[], parts, changes: None, link_memory: LINK_MEMORY, holes: Holes::Ask };
            tree::pack_snapshot(contents, writer)
        });
        let unpacked = tree::unpack_snapshot(reader, &[], &[Part { name: "files", dir: to }], None);
        let packed = packing.join().map_err(|_| io::Error::other("the copy failed"))?;
        unpacked.and(packed).map(drop).map_err(io::Error::other)
    })
}

/// Gives the copies to the user, and notes that the seeding is done.
pub(crate) fn finish(settings: &GuestSettings, account: &Account) -> io::Result<()> {
    let mut folders: Vec<PathBuf> = settings.seeded_folders().iter().map(PathBuf::from).collect();
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            lchown(entry.path(), Some(account.uid), Some(account.gid))?;
            folders.extend(entry.file_type()?.is_dir().then(|| entry.path()));
        }
    }
    // Without the marker, a start after a power loss would seed the folders again, over the user's changes.
    File::create(marker())?;
    Ok(rustix::fs::syncfs(File::open(PRIVATE_FOLDER)?)?)
}
