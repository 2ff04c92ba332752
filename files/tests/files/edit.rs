use berth_files::ErrorKind::*;
use berth_files::{disk, edit_bytes, rewrite};

use crate::support::*;

#[test]
fn replacements() {
    for (content, old, new, expected, count) in [
        ("a.b", ".", "$1", "a$1b", 1),
        ("same", "same", "same", "same", 1),
        ("aaaaa", "aa", "b", "bba", 2),
        ("k=1\r\nm=2\r\n", "k=1\nm=2", "k=3\nm=4", "k=3\r\nm=4\r\n", 1),
        ("a\nb\n", "a\r\nb", "c\r\nd", "c\nd\n", 1),
        ("a\nb a\r\nb a\rb", "a\nb", "x\ny", "x\ny x\r\ny x\ry", 3),
        ("a\nb a\r\nb", "a\r\nb", "x", "a\nb x", 1),
        ("a\r\nb\r\n", "a", "x\ny", "x\r\ny\r\nb\r\n", 1),
        ("a\r\nb", "b", "x\r\ny\nz", "a\r\nx\r\ny\r\nz", 1),
        ("a\r\na\n", "a", "x\ny", "x\r\ny\r\nx\ny\n", 2),
        ("a\r\nb\r\n", "\nb", "", "a\r\n", 1),
        ("a\r\nb\r\n", "\r\n", "\n", "a\nb\n", 2),
    ] {
        let edited = edit_bytes("/f", content.as_bytes(), old, new, count > 1);
        assert_eq!(edited, Ok((expected.into(), count)), "{old:?} in {content:?}");
    }
}

#[test]
fn an_accent_matches_in_either_form_and_the_file_keeps_its_own() {
    for (content, old, new, expected) in [
        ("Mu\u{308}ller\r\nx", "Müller\nx", "Möller\ny", "Mo\u{308}ller\r\ny"),
        ("Müller", "Mu\u{308}ller", "Mo\u{308}ller", "Möller"),
        // An exact match wins, so an edit can convert from one form to the other.
        ("é e\u{301}", "e\u{301}", "é", "é é"),
        // A letter with a further part is another letter.
        ("e\u{302}\u{301} e\u{302}", "ê", "x", "e\u{302}\u{301} x"),
        ("\u{1100}\u{1161}\u{11a8} \u{1100}\u{1161}", "가", "x", "\u{1100}\u{1161}\u{11a8} x"),
    ] {
        let edited = edit_bytes("/f", content.as_bytes(), old, new, false);
        assert_eq!(edited, Ok((expected.into(), 1)), "{old:?} in {content:?}");
    }
}

#[test]
fn a_failed_edit_leaves_the_file_alone() {
    let scratch = Scratch::new();
    let long = "z".repeat(100_000);
    for (content, old, kind, phrase) in [
        (&b"a"[..], "", InvalidArgument, "old_string cannot be empty"),
        (b"a", &long, NoMatch, "String not found in file"),
        (b"", "a", NoMatch, "String not found in file"),
        (b"a a", "a", ManyMatches, "appears multiple times"),
        (b"a\nb\na\r\nb\r\n", "a\nb", ManyMatches, "appears multiple times"),
        (b"a\xff\x01", "a", NotText, "not a text file"),
    ] {
        let path = scratch.file("f", content);
        assert_fails(disk::edit(&path, old, "b", false), kind, phrase);
        assert_eq!(std::fs::read(&path).unwrap(), content);
    }
    let missing = scratch.path("no/such");
    assert_fails(disk::edit(&missing, "", "b", false), InvalidArgument, "empty");
    assert_fails(disk::edit(&missing, "a", "b", false), NotFound, "not found");
    assert_eq!(scratch.names(), ["f"]);
}

#[test]
fn a_file_may_reach_16_mib_and_no_more() {
    let scratch = Scratch::new();
    let history = "x".repeat(16 * MIB - 1);
    let path = scratch.file("f", &history);
    assert_eq!(disk::edit(&path, &history, &(history.clone() + "y"), false), Ok(1));
    assert_fails(disk::edit(&path, "y", "yz", false), TooLarge, "16 MiB");
    // This result would take 100 GB if it were built before it is measured.
    assert_fails(edit_bytes("/f", &[b'a'; 10_000], "a", &history, true), TooLarge, "16 MiB");
}

#[test]
fn edits_at_once_through_different_spellings_all_land() {
    const EACH: usize = 50;
    let scratch = Scratch::new();
    let path = scratch.file("dir/f", "|");
    scratch.link("alias", "dir");
    let spellings = [
        path.clone(),
        scratch.path("alias/f"),
        scratch.path("dir/../dir/f"),
        scratch.link("link", "alias/f"),
    ];
    std::thread::scope(|scope| {
        for spelling in &spellings {
            scope.spawn(move || {
                for _ in 0..EACH {
                    assert_eq!(disk::edit(spelling, "|", "x|", false), Ok(1));
                }
            });
        }
    });
    assert_eq!(text(&path), "x".repeat(EACH * spellings.len()) + "|");
}

#[test]
fn an_edit_never_brings_back_a_deleted_file() {
    let scratch = Scratch::new();
    for _ in 0..100 {
        let path = scratch.file("f", "a");
        std::thread::scope(|scope| {
            scope.spawn(|| disk::delete(&path).unwrap());
            let edited = disk::edit(&path, "a", "b", false).map_err(|error| error.kind());
            assert!(matches!(edited, Ok(1) | Err(NotFound)), "{edited:?}");
        });
        assert!(!path.exists());
    }
}

#[test]
fn new_text_takes_the_form_of_the_file_that_it_replaces() {
    let latin = b"Jos\xe9 est all\xe9 au caf\xe9\r\n";
    for (old, text, expected, kept) in [
        (&b"a\nb\r\n"[..], "é\n", "é\n".as_bytes(), ""),
        (b"\0\0\0\r\n", "é\n", "é\n".as_bytes(), ""),
        (b"a\r\n", "x\ny\r\n", b"x\ny\r\n", ""),
        (b"1%\r2%\r3%\r\nok\nok\n", "x\n", b"x\n", ""),
        (b"a\rb", "x\ny\n", b"x\ry\r", "CR line ends"),
        (b"\xef\xbb\xbfa", "x", b"\xef\xbb\xbfx", "a byte order mark"),
        (b"\xff\xfea\0\r\0\n\0", "x\n", b"\xff\xfex\0\r\0\n\0", "CRLF line ends, the encoding UTF-16LE"),
        (latin, "é\n", b"\xe9\r\n", "CRLF line ends, the encoding windows-1252"),
    ] {
        let new = rewrite(old, text);
        assert_eq!(
            (&*new.bytes, &*new.kept.join(", "), new.lost_encoding),
            (expected, kept, None),
            "{old:?}"
        );
    }
    let new = rewrite(latin, "漢");
    assert_eq!((&*new.bytes, new.lost_encoding.as_deref()), ("漢".as_bytes(), Some("windows-1252")));
}
