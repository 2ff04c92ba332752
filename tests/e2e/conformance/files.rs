//! File operations in real containers. The rules themselves are tested in `files/`.

use std::time::{Duration, SystemTime};

use berth_client::{Content, EntryKind, ErrorKind, Grep, Sandbox};

use crate::support::*;

async fn text(sandbox: &Sandbox, path: &str) -> String {
    String::from_utf8(sandbox.download(path).await.unwrap().bytes().await.unwrap()).unwrap()
}

#[tokio::test]
async fn every_operation_works_in_busybox() {
    let service = Service::start().await;
    let sandbox = service.sandbox("busybox").await;
    assert_ne!(run(&sandbox, "which python3 bash rg").await.exit_code(), Some(0));
    sandbox.write("fruit/list.txt", "apple\nplum\npear\n").await.unwrap();
    sandbox.write("/workspace/.hidden.png", vec![0x89, b'P']).await.unwrap();

    let found = sandbox.grep(Grep::new("plum")).await.unwrap();
    let matches: Vec<_> =
        found.items.iter().map(|found| (found.path.as_str(), found.line, found.text.as_str())).collect();
    assert_eq!((matches, found.truncation), (vec![("/workspace/fruit/list.txt", 2, "plum")], None));
    assert_fails(sandbox.grep(Grep::new("plum").path("nowhere")).await, ErrorKind::FileNotFound, "nowhere");
    assert!(sandbox.grep(Grep::new("p").glob("*.{txt,md}").max_count(2)).await.unwrap().truncation.is_some());

    let listed: Vec<_> =
        sandbox.ls("").await.unwrap().items.into_iter().map(|entry| (entry.path, entry.kind)).collect();
    assert_eq!(
        listed,
        [
            ("/workspace/.hidden.png".into(), EntryKind::File),
            ("/workspace/fruit".into(), EntryKind::Directory)
        ]
    );
    assert_eq!(sandbox.glob("*.txt", None).await.unwrap().items[0].path, "/workspace/fruit/list.txt");

    assert_eq!(sandbox.edit("fruit/list.txt", "p", "P", true).await.unwrap(), 4);
    let Content::Text(page) = sandbox.read("fruit/list.txt", 1, 1).await.unwrap() else { panic!() };
    assert_eq!(
        (page.text.as_str(), page.start_line, page.next_offset, page.total_lines),
        ("Plum", 2, Some(2), Some(3))
    );
    assert_eq!(sandbox.read(".hidden.png", 0, 1).await.unwrap(), Content::Binary(vec![0x89, b'P'].into()));

    assert_fails(sandbox.edit("fruit/list.txt", "P", "p", false).await, ErrorKind::ManyMatches, "multiple");
    assert_fails(sandbox.edit("fruit/list.txt", "fig", "p", false).await, ErrorKind::NoMatch, "not found");
    assert_fails(sandbox.read("fruit", 0, 1).await, ErrorKind::IsADirectory, "fruit");
    assert_fails(sandbox.ls("fruit/list.txt").await, ErrorKind::NotADirectory, "list.txt");
    sandbox.delete("fruit").await.unwrap();
    assert_fails(sandbox.delete("fruit").await, ErrorKind::FileNotFound, "fruit");
}

#[tokio::test]
async fn changes_keep_line_ends_and_modes() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    sandbox.write("crlf", "k=1\r\nm=2\r\n").await.unwrap();
    sandbox.edit("crlf", "k=1\nm=2", "k=3\nm=4", false).await.unwrap();
    assert_eq!(text(&sandbox, "crlf").await, "k=3\r\nm=4\r\n");

    for change in ["write", "edit", "upload"] {
        sh(&sandbox, "echo 'echo old' > script; chmod 755 script; touch -d 2001-01-01 script").await;
        match change {
            "write" => sandbox.write("script", "echo new\n").await.unwrap(),
            "edit" => _ = sandbox.edit("script", "old", "new", false).await.unwrap(),
            _ => _ = sandbox.upload("script", None, &b"echo new\n"[..]).await.unwrap(),
        }
        let entry = sandbox.stat("script").await.unwrap();
        assert_eq!(entry.mode, 0o755, "{change}");
        assert!(entry.modified.unwrap() > SystemTime::now() - Duration::from_secs(3600), "{change}");
        assert_eq!(sh(&sandbox, "./script").await, "new\n");
    }
}

