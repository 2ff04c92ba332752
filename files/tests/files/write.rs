use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use berth_files::ErrorKind::*;
use berth_files::disk::{self, Replacement};

use crate::support::*;

#[test]
fn write_makes_parents_and_stores_exact_bytes() {
    as_user(|| {
        let scratch = Scratch::new();
        let path = scratch.path("Q1 report;touch SIDE/b/a.txt");
        for content in ["a\r\nb\0漢", "short", ""] {
            disk::write(&path, content.as_bytes()).unwrap();
            assert_eq!((text(&path).as_str(), mode(&path)), (content, 0o644));
        }
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
    });
}

#[test]
fn changes_keep_the_mode_and_renew_the_time() {
    let scratch = Scratch::new();
    let path = scratch.file("script", "a");
    chmod(&path, 0o4755);
    let yesterday = SystemTime::now() - Duration::from_secs(86_400);
    let changes: [&dyn Fn(); 2] =
        [&|| disk::write(&path, b"b").unwrap(), &|| assert_eq!(disk::edit(&path, "b", "c", false), Ok(1))];
    for change in changes {
        File::open(&path).unwrap().set_modified(yesterday).unwrap();
        change();
        assert_eq!(mode(&path), 0o755);
        assert!(path.metadata().unwrap().modified().unwrap() > yesterday + Duration::from_secs(80_000));
    }
}

#[test]
fn links_are_followed_even_when_dangling() {
    let scratch = Scratch::new();
    scratch.link("in/second", "../new/real");
    let first = scratch.link("first", "in/second");
    disk::write(&first, b"a").unwrap();
    assert_eq!(disk::edit(&first, "a", "b", false), Ok(1));
    assert!(first.is_symlink());
    assert_eq!(text(&scratch.path("new/real")), "b");
}

#[test]
fn other_hard_links_keep_the_old_content() {
    let scratch = Scratch::new();
    let path = scratch.file("a", "old");
    let other = scratch.path("b");
    fs::hard_link(&path, &other).unwrap();
    disk::write(&path, b"new").unwrap();
    assert_eq!([text(&path), text(&other)], ["new", "old"]);
}

#[test]
fn refusals() {
    as_user(|| {
        let scratch = Scratch::new();
        let read_only = scratch.file("read-only", "old");
        chmod(&read_only, 0o444);
        chmod(&scratch.dir("closed"), 0o555);
        for (path, kind) in [
            (read_only.clone(), PermissionDenied),
            (scratch.path("closed/new/f"), PermissionDenied),
            (scratch.path("closed"), IsADirectory),
            (scratch.path("new/"), IsADirectory),
            (scratch.path("read-only/f"), NotADirectory),
            (scratch.fifo("pipe"), NotAFile),
            (scratch.link("loop", "loop"), InvalidPath),
            (scratch.path("n".repeat(256)), InvalidPath),
        ] {
            assert_fails(Replacement::begin(&path, None), kind, "");
            assert_fails(disk::write(&path, b"new"), kind, "");
        }
        assert_fails(disk::edit(&read_only, "old", "new", false), PermissionDenied, "Permission denied");
        assert_eq!(text(&read_only), "old");
        assert_eq!(scratch.names(), ["closed", "loop", "pipe", "read-only"]);
    });
}

#[test]
fn a_replacement_shows_nothing_until_its_commit() {
    let scratch = Scratch::new();
    let path = scratch.file("f", "old");
    for abandoned in [&path, &scratch.path("new/dir/f")] {
        Replacement::begin(abandoned, None).unwrap().write(b"half").unwrap();
    }
    let mut replacement = Replacement::begin(&path, Some(0o700)).unwrap();
    replacement.write(b"ne").unwrap();
    replacement.write(b"w!").unwrap();
    assert_eq!(text(&path), "old");

    assert_eq!(std::thread::spawn(|| replacement.commit()).join().unwrap(), Ok(4));
    assert_eq!((text(&path).as_str(), mode(&path)), ("new!", 0o700));
    assert_eq!(scratch.names(), ["f"]);
}

#[test]
fn a_commit_fails_cleanly_if_a_directory_took_the_name() {
    let scratch = Scratch::new();
    let replacement = Replacement::begin(&scratch.path("f"), None).unwrap();
    let inner = scratch.file("f/inner", "kept");
    assert_fails(replacement.commit(), IsADirectory, "directory");
    assert_eq!(text(&inner), "kept");
    assert_eq!(scratch.names(), ["f"]);
}

#[test]
fn a_reader_sees_the_old_file_or_the_new_one() {
    let scratch = Scratch::new();
    let versions = ["a".repeat(100_000), "b".repeat(50_000)];
    let path = scratch.file("f", &versions[0]);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for version in versions.iter().cycle().take(200) {
                disk::write(&path, version.as_bytes()).unwrap();
            }
        });
        while !writer.is_finished() {
            assert!(versions.contains(&text(&path)));
        }
    });
}

#[test]
fn a_write_keeps_extended_attributes() {
    let scratch = Scratch::new();
    let path = scratch.file("tagged", "old");
    rustix::fs::setxattr(&path, "user.origin", b"orchard", rustix::fs::XattrFlags::empty()).unwrap();
    berth_files::disk::write(&path, b"new").unwrap();
    let mut value = [0_u8; 7];
    rustix::fs::getxattr(&path, "user.origin", &mut value[..]).unwrap();
    assert_eq!(&value, b"orchard");
}
