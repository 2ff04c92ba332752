//! A failure says whether its call may have run, and nothing that may have run is tried under a new id.

use agent_core::{
    Context,
    backend::{self, BackendErrorKind, Edit, Files},
};
use berth_client::{Client, Command, ErrorKind, OutputMode, QuotaChange, QuotaField};
use futures_util::future::join_all;
use serde_json::json;

use crate::support::{agents::*, cli::*, engine::*, model::*, proxy::Proxy, *};

const SMALL: &str =
    "[templates.default]\nimage = \"berth-test-busybox\"\nmemory = \"64MiB\"\ndisk = \"64MiB\"\n";

async fn limit(admin: &Client, field: QuotaField, amount: f64) {
    admin.set_quota("default", QuotaChange::new().limit(field, amount)).await.unwrap();
}

/// Has another user's command take the tenant's only place.
async fn fill_the_command_quota(client: &Client) {
    until("no command runs", async || client.usage().await.unwrap().commands == 0).await;
    limit(client, QuotaField::Commands, 1.0).await;
    let neighbour = client.sandbox("neighbour").await.unwrap();
    neighbour.start(Command::shell("sleep 600"), OutputMode::Detached).await.unwrap();
}

#[tokio::test]
async fn an_agent_that_resumes_at_the_command_quota_attaches() {
    let (service, model) = (Service::with(SMALL).await, ScriptedModel::start("127.0.0.1").await);
    let sandbox = service.sandbox("default").await;
    let command = "echo once >> tally; until [ -e go ]; do sleep 0.05; done; echo after; exit 4";
    let script = json!([["execute", {"command": command}], ["execute", {"command": "echo new >> tally"}]]);
    let args = ["run", "--model=openai-chat:m", "--sandbox=default", "--thread=t", &script.to_string()];
    let mut first = model.agent(&service, &args).spawn().unwrap();
    until_exists(&sandbox, "tally").await;
    first.kill().await.unwrap();
    sandbox.write("go", "").await.unwrap();
    fill_the_command_quota(&service.client()).await;

    let results = results(&finish(&mut model.agent(&service, &["resume", "--thread=t"])).await.ok());
    assert_eq!(results[0], "after\n[Command failed with exit code 4]");
    // A command that never started is the model's to try again.
    assert_has(&results[1], "wait for one to end");
    assert_eq!(sandbox.download("tally").await.unwrap().bytes().await.unwrap(), b"once\n");
}

#[tokio::test]
async fn the_quota_refuses_only_an_id_that_is_new() {
    let service = Service::with(SMALL).await;
    let sandbox = service.sandbox("default").await;
    let command = |id| Command::shell("echo said").id(id);
    sandbox.run(command("known")).await.unwrap();
    fill_the_command_quota(&service.client()).await;

    assert_eq!(sandbox.run(command("known")).await.unwrap().text(), "said\n");
    sandbox.start(command("known"), OutputMode::Detached).await.unwrap();
    assert_fails(sandbox.run(Command::shell("true").id("known")).await, ErrorKind::IdReused, "different");
    let refusal = sandbox.run(command("new")).await.unwrap_err();
    assert_eq!((refusal.kind(), refusal.may_have_run()), (ErrorKind::QuotaExceeded, false));
}

#[tokio::test]
async fn the_agent_asks_after_a_refused_command_before_the_model_hears_of_it() {
    let service = Service::with(SMALL).await;
    let (sandbox, context) = (service.sandbox("default").await, Context::new());
    let mut command = backend::Command::new("known", "echo said");
    backend::Sandbox::execute(&sandbox, &command, &context).await.unwrap();

    // The service refuses this without looking at the id.
    command.max_output_bytes = u32::MAX;
    assert_eq!(backend::Sandbox::execute(&sandbox, &command, &context).await.unwrap().output, "said\n");

    // A sandbox that has no room to wake cannot say what it has run.
    sandbox.stop().await.unwrap();
    limit(&service.client(), QuotaField::MemoryBytes, 1.0).await;
    let command = backend::Command::new("known", "echo said");
    let error = backend::Sandbox::execute(&sandbox, &command, &context).await.unwrap_err();
    assert_eq!(error.kind(), BackendErrorKind::Unavailable, "{error}");
}

