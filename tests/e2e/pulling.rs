//! Images that Berth pulls, from a registry that the test starts on loopback.

use std::{
    fs::{self, File},
    process::Stdio,
};

use berth_client::{Acquire, ErrorKind};
use futures_util::future::join_all;
use tempfile::TempDir;
use tokio::{
    net::{TcpListener, TcpStream},
    process::{Child, Command},
};

use crate::support::{engine::*, *};

/// The user `ada`, with the bcrypt hash of `test-password`.
const PASSWORDS: &str = "ada:$2b$04$n.KaQQafPiLQJW.Mgl03n.6KVaz.z9OlDBvwqD3Us1Asr12pVmj5W";
/// `ada:test-password`, as `docker login` stores it.
const LOGIN: &str = "YWRhOnRlc3QtcGFzc3dvcmQ=";

struct Registry {
    address: String,
    _server: Child,
    folder: TempDir,
}

impl Registry {
    async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let address = TcpListener::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap().to_string();
        let config = format!(
            "version: 0.1\nhttp: {{addr: '{address}'}}\nstorage: {{filesystem: {{rootdirectory: data}}}}\n\
             auth: {{htpasswd: {{realm: test, path: passwords}}}}"
        );
        fs::write(folder.path().join("registry.yml"), config).unwrap();
        fs::write(folder.path().join("passwords"), PASSWORDS).unwrap();
        let mut command = Command::new("docker-registry");
        command.args(["serve", "registry.yml"]).current_dir(&folder).kill_on_drop(true).stderr(Stdio::null());
        let server = command.stdout(File::create(folder.path().join("requests")).unwrap()).spawn();
        let server = server.expect("this test needs docker-registry; run it with scripts/test");
        until("the registry listens", async || TcpStream::connect(&address).await.is_ok()).await;
        let registry = Self { address, _server: server, folder };
        registry.log_in(registry.folder.path());
        registry
    }

    fn log_in(&self, docker_config: &std::path::Path) {
        fs::create_dir_all(docker_config).unwrap();
        let config = serde_json::json!({"auths": {&self.address: {"auth": LOGIN}}});
        fs::write(docker_config.join("config.json"), config.to_string()).unwrap();
    }

    /// Pushes a new image, of which the engine keeps nothing.
    fn push(&self, repository: &str) -> String {
        let image = OwnImage::new(&[&format!("ENV TASK={repository}")]);
        let name = format!("{}/tasks/{repository}", self.address);
        docker(&["tag", &image.name, &name]);
        docker(&["--config", self.folder.path().to_str().unwrap(), "push", &name]);
        name
    }

    fn pulls_of(&self, repository: &str) -> usize {
        let requests = fs::read_to_string(self.folder.path().join("requests")).unwrap();
        requests.matches(&format!("\"GET /v2/tasks/{repository}/manifests/")).count()
    }

    fn pulled(&self) -> Vec<String> {
        let names = docker(&["images", "--format={{.Repository}}", &format!("{}/tasks/*", self.address)]);
        let mut names: Vec<_> =
            names.lines().map(|name| name.rsplit('/').next().unwrap().to_owned()).collect();
        names.sort();
        names
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        for repository in self.pulled() {
            let name = format!("{}/tasks/{repository}", self.address);
            let _ = std::process::Command::new("docker").args(["rmi", "--force", &name]).output();
        }
    }
}

#[tokio::test]
async fn an_image_is_pulled_once_with_the_operators_login_and_removed_when_room_is_short() {
    let registry = Registry::start().await;
    let [first, second, operators] = ["first", "second", "operators"].map(|name| registry.push(name));
    let template = format!("[templates.default]\nimages = ['{}/tasks/*']\nsudo = true", registry.address);
    let service =
        Service::with(&format!("reconcile_every = '500ms'\ncapacity.images = '1kB'\n{template}")).await;
    let client = service.client();
    let acquire = async |key: &str, image: &str| client.acquire(Acquire::new(key).image(image)).await;

    assert_fails(
        acquire("ada", &first).await,
        ErrorKind::ImageNotFound,
        &format!("docker login {}", registry.address),
    );
    registry.log_in(&service.path(".docker"));
    assert_fails(
        acquire("ada", &format!("{first}:absent")).await,
        ErrorKind::ImageNotFound,
        "manifest unknown",
    );
    assert_eq!(client.list().await.unwrap(), []);

    let before = registry.pulls_of("first");
    let sandboxes = join_all(["a", "b", "c", "d"].map(async |key| acquire(key, &first).await.unwrap())).await;
    assert_eq!(registry.pulls_of("first") - before, 1);
    assert_eq!(sh(&sandboxes[3], "echo $TASK").await, "first\n");
    let made = service.berth(&["create", "e", "--image", &second, "-l", "run=7"]).await;
    made.assert_fails(0, &[&format!("pulling {second}")]);
    docker(&["--config", registry.folder.path().to_str().unwrap(), "pull", &operators]);
    acquire("f", &operators).await.unwrap().destroy().await.unwrap();

    // A snapshot needs its image as much as a sandbox does.
    sh(&sandboxes[0], "sudo touch /patched").await;
    let snapshot = sandboxes[0].snapshot("").await.unwrap();
    service.berth(&["rm", "a", "b", "c", "d"]).await.ok();
    service.berth(&["rm", "-l", "run=7"]).await.ok();
    until("the unused image has gone", async || !registry.pulled().contains(&"second".into())).await;
    assert_eq!(registry.pulled(), ["first", "operators"]);

    // If the operator removes it all the same, that very image is pulled again.
    docker(&["rmi", "--force", inspect(&first)["Id"].as_str().unwrap()]);
    let restored = client.acquire(Acquire::new("g").snapshot(&snapshot.id)).await.unwrap();
    assert_eq!(sh(&restored, "ls /patched; echo $TASK").await, "/patched\nfirst\n");
    restored.destroy().await.unwrap();
    client.delete_snapshot(&snapshot.id).await.unwrap();
    until("only the operator's image is left", async || registry.pulled() == ["operators"]).await;
}
