use berth_files::ErrorKind::*;
use berth_files::{Glob, Truncation, disk};

use crate::support::*;

fn find(scratch: &Scratch, root: &str, pattern: &str) -> (Vec<String>, Option<Truncation>) {
    let found = disk::glob(&scratch.path(root), pattern).unwrap();
    let paths = found.items.iter().map(|entry| scratch.relative(&entry.path).to_owned());
    (paths.collect(), found.truncation)
}

#[test]
fn patterns_over_a_tree() {
    let files = [".env", ".git/h.py", "a.py", "src.py", "src/.h.py", "src/b.py", "src/x/c.ts"];
    let scratch = Scratch::new();
    for file in files {
        scratch.file(file, "");
    }
    for (pattern, expected) in [
        ("*.py", ".git/h.py a.py src.py src/b.py"),
        ("**/*.py", "a.py src.py src/b.py"),
        ("src/*.py", "src/b.py"),
        ("./src//*.py", "src/b.py"),
        ("/*.py", "a.py src.py"),
        ("*", ".git/h.py a.py src.py src/b.py src/x/c.ts"),
        (".*", ".env src/.h.py"),
        ("**/.*", ".env src/.h.py"),
        (".git/*", ".git/h.py"),
        ("*/*.py", "src/b.py"),
        ("src/**", "src/b.py src/x/c.ts"),
        ("a.py/**", ""),
        ("src/", ""),
        ("src", ""),
        ("", ""),
        ("{a.py,src/**/*.ts}", "a.py src/x/c.ts"),
    ] {
        let expected: Vec<_> = expected.split_whitespace().collect();
        assert_eq!(find(&scratch, "", pattern).0, expected, "{pattern}");
        let glob = Glob::new(pattern).unwrap();
        let matching: Vec<_> = files.into_iter().filter(|file| glob.matches(file)).collect();
        assert_eq!(matching, expected, "{pattern}");
    }
}

#[test]
fn wildcards_and_braces() {
    for (pattern, yes, no) in [
        ("?", "漢", "ab"),
        ("a", "a", "A"),
        ("[a-c]", "b", "d"),
        ("[α-γ]", "β", "δ"),
        ("[!a]", "b", "a"),
        ("[^a]x", "bx", ".x"),
        ("[]-]", "]", "a"),
        ("[a", "[a", "a"),
        (r"\*", "*", "a"),
        ("a**b", "axyb", "a/b"),
        ("{a,b{c,d}}", "bd", "b"),
        ("a{,b}", "a", "b"),
        ("{a}", "{a}", "a"),
        ("{a,b", "{a,b", "a"),
        ("{x{a,b}", "{xb", "xb"),
        (r"\{a,b}", "{a,b}", "a"),
    ] {
        let glob = Glob::new(pattern).unwrap();
        assert!(glob.matches(yes) && !glob.matches(no), "{pattern}");
    }
}

#[test]
fn bad_patterns_are_refused_and_awkward_ones_are_quick() {
    let digits = "{0,1,2,3,4,5,6,7,8,9}".repeat(3);
    assert!(Glob::new(&digits).unwrap().matches("907"));
    for pattern in ["../*", "a/{b,..}/c", &(digits + "{a,b}"), &"{a,b}".repeat(800), &"a".repeat(5000)] {
        assert_fails(Glob::new(pattern), InvalidPattern, "Pattern");
    }
    assert!(!Glob::new(&("*a".repeat(100) + "b")).unwrap().matches(&"a".repeat(255)));
    assert!(!Glob::new(&("**/a/".repeat(100) + "b")).unwrap().matches(&"a/".repeat(255)));
}

#[test]
fn only_files_and_links_to_files_inside_the_root_are_found() {
    let scratch = Scratch::new();
    scratch.file("outside", "");
    scratch.file("root/dir/file", "");
    scratch.link("root/to-file", "dir/file");
    scratch.link("root/to-dir", "dir");
    scratch.link("root/to-outside", "../outside");
    scratch.link("root/loop", "loop");
    scratch.fifo("root/pipe");
    scratch.file("root/.gitignore", "*");
    scratch.link("alias", "root");
    assert_eq!(find(&scratch, "alias", "*").0, ["alias/dir/file", "alias/to-file"]);
}

#[test]
fn an_unreadable_subtree_is_flagged_and_an_unusable_root_is_an_error() {
    as_user(|| {
        let scratch = Scratch::new();
        let closed = scratch.dir("closed");
        let file = scratch.file("open/a", "");
        chmod(&closed, 0o000);
        let paths = vec!["open/a".to_owned()];
        assert_eq!(find(&scratch, "", "*"), (paths.clone(), Some(Truncation::Unreadable)));
        assert_eq!(find(&scratch, "", "open/*"), (paths, None));
        assert_fails(disk::glob(&closed, "*"), PermissionDenied, "closed");
        assert_fails(disk::glob(&file, "*"), NotADirectory, "open/a");
        assert_fails(disk::glob(&scratch.path("no"), "*"), NotFound, "not found");
        chmod(&closed, 0o700);
    });
}

#[test]
fn the_first_ten_thousand_are_returned() {
    let names = || (0..10_000).map(|index| format!("{index:05}"));
    let scratch = Scratch::new();
    scratch.crowd(names());
    assert_eq!(find(&scratch, "", "*"), (names().collect(), None));
    assert!(!disk::ls(scratch.root()).unwrap().truncated);
    scratch.file("one-more", "");
    assert_eq!(find(&scratch, "", "*"), (names().collect(), Some(Truncation::Limit)));
    assert!(disk::ls(scratch.root()).unwrap().truncated);
}

#[test]
fn a_search_of_the_root_skips_the_kernel_trees() {
    assert_eq!(disk::glob("/".as_ref(), "proc/version").unwrap().items, []);
    assert_eq!(disk::glob("/proc".as_ref(), "/version").unwrap().items.len(), 1);
}
