//! What time does to a sandbox.

use super::*;

const IDLE_STEPS: &str = "[templates.default]\npause_after = '5m'\nstop_after = '1h'\ndelete_after = '24h'";

#[tokio::test]
async fn an_idle_sandbox_pauses_stops_and_goes_each_at_its_time() {
    let fixture = Fixture::new(IDLE_STEPS).await;
    let unit = fixture.acquire("ada").await.unit;

    advance(5 * MINUTE - SECOND).await;
    assert_eq!(fixture.settled_state("ada").await, Some(State::Running));
    advance(2 * SECOND).await;
    fixture.await_state("ada", State::Paused).await;
    assert_eq!(fixture.runtime.state_of(&unit), GuestState::Paused);

    advance(55 * MINUTE - 2 * SECOND).await;
    assert_eq!(fixture.settled_state("ada").await, Some(State::Paused));
    advance(2 * SECOND).await;
    assert_eq!(fixture.await_state("ada", State::Stopped).await.cause, Cause::Idle);
    assert_eq!(fixture.runtime.state_of(&unit), GuestState::Stopped);

    advance(23 * HOUR - 2 * SECOND).await;
    assert_eq!(fixture.settled_state("ada").await, Some(State::Stopped));
    advance(2 * SECOND).await;
    fixture.await_removal("ada").await;
    assert!(fixture.runtime.units().is_empty());
}

#[tokio::test]
async fn an_open_call_a_command_and_keep_awake_each_hold_off_the_pause() {
    let fixture = Fixture::new(IDLE_STEPS).await;
    let keys = ["called", "busy", "kept"];
    for key in keys {
        fixture.acquire(key).await;
    }
    let call = fixture.sandboxes.lease(&target("called"), Purpose::Work).await.unwrap();
    fixture.runtime.run_command_for(&fixture.record("busy").await.unwrap().unit, 2 * HOUR);
    fixture
        .sandboxes
        .change(target("kept"), Change::KeepAwake { duration: 2 * HOUR, then_pause: false })
        .await
        .unwrap();

    advance(2 * HOUR).await;
    drop(call);
    for wait in [Duration::ZERO, 5 * MINUTE - SECOND] {
        advance(wait).await;
        for key in keys {
            assert_eq!(fixture.settled_state(key).await, Some(State::Running), "{key}");
        }
    }
    advance(2 * SECOND).await;
    for key in keys {
        fixture.await_state(key, State::Paused).await;
    }
}

#[tokio::test]
async fn a_copy_of_a_stopped_sandbox_does_not_postpone_its_deletion() {
    let fixture = Fixture::new(IDLE_STEPS).await;
    fixture.acquire("ada").await;
    fixture.sandboxes.stop(target("ada")).await.unwrap();

    advance(23 * HOUR).await;
    drop(fixture.sandboxes.original(&target("ada")).await.unwrap());
    fixture.sandboxes.undo_wake_for_copy(&target("ada")).await;
    assert_eq!(fixture.settled_state("ada").await, Some(State::Stopped));
    advance(HOUR).await;
    fixture.await_removal("ada").await;
}

#[tokio::test]
async fn copies_that_follow_each_other_closely_do_not_postpone_deletion() {
    let fixture = Fixture::new(IDLE_STEPS).await;
    fixture.acquire("ada").await;
    fixture.sandboxes.stop(target("ada")).await.unwrap();

    advance(23 * HOUR).await;
    let first = fixture.sandboxes.original(&target("ada")).await.unwrap();
    advance(2 * HOUR).await;
    assert_eq!(fixture.settled_state("ada").await, Some(State::Running));
    drop(first);
    fixture.sandboxes.undo_wake_for_copy(&target("ada")).await;
    assert!(fixture.sandboxes.original(&target("ada")).await.is_err());
    assert_eq!(fixture.record("ada").await, None);
}

#[tokio::test]
async fn a_lifetime_ends_even_a_busy_sandbox_unless_it_is_renewed() {
    let fixture = Fixture::new("[templates.default]\nlifetime = '2h'").await;
    let unit = fixture.acquire("ada").await.unit;
    fixture.runtime.run_command_for(&unit, 100 * HOUR);

    advance(HOUR).await;
    fixture.sandboxes.change(target("ada"), Change::Renew(None)).await.unwrap();
    advance(2 * HOUR - SECOND).await;
    assert_eq!(fixture.settled_state("ada").await, Some(State::Running));
    advance(2 * SECOND).await;
    fixture.await_removal("ada").await;
}

#[tokio::test]
async fn an_outage_postpones_deletion_by_its_own_length() {
    let mut fixture = Fixture::new("[templates.default]\nlifetime = '1h'").await;
    fixture.acquire("ada").await;
    fixture.sandboxes.tasks.shut_down().await;

    advance(3 * HOUR).await;
    fixture.restart().await;
    assert!(fixture.settled_state("ada").await.is_some());
    advance(3 * HOUR - MINUTE).await;
    assert!(fixture.settled_state("ada").await.is_some());
    advance(2 * MINUTE).await;
    fixture.await_removal("ada").await;
}
