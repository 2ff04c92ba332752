//! Turns inotify's events for a tree of folders into changes.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs, io,
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use berth_files::disk::is_temporary_name;
use berth_proto::{
    error,
    limits::{WATCH_CHANGES, WATCHED_FOLDERS},
    v1::{ChangeKind, FileChange, Reason},
};
use rustix::{
    fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags},
    io::Errno,
};
use tonic::Status;

use crate::api::paths::failed;

/// The most events that are handled at a time, so that a busy folder cannot keep a thread to itself.
const BATCH_EVENTS: usize = 256;

pub(super) struct Folders {
    inotify: OwnedFd,
    top: PathBuf,
    is_recursive: bool,
    /// The path below `top` of each watched folder, by inotify's number for it.
    watched: HashMap<i32, PathBuf>,
    /// The cookie of the last rename with which Berth replaced a file.
    replacement: u32,
    /// The cookie and the old path of a folder that has just moved. The next event says whether it is still in the tree.
    moved: Option<(u32, PathBuf)>,
}

#[derive(Default)]
pub(super) struct Batch {
    pub(super) changes: Vec<FileChange>,
    /// Whether some changes have gone unseen.
    pub(super) is_incomplete: bool,
    /// Whether inotify has no further events for now.
    pub(super) is_last: bool,
}

impl Batch {
    fn add(&mut self, path: &Path, kind: ChangeKind) {
        let change = FileChange { path: path.to_string_lossy().into(), kind: kind.into() };
        if self.changes.len() >= WATCH_CHANGES {
            self.is_incomplete = true;
        } else if self.changes.last() != Some(&change) {
            self.changes.push(change);
        }
    }
}

