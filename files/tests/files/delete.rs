use std::path::Path;

use berth_files::ErrorKind::*;
use berth_files::{Truncation, disk, tree};

use crate::support::*;

#[test]
fn delete_removes_files_links_and_trees_but_no_link_target() {
    let scratch = Scratch::new();
    let kept = scratch.file("kept/file", "kept");
    scratch.file("tree/a/b/.c", "");
    scratch.link("tree/a/out", "../../kept");
    scratch.fifo("tree/pipe");
    for path in [
        scratch.file("file", ""),
        scratch.link("link", "kept"),
        scratch.link("broken", "nowhere"),
        scratch.dir("empty"),
        scratch.path("tree"),
    ] {
        disk::delete(&path).unwrap();
    }
    assert_eq!(scratch.names(), ["kept"]);
    assert_eq!(text(&kept), "kept");
}

#[test]
fn failures() {
    as_user(|| {
        let scratch = Scratch::new();
        let file = scratch.file("tree/closed/file", "");
        let closed: &Path = file.parent().unwrap();
        assert_fails(disk::delete(&scratch.path("no")), NotFound, "no' not found");
        assert_fails(disk::delete(&scratch.path("tree/closed/file/")), NotADirectory, "file");
        chmod(closed, 0o555);
        assert_fails(disk::delete(&scratch.path("tree")), PermissionDenied, "tree");
        assert!(file.exists());
        chmod(closed, 0o755);
    });
}

#[test]
fn a_tree_deeper_than_any_path_is_searched_and_removed_on_a_small_stack() {
    let scratch = Scratch::new();
    let top = scratch.nest(5000);
    let test = || {
        let found = disk::glob(&top, "*.py").unwrap();
        assert_eq!(found.truncation, Some(Truncation::Unreadable));
        assert_fails(tree::pack(&top, std::io::sink()), InvalidPath, "too long");
        disk::delete(&top).unwrap();
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new().stack_size(256 * 1024).spawn_scoped(scope, test).unwrap();
    });
    assert!(scratch.names().is_empty());
}
