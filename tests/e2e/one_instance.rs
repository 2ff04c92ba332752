//! Two services with one instance name and different databases never act on the same containers.

use std::time::Duration;

use berth_client::{Acquire, SandboxState};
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
