//! Several `berth agent serve` on one Postgres, and the move there from SQLite. The model is scripted.

use berth_client::{AgentClient, ErrorKind, Prompt, ThreadStatus};
use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::json;

use crate::{
    agent_service::{BUSYBOX, execute, held, until_file},
    agent_tasks::start_task,
    support::{
        agents::{postgres::Postgres, *},
        cli::finish,
        model::*,
        proxy::Proxy,
        *,
    },
};

struct Site {
    service: Service,
    model: ScriptedModel,
    postgres: Postgres,
}

impl Site {
    async fn new() -> Self {
        let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
        Self { service, model, postgres: Postgres::new().await }
    }

    async fn replica(&self, name: &str, config: &str) -> (Listening, AgentClient) {
        let config = format!("serve.database = '{}'\n{config}", self.postgres.url);
        let replica = Listening::agents(&self.service, &self.model, name, &config).await;
        let client = replica.client(&self.service.token);
        (replica, client)
    }

    async fn release_commands(&self) {
        self.service.client().get("ada").await.unwrap().write("go", "").await.unwrap();
    }
}

/// The cause of each run, once the thread is idle. No event may be missing.
async fn causes(client: &AgentClient, id: &str) -> Vec<String> {
    let (mut events, mut causes, mut offset) = (client.events(id, 0), Vec::new(), 0);
    while let Some(event) = events.next().await.unwrap() {
        assert_eq!(event.offset, offset);
        offset += 1;
        if event.kind == "run_started" {
            let data: serde_json::Value = serde_json::from_str(&event.data).unwrap();
            causes.push(data["cause"].as_str().unwrap().into());
        }
    }
    causes
}

#[tokio::test]
async fn any_replica_serves_any_request_and_the_quota_is_exact() {
    let (site, config) = (Site::new().await, "serve.runs_per_user = 2\nserve.snapshots = 2");
    let ((_a, a), (_b, b)) = tokio::join!(site.replica("a", config), site.replica("b", config));
    let id = new_thread(&a, "ada").await;
    turn(&b, &id, json!([execute("echo precious > a")])).await;
    turn(&a, &id, json!([execute("rm a")])).await;
    assert_fails(a.thread("no\0such").await, ErrorKind::ThreadNotFound, "no such");

    let (clients, script) = ([&a, &b], json!([held("many")]).to_string());
    let ids = join_all((0..8).map(|at| new_thread(clients[at % 2], "ada"))).await;
    let starts =
        join_all(ids.iter().enumerate().map(|(at, id)| clients[at % 2].start(id, script.clone()))).await;
    let mut running = Vec::new();
    for (at, start) in starts.into_iter().enumerate() {
        match start {
            Ok(_) => running.push(at),
            refused => assert_fails(refused, ErrorKind::QuotaExceeded, "2 runs"),
        }
    }
    assert_eq!(running.len(), 2);
    for client in clients {
        assert_fails(client.rewind(&id, 2, false).await, ErrorKind::ThreadBusy, "another thread");
    }
    for at in running {
        assert_eq!(clients[1 - at % 2].cancel(&ids[at]).await.unwrap().status, ThreadStatus::Cancelled);
    }
    b.rewind(&id, 2, false).await.unwrap();
    assert_eq!(a.file(&id, "a").await.unwrap(), "precious\n");

    let starts = join_all(clients.map(|client| client.start(&id, json!([held("one")]).to_string()))).await;
    assert_eq!(starts.iter().filter(|start| start.is_ok()).count(), 1);
    let other = clients[usize::from(starts[0].is_ok())];
    until_file(other, &id, "one").await;
    other.start(&id, Prompt::new("[]").interrupt()).await.unwrap();
    assert_eq!(causes(&a, &id).await, ["prompt"; 4]);
    assert_eq!(b.thread(&id).await.unwrap().status, ThreadStatus::Finished);
    a.delete_thread(&id).await.unwrap();
    assert_eq!(b.threads(None).await.unwrap().len(), 8);
}

