use berth_files::ErrorKind::*;
use berth_files::Truncation::{self, Limit, Unreadable};
use berth_files::disk;

use crate::support::*;

/// The matches as `path:line:text`, joined by spaces.
fn search(
    scratch: &Scratch,
    root: &str,
    pattern: &str,
    glob: Option<&str>,
    max_count: Option<u64>,
) -> (String, Option<Truncation>) {
    let found = disk::grep(&scratch.path(root), pattern, glob, max_count).unwrap();
    let lines: Vec<_> = found
        .items
        .iter()
        .map(|each| format!("{}:{}:{}", scratch.relative(&each.path), each.line, each.text))
        .collect();
    (lines.join(" "), found.truncation)
}

#[test]
fn an_accent_is_found_in_either_form() {
    let scratch = Scratch::new();
    scratch.file("f", "(Müller)\n(Muller)\n(Mu\u{308}ller)\n");
    for pattern in ["(Müller", "(Mu\u{308}ller"] {
        let expected = "f:1:(Müller) f:3:(Mu\u{308}ller)";
        assert_eq!(search(&scratch, "", pattern, None, None), (expected.into(), None));
    }
}

#[test]
fn what_is_searched() {
    let scratch = Scratch::new();
    scratch.file("a.py", "Plum\r\nplumplum\r\n(.*)");
    scratch.file(".h/b.ts", "plum");
    scratch.file("src/c.ts", "plum\n\n");
    scratch.file("src/.git/d", "plum");
    scratch.file("binary", "plum\n\0\0");
    scratch.file("one-nul", format!("plum\n{}\0", "x\n".repeat(100_000)));
    scratch.file(".ignore", "*");
    scratch.link("link.py", "a.py");
    scratch.fifo("pipe");
    let a = "a.py:2:plumplum";
    let b = ".h/b.ts:1:plum";
    let c = "src/c.ts:1:plum";
    let nul = "one-nul:1:plum";
    for (root, pattern, glob, expected) in [
        ("", "plum", None, vec![b, a, nul, c]),
        ("", "plum", Some(""), vec![b, a, nul, c]),
        ("", "plum", Some("*.{py,ts}"), vec![b, a, c]),
        ("", "plum", Some("**/*.ts"), vec![c]),
        ("", ".*", None, vec!["a.py:3:(.*)"]),
        ("src", "", None, vec![c, "src/c.ts:2:"]),
        ("src/.git", "plum", None, vec!["src/.git/d:1:plum"]),
        ("a.py", "plum", Some("*.py"), vec![a]),
        ("a.py", "plum", Some("*.ts"), vec![]),
        ("link.py", "Plum", None, vec!["link.py:1:Plum"]),
    ] {
        let found = search(&scratch, root, pattern, glob, None);
        assert_eq!(found, (expected.join(" "), None), "{root} {pattern} {glob:?}");
    }
}

#[test]
fn a_result_is_truncated_only_if_one_more_match_exists() {
    let scratch = Scratch::new();
    scratch.file("a", "x\nx");
    scratch.file("b", "x");
    for (max_count, expected, truncation) in [
        (0, "", Some(Limit)),
        (1, "a:1:x", Some(Limit)),
        (2, "a:1:x a:2:x", Some(Limit)),
        (3, "a:1:x a:2:x b:1:x", None),
    ] {
        assert_eq!(search(&scratch, "", "x", None, Some(max_count)), (expected.into(), truncation));
    }
}

#[test]
fn a_search_that_fails_is_never_an_empty_success() {
    as_user(|| {
        let scratch = Scratch::new();
        scratch.file("open", "x");
        let grep = |name, pattern, glob| disk::grep(&scratch.path(name), pattern, glob, None);
        for closed in [scratch.dir("dir"), scratch.file("file", "y")] {
            chmod(&closed, 0o000);
            assert_eq!(search(&scratch, "", "x", None, None), ("open:1:x".into(), Some(Unreadable)));
            assert_fails(disk::grep(&closed, "x", None, None), PermissionDenied, "denied");
            chmod(&closed, 0o700);
        }
        scratch.fifo("pipe");
        let long = "x".repeat(5000);
        assert_fails(grep("pipe", "x", None), NotAFile, "pipe");
        assert_fails(grep("no", "x", None), NotFound, "not found");
        assert_fails(grep("", "a\nb", None), InvalidPattern, "span lines");
        assert_fails(grep("", &long, None), InvalidPattern, "4096");
        assert_fails(grep("", "x", Some("../*")), InvalidPattern, "..");
    });
}

#[test]
fn a_reply_is_bounded() {
    let scratch = Scratch::new();
    let path = scratch.file("many", ("x".repeat(999) + "\n").repeat(5000));
    let found = disk::grep(&path, "x", None, None).unwrap();
    assert_eq!(found.truncation, Some(Limit));
    assert!((1500..2100).contains(&found.items.len()));
    assert!(found.items.iter().zip(1..).all(|(each, line)| each.line == line));
}

#[test]
fn a_long_line_is_shown_around_its_match() {
    let scratch = Scratch::new();
    let filler = "漢".repeat(100_000);
    for line in [format!("plum{filler}"), format!("{filler}plum{filler}"), format!("{filler}plum")] {
        let found = disk::grep(&scratch.file("f", line), "plum", None, None).unwrap();
        let text = &found.items[0].text;
        assert!(text.contains("plum") && text.len() <= 65_536 && !text.contains('\u{fffd}'));
        assert_eq!(found.truncation, Some(Limit));
    }
}

#[test]
fn a_gigantic_line_ends_the_search_of_its_file_only() {
    let scratch = Scratch::new();
    scratch.file("a", format!("plum\n{}", "x".repeat(9 * MIB)));
    scratch.file("b", "x\n".repeat(50_000) + "plum");
    let expected = ("a:1:plum b:50001:plum".into(), Some(Unreadable));
    assert_eq!(search(&scratch, "", "plum", None, None), expected);
}
