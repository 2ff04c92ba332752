//! The guards of `agent.toml` in subagents, background tasks and the database. The model is scripted.

use std::{fs, path::Path};

use berth_client::{AgentClient, Decision, NewThread, Prompt, ThreadInfo, ThreadStatus};
use serde_json::{Value, json};

use crate::{
    agent_service::BUSYBOX,
    agent_tasks::start_task,
    support::{agents::*, model::*, *},
};

const ADDRESS: &str = "ada@example.com";
const WITH_WORKER: &str = "serve = { sandbox = false, agents = { worker = 'worker.toml' } }
    async_subagents = [{ name = 'worker', description = 'Works.' }]";

fn write(path: &str) -> Value {
    json!(["write_file", {"file_path": path, "content": "x"}])
}

/// A service whose default agent has `guards`, and can hand tasks to an agent that has `workers`.
async fn with_worker(service: &Service, model: &ScriptedModel, guards: &str, workers: &str) -> Listening {
    let own_tasks = "async_subagents = [{ name = 'worker', description = 'Works.' }]";
    fs::write(service.path("worker.toml"), format!("serve.sandbox = false\n{own_tasks}\n{workers}")).unwrap();
    Listening::agents(service, model, "a", &format!("{WITH_WORKER}\n{guards}")).await
}

/// The tasks of a thread, once none of them runs.
async fn tasks_of(client: &AgentClient, id: &str) -> Vec<ThreadInfo> {
    let mut tasks = Vec::new();
    for thread in client.threads(None).await.unwrap() {
        if thread.parent_id.as_deref() == Some(id) {
            tasks.push(client.wait(&thread.id).await.unwrap());
        }
    }
    tasks
}

fn bytes_in(folder: &Path) -> String {
    let files = fs::read_dir(folder).unwrap().filter_map(|entry| fs::read(entry.unwrap().path()).ok());
    files.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).collect()
}

#[tokio::test]
async fn a_call_limit_counts_background_tasks_across_a_restart() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let limit = "call_limits = [{ tool = 'write_file', max_calls = 2 }]";
    let mut agents = with_worker(&service, &model, limit, "interrupt_on = { ls = true }").await;
    let client = agents.client(&service.token);
    let id = new_thread(&client, "ada").await;
    let work = start_task("worker", json!([["ls", {}], write("/task")]));
    turn(&client, &id, json!([write("/own"), [work, work, work]])).await;
    let tasks = tasks_of(&client, &id).await;
    agents.kill_and_restart(&service, &model, "a").await;
    for task in &tasks {
        client.resume(&task.id, [Decision::approve(&task.approvals[0].id)]).await.unwrap();
    }
    let answers: String = tasks_of(&client, &id).await.into_iter().filter_map(|task| task.answer).collect();
    let count = |part: &str| answers.matches(part).count();
    assert_eq!((count("Updated file"), count("limit of 2 calls")), (1, 2), "{answers}");

    client.start(&id, Prompt::new(json!([write("/again")]).to_string()).enqueue()).await.unwrap();
    until("a new prompt has a new count", async || client.file(&id, "/again").await.is_ok()).await;
}

#[tokio::test]
async fn a_task_that_wakes_its_parent_renews_no_limit() {
    let model = ScriptedModel::answering(|request| {
        let last = request["messages"].as_array().unwrap().last().unwrap().to_string();
        (last.contains("<task-notification>") && last.contains("success")).then(|| write("/second"))
    });
    let (service, model) = (Service::with(BUSYBOX).await, model.await);
    let limit = "call_limits = [{ tool = 'write_file', max_calls = 1 }]";
    let agents = with_worker(&service, &model, limit, "interrupt_on = { ls = true }").await;
    let client = agents.client(&service.token);
    let id = new_thread(&client, "ada").await;
    turn(&client, &id, json!([write("/first"), start_task("worker", json!([["ls", {}]]))])).await;
    let task = tasks_of(&client, &id).await.remove(0);
    client.resume(&task.id, [Decision::approve(&task.approvals[0].id)]).await.unwrap();
    until("the parent is refused", async || {
        client.messages(&id).await.unwrap().concat().contains("limit of 1")
    })
    .await;
}

