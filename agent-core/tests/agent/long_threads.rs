//! Opening a thread costs in proportion to its state, however long its history.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::SystemTime,
};

use agent_core::{
    Checkpoints, Context, Database, InMemory, Message, Result, Standing, State, Status, Thread, ThreadInfo,
    async_trait,
};
use serde_json::json;

use crate::{postgres::Postgres, server::*};

/// Counts the bytes that pass.
#[derive(Clone)]
struct Counting<S> {
    store: S,
    read: Arc<AtomicUsize>,
    written: Arc<AtomicUsize>,
}

impl<S: Checkpoints + Clone + 'static> Counting<S> {
    fn new(store: S) -> Self {
        Self { store, read: Arc::default(), written: Arc::default() }
    }

    fn count(&self, texts: &[String]) {
        self.read.fetch_add(texts.iter().map(String::len).sum(), SeqCst);
    }

    /// Opens the thread, and checks that it has `expected` and read no more than a few times that.
    async fn assert_opens_cheaply(&self, expected: &State) {
        self.read.store(0, SeqCst);
        let thread = Thread::open(self.clone(), "t").await.unwrap();
        assert!(json!(thread.state()) == json!(expected));
        let (read, size) = (self.read.load(SeqCst), json!(expected).to_string().len());
        assert!(read <= 4 * size + (130 << 10), "read {read} bytes for a state of {size}");
    }
}

#[async_trait]
impl<S: Checkpoints + Clone + 'static> Checkpoints for Counting<S> {
    async fn append(&self, info: &ThreadInfo, records: Vec<String>) -> Result<()> {
        self.store.append(info, records).await
    }

    async fn records(&self, id: &str) -> Result<Vec<String>> {
        self.store.records(id).await.inspect(|records| self.count(records))
    }

    async fn records_from(&self, id: &str, first: u64) -> Result<Vec<String>> {
        self.store.records_from(id, first).await.inspect(|records| self.count(records))
    }

    async fn cached_state(&self, id: &str) -> Result<Option<String>> {
        self.store.cached_state(id).await.inspect(|cached| self.count(cached.as_slice()))
    }

    async fn cache_state(&self, id: &str, state: String) -> Result<()> {
        self.written.fetch_add(state.len(), SeqCst);
        self.store.cache_state(id, state).await
    }

    async fn threads(&self) -> Result<Vec<ThreadInfo>> {
        self.store.threads().await
    }

    async fn delete_thread(&self, id: &str) -> Result<bool> {
        self.store.delete_thread(id).await
    }
}

/// Each step adds a short message, and rewrites one file with `file_bytes`.
async fn take_steps(store: impl Checkpoints + 'static, steps: usize, file_bytes: usize) -> Thread {
    let mut thread = Thread::open(store, "t").await.unwrap();
    for step in 0..steps {
        thread.state_mut().push(Message::user(step.to_string()));
        thread.state_mut().write_file("/notes", format!("{step:file_bytes$}")).unwrap();
        thread.save().await.unwrap();
    }
    thread
}

#[tokio::test]
async fn a_thread_of_10_000_steps_opens_at_the_cost_of_its_state() {
    let store = Counting::new(InMemory::new());
    let mut thread = take_steps(store.clone(), 10_000, 400).await;
    store.assert_opens_cheaply(thread.state()).await;
    let history: usize = store.records("t").await.unwrap().iter().map(String::len).sum();
    assert!(store.written.load(SeqCst) < 4 * history);

    // After a rewind the state is small again, and so is the cost.
    *thread.state_mut() = thread.state_at(3).await.unwrap();
    thread.save().await.unwrap();
    assert_eq!(thread.state().messages().len(), 3);
    store.assert_opens_cheaply(thread.state()).await;
    assert_eq!(thread.state_at(10_000).await.unwrap().messages().len(), 10_000);
    assert_eq!(thread.history().await.unwrap().len(), 10_001);
}

async fn caches_a_state(store: impl Checkpoints + Clone + 'static) {
    let store = Counting::new(store);
    let thread = take_steps(store.clone(), 50, 20_000).await;
    store.assert_opens_cheaply(thread.state()).await;
    assert_eq!(store.records("t").await.unwrap().len(), 50);

    // A thread of an earlier release has no copy that can be used, and gets one when it is first opened.
    let stale = store.cached_state("t").await.unwrap().unwrap();
    store.cache_state("t", "unreadable".into()).await.unwrap();
    Thread::open(store.clone(), "t").await.unwrap();
    store.assert_opens_cheaply(thread.state()).await;

    // The copy goes with its thread, and a late one is neither kept nor taken for a later thread's.
    store.delete_thread("t").await.unwrap();
    store.cache_state("t", stale.clone()).await.unwrap();
    assert_eq!(store.cached_state("t").await.unwrap(), None);
    let thread = take_steps(store.clone(), 50, 1).await;
    store.cache_state("t", stale).await.unwrap();
    assert_eq!(json!(Thread::open(store, "t").await.unwrap().state()), json!(thread.state()));
}

#[tokio::test]
async fn every_store_caches_a_state() {
    let (folder, postgres) = (tempfile::tempdir().unwrap(), Postgres::new().await);
    caches_a_state(InMemory::new()).await;
    caches_a_state(Database::open(folder.path().join("agent.db")).await.unwrap()).await;
    caches_a_state(Database::connect(&postgres.url).await.unwrap()).await;
}

#[tokio::test]
async fn a_copy_made_in_a_subagents_turn_gives_the_state_of_a_full_replay() {
    let server = Server::answering(|request| match (prompt_of(request), turns(request)) {
        ("go", 0) => calls(&[task("general-purpose", "left"), task("general-purpose", "right")]),
        ("go", _) | (_, 6) => says("done"),
        (name, turn) => {
            let content = turn.to_string().repeat(15_000);
            calls(&[("write_file", json!({"file_path": format!("/{name}"), "content": content}))])
        }
    })
    .await;
    let (store, agent) = (InMemory::new(), server.agent().build().unwrap());
    let mut thread = Thread::open(store.clone(), "t").await.unwrap();
    thread.state_mut().prompt(Message::user("go"));
    assert_eq!(thread.run(&agent, &Context::new()).await.unwrap(), Status::Finished);

    // Each shorter thread gets its copy at its own last checkpoint, and then the rest of the records.
    let records = store.records("t").await.unwrap();
    let info = |count: usize| ThreadInfo::new("t", "", Standing::Unfinished, count as u64, SystemTime::now());
    for count in (records.len() / 2..records.len()).step_by(3) {
        let split = InMemory::new();
        split.append(&info(count), records[..count].to_vec()).await.unwrap();
        Thread::open(split.clone(), "t").await.unwrap();
        assert!(split.cached_state("t").await.unwrap().is_some());
        split.append(&info(records.len()), records[count..].to_vec()).await.unwrap();
        assert!(
            json!(Thread::open(split, "t").await.unwrap().state()) == json!(thread.state()),
            "at {count}"
        );
    }
    assert!(json!(Thread::open(store, "t").await.unwrap().state()) == json!(thread.state()));
}
