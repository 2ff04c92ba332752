//! What a thread has in a sandbox goes with the thread, and a thread hears if its sandbox's files are gone.

use std::fs;

use berth_client::{ErrorKind, Sandbox, ThreadStatus};
use serde_json::{Value, json};

use crate::{
    agent_erasure::database_holds,
    agent_service::{BUSYBOX, execute},
    support::{agents::*, cli::finish, model::*, proxy::Proxy, *},
};

/// A call whose result is offloaded, and holds `mark` in its middle.
fn large_result(mark: &str) -> Value {
    execute(&format!("seq 20000; echo {mark}; seq 20000"))
}

/// How many offloaded files hold `mark`.
async fn files_with(sandbox: &Sandbox, mark: &str) -> usize {
    run(sandbox, &format!("grep -rl {mark} /large_tool_results /conversation_history"))
        .await
        .text()
        .lines()
        .count()
}

/// Runs SQL on the file of the agent service `a`.
async fn alter(service: &Service, sql: &'static str) {
    let database =
        sqlx::SqlitePool::connect(service.path("a/agent-service.db").to_str().unwrap()).await.unwrap();
    sqlx::raw_sql(sql).execute(&database).await.unwrap();
    database.close().await;
}

#[tokio::test]
async fn offloaded_text_goes_with_its_thread_unless_a_branch_needs_it() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let agents = Listening::agents(&service, &model, "a", "serve.snapshots = 2").await;
    let client = agents.client(&service.token);
    let (id, other) = (new_thread(&client, "ada").await, new_thread(&client, "ada").await);
    let work = json!([large_result("quince")]).to_string();
    let subagent = json!(["task", {"subagent_type": "general-purpose", "description": work}]);
    turn(&client, &id, json!([large_result("quince"), subagent])).await;
    client.start(&id, "quince\n".repeat(40_000)).await.unwrap();
    client.wait(&id).await.unwrap();
    turn(&client, &other, json!([large_result("medlar")])).await;
    let (heir, stranger) =
        (client.branch(&id, None, false).await.unwrap(), client.branch(&other, None, false).await.unwrap());
    let sandbox = async |key: Option<String>| service.client().get(key.unwrap()).await.unwrap();
    let own = sandbox(Some("ada".into())).await;
    assert_eq!(files_with(&own, "quince").await, 3);

    client.delete_thread(&id).await.unwrap();
    assert_eq!((files_with(&own, "quince").await, files_with(&own, "medlar").await), (0, 1));
    assert_eq!(files_with(&sandbox(stranger.sandbox_key).await, "quince").await, 0);
    assert_eq!(files_with(&sandbox(heir.sandbox_key).await, "quince").await, 3);
    client.delete_thread(&heir.id).await.unwrap();
    assert!(!database_holds(&service, "a", "quince"));

    // The other thread's snapshot is from before the deletion.
    client.rewind(&other, 1, false).await.unwrap();
    until("the restored text is removed again", async || files_with(&own, "quince").await == 0).await;
}

#[tokio::test]
async fn a_deletion_is_finished_after_an_outage_and_a_crash() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let proxy = Proxy::to_service(service.address());
    fs::write(service.path("a.toml"), "model = 'openai-chat:scripted'\nserve.snapshots = 1").unwrap();
    let mut command = serve(&service, &model, "a");
    command.env("BERTH_URL", &proxy.url);
    let mut agents = Listening::start(&service, command, "127.0.0.1:0").await;
    let client = agents.client(&service.token);
    let id = new_thread(&client, "ada").await;
    turn(&client, &id, json!([large_result("quince")])).await;

    // Calls about the sandbox are cut, and the check of a token is not.
    proxy.cut_each_at("\n\x03ada");
    tokio::select! {
        _ = client.delete_thread(&id) => {}
        () = until("it has tried", async || proxy.snared() > 0) => {}
    }
    let sandbox = service.client().get("ada").await.unwrap();
    assert_eq!(files_with(&sandbox, "quince").await, 1);
    agents.kill_and_restart(&service, &model, "a").await;
    assert_fails(client.thread(&id).await, ErrorKind::ThreadNotFound, "no such thread");
    until("the text and the snapshot are gone", async || {
        files_with(&sandbox, "quince").await == 0
            && service.client().snapshots(None).await.unwrap().is_empty()
    })
    .await;
}

