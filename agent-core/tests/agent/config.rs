//! Agents and services from a TOML file, with no CLI.

use std::fs;

use agent_core::{
    AgentConfig, ConfiguredService, Context, Database, ErrorKind, InMemory, State, Status, Store, User,
};
use serde_json::json;
use tempfile::TempDir;

use crate::{replies::*, server::*};

/// Writes and loads a config that has these keys and the scripted model.
fn load(folder: &TempDir, server: &Server, keys: &str) -> agent_core::Result<AgentConfig> {
    let model = format!("model = {{ name = 'openai-chat:scripted', base_url = '{}' }}", server.url);
    let path = folder.path().join("agent.toml");
    fs::write(&path, format!("{model}\n{keys}")).unwrap();
    AgentConfig::load(path)
}

#[tokio::test]
async fn a_file_gives_an_agent_with_its_prompt_routes_and_guards() {
    let server = Server::start([calls(&[write("/memories/note")]), says("done")]).await;
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("prompt.md"), "Be brief.").unwrap();
    let keys = "system_file = 'prompt.md'\nroutes = { '/memories' = 'store' }\npii = [{ kind = 'email' }]";
    let store = InMemory::new();
    let factory = load(&folder, &server, keys).unwrap().assemble(store.clone()).await.unwrap();

    let context = Context::new().with(User::new("acme", "ada"));
    let state = factory.build(None).unwrap().ask("I am ada@example.com", &context).await.unwrap();

    assert_eq!(state.messages()[0].text(), "I am [REDACTED_EMAIL]");
    assert_has(&server.messages(0)[0], "Be brief.");
    let namespace = ["acme", "ada", "/memories"].map(String::from);
    assert_eq!(store.get(&namespace, "/note").await.unwrap().unwrap(), "x");
}

#[tokio::test]
async fn an_override_wins_over_the_file() {
    let server = Server::start([calls(&[write("/made"), write("/agent.toml")])]).await;
    let folder = tempfile::tempdir().unwrap();
    let config =
        load(&folder, &server, "sandbox = 'ada'\nsystem_file = 'missing.md'\nmax_steps = 9").unwrap();
    assert!(config.sandbox_request().is_some());

    let config = config.dir(".").system("Be brief.").max_steps(1);
    assert!(config.sandbox_request().is_none());
    let agent = config.assemble(InMemory::new()).await.unwrap().build(None).unwrap();
    let status = agent.run(&mut State::new("go"), &Context::new()).await.unwrap();

    assert_eq!(status, Status::StepLimit);
    assert_eq!(fs::read_to_string(folder.path().join("made")).unwrap(), "x");
    assert_has(fs::read_to_string(folder.path().join("agent.toml")).unwrap(), "max_steps = 9");
}

#[tokio::test]
async fn a_mistake_says_where_it_is() {
    let server = Server::start([]).await;
    let folder = tempfile::tempdir().unwrap();
    let error = load(&folder, &server, "max_step = 1").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert_has(error, "agent.toml, line 2, key `max_step`");

    let keys = "subagents = [{ name = 'helper', description = 'Helps.', mcp = ['docs'] }]";
    let error = load(&folder, &server, keys).unwrap().assemble(InMemory::new()).await.unwrap_err();
    assert_eq!(error.to_string(), "in the subagent helper: there is no [mcp.docs]");
}

#[tokio::test]
async fn a_service_refuses_files_that_its_users_would_share() {
    let server = Server::start([]).await;
    let folder = tempfile::tempdir().unwrap();
    let store = Database::open(folder.path().join("db")).await.unwrap();
    fs::write(folder.path().join("other.toml"), "dir = '.'").unwrap();
    let configure =
        async |keys| ConfiguredService::new(load(&folder, &server, keys).unwrap(), store.clone()).await;

    for (keys, refusal) in [
        ("sandbox = 'ada'", "in the agent default: a service gives each user a sandbox of their own"),
        ("routes = { '/docs' = { dir = '.' } }", "every user could write to the folder of the route /docs"),
        ("serve.agents.other = 'other.toml'", "in the agent other: a service gives each user a sandbox"),
    ] {
        assert_has(configure(keys).await.unwrap_err(), refusal);
    }
    let configured = configure("routes = { '/docs' = { dir = '.', read_only = true } }").await.unwrap();
    let (listener, url) = configured.listen(Some("127.0.0.1:0"), false).await.unwrap();
    assert_eq!(url, format!("http://{}", listener.local_addr().unwrap()));
}

#[tokio::test]
async fn a_file_names_fallback_models_and_a_rubric() {
    let first = Server::answering(|_| refusal(401, "no key")).await;
    let fallback = Server::answering(|_| says("draft")).await;
    let criteria = json!([{"criterion": "It has a total", "reason": "Add the total.", "is_met": false}]);
    let grader = Server::answering(move |_| calls(&[("Grades", json!({"criteria": criteria}))])).await;
    let keys = |server: &Server| format!("name = 'openai-chat:scripted', base_url = '{}'", server.url);
    let config = format!(
        "model = {{ {}, fallbacks = [{{ {} }}] }}\n\
         rubric = {{ text = 'It has a total.', max_attempts = 2, model = {{ {} }} }}",
        keys(&first),
        keys(&fallback),
        keys(&grader)
    );
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("agent.toml");
    fs::write(&path, config).unwrap();
    let factory = AgentConfig::load(path).unwrap().assemble(InMemory::new()).await.unwrap();

    let error = factory.build(None).unwrap().ask("report", &Context::new()).await.unwrap_err();

    assert_eq!(error.kind(), ErrorKind::InvalidResponse);
    assert_eq!([&first, &fallback, &grader].map(|server| server.requests().len()), [1, 2, 2]);
    assert_has(&grader.requests()[0], "It has a total.");
}
