//! The signals that ask this program to end.

use std::io;

use futures_util::future::OptionFuture;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Once this exists the signals no longer end the program; they wait for [`Interrupts::next`].
pub(crate) struct Interrupts {
    hangup: Option<Signal>,
    interrupt: Signal,
    terminate: Signal,
    received: bool,
}

impl Interrupts {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            // Under nohup a hang-up is ignored, and must stay so.
            hangup: (!hangup_is_ignored()).then(|| signal(SignalKind::hangup())).transpose()?,
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            received: false,
        })
    }

    /// Leaves SIGHUP to the caller, and returns it. It then arrives even under nohup.
    pub(crate) fn take_hangup(&mut self) -> io::Result<Signal> {
        self.hangup.take().map_or_else(|| signal(SignalKind::hangup()), Ok)
    }

    /// Returns the exit code that a shell would report for the signal.
    pub(crate) async fn next(&mut self) -> u8 {
        let code = tokio::select! {
            Some(_) = OptionFuture::from(self.hangup.as_mut().map(Signal::recv)) => 128 + 1,
            _ = self.interrupt.recv() => 128 + 2,
            _ = self.terminate.recv() => 128 + 15,
        };
        self.received = true;
        code
    }

    pub(crate) fn any_received(&self) -> bool {
        self.received
    }
}

fn hangup_is_ignored() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & 1 != 0)
}
