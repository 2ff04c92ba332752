//! Checkpoints, and what a crash leaves.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use agent_core::{
    CallLimit, Checkpoints, Context, Database, Error, ErrorKind, InMemory, Message, Result, Standing, Status,
    Thread, ThreadInfo, async_trait, tool,
};
use serde_json::json;

use crate::{execute::Recorder, postgres::Postgres, server::*};

async fn prompted(store: impl Checkpoints + 'static, id: &str, prompt: &str) -> Thread {
    let mut thread = Thread::open(store, id).await.unwrap();
    thread.state_mut().prompt(Message::user(prompt));
    thread
}

async fn keeps_threads_with_their_history(store: impl Checkpoints + Clone + 'static) {
    let delete = ("delete", json!({"file_path": "/a"}));
    let server =
        Server::start([calls(&[write("/a"), write("/b")]), says("one"), calls(&[delete]), says("two")]).await;
    let agent = server.agent().build().unwrap();
    for prompt in ["first\nline", "second"] {
        let mut thread = prompted(store.clone(), "t", prompt).await;
        thread.state_mut().write_file("/raw", &b"\xff"[..]).unwrap();
        assert_eq!(thread.run(&agent, &Context::new()).await.unwrap(), Status::Finished);
        assert_eq!(json!(Thread::open(store.clone(), "t").await.unwrap().state()), json!(thread.state()));
    }
    let (mut thread, mut rival) =
        (Thread::open(store.clone(), "t").await.unwrap(), prompted(store.clone(), "t", "late").await);
    let history = thread.history().await.unwrap();
    let first_end = history.iter().find(|checkpoint| checkpoint.standing == Standing::Finished).unwrap();
    *thread.state_mut() = thread.state_at(first_end.number).await.unwrap();
    thread.save().await.unwrap();
    assert_eq!(rival.run(&agent, &Context::new()).await.unwrap_err().kind(), ErrorKind::Conflict);

    let thread = Thread::open(store.clone(), "t").await.unwrap();
    assert_eq!((thread.state().answer().unwrap(), thread.state().file_paths().len()), ("one".into(), 3));
    assert_eq!(thread.state_at(history.len() as u64).await.unwrap().answer().unwrap(), "two");
    assert_has(thread.state_at(99).await.unwrap_err(), "no checkpoint 99");
    prompted(store.clone(), "u", "other").await.save().await.unwrap();
    let listed = store
        .threads()
        .await
        .unwrap()
        .into_iter()
        .map(|info| (info.title, info.standing))
        .collect::<Vec<_>>();
    assert_eq!(listed, [("other".into(), Standing::Unfinished), ("first".into(), Standing::Finished)]);
    assert_eq!(
        [store.delete_thread("t").await.unwrap(), store.delete_thread("t").await.unwrap()],
        [true, false]
    );
    assert_eq!(store.records("t").await.unwrap(), [""; 0]);
}

#[tokio::test]
async fn every_store_keeps_threads() {
    let folder = tempfile::tempdir().unwrap();
    keeps_threads_with_their_history(InMemory::new()).await;
    keeps_threads_with_their_history(Database::open(folder.path().join("agent.db")).await.unwrap()).await;
    let postgres = Postgres::new().await;
    keeps_threads_with_their_history(Database::connect(&postgres.url).await.unwrap()).await;
}

#[tokio::test]
async fn a_newer_database_or_checkpoint_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("agent.db");
    let store = Database::open(&path).await.unwrap();
    let info = ThreadInfo::new("t", "", Standing::Finished, 1, std::time::SystemTime::now());
    store.append(&info, vec![json!({"version": 99, "at_millis": 0}).to_string()]).await.unwrap();
    assert_has(Thread::open(store, "t").await.unwrap_err(), "upgrade Berth");
    let pool = sqlx::SqlitePool::connect(path.to_str().unwrap()).await.unwrap();
    sqlx::query("PRAGMA user_version = 99").execute(&pool).await.unwrap();
    assert_has(Database::open(&path).await.unwrap_err(), "format 99");
    let postgres = Postgres::new().await;
    Database::connect(&postgres.url).await.unwrap();
    postgres.execute("UPDATE berth_agent.format SET version = 99").await;
    assert_has(Database::connect(&postgres.url).await.unwrap_err(), "format 99");
}

#[tokio::test]
async fn a_long_thread_grows_in_step_with_its_length() {
    let server = Server::answering(|request| match turns(request) {
        200 => says("done"),
        turn => calls(&[write(&format!("/{turn:03}"))]),
    })
    .await;
    let store = InMemory::new();
    let agent =
        server.agent().middleware(CallLimit::model(500)).middleware(CallLimit::tools(500).per_thread());
    let _ =
        prompted(store.clone(), "t", "go").await.run(&agent.build().unwrap(), &Context::new()).await.unwrap();
    let records = store.records("t").await.unwrap();
    let (early, late) = records.split_at(records.len() / 2);
    assert!(late.concat().len() < early.concat().len() * 11 / 10);
}