#[tokio::test]
async fn gates_and_deny_rules_bind_subagents_and_tasks_of_tasks() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let lax = "interrupt_on = { delete = false }\npermissions = [{ mode = 'allow', paths = ['/**'] }]";
    let guards = format!(
        "interrupt_on = {{ delete = true }}\npermissions = [{{ mode = 'deny', paths = ['/secret'] }}]
         [[subagents]]\nname = 'lax'\ndescription = 'Works.'\n{lax}"
    );
    let agents = with_worker(&service, &model, &guards, lax).await;
    let client = agents.client(&service.token);
    let work = json!([write("/secret"), ["delete", {"file_path": "/a"}]]);
    let (direct, distant) = (new_thread(&client, "ada").await, new_thread(&client, "ada").await);
    let handed = json!([["task", {"subagent_type": "lax", "description": work.to_string()}]]);
    let parent = turn(&client, &direct, handed).await;
    turn(&client, &distant, json!([start_task("worker", json!([start_task("worker", work)]))])).await;
    let task = tasks_of(&client, &distant).await.remove(0);
    for thread in [parent, tasks_of(&client, &task.id).await.remove(0)] {
        assert_eq!((thread.status, thread.approvals[0].tool.as_str()), (ThreadStatus::Waiting, "delete"));
        client.resume(&thread.id, [Decision::approve(&thread.approvals[0].id)]).await.unwrap();
        assert_has(&client.wait(&thread.id).await.unwrap().answer.unwrap(), "permission denied");
    }
}

#[tokio::test]
async fn no_task_starts_where_the_guards_would_not_hold() {
    let from_fork = |request: &Value| {
        let last = request["messages"].as_array().unwrap().last().unwrap().to_string();
        last.contains("You are now a subagent").then(|| start_task("default", json!([])))
    };
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::answering(from_fork).await);
    let far = Listening::agents(&service, &model, "far", "serve.sandbox = false").await;
    let remote =
        format!("description = '', agent = 'default', url = '{}', token = '${{BERTH_TOKEN}}'", far.url);
    let config = format!(
        "serve.sandbox = false\ninterrupt_on = {{ delete = true }}
         subagents = [{{ name = 'strict', description = '', fork = true, interrupt_on = {{ ls = true }} }}]
         async_subagents = [{{ name = 'far', {remote} }}, {{ name = 'trusted', own_guards = true, {remote} }},
             {{ name = 'default', description = '' }}]"
    );
    let near = Listening::agents(&service, &model, "near", &config).await;
    let client = near.client(&service.token);
    let fork = json!(["task", {"subagent_type": "strict", "description": "go"}]);
    let script = json!([[start_task("far", json!([])), fork, start_task("trusted", json!([]))]]);
    let answer = turn(&client, &new_thread(&client, "ada").await, script).await.answer.unwrap();
    for (result, part) in results(&answer).iter().zip(["would not hold", "guards of its own", "task_id"]) {
        assert_has(result, part);
    }
    assert_eq!(far.client(&service.token).threads(None).await.unwrap().len(), 1);
}

#[tokio::test]
async fn the_service_stores_and_shows_no_personal_data() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let guards = "interrupt_on = { write_file = true }
        pii = [{ kind = 'email' }, { kind = 'key', pattern = 'sk-[a-z]+', strategy = 'block' }]";
    let agents = with_worker(&service, &model, guards, "").await;
    let client = agents.client(&service.token);
    let history = json!({"role": "user", "blocks": [{"type": "text", "text": ADDRESS}]}).to_string();
    let id = client.create_thread(NewThread::new().user("ada").history(vec![history])).await.unwrap().id;
    assert_has(&client.start(&id, "use sk-secret").await.unwrap_err().to_string(), "personal data (key)");
    let script =
        json!([[write(ADDRESS), write("/b"), write("/c")], start_task("worker", json!([write("/d")]))]);
    let waiting = turn(&client, &id, script).await;
    assert_has(&waiting.title, "[REDACTED_EMAIL]");
    client.start(&id, Prompt::new(format!("Queued by {ADDRESS}")).enqueue()).await.unwrap();
    let [first, second, third] = [0, 1, 2].map(|index| &waiting.approvals[index].id);
    let edited = json!({"file_path": "/a", "content": ADDRESS}).to_string();
    let decisions =
        [Decision::edit(first, edited), Decision::reject(second, ADDRESS), Decision::respond(third, ADDRESS)];
    client.resume(&id, decisions).await.unwrap();
    client.wait(&id).await.unwrap();
    let task = tasks_of(&client, &id).await.remove(0);
    client.resume(&task.id, [Decision::respond(&task.approvals[0].id, ADDRESS)]).await.unwrap();
    client.start(&task.id, Prompt::new(format!("Steered by {ADDRESS}")).enqueue()).await.unwrap();
    client.wait(&task.id).await.unwrap();

    let stored = bytes_in(&service.path("a"));
    assert_has(&stored, "Queued by [REDACTED_EMAIL]");
    assert_has(&stored, "Steered by [REDACTED_EMAIL]");
    let seen = format!("{stored}{:?}{:?}", client.thread(&id).await.unwrap(), model.requests());
    assert!(!seen.contains(ADDRESS) && !seen.contains("sk-secret"));
}