#[tokio::test]
async fn a_snapshot_or_a_fork_that_got_no_record_is_collected() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let mut agents = Listening::agents(&service, &model, "a", "serve.snapshots = 5").await;
    let (client, admin) = (agents.client(&service.token), service.client());
    let id = new_thread(&client, "ada").await;
    turn(&client, &id, json!([])).await;
    admin.get("ada").await.unwrap().snapshot("the user's own").await.unwrap();
    let kept = admin.snapshots(None).await.unwrap();

    // This leaves the database as a crash would, just after the snapshot of the second point.
    let refuse = "CREATE TRIGGER refuse BEFORE UPDATE ON served WHEN json_array_length(new.record, '$.points') > 1 \
        BEGIN SELECT raise(FAIL, 'no second point'); END";
    alter(&service, refuse).await;
    assert_has(&turn(&client, &id, json!([])).await.error.unwrap(), "no second point");

    let forking = async {
        until("the fork exists", async || admin.list().await.unwrap().len() == 2).await;
        agents.signal(rustix::process::Signal::KILL);
    };
    // The branch gets no record even if the kill comes late.
    let hold = "CREATE TRIGGER hold BEFORE UPDATE ON served WHEN old.sandbox_key <> 'ada' \
        BEGIN SELECT raise(FAIL, 'no branch'); END";
    alter(&service, hold).await;
    tokio::select! {
        _ = client.branch(&id, None, false) => {}
        () = forking => {}
    }
    agents.kill_and_restart(&service, &model, "a").await;
    until("only what has an owner is left", async || {
        admin.snapshots(None).await.unwrap() == kept && admin.list().await.unwrap().len() == 1
    })
    .await;
    assert_eq!(client.threads(None).await.unwrap().len(), 1);
}

#[tokio::test]
async fn the_command_line_removes_offloaded_text_even_if_it_must_wait_for_the_service() {
    let (mut service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    for thread in ["quince", "medlar", "damson"] {
        let script = json!([large_result(thread)]).to_string();
        let args = ["run", "--model=openai-chat:scripted", "--sandbox=ada", "--thread", thread, &script];
        finish(&mut model.agent(&service, &args)).await.ok();
    }
    service.kill();
    let removed = service.berth(&["agent", "rm", "--thread=quince"]).await;
    assert_has(&removed.stderr, "still in a sandbox");
    removed.ok();
    service.launch().await;
    service.berth(&["agent", "rm", "--thread=medlar"]).await.ok();
    let sandbox = service.client().get("ada").await.unwrap();
    for (mark, files) in [("quince", 0), ("medlar", 0), ("damson", 1)] {
        assert_eq!(files_with(&sandbox, mark).await, files, "{mark}");
    }
}

#[tokio::test]
async fn a_run_reports_lost_files_and_a_rewind_needs_no_old_disk() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let agents = Listening::agents(&service, &model, "a", "serve.snapshots = 3").await;
    let client = agents.client(&service.token);
    let id = new_thread(&client, "ada").await;
    turn(&client, &id, json!([execute("echo precious > a")])).await;
    turn(&client, &id, json!([])).await;
    let sandbox = service.client().get("ada").await.unwrap();
    service.remove_storage(&sandbox).await;

    let asked = model.requests().len();
    let failed = turn(&client, &id, json!([execute("cat a")])).await;
    assert_eq!((failed.status, model.requests().len()), (ThreadStatus::Failed, asked));
    assert_has(&failed.error.unwrap(), "rewind the thread");
    client.rewind(&id, 2, false).await.unwrap();
    assert_has(&turn(&client, &id, json!([execute("cat a")])).await.answer.unwrap(), "precious");

    sandbox.destroy().await.unwrap();
    let mut events = client.events(&id, turn(&client, &id, json!([])).await.run_offset);
    let mut warnings = Vec::new();
    while let Some(event) = events.next().await.unwrap() {
        warnings.extend((event.kind == "warning").then_some(event.data));
    }
    assert!(matches!(&warnings[..], [only] if only.contains("its files are gone")), "{warnings:?}");
}
