//! Whatever `pack_snapshot` saves, `unpack_snapshot` brings back.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::process::Command;

use berth_files::ErrorKind::*;
use berth_files::Result;
use berth_files::tree::{Contents, Footprint, Holes, Part, pack_snapshot, unpack, unpack_snapshot};

use crate::support::*;

const LINK_MEMORY: u32 = 32 << 20;

fn save_to(dir: &Path, out: impl Write) -> Result<Footprint> {
    let parts = &[Part { name: "w", dir }];
    let notes = &[("marker", "2\n")];
    pack_snapshot(Contents { notes, parts, changes: None, link_memory: LINK_MEMORY, holes: Holes::Ask }, out)
}

fn save(dir: &Path) -> Vec<u8> {
    let mut tar = Vec::new();
    save_to(dir, &mut tar).unwrap();
    tar
}

fn restore(tar: &[u8]) -> Scratch {
    let copy = Scratch::new();
    unpack_snapshot(tar, &["marker"], &[Part { name: "w", dir: copy.root() }], None).unwrap();
    copy
}

fn blocks(path: &Path) -> u64 {
    path.metadata().unwrap().blocks()
}

/// A file of 20 MiB and a bit, with a few bytes in each 64 KiB.
fn scatter(path: &Path) {
    let file = File::create(path).unwrap();
    for offset in (5000..20 * MIB as u64).step_by(64 << 10) {
        file.write_all_at(&offset.to_le_bytes(), offset).unwrap();
    }
    file.set_len(20 * MIB as u64 + 7).unwrap();
    file.sync_all().unwrap();
}

#[test]
fn holes_take_no_room_in_the_snapshot_or_after_it() {
    let source = Scratch::new();
    source.sparse("hole");
    scatter(&source.path("scattered"));
    let tar = save(source.root());
    assert!(tar.len() < 2 * MIB, "{}", tar.len());

    let copy = restore(&tar);
    assert_eq!((copy.path("hole").metadata().unwrap().len(), blocks(&copy.path("hole"))), (1 << 40, 0));
    assert!(fs::read(copy.path("scattered")).unwrap() == fs::read(source.path("scattered")).unwrap());
    assert!(blocks(&copy.path("scattered")) <= blocks(&source.path("scattered")));
}

#[test]
fn zeros_of_format_1_become_holes_block_by_block() {
    let source = Scratch::new();
    scatter(&source.path("w"));
    let mut builder = tar::Builder::new(Vec::new());
    let content = fs::read(source.path("w")).unwrap();
    let mut header = tar::Header::new_gnu();
    header.set_size(content.len() as u64);
    header.set_mode(0o644);
    builder.append_data(&mut header, "w/f", &content[..]).unwrap();

    let copy = restore(&builder.into_inner().unwrap());
    assert!(fs::read(copy.path("f")).unwrap() == content);
    assert!(blocks(&copy.path("f")) <= blocks(&source.path("w")));
}

#[test]
fn gnu_tar_and_berth_read_each_others_sparse_files() {
    let source = Scratch::new();
    let work = Scratch::new();
    scatter(&source.path("f"));
    File::create(source.path("ends in data")).unwrap().write_all_at(b"end", MIB as u64).unwrap();
    let tar = |args: &[&str]| {
        assert!(Command::new("tar").args(args).current_dir(work.root()).status().unwrap().success())
    };
    work.file("ours.tar", save(source.root()));
    tar(&["-xf", "ours.tar"]);
    tar(&["--format=gnu", "--sparse", "-cf", "theirs.tar", "w"]);
    unpack(File::open(work.path("theirs.tar")).unwrap(), &work.path("again")).unwrap();
    for name in ["f", "ends in data"] {
        assert!(fs::read(work.path("again/w").join(name)).unwrap() == fs::read(source.path(name)).unwrap());
    }
}

#[test]
fn links_stay_links_however_many_and_long_their_names() {
    let source = Scratch::new();
    // These names together are longer than the memory that is allowed for them.
    let stem = vec!["n".repeat(250); 14].join("/");
    let first = source.dir(format!("a/{stem}"));
    let second = source.dir("b");
    std::os::unix::fs::symlink("anywhere", first.join("0")).unwrap();
    for name in (0..10_000).map(|index| index.to_string()) {
        if name != "0" {
            File::create(first.join(&name)).unwrap();
        }
        fs::hard_link(first.join(&name), second.join(&name)).unwrap();
    }
    let copy = restore(&save(source.root()));
    let counts =
        fs::read_dir(copy.path("b")).unwrap().map(|entry| entry.unwrap().metadata().unwrap().nlink());
    assert_eq!(counts.filter(|&count| count == 2).count(), 10_000);

    let parts = [Part { name: "w", dir: source.root() }];
    let contents =
        Contents { notes: &[], parts: &parts, changes: None, link_memory: 1000, holes: Holes::Ask };
    assert_fails(pack_snapshot(contents, io::sink()), TooLarge, "hard links");
}

#[test]
fn paths_longer_than_linux_names_come_back() {
    let source = Scratch::new();
    source.nest(2200);
    let tar = save(source.root());
    let copy = restore(&tar);
    let footprint = save_to(copy.root(), io::sink()).unwrap();
    assert_eq!(footprint.inodes, 2 * 2200);
    for scratch in [source, copy] {
        berth_files::disk::delete(&scratch.path("d")).unwrap();
    }
}

/// Makes its change when the first of the tar is out.
struct Meddling<F> {
    change: Option<F>,
    tar: Vec<u8>,
}

impl<F: FnOnce()> Write for Meddling<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(change) = self.change.take() {
            change();
        }
        self.tar.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn make(source: &Scratch, name: &str, kind: &str) {
    match kind {
        "folder" => {
            drop(["big", "inner/later"].map(|child| source.file(format!("{name}/{child}"), vec![1; MIB])))
        }
        "file" => drop(source.file(name, vec![1; MIB])),
        "link" => drop(source.link(name, "/etc")),
        "pipe" => drop(source.fifo(name)),
        _ => {}
    }
}

#[test]
fn anything_may_become_anything_else_meanwhile() {
    let kinds = ["folder", "file", "link", "pipe", "nothing"];
    for (before, after) in kinds[..3].iter().flat_map(|before| kinds.map(|after| (before, after))) {
        let source = Scratch::new();
        // The change comes while the walk is in the first, and when it has only listed the second.
        make(&source, "a", before);
        source.file("b", vec![1; MIB]);
        make(&source, "c", before);
        source.file("kept", "kept");
        let change = || {
            for name in ["a", "c"] {
                berth_files::disk::delete(&source.path(name)).unwrap();
                make(&source, name, after);
            }
        };
        let mut out = Meddling { change: Some(change), tar: Vec::new() };
        save_to(source.root(), &mut out).unwrap_or_else(|error| panic!("{before} to {after}: {error}"));
        assert_eq!(text(&restore(&out.tar).path("kept")), "kept");
    }
}