#[tokio::test]
async fn a_commit_counts_if_only_its_reply_is_lost() {
    let site = Site::new().await;
    let address = site.postgres.url.split(['@', '/']).nth(3).unwrap();
    let proxy = Proxy::to_service(address);
    let url = site.postgres.url.replace(address, proxy.url.trim_start_matches("http://"));
    let config = format!("serve.database = '{url}?sslmode=disable'");
    let replica = Listening::agents(&site.service, &site.model, "a", &config).await;
    let client = replica.client(&site.service.token);

    // Postgres's message that a COMMIT is done.
    proxy.cut_each_at("C\0\0\0\x0bCOMMIT");
    let id = new_thread(&client, "ada").await;
    client.start(&id, json!([held("once")]).to_string()).await.unwrap();
    client.start(&id, Prompt::new(json!([execute("cat once")]).to_string()).enqueue()).await.unwrap();
    until_file(&client, &id, "once").await;
    site.release_commands().await;
    assert_eq!(causes(&client, &id).await, ["prompt"; 2]);
    let finished = client.thread(&id).await.unwrap();
    assert!(results(finished.answer.as_ref().unwrap())[0].starts_with("ran\n["));
    assert!(proxy.snared() > 5);

    // The client's message that asks for one.
    proxy.cut_each_at("Q\0\0\0\x0bCOMMIT");
    assert_fails(client.start(&id, "[]").await, ErrorKind::Internal, "database");
    assert_eq!(client.thread(&id).await.unwrap(), finished);
}

#[tokio::test]
async fn a_run_is_taken_over_only_from_a_dead_replica_and_its_command_runs_once() {
    let site = Site::new().await;
    let (mut owner, mut client) = site.replica("first", "").await;
    let id = new_thread(&client, "ada").await;
    client.start(&id, json!([held("once")]).to_string()).await.unwrap();
    until_file(&client, &id, "once").await;
    for signal in [Signal::KILL, Signal::TERM, Signal::STOP] {
        let heir;
        (heir, client) = site.replica("heir", "").await;
        let (mut events, mut restarts) = (client.events(&id, 0), 0);
        let wanted =
            [Signal::KILL, Signal::TERM, Signal::STOP].iter().position(|each| *each == signal).unwrap() + 1;
        turn(&client, &new_thread(&client, "ada").await, json!([])).await;
        owner.signal(signal);
        while restarts < wanted {
            let event = events.next().await.unwrap().unwrap();
            restarts += usize::from(event.kind == "run_started" && event.data.contains("restart"));
        }
        if signal == Signal::STOP {
            owner.signal(Signal::CONT);
            let (code, said) = owner.ended().await;
            assert!(code == Some(1) && said.contains("lost its session"), "{code:?} {said}");
        }
        owner = heir;
    }
    let (_late, late) = site.replica("late", "").await;
    turn(&late, &new_thread(&late, "ada").await, json!([])).await;
    site.release_commands().await;
    assert_eq!(causes(&late, &id).await, ["prompt", "restart", "restart", "restart"]);
    assert_has(&late.thread(&id).await.unwrap().answer.unwrap(), "once is done");
    assert_eq!(late.file(&id, "once").await.unwrap(), "ran\n");

    site.postgres
        .execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
             WHERE datname = current_database() AND pid <> pg_backend_pid()",
        )
        .await;
    assert_has(&owner.ended().await.1, "lost its session");
}

