//! What one run carries besides its state.

use std::{
    any::{Any, TypeId},
    collections::HashMap,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use futures_util::{Stream, stream};
use tokio_util::sync::CancellationToken;

use super::{
    backend::{Backend, Files, Sandbox},
    guards::{Counter, GuardChain, Guards},
};
use crate::{
    Event, Message, Result, Retry, Slot, State, SubagentEvent, ToolError, Usage,
    checkpoint::Journal,
    conversation::ReviewedFiles,
    host::Host,
    path,
    permissions::CheckedPath,
    redaction::Redactor,
    shared::Handle,
    state::{Children, FileTable, Slots},
};

/// A run's link to its caller: values and cancellation come in, events go out.
///
/// Models, tools, backends and middleware all get it, and reach the run's backend and
/// [slots](Slot) through it. Clones are cancelled together, and stay cancelled, so give each run a
/// new one.
#[derive(Clone, Default)]
pub struct Context {
    pub(crate) cancellation: CancellationToken,
    listener: Option<Arc<dyn Fn(Event) + Send + Sync>>,
    values: Arc<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>,
    pub(crate) scope: Arc<Scope>,
    /// The location of the state that is run next. A tool's context has none, so a state of the tool's own
    /// is never saved over its caller's.
    pub(crate) location: Option<StateLocation>,
    /// Where the calls under the limits of the state that is run next are counted, if not in the state
    /// itself.
    counter: Option<Counter>,
    pub(crate) execution_id: Option<Arc<str>>,
    /// This is the context of a tool call that no person has approved.
    pub(crate) is_unapproved: bool,
    /// This is the context of a call that a reviewer has allowed, with these files.
    pub(crate) reviewed_files: Option<Arc<ReviewedFiles>>,
    /// What the permissions found, while the backend works on a path that they let through.
    pub(crate) checked: Option<Arc<CheckedPath>>,
    /// Where a composite has put the backend that is being called. It is empty for the root.
    pub(crate) mount: String,
    /// The conversation, while its tools run.
    pub(crate) history: Option<Arc<Vec<Message>>>,
}

/// What a step lends to the code that it calls.
#[derive(Default)]
pub(crate) struct Scope {
    pub(crate) backend: Backend,
    pub(crate) location: StateLocation,
    pub(crate) slots: Handle<Slots>,
    pub(crate) children: Handle<Children>,
    pub(crate) guards: GuardChain,
    usage: Handle<Usage>,
    /// The tokens left to this agent and to each one above it that has a limit.
    budgets: Vec<Arc<AtomicU64>>,
}

/// Where a state belongs: whose files it uses, and where it is saved.
#[derive(Clone, Default)]
pub(crate) struct StateLocation {
    pub(crate) files: Handle<FileTable>,
    pub(crate) journal: Option<Journal>,
    /// The keys that lead from the thread's state to this subagent's.
    pub(crate) subagent_path: Vec<String>,
}

impl Context {
    /// A context that nobody listens to.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a value for tools, middleware and backends, such as the user. There is one of each
    /// type. It is not saved, and the model never sees it.
    #[must_use]
    pub fn with<T: Any + Send + Sync>(mut self, value: T) -> Self {
        Arc::make_mut(&mut self.values).insert(TypeId::of::<T>(), Arc::new(value));
        self
    }

    /// The value of this type that [`Self::with`] added.
    pub fn get<T: Any>(&self) -> Option<&T> {
        self.values.get(&TypeId::of::<T>())?.downcast_ref()
    }

    /// Gives every event to `listener` as it happens. The run waits for it, so it must not block.
    #[must_use]
    pub fn on_event(mut self, listener: impl Fn(Event) + Send + Sync + 'static) -> Self {
        self.listener = Some(Arc::new(listener));
        self
    }

    /// Like [`Self::on_event`], as a stream. It ends when the context and its clones are dropped.
    pub fn with_stream(self) -> (Self, impl Stream<Item = Event> + Send + Unpin) {
        let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
        (
            self.on_event(move |event| drop(sender.send(event))),
            stream::poll_fn(move |task| receiver.poll_recv(task)),
        )
    }

    /// Reports an event.
    pub fn emit(&self, mut event: Event) {
        let Some(listener) = &self.listener else { return };
        if let Event::Warning(text) | Event::Retry(Retry { reason: text, .. }) = &mut event {
            *text = self.redactor().text(std::mem::take(text));
        }
        listener(event);
    }

    /// Asks the run to stop. Go on awaiting it: it still has commands to end and calls to answer.
    pub fn cancel(&self) {
        self.cancellation.cancel();
    }

    /// Whether [`Self::cancel`] has been called.
    pub fn is_cancelled(&self) -> bool {
        self.cancellation.is_cancelled()
    }

    /// The agent's backend. Permissions bind only the built-in tools, so they do not apply here.
    pub fn files(&self) -> &dyn Files {
        &*self.scope.backend.files
    }

    /// All of a file, for a tool that publishes or sends it. In a call that a [reviewer](crate::InterruptOn::by_reviewers)
    /// has allowed, it fails unless the call names the file, and the file is as it was when the call began to wait.
    pub async fn reviewed_file(&self, path: &str) -> Result<Bytes, ToolError> {
        let content = self.files().download(path, self).await?;
        if let Some(reviewed) = &self.reviewed_files {
            let path = path::absolute(self.files().working_directory(), path)?;
            reviewed.check(&path, &content).map_err(ToolError::new)?;
        }
        Ok(content)
    }

    /// The agent's sandbox, if it has one.
    pub fn sandbox(&self) -> Option<&dyn Sandbox> {
        self.scope.backend.sandbox.as_deref()
    }

    /// The id of the [`Thread`](crate::Thread) that is running, if one is.
    pub fn thread_id(&self) -> Option<&str> {
        self.scope.location.journal.as_ref().map(Journal::thread_id)
    }

    /// In a tool, the [execution id](crate::Invocation::execution_id) of its call.
    pub fn execution_id(&self) -> Option<&str> {
        self.execution_id.as_deref()
    }

    /// The running state's value of type `T`, or its default.
    pub fn slot<T: Slot>(&self) -> Result<T> {
        self.scope.slots.lock().get()
    }

    /// Changes the running state's value of type `T`, with no other change in between. `change`
    /// must not use slots itself.
    pub fn update_slot<T: Slot, R>(&self, change: impl FnOnce(&mut T) -> R) -> Result<R> {
        let mut slots = self.scope.slots.lock();
        let mut value = slots.get()?;
        let output = change(&mut value);
        slots.set(&value)?;
        Ok(output)
    }

    pub(crate) fn set_slot<T: Slot>(&self, value: &T) -> Result<()> {
        self.scope.slots.lock().set(value)
    }

    /// The output of `work`, or `None` if the run is cancelled first.
    pub(crate) async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.cancellation.run_until_cancelled(work).await
    }

    /// This context, for one step on `state` of an agent that has this backend, guards and limit on tokens.
    pub(crate) fn for_step(
        &self,
        state: &State,
        backend: Backend,
        guards: Arc<Guards>,
        max_tokens: Option<u64>,
    ) -> Self {
        let left = |limit: u64| {
            let spent = state.usage().total().saturating_sub(state.tokens_before_prompt);
            Arc::new(AtomicU64::new(limit.saturating_sub(spent)))
        };
        let location = self
            .location
            .clone()
            .unwrap_or_else(|| StateLocation { files: state.files.share(), ..StateLocation::default() });
        let in_state = || Counter::InState { slots: state.slots.share(), location: location.clone() };
        let counter = self.counter.clone().unwrap_or_else(in_state);
        let scope = Scope {
            backend,
            guards: self.scope.guards.with(guards, counter),
            location,
            slots: state.slots.share(),
            children: state.children.share(),
            usage: state.usage.share(),
            budgets: self.scope.budgets.iter().cloned().chain(max_tokens.map(left)).collect(),
        };
        Self {
            scope: Arc::new(scope),
            location: None,
            counter: None,
            execution_id: None,
            is_unapproved: false,
            reviewed_files: None,
            checked: None,
            history: None,
            ..self.clone()
        }
    }

    /// This context, for a thread that is bound by the guards `above` and counts its calls in `counter`.
    pub(crate) fn below(&self, above: GuardChain, counter: Counter) -> Self {
        let scope = Scope { guards: above, ..Scope::default() };
        Self { scope: Arc::new(scope), counter: Some(counter), ..self.clone() }
    }

    /// The service that runs this thread, if one does.
    pub(crate) fn host(&self) -> Option<&dyn Host> {
        self.get::<Arc<dyn Host>>().map(Arc::as_ref)
    }

    pub(crate) fn redactor(&self) -> Redactor {
        self.scope.guards.redactor()
    }

    /// This context without the pieces of replies, for a model call that the user is not to watch.
    pub(crate) fn without_deltas(&self) -> Self {
        let outer = self.clone();
        self.clone().on_event(move |event| {
            if !matches!(event, Event::TextDelta(_) | Event::ReasoningDelta(_)) {
                outer.emit(event);
            }
        })
    }

    /// This context, with its events marked as those of the subagent `name`.
    pub(crate) fn of_subagent(&self, name: &str) -> Self {
        let Some(listener) = self.listener.clone() else { return self.clone() };
        let name = name.to_owned();
        let id = self.execution_id().unwrap_or_default().to_owned();
        self.clone().on_event(move |event| {
            listener(Event::Subagent(Box::new(SubagentEvent { name: name.clone(), id: id.clone(), event })));
        })
    }

    /// Adds the usage of a state that ran in this context, and so has been charged to the limits already.
    pub(crate) fn add_to_usage(&self, usage: Usage) {
        *self.scope.usage.lock() += usage;
    }

    pub(crate) fn count(&self, usage: Usage) {
        self.add_to_usage(usage);
        for left in &self.scope.budgets {
            left.update(Ordering::Relaxed, Ordering::Relaxed, |left| left.saturating_sub(usage.total()));
        }
    }

    pub(crate) fn is_out_of_tokens(&self) -> bool {
        self.scope.budgets.iter().any(|left| left.load(Ordering::Relaxed) == 0)
    }

    /// Returns once the state is durable, if it belongs to a thread.
    pub(crate) async fn save(&self, state: &State) -> Result<()> {
        self.scope.guards.save_counts().await?;
        let StateLocation { files, journal, subagent_path } = &self.scope.location;
        if let Some(journal) = journal {
            journal.save(subagent_path, state, files).await?;
            self.note_saved(state);
        }
        Ok(())
    }

    pub(crate) fn note_saved(&self, state: &State) {
        if let Some(host) = self.host().filter(|_| state.is_served) {
            host.note_saved(state.messages().len());
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Context").field("cancelled", &self.is_cancelled()).finish_non_exhaustive()
    }
}
