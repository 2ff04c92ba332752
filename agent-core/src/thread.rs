//! A conversation that is saved as it runs, and can go on in another process.

use std::{fmt, sync::Arc};

use crate::{
    Agent, Checkpoint, Checkpoints, Context, Error, Invocation, Offloaded, Result, Standing, State, Status,
    checkpoint::{Journal, Replay, cache},
    redaction::Redactor,
    run::StateLocation,
};

const ID_BYTES: usize = 256;

/// A [`State`] that is saved after each step, and before any call that must not be repeated.
///
/// If two processes run one thread, the one that saves second fails with [`Conflict`](crate::ErrorKind::Conflict).
/// After that or any other failure to save, open the thread again.
pub struct Thread {
    store: Arc<dyn Checkpoints>,
    journal: Journal,
    state: State,
    /// Cleans each save as the thread's agent would. It is empty while no agent is known.
    redactor: Redactor,
}

impl Thread {
    /// The thread `id` as it was last saved, or an empty one. If its agent has [`Pii`](crate::Pii)
    /// middleware, use [`Self::open_for`].
    pub async fn open(store: impl Checkpoints + 'static, id: &str) -> Result<Self> {
        if !(1..=ID_BYTES).contains(&id.len()) || id.contains(char::is_control) {
            return Err(Error::config(format!(
                "a thread's id must have 1 to {ID_BYTES} bytes, and no control characters"
            )));
        }
        let store: Arc<dyn Checkpoints> = Arc::new(store);
        let (mut replay, records) = Replay::start(&*store, id, u64::MAX).await?;
        for record in &records {
            replay.apply(id, record)?;
        }
        // The cached copy is renewed here too, or a thread that is only read would stay slow to open.
        if let Some(copy) = records.last().and_then(|last| replay.take_copy(last)) {
            cache::store(&*store, id, copy).await;
        }
        let state = replay.state.clone();
        let journal = Journal::start(store.clone(), id, replay);
        Ok(Self { store, journal, state, redactor: Redactor::default() })
    }

    /// Like [`Self::open`], for a thread that `agent` will run. Every [save](Self::save) leaves out the
    /// personal data that the agent redacts, also one before the first run.
    pub async fn open_for(agent: &Agent, store: impl Checkpoints + 'static, id: &str) -> Result<Self> {
        let mut thread = Self::open(store, id).await?;
        thread.redactor = agent.redactor(&Context::new());
        Ok(thread)
    }

    /// The thread's id.
    pub fn id(&self) -> &str {
        self.journal.thread_id()
    }

    /// The thread's state.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// The thread's state, to add a prompt, files or decisions. The next save or run keeps the changes.
    pub fn state_mut(&mut self) -> &mut State {
        &mut self.state
    }

    /// Makes a checkpoint, if anything has changed. It leaves out the personal data that the thread's
    /// agent redacts. That is the agent of this value's last run, or the one given to [`Self::open_for`].
    /// After [`Self::open`] and before a run there is no agent, and text is stored as it is.
    pub async fn save(&self) -> Result<()> {
        if self.redactor.is_empty() {
            return self.journal.save(&[], &self.state, &self.state.files).await;
        }
        let mut cleaned = self.state.clone();
        // Blocked data is for the next run to report.
        let _ = self.redactor.state(&mut cleaned);
        self.journal.save(&[], &cleaned, &self.state.files).await
    }

    /// Like [`Agent::run`], with checkpoints.
    pub async fn run(&mut self, agent: &Agent, context: &Context) -> Result<Status> {
        self.redactor = agent.redactor(context);
        let cleaned = self.redactor.state(&mut self.state);
        self.journal.save(&[], &self.state, &self.state.files).await?;
        context.note_saved(&self.state);
        cleaned?;
        let mut context = context.clone();
        context.location = Some(StateLocation {
            files: self.state.files.share(),
            journal: Some(self.journal.clone()),
            subagent_path: Vec::new(),
        });
        agent.run(&mut self.state, &context).await
    }

    /// Lists the thread's checkpoints, oldest first.
    pub async fn history(&self) -> Result<Vec<Checkpoint>> {
        let mut replay = Replay::default();
        let mut history = Vec::new();
        for record in self.store.records(self.id()).await? {
            let at = replay.apply(self.id(), &record)?;
            let number = replay.checkpoints;
            let messages = replay.state.messages().len();
            history.push(Checkpoint { number, at, messages, standing: Standing::of(&replay.state) });
        }
        Ok(history)
    }

    /// The state at a checkpoint, ready to be run on: its pending calls are new ones, so they run
    /// again. To go back to it, assign it to [`Self::state_mut`]; the history keeps what it replaces.
    pub async fn state_at(&self, number: u64) -> Result<State> {
        let (mut replay, records) = Replay::start(&*self.store, self.id(), number).await?;
        let count = replay.checkpoints + records.len() as u64;
        if !(1..=count).contains(&number) {
            return Err(Error::config(format!("the thread has no checkpoint {number}; it has {count}")));
        }
        for record in &records[..(number - replay.checkpoints) as usize] {
            replay.apply(self.id(), record)?;
        }
        let mut state = replay.state;
        for pending in state.phase.calls_mut() {
            pending.invocation = Invocation::new(pending.invocation.call.clone());
            pending.progress.started = false;
        }
        state.retire_children();
        Ok(state)
    }
}

impl fmt::Debug for Thread {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Thread").field("id", &self.id()).finish_non_exhaustive()
    }
}

impl Agent {
    /// Deletes a thread with the text that it offloaded into this agent's backend, and says whether
    /// there was one. The thread goes last, so after a failure or a crash the same call finishes the job.
    ///
    /// The text is found by the thread's id, so threads that share a backend need distinct ids.
    pub async fn delete_thread(&self, store: &dyn Checkpoints, id: &str, context: &Context) -> Result<bool> {
        let backend = &self.0.backend;
        Offloaded::of(store, id).await?.remove(&*backend.files, &backend.artifacts_root, context).await?;
        store.delete_thread(id).await
    }
}
