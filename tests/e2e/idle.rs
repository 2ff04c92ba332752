//! Pausing, stopping and deleting what is idle, and lifetimes.

use std::time::{Duration, SystemTime};

use berth_client::{Cause, Command, End, ErrorKind, EventQuery, NoticeKind, OutputMode, SandboxState::*};

use crate::support::{engine::*, *};

#[tokio::test]
async fn the_idle_clock_starts_when_a_command_ends() {
    let service = Service::with("[templates.default]\npause_after = \"2s\"\nstop_after = \"2s\"").await;
    let (called, left) =
        (service.sandbox("default").await, service.client().sandbox("detached").await.unwrap());
    let detached = left.start(Command::shell("sleep 6; echo kept"), OutputMode::Detached).await.unwrap();
    let began = SystemTime::now();
    assert_eq!(sh(&called, "sleep 6; echo kept").await, "kept\n");
    until_state(&called, Stopped).await;
    let (stopped_at, cause) = called.info().await.unwrap().last_stop.unwrap();
    assert!(cause == Cause::Idle && stopped_at >= began + Duration::from_secs(8));
    assert_eq!(detached.wait().await.unwrap().end, End::Exited(0));
}

#[tokio::test]
async fn a_pause_keeps_background_processes_and_a_stop_says_that_it_ended_them() {
    let mut service = Service::with("[templates.default]\npause_after = \"1s\"").await;
    let sandbox = service.sandbox("default").await;
    sh(&sandbox, "echo kept > f; sleep 600 &").await;
    for restart in [false, true] {
        until_state(&sandbox, Paused).await;
        until("it is frozen", async || inspect(&container_of(&sandbox))["State"]["Paused"] == true).await;
        if restart {
            service.restart().await;
        }
        let found = run(&sandbox, "pgrep -x sleep").await;
        assert_eq!((found.exit_code(), found.outcome.notices), (Some(0), vec![]));
    }
    assert_eq!(sandbox.info().await.unwrap().starts, 1);

    service.configure("[templates.default]\npause_after = \"1s\"\nstop_after = \"3s\"");
    service.restart().await;
    until_state(&sandbox, Stopped).await;
    assert_eq!(sandbox.processes().await.unwrap(), []);
    assert_eq!(state(&sandbox).await, Stopped);
    let first = run(&sandbox, "cat f; pgrep -x sleep").await;
    assert_eq!(
        (first.text().as_str(), first.outcome.notices[0].kind),
        ("kept\n", NoticeKind::BackgroundEnded)
    );
    assert_eq!(sandbox.info().await.unwrap().starts, 2);
    sandbox.stop().await.unwrap();
    assert_eq!(run(&sandbox, "true").await.outcome.notices, []);
}

#[tokio::test]
async fn watching_keeps_nothing_awake_and_a_request_does() {
    let service = Service::with("[templates.default]\npause_after = \"1s\"").await;
    let mut events = service.client().events(EventQuery::new()).await.unwrap();
    let sandbox = service.sandbox("default").await;
    for state in [Creating, Running] {
        assert_eq!(events.next().await.unwrap().unwrap().state, state);
    }
    let watch = until("never", async || sandbox.processes().await.and(sandbox.usage().await).is_err());
    tokio::select! {
        () = watch => panic!("a watcher saw the pause"),
        event = events.next() => assert_eq!(event.unwrap().unwrap().state, Paused),
    }
    let asked = SystemTime::now();
    service.berth(&["keep-awake", "default", "4s"]).await.ok();
    until_state(&sandbox, Paused).await;
    assert!(asked.elapsed().unwrap() >= Duration::from_secs(4));
    assert_fails(sandbox.keep_awake(Duration::from_hours(25)).await, ErrorKind::InvalidArgument, "24 hours");
}

#[tokio::test]
async fn calls_that_race_with_pauses_and_stops_never_see_them() {
    let service = Service::with("[templates.default]\nimage = \"berth-test-busybox\"\npause_after = \"100ms\"\nstop_after = \"300ms\"").await;
    let (sandbox, mut random) = (service.sandbox("default").await, Seeded(7));
    for count in 1..=30 {
        // The delay is the input here: it lands the call before, in and after each transition.
        tokio::time::sleep(Duration::from_millis(50 + random.below(400) as u64)).await;
        assert_eq!(sh(&sandbox, "echo >> tally; wc -l < tally").await.trim(), count.to_string());
        if count == 15 {
            until_state(&sandbox, Stopped).await;
        }
    }
    assert!(sandbox.info().await.unwrap().starts > 1);
}

