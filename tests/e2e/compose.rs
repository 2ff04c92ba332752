//! The whole path as it is deployed: agent container, gRPC, service container, a container per user.

use std::{path::PathBuf, process};

use berth_client::{Acquire, Client, ThreadStatus};
use futures_util::future::join_all;
use serde_json::json;

use crate::support::{agents::new_thread, cli::*, engine::*, model::*, *};

const SERVICE_IMAGE: &str = "berth-test-service";
const AGENT_IMAGE: &str = "berth-test-agent";

/// The project's own Compose file, under a name of the test's.
struct Stack {
    name: String,
    config: PathBuf,
}

impl Stack {
    /// With the sandbox service running, and a model and its URL.
    async fn up(instance: &Service) -> (Self, ScriptedModel, String) {
        static BUILT: std::sync::Once = std::sync::Once::new();
        BUILT.call_once(|| {
            build_image("service", SERVICE_IMAGE);
            build_image("agent", AGENT_IMAGE);
        });
        let stack = Self {
            name: format!("berth-test-{}", uuid::Uuid::new_v4().simple()),
            config: instance.path("berth.toml"),
        };
        stack.says(&["up", "--detach"]).await;
        let container = stack.says(&["ps", "--quiet", "service"]).await;
        until("the service is healthy", async || {
            inspect(&container)["State"]["Health"]["Status"] == "healthy"
        })
        .await;

        // The model listens on this machine's own end of the stack's private network.
        let network = inspect(&format!("{}_default", stack.name));
        let gateway = network["IPAM"]["Config"][0]["Gateway"].as_str().unwrap();
        let model = ScriptedModel::start(gateway).await;
        let url = format!("http://{gateway}:{}/v1", model.port);
        (stack, model, url)
    }

    async fn says(&self, args: &[&str]) -> String {
        finish(&mut self.compose(args).into()).await.ok().trim().into()
    }

    async fn url(&self, service: &str, port: &str) -> String {
        format!("http://{}", self.says(&["port", service, port]).await)
    }

    fn compose(&self, args: &[&str]) -> process::Command {
        let plugin = process::Command::new("docker")
            .args(["compose", "version"])
            .output()
            .is_ok_and(|output| output.status.success());
        let mut command = process::Command::new(if plugin { "docker" } else { "docker-compose" });
        command.args(plugin.then_some("compose"));
        command
            .args([
                "--project-name",
                &self.name,
                "--file",
                concat!(env!("CARGO_MANIFEST_DIR"), "/images/compose.yaml"),
            ])
            .args(args);
        command.envs([
            ("BERTH_SERVICE_IMAGE", SERVICE_IMAGE),
            ("BERTH_AGENT_IMAGE", AGENT_IMAGE),
            ("BERTH_PORT", "0"),
            ("BERTH_PREVIEW_PORT", "0"),
            ("BERTH_AGENT_PORT", "0"),
            ("BERTH_CONSOLE_PORT", "0"),
            ("BERTH_MODEL", "openai-chat:scripted"),
        ]);
        command.env("BERTH_CONFIG", &self.config).env_remove("OPENAI_API_KEY");
        command.stdin(process::Stdio::null()).stdout(process::Stdio::piped()).stderr(process::Stdio::piped());
        command
    }

    async fn agent(&self, model_url: &str, options: &[&str], script: &str) -> Vec<String> {
        let mut command = self.compose(&[
            "run",
            "--rm",
            "-T",
            "--no-deps",
            "agent",
            "agent",
            "run",
            "--model",
            "openai-chat:scripted",
        ]);
        command.args(options).arg(script).env("OPENAI_BASE_URL", model_url);
        results(&finish(&mut command.into()).await.ok())
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        let _ = self
            .compose(&["--profile", "agent", "--profile", "agents", "down", "--volumes", "--remove-orphans"])
            .output();
    }
}

#[tokio::test]
async fn two_users_run_their_scripts_in_their_own_containers_and_no_sandbox_means_no_execute() {
    // This service is never launched here: it lends its config, and removes what its instance makes.
    let instance = Service::prepare("");
    let (stack, model, url) = Stack::up(&instance).await;
    let work = async |user: &str| {
        let script = json!([
            ["write_file", { "file_path": format!("{user}.py"), "content": format!("import os; print('{user}', os.getuid(), os.listdir())") }],
            ["execute", { "command": format!("python {user}.py") }],
        ]);
        let results = stack.agent(&url, &["--sandbox", user], &script.to_string()).await;
        assert_has(&results[1], &format!("{user} 1000 ['{user}.py']"));
    };
    tokio::join!(work("ada"), work("bob"));
    let mut workspaces: Vec<_> = instance
        .made
        .containers()
        .iter()
        .map(|container| docker(&["exec", container, "ls", "/workspace"]))
        .collect();
    workspaces.sort();
    assert_eq!(workspaces, ["ada.py\n", "bob.py\n"]);
    let with_sandbox = model.requests();
    assert!(with_sandbox.iter().all(|request| tool_names(request).contains(&"execute")));

    // The prompt spells the tool's name with an escape, so only the agent could put the word in a request.
    let forced =
        r#"[["\u0065xecute", {"command": "id"}], ["write_file", {"file_path": "/a", "content": "x"}]]"#;
    let results = stack.agent(&url, &[], forced).await;
    let first = &model.requests()[with_sandbox.len()];
    assert_eq!(
        tool_names(first),
        ["ls", "read_file", "write_file", "edit_file", "delete", "glob", "grep", "task"]
    );
    assert!(!first.to_string().to_lowercase().contains("execute"), "{first}");
    assert_has(&results[0], "Execution not available");
    assert_has(&results[1], "/a");

    let socket = [
        "run",
        "--rm",
        "-T",
        "--no-deps",
        "--entrypoint",
        "sh",
        "agent",
        "-c",
        "id -u; test ! -e /var/run/docker.sock",
    ];
    assert_ne!(finish(&mut stack.compose(&socket).into()).await.ok().trim(), "0");
}

