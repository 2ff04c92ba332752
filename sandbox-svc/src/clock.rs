//! The time of day. In unit tests it can follow Tokio's paused clock, so that hours pass at once.

use std::time::{Duration, SystemTime};

pub(crate) fn now() -> SystemTime {
    #[cfg(test)]
    if let Some((time, instant)) = paused::START.get() {
        return time + instant.elapsed();
    }
    SystemTime::now()
}

/// Waits for a time of day, or for ever. It reads the clock again each minute, since that can jump.
pub(crate) async fn sleep_until(time: Option<SystemTime>) {
    let Some(time) = time else { return std::future::pending().await };
    while let Ok(left) = time.duration_since(now()) {
        if left.is_zero() {
            return;
        }
        tokio::time::sleep(left.min(Duration::from_mins(1))).await;
    }
}

#[cfg(test)]
pub(crate) mod paused {
    use std::{cell::Cell, sync::mpsc, time::SystemTime};

    use tokio::time::Instant;

    thread_local! {
        /// Both clocks at the moment of the pause. A test's tasks all run on the test's own thread.
        pub(super) static START: Cell<Option<(SystemTime, Instant)>> = const { Cell::new(None) };
    }

    /// While this exists, only `tokio::time::advance` moves the clock.
    pub(crate) struct PausedClock {
        _ends_blocking_task: mpsc::Sender<()>,
    }

    impl PausedClock {
        pub(crate) fn start() -> Self {
            tokio::time::pause();
            START.set(Some((SystemTime::now(), Instant::now())));
            // Tokio skips to the next timer whenever its tasks all wait, which they also do while
            // SQLite's thread works. It does not skip while a blocking task runs.
            let (sender, receiver) = mpsc::channel();
            tokio::task::spawn_blocking(move || receiver.recv());
            Self { _ends_blocking_task: sender }
        }
    }

    impl Drop for PausedClock {
        fn drop(&mut self) {
            START.set(None);
        }
    }
}
