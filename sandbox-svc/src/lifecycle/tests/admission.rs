//! Making room for a sandbox on a full host.

use super::*;

const ROOM_FOR_TWO: &str = "[capacity]\nsandboxes = 2\nevict_after = '1m'\n[templates.default]\n";

#[tokio::test]
async fn a_full_host_refuses_until_a_sandbox_is_idle_and_then_stops_the_longest_idle() {
    let fixture = Fixture::new(ROOM_FOR_TWO).await;
    for key in ["first", "second"] {
        fixture.acquire(key).await;
        fixture.settled_state(key).await;
        advance(SECOND).await;
    }
    assert_eq!(fixture.try_acquire("third").await.unwrap_err().reason(), Reason::HostFull);
    assert_eq!(fixture.runtime.units().len(), 2);

    advance(MINUTE).await;
    fixture.acquire("third").await;
    assert_eq!(fixture.await_state("first", State::Stopped).await.cause, Cause::Evicted);
    assert_eq!(fixture.settled_state("second").await, Some(State::Running));
}

#[tokio::test]
async fn a_sandbox_that_runs_a_command_is_never_evicted() {
    let fixture = Fixture::new(ROOM_FOR_TWO).await;
    for key in ["first", "second"] {
        fixture.runtime.run_command_for(&fixture.acquire(key).await.unit, HOUR);
    }
    advance(2 * MINUTE).await;
    assert_eq!(fixture.try_acquire("third").await.unwrap_err().reason(), Reason::HostFull);
    assert_eq!(fixture.settled_state("first").await, Some(State::Running));
}

#[tokio::test]
async fn a_new_key_takes_a_warm_sandbox() {
    let fixture = Fixture::new(&format!("{ROOM_FOR_TWO}warm = 1")).await;
    fixture.sandboxes.keep_pools_filled();
    until(async || fixture.sandboxes.warm_count("default") == 1).await;
    let warm = fixture.runtime.units();

    assert_eq!([fixture.acquire("ada").await.unit], *warm);
    let owner = fixture.runtime.guest(&warm[0]).lock().unwrap().owner.clone();
    assert_eq!(owner.unwrap().key, "ada");
}