impl Folders {
    pub(super) fn watch(top: PathBuf, is_recursive: bool) -> Result<Self, Status> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .map_err(|_| host_limit("instances"))?;
        let mut folders =
            Self { inotify, top, is_recursive, watched: HashMap::new(), replacement: 0, moved: None };
        folders.add_tree(PathBuf::new(), &mut |_| {})?;
        Ok(folders)
    }

    pub(super) fn descriptor(&self) -> io::Result<OwnedFd> {
        self.inotify.try_clone()
    }

    /// Watches a folder and those below it, and calls `found` with each entry in them.
    fn add_tree(&mut self, first: PathBuf, found: &mut dyn FnMut(&Path)) -> Result<(), Status> {
        let events = WatchFlags::CREATE
            | WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::DELETE
            | WatchFlags::MOVE;
        let flags = events | WatchFlags::ONLYDIR | WatchFlags::EXCL_UNLINK;
        let mut pending = vec![first];
        while let Some(folder) = pending.pop() {
            if self.watched.len() + pending.len() >= WATCHED_FOLDERS {
                let message = format!("the tree has over {WATCHED_FOLDERS} folders; watch a part of it");
                return Err(error(Reason::TooLarge, message));
            }
            let path = self.top.join(&folder);
            match inotify::add_watch(&self.inotify, &path, flags) {
                Ok(number) => self.watched.insert(number, folder.clone()),
                Err(Errno::NOSPC) => return Err(host_limit("watches")),
                Err(cause) if self.watched.is_empty() => {
                    return Err(failed(berth_files::Error::io(cause.into(), &self.top)));
                }
                // The folder has gone already, or the user may not look into it.
                Err(_) => continue,
            };
            let entries = self.is_recursive.then(|| fs::read_dir(&path).ok()).flatten();
            for entry in entries.into_iter().flatten().flatten() {
                let below = folder.join(entry.file_name());
                found(&below);
                pending.extend(entry.file_type().is_ok_and(|kind| kind.is_dir()).then_some(below));
            }
        }
        Ok(())
    }

    pub(super) fn read(&mut self) -> Batch {
        let mut batch = Batch::default();
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        let mut events = Vec::new();
        while !batch.is_last && (events.len() < BATCH_EVENTS || !reader.is_buffer_empty()) {
            match reader.next() {
                Ok(event) => {
                    let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).to_owned());
                    events.push((event.wd(), event.events(), event.cookie(), name));
                }
                Err(_) => batch.is_last = true,
            }
        }
        for (number, flags, cookie, name) in events {
            batch.is_incomplete |= flags.contains(ReadFlags::QUEUE_OVERFLOW);
            if flags.contains(ReadFlags::IGNORED) {
                self.watched.remove(&number);
            }
            if let Some((_, gone)) = self.moved.take_if(|(moved, _)| *moved != cookie) {
                for (number, _) in self.watched.extract_if(|_, folder| folder.starts_with(&gone)) {
                    let _ = inotify::remove_watch(&self.inotify, number);
                }
            }
            let (Some(folder), Some(name)) = (self.watched.get(&number), name) else { continue };
            let path = folder.join(&name);
            if is_temporary_name(&name) {
                if flags.contains(ReadFlags::MOVED_FROM) {
                    self.replacement = cookie;
                }
            } else if !self.is_unnamed(&path, flags) {
                self.note(path, flags, cookie, &mut batch);
            }
        }
        batch
    }

    /// The kernel reports changes to a file that has no name yet under `#` and the number of its inode.
    fn is_unnamed(&self, path: &Path, flags: ReadFlags) -> bool {
        let number = path.file_name().and_then(|name| name.to_str()?.strip_prefix('#')?.parse::<u64>().ok());
        number.is_some()
            && flags.intersects(ReadFlags::ATTRIB | ReadFlags::MODIFY)
            && self.top.join(path).symlink_metadata().is_err()
    }

    /// Gives the folders that have just moved within the tree their new paths. Returns whether any was watched.
    fn follow_move(&mut self, new: &Path) -> bool {
        let Some((_, old)) = self.moved.take() else { return false };
        let mut was_watched = false;
        for folder in self.watched.values_mut() {
            if let Ok(rest) = folder.strip_prefix(&old) {
                *folder = new.join(rest);
                was_watched = true;
            }
        }
        was_watched
    }

    fn note(&mut self, path: PathBuf, flags: ReadFlags, cookie: u32, batch: &mut Batch) {
        let is_folder = flags.contains(ReadFlags::ISDIR);
        let is_replaced = flags.contains(ReadFlags::MOVED_TO) && cookie == self.replacement && !is_folder;
        if flags.contains(ReadFlags::MODIFY) || is_replaced {
            batch.add(&path, ChangeKind::Written);
        } else if flags.contains(ReadFlags::ATTRIB) {
            batch.add(&path, ChangeKind::Attributes);
        } else if flags.contains(ReadFlags::DELETE) {
            batch.add(&path, ChangeKind::Removed);
        } else if flags.contains(ReadFlags::MOVED_FROM) {
            batch.add(&path, ChangeKind::Renamed);
            self.moved = is_folder.then_some((cookie, path));
        } else {
            batch.add(&path, ChangeKind::Created);
            // Berth gives a new file its name only once it is whole, so its writing makes no event.
            let has_content =
                || self.top.join(&path).symlink_metadata().is_ok_and(|new| new.is_file() && new.len() > 0);
            if flags.contains(ReadFlags::CREATE) && has_content() {
                batch.add(&path, ChangeKind::Written);
            }
            if is_folder && self.is_recursive {
                // Entries may have appeared in a new folder before it is watched.
                let is_new = !self.follow_move(&path);
                let added = self.add_tree(path, &mut |found| {
                    if is_new {
                        batch.add(found, ChangeKind::Created);
                    }
                });
                batch.is_incomplete |= added.is_err();
            }
        }
    }
}

fn host_limit(setting: &str) -> Status {
    let message = format!(
        "the host allows no more watches; stop some, or have the operator raise `fs.inotify.max_user_{setting}`"
    );
    error(Reason::SandboxBusy, message)
}
