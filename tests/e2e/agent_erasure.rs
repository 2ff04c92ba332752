//! Removing a tenant or erasing a user reaches the agent service. The model is scripted.

use std::fs;

use berth_client::{AgentClient, ErrorKind, NewToken};
use serde_json::{Value, json};

use crate::{
    agent_service::{BUSYBOX, execute, held, until_file},
    agent_tasks::start_task,
    support::{
        agents::{postgres::Postgres, *},
        model::*,
        *,
    },
};

const MEMORY: &str = "routes = { '/memories' = 'store' }\nmemory = ['/memories/notes']\n";
const TASKS: &str = "[[async_subagents]]\nname = 'default'\ndescription = 'Works.'\n";

fn remember(text: &str) -> Value {
    json!(["write_file", {"file_path": "/memories/notes", "content": text}])
}

/// What the agent finds in the user's memory, in a new thread.
async fn recall(client: &AgentClient, user: &str) -> String {
    let script = json!([["read_file", {"file_path": "/memories/notes"}]]);
    turn(client, &new_thread(client, user).await, script).await.answer.unwrap()
}

/// Whether any file of the agent service's database holds `text`, even outside its rows.
pub(crate) fn database_holds(service: &Service, folder: &str, text: &str) -> bool {
    ["", "-wal"].iter().any(|ending| {
        let bytes = fs::read(service.path(&format!("{folder}/agent-service.db{ending}"))).unwrap_or_default();
        String::from_utf8_lossy(&bytes).contains(text)
    })
}

pub(crate) async fn tenant_token(service: &Service, tenant: &str) -> String {
    service.client().create_token(NewToken::new().tenant(tenant)).await.unwrap().1
}

async fn sandbox_keys(service: &Service) -> Vec<String> {
    service.client().list().await.unwrap().into_iter().map(|sandbox| sandbox.key).collect()
}

#[tokio::test]
async fn a_new_tenant_of_a_removed_ones_name_gets_nothing() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let agents = Listening::agents(&service, &model, "a", &format!("{MEMORY}serve.sandbox = false")).await;
    let old = agents.client(&tenant_token(&service, "acme").await);
    let neighbour = agents.client(&tenant_token(&service, "acme2").await);
    let id = new_thread(&old, "ada").await;
    turn(&old, &id, json!([remember("likes-figs")])).await;
    turn(&neighbour, &new_thread(&neighbour, "ada").await, json!([remember("likes-plums")])).await;
    assert_has(&recall(&old, "ada").await, "likes-figs");
    assert!(database_holds(&service, "a", "likes-figs"));

    service.client().delete_tenant("acme").await.unwrap();
    let new = agents.client(&tenant_token(&service, "acme").await);
    assert_eq!(new.threads(None).await.unwrap(), []);
    assert_fails(new.thread(&id).await, ErrorKind::ThreadNotFound, "no such thread");
    recall(&new, "ada").await;
    assert!(!model.requests().last().unwrap().to_string().contains("likes-figs"));
    until("the text has left the file", async || !database_holds(&service, "a", "likes-figs")).await;
    assert_has(&recall(&neighbour, "ada").await, "likes-plums");
}

#[tokio::test]
async fn erasing_a_user_ends_their_runs_and_branches_and_makes_no_new_sandbox() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let agents =
        Listening::agents(&service, &model, "a", &format!("{MEMORY}serve.snapshots = 1\n{TASKS}")).await;
    let client = agents.client(&service.token);
    let (id, other) = (new_thread(&client, "ada").await, new_thread(&client, "bob").await);
    turn(&client, &other, json!([remember("likes-plums")])).await;
    turn(&client, &id, json!([remember("likes-figs")])).await;
    let branch = client.branch(&id, None, false).await.unwrap().id;
    client.start(&branch, json!([held("likes-figs")]).to_string()).await.unwrap();
    // The erasure fails this task, and its end would wake the parent in a new sandbox.
    turn(&client, &id, json!([start_task("default", json!([held("task")]))])).await;
    until_file(&client, &id, "task").await;
    until_file(&client, &branch, "likes-figs").await;

    // No call reaches the agent service, so it must find out by itself.
    service.client().erase_user("ada").await.unwrap();
    until("the text has left the file", async || !database_holds(&service, "a", "likes-figs")).await;
    until("only the other user's sandbox and snapshot are left", async || {
        let snapshots = service.client().snapshots(None).await.unwrap();
        sandbox_keys(&service).await == ["bob"] && snapshots.iter().map(|each| &each.key).eq(["bob"])
    })
    .await;
    assert!(client.threads(None).await.unwrap().iter().map(|thread| &thread.id).eq([&other]));
    assert_has(&recall(&client, "bob").await, "likes-plums");
}

