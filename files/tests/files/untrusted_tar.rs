//! Tars that `pack` would never make.

use berth_files::ErrorKind::*;
use berth_files::tree::{Totals, unpack};
use tar::EntryType::{
    self, Char, Directory, Fifo, GNULongLink, GNULongName, GNUSparse, Link, Regular, Symlink, XGlobalHeader,
    XHeader,
};
use tar::Header;

use crate::support::*;
use crate::tree::snapshot;

fn header(kind: EntryType, name: &str, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(0o6755);
    header.set_size(size);
    header.set_cksum();
    header
}

/// A tar of (kind, name, content or link target), with no check on any of them.
fn tar(members: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for &(kind, name, data) in members {
        let (target, content) = if matches!(kind, Link | Symlink) { (data, "") } else { ("", data) };
        let mut header = header(kind, name, content.len() as u64);
        header.set_link_name_literal(target).unwrap();
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

#[test]
fn no_member_reaches_outside() {
    let outside = Scratch::new();
    let victim = outside.file("victim", "safe");
    let before = snapshot(outside.root());
    let absolute = outside.root().to_str().unwrap();
    let victim = victim.to_str().unwrap();
    let relative = format!("../{}", outside.root().file_name().unwrap().display());
    let relative_victim = format!("{relative}/victim");
    for members in [
        vec![(Regular, victim, "x")],
        vec![(Regular, &relative_victim, "x")],
        vec![(GNULongName, "long", &relative_victim), (Regular, "fine", "x")],
        vec![(Symlink, "l", absolute), (Regular, "l/victim", "x")],
        vec![(Symlink, "l", &relative), (Regular, "l/new/file", "x")],
        vec![(Symlink, "l", &relative), (Directory, "l", "")],
        vec![(Symlink, "l", absolute), (Symlink, "l/new", "x")],
        vec![(Regular, "planted/victim", "x")],
        vec![(Link, "h", victim)],
        vec![(Link, "h", &relative_victim)],
        vec![(Link, "h", "planted/victim")],
    ] {
        let inside = Scratch::new();
        inside.link("planted", absolute);
        assert_fails(unpack(&tar(&members)[..], inside.root()), InvalidArchive, "outside");
        assert_eq!(snapshot(outside.root()), before, "{members:?}");
    }

    let inside = Scratch::new();
    let members = [(Symlink, "l", victim), (Link, "h", "l"), (Regular, "l", "x"), (Regular, "h", "y")];
    unpack(&tar(&members)[..], inside.root()).unwrap();
    assert_eq!([text(&inside.path("l")), text(&inside.path("h"))], ["x", "y"]);
    assert_eq!(snapshot(outside.root()), before);
}

#[test]
fn harmless_oddities_are_accepted() {
    let scratch = Scratch::new();
    chmod(scratch.root(), 0o700);
    let members = [
        (XGlobalHeader, "global", "13 comment=x\n"),
        (Directory, "./", ""),
        (Symlink, "self", "."),
        (Directory, "self", ""),
        (Regular, "./self/no/parents", "a"),
        (Link, "hard", "no/parents"),
        (Link, "hard", "no/parents"),
        (Fifo, "pipe", ""),
        (Char, "device", ""),
        (XHeader, "pax", "14 path=named\n14 mtime=12.5\n"),
        (Directory, "unnamed", ""),
    ];
    assert_eq!(unpack(&tar(&members)[..], scratch.root()), Ok(Totals::new(6, 1)));
    assert_eq!(scratch.names(), ["hard", "named", "no", "self"]);
    assert_eq!(text(&scratch.path("hard")), "a");
    assert_eq!(["", "hard", "named"].map(|name| mode(&scratch.path(name))), [0o700, 0o755, 0o755]);
    let modified = scratch.path("named").metadata().unwrap().modified().unwrap();
    assert_eq!(modified, std::time::UNIX_EPOCH + std::time::Duration::from_secs(12));
}

#[test]
fn malformed_tars_are_refused() {
    let huge = |kind| header(kind, "record", 1 << 40).as_bytes().to_vec();
    let mut damaged = tar(&[(Regular, "a", "")]);
    damaged[0] = b'b';
    for (bytes, phrase) in [
        (huge(GNULongName), "record of over"),
        (huge(GNULongLink), "record of over"),
        (huge(XHeader), "record of over"),
        (huge(XGlobalHeader), "record of over"),
        (huge(Regular), "end marker"),
        (damaged, "malformed"),
        (vec![b'x'; 2048], "malformed"),
        ([vec![0; 512], tar(&[(Regular, "a", "")])].concat(), "empty block"),
        (tar(&[(XHeader, "pax", "nonsense")]), "malformed"),
        (tar(&[(XHeader, "pax", "12 path=a\0b\n"), (Regular, "a", "")]), "NUL"),
        (tar(&[(GNUSparse, "a", "")]), "sparse"),
        (tar(&[(Regular, ".", "")]), "no name"),
        (tar(&[(Symlink, "a", "")]), "no valid target"),
    ] {
        let scratch = Scratch::new();
        assert_fails(unpack(&bytes[..], scratch.root()), InvalidArchive, phrase);
        assert!(scratch.names().is_empty());
    }
}

#[test]
fn files_and_directories_do_not_replace_each_other() {
    let scratch = Scratch::new();
    let kept = scratch.file("dir/kept", "kept");
    let unpack_one = |kind, name| unpack(&tar(&[(kind, name, "")])[..], scratch.root());
    assert_fails(unpack_one(Regular, "dir"), IsADirectory, "dir");
    assert_fails(unpack_one(Directory, "dir/kept"), NotADirectory, "kept");
    assert_eq!(text(&kept), "kept");
    assert_eq!(scratch.names(), ["dir"]);
}

#[test]
fn more_directories_than_are_remembered_still_get_their_modes() {
    let stem = vec!["n".repeat(250); 14].join("/");
    let names: Vec<_> = (0..2500).map(|index| format!("top/{stem}/{index}")).collect();
    let mut members = vec![(Directory, "top", "")];
    members
        .extend(names.iter().flat_map(|name| [(GNULongName, "long", name.as_str()), (Directory, "cut", "")]));
    let scratch = Scratch::new();
    assert_eq!(unpack(&tar(&members)[..], scratch.root()), Ok(Totals::new(2501, 0)));
    assert!(names.iter().all(|name| mode(&scratch.path(name)) == 0o755));
    assert_eq!(scratch.path("top").metadata().unwrap().modified().unwrap(), std::time::UNIX_EPOCH);
}