#[tokio::test]
async fn only_a_template_that_says_so_deletes_what_is_idle() {
    let times = "pause_after = \"200ms\"\nstop_after = \"2s\"\n";
    let mut service = Service::with(&format!(
        "[templates.kept]\n{times}[templates.deleted]\n{times}delete_after = \"10s\""
    ))
    .await;
    let (client, kept) = (service.client(), service.sandbox("kept").await);
    let mut events = client.events(EventQuery::new().key("deleted")).await.unwrap();
    service.sandbox("deleted").await;
    let mut seen = Vec::new();
    while seen.last() != Some(&Destroyed) {
        seen.push(events.next().await.unwrap().unwrap().state);
        if seen.last() == Some(&Stopped) {
            service.restart().await;
        }
    }
    // A slow machine may find the stop due before the pause.
    seen.retain(|state| *state != Paused);
    assert_eq!(seen, [Creating, Running, Stopping, Stopped, Destroying, Destroyed]);
    until_state(&kept, Stopped).await;
}

#[tokio::test]
async fn a_renewal_at_the_last_moment_is_refused_or_honoured_and_never_for_ever() {
    let mut service =
        Service::with("[templates.default]\nimage = \"berth-test-busybox\"\nlifetime = \"1h\"").await;
    let client = service.client();
    let mut events = client.events(EventQuery::new()).await.unwrap();
    let made = [-2000, -10, -2, 0, 10].map(|late_by| client.sandbox(late_by.to_string()));
    let made = futures_util::future::try_join_all(made).await.unwrap();
    let race = async |sandbox: &berth_client::Sandbox| {
        let late_by: i64 = sandbox.key().parse().unwrap();
        let end = sandbox.renew(Some(Duration::from_secs(4))).await.unwrap().expires_at.unwrap();
        let left = end.duration_since(SystemTime::now()).unwrap_or_default().as_millis() as i64;
        tokio::time::sleep(Duration::from_millis((left + late_by).max(0) as u64)).await;
        match sandbox.renew(Some(Duration::from_secs(6))).await {
            Ok(info) => (
                sandbox.key().to_owned(),
                info.expires_at.filter(|_| late_by < 5).expect("a late renewal was honoured"),
            ),
            refused => {
                assert_fails(refused, ErrorKind::SandboxNotFound, "destroyed");
                (sandbox.key().to_owned(), end)
            }
        }
    };
    let mut deadlines: std::collections::HashMap<_, _> =
        futures_util::future::join_all(made.iter().map(race)).await.into_iter().collect();
    service.restart().await;
    while !deadlines.is_empty() {
        let event = tokio::time::timeout(PATIENCE, events.next()).await.unwrap().unwrap().unwrap();
        if event.state == Destroying {
            assert!(
                event.cause == Cause::Expired
                    && event.at + Duration::from_millis(1) >= deadlines.remove(&event.key).unwrap()
            );
        }
    }
    service.until_nothing_is_left().await;

    let sandbox = client.sandbox("default").await.unwrap();
    assert!(sandbox.info().await.unwrap().expires_at.is_some());
    assert_fails(sandbox.renew(Some(Duration::MAX)).await, ErrorKind::InvalidArgument, "1h");
}

#[tokio::test]
async fn a_snapshot_is_not_use() {
    let image = "image = 'berth-test-busybox'";
    let config = format!(
        "[templates.default]\n{image}\n[templates.drowsy]\n{image}\npause_after = '1s'\n\
         [templates.brief]\n{image}\ndelete_after = '3s'"
    );
    let service = Service::with(&config).await;
    let (stopped, paused) = (service.sandbox("default").await, service.sandbox("drowsy").await);
    stopped.stop().await.unwrap();
    until_state(&paused, Paused).await;
    for sandbox in [&stopped, &paused] {
        let before = sandbox.info().await.unwrap();
        sandbox.snapshot("").await.unwrap();
        let after = sandbox.info().await.unwrap();
        assert_eq!((after.state, after.last_stop), (before.state, before.last_stop));
    }
    stopped.fork("copy").await.unwrap();
    assert_eq!(state(&stopped).await, Stopped);
    sh(&stopped, "true").await;
    stopped.snapshot("").await.unwrap();
    assert_eq!(state(&stopped).await, Running);

    let brief = service.sandbox("brief").await;
    brief.stop().await.unwrap();
    let is_gone = async || brief.snapshot("").await.is_err_and(|error| error.is_destroyed());
    until("it is deleted in spite of the snapshots", is_gone).await;
}
