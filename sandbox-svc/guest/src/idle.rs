//! The idle clock. It is kept here so that it outlives any one service.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use crate::lock;

#[derive(Clone)]
pub(crate) struct IdleClock(Arc<Mutex<State>>);

struct State {
    commands: u32,
    last_used: Instant,
}

/// Stops the clock for as long as one command runs.
pub(crate) struct Busy(IdleClock);

impl IdleClock {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Mutex::new(State { commands: 0, last_used: Instant::now() })))
    }

    pub(crate) fn touch(&self) {
        lock(&self.0).last_used = Instant::now();
    }

    pub(crate) fn command(&self) -> Busy {
        lock(&self.0).commands += 1;
        Busy(self.clone())
    }

    /// How long nothing has happened, and how many commands run.
    pub(crate) fn read(&self) -> (Duration, u32) {
        let state = lock(&self.0);
        (if state.commands > 0 { Duration::ZERO } else { state.last_used.elapsed() }, state.commands)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut state = lock(&self.0.0);
        state.commands -= 1;
        state.last_used = Instant::now();
    }
}
