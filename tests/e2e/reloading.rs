//! SIGHUP puts the config's templates in force.

use axum::{Router, routing::get};
use berth_client::{Acquire, ErrorKind, SandboxState};
use rustix::process::Signal;

use crate::support::{
    engine::BUSYBOX,
    site::{Site, allow},
    *,
};

async fn reload(service: &Service, config: &str, logged: &str) {
    let before = service.log().matches(logged).count();
    service.configure(config);
    cli::signal(service.pid(), Signal::HUP);
    until("the config has been read", async || service.log().matches(logged).count() > before).await;
}

#[tokio::test]
async fn new_templates_apply_without_a_restart_and_a_bad_file_changes_nothing() {
    let site = Site::start(Router::new().route("/", get("hello")), None).await;
    let template = |keys: &str| format!("[templates.default]\nimage = '{BUSYBOX}'\n{keys}\n");
    let service =
        Service::with(&template(&format!("warm = 1\nenv = {{ A = 'old' }}\n{}", allow(&[site.port])))).await;
    let client = service.client();
    let ada = client.sandbox("ada").await.unwrap();
    let look = format!("echo $A; wget -qO- {} 2> /dev/null", site.url);
    assert_eq!(sh(&ada, &look).await, "old\nhello");
    sh(&ada, "sleep 4000 > /dev/null 2>&1 &").await;

    let new = template("warm = 1\nenv = { A = 'new' }\nworkdir = '/workspace/new'")
        + "[templates.task]\nimages = ['berth-test-*']";
    reload(&service, &new, "reloaded the templates").await;
    assert_eq!(run(&ada, &look).await.text(), "new\n");
    sh(&ada, "pidof sleep").await;
    assert_eq!(sh(&client.sandbox("bob").await.unwrap(), "pwd").await, "/workspace/new\n");
    client.acquire(Acquire::new("task").template("task").image(BUSYBOX).label("run", "7")).await.unwrap();

    for (bad, cause) in [
        ("[templates.default]\nmemory = 'much'", "not a size"),
        ("[templates.default]\nmounts = { '/data' = 'absent' }", "[volumes.absent]"),
    ] {
        reload(&service, bad, cause).await;
        assert_eq!(client.templates().await.unwrap().len(), 2);
    }
    service.berth(&["stop", "-l", "run=7"]).await.ok();
    let states = Vec::from_iter(client.list().await.unwrap().into_iter().map(|sandbox| sandbox.state));
    assert_eq!(states, [SandboxState::Running, SandboxState::Running, SandboxState::Stopped]);

    reload(&service, &template("stop_after = '100ms'"), "reloaded the templates").await;
    until_state(&ada, SandboxState::Stopped).await;
    until("the pool is empty", async || service.made.running().is_empty()).await;
    assert_fails(
        client.acquire(Acquire::new("late").template("task")).await,
        ErrorKind::TemplateNotFound,
        "default",
    );
}
