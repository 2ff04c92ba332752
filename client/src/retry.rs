//! The rule for repeating a call, and for opening a stream again.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::Instant;
use tonic::Streaming;

use crate::{
    Error, ErrorKind, Result,
    connection::{CONNECT_TIMEOUT, Connection, PING_AFTER},
};

/// Decides whether a call is tried again, and how long to wait first.
#[derive(Debug, Default)]
pub(crate) struct Retry {
    outage: Option<Outage>,
    /// Whether some attempt so far may have run. A later refusal does not undo that.
    may_have_run: bool,
}

#[derive(Debug)]
struct Outage {
    began: Instant,
    last_attempt: Instant,
    pauses: ExponentialBackoff,
}

impl Retry {
    /// Waits before the next attempt, or gives `error` back if there should be none.
    pub(crate) async fn pause(&mut self, connection: &Connection, error: Error) -> Result<()> {
        let error = if self.may_have_run { error.with_may_have_run() } else { error };
        self.may_have_run = error.may_have_run();
        let is_transient =
            matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Unreachable | ErrorKind::RateLimited);
        if !is_transient || !connection.has_answered() {
            return Err(error);
        }
        let same_outage = |outage: &Outage| !was_answered(outage.last_attempt.elapsed(), &error);
        let mut outage = self.outage.take().filter(same_outage).unwrap_or_else(Outage::new);
        let hint = error.retry_after().unwrap_or_default();
        if outage.began.elapsed() + hint >= connection.retry_for {
            return Err(error);
        }
        tokio::time::sleep(hint + outage.pauses.next().unwrap_or_default()).await;
        outage.last_attempt = Instant::now();
        self.outage = Some(outage);
        Ok(())
    }
}

/// Returns whether the service must have answered an attempt that lasted this long, as on a quiet command.
/// If so, the outage before it is over. A frozen service stays connected too, but only until its first ping
/// goes unanswered.
fn was_answered(lasted: Duration, error: &Error) -> bool {
    let unanswered = if error.to_string().contains("timed out") { PING_AFTER * 2 } else { Duration::ZERO };
    lasted >= unanswered + CONNECT_TIMEOUT * 2
}

impl Outage {
    fn new() -> Self {
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(10))
            .with_max_delay(Duration::from_millis(500))
            .with_jitter()
            .without_max_times();
        Self { began: Instant::now(), last_attempt: Instant::now(), pauses: pauses.build() }
    }
}

/// A stream of replies that is opened again whenever its connection drops.
#[derive(Debug)]
pub(crate) struct Resuming<T> {
    stream: Option<Streaming<T>>,
    retry: Retry,
}

impl<T> Resuming<T> {
    pub(crate) fn new() -> Self {
        Self { stream: None, retry: Retry::default() }
    }

    /// Returns the next reply. `open` asks for whatever has not arrived yet, and unless `may_end` the
    /// stream's end is a cut too. Dropping the future loses nothing.
    pub(crate) async fn next<F>(
        &mut self,
        connection: &Connection,
        may_end: bool,
        open: impl Fn() -> F,
    ) -> Result<Option<T>>
    where
        F: Future<Output = Result<Streaming<T>>>,
    {
        loop {
            let attempt = async {
                let stream = match &mut self.stream {
                    Some(stream) => stream,
                    none => none.insert(open().await?),
                };
                match stream.message().await.map_err(|status| connection.error(&status))? {
                    None if !may_end => Err(Error::cut_short()),
                    reply => Ok(reply),
                }
            };
            match attempt.await {
                Ok(reply) => {
                    self.retry = Retry::default();
                    return Ok(reply);
                }
                Err(error) => {
                    self.stream = None;
                    self.retry.pause(connection, error).await?;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_for_a_frozen_service_is_no_sign_of_life() {
        let answered = |seconds, cause| {
            was_answered(Duration::from_secs(seconds), &Error::new(ErrorKind::Unavailable, cause))
        };
        assert!(!answered(1, "broken pipe") && answered(31, "broken pipe"));
        assert!(!answered(31, "operation timed out") && answered(600, "operation timed out"));
    }
}
