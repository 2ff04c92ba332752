//! resolve, stat, ls and the mapping of errno.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use berth_files::ErrorKind::*;
use berth_files::{EntryKind, Error, disk};

use crate::support::*;

#[test]
fn resolve_means_what_a_command_means() {
    let scratch = Scratch::new();
    scratch.file("a/b/file", "");
    scratch.link("link", "a/b");
    for (given, expected) in [
        ("x", "x"),
        ("./x//./y", "x/y"),
        ("a/b/../x", "a/x"),
        ("link/file", "link/file"),
        ("link/../x", "a/x"),
        ("a/", "a"),
        ("new/", "new/"),
    ] {
        let resolved = disk::resolve(scratch.root(), given).unwrap();
        assert_eq!(scratch.relative(resolved.to_str().unwrap()), expected);
    }
    let resolve = |path: &str| disk::resolve(scratch.root(), path);
    assert_eq!(resolve("/../etc").unwrap(), Path::new("/etc"));
    assert_eq!(resolve(".").unwrap(), scratch.root());
    assert_fails(resolve(""), InvalidPath, "empty");
    assert_fails(resolve("a\0b"), InvalidPath, "NUL");
    assert_fails(resolve(&"x/".repeat(3000)), InvalidPath, "over 4095 bytes");
    assert_fails(resolve("missing/../x"), NotFound, "missing");
    assert_fails(resolve("a/b/file/../x"), NotADirectory, "file");
}

#[test]
fn stat_follows_links() {
    let scratch = Scratch::new();
    let file = scratch.file("file", "abc");
    chmod(&file, 0o640);
    let entry = disk::stat(&scratch.link("link", "file")).unwrap();
    assert_eq!(scratch.relative(&entry.path), "link");
    assert_eq!((entry.kind, entry.size, entry.mode), (EntryKind::File, 3, 0o640));
    assert_eq!(entry.modified, file.metadata().unwrap().modified().ok());
    assert_fails(disk::stat(&scratch.link("loop", "loop")), InvalidPath, "loop");
}

#[test]
fn ls_lists_one_level_in_order() {
    let scratch = Scratch::new();
    scratch.file("d/sub/deeper", "");
    scratch.file("d/sub.txt", "");
    scratch.file("d/.hidden", "");
    scratch.file(OsStr::from_bytes(b"d/\xff"), "");
    scratch.link("d/broken", "nowhere");
    scratch.link("d/to-sub", "sub");
    scratch.fifo("d/pipe");
    scratch.link("alias", "d");
    let listing = disk::ls(&scratch.path("alias/")).unwrap();
    let seen: Vec<_> =
        listing.entries.iter().map(|entry| (scratch.relative(&entry.path), entry.kind)).collect();
    let expected = [
        ("alias/.hidden", EntryKind::File),
        ("alias/broken", EntryKind::Symlink),
        ("alias/pipe", EntryKind::Other),
        ("alias/sub", EntryKind::Directory),
        ("alias/sub.txt", EntryKind::File),
        ("alias/to-sub", EntryKind::Symlink),
        ("alias/\u{fffd}", EntryKind::File),
    ];
    assert_eq!(seen, expected);
    assert!(!listing.truncated);
    assert_eq!(disk::ls(&scratch.dir("empty")).unwrap().entries, []);
}

#[test]
fn ls_failures() {
    as_user(|| {
        let scratch = Scratch::new();
        let closed = scratch.dir("closed");
        chmod(&closed, 0o000);
        assert_fails(disk::ls(&closed), PermissionDenied, "closed");
        assert_fails(disk::ls(&scratch.path("no")), NotFound, "not found");
        assert_fails(disk::ls(&scratch.file("f", "")), NotADirectory, "not a directory");
        assert_fails(disk::ls(&scratch.fifo("pipe")), NotADirectory, "pipe");
        chmod(&closed, 0o700);
    });
}

#[test]
fn a_crowded_directory_gives_its_first_names_and_is_walked_whole() {
    // Long names, so that one batch of the walk does not hold them all.
    let name = |index: usize| format!("{index:05}{}", "x".repeat(245));
    let scratch = Scratch::new();
    scratch.crowd((0..30_000).map(name));

    let listing = disk::ls(scratch.root()).unwrap();
    assert!(listing.truncated && listing.entries.len() > 5000);
    assert!(listing.entries.iter().map(|entry| entry.path.len()).sum::<usize>() < 2 * MIB);
    for (index, entry) in listing.entries.iter().enumerate() {
        assert_eq!(scratch.relative(&entry.path), name(index));
    }
    let totals = berth_files::tree::pack(scratch.root(), std::io::sink()).unwrap();
    assert_eq!(totals.entries, 30_000);
}

#[test]
fn errno_becomes_a_kind() {
    for (errno, kind) in [
        (libc::ENOENT, NotFound),
        (libc::ENOTDIR, NotADirectory),
        (libc::EISDIR, IsADirectory),
        (libc::EACCES, PermissionDenied),
        (libc::EPERM, PermissionDenied),
        (libc::EROFS, ReadOnly),
        (libc::ENOSPC, DiskFull),
        (libc::EDQUOT, DiskFull),
        (libc::EFBIG, DiskFull),
        (libc::ELOOP, InvalidPath),
        (libc::ENAMETOOLONG, InvalidPath),
        (libc::EIO, Io),
    ] {
        let error = Error::io(std::io::Error::from_raw_os_error(errno), Path::new("/a\x1b"));
        assert_fails::<()>(Err(error), kind, r"'/a\u{1b}'");
    }
}

#[test]
fn forty_links_are_followed_and_no_more() {
    let scratch = Scratch::new();
    scratch.file("0", "a");
    for n in 1..=41 {
        scratch.link(n.to_string(), (n - 1).to_string());
    }
    disk::edit(&scratch.path("40"), "a", "b", false).unwrap();
    assert_fails(disk::edit(&scratch.path("41"), "b", "c", false), InvalidPath, "loop");
}
