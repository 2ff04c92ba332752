//! Shows how a backup gets on: as a bar on a terminal, and as a line now and then in a log.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use indicatif::ProgressBar;
use sandbox_svc::backup::Progress;

use crate::terminal::{byte_bar, say};

const LOG_EVERY: Duration = Duration::from_secs(10);

pub(super) struct Bar {
    verb: &'static str,
    bar: ProgressBar,
    logged_at: Mutex<Instant>,
}

impl Bar {
    pub(super) fn new(verb: &'static str) -> Self {
        Self { verb, bar: byte_bar(verb, None), logged_at: Mutex::new(Instant::now()) }
    }
}

impl Progress for Bar {
    fn parts(&self, done: usize, total: usize) {
        self.bar.set_message(format!("{}, {done} of {total} done,", self.verb));
    }

    fn bytes(&self, count: u64) {
        self.bar.inc(count);
        if let Ok(mut logged_at) = self.logged_at.lock()
            && self.bar.is_hidden()
            && logged_at.elapsed() > LOG_EVERY
        {
            *logged_at = Instant::now();
            say(format!("{} {}", self.bar.message(), ByteSize(self.bar.position())));
        }
    }
}
