//! What earlier releases stored still opens. `tests/fixtures/README.md` says what each file holds.

use std::{
    fs,
    path::{Path, PathBuf},
};

use berth_client::{
    Acquire, AuditQuery, Client, Command, Decision, DiskLimit, End, ErrorKind, EventQuery, Sandbox,
    SandboxState, ThreadStatus,
};
use rcgen::KeyPair;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::json;

use crate::support::{
    agents::{Listening, turn},
    cli::finish,
    engine::{OwnImage, docker, inspect},
    model::{ScriptedModel, results},
    *,
};

/// The records only grow older.
pub(crate) const SERVICE: &str = "audit.delete_after = '36500d'\n\
    [templates.default]\nimage = 'berth-test-busybox'\ndisk = '8MiB'\nallow = ['*.berth.test']\n";
pub(crate) const AGENT: &str = "routes = { '/memories' = 'store' }\ninterrupt_on = { delete = true }\n";
/// The command that made each workspace, under the id `first`.
const FILES: &str =
    "printf plum > fruit; chmod 750 fruit; ln -s fruit link; printf pear > ~/note; echo ran >> runs; exit 3";

/// A folder of `tests/fixtures`.
#[derive(Clone, Copy)]
pub(crate) struct Release(&'static str);

pub(crate) const FIRST: Release = Release("0.1.0");
const FIRST_WITH_ROOTS: Release = Release("0.3.0");
const FIRST_WITH_POOL: Release = Release("0.4.0");
/// It has only the agent service's databases.
const FIRST_WITH_RUNS: Release = Release("0.5.0");
const WITHOUT_POOL: [Release; 3] = [FIRST, Release("0.2.0"), FIRST_WITH_ROOTS];
const RELEASES: [Release; 4] = [FIRST, Release("0.2.0"), FIRST_WITH_ROOTS, FIRST_WITH_POOL];

impl Release {
    pub(crate) fn file(self, name: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(self.0).join(name)
    }

    pub(crate) fn copy(self, name: &str, to: &Path) {
        fs::create_dir_all(to.parent().unwrap()).unwrap();
        fs::copy(self.file(name), to).unwrap();
    }

    fn copy_snapshots(self, folder: &str, service: &Service) {
        fs::create_dir_all(service.path("data")).unwrap();
        let mut copy = std::process::Command::new("cp");
        succeed(copy.arg("-rT").args([self.file(folder), service.path("data/snapshots")]));
    }

    fn unpack(self, archive: &str, folder: &Path) {
        fs::create_dir_all(folder).unwrap();
        succeed(std::process::Command::new("tar").arg("-xpzf").arg(self.file(archive)).current_dir(folder));
    }
}

fn succeed(command: &mut std::process::Command) {
    assert!(command.status().unwrap().success(), "this needs root");
}

async fn assert_has_the_files(sandbox: &Sandbox) {
    let seen = sh(sandbox, "cat link ~/note runs; stat -c '%a %u' fruit; readlink link; touch new").await;
    assert_eq!(seen, "plumpearran\n750 1000\nfruit\n");
}

async fn assert_has_the_snapshot(client: &Client) -> Sandbox {
    let [snapshot] = &client.snapshots(None).await.unwrap()[..] else { panic!("not one snapshot") };
    assert_eq!((&*snapshot.key, &*snapshot.name), ("ada", "saved"));
    let sandbox = client.acquire(Acquire::new("copy").snapshot(&snapshot.id)).await.unwrap();
    assert_has_the_files(&sandbox).await;
    sandbox
}

#[tokio::test]
async fn a_data_folder_opens_with_its_database_keys_journal_and_snapshot() {
    for release in RELEASES {
        let service = Service::on_sqlite(SERVICE);
        for name in ["berth.db", "audit-a.v1", "audit-b.v1"] {
            release.copy(name, &service.path("data").join(name));
        }
        assert_opens(release, service).await;
    }
}

#[tokio::test]
async fn a_postgres_database_opens() {
    for release in RELEASES {
        let mut service = Service::on_sqlite(SERVICE).on_postgres();
        service.stores().query(&format!("\\i {}", release.file("postgres.sql").display()));
        service.env.push(("BERTH_SNAPSHOTS", "data/snapshots".into()));
        let (database, model) = (service.stores().url(), ScriptedModel::start("127.0.0.1").await);
        let service = assert_opens(release, service).await;
        assert_serves(&service, &model, &format!("serve.database = '{database}'")).await;
    }
}

async fn assert_opens(release: Release, service: Service) -> Service {
    release.copy("keys.TEST-ONLY.json", &service.path("data/keys.json"));
    let was_migrated = service.has_stores() && release.file("postgres-snapshots").exists();
    release.copy_snapshots(if was_migrated { "postgres-snapshots" } else { "snapshots" }, &service);
    let service = service.started().await;
    let client = service.client_with(&fs::read_to_string(release.file("token.TEST-ONLY")).unwrap());

    let tenant = client.usage().await.unwrap().tenant;
    assert_eq!((&*tenant.name, tenant.quota.sandboxes), ("acme", Some(7)));
    let ada = client.list_labelled([("plan", "paid")]).await.unwrap().remove(0);
    assert_eq!(
        (&*ada.key, ada.state, ada.allow),
        ("ada", SandboxState::Stopped, Some(vec!["api.berth.test".into()]))
    );
    let mut events =
        client.events(EventQuery::new().since(std::time::UNIX_EPOCH).stored_only()).await.unwrap();
    assert_eq!(events.next().await.unwrap().unwrap().sandbox_id, ada.id);
    for (query, outcome) in [
        (AuditQuery::new().key("ada").contains("printf plum"), "exited 3"),
        (AuditQuery::new().contains("ONLY_IN_THE_JOURNAL"), "ok"),
    ] {
        assert_eq!(client.audit(&query, 1, None).await.unwrap().records[0].outcome.as_deref(), Some(outcome));
    }
    // One that the keys cannot open has a problem.
    let secret = client.secrets().await.unwrap().remove(0);
    assert_eq!((&*secret.name, &*secret.host, secret.problem), ("API_KEY", "api.berth.test:443", None));

    let sandbox = assert_has_the_snapshot(&client).await;
    let keys: serde_json::Value =
        serde_json::from_slice(&fs::read(release.file("keys.TEST-ONLY.json")).unwrap()).unwrap();
    let ca = KeyPair::from_pem(keys["ca_key"].as_str().unwrap()).unwrap();
    let (trusted, key) = (sh(&sandbox, "cat $NODE_EXTRA_CA_CERTS").await, ca.public_key_raw());
    let mut certificates = CertificateDer::pem_slice_iter(trusted.as_bytes()).map(Result::unwrap);
    assert!(certificates.any(|certificate| certificate.windows(key.len()).any(|bytes| bytes == key)));
    service
}

/// Makes the volumes that the engine would have kept. The unit is new, so that tests can run side by side.
/// It returns the path that the volume of a disk has, or would have.
fn plant(release: Release, service: &Service, archive: &str) -> PathBuf {
    let (unit, unpacked) = (uuid::Uuid::new_v4().simple(), tempfile::tempdir().unwrap());
    release.unpack(archive, unpacked.path());
    let volumes = Path::new(docker(&["info", "--format", "{{.DockerRootDir}}"]).trim()).join("volumes");
    for part in fs::read_dir(&unpacked).unwrap().map(Result::unwrap) {
        let name = format!("berth-{unit}-{}", part.file_name().display());
        let labels = [format!("berth.instance={}", service.instance()), format!("berth.unit={unit}")];
        let device = format!("--opt=device={}/{name}/device", volumes.display());
        let mut create = vec!["volume", "create", &name, "--label", &labels[0], "--label", &labels[1]];
        if part.file_name() == "disk" {
            create.extend(["--opt=type=ext4", &device, "--opt=o=nosuid,nodev,discard"]);
        }
        docker(&create);
        assert_eq!(inspect(&name)["Mountpoint"], json!(volumes.join(&name).join("_data")));
        succeed(std::process::Command::new("cp").arg("-aT").arg(part.path()).arg(volumes.join(&name)));
    }
    volumes.join(format!("berth-{unit}-disk"))
}

async fn assert_is_as_it_was(sandbox: &Sandbox, kind: DiskLimit) {
    // The ledger gives the first run's end, and `runs` shows that there was no second.
    assert_eq!(sandbox.run(Command::shell(FILES).id("first")).await.unwrap().outcome.end, End::Exited(3));
    assert_has_the_files(sandbox).await;
    assert_eq!(
        (&*sh(sandbox, "echo $OWN").await, sandbox.info().await.unwrap().disk_limit),
        ("kept\n", kind)
    );
}

#[tokio::test]
async fn a_pool_opens_with_its_disks_and_its_snapshot() {
    let service = Service::on_sqlite(SERVICE);
    FIRST_WITH_POOL.unpack("pool.tar.gz", &service.pool_folder());
    let service = service.started().await;
    service.client().recover(false).await.unwrap();
    let client = service.tenant("acme").await;
    let bob = client.get("bob").await.unwrap();
    assert_is_as_it_was(&bob, DiskLimit::Hard).await;
    sh(&bob, "rm fruit").await;
    bob.restore(&client.snapshots(Some("bob")).await.unwrap()[0].id).await.unwrap();
    assert_has_the_files(&bob).await;
}

#[tokio::test]
async fn a_backup_is_restored() {
    let service = Service::on_sqlite(SERVICE);
    FIRST_WITH_POOL.unpack("backup.TEST-ONLY.tar.gz", &service.path(""));
    let restore = ["backup", "restore", "backup", "--data-dir=data"];
    let restored = finish(&mut service.command(&restore)).await;
    assert_has(&restored.stderr, "2 workspaces, 2 snapshots, agent-service.db, agent.db");
    let service = service.started().await;
    let client = service.client_with(&fs::read_to_string(FIRST_WITH_POOL.file("token.TEST-ONLY")).unwrap());
    assert_eq!(client.secrets().await.unwrap()[0].problem, None);
    for snapshot in client.snapshots(None).await.unwrap() {
        let sandbox = client.get(&snapshot.key).await.unwrap();
        assert_has_the_files(&sandbox).await;
        sandbox.restore(&snapshot.id).await.unwrap();
        assert_has_the_files(&sandbox).await;
    }
    fs::create_dir(service.path("served")).unwrap();
    fs::rename(service.path("data/agent-service.db"), service.path("served/agent-service.db")).unwrap();
    assert_serves(&service, &ScriptedModel::start("127.0.0.1").await, "").await;
}

#[tokio::test]
async fn both_kinds_of_workspace_open_with_their_owners_and_ledgers() {
    for release in WITHOUT_POOL {
        let service = Service::on_sqlite(SERVICE);
        plant(release, &service, "volumes.tar.gz");
        plant(release, &service, "disk.tar.gz");
        release.copy_snapshots("snapshots", &service);
        let service = service.started().await;
        // With no database, all that is known comes from the owner files and the snapshot's description.
        assert_eq!(service.client().recover(false).await.unwrap().found.len(), 3);
        let client = service.tenant("acme").await;
        assert_eq!(client.list_labelled([("plan", "paid")]).await.unwrap().len(), 2);
        for (key, kind) in [("ada", DiskLimit::Watched), ("bob", DiskLimit::Hard)] {
            assert_is_as_it_was(&client.get(key).await.unwrap(), kind).await;
        }
        let log = service.log();
        assert!(
            log.contains("moving a disk out of its volume") && !log.contains("move an old disk"),
            "{log}"
        );
        assert_has_the_snapshot(&client).await;
    }
}

/// Kills a new service as soon as it begins to move an old disk. It returns the old image's path, unless the move
/// was over first.
async fn crash_during_a_move() -> Option<(Service, PathBuf)> {
    let mut service = Service::on_sqlite(SERVICE);
    let old = plant(FIRST, &service, "disk.tar.gz").join("disk.v1.ext4");
    // An image without holes takes longer to copy, and one that is locked is left alone at the start.
    fs::write(&old, fs::read(&old).unwrap()).unwrap();
    let in_use = fs::File::open(&old).unwrap();
    in_use.lock().unwrap();
    service.launch().await;
    drop(in_use);
    let client = service.client();
    let recovering = tokio::spawn(async move { client.recover(false).await });
    while !service.log().contains("moving a disk out of its volume") {
        assert!(!recovering.is_finished(), "no disk was moved");
        std::thread::yield_now();
    }
    service.kill();
    recovering.abort();
    old.exists().then_some((service, old))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_crash_while_an_old_disk_moves_loses_nothing() {
    let mut crashed = None;
    for _ in 0..10 {
        crashed = crash_during_a_move().await;
        if crashed.is_some() {
            break;
        }
    }
    let (mut service, old) = crashed.expect("no kill came during a move");
    let old_content = fs::read(&old).unwrap();
    service.launch().await;
    service.client().recover(false).await.unwrap();
    let bob = service.tenant("acme").await.get("bob").await.unwrap();
    assert_is_as_it_was(&bob, DiskLimit::Hard).await;
    assert_eq!((old.exists(), service.count_in_pool("units")), (false, 1));

    // A crash at the last step leaves both images, and the one in the pool counts.
    bob.write("fruit", "newer").await.unwrap();
    bob.stop().await.unwrap();
    fs::write(&old, old_content).unwrap();
    assert_eq!(sh(&bob, "cat fruit").await, "newer");
    assert!(!old.exists());
}

#[tokio::test]
async fn changes_to_an_image_open_from_both_kinds_of_storage_and_from_a_snapshot() {
    let release = FIRST_WITH_ROOTS;
    let image = OwnImage::load(&release.file("image.tar.gz"), "berth-test-fixture");
    let service = Service::on_sqlite(&format!("[templates.task]\nimages = ['{}']\nroot = true", image.name));
    plant(release, &service, "root-volumes.tar.gz");
    plant(release, &service, "root-disk.tar.gz");
    let service = service.started().await;
    assert_eq!(service.client().recover(false).await.unwrap().found.len(), 2);
    let imported = service.json(&["snapshot", "import", release.file("root.tar").to_str().unwrap()]).await;
    let copy = Acquire::new("copy").template("task").snapshot(imported["id"].as_str().unwrap());
    let client = service.tenant("acme").await;
    for sandbox in [client.get("eve").await, client.get("fay").await, service.client().acquire(copy).await] {
        let sandbox = sandbox.unwrap();
        assert_eq!(sandbox.download("/app/fruit").await.unwrap().bytes().await.unwrap(), b"plum");
        assert_eq!(sandbox.download("/etc/kept").await.unwrap().bytes().await.unwrap(), b"kept");
        assert_fails(sandbox.stat("/etc/gone").await, ErrorKind::FileNotFound, "");
    }
}

#[tokio::test]
async fn threads_open_and_go_on_with_their_files_and_their_store() {
    for release in RELEASES {
        let (service, model) = (Service::on_sqlite(SERVICE), ScriptedModel::start("127.0.0.1").await);
        // The threads belong to a tenant of this database.
        release.copy("berth.db", &service.path("data/berth.db"));
        release.copy("keys.TEST-ONLY.json", &service.path("data/keys.json"));
        let service = service.started().await;
        release.copy("agent.db", &service.path("cli/agent.db"));
        fs::write(service.path("cli.toml"), format!("model = 'openai-chat:scripted'\n{AGENT}")).unwrap();
        let agent = async |args: &[&str]| {
            finish(model.agent(&service, args).args(["--thread", "old", "--data-dir", "cli"])).await.ok()
        };
        let shown = agent(&["show"]).await;
        assert!(
            shown.contains("User: Take notes.") && shown.contains("Waits for approval: delete"),
            "{shown}"
        );
        assert_read(&agent(&["run", "--config", "cli.toml", &reads().to_string()]).await);

        release.copy("agent-service.db", &service.path("served/agent-service.db"));
        assert_serves(&service, &model, "").await;
    }
}

pub(crate) fn reads() -> serde_json::Value {
    json!([["read_file", {"file_path": "/notes.txt"}], ["read_file", {"file_path": "/memories/likes"}]])
}

pub(crate) fn assert_read(answer: &str) {
    let results = results(answer);
    assert!(results[0].contains("quince") && results[1].contains("figs"), "{results:?}");
}

async fn assert_serves(service: &Service, model: &ScriptedModel, config: &str) {
    let served =
        Listening::agents(service, model, "served", &format!("{AGENT}serve.sandbox = false\n{config}")).await;
    let client = served.client(&service.token);
    let id = client.threads(Some("ada")).await.unwrap().remove(0).id;
    let thread = client.thread(&id).await.unwrap();
    assert_eq!(
        (thread.status, &*thread.approvals[0].tool, thread.points.len()),
        (ThreadStatus::Waiting, "delete", 1)
    );
    assert_has(&client.events(&id, 0).next().await.unwrap().unwrap().data, "Take notes.");
    client.resume(&id, [Decision::reject(&thread.approvals[0].id, "No.")]).await.unwrap();
    client.wait(&id).await.unwrap();
    assert_read(&turn(&client, &id, reads()).await.answer.unwrap());
}

#[tokio::test]
async fn runs_queued_attachments_decisions_spending_and_budgets_open() {
    for is_postgres in [false, true] {
        let model = ScriptedModel::start("127.0.0.1").await;
        let mut config = format!("{AGENT}serve.sandbox = false\n");
        let mut service = Service::on_sqlite(SERVICE);
        FIRST_WITH_POOL.copy("keys.TEST-ONLY.json", &service.path("data/keys.json"));
        if is_postgres {
            service = service.on_postgres();
            service.stores().query(&format!("\\i {}", FIRST_WITH_POOL.file("postgres.sql").display()));
            service.stores().query("DROP SCHEMA berth_agent CASCADE");
            service.stores().query(&format!("\\i {}", FIRST_WITH_RUNS.file("agent-postgres.sql").display()));
            config += &format!("serve.database = '{}'", service.stores().url());
        } else {
            FIRST_WITH_POOL.copy("berth.db", &service.path("data/berth.db"));
            FIRST_WITH_RUNS.copy("agent-service.db", &service.path("served/agent-service.db"));
        }
        let service = service.started().await;
        let served = Listening::agents(&service, &model, "served", &config).await;
        let client = served.client(&fs::read_to_string(FIRST_WITH_POOL.file("token.TEST-ONLY")).unwrap());

        let decision = client.audit(Some("bob"), None, 1).await.unwrap().remove(0);
        assert_eq!((decision.person.unwrap(), decision.message.unwrap()), ("rita".into(), "Keep it.".into()));
        let spent = client.spending(Some("bob"), Some(std::time::UNIX_EPOCH)).await.unwrap().remove(0);
        assert_eq!((spent.calls, spent.input_tokens, spent.cost), (3, 30, 0.03));
        client.resume(&decision.thread_id, []).await.unwrap();
        assert_has(&client.wait(&decision.thread_id).await.unwrap().error.unwrap(), "budget");

        let thread = client.thread("ticket-7").await.unwrap();
        assert_eq!(thread.metadata, r#"{"topic":"fruit"}"#);
        let statuses: Vec<_> = client.runs(&thread.id).await.unwrap().iter().map(|run| run.status).collect();
        assert_eq!(statuses, [ThreadStatus::Idle, ThreadStatus::Waiting]);
        client.resume(&thread.id, [Decision::reject(&thread.approvals[0].id, "No.")]).await.unwrap();
        client.wait(&thread.id).await.unwrap();
        assert_eq!(client.file(&thread.id, "/attachments/list.txt").await.unwrap(), "medlar");
        assert_read(&turn(&client, &thread.id, reads()).await.answer.unwrap());
    }
}

#[test]
fn a_serialized_state_opens() {
    let state: agent_core::State =
        serde_json::from_slice(&fs::read(FIRST.file("state.json")).unwrap()).unwrap();
    assert_eq!((state.messages()[0].text(), state.usage().input_tokens), ("Take notes.".into(), 30));
    assert_eq!(state.approvals()[0].call.name, "delete");
    assert_eq!(state.file_paths(), ["/notes.txt"]);
}
