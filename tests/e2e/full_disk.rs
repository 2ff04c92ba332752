//! A data folder whose disk fills up.

use berth_client::{AuditQuery, Command, ErrorKind, OutputMode};

use crate::support::{cli::finish, *};

const SANDBOXES: &str = "[templates.default]\nimage = 'berth-test-busybox'\n";

#[tokio::test]
async fn snapshots_stop_before_the_disk_is_full_and_the_doctor_warns_first() {
    // With a watched limit, snapshots are stored in the data folder.
    let (mut service, disk) = Service::on_small_disk(&format!("disk_limit = 'watched'\n{SANDBOXES}"), 64);
    service.launch().await;
    let client = service.client();
    let sandbox = client.sandbox("ada").await.unwrap();
    assert_has(&service.berth(&["doctor", "--quick"]).await.ok(), "ok    the disk of the data folder");

    let mut saved = Vec::new();
    let mut warned_at = None;
    let refusal = loop {
        sandbox.write("f", Seeded(saved.len() as u64).bytes(2 << 20)).await.unwrap();
        match sandbox.snapshot("").await {
            Ok(snapshot) => saved.push(snapshot),
            refused => break refused,
        }
        if service.berth(&["doctor", "--quick"]).await.ok().contains("warn  the disk of the data folder") {
            warned_at.get_or_insert(saved.len());
        }
    };
    assert_fails(refusal, ErrorKind::DataFolderFull, "in reserve; delete snapshots");
    assert!(warned_at.unwrap() < saved.len());
    assert!(disk.free_bytes() > 8 << 20);
    assert_eq!(service.snapshot_files(), 2 * saved.len());
    assert_eq!(sh(&sandbox, "echo still").await, "still\n");

    for snapshot in &saved[..3] {
        client.delete_snapshot(&snapshot.id).await.unwrap();
    }
    sandbox.snapshot("").await.unwrap();
}

#[tokio::test]
async fn whatever_frees_room_works_on_a_disk_that_another_program_keeps_full() {
    let (mut service, disk) = Service::on_small_disk(SANDBOXES, 64);
    service.launch().await;
    let client = service.client();
    let (ada, bob) = (client.sandbox("ada").await.unwrap(), client.sandbox("bob").await.unwrap());
    let carol = client.sandbox("carol").await.unwrap();
    service.tenant("acme").await.sandbox("dan").await.unwrap();
    ada.write("kept", "kept").await.unwrap();
    let (kept, doomed) = (ada.snapshot("").await.unwrap(), ada.snapshot("").await.unwrap());
    let sleep = async || ada.start(Command::shell("sleep 600"), OutputMode::Detached).await.unwrap();
    let (first, second) = (sleep().await, sleep().await);

    disk.fill();
    assert_fails(ada.run(Command::shell("touch ran")).await, ErrorKind::DataFolderFull, "--data-dir");
    assert_fails(client.sandbox("eve").await, ErrorKind::DataFolderFull, "");
    assert_fails(ada.snapshot("").await, ErrorKind::DataFolderFull, "");
    first.cancel().await.unwrap();
    disk.fill();
    second.signal(9).await.unwrap();
    disk.fill();
    client.delete_snapshot(&doomed.id).await.unwrap();
    disk.fill();
    ada.stop().await.unwrap();

    service.kill();
    let doctor = ["doctor", "--quick", "--config", "berth.toml", "--data-dir", "data"];
    let found = finish(&mut cli::berth_in(service.folder(), &doctor)).await;
    assert_has(&found.stdout, "FAIL  the disk of the data folder");
    // The launch would free this file's block.
    std::fs::remove_file(service.path("data/url")).unwrap();
    disk.fill();
    service.launch().await;
    disk.fill();
    bob.destroy().await.unwrap();
    disk.fill();
    client.erase_user(carol.key()).await.unwrap();
    disk.fill();
    client.force_delete_tenant("acme").await.unwrap();
    assert!(service.terminate().await.success());
    disk.fill();
    service.launch().await;

    disk.free();
    assert_eq!(sh(&ada, "cat kept; ls").await, "keptkept\n");
    ada.restore(&kept.id).await.unwrap();
    assert_eq!(client.list().await.unwrap().len(), 1);
    let records = client.audit(&AuditQuery::new().all_tenants(), 1000, None).await.unwrap().records;
    let actions = ["process.cancel", "process.signal", "snapshot.delete", "sandbox.stop", "sandbox.destroy"];
    for action in actions.into_iter().chain(["user.erase", "tenant.delete"]) {
        assert!(records.iter().any(|record| record.action == action), "{action}");
    }
    let reserved = || std::fs::metadata(service.path("data/reserve")).unwrap().len();
    until("the reserve is whole again", async || reserved() == 4 << 20).await;
}
