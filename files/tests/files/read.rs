use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;

use berth_files::ErrorKind::*;
use berth_files::{Content, Page, disk, media_type, read_bytes};

use crate::support::*;

const PAGE: usize = 512_000;

fn read(content: impl AsRef<[u8]>, offset: u64, limit: u64) -> Page {
    page(read_bytes("/f", content.as_ref(), offset, limit))
}

#[test]
fn pages() {
    let whole = |text, lines| Page::new(text, 1, lines, Some(lines), None, false);
    for (content, offset, limit, expected) in [
        ("", 7, 0, Page::new("", 0, 0, Some(0), None, false)),
        ("a", 7, 0, Page::new("", 0, 0, None, None, false)),
        ("a\r\nb\rc\n", 0, 9, whole("a\nb\nc", 3)),
        ("a\n\n", 0, 9, whole("a\n", 2)),
        ("\n", 0, 9, whole("", 1)),
        ("\u{feff}p\0q", 0, u64::MAX, whole("\u{feff}p\0q", 1)),
        ("a\nb\nc\nd", 1, 2, Page::new("b\nc", 2, 3, Some(4), Some(3), false)),
        ("a\nb\n", 1, 1, Page::new("b", 2, 2, Some(2), None, false)),
    ] {
        assert_eq!(read(content, offset, limit), expected, "{content:?}");
    }
}

#[test]
fn an_offset_past_the_end_gives_the_length() {
    for offset in [2, u64::MAX] {
        let phrase = format!("Line offset {offset} exceeds file length (2 lines)");
        assert_fails(read_bytes("/f", b"a\nb\n", offset, 1), OffsetPastEnd, &phrase);
    }
}

#[test]
fn media_and_other_binary_files_come_whole_up_to_a_limit() {
    assert_eq!(media_type("/a.b/c.JPG"), Some("image/jpeg"));
    assert_eq!(media_type("/a.png/c"), None);
    assert_eq!(page(read_bytes("/a.png", b"", 0, 1)).total_lines, Some(0));
    for (path, byte) in [("/a.PDF", b'a'), ("/a.txt", 0)] {
        let mut bytes = vec![byte; PAGE];
        assert_eq!(read_bytes(path, &bytes, 5, 0), Ok(Content::Binary(bytes.clone())));
        bytes.push(byte);
        let phrase = "Binary file exceeds maximum preview size of 512000 bytes";
        assert_fails(read_bytes(path, &bytes, 0, 1), TooLarge, phrase);
    }
}

#[test]
fn the_first_8_kib_decide_whether_it_is_text() {
    let straddling = "a".repeat(8191) + "漢";
    assert_eq!(read(&straddling, 0, 1).text, straddling);
    assert_eq!(read_bytes("/f", b"\x01\xe6", 0, 1), Ok(Content::Binary(b"\x01\xe6".to_vec())));

    let late = [&[b'a'; 8192][..], b"\n\x01\xff\nz"].concat();
    assert_eq!(read(&late, 2, 9).text, "z");
}

#[test]
fn a_full_page_stops_before_the_line_that_does_not_fit() {
    for first in [PAGE - 2, PAGE - 1, PAGE] {
        let content = "a".repeat(first) + "\nbb\nc";
        assert_eq!(read(&content, 0, 9), Page::new("a".repeat(first), 1, 1, Some(3), Some(1), true));
    }
    let exact = "a".repeat(PAGE - 3) + "\nbb";
    assert_eq!(read(&exact, 0, 9), Page::new(&exact, 1, 2, Some(2), None, false));
}

#[test]
fn an_overlong_first_line_is_cut_between_characters() {
    let line = "漢".repeat(PAGE / 2);
    let shown = "漢".repeat(PAGE / 3);
    assert_eq!(read(&line, 0, 9), Page::new(&shown, 1, 1, Some(1), None, true));
    assert_eq!(read(line + "\nz", 0, 9), Page::new(&shown, 1, 1, Some(2), Some(1), true));
}

#[test]
fn a_large_file_is_counted_only_when_read_to_its_end() {
    let mut content = ("a".repeat(1023) + "\n").repeat(1024);
    assert_eq!(read(&content, 0, 1).total_lines, Some(1024));
    content.push('z');
    let first = read(&content, 0, 1);
    assert_eq!((first.total_lines, first.next_offset), (None, Some(1)));
    assert_eq!(read(&content, 1024, 1).total_lines, Some(1025));
}

#[test]
fn what_is_not_a_readable_file_fails_at_once() {
    as_user(|| {
        let scratch = Scratch::new();
        let closed = scratch.file("closed", "a");
        chmod(&closed, 0o000);
        let _listener = UnixListener::bind(scratch.path("socket")).unwrap();
        for (path, kind, phrase) in [
            (scratch.path("missing"), NotFound, "not found"),
            (scratch.path("closed/below"), NotADirectory, "not a directory"),
            (closed, PermissionDenied, "Permission denied"),
            (scratch.dir("dir"), IsADirectory, "not a regular file"),
            (scratch.fifo("pipe"), NotAFile, "not a regular file"),
            (scratch.path("socket"), NotAFile, "not a regular file"),
            ("/dev/zero".into(), NotAFile, "not a regular file"),
            (scratch.link("loop", "loop"), InvalidPath, "loop"),
        ] {
            assert_fails(disk::read(&path, 0, 1), kind, phrase);
            assert_fails(disk::open(&path), kind, phrase);
            assert_fails(disk::edit(&path, "a", "b", false), kind, phrase);
        }
    });
}

#[test]
fn open_gives_the_file_and_its_description() {
    let scratch = Scratch::new();
    scratch.file("file", "abc");
    let (mut file, entry) = disk::open(&scratch.link("link", "file")).unwrap();
    let mut content = String::new();
    file.read_to_string(&mut content).unwrap();
    assert_eq!((content.as_str(), entry.size), ("abc", 3));
}

#[test]
fn a_procfs_file_is_read_despite_its_size_of_zero() {
    let page = page(disk::read(Path::new("/proc/self/status"), 0, 1));
    assert!(page.text.starts_with("Name:") && page.total_lines > Some(1));
}

#[test]
fn a_huge_sparse_file_neither_hangs_nor_floods() {
    let scratch = Scratch::new();
    let path = scratch.sparse("huge");
    assert_fails(disk::read(&path, 0, 9), TooLarge, "Binary file exceeds");
    assert_eq!(disk::grep(&path, "", None, None).unwrap().items, []);

    // With text at its start, it is one endless line.
    std::fs::File::options().write(true).open(&path).unwrap().write_all(&[b'a'; 8192]).unwrap();
    let first = page(disk::read(&path, 0, 9));
    assert_eq!((first.text.len(), first.truncated), (PAGE, true));
    assert_fails(disk::read(&path, 1, 9), TooLarge, "not reached");
    assert_fails(disk::edit(&path, "a", "b", false), TooLarge, "16 MiB");
    assert!(disk::grep(&path, "b", None, None).unwrap().truncation.is_some());
}
