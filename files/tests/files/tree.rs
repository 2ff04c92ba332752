use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use berth_files::ErrorKind::*;
use berth_files::tree::{Totals, pack, unpack};

use crate::support::*;

/// Each entry's type and mode, time, and content or link target.
pub(crate) fn snapshot(root: &Path) -> BTreeMap<PathBuf, (u32, i64, Vec<u8>)> {
    let mut entries = BTreeMap::new();
    let mut pending = vec![root.to_owned()];
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory).unwrap() {
            let path = entry.unwrap().path();
            let metadata = path.symlink_metadata().unwrap();
            let content = if metadata.is_symlink() {
                path.read_link().unwrap().into_os_string().into_vec()
            } else if metadata.is_dir() {
                pending.push(path.clone());
                Vec::new()
            } else {
                fs::read(&path).unwrap()
            };
            let name = path.strip_prefix(root).unwrap().to_owned();
            entries.insert(name, (metadata.mode(), metadata.mtime(), content));
        }
    }
    entries
}

pub(crate) fn packed(root: &Path) -> Vec<u8> {
    let mut tar = Vec::new();
    pack(root, &mut tar).unwrap();
    tar
}

#[test]
fn a_tree_survives_the_round_trip_also_over_an_earlier_copy() {
    as_user(|| {
        let source = Scratch::new();
        let copy = Scratch::new();
        chmod(&source.file("bin/run", "#!/bin/sh"), 0o751);
        chmod(&source.file("frozen/object", "x"), 0o444);
        source.file(OsStr::from_bytes(b"\xff\xfe"), vec![7; 300_000]);
        source.file(format!("{0}/{0}", "n".repeat(200)), "");
        source.link("bin/python", "/usr/bin/python3");
        source.link("long", "t//./".repeat(50));
        source.dir("empty");
        for old in ["bin", "bin/run"] {
            File::open(source.path(old))
                .unwrap()
                .set_modified(UNIX_EPOCH + Duration::from_secs(1000))
                .unwrap();
        }
        chmod(&source.path("frozen"), 0o555);

        let mut tar = Vec::new();
        assert_eq!(pack(source.root(), &mut tar), Ok(Totals::new(10, 300_010)));
        for _ in 0..2 {
            assert_eq!(unpack(&tar[..], &copy.path("new/dir")), Ok(Totals::new(10, 300_010)));
            assert_eq!(snapshot(&copy.path("new/dir")), snapshot(source.root()));
        }
        chmod(&source.path("frozen"), 0o755);
        chmod(&copy.path("new/dir/frozen"), 0o755);
    });
}

#[test]
fn another_reader_understands_the_tar() {
    let source = Scratch::new();
    let long = format!("d/{}", "n".repeat(200));
    source.file(&long, "abc");
    source.fifo("pipe");
    let tar = packed(source.root());
    let mut archive = tar::Archive::new(&tar[..]);
    let members: Vec<_> = archive
        .entries()
        .unwrap()
        .map(|member| {
            let member = member.unwrap();
            (member.path_bytes().into_owned(), member.size())
        })
        .collect();
    assert_eq!(members, [(b"d/".to_vec(), 0), (long.into_bytes(), 3)]);
}

/// Sets a file's length as soon as any of the tar is out.
struct Resizing {
    file: File,
    length: u64,
    tar: Vec<u8>,
}

impl Write for Resizing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.set_len(self.length)?;
        self.tar.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_file_that_changes_size_does_not_corrupt_the_tar() {
    for length in [10, 3 * MIB as u64] {
        let source = Scratch::new();
        let copy = Scratch::new();
        let file = File::options().write(true).open(source.file("a", vec![1; MIB])).unwrap();
        source.file("b", "after");
        let mut out = Resizing { file, length, tar: Vec::new() };
        pack(source.root(), &mut out).unwrap();
        unpack(&out.tar[..], copy.root()).unwrap();
        // It is as it was before or after the change, and never padded.
        assert!(fs::read(copy.path("a")).unwrap() == vec![1; MIB.min(length as usize)]);
        assert_eq!(text(&copy.path("b")), "after");
    }
}

#[test]
fn a_failed_pack_does_not_look_whole() {
    as_user(|| {
        let source = Scratch::new();
        let copy = Scratch::new();
        let file = source.file("a", "a");
        for closed in [source.file("file", ""), source.dir("dir")] {
            chmod(&closed, 0o000);
            let mut tar = Vec::new();
            assert_fails(pack(source.root(), &mut tar), PermissionDenied, closed.to_str().unwrap());
            assert_fails(unpack(&tar[..], copy.root()), InvalidArchive, "end marker");
            chmod(&closed, 0o700);
        }
        assert_fails(pack(source.root(), &mut [0; 10][..]), Io, "could not be sent");
        assert_fails(pack(&file, io::sink()), NotADirectory, "not a directory");
        assert_fails(unpack(io::empty(), &file), NotADirectory, "not a directory");
    });
}

#[test]
fn a_tar_cut_anywhere_is_refused_and_leaves_the_file_whole() {
    let source = Scratch::new();
    let new = "n".repeat(1000);
    source.file("f", &new);
    let tar = packed(source.root());
    for length in [0, 100, 512, 1000, 1512, 1536, 2048, tar.len() - 1] {
        let copy = Scratch::new();
        let path = copy.file("f", "old");
        assert_fails(unpack(&tar[..length], copy.root()), InvalidArchive, "end marker");
        assert_eq!(text(&path), if length < 1536 { "old" } else { &new });
        assert_eq!(copy.names(), ["f"]);
    }
}