#[tokio::test]
async fn the_command_line_stores_no_personal_data_and_limits_model_calls() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let config =
        "model = 'openai-chat:scripted'\npii = [{ kind = 'email' }]\ninterrupt_on = { write_file = true }
        call_limits = [{ model = true, max_calls = 3 }]";
    fs::write(service.path("agent.toml"), config).unwrap();
    let work = json!([write(ADDRESS)]).to_string();
    let prompt = json!([["task", {"subagent_type": "general-purpose", "description": work}]]).to_string();
    let mut printed = String::new();
    for arguments in [&["run", "--config", "agent.toml", &prompt][..], &["resume", "--reject", ADDRESS]] {
        let arguments = [arguments, &["--thread", "t", "--data-dir", "data", "--json"]].concat();
        printed +=
            &String::from_utf8_lossy(&model.agent(&service, &arguments).output().await.unwrap().stdout);
    }
    assert_has(&printed, "limit of 3 model calls");
    let stored = bytes_in(&service.path("data"));
    assert_has(&stored, "not run. [REDACTED_EMAIL]");
    assert!(!stored.contains(ADDRESS) && !printed.contains(ADDRESS) && model.requests().len() == 3);
}

#[tokio::test]
async fn a_route_shows_no_user_the_services_database() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let config = "serve.sandbox = false\nroutes.'/docs' = { dir = '.', read_only = true }";
    let agents = Listening::agents(&service, &model, "a", config).await;
    let client = agents.client(&service.token);
    let script = json!([["ls", {"path": "/docs/a"}]]);
    let answer = turn(&client, &new_thread(&client, "ada").await, script).await.answer.unwrap();
    assert_has(&answer, "is private");
}

#[tokio::test]
async fn a_folder_gives_the_model_neither_the_data_folder_nor_the_agents_own_files() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    fs::create_dir_all(service.path("project/data")).unwrap();
    let config = "model = 'openai-chat:scripted'\ndir = '.'\nsystem_file = 'prompt.md'
        mcp.own = { prefix = 'own_', command = 'sh', args = ['server.sh'] }";
    let server = format!("exec '{}' mcp ada", env!("CARGO_BIN_EXE_berth"));
    let server = format!("export BERTH_URL='{}' BERTH_TOKEN='{}'\n{server}", service.url, service.token);
    let files =
        [("agent.toml", config), ("prompt.md", "Work."), ("server.sh", &server), ("data/token", "plum")];
    for (name, content) in files {
        fs::write(service.path(&format!("project/{name}")), content).unwrap();
    }
    let script = json!([
        ["read_file", {"file_path": "/data/token"}],
        ["grep", {"pattern": "plum"}],
        write("/server.sh"),
        write("/prompt.md"),
        write("/notes.md"),
    ]);
    let arguments =
        ["run", "--config", "project/agent.toml", "--data-dir", "project/data", &script.to_string()];
    let output = model.agent(&service, &arguments).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let results = results(&String::from_utf8_lossy(&output.stdout));
    for (result, part) in results.iter().zip(["private", "No matches", "read-only", "read-only", "Updated"]) {
        assert_has(result, part);
    }
}