#[tokio::test]
async fn a_dead_replicas_tasks_and_vigils_still_wake_their_parents() {
    let site = Site::new().await;
    let far = Listening::agents(&site.service, &site.model, "far", "").await;
    let config = format!(
        "[[async_subagents]]\nname = 'default'\ndescription = 'Works.'\n\
         [[async_subagents]]\nname = 'far'\ndescription = 'Works.'\nagent = 'default'\n\
         url = '{}'\ntoken = '${{BERTH_TOKEN}}'",
        far.url
    );
    let ((first, a), (_b, b)) = (site.replica("a", &config).await, site.replica("b", &config).await);
    let (near, distant) = (new_thread(&a, "ada").await, new_thread(&a, "ada").await);
    turn(&a, &near, json!([start_task("default", json!([held("task")]))])).await;
    turn(&a, &distant, json!([start_task("far", json!([held("task")]))])).await;
    until_file(&b, &near, "task").await;
    first.signal(Signal::KILL);
    site.release_commands().await;
    site.service.client().sandbox("default/ada").await.unwrap().write("go", "").await.unwrap();
    for id in [&near, &distant] {
        until("it is woken", async || b.messages(id).await.unwrap().concat().contains("task is done\\"))
            .await;
    }
    assert_eq!(b.file(&near, "task").await.unwrap(), "ran\n");
}

#[tokio::test]
async fn a_rewind_that_a_dead_replica_left_is_finished_unasked() {
    let (site, config) = (Site::new().await, "serve.snapshots = 2");
    let ((first, a), (_b, b)) = tokio::join!(site.replica("a", config), site.replica("b", config));
    let id = new_thread(&a, "ada").await;
    let before = turn(&a, &id, json!([execute("echo precious > a")])).await;
    turn(&a, &id, json!([execute("rm a")])).await;
    first.signal(Signal::KILL);
    // What a rewind to point 2 stores before it restores anything.
    site.postgres
        .execute(
            "UPDATE berth_agent.served SET has_work = true, restores = true, replica = 0, \
             record = jsonb_set(record::jsonb, '{rewinding}', record::jsonb #> '{points,1}')::text",
        )
        .await;
    until("it is rewound", async || b.thread(&id).await.unwrap().messages == before.messages).await;
    assert_eq!(b.file(&id, "a").await.unwrap(), "precious\n");
}

#[tokio::test]
async fn migrate_moves_threads_memory_and_a_run_to_postgres() {
    let (site, config) = (Site::new().await, "routes = { '/memories' = 'store' }");
    let migrate = async |folder| {
        let mut command = site.service.command(&["agent", "migrate", "--data-dir", folder]);
        finish(command.env("BERTH_DATABASE", &site.postgres.url)).await
    };
    let old = Listening::agents(&site.service, &site.model, "old", config).await;
    let client = old.client(&site.service.token);
    let (done, running) = (new_thread(&client, "ada").await, new_thread(&client, "ada").await);
    let before =
        turn(&client, &done, json!([["write_file", {"file_path": "/memories/n", "content": "figs"}]])).await;
    client.start(&running, json!([held("once")]).to_string()).await.unwrap();
    until_file(&client, &running, "once").await;
    migrate("old").await.assert_fails(1, &["agent service uses", "stop it"]);
    migrate("elsewhere").await.assert_fails(1, &["there is no", "--data-dir"]);
    old.signal(Signal::TERM);
    old.ended().await;
    migrate("old").await.assert_fails(0, &["every thread (2)"]);
    migrate("old").await.assert_fails(1, &["data already"]);

    let (_new, client) = site.replica("new", config).await;
    assert_eq!(client.thread(&done).await.unwrap(), before);
    site.release_commands().await;
    assert_eq!(causes(&client, &running).await, ["prompt", "restart"]);
    assert_eq!(client.file(&running, "once").await.unwrap(), "ran\n");
    let fresh = new_thread(&client, "ada").await;
    let read = turn(&client, &fresh, json!([["read_file", {"file_path": "/memories/n"}]])).await;
    assert_has(&read.answer.unwrap(), "figs");
    let listed = client.threads(None).await.unwrap().into_iter().map(|thread| thread.id);
    assert_eq!(Vec::from_iter(listed), [fresh, running, done]);
}
