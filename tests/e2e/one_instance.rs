//! Two services with different databases never act on the same containers.

use std::time::Duration;

use berth_client::{Acquire, ErrorKind, SandboxState};
use rustix::process::Signal;

use crate::support::{cli::finish, *};

const SMALL: &str =
    "reconcile_every = '300ms'\n[templates.default]\nimage = 'berth-test-busybox'\nmemory = '64MiB'\n";

/// A service with a copy of the data folder as it is now, not yet started.
fn copy_of(original: &Service) -> Service {
    let mut copy = original.replica();
    copy.use_identity(&copy.path("data"));
    let copied =
        std::process::Command::new("cp").arg("-a").args([original.path("data"), copy.path("data")]).status();
    assert!(copied.unwrap().success());
    copy
}

#[tokio::test]
async fn a_copy_of_the_data_folder_does_not_start_beside_the_original() {
    let service = Service::on_sqlite(SMALL).started().await;
    let copy = copy_of(&service);
    let later = service.sandbox("default").await;
    sh(&later, "sleep 600 &").await;
    finish(&mut copy.serve_command())
        .await
        .assert_fails(1, &["a different database is running", "another `instance`"]);
    assert_has(&sh(&later, "ps").await, "sleep 600");
}

#[tokio::test]
async fn a_service_with_another_postgres_database_does_not_start_either() {
    let service = Service::on_sqlite(SMALL).on_postgres().started().await;
    let mut stranger = service.replica();
    let elsewhere = stores::Stores::new();
    stranger.env.extend(elsewhere.env());
    finish(&mut stranger.serve_command()).await.assert_fails(1, &["a different database is running"]);
}

#[tokio::test]
async fn a_copy_takes_over_from_a_frozen_original_and_destroys_nothing_that_was_renewed() {
    let mut service = Service::on_sqlite(SMALL).started().await;
    let wish = Acquire::new("renewed").lifetime(Duration::from_secs(14));
    let renewed = service.client().acquire(wish).await.unwrap();
    let mut copy = copy_of(&service);
    renewed.renew(Some(Duration::from_hours(1))).await.unwrap();
    cli::signal(service.pid(), Signal::STOP);

    // The challenge outlasts the lifetime that the copy knows of.
    copy.launch().await;
    cli::signal(service.pid(), Signal::CONT);
    assert!(!service.exit().await.success());
    assert_has(&service.log(), "has taken over");
    let renewed = copy.client().get("renewed").await.unwrap();
    sh(&renewed, "true").await;
    assert_eq!(state(&renewed).await, SandboxState::Running);
}

#[tokio::test]
async fn a_copy_under_another_instance_name_leaves_the_originals_sandboxes_alone() {
    let mut service =
        Service::on_sqlite(&format!("snapshots = 'data/snapshots'\n{SMALL}warm = 1")).started().await;
    let keys = ["destroyed", "restored", "erased"];
    for key in keys {
        let sandbox = service.client().acquire(Acquire::new(key)).await.unwrap();
        sh(&sandbox, "echo before > f; sleep 600 &").await;
    }
    let snapshot = service.client().get("restored").await.unwrap().snapshot("").await.unwrap();
    until("the pool is full", async || service.made.containers().len() == keys.len() + 1).await;
    service.kill();
    let mut copy = copy_of(&service);
    let _old_name = copy.rename_instance();
    std::fs::remove_file(copy.path("data/snapshots/instance")).unwrap();
    service.launch().await;
    copy.launch().await;

    let restored = copy.client().get("restored").await.unwrap();
    assert_fails(restored.write("f", "copy").await, ErrorKind::StorageLost, service.instance());
    restored.restore(&snapshot.id).await.unwrap();
    assert_eq!(sh(&restored, "cat f; echo copy > f").await, "before\n");
    copy.client().get("destroyed").await.unwrap().destroy().await.unwrap();
    copy.berth(&["user", "erase", "erased"]).await.ok();
    let newcomer = copy.client().acquire(Acquire::new("newcomer")).await.unwrap();
    sh(&newcomer, "true").await;
    assert!(copy.terminate().await.success());

    for key in keys {
        let sandbox = service.client().get(key).await.unwrap();
        assert_eq!(sh(&sandbox, "cat f").await, "before\n");
        assert_has(&sh(&sandbox, "ps").await, "sleep 600");
    }
    assert_eq!(service.made.containers().len(), keys.len() + 1);
}

#[tokio::test]
async fn two_instances_never_share_a_place_for_snapshots() {
    let service = Service::on_sqlite(SMALL).on_postgres().started().await;
    let mut stranger = Service::on_sqlite(SMALL);
    stranger.env.extend(service.stores().env().into_iter().filter(|(name, _)| *name != "BERTH_DATABASE"));
    finish(&mut stranger.serve_command()).await.assert_fails(1, &[service.instance(), "of its own"]);
}