#[tokio::test]
async fn a_refusal_of_a_retry_does_not_deny_the_first_attempt() {
    let service = Service::with(SMALL).await;
    let proxy = Proxy::to_service(service.address());
    let direct = service.sandbox("default").await;
    let (sandbox, context) = (service.client_at(&proxy.url).get("default").await.unwrap(), Context::new());
    let (admin, edit) = (service.client(), Edit::new("old", "held-back"));
    let command = sandbox.run(Command::shell("touch begun; sleep 600"));
    let change = async {
        until_exists(&direct, "begun").await;
        proxy.hold_at("held-back");
        let cut = async {
            until("the edit is on its way", async || proxy.has_cut()).await;
            limit(&admin, QuotaField::RequestsPerSecond, 0.0).await;
            proxy.cut();
        };
        tokio::join!(Files::edit(&sandbox, "f", &edit, &context), cut).0
    };
    let (command, change) = tokio::join!(command, change);

    let refusal = command.unwrap_err();
    assert_eq!((refusal.kind(), refusal.may_have_run()), (ErrorKind::QuotaExceeded, true));
    assert_has(&change.unwrap_err().to_string(), "may have been made");
    assert!(!sandbox.run(Command::shell("true")).await.unwrap_err().may_have_run());
}

#[tokio::test]
async fn a_sandbox_that_dies_under_a_command_and_cannot_wake_leaves_doubt() {
    let service = Service::with(SMALL).await;
    let sandbox = service.sandbox("default").await;
    let kill = async {
        until_exists(&sandbox, "begun").await;
        limit(&service.client(), QuotaField::MemoryBytes, 1.0).await;
        docker(&["kill", &container_of(&sandbox)]);
    };
    let (result, ()) = tokio::join!(sandbox.run(Command::shell("touch begun; sleep 600")), kill);
    let error = result.unwrap_err();
    assert!(error.may_have_run(), "{error}");
}

#[tokio::test]
async fn a_background_task_that_may_have_started_stays_tracked() {
    let (service, model) = (Service::with(SMALL).await, ScriptedModel::start("127.0.0.1").await);
    let far = Listening::agents(&service, &model, "far", "serve.sandbox = false").await;
    let proxy = Proxy::to_service(far.url.trim_start_matches("http://"));
    let remote = format!("agent = 'default'\nurl = '{}'\ntoken = '${{BERTH_TOKEN}}'", proxy.url);
    let config =
        format!("serve.sandbox = false\n[[async_subagents]]\nname = 'far'\ndescription = 'Works.'\n{remote}");
    let near = Listening::agents(&service, &model, "near", &config).await;
    let (near, far) = (near.client(&service.token), far.client(&service.token));
    let id = new_thread(&near, "ada").await;

    proxy.hold_at("held-back");
    let start = json!(["start_async_task", {"subagent_type": "far", "description": "held-back"}]);
    near.start(&id, json!([start, ["list_async_tasks", {}]]).to_string()).await.unwrap();
    until("the prompt is on its way", async || proxy.has_cut()).await;
    // The retry is then refused, which does not say what became of the first attempt.
    let task = far.threads(None).await.unwrap().remove(0).id;
    far.delete_thread(&task).await.unwrap();
    proxy.cut();

    near.wait(&id).await.unwrap();
    let requests = model.requests();
    let results = requests.iter().map(results_in).find(|results| results.len() == 2).unwrap();
    assert_has(results[0], "may have got this");
    assert_has(results[1], &task);
}

#[tokio::test]
async fn uploads_downloads_and_signals_wait_out_a_rate_limit() {
    let service = Service::with(SMALL).await;
    let sandbox = service.sandbox("default").await;
    let process = sandbox.start(Command::shell("sleep 600"), OutputMode::Detached).await.unwrap();
    limit(&service.client(), QuotaField::RequestsPerSecond, 4.0).await;
    let round_trip = async |seed: u64| {
        // The first is larger than what the client keeps of an upload.
        let (path, data) = (seed.to_string(), Seeded(seed).bytes(if seed == 0 { 10 << 20 } else { 2 << 20 }));
        sandbox.upload(&path, None, &data[..]).await.unwrap();
        process.signal(rustix::process::Signal::CONT.as_raw()).await.unwrap();
        assert!(sandbox.download(&path).await.unwrap().bytes().await.unwrap() == data);
    };
    join_all((0..6).rev().map(round_trip)).await;
}
