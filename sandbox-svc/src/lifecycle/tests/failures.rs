//! Failures of the runtime, of a guest and of the service itself.

use super::{fake_runtime::Fault, *};

impl Fixture {
    /// Begins `work`, and restarts the service while it waits for the runtime's `method`.
    async fn crash_during<T>(&mut self, method: &'static str, work: impl AsyncFnOnce(&Self) -> T) {
        self.runtime.inject(method, Fault::Hang);
        tokio::select! {
            _ = work(self) => panic!("the work never called {method}"),
            () = until(async || !self.runtime.has_pending_fault()) => {}
        }
        self.restart().await;
    }
}

#[tokio::test]
async fn a_start_that_fails_or_is_cut_off_leaves_nothing() {
    let mut fixture = Fixture::new("").await;
    fixture.runtime.inject("start", Fault::Refuse);
    assert_eq!(fixture.try_acquire("ada").await.unwrap_err().reason(), Reason::SandboxFailed);
    assert_eq!(fixture.record("ada").await, None);

    fixture.crash_during("start", async |fixture| fixture.acquire("ada").await).await;
    fixture.await_removal("ada").await;
    assert!(fixture.runtime.units().is_empty());
}

#[tokio::test]
async fn a_wake_that_is_cut_off_keeps_the_storage() {
    let mut fixture = Fixture::new("").await;
    let unit = fixture.acquire("ada").await.unit;
    fixture.sandboxes.stop(target("ada")).await.unwrap();

    fixture.crash_during("resume", async |fixture| fixture.acquire("ada").await).await;
    fixture.await_state("ada", State::Stopped).await;
    assert_eq!(fixture.runtime.state_of(&unit), GuestState::Stopped);
    assert_eq!(fixture.acquire("ada").await.unit, unit);
}

#[tokio::test]
async fn a_destroy_that_the_runtime_refuses_is_tried_again() {
    let fixture = Fixture::new("").await;
    fixture.acquire("ada").await;
    fixture.runtime.inject("destroy", Fault::Refuse);
    assert!(fixture.sandboxes.destroy(target("ada")).await.is_err());

    advance(SECOND).await;
    fixture.await_removal("ada").await;
    assert!(fixture.runtime.units().is_empty());
}

#[tokio::test]
async fn a_guest_that_dies_is_reported_and_the_next_call_restarts_it() {
    let fixture = Fixture::new("").await;
    let first = fixture.acquire("ada").await;
    fixture.runtime.kill(&first.unit);

    let stopped = fixture.await_state("ada", State::Stopped).await;
    assert_eq!((stopped.cause, &*stopped.details.stop_detail), (Cause::Died, "the test killed it"));
    let second = fixture.acquire("ada").await;
    assert_eq!((second.unit, second.details.starts), (first.unit, 2));
}

#[tokio::test]
async fn a_restore_that_fails_or_is_cut_off_keeps_the_old_storage() {
    let mut fixture = Fixture::new("").await;
    let unit = fixture.acquire("ada").await.unit;
    let restore =
        async |fixture: &Fixture| fixture.sandboxes.restore(target("ada"), some_files(), "id".into()).await;

    fixture.runtime.inject("start", Fault::Refuse);
    assert!(restore(&fixture).await.is_err());
    assert_eq!(fixture.acquire("ada").await.unit, unit);

    fixture.crash_during("start", restore).await;
    assert_eq!(fixture.acquire("ada").await.unit, unit);
}

#[tokio::test]
async fn lost_storage_fails_every_call_until_a_restore() {
    let fixture = Fixture::new("").await;
    let old_unit = fixture.acquire("ada").await.unit;
    fixture.sandboxes.stop(target("ada")).await.unwrap();
    fixture.runtime.remove(&old_unit);

    for _ in 0..2 {
        let failure = fixture.sandboxes.lease(&target("ada"), Purpose::Work).await.err().unwrap();
        assert_eq!(failure.reason(), Reason::StorageLost);
        assert!(fixture.runtime.units().is_empty());
    }
    let restored = fixture.sandboxes.restore(target("ada"), some_files(), "id".into()).await.unwrap();
    assert_eq!((restored.state, restored.details.storage_lost), (State::Running, false));
    // The old ledger is gone, so the new guest is told the used ids from the audit log.
    assert_eq!(fixture.runtime.guest(&restored.unit).lock().unwrap().calls[..3], ["Hello", "Fill", "Recall"]);
}
