//! What one run carries besides its state.

use std::{fmt, sync::Arc};

use tokio_util::sync::CancellationToken;

use crate::{Event, State, backend::FileTable};

/// A run's link to its caller: events go out, cancellation comes in.
///
/// Models, tools, backends and middleware all get it. Clones are cancelled together, and stay
/// cancelled, so give each run a new one.
#[derive(Default)]
pub struct Context {
    cancellation: CancellationToken,
    listener: Option<Arc<dyn Fn(Event) + Send + Sync>>,
    pub(crate) files: FileTable,
}

impl Context {
    /// A context that nobody listens to.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives every event to `listener` as it happens. The run waits for it, so it must not block.
    #[must_use]
    pub fn on_event(mut self, listener: impl Fn(Event) + Send + Sync + 'static) -> Self {
        self.listener = Some(Arc::new(listener));
        self
    }

    /// Reports an event.
    pub fn emit(&self, event: Event) {
        if let Some(listener) = &self.listener {
            listener(event);
        }
    }

    /// Asks the run to stop. Go on awaiting it: it still has commands to end and calls to answer.
    pub fn cancel(&self) {
        self.cancellation.cancel();
    }

    /// Whether [`Self::cancel`] has been called.
    pub fn is_cancelled(&self) -> bool {
        self.cancellation.is_cancelled()
    }

    /// The output of `work`, or `None` if the run is cancelled first.
    pub(crate) async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.cancellation.run_until_cancelled(work).await
    }

    /// This context, with `state`'s files as those of the state backend.
    pub(crate) fn bound_to(&self, state: &State) -> Self {
        Self { files: state.files.share(), ..self.clone() }
    }
}

impl Clone for Context {
    fn clone(&self) -> Self {
        Self {
            cancellation: self.cancellation.clone(),
            listener: self.listener.clone(),
            files: self.files.share(),
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Context").field("cancelled", &self.is_cancelled()).finish_non_exhaustive()
    }
}