#[tokio::test]
async fn edits_to_one_file_take_turns() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    sh(&sandbox, "ln -s colours alias").await;
    for _ in 0..50 {
        sandbox.write("colours", "red blue").await.unwrap();
        tokio::try_join!(
            sandbox.edit("colours", "red", "R", false),
            sandbox.edit("/workspace/alias", "blue", "B", false)
        )
        .unwrap();
        assert_eq!(text(&sandbox, "colours").await, "R B");
    }
}

#[tokio::test]
async fn paths_mean_what_they_mean_to_the_shell_and_are_never_run() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    sandbox.upload("/workspace/Q1 report;touch SIDE/a.txt", None, &b"x"[..]).await.unwrap();
    assert_eq!(
        sh(&sandbox, "find . -mindepth 1").await,
        "./Q1 report;touch SIDE\n./Q1 report;touch SIDE/a.txt\n"
    );

    for (path, in_shell) in
        [("plain", "plain"), ("../tmp/up", "/tmp/up"), ("~/home", "~/home"), ("$(id) 漢\n'", "*漢*")]
    {
        sandbox.write(path, path).await.unwrap();
        assert_eq!(sh(&sandbox, &format!("cat {in_shell}")).await, path);
    }
    for outside in ["/report.md", "/etc/passwd", "/new/folder/file", "/proc/x", "/dev/x", "/home/x"] {
        assert_has(&sandbox.write(outside, "x").await.unwrap_err().to_string(), "/workspace");
    }
    assert_has(&sandbox.delete("/etc/passwd").await.unwrap_err().to_string(), "/workspace");
}

#[tokio::test]
async fn no_special_file_hangs_or_floods_a_call() {
    let service = Service::start().await;
    let sandbox = service.sandbox("small").await;
    sh(&sandbox, "mkfifo pipe; ln -s /dev/zero zero; ln -s loop loop; truncate -s 60M sparse; echo plum > plain; sleep 500 & ln -s /proc/$!/pagemap map").await;
    for path in ["pipe", "zero", "/dev/urandom"] {
        assert_fails(sandbox.read(path, 0, 1).await, ErrorKind::NotAFile, "");
        assert_fails(sandbox.download(path).await, ErrorKind::NotAFile, "");
        assert_fails(sandbox.write(path, "x").await, ErrorKind::NotAFile, "");
        assert_fails(sandbox.edit(path, "x", "y", false).await, ErrorKind::NotAFile, "");
        assert!(sandbox.grep(Grep::new("x").path(path)).await.is_err());
    }
    assert_fails(sandbox.read("loop", 0, 1).await, ErrorKind::InvalidPath, "loop");
    // gVisor has no such endless file.
    if !host::is_gvisor() {
        assert_fails(sandbox.download("map").await, ErrorKind::TooLarge, "no fixed size");
    }
    assert_fails(sandbox.edit("sparse", "x", "y", false).await, ErrorKind::TooLarge, "sparse");
    assert_fails(sandbox.read("sparse", 0, 1).await, ErrorKind::TooLarge, "Binary file");
    assert_eq!(sandbox.grep(Grep::new("plum")).await.unwrap().items.len(), 1);
    assert_has(&text(&sandbox, "/proc/meminfo").await, "MemTotal");
    // In a small image, so that only the kernel's trees could use up the search's time.
    let sandbox = service.sandbox("busybox").await;
    sandbox.write("plain", "").await.unwrap();
    assert!(
        sandbox
            .glob("plain", Some("/"))
            .await
            .unwrap()
            .items
            .iter()
            .any(|entry| entry.path == "/workspace/plain")
    );
}

#[tokio::test]
async fn the_largest_edit_fits_in_a_small_sandbox() {
    let service = Service::start().await;
    let sandbox = service.sandbox("small").await;
    let old = "0123456789abcde\n".repeat((1 << 20) - 1);
    sandbox.write("history", old.clone()).await.unwrap();
    assert_eq!(sandbox.edit("history", &old, &format!("{old}more"), false).await.unwrap(), 1);
    assert_eq!(sh(&sandbox, "tail -c 6 history").await, "e\nmore");
    assert_eq!(service.log().matches(": running").count(), 1);
}
