//! What forks and snapshots share, as blocks of a disk or as chunks, and that none harms another.

use std::fs;

use berth_client::{Acquire, Command, DiskLimit, ErrorKind, OutputMode};

use crate::support::{disks::bytes_below, engine::*, *};

const MIB: u64 = 1 << 20;
const SMALL: &str = "[templates.default]\nimage = 'berth-test-busybox'\nmemory = '128MiB'\ndisk = '256MiB'\n";

#[tokio::test]
async fn one_call_forks_many_and_they_outlive_their_original() {
    let service = Service::with(SMALL).await;
    let (client, ada) = (service.client(), service.sandbox("default").await);
    let once = Command::shell("echo ran >> tally").id("once");
    ada.run(once.clone()).await.unwrap();
    sh(&ada, "head -c 40m /dev/urandom > big; md5sum big > sum; touch /tmp/own /var/tmp/own; sync").await;
    let before = bytes_below(&service.pool_folder());

    let copies = ada.fork_many(["a", "b", "c"]).await.unwrap();
    assert_eq!(Vec::from_iter(copies.iter().map(|copy| copy.key())), ["a", "b", "c"]);
    assert_eq!(
        ada.info().await.unwrap().shares_blocks,
        host::disk_limit() == DiskLimit::Hard && !service.has_stores()
    );
    assert!(bytes_below(&service.pool_folder()) < before + 30 * MIB);
    assert_fails(ada.fork_many(["d", "b", "e"]).await, ErrorKind::SandboxExists, "\"b\"");
    assert_fails(ada.fork_many(["d", "d"]).await, ErrorKind::InvalidArgument, "twice");
    assert_fails(ada.fork_many((0..257).map(|key| key.to_string())).await, ErrorKind::TooLarge, "256");
    assert_eq!(client.list().await.unwrap().len(), 4);

    sh(&copies[0], "echo changed > big").await;
    ada.destroy().await.unwrap();
    copies[1].stop().await.unwrap();
    for copy in &copies[1..] {
        // An id that the original has used is new to a copy.
        copy.run(once.clone()).await.unwrap();
        assert_eq!(
            sh(copy, "md5sum -c sum; cat tally; find /tmp /var/tmp -type f").await,
            "big: OK\nran\nran\n"
        );
    }
    for copy in copies {
        copy.destroy().await.unwrap();
    }
    if host::disk_limit() == DiskLimit::Hard {
        until("the room is back", async || bytes_below(&service.pool_folder()) < before - 30 * MIB).await;
    }
}

/// `BERTH_TEST_FORKS` chooses a longer run.
#[tokio::test]
async fn a_fork_holds_one_instant_of_a_database_that_is_being_written() {
    for policy in ["auto", "watched"] {
        fork_a_busy_database(Service::with(&format!("disk_limit = '{policy}'")).await).await;
    }
}

async fn fork_a_busy_database(service: Service) {
    let sandbox = service.sandbox("default").await;
    // With no sync, only a true instant leaves the database and its journal in step.
    let writer = "import os, sqlite3\ndatabase = sqlite3.connect('db')\n\
        database.executescript('PRAGMA synchronous = OFF; CREATE TABLE t (n INTEGER PRIMARY KEY, data); CREATE INDEX i ON t (data)')\n\
        open('ready', 'w')\n\
        while True:\n database.executemany('REPLACE INTO t VALUES (abs(random()) % 5000, ?)', [[os.urandom(900)] for _ in range(200)])\n \
        database.commit()";
    sandbox.start(Command::argv(["python", "-c", writer]), OutputMode::Detached).await.unwrap();
    until_exists(&sandbox, "ready").await;
    let check = "python -c \"import sqlite3; print(*sqlite3.connect('db').execute('PRAGMA integrity_check').fetchone())\"";
    for _ in 0..std::env::var("BERTH_TEST_FORKS").map_or(4, |count| count.parse().unwrap()) {
        let copy = sandbox.fork("copy").await.unwrap();
        assert_eq!(sh(&copy, check).await, "ok\n");
        copy.destroy().await.unwrap();
    }
    let version = "od -An -j24 -N4 db";
    let before = sh(&sandbox, version).await;
    until("the writer goes on", async || sh(&sandbox, version).await != before).await;
}

