//! What a caller of the agent service can grow has a limit, and a full disk does not stop what frees room.

use berth_client::{AgentClient, Client, ErrorKind, NewThread, NewToken, ThreadStatus};
use serde_json::{Value, json};

use crate::{
    agent_erasure::{database_holds, tenant_token},
    agent_service::{BUSYBOX, held, until_file},
    support::{agents::*, model::*, small_disk::SmallDisk, *},
};

fn write(path: &str, bytes: usize) -> Value {
    json!(["write_file", {"file_path": path, "content": "x".repeat(bytes)}])
}

async fn start_with(limits: &str) -> (Service, ScriptedModel, Listening) {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let config =
        format!("routes = {{ '/memories' = 'store' }}\n[serve]\nsandbox = false\n[serve.limits]\n{limits}");
    let agents = Listening::agents(&service, &model, "a", &config).await;
    (service, model, agents)
}

async fn create(client: &AgentClient, user: &str, bytes: usize) -> berth_client::Result<String> {
    let history = vec![json!(agent_core::Message::user("x".repeat(bytes))).to_string()];
    Ok(client.create_thread(NewThread::new().user(user).history(history)).await?.id)
}

#[tokio::test]
async fn a_users_and_a_tenants_threads_are_limited_in_number_and_size() {
    let limits = "threads_per_tenant = 4\nbytes_per_user = '100KB'\nbytes_per_tenant = '250KB'";
    let (service, _model, agents) = start_with(limits).await;
    let client = agents.client(&service.token);
    let first = create(&client, "ada", 110_000).await.unwrap();
    assert_fails(create(&client, "ada", 1).await, ErrorKind::QuotaExceeded, "`bytes_per_user`");
    assert_fails(client.start(&first, "[]").await, ErrorKind::QuotaExceeded, "100000 bytes");
    create(&client, "bob", 150_000).await.unwrap();
    assert_fails(create(&client, "cy", 1).await, ErrorKind::QuotaExceeded, "`bytes_per_tenant`");
    create(&agents.client(&tenant_token(&service, "other").await), "ada", 1).await.unwrap();

    client.delete_thread(&first).await.unwrap();
    for user in ["ada", "cy", "di"] {
        create(&client, user, 1).await.unwrap();
    }
    assert_fails(create(&client, "ed", 1).await, ErrorKind::QuotaExceeded, "`threads_per_tenant`");
}

#[tokio::test]
async fn a_run_stops_at_its_threads_limits_and_a_branch_goes_on() {
    let service = Service::with(BUSYBOX).await;
    let endless = |request: &Value| request.to_string().contains("Go on.").then(|| write("/a", 5000));
    let model = ScriptedModel::answering(endless).await;
    for (setting, value) in [("bytes_per_thread", "'100KB'"), ("events_per_thread", "20")] {
        let config = format!("serve.sandbox = false\nserve.limits.{setting} = {value}");
        let agents = Listening::agents(&service, &model, setting, &config).await;
        let client = agents.client(&service.token);
        let id = new_thread(&client, "ada").await;
        client.start(&id, "Go on.").await.unwrap();
        let ended = client.wait(&id).await.unwrap();
        assert_eq!(ended.status, ThreadStatus::Failed);
        assert_has(&ended.error.unwrap(), setting);
        assert_fails(client.start(&id, "[]").await, ErrorKind::QuotaExceeded, setting);
        assert_fails(client.resume(&id, []).await, ErrorKind::QuotaExceeded, setting);
        let branch = client.branch(&id, Some(1), false).await.unwrap().id;
        assert_eq!(turn(&client, &branch, json!([])).await.status, ThreadStatus::Finished);
    }
}

#[tokio::test]
async fn a_full_store_tells_the_model_and_can_be_tidied() {
    let (service, _model, agents) = start_with("bytes_per_store = '30KB'").await;
    let client = agents.client(&service.token);
    let delete = json!(["delete", {"file_path": "/memories/a"}]);
    let script = json!([
        write("/memories/a", 15_000),
        write("/memories/b", 15_000),
        delete,
        write("/memories/b", 15_000)
    ]);
    let answers = results(&turn(&client, &new_thread(&client, "ada").await, script).await.answer.unwrap());
    assert!(
        answers.iter().map(|answer| answer.contains("`bytes_per_store`")).eq([false, true, false, false])
    );
}

#[tokio::test]
async fn streams_runs_and_bytes_in_flight_are_limited() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let config = "[serve.limits]\nstreams_per_user = 1\nstreams_per_tenant = 2\nruns_per_tenant = 1\n\
        bytes_in_flight_per_user = '1MiB'";
    let agents = Listening::agents(&service, &model, "a", config).await;
    let token = service.client().create_token(NewToken::new().key("ada")).await.unwrap().1;
    let impatient = Client::builder().url(&agents.url).token(token).retry_for(std::time::Duration::ZERO);
    let (user, tenant) = (impatient.build_agents().unwrap(), agents.client(&service.token));
    let id = new_thread(&user, "").await;
    user.start(&id, json!([held("first")]).to_string()).await.unwrap();
    let second = tenant.start(&new_thread(&tenant, "bob").await, "[]").await;
    assert_fails(second, ErrorKind::QuotaExceeded, "`runs_per_tenant`");

    let mut open = Vec::new();
    for (client, setting) in [(&user, "`streams_per_user`"), (&tenant, "`streams_per_tenant`")] {
        let mut events = client.events(&id, 0).follow();
        events.next().await.unwrap();
        open.push(events);
        assert_fails(client.events(&id, 0).next().await, ErrorKind::QuotaExceeded, setting);
    }
    drop(open);
    until("their places are free", async || user.events(&id, 0).next().await.is_ok()).await;

    assert_fails(create(&user, "", 2 << 20).await, ErrorKind::RateLimited, "`bytes_in_flight_per_user`");
    create(&user, "", 1000).await.unwrap();
    create(&tenant, "ada", 2 << 20).await.unwrap();
}

#[tokio::test]
async fn with_its_disk_full_it_starts_cancels_deletes_and_erases() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let disk = SmallDisk::mount(&service.path("a"), 40);
    let mut agents = Listening::agents(&service, &model, "a", "").await;
    let client = agents.client(&service.token);
    let large = new_thread(&client, "ada").await;
    for _ in 0..6 {
        client.start(&large, "quince ".repeat(140_000)).await.unwrap();
        assert_eq!(client.wait(&large).await.unwrap().error, None);
    }
    let (running, erased) = (new_thread(&client, "ada").await, new_thread(&client, "bob").await);
    turn(&client, &erased, json!(["likes-figs"])).await;
    client.start(&running, json!([held("first")]).to_string()).await.unwrap();
    until_file(&client, &running, "first").await;

    disk.fill();
    assert_fails(create(&client, "cy", 1).await, ErrorKind::DataFolderFull, "delete threads");
    assert_fails(client.start(&large, "[]").await, ErrorKind::DataFolderFull, "nearly full");
    assert_ne!(client.cancel(&running).await.unwrap().status, ThreadStatus::Running);
    disk.fill();
    agents.kill_and_restart(&service, &model, "a").await;
    service.client().erase_user("bob").await.unwrap();
    assert_eq!(client.threads(None).await.unwrap().len(), 2);
    assert!(!database_holds(&service, "a", "likes-figs"));

    client.delete_thread(&large).await.unwrap();
    assert_eq!(
        turn(&client, &new_thread(&client, "ada").await, json!([])).await.status,
        ThreadStatus::Finished
    );
}