/// Dies at a chosen write, as if the process had been killed just before it.
#[derive(Clone)]
struct Dying(InMemory, Arc<AtomicUsize>);

#[async_trait]
impl Checkpoints for Dying {
    async fn append(&self, info: &ThreadInfo, records: Vec<String>) -> Result<()> {
        self.1
            .fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1))
            .map_err(|_| Error::new(ErrorKind::Storage, "dead"))?;
        self.0.append(info, records).await
    }

    async fn records(&self, id: &str) -> Result<Vec<String>> {
        self.0.records(id).await
    }

    async fn threads(&self) -> Result<Vec<ThreadInfo>> {
        self.0.threads().await
    }

    async fn delete_thread(&self, id: &str) -> Result<bool> {
        self.0.delete_thread(id).await
    }
}

#[tokio::test]
async fn a_death_at_any_checkpoint_repeats_only_what_is_safe() {
    let server = Server::answering(|request| {
        let name = prompt_of(request);
        let own = [
            ("pay", json!({"text": name})),
            ("look", json!({"text": name})),
            ("execute", json!({"command": name})),
        ];
        match (turns(request), name) {
            (0, _) => calls(&own),
            (1, "parent") => calls(&[task("general-purpose", "left"), task("general-purpose", "right")]),
            _ => says(&results_in(request).join("|")),
        }
    })
    .await;
    let mut unknown = 0;
    for writes in 1.. {
        let (paid, sandbox, store) =
            (Arc::new(Mutex::new(Vec::new())), Recorder::succeeding(), InMemory::new());
        let ledger = paid.clone();
        let pay = tool("pay", "", move |Text { text }, _| {
            ledger.lock().unwrap().push(text);
            async { Ok("paid") }
        });
        let look = tool("look", "", async |_: Text, _| Ok("seen")).repeatable();
        let agent = server.agent().sandbox(sandbox.clone()).tool(pay).tool(look).build().unwrap();
        let mut first = prompted(Dying(store.clone(), Arc::new(writes.into())), "t", "parent").await;
        if first.run(&agent, &Context::new()).await.is_ok() {
            break;
        }
        let mut second = Thread::open(store, "t").await.unwrap();
        assert_eq!(second.run(&agent, &Context::new()).await.unwrap(), Status::Finished);
        let answer = second.state().answer().unwrap();
        assert_eq!(
            (answer.matches("seen").count(), answer.matches("exit code 0").count()),
            (3, 3),
            "{answer}"
        );
        assert_eq!(answer.matches("paid").count() + answer.matches("is unknown").count(), 3, "{answer}");
        unknown += answer.matches("is unknown").count();
        let (mut paid, ids) =
            (paid.lock().unwrap().clone(), sandbox.commands().into_iter().map(|command| command.id));
        paid.sort();
        assert_eq!(paid, ["left", "parent", "right"], "after {writes} writes");
        assert_eq!(ids.collect::<std::collections::HashSet<_>>().len(), 3, "after {writes} writes");
    }
    // The subagents' writes can merge, so only the parent's payment is sure to be cut at some point.
    assert!(unknown >= 1);
}

#[tokio::test]
async fn checkpoints_and_the_store_share_a_database() {
    let (folder, postgres) = (tempfile::tempdir().unwrap(), Postgres::new().await);
    holds_checkpoints_and_files(Database::open(folder.path().join("agent.db")).await.unwrap()).await;
    holds_checkpoints_and_files(Database::connect(&postgres.url).await.unwrap()).await;
}

async fn holds_checkpoints_and_files(store: Database) {
    let reads = vec![("read_file", json!({"file_path": "/a"})); 8];
    let server = Server::start([calls(&[write("/a")]), calls(&reads), says("done")]).await;
    let agent = server
        .agent()
        .files(agent_core::backend::StoreFiles::new(store.clone(), |_| Some(Vec::new())))
        .build()
        .unwrap();
    let mut thread = prompted(store, "t", "go").await;
    assert_eq!(thread.run(&agent, &Context::new()).await.unwrap(), Status::Finished);
    assert!(results(thread.state()).iter().all(|result| !result.is_error));
}

#[tokio::test]
async fn a_call_that_failed_fatally_is_not_made_again_and_still_counts() {
    let pay = || calls(&[("pay", json!({"text": ""}))]);
    let server = Server::start([pay(), pay(), says("done")]).await;
    let pay = tool("pay", "", async |_: Text, _| Err::<(), _>(Error::new(ErrorKind::Other, "down").into()));
    let agent = server.agent().tool(pay).middleware(agent_core::CallLimit::tool("pay", 1)).build().unwrap();
    let mut thread = prompted(InMemory::new(), "t", "go").await;
    thread.run(&agent, &Context::new()).await.unwrap_err();
    assert_eq!(thread.run(&agent, &Context::new()).await.unwrap(), Status::Finished);
    let texts = result_texts(thread.state());
    assert!(texts[0].contains("is unknown") && texts[1].contains("limit of 1"), "{texts:?}");
}
