//! Databases and buckets as providers offer them: behind a pooler, or with only part of S3's API.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    process::Stdio,
};

use berth_client::Acquire;
use serde_json::json;
use tokio::process::{Child, Command};

use crate::support::{
    agents::{Listening, new_thread, turn},
    model::ScriptedModel,
    proxy::Proxy,
    *,
};

const BUSYBOX: &str = "[templates.default]\nimage = 'berth-test-busybox'";

/// The real PgBouncer with its default settings, which include session mode.
struct PgBouncer {
    url: String,
    _process: Child,
}

impl PgBouncer {
    async fn before(service: &Service) -> Self {
        let server: reqwest::Url = service.stores().url().parse().unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let config = format!(
            "[databases]\npooled = host={} port={} dbname={} user={} password={}\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir =\nauth_type = any\n",
            server.host_str().unwrap(),
            server.port().unwrap(),
            server.path().trim_start_matches('/'),
            server.username(),
            server.password().unwrap(),
            address.port(),
        );
        fs::write(service.path("pgbouncer.ini"), config).unwrap();
        let mut command = Command::new("/usr/sbin/pgbouncer");
        // It refuses to run as root.
        if rustix::process::geteuid().is_root() {
            command.args(["--user", "nobody"]);
        }
        command.arg(service.path("pgbouncer.ini")).stderr(Stdio::null()).kill_on_drop(true);
        let process = command.spawn().expect("this test needs PgBouncer; run scripts/prepare-tests");
        until("PgBouncer listens", async || TcpStream::connect(address).is_ok()).await;
        Self { url: format!("postgres://berth@{address}/pooled"), _process: process }
    }
}

#[tokio::test]
async fn both_services_work_through_pgbouncer_in_session_mode() {
    let mut service = Service::on_sqlite(BUSYBOX).on_postgres();
    let pooler = PgBouncer::before(&service).await;
    service.env.push(("BERTH_DATABASE", pooler.url.clone()));
    service.launch().await;
    let sandbox = service.client().sandbox("ada").await.unwrap();
    sandbox.write("kept", "plum").await.unwrap();
    // The pooler keeps the server's sessions, and the next service must not find them locked.
    service.restart().await;
    sandbox.stop().await.unwrap();

    let model = ScriptedModel::start("127.0.0.1").await;
    let config = format!("serve.database = '{}'", pooler.url);
    let agents = Listening::agents(&service, &model, "agents", &config).await;
    let client = agents.client(&service.token);
    let thread = new_thread(&client, "ada").await;
    let ended = turn(&client, &thread, json!([["execute", {"command": "cat kept"}]])).await;
    assert_has(&ended.answer.unwrap(), "plum");

    let schemas = "SELECT DISTINCT schemaname FROM pg_stat_user_tables ORDER BY 1";
    assert_eq!(service.stores().query(schemas), "berth\nberth_agent");
}

#[tokio::test]
async fn snapshots_are_deleted_from_a_bucket_that_has_no_bulk_delete() {
    let mut service = Service::on_sqlite(BUSYBOX).on_postgres();
    let endpoint = std::env::var("BERTH_TEST_S3").unwrap();
    let bucket = Proxy::to_service(endpoint.trim_start_matches("http://"));
    // `DeleteObjects` is a POST to this query.
    bucket.cut_each_at("?delete");
    service.env.push(("AWS_ENDPOINT", bucket.url.clone()));
    service.launch().await;

    let client = service.client();
    let sandbox = client.acquire(Acquire::new("ada")).await.unwrap();
    let snapshot = sandbox.snapshot("").await.unwrap();
    assert_eq!(service.snapshot_files(), 2);
    client.delete_snapshot(&snapshot.id).await.unwrap();
    assert_eq!((service.snapshot_files(), service.chunk_files(), bucket.snared()), (0, 0, 0));
}
