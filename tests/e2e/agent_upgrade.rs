//! Threads and memory that version 0.1.0 stored under tenants' names go to the right tenants.

use berth_client::{AgentClient, Decision};
use serde_json::json;

use crate::{
    agent_erasure::{database_holds, tenant_token},
    formats::{AGENT, FIRST, SERVICE, assert_read, reads},
    support::{agents::*, model::*, *},
};

/// The id of a tenant's copy of the thread. Like every id that the service has made, it has 24 hexadecimal digits.
fn thread_of(tenant: &str) -> String {
    format!("{:0>24}", String::from_iter(tenant.bytes().map(|byte| format!("{byte:x}"))))
}

/// SQL for either database that gives each of these tenants a copy of the fixture's thread and memory.
fn copies() -> String {
    let copy = |(number, tenant)| {
        let id = thread_of(tenant);
        format!(
            r#"INSERT INTO served SELECT {number}, '{id}', '{tenant}', "user", sandbox_key, status, has_work,
                replace(replace(record, id, '{id}'), '"tenant":"default"', '"tenant":"{tenant}"'), replica, restores
                FROM served WHERE number = 1;
            INSERT INTO threads SELECT '{id}', title, standing, checkpoints, updated_at
                FROM threads WHERE id NOT LIKE '000000%';
            INSERT INTO checkpoints SELECT '{id}', number, record FROM checkpoints WHERE thread NOT LIKE '000000%';
            INSERT INTO events SELECT '{id}', position, type, data FROM events WHERE thread NOT LIKE '000000%';
            INSERT INTO store SELECT replace(namespace, 'default', '{tenant}'), key, value, updated_at
                FROM store WHERE namespace LIKE '["default"%';"#
        )
    };
    [(101, "acme"), (102, "between"), (103, "absent")].map(copy).concat()
}

async fn plant(service: &Service, folder: &str, sql: String) {
    let file = service.path(&format!("{folder}/agent-service.db"));
    FIRST.copy("agent-service.db", &file);
    let database = sqlx::SqlitePool::connect(file.to_str().unwrap()).await.unwrap();
    // The fixture has format 2, and the release stored format 3.
    let third = include_str!("../../agent-core/migrations/sqlite/0003_replicas.sql");
    let sql = format!("{third} PRAGMA user_version = 3; {sql}");
    sqlx::raw_sql(sqlx::AssertSqlSafe(sql)).execute(&database).await.unwrap();
    database.close().await;
}

async fn assert_has_its_own(client: &AgentClient, tenant: &str) {
    let [thread] = &client.threads(None).await.unwrap()[..] else { panic!("{tenant} has not one thread") };
    assert_eq!(thread.id, thread_of(tenant));
    assert_has(&client.events(&thread.id, 0).next().await.unwrap().unwrap().data, "Take notes.");
    client.resume(&thread.id, [Decision::reject(&thread.approvals[0].id, "No.")]).await.unwrap();
    client.wait(&thread.id).await.unwrap();
    assert_read(&turn(client, &thread.id, reads()).await.answer.unwrap());
}

async fn assert_has_nothing(client: &AgentClient) {
    assert_eq!(client.threads(None).await.unwrap(), []);
    assert!(!turn(client, &new_thread(client, "ada").await, reads()).await.answer.unwrap().contains("figs"));
}

/// The sandbox service had `acme` at its upgrade, and gets `between` before the agent service's.
async fn assert_owners(service: &Service, model: &ScriptedModel, config: &str) {
    let between = tenant_token(service, "between").await;
    let mut agents =
        Listening::agents(service, model, "a", &format!("{AGENT}serve.sandbox = false\n{config}")).await;
    assert_has_nothing(&agents.client(&tenant_token(service, "absent").await)).await;
    agents.kill_and_restart(service, model, "a").await;
    assert_has_its_own(&agents.client(&tenant_token(service, "acme").await), "acme").await;
    assert_has_its_own(&agents.client(&between), "between").await;
}

#[tokio::test]
async fn each_thread_and_memory_of_a_file_goes_to_the_tenant_that_had_its_name() {
    let (service, model) = (Service::on_sqlite(SERVICE), ScriptedModel::start("127.0.0.1").await);
    FIRST.copy("berth.db", &service.path("data/berth.db"));
    FIRST.copy("keys.TEST-ONLY.json", &service.path("data/keys.json"));
    let service = service.started().await;
    plant(&service, "a", copies()).await;
    assert_owners(&service, &model, "").await;
    assert!(database_holds(&service, "a", &thread_of("absent")));

    // This agent service is upgraded only after the name has gone to another tenant.
    service.client().force_delete_tenant("acme").await.unwrap();
    let token = tenant_token(&service, "acme").await;
    plant(&service, "b", copies()).await;
    let agents = Listening::agents(&service, &model, "b", &format!("{AGENT}serve.sandbox = false")).await;
    assert_has_nothing(&agents.client(&token)).await;
    until("the removed tenant's thread is erased", async || {
        !database_holds(&service, "b", &thread_of("acme"))
    })
    .await;
}

#[tokio::test]
async fn each_thread_and_memory_on_postgres_goes_to_the_tenant_that_had_its_name() {
    let (service, model) =
        (Service::on_sqlite(SERVICE).on_postgres(), ScriptedModel::start("127.0.0.1").await);
    service.stores().query(&format!("\\i {}", FIRST.file("postgres.sql").display()));
    service.stores().query(&format!("SET search_path = berth_agent; {}", copies()));
    FIRST.copy("keys.TEST-ONLY.json", &service.path("data/keys.json"));
    let service = service.started().await;
    assert_owners(&service, &model, &format!("serve.database = '{}'", service.stores().url())).await;
}

#[tokio::test]
async fn text_that_an_old_thread_offloaded_goes_with_it() {
    let (service, model) = (Service::with(SERVICE).await, ScriptedModel::start("127.0.0.1").await);
    let sandbox = service.client().sandbox("ada").await.unwrap();
    let folder = format!("/conversation_history/session_{}", "0".repeat(32));
    let (own, seen) = ("/large_tool_results/call_1-0123abcd", "/large_tool_results/call_1-4567abcd");
    for path in [own, seen, &format!("{folder}/0001.md")] {
        sandbox.write(path, "quince").await.unwrap();
    }
    // These are the words of version 0.1.0. The second message only quotes another thread's.
    let stub = |path| {
        format!("Tool result too large to show (9 lines). All of it is in {path}: search it with grep")
    };
    let messages = [stub(own), format!("Found: {}", stub(seen))].map(agent_core::Message::user);
    let state = json!({"append": messages, "slots": {"berth.view": {"folder": folder}}});
    let record = json!({"version": 2, "at_millis": 0, "states": [state]});
    let sql = format!(
        "UPDATE served SET sandbox_key = 'ada', record = json_set(record, '$.sandbox_key', 'ada');
        UPDATE threads SET checkpoints = checkpoints + 1;
        INSERT INTO checkpoints SELECT id, checkpoints, '{record}' FROM threads"
    );
    plant(&service, "a", sql).await;

    let agents = Listening::agents(&service, &model, "a", AGENT).await;
    let client = agents.client(&service.token);
    client.delete_thread(&client.threads(None).await.unwrap()[0].id).await.unwrap();
    assert_eq!(sh(&sandbox, "find /large_tool_results /conversation_history -mindepth 1").await.trim(), seen);
}
