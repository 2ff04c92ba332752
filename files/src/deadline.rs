//! Time budgets for walks and scans.

use std::io::{self, Read};
use std::time::{Duration, Instant};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    /// A stream has no deadline, since its consumer sets its pace and can end it.
    pub(crate) const NEVER: Self = Self(None);

    pub(crate) fn after(budget: Duration) -> Self {
        Self(Some(Instant::now() + budget))
    }

    /// Fails with [`io::ErrorKind::TimedOut`] once the time is up.
    pub(crate) fn check(self) -> io::Result<()> {
        match self.0 {
            Some(end) if Instant::now() >= end => Err(io::ErrorKind::TimedOut.into()),
            _ => Ok(()),
        }
    }

    /// Makes each read of `input` check the deadline first.
    pub(crate) fn guard<R: Read>(self, input: R) -> Guarded<R> {
        Guarded { input, deadline: self }
    }
}

pub(crate) struct Guarded<R> {
    input: R,
    deadline: Deadline,
}

impl<R: Read> Read for Guarded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.deadline.check()?;
        self.input.read(buffer)
    }
}

pub(crate) fn is_timeout(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::TimedOut
}
