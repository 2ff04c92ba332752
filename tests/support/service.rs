//! A `berth serve` of the test's own. Dropping it removes all that it made.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, ExitStatus, Stdio},
};

use berth_client::{Acquire, Client, NewToken, Sandbox};
use rustix::process::Signal;
use tempfile::TempDir;
use tokio::process::Command;

use super::{
    cli::{self, Finished},
    engine::{self, Labelled},
    proxy::Proxy,
    until,
};

const TEMPLATES: &str = r#"
[templates.default]
[templates.small]
memory = "128MiB"
pids = 64
disk = "64MiB"
[templates.busybox]
image = "berth-test-busybox"
env = { LAYER = "template", FROM_TEMPLATE = "yes" }
[templates.missing]
image = "berth-test-no-such-image"
"#;

pub(crate) struct Service {
    pub(crate) url: String,
    pub(crate) token: String,
    pub(crate) made: Labelled,
    /// For the next launch.
    pub(crate) env: Vec<(&'static str, String)>,
    /// Between the service and Docker, if the test asked for one.
    engine: Option<Proxy>,
    process: Option<Child>,
    instance: String,
    folder: TempDir,
}

impl Service {
    pub(crate) async fn start() -> Self {
        Self::with(TEMPLATES).await
    }

    pub(crate) async fn with(config: &str) -> Self {
        Self::prepare(config).started().await
    }

    /// One whose every connection to the engine, links included, the test can cut.
    pub(crate) async fn behind_proxy() -> Self {
        Self::prepare(TEMPLATES).proxied().started().await
    }

    pub(crate) fn prepare(config: &str) -> Self {
        engine::ensure_images();
        let instance = format!("test-{}", uuid::Uuid::new_v4().simple());
        let (made, folder) = (Labelled::instance(&instance), tempfile::tempdir().unwrap());
        let service = Self {
            url: "http://127.0.0.1:0".into(),
            token: String::new(),
            made,
            env: Vec::new(),
            engine: None,
            process: None,
            instance,
            folder,
        };
        service.configure(config);
        service
    }

    pub(crate) fn proxied(mut self) -> Self {
        self.engine = Some(Proxy::to_engine(&self.path("docker.sock")));
        self
    }

    pub(crate) async fn started(mut self) -> Self {
        self.launch().await;
        self
    }

    /// Takes effect at the next launch.
    pub(crate) fn configure(&self, config: &str) {
        fs::write(self.path("berth.toml"), format!("instance = \"{}\"\n{config}", self.instance)).unwrap();
    }

    /// Starts it, on the port that it had before.
    pub(crate) async fn launch(&mut self) {
        let _ = fs::remove_file(self.path("data/url"));
        let mut command = self.serve_command().into_std();
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let mut process = command.stdout(Stdio::null()).stderr(log).spawn().unwrap();
        until("the service listens", async || {
            self.path("data/url").exists() || process.try_wait().unwrap().is_some()
        })
        .await;
        self.process = Some(process);
        self.url = fs::read_to_string(self.path("data/url"))
            .unwrap_or_else(|_| panic!("it did not start: {}", self.log()));
        self.token = fs::read_to_string(self.path("data/token")).unwrap().trim().into();
    }

    pub(crate) fn serve_command(&self) -> Command {
        let mut command = cli::berth_in(
            self.folder(),
            &["serve", "--config", "berth.toml", "--data-dir", "data", "--listen", self.address()],
        );
        command.envs(self.env.clone());
        if self.engine.is_some() {
            command.env("DOCKER_HOST", format!("unix://{}", self.path("docker.sock").display()));
        }
        command
    }

    pub(crate) fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    pub(crate) async fn restart(&mut self) {
        self.kill();
        self.launch().await;
    }

    pub(crate) async fn terminate(&mut self) -> ExitStatus {
        cli::signal(self.pid(), Signal::TERM);
        until("the service exits", async || self.process.as_mut().unwrap().try_wait().unwrap().is_some())
            .await;
        self.process.take().unwrap().wait().unwrap()
    }

    pub(crate) fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    pub(crate) fn address(&self) -> &str {
        self.url.split_once("://").unwrap().1
    }

    pub(crate) fn engine(&self) -> &Proxy {
        self.engine.as_ref().unwrap()
    }

    pub(crate) fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// Whether its log, database or journal holds `text`.
    pub(crate) fn holds(&self, text: &str) -> bool {
        let files = fs::read_dir(self.path("data"))
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .chain([self.path("log")]);
        files
            .filter_map(|file| fs::read(file).ok())
            .any(|bytes| String::from_utf8_lossy(&bytes).contains(text))
    }

    pub(crate) fn client(&self) -> Client {
        self.client_at(&self.url)
    }

    pub(crate) fn client_at(&self, url: &str) -> Client {
        Client::builder().url(url).token(&self.token).build().unwrap()
    }

    pub(crate) fn client_with(&self, token: &str) -> Client {
        Client::builder().url(&self.url).token(token).build().unwrap()
    }

    /// A client with a new token of the tenant.
    pub(crate) async fn tenant(&self, name: &str) -> Client {
        self.client_with(&self.client().create_token(NewToken::new().tenant(name)).await.unwrap().1)
    }

    pub(crate) fn instance(&self) -> &str {
        &self.instance
    }

    /// Waits until the engine has nothing of this service's but the guest's volume.
    pub(crate) async fn until_nothing_is_left(&self) {
        until("nothing is left", async || {
            self.made.containers().is_empty() && self.made.sandbox_volumes().is_empty()
        })
        .await;
    }

    /// The sandbox whose key is its template's name.
    pub(crate) async fn sandbox(&self, template: &str) -> Sandbox {
        self.client().acquire(Acquire::new(template).template(template)).await.unwrap()
    }

    pub(crate) fn command(&self, args: &[&str]) -> Command {
        let mut command = cli::berth_in(self.folder(), args);
        command.env("BERTH_URL", &self.url).env("BERTH_TOKEN", &self.token);
        command
    }

    pub(crate) async fn json(&self, args: &[&str]) -> serde_json::Value {
        serde_json::from_str(&self.berth(&[args, &["--json"]].concat()).await.ok()).unwrap()
    }

    pub(crate) async fn berth(&self, args: &[&str]) -> Finished {
        cli::finish(&mut self.command(args)).await
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            eprintln!(
                "--- the end of the service's log\n{}",
                &log[log.ceil_char_boundary(log.len().saturating_sub(6000))..]
            );
        }
    }
}