#[tokio::test]
async fn a_further_snapshot_stores_only_what_is_new_and_is_charged_once_the_first_has_gone() {
    for policy in ["auto", "watched"] {
        let service = Service::with(&format!("disk_limit = '{policy}'\n{SMALL}")).await;
        let (client, sandbox) = (service.client(), service.sandbox("default").await);
        sh(&sandbox, "head -c 24m /dev/urandom > big; md5sum big > sum").await;
        let first = sandbox.snapshot("").await.unwrap();
        sh(&sandbox, "echo small > change").await;
        sandbox.stop().await.unwrap();
        let second = sandbox.snapshot("").await.unwrap();
        assert!(first.stored_bytes > 24 * MIB && second.stored_bytes < 5 * MIB, "{first:?} {second:?}");
        assert_eq!(client.usage().await.unwrap().snapshot_bytes, first.stored_bytes + second.stored_bytes);

        client.delete_snapshot(&first.id).await.unwrap();
        assert!((24 * MIB..30 * MIB).contains(&client.usage().await.unwrap().snapshot_bytes));
        service.berth(&["snapshot", "export", &second.id, "second.tar"]).await.ok();
        let described = client.snapshot(&second.id).await.unwrap();
        let tar = fs::read(service.path("second.tar")).unwrap();
        assert_eq!((described.size, described.sha256), (tar.len() as u64, sha256(&tar)));

        // Another tenant shares nothing, and the same tenant everything.
        let other = service.tenant("other").await;
        let imported = other.import_snapshot("", "", &tar[..]).await.unwrap();
        let again = other.import_snapshot("", "", &tar[..]).await.unwrap();
        assert!(imported.stored_bytes > 24 * MIB && again.stored_bytes < MIB / 64, "{imported:?} {again:?}");
        other.delete_snapshot(&imported.id).await.unwrap();
        for (client, id) in [(&client, &second.id), (&other, &again.id)] {
            let restored = client.acquire(Acquire::new("restored").snapshot(id)).await.unwrap();
            assert_eq!(sh(&restored, "md5sum -c sum; cat change").await, "big: OK\nsmall\n");
            client.delete_snapshot(id).await.unwrap();
        }
        assert_eq!((service.snapshot_files(), service.chunk_files()), (0, 0));
    }
}

#[tokio::test]
async fn a_fork_whose_caller_hangs_up_still_makes_all_its_copies() {
    let service = Service::with(SMALL).await;
    let client = service.client();
    client.sandbox("ada").await.unwrap();
    let mut fork = service.command(&["fork", "ada", "1", "2", "3", "4", "5", "6"]).spawn().unwrap();
    until("a copy is begun", async || client.list().await.unwrap().len() > 1).await;
    fork.kill().await.unwrap();
    until("all are made", async || client.get("6").await.is_ok()).await;
}

#[tokio::test]
async fn a_prune_takes_no_disk() {
    let service = Service::with(SMALL).await;
    let sandbox = service.sandbox("default").await;
    sandbox.write("f", "kept").await.unwrap();
    sandbox.stop().await.unwrap();
    prune(sandbox.id());
    match host::disk_limit() {
        DiskLimit::Hard => assert_eq!(sh(&sandbox, "cat f").await, "kept"),
        _ => assert_fails(sandbox.ls("").await, ErrorKind::StorageLost, "none of its volumes"),
    }
}

#[tokio::test]
async fn a_fork_and_a_wake_take_a_warm_container_where_its_disk_can_be_changed() {
    let mut service = Service::with(&format!("{SMALL}warm = 1")).await;
    let client = service.client();
    let next_warm = async || {
        until("the pool is full", async || client.templates().await.unwrap()[0].warm_ready == 1).await;
        service.made.running()
    };
    let can_change_disk = host::disk_limit() == DiskLimit::Hard && !host::is_gvisor();
    let ada = client.acquire(Acquire::new("ada").env("OWN", "ada's")).await.unwrap();
    sh(&ada, "head -c 8m /dev/urandom > big; md5sum big > sum; echo pear > ~/note").await;
    let survey = "md5sum -c sum; cat ~/note; echo $OWN; touch /tmp/new new";

    let warm = next_warm().await;
    let copy = ada.fork("copy").await.unwrap();
    assert_eq!(
        warm.contains(&container_of(&copy)),
        can_change_disk || host::disk_limit() == DiskLimit::Watched
    );
    assert_eq!(sh(&copy, survey).await, "big: OK\npear\nada's\n");

    let once = Command::shell("echo ran >> tally").id("once");
    copy.run(once.clone()).await.unwrap();
    copy.stop().await.unwrap();
    let warm = next_warm().await;
    copy.run(once).await.unwrap();
    let unit = copy.info().await.unwrap().unit;
    assert_eq!(
        (warm.contains(&format!("berth-{unit}")), unit != copy.id()),
        (can_change_disk, can_change_disk)
    );
    assert_told(
        &run(&copy, "head -c 300m /dev/zero > /tmp/full").await,
        berth_client::NoticeKind::DiskLimit,
        "256 MiB",
    );
    sandbox_outlives_its_service(&mut service, &copy, survey).await;
    until("the old units have gone", async || service.made.containers().len() == 2).await;
}

async fn sandbox_outlives_its_service(service: &mut Service, sandbox: &berth_client::Sandbox, survey: &str) {
    sandbox.delete("/tmp/full").await.unwrap();
    service.configure(SMALL);
    service.restart().await;
    for _ in 0..2 {
        assert_eq!(sh(sandbox, &format!("{survey}; cat tally")).await, "big: OK\npear\nada's\nran\n");
        sandbox.stop().await.unwrap();
    }
}
