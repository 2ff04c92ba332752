//! Making, moving and watching folders, what a listing shows, real pids, and a pause on request.

use std::time::Duration;

use berth_client::{ChangeKind, Command, EntryKind, ErrorKind, OutputMode, SandboxState, Watch};

use crate::support::*;

#[tokio::test]
async fn folders_are_made_and_moved() {
    let service = Service::start().await;
    let sandbox = service.sandbox("busybox").await;
    assert_eq!((sandbox.mkdir("a/b").await.unwrap(), sandbox.mkdir("a/b").await.unwrap()), (true, false));
    sh(&sandbox, "echo plum > a/b/file; ln -s b/file a/link").await;
    assert_fails(sandbox.mkdir("a/b/file").await, ErrorKind::NotADirectory, "file");
    assert_fails(sandbox.mkdir("/etc/new").await, ErrorKind::FilePermissionDenied, "");
    assert_fails(sandbox.rename("missing", "new/place").await, ErrorKind::FileNotFound, "missing");
    assert!(sandbox.rename("a", "a/b/c").await.is_err());

    // These two folders are on different mounts, where the kernel moves nothing.
    sandbox.rename("a", "/tmp/new/a").await.unwrap();
    assert_eq!(sh(&sandbox, "cat /tmp/new/a/link; ls").await, "plum\n");
    let link = sandbox.lstat("/tmp/new/a/link").await.unwrap();
    assert_eq!((link.kind, link.link_target.as_deref()), (EntryKind::Symlink, Some("b/file")));
    assert_eq!(link.owner.as_deref(), Some(sh(&sandbox, "id -un").await.trim()));
    assert_eq!(sandbox.ls("/tmp/new/a").await.unwrap().items[1], link);
}

async fn until_seen(watch: &mut Watch, path: &str, kind: ChangeKind) {
    until(&format!("{path} is {kind}"), async || {
        let changes = watch.read(Duration::from_secs(5)).await.unwrap();
        changes.items.iter().any(|change| change.path == path && change.kind == kind)
    })
    .await;
}

#[tokio::test]
async fn a_watch_follows_new_folders_and_is_bounded() {
    let mut service = Service::start().await;
    let sandbox = service.sandbox("busybox").await;
    let mut watch = sandbox.watch("", true).await.unwrap();
    sh(&sandbox, "mkdir -p a/b; touch a/b/quick").await;
    until_seen(&mut watch, "a/b/quick", ChangeKind::Created).await;
    sandbox.write("a/b/quick", "text").await.unwrap();
    service.restart().await;
    until_seen(&mut watch, "a/b/quick", ChangeKind::Written).await;
    sh(&sandbox, "mv a c; rm c/b/quick").await;
    until_seen(&mut watch, "c/b/quick", ChangeKind::Removed).await;

    sh(&sandbox, "seq 6000 | xargs touch").await;
    until("changes were dropped", async || watch.read(Duration::ZERO).await.unwrap().missed).await;
    sandbox.stop().await.unwrap();
    assert_fails(watch.read(Duration::ZERO).await, ErrorKind::WatchNotFound, "");
    assert_fails(sandbox.watch("missing", false).await, ErrorKind::FileNotFound, "");
}

#[tokio::test]
async fn a_pause_freezes_a_running_command_whose_pid_is_real() {
    let service = Service::start().await;
    let sandbox = service.sandbox("busybox").await;
    let command = Command::shell("echo $$ > own; mv own pid; exec sleep 600");
    let process = sandbox.start(command, OutputMode::Detached).await.unwrap();
    until_exists(&sandbox, "pid").await;
    let listed =
        async || sandbox.processes().await.unwrap().into_iter().find(|each| each.id == process.id()).unwrap();
    assert_eq!(format!("{}\n", listed().await.pid.unwrap()), sh(&sandbox, "cat pid").await);

    for _ in 0..2 {
        assert_eq!(sandbox.pause().await.unwrap().state, SandboxState::Paused);
    }
    assert_eq!(count_processes(&sandbox, "sleep").await, 1);
    assert_eq!((listed().await.outcome, state(&sandbox).await), (None, SandboxState::Running));
}
