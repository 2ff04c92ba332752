//! A `berth serve` of the test's own. Dropping it removes all that it made.
//!
//! The same tests run elsewhere too. Under `scripts/cluster run` sandboxes are pods, and
//! `Service::start` gives a tenant of the deployed service. With `BERTH_TEST_ON_POSTGRES` set, the
//! database is Postgres and snapshots go to S3.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, ExitStatus, Stdio},
    sync::Arc,
};

use berth_client::{Acquire, Client, NewToken, Sandbox};
use rustix::{
    mount::{MountPropagationFlags, mount_bind, mount_change},
    process::{Resource, Rlimit, Signal, setrlimit},
};
use tempfile::TempDir;
use tokio::process::Command;

use super::{
    cli::{self, Finished},
    cluster,
    engine::{self, Labelled},
    proxy::Proxy,
    stores::Stores,
    until,
};

pub(crate) const TEMPLATES: &str = r#"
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
    /// Resource limits for the next launch.
    pub(crate) limits: Vec<(Resource, u64)>,
    /// The name server that it asks in place of the machine's, from the next launch on.
    pub(crate) name_server: Option<std::net::Ipv4Addr>,
    /// Further keys of the config's `[kubernetes]` table, on the cluster.
    pub(crate) kubernetes: String,
    /// Between the service and Docker or the API server, if the test asked for one.
    engine: Option<Proxy>,
    process: Option<Child>,
    instance: String,
    identity: PathBuf,
    stores: Option<Arc<Stores>>,
    is_deployed: bool,
    folder: TempDir,
}

impl Service {
    pub(crate) async fn start() -> Self {
        if cluster::is_in_use() { Self::deployed().await } else { Self::alone().await }
    }

    /// One whose process the test can see.
    pub(crate) async fn alone() -> Self {
        Self::with(TEMPLATES).await
    }

    /// A new tenant, named as the instance would be, of the service that the manifests deployed.
    pub(crate) async fn deployed() -> Self {
        let mut service = Self::prepare("");
        (service.url, service.token) = (cluster::SERVICE_URL.into(), cluster::token());
        service.token =
            service.client().create_token(NewToken::new().tenant(&service.instance)).await.unwrap().1;
        service.is_deployed = true;
        service
    }

    pub(crate) async fn with(config: &str) -> Self {
        Self::prepare(config).started().await
    }

    /// One whose every connection to the engine, links included, the test can cut.
    pub(crate) async fn behind_proxy() -> Self {
        Self::prepare(TEMPLATES).proxied().started().await
    }

    pub(crate) fn prepare(config: &str) -> Self {
        Self::on_sqlite(config).on_chosen_database()
    }

    pub(crate) fn on_chosen_database(self) -> Self {
        if std::env::var_os("BERTH_TEST_ON_POSTGRES").is_some() { self.on_postgres() } else { self }
    }

    /// For a test that reads or changes the files of the data folder. It is not yet started.
    pub(crate) fn on_sqlite(config: &str) -> Self {
        engine::ensure_images();
        let service = Self::named(format!("test-{}", uuid::Uuid::new_v4().simple()));
        service.configure(config);
        service
    }

