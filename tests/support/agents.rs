//! A `berth agent serve`, or a `berth console`, of the test's own.

#[path = "../../agent-core/tests/agent/postgres.rs"]
pub(crate) mod postgres;

use std::{
    fs::{self, File},
    path::PathBuf,
};

use berth_client::{AgentClient, Client, NewThread, ThreadInfo};
use rustix::process::Signal;
use serde_json::Value;
use tokio::process::{Child, Command};

use super::{Service, cli, model::ScriptedModel, until};

pub(crate) struct Listening {
    pub(crate) url: String,
    process: Child,
    log: PathBuf,
}

impl Listening {
    /// Waits until the program has said its URL.
    pub(crate) async fn start(service: &Service, mut command: Command, address: &str) -> Self {
        let log = service.path(&uuid::Uuid::new_v4().to_string());
        let mut process =
            command.args(["--listen", address]).stderr(File::create(&log).unwrap()).spawn().unwrap();
        let said = || fs::read_to_string(&log).unwrap();
        until("it listens", async || {
            assert!(process.try_wait().unwrap().is_none(), "{}", said());
            said().contains("://") && said().ends_with('\n')
        })
        .await;
        Self {
            url: said().split_whitespace().find(|word| word.contains("://")).unwrap().into(),
            process,
            log,
        }
    }

    /// `name` is that of its config and of its data folder.
    pub(crate) async fn agents(service: &Service, model: &ScriptedModel, name: &str, config: &str) -> Self {
        fs::write(service.path(&format!("{name}.toml")), format!("model = 'openai-chat:scripted'\n{config}"))
            .unwrap();
        Self::start(service, serve(service, model, name), "127.0.0.1:0").await
    }

    pub(crate) async fn kill_and_restart(&mut self, service: &Service, model: &ScriptedModel, name: &str) {
        self.process.kill().await.unwrap();
        *self =
            Self::start(service, serve(service, model, name), self.url.split_once("://").unwrap().1).await;
    }

    pub(crate) fn signal(&self, signal: Signal) {
        cli::signal(self.process.id().unwrap(), signal);
    }

    /// Waits for its end, and returns its exit code and what it said.
    pub(crate) async fn ended(mut self) -> (Option<i32>, String) {
        until("it ends", async || self.process.try_wait().unwrap().is_some()).await;
        (self.process.wait().await.unwrap().code(), fs::read_to_string(&self.log).unwrap())
    }

    pub(crate) fn client(&self, token: &str) -> AgentClient {
        Client::builder().url(&self.url).token(token).build_agents().unwrap()
    }
}

pub(crate) fn serve(service: &Service, model: &ScriptedModel, name: &str) -> Command {
    model.agent(service, &["serve", "--config", &format!("{name}.toml"), "--data-dir", name])
}

pub(crate) async fn new_thread(client: &AgentClient, user: &str) -> String {
    client.create_thread(NewThread::new().user(user)).await.unwrap().id
}

/// Runs a script of the scripted model until the thread is not running.
pub(crate) async fn turn(client: &AgentClient, id: &str, script: Value) -> ThreadInfo {
    client.start(id, script.to_string()).await.unwrap();
    client.wait(id).await.unwrap()
}
