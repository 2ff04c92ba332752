//! The whole path as it is deployed: agent container, gRPC, service container, a container per user.

use std::{path::PathBuf, process};

use serde_json::json;

use crate::support::{cli::*, engine::*, model::*, *};

const SERVICE_IMAGE: &str = "berth-test-service";
const AGENT_IMAGE: &str = "berth-test-agent";

/// The project's own Compose file, under a name of the test's.
struct Stack {
    name: String,
    config: PathBuf,
}

impl Stack {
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
        let _ = self.compose(&["--profile", "agent", "down", "--volumes", "--remove-orphans"]).output();
    }
}

#[tokio::test]
async fn two_users_run_their_scripts_in_their_own_containers_and_no_sandbox_means_no_execute() {
    // This service is never launched here: it lends its config, and removes what its instance makes.
    let instance = Service::prepare("");
    build_image("service", SERVICE_IMAGE);
    build_image("agent", AGENT_IMAGE);
    let stack = Stack {
        name: format!("berth-test-{}", uuid::Uuid::new_v4().simple()),
        config: instance.path("berth.toml"),
    };
    finish(&mut stack.compose(&["up", "--detach"]).into()).await.ok();
    let container = finish(&mut stack.compose(&["ps", "--quiet", "service"]).into()).await.ok();
    until("the service is healthy", async || {
        inspect(container.trim())["State"]["Health"]["Status"] == "healthy"
    })
    .await;

    // The model listens on this machine's own end of the stack's private network.
    let network = inspect(&format!("{}_default", stack.name));
    let gateway = network["IPAM"]["Config"][0]["Gateway"].as_str().unwrap();
    let model = ScriptedModel::start(gateway).await;
    let url = format!("http://{gateway}:{}/v1", model.port);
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
    assert_eq!(tool_names(first).len(), 7);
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
