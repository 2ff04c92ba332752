//! A sandbox that has lost its storage says so, until it is restored or reset.

use std::{
    fs,
    os::unix::fs::FileExt,
    path::PathBuf,
    time::{Duration, Instant},
};

use berth_client::{Cause, Client, Command, End, ErrorKind, EventQuery, OutputMode, Sandbox, SandboxState};
use sha2::{Digest, Sha256};

use crate::support::{engine::*, *};

const SMALL: &str = "[templates.default]\nimage = 'berth-test-busybox'\nmemory = '64MiB'\ndisk = '16MiB'\n";

async fn service_with(disk_limit: &str) -> Service {
    Service::with(&format!("disk_limit = '{disk_limit}'\n{SMALL}")).await
}

fn tally() -> Command {
    Command::shell("echo ran >> tally").id("only-once")
}

async fn assert_lost(sandbox: &Sandbox) {
    assert_fails(sandbox.run(Command::shell("true")).await, ErrorKind::StorageLost, "berth snapshot restore");
    assert_fails(sandbox.ls("").await, ErrorKind::StorageLost, "berth reset");
    assert_fails(sandbox.snapshot("").await, ErrorKind::StorageLost, "lost its storage");
    let info = sandbox.info().await.unwrap();
    assert_eq!((info.state, info.storage_lost), (SandboxState::Stopped, true));
}

async fn count_events(client: &Client, cause: Cause) -> usize {
    let (mut events, mut count) = (client.events(EventQuery::new().stored_only()).await.unwrap(), 0);
    while let Some(event) = events.next().await.unwrap() {
        count += usize::from(event.cause == cause);
    }
    count
}

/// The folder in which Docker keeps one of the sandbox's volumes.
async fn volume_folder(sandbox: &Sandbox, part: &str) -> PathBuf {
    let name = format!("berth-{}-{part}", sandbox.info().await.unwrap().unit);
    PathBuf::from(inspect(&name)["Mountpoint"].as_str().unwrap()).parent().unwrap().into()
}

#[tokio::test]
async fn removed_volumes_are_reported_until_a_reset_and_no_id_runs_again() {
    for disk_limit in ["auto", "watched"] {
        let mut service = service_with(disk_limit).await;
        let (client, sandbox) = (service.client(), service.sandbox("default").await);
        assert_eq!(sandbox.run(tally()).await.unwrap().exit_code(), Some(0));
        assert!(!sandbox.reset().await.unwrap());
        assert_eq!(sh(&sandbox, "cat tally").await, "ran\n");

        service.remove_storage(&sandbox).await;
        let refused = Command::shell("echo new").id("refused");
        assert_fails(sandbox.run(refused.clone()).await, ErrorKind::StorageLost, "none of its volumes");
        service.restart().await;
        assert_lost(&client.sandbox("default").await.unwrap()).await;
        assert_eq!(count_events(&client, Cause::StorageLost).await, 1);

        assert!(sandbox.reset().await.unwrap());
        assert!(!sandbox.info().await.unwrap().storage_lost);
        assert_eq!(sandbox.run(tally()).await.unwrap().outcome.end, End::Lost);
        assert_eq!(sandbox.run(refused).await.unwrap().text(), "new\n");
        assert_eq!(sh(&sandbox, "ls").await, "");
        sandbox.destroy().await.unwrap();
        service.assert_leaves_nothing().await;
    }
}

#[tokio::test]
async fn a_loss_is_announced_though_nobody_calls() {
    let mut service = service_with("auto").await;
    let sandbox = service.sandbox("default").await;
    service.remove_storage(&sandbox).await;
    service.restart().await;
    until("there is an event", async || count_events(&service.client(), Cause::StorageLost).await == 1).await;
    assert!(sandbox.info().await.unwrap().storage_lost);
}

