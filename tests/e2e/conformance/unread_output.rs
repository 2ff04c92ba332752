//! Streamed output that nobody has read outlives a stop, whatever its cause.

use berth_client::{Command, End, Event, Output, OutputMode, Process, SandboxState};

use crate::support::*;

const BUSYBOX: &str = "[templates.default]\nimage = 'berth-test-busybox'\n";

/// Reads all of its output, with stderr in brackets. There must be no gap.
async fn read_to_end(process: &Process) -> (String, End) {
    let mut events = process.events(0);
    let mut text = String::new();
    loop {
        match events.next().await.unwrap() {
            Event::Output(Output::Stdout(data)) => text += &String::from_utf8_lossy(&data),
            Event::Output(Output::Stderr(data)) => text += &format!("[{}]", String::from_utf8_lossy(&data)),
            Event::Ended(outcome) => return (text, outcome.end),
            other => panic!("{other:?}"),
        }
    }
}

#[tokio::test]
async fn it_outlives_an_eviction_and_then_an_idle_stop() {
    let config = format!("capacity = {{ sandboxes = 1, evict_after = '100ms' }}\n{BUSYBOX}");
    let mut service = Service::with(&config).await;
    let sandbox = service.sandbox("default").await;
    let script = Command::shell("seq 100000; sleep 0.1; echo -n oops >&2; exit 3");
    let process = sandbox.start(script, OutputMode::Streamed).await.unwrap();
    until("another takes its place", async || service.client().sandbox("other").await.is_ok()).await;
    assert_eq!(state(&sandbox).await, SandboxState::Stopped);

    service.configure(&format!("{BUSYBOX}pause_after = '200ms'\nstop_after = '1s'"));
    service.restart().await;
    sh(&sandbox, "true").await;
    until_state(&sandbox, SandboxState::Stopped).await;

    let numbers: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
    assert!(read_to_end(&process).await == (numbers + "[oops]", End::Exited(3)));
}

#[tokio::test]
async fn a_command_that_a_stop_ends_keeps_what_it_wrote_even_on_a_full_disk() {
    let service = Service::with(&format!("{BUSYBOX}disk = '16MiB'")).await;
    let sandbox = service.sandbox("default").await;
    let script = Command::shell("mkdir a; cat /dev/zero > fill 2> /dev/null; echo so far; mv a b; sleep 600");
    let process = sandbox.start(script, OutputMode::Streamed).await.unwrap();
    until_exists(&sandbox, "b").await;
    sandbox.stop().await.unwrap();
    assert_eq!(read_to_end(&process).await, ("so far\n".into(), End::Lost));
}
