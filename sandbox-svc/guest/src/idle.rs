//! The idle clock. The guest keeps it, so that it goes on running through a restart of the service.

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

    /// Returns how long the sandbox has been idle, and how many commands are running.
    pub(crate) fn read(&self) -> (Duration, u32) {
        let state = lock(&self.0);
        let idle_for = if state.commands > 0 { Duration::ZERO } else { state.last_used.elapsed() };
        (idle_for, state.commands)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut state = lock(&self.0.0);
        state.commands -= 1;
        state.last_used = Instant::now();
    }
}