#[tokio::test]
async fn one_missing_volume_is_a_loss_and_so_are_emptied_ones() {
    let service = service_with("watched").await;
    let client = service.client();
    let (partial, emptied) =
        (client.sandbox("partial").await.unwrap(), client.sandbox("emptied").await.unwrap());
    for sandbox in [&partial, &emptied] {
        sh(sandbox, "echo kept > f; echo kept > ~/f").await;
        sandbox.stop().await.unwrap();
    }
    docker(&["rm", &container_of(&partial)]);
    docker(&["volume", "rm", &format!("berth-{}-workspace", partial.id())]);
    assert_lost(&partial).await;

    for part in ["workspace", "home", "private"] {
        let folder = volume_folder(&emptied, part).await.join("_data");
        fs::remove_dir_all(&folder).and_then(|()| fs::create_dir(&folder)).unwrap();
    }
    assert_lost(&emptied).await;
}

#[tokio::test]
async fn storage_that_comes_back_is_used_and_never_reset() {
    let service = service_with("hard").await;
    let sandbox = service.sandbox("default").await;
    sandbox.write("f", "kept").await.unwrap();
    sandbox.stop().await.unwrap();
    let image = service.disk_of(&sandbox.info().await.unwrap().unit);
    fs::rename(&image, image.with_extension("away")).unwrap();
    assert_lost(&sandbox).await;
    fs::rename(image.with_extension("away"), &image).unwrap();
    assert!(!sandbox.reset().await.unwrap());
    assert_eq!(sh(&sandbox, "cat f").await, "kept");
    assert!(!sandbox.info().await.unwrap().storage_lost);
}

#[tokio::test]
async fn a_restore_needs_no_old_disk() {
    let service = service_with("hard").await;
    let sandbox = service.sandbox("default").await;
    sandbox.run(tally()).await.unwrap();
    let snapshot = sandbox.snapshot("").await.unwrap();
    for is_noticed_first in [true, false] {
        sandbox.stop().await.unwrap();
        let unit = sandbox.info().await.unwrap().unit;
        until("the disk is detached", async || loop_devices(&unit) == 0).await;
        let image = fs::File::options().write(true).open(service.disk_of(&unit)).unwrap();
        image.write_all_at(&vec![0; 1 << 20], 0).unwrap();
        if is_noticed_first {
            assert_fails(sandbox.ls("").await, ErrorKind::StorageLost, "damaged");
        }
        sandbox.restore(&snapshot.id).await.unwrap();
        assert_eq!(sandbox.run(tally()).await.unwrap().outcome.end, End::Lost);
        assert_eq!(sh(&sandbox, "cat tally").await, "ran\n");
        assert_eq!(volumes_of(&unit), Vec::<String>::new());
    }
}

/// A copy of a hard disk's image holds what a power loss would leave: nothing that was only in memory.
#[tokio::test]
async fn a_command_that_a_power_loss_cuts_does_not_run_again() {
    let service = service_with("hard").await;
    let sandbox = service.sandbox("default").await;
    let image = service.disk_of(&sandbox.info().await.unwrap().unit);
    sh(&sandbox, "sync -f .").await;
    let command = Command::shell("sleep 600").id("cut");
    sandbox.start(command.clone(), OutputMode::Detached).await.unwrap();
    // The ledger holds the start of this digest. Left alone, the kernel would write it after 30 seconds.
    let digest = Sha256::digest(b"\x07\0\0\0\0\0\0\0process\x03\0\0\0\0\0\0\0cut");
    let (began, mut left) = (Instant::now(), Vec::new());
    until("the id is on the disk", async || {
        assert!(began.elapsed() < Duration::from_secs(25), "the guest did not sync the id");
        left = fs::read(&image).unwrap();
        left.chunks(64).any(|record| record[8..24] == digest[..16])
    })
    .await;

    sandbox.stop().await.unwrap();
    until("the disk is detached", async || loop_devices(sandbox.id()) == 0).await;
    fs::write(&image, left).unwrap();
    assert_eq!(sandbox.run(command).await.unwrap().outcome.end, End::Lost);
}