#[tokio::test]
async fn an_erasure_during_an_outage_is_made_up_for_and_spares_what_came_later() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let agents = Listening::agents(&service, &model, "a", MEMORY).await;
    let client = agents.client(&service.token);
    let id = new_thread(&client, "ada").await;
    client.start(&id, json!([remember("likes-figs"), held("first")]).to_string()).await.unwrap();
    until_file(&client, &id, "first").await;
    agents.signal(rustix::process::Signal::KILL);
    agents.ended().await;
    service.client().erase_user("ada").await.unwrap();

    let asked = model.requests().len();
    let mut agents = Listening::agents(&service, &model, "a", MEMORY).await;
    let client = agents.client(&service.token);
    assert_eq!(client.threads(None).await.unwrap(), []);
    assert!(!database_holds(&service, "a", "likes-figs"));
    assert_eq!((sandbox_keys(&service).await, model.requests().len()), (vec![], asked));

    let later = new_thread(&client, "ada").await;
    turn(&client, &later, json!([remember("likes-plums"), execute("touch kept")])).await;
    service.client().erase_user("bob").await.unwrap();
    agents.kill_and_restart(&service, &model, "a").await;
    assert_has(&recall(&client, "ada").await, "likes-plums");
    client.file(&later, "kept").await.unwrap();
}

#[tokio::test]
async fn a_service_with_a_tenants_token_erases_that_tenant() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let token = tenant_token(&service, "acme").await;
    let config = format!("model = 'openai-chat:scripted'\n{MEMORY}serve.sandbox = false");
    fs::write(service.path("a.toml"), config).unwrap();
    let mut command = serve(&service, &model, "a");
    command.env("BERTH_TOKEN", &token);
    let agents = Listening::start(&service, command, "127.0.0.1:0").await;
    let client = agents.client(&token);
    for user in ["ada", "bob"] {
        turn(&client, &new_thread(&client, user).await, json!([remember(&format!("{user}-likes-figs"))]))
            .await;
    }
    service.client_with(&token).erase_user("ada").await.unwrap();
    assert_eq!(client.threads(None).await.unwrap().len(), 1);
    assert!(!database_holds(&service, "a", "ada-likes") && database_holds(&service, "a", "bob-likes"));
    service.client().delete_tenant("acme").await.unwrap();
    until("the text has left the file", async || !database_holds(&service, "a", "likes-figs")).await;
}

#[tokio::test]
async fn one_replica_erases_a_user_whose_run_is_on_another() {
    let (service, postgres) = (Service::with(BUSYBOX).await, Postgres::new().await);
    let again =
        |request: &Value| request.to_string().contains("Go on for ever.").then(|| remember("likes-figs"));
    let model = ScriptedModel::answering(again).await;
    let config =
        format!("{MEMORY}max_steps = 1000000\nserve.sandbox = false\nserve.database = '{}'", postgres.url);
    let a = Listening::agents(&service, &model, "a", &config).await;
    let b = Listening::agents(&service, &model, "b", &config).await;
    let (running, erasing) = (a.client(&service.token), b.client(&service.token));
    turn(&running, &new_thread(&running, "bob").await, json!([remember("likes-plums")])).await;
    running.start(&new_thread(&running, "ada").await, "Go on for ever.").await.unwrap();
    until("it has written", async || model.requests().len() > 4).await;

    service.client().erase_user("ada").await.unwrap();
    assert_eq!(erasing.threads(Some("ada")).await.unwrap(), []);
    assert_has(&recall(&erasing, "bob").await, "likes-plums");
    let dump = std::process::Command::new("pg_dump").arg(&postgres.url).output().unwrap();
    let dump = String::from_utf8_lossy(&dump.stdout);
    assert!(dump.contains("likes-plums") && !dump.contains("likes-figs") && !dump.contains("\"ada\""));
}
