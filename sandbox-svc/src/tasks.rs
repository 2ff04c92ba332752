//! The service's background tasks, which all end when it shuts down.

use tokio_util::{sync::CancellationToken, task::TaskTracker};

#[derive(Clone, Default)]
pub(crate) struct Tasks {
    tracker: TaskTracker,
    closing: CancellationToken,
}

impl Tasks {
    /// Runs `work` until it ends or the service shuts down.
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn(self.closing.clone().run_until_cancelled_owned(work));
    }

    /// Runs work that must not be cut off in the middle. It has to watch [`Self::closing`] itself.
    pub(crate) fn spawn_uncancelled(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn(work);
    }

    /// The token that is cancelled when the service begins to shut down.
    pub(crate) fn closing(&self) -> &CancellationToken {
        &self.closing
    }

    /// Tells every task to end, and waits until all have.
    pub(crate) async fn shut_down(&self) {
        self.closing.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}