    fn named(instance: String) -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self {
            url: "http://127.0.0.1:0".into(),
            token: String::new(),
            made: Labelled::instance(&instance),
            env: Vec::new(),
            limits: Vec::new(),
            name_server: None,
            kubernetes: "allow_open_network = true\n".into(),
            engine: None,
            process: None,
            instance,
            identity: folder.path().join("data"),
            stores: None,
            is_deployed: false,
            folder,
        }
    }

    pub(crate) fn on_postgres(mut self) -> Self {
        self.env.extend(self.stores.insert(Arc::new(Stores::new())).env());
        // Made now, or two replicas that start at once would each make their own.
        let made = std::process::Command::new(cli::BERTH).arg("identity").arg(&self.identity).output();
        assert!(made.unwrap().status.success());
        self.use_identity(&self.path("data"));
        self
    }

    /// Another with the same config, database and identity, not yet started.
    pub(crate) fn replica(&self) -> Self {
        let mut replica = Self::named(self.instance.clone());
        (replica.env, replica.identity, replica.stores) =
            (self.env.clone(), self.identity.clone(), self.stores.clone());
        fs::copy(self.path("berth.toml"), replica.path("berth.toml")).unwrap();
        replica.use_identity(&self.identity);
        replica
    }

    /// Takes a new instance name, from the next launch on.
    pub(crate) fn rename_instance(&mut self) -> Labelled {
        let name = format!("test-{}", uuid::Uuid::new_v4().simple());
        let config = fs::read_to_string(self.path("berth.toml")).unwrap();
        fs::write(self.path("berth.toml"), config.replace(&self.instance, &name)).unwrap();
        self.instance = name;
        // Whatever has the old name is removed when the caller drops this.
        std::mem::replace(&mut self.made, Labelled::instance(&self.instance))
    }

    pub(crate) fn use_identity(&mut self, folder: &Path) {
        let config = fs::read_to_string(self.path("berth.toml")).unwrap();
        let rest = &config[config.find("instance =").unwrap()..];
        fs::write(self.path("berth.toml"), format!("identity_dir = {folder:?}\n{rest}")).unwrap();
        self.identity = folder.into();
    }

    pub(crate) fn stores(&self) -> &Stores {
        self.stores.as_ref().unwrap()
    }

    pub(crate) fn lose_database(&mut self) {
        self.kill();
        self.stores.as_ref().inspect(|stores| drop(stores.query("DROP SCHEMA berth CASCADE")));
        for ending in ["", "-wal", "-shm"] {
            let _ = fs::remove_file(self.path(&format!("data/berth.db{ending}")));
        }
    }

    /// Ends it, and removes all that it has on the engine and its host.
    pub(crate) fn lose_host(&mut self) {
        self.kill();
        drop(Labelled::instance(&self.instance));
    }

    pub(crate) fn has_stores(&self) -> bool {
        self.stores.is_some()
    }

    /// How many files its snapshots have besides their chunks. Each has two.
    pub(crate) fn snapshot_files(&self) -> usize {
        self.files_of_snapshots("") + self.count_in_pool("snapshots")
    }

    pub(crate) fn chunk_files(&self) -> usize {
        self.files_of_snapshots("chunks/")
    }

    fn files_of_snapshots(&self, folder: &str) -> usize {
        let entries = fs::read_dir(self.path("data/snapshots").join(folder)).into_iter().flatten().flatten();
        let in_folder = || entries.filter(|entry| entry.path().is_file()).count();
        self.stores.as_ref().map_or_else(in_folder, |stores| stores.objects(folder))
    }

    pub(crate) fn proxied(mut self) -> Self {
        if cluster::is_in_use() {
            let (proxy, direct) = (Proxy::to_service(cluster::API_SERVER), cluster::path("admin.kubeconfig"));
            let address = proxy.url.trim_start_matches("http://");
            fs::write(
                self.path("kubeconfig"),
                fs::read_to_string(direct).unwrap().replace(cluster::API_SERVER, address),
            )
            .unwrap();
            self.env.push(("KUBECONFIG", self.path("kubeconfig").display().to_string()));
            self.engine = Some(proxy);
        } else {
            self.engine = Some(Proxy::to_engine(&self.path("docker.sock")));
        }
        self
    }

    pub(crate) async fn started(mut self) -> Self {
        self.launch().await;
        self
    }

    /// Takes effect at the next launch.
    pub(crate) fn configure(&self, config: &str) {
        let config = super::host::with_runtime(config);
        let mut text = format!("instance = \"{}\"\n{config}\n", self.instance);
        if self.stores.is_some() {
            text.insert_str(0, &format!("identity_dir = {:?}\n", self.identity));
        }
        if cluster::is_in_use() {
            text += &format!("[kubernetes]\nguest_image = 'berth-test-service'\n{}", self.kubernetes);
        }
        fs::write(self.path("berth.toml"), text).unwrap();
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
        for &(resource, limit) in &self.limits {
            let limit = Rlimit { current: Some(limit), maximum: Some(limit) };
            // SAFETY: The closure makes one system call and allocates nothing, which is safe after a fork.
            unsafe { command.pre_exec(move || Ok(setrlimit(resource, limit)?)) };
        }
        if let Some(address) = self.name_server {
            fs::write(self.path("resolv.conf"), format!("nameserver {address}\n")).unwrap();
            let file = std::ffi::CString::new(self.path("resolv.conf").to_str().unwrap()).unwrap();
            // SAFETY: The closure only makes system calls, and the new mount is in the child's own namespace.
            unsafe {
                command.pre_exec(move || {
                    rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNS)?;
                    mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
                    Ok(mount_bind(file.as_c_str(), c"/etc/resolv.conf")?)
                })
            };
        }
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
        self.exit().await
    }

    pub(crate) async fn exit(&mut self) -> ExitStatus {
        until("the service exits", async || self.process.as_mut().unwrap().try_wait().unwrap().is_some())
            .await;
        self.process.take().unwrap().wait().unwrap()
    }

    pub(crate) fn is_running(&self) -> bool {
        self.process.is_some()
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
        if self.is_deployed {
            return cluster::log()
                .split_inclusive('\n')
                .filter(|line| line.contains(&self.instance))
                .collect();
        }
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
            .chain(self.stores.as_ref().map(|stores| stores.dump()))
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
            self.made.containers().is_empty()
                && self.made.sandbox_volumes().is_empty()
                && self.count_in_pool("units") == 0
        })
        .await;
    }

    /// Ends it, and checks that the engine has nothing of it. A replica leaves the guest's volume to the others.
    pub(crate) async fn assert_leaves_nothing(&mut self) {
        let has_snapshots = self.count_in_pool("snapshots") > 0;
        assert!(self.terminate().await.success());
        assert!(has_snapshots || self.stores.is_some() || !self.pool_folder().exists());
        let volumes = if self.stores.is_some() { self.made.sandbox_volumes() } else { self.made.volumes() };
        assert_eq!((self.made.containers(), volumes), (vec![], vec![]));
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

impl Service {
    /// Never panics, since it also runs after a failure.
    fn empty_tenant(&self) -> Option<()> {
        let listed = self.command(&["ls", "--json"]).into_std().output().ok()?;
        let sandboxes: Vec<serde_json::Value> = serde_json::from_slice(&listed.stdout).ok()?;
        let keys = sandboxes.iter().filter_map(|sandbox| sandbox["key"].as_str());
        self.command(&["rm"]).into_std().args(keys).output().ok().map(drop)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.kill();
        if self.is_deployed {
            self.empty_tenant();
        } else if cluster::is_in_use() {
            cluster::remove_instance(&self.instance);
        }
        if std::thread::panicking() {
            let log = self.log();
            eprintln!(
                "--- the end of the service's log\n{}",
                &log[log.ceil_char_boundary(log.len().saturating_sub(6000))..]
            );
        }
    }
}