#[tokio::test]
async fn roots_changes_outlive_the_container_and_are_forked() {
    let instance = Service::prepare("[templates.default]\nimages = ['berth-test-*']\nsudo = true");
    let (stack, ..) = Stack::up(&instance).await;
    let token = stack.says(&["exec", "-T", "service", "cat", "/run/berth/token"]).await;
    let client = Client::builder().url(stack.url("service", "7420").await).token(token).build().unwrap();
    let sandbox = client.acquire(Acquire::new("ada").image(BUSYBOX)).await.unwrap();
    sh(&sandbox, "sudo sh -c 'mkdir /app; echo plum > /app/file; rm /bin/vi'").await;
    let fork = sandbox.fork("fork").await.unwrap();
    let container = container_of(&sandbox);
    let saves = || docker(&["exec", "--user=0", &container, "ls", "/.berth/private/saves.v1"]);
    until("the changes are saved", async || !saves().contains("unsaved")).await;
    docker(&["rm", "--force", "--volumes", &container]);
    for sandbox in [sandbox, fork] {
        assert_eq!(sh(&sandbox, "cat /app/file; [ ! -e /bin/vi ]").await, "plum\n");
    }
}

#[tokio::test]
async fn fifty_users_finish_with_each_command_run_once_though_the_agent_container_is_killed() {
    let instance = Service::prepare("[templates.default]\nimage = 'berth-test-busybox'\nmemory = '64MiB'");
    let (stack, _model, url) = Stack::up(&instance).await;
    let mut up = stack.compose(&["--profile", "agents", "up", "--detach"]);
    up.env("OPENAI_BASE_URL", url);
    finish(&mut up.into()).await.ok();
    let token = stack.says(&["exec", "-T", "service", "cat", "/run/berth/token"]).await;
    let builder = async |service, port| Client::builder().url(stack.url(service, port).await).token(&token);
    let connect = async || {
        let agents = builder("agents", "7422").await.build_agents().unwrap();
        until("the agent service answers", async || agents.threads(None).await.is_ok()).await;
        agents
    };
    let (sandboxes, agents) = (builder("service", "7420").await.build().unwrap(), connect().await);
    let users: Vec<_> = (0..50).map(|number| format!("user-{number}")).collect();
    let threads = join_all(users.iter().map(async |user| {
        let commands = [
            format!("echo {user} >> log"),
            "mkfifo go; echo 2 >> log; cat go".into(),
            "echo 3 >> log; cat log".into(),
        ];
        let script = json!(commands.map(|command| json!(["execute", {"command": command, "timeout": 900}])));
        let id = new_thread(&agents, user).await;
        agents.start(&id, script.to_string()).await.unwrap();
        id
    }))
    .await;
    for id in &threads {
        until("it is midway", async || agents.file(id, "log").await.is_ok_and(|log| log.ends_with(b"2\n")))
            .await;
    }

    // Half are on the move when the kill comes, and the commands of the rest end while it is down.
    let release = async |user: &String| drop(sh(&sandboxes.get(user).await.unwrap(), "echo > go").await);
    let container = stack.says(&["ps", "--quiet", "agents"]).await;
    join_all(users[..25].iter().map(release)).await;
    docker(&["kill", &container]);
    join_all(users[25..].iter().map(release)).await;
    docker(&["start", &container]);
    let agents = connect().await;
    for (user, id) in users.iter().zip(&threads) {
        let thread = agents.wait(id).await.unwrap();
        assert_eq!(thread.status, ThreadStatus::Finished, "{:?}", thread.error);
        assert!(results(&thread.answer.unwrap()).iter().all(|result| result.ends_with("exit code 0]")));
        assert_eq!(agents.file(id, "log").await.unwrap(), format!("{user}\n2\n3\n"));
    }
    assert_eq!(instance.made.containers().len(), 50);
    let page =
        reqwest::Client::builder().no_proxy().build().unwrap().get(stack.url("console", "7423").await).send();
    assert_has(&page.await.unwrap().text().await.unwrap(), "<title>Berth");
}
