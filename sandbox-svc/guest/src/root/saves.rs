//! The saved changes to a root file system: a full tar, and after it tars of what has changed since the one
//! before. Each is in the format of a snapshot's part `root`, and gets its name only when it is whole.

use std::{
    cell::{Cell, RefCell},
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use berth_files::tree;
use berth_proto::sandbox::PRIVATE_FOLDER;
use rustix::fs::Stat;

use super::changes::{ImageChanges, Index, fingerprint};

/// The fingerprints of the changed entries as they were last saved. It is in the container's own layer, so it
/// also shows that this container has all the saved changes.
const SAVED_INDEX: &str = "/.berth/saved-index";
/// A full tar replaces the others when the later ones reach half of its size and this much more.
const SLACK_BYTES: u64 = 16 << 20;
const MOST_TARS: usize = 256;
/// The kernel's clock for files ticks this slowly at worst, in seconds, so a file that is this fresh can change
/// again with no new time.
const CLOCK_TICK: f64 = 0.02;

/// The name carries the version of the format.
pub(super) fn folder() -> PathBuf {
    Path::new(PRIVATE_FOLDER).join("saves.v1")
}

struct Tar {
    path: PathBuf,
    number: u64,
    is_full: bool,
    bytes: u64,
}

fn all_tars() -> io::Result<Vec<Tar>> {
    let mut tars = Vec::new();
    for entry in fs::read_dir(folder())? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if let Some((number, kind @ ("full.tar" | "more.tar"))) = name.split_once('.')
            && let Ok(number) = number.parse()
        {
            tars.push(Tar {
                path: entry.path(),
                number,
                is_full: kind == "full.tar",
                bytes: entry.metadata()?.len(),
            });
        }
    }
    tars.sort_by_key(|tar| tar.number);
    Ok(tars)
}

/// Lists the last full tar and those after it.
fn current_tars() -> io::Result<Vec<Tar>> {
    let mut tars = all_tars()?;
    Ok(tars.split_off(tars.iter().rposition(|tar| tar.is_full).unwrap_or(0)))
}

/// Returns whether there are saved changes that this container does not have yet.
pub(super) fn need_replay() -> io::Result<bool> {
    Ok(!Path::new(SAVED_INDEX).exists() && !current_tars()?.is_empty())
}

pub(super) fn replay(changes: &ImageChanges) -> io::Result<()> {
    for tar in current_tars()? {
        tree::unpack_snapshot(File::open(tar.path)?, &[], &[], Some(changes.root()))
            .map_err(io::Error::other)?;
    }
    changes.index(|path, stat| changes.differs(path, stat))?.write(SAVED_INDEX)
}

pub(super) fn save(changes: &ImageChanges, link_memory: u32) -> io::Result<()> {
    let tars = current_tars()?;
    let later_bytes: u64 = tars.iter().skip(1).map(|tar| tar.bytes).sum();
    let has_room =
        tars.first().is_some_and(|full| later_bytes < full.bytes / 2 + SLACK_BYTES) && tars.len() < MOST_TARS;
    let number = tars.last().map_or(0, |last| last.number + 1);
    let saved = Index::read(SAVED_INDEX);
    if saved.is_none() {
        // From here on the container is ahead of the saves, which must never be replayed over it.
        Index::default().write(SAVED_INDEX)?;
    }
    if let Some(saved) = saved.filter(|_| has_room)
        && write_tar(changes, Some(&saved), number, link_memory)?
    {
        return Ok(());
    }
    write_tar(changes, None, number, link_memory)?;
    all_tars()?.iter().filter(|tar| tar.number < number).try_for_each(|tar| fs::remove_file(&tar.path))
}

/// Saves the changed entries that `saved` lacks, or all of them. Returns false if only a full tar will do.
fn write_tar(
    changes: &ImageChanges,
    saved: Option<&Index>,
    number: u64,
    link_memory: u32,
) -> io::Result<bool> {
    let draft = folder().join("draft");
    let file = File::create(&draft)?;
    let changed = RefCell::new(Vec::new());
    let has_news = Cell::new(false);
    let wanted = |path: &Path, stat: &Stat| {
        if !changes.differs(path, stat) {
            return false;
        }
        let fingerprint = fingerprint(path, stat);
        changed.borrow_mut().extend((!is_fresh(stat)).then_some(fingerprint));
        let is_new = saved.is_none_or(|saved| !saved.contains(fingerprint));
        has_news.set(has_news.get() || is_new);
        is_new
    };
    let packed = changes.pack(&wanted, link_memory, &file);
    let index = Index::of(changed.into_inner());
    let has_news =
        has_news.get() || saved.is_none_or(|saved| saved.len() != index.len() || top_has_changed());
    let needs_full = has_news && saved.is_some() && changes.can_revert();
    if packed.is_err() || !has_news || needs_full {
        fs::remove_file(&draft)?;
        return packed.map(|()| !needs_full);
    }
    file.sync_all()?;
    let kind = if saved.is_some() { "more" } else { "full" };
    fs::rename(draft, folder().join(format!("{number}.{kind}.tar")))?;
    File::open(folder())?.sync_all()?;
    index.write(SAVED_INDEX).map(|()| true)
}

fn is_fresh(stat: &Stat) -> bool {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    now - (stat.st_ctime as f64 + stat.st_ctime_nsec as f64 / 1e9) < CLOCK_TICK
}

/// The root folder is no entry of its own, so a deletion from it shows only in its time.
fn top_has_changed() -> bool {
    let modified = |path| fs::metadata(path).and_then(|found| found.modified()).ok();
    modified("/") >= modified(SAVED_INDEX)
}
