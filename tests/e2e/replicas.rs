//! Two services on one Postgres database and one engine.

use std::{fs, time::Duration};

use axum::{Router, routing::get};
use berth_client::{
    Acquire, AuditQuery, Cause, Client, Command, End, ErrorKind, EventQuery, NewSecret, NewToken, OutputMode,
    QuotaChange, QuotaField, Sandbox, SandboxState,
};
use futures_util::future::join_all;
use rustix::process::Signal;

use crate::support::{site::Site, stores::Stores, *};

const SMALL: &str =
    "[templates.default]\nimage = \"berth-test-busybox\"\nmemory = \"64MiB\"\ndisk = \"64MiB\"\n";

async fn pair(config: &str) -> (Service, Service) {
    let first = Service::prepare(config).on_postgres();
    let second = first.replica();
    tokio::join!(first.started(), second.started())
}

/// The same sandbox, through each.
async fn through_both(a: &Service, b: &Service, key: &str) -> (Sandbox, Sandbox) {
    (a.client().sandbox(key).await.unwrap(), b.client().sandbox(key).await.unwrap())
}

async fn limited(a: &Service, b: &Service, tenant: &str, field: QuotaField, amount: f64) -> [Client; 2] {
    a.client().set_quota(tenant, QuotaChange::new().limit(field, amount)).await.unwrap();
    let (_, token) = b.client().create_token(NewToken::new().tenant(tenant)).await.unwrap();
    [a, b].map(|service| {
        Client::builder().url(&service.url).token(&token).retry_for(Duration::ZERO).build().unwrap()
    })
}

#[tokio::test]
async fn a_change_through_one_holds_in_the_other_when_the_call_returns() {
    let site = Site::start(Router::new().route("/", get(async || "hello")), None).await;
    let (a, b) = pair(&format!("{SMALL}allow = ['127.0.0.1:{}']", site.port)).await;
    let mut events = b.client().events(EventQuery::new()).await.unwrap();
    let (kept, visited) = through_both(&a, &b, "ada").await;
    assert_eq!(events.next().await.unwrap().unwrap().state, SandboxState::Creating);

    let fetch = format!("wget -qO- http://127.0.0.1:{}/", site.port);
    assert_eq!(sh(&visited, &fetch).await, "hello");
    visited.set_allow(Vec::<String>::new()).await.unwrap();
    assert_has(&run(&kept, &fetch).await.text(), "403");

    b.client().set_secret(NewSecret::new("API_KEY", "quince-and-fig", "api.test")).await.unwrap();
    assert_eq!(sh(&kept, "echo $API_KEY").await, "berth-secret-API_KEY-placeholder\n");
    a.client().delete_secret("API_KEY", None).await.unwrap();
    assert_eq!(sh(&visited, "echo $API_KEY").await, "\n");

    let (token, secret) = a.client().create_token(NewToken::new().tenant("acme")).await.unwrap();
    assert_eq!(b.client_with(&secret).who_am_i().await.unwrap().tenant, "acme");
    b.client().revoke_token(&token.id).await.unwrap();
    assert_fails(a.client_with(&secret).who_am_i().await, ErrorKind::Unauthenticated, "revoked");
    let in_acme = [&a, &b].map(|service| service.client().in_tenant("acme").unwrap());
    in_acme[0].set_secret(NewSecret::new("API_KEY", "quince-and-fig", "api.test")).await.unwrap();
    a.client().delete_tenant("acme").await.unwrap();
    assert_eq!(b.client().tenants().await.unwrap().len(), 1);
    // A new tenant of the same name inherits nothing.
    b.client().set_quota("acme", QuotaChange::new()).await.unwrap();
    for client in in_acme {
        assert!(client.secrets().await.unwrap().is_empty());
    }

    // Each must let go of the link that the other has outdated.
    kept.write("note", "before").await.unwrap();
    let snapshot = kept.snapshot("").await.unwrap();
    visited.write("note", "after").await.unwrap();
    visited.stop().await.unwrap();
    assert_eq!(sh(&kept, "cat note").await, "after");
    visited.restore(&snapshot.id).await.unwrap();
    assert_eq!(sh(&kept, "cat note").await, "before");
    let last = b.client().audit(&AuditQuery::new(), 1, None).await.unwrap().records.remove(0);
    assert_eq!((last.detail.as_str(), last.outcome.as_deref()), ("cat note", Some("exited 0")));
    kept.destroy().await.unwrap();
    assert_fails(visited.stat("note").await, ErrorKind::SandboxNotFound, "destroyed");
    b.client().delete_snapshot(&snapshot.id).await.unwrap();
    assert_eq!((a.snapshot_files(), a.chunk_files()), (0, 0));
}

#[tokio::test]
async fn acquires_and_quotas_are_exact_across_both() {
    let (a, b) = pair(&format!("{SMALL}warm = 1")).await;
    let clients = limited(&a, &b, "few", QuotaField::Sandboxes, 3.0).await;
    let same = join_all((0..100).map(|n| clients[n % 2].sandbox("one"))).await;
    assert!(same.iter().all(|sandbox| sandbox.as_ref().unwrap().id() == same[0].as_ref().unwrap().id()));
    let others = join_all((0..20).map(|n| clients[n % 2].sandbox(format!("k{n}")))).await;
    assert_eq!(admitted(others, ErrorKind::QuotaExceeded).len(), 2);

    let clients = limited(&a, &b, "busy", QuotaField::Commands, 5.0).await;
    let sandboxes = [clients[0].sandbox("ada").await.unwrap(), clients[1].sandbox("ada").await.unwrap()];
    let start = |side: usize, id: usize| {
        sandboxes[side].start(Command::shell("sleep 500").id(id.to_string()), OutputMode::Detached)
    };
    let started = admitted(join_all((0..30).map(|id| start(id % 2, id))).await, ErrorKind::QuotaExceeded);
    assert_eq!((started.len(), clients[0].usage().await.unwrap().commands), (5, 5));
    // A retry through the other is no new command.
    let id: usize = started[0].id().parse().unwrap();
    start(1 - id % 2, id).await.unwrap();

    // The first call spends all that the next hour allows.
    let clients = limited(&a, &b, "slow", QuotaField::RequestsPerSecond, 1.0 / 3600.0).await;
    let calls = join_all((0..10).map(|n| clients[n % 2].list())).await;
    assert_eq!(admitted(calls, ErrorKind::RateLimited).len(), 1);
}

#[tokio::test]
async fn work_through_either_keeps_a_sandbox_awake_and_an_idle_one_makes_way() {
    let (a, b) =
        pair(&format!("[capacity]\nsandboxes = 2\nevict_after = '1s'\n{SMALL}pause_after = '2s'")).await;
    let (kept, visited) = through_both(&a, &b, "ada").await;
    // A tunnel is work that the guest's own clock does not see.
    sh(
        &visited,
        "nc -lp 8000 -e cat </dev/null >/dev/null 2>&1 & until netstat -ltn | grep -q 8000; do :; done",
    )
    .await;
    let tunnel = visited.connect(8000).await.unwrap();
    let witness = a.client().sandbox("later").await.unwrap();
    until_state(&witness, SandboxState::Paused).await;
    assert_eq!(state(&kept).await, SandboxState::Running);

    // The host is full, and the one that may go is the other replica's.
    b.client().sandbox("third").await.unwrap();
    assert_eq!(witness.info().await.unwrap().last_stop.unwrap().1, Cause::Evicted);
    drop(tunnel);
    until_state(&kept, SandboxState::Paused).await;
    assert_eq!(sh(&visited, "echo thawed").await, sh(&kept, "echo thawed").await);
    assert_eq!(kept.info().await.unwrap().starts, 1);
}

#[tokio::test]
async fn a_lifetime_that_is_given_through_one_ends_a_sandbox_that_the_other_stopped() {
    let (a, b) = pair(SMALL).await;
    let (kept, visited) = through_both(&a, &b, "ada").await;
    kept.stop().await.unwrap();
    visited.renew(Some(Duration::from_secs(1))).await.unwrap();
    a.until_nothing_is_left().await;
}

#[tokio::test]
async fn a_killed_replicas_timers_commands_and_pool_are_taken_over() {
    let (mut a, b) = pair(&format!("{SMALL}warm = 1\nstop_after = '2s'")).await;
    let sandbox = a.client().sandbox("ada").await.unwrap();
    let command =
        || Command::shell("echo once >> log; until [ -e go ]; do sleep 0.05; done; cat log").id("job");
    sandbox.start(command(), OutputMode::Buffered).await.unwrap();
    let outcome = async || {
        b.client()
            .audit(&AuditQuery::new().action("command"), 9, None)
            .await
            .unwrap()
            .records
            .pop()
            .unwrap()
            .outcome
    };
    assert_eq!(outcome().await, None);
    until("both pools are full", async || a.made.running().len() == 3).await;
    a.kill();

    until("its warm sandbox is gone", async || a.made.containers().len() == 2).await;
    let sandbox = b.client().get("ada").await.unwrap();
    sandbox.keep_awake(PATIENCE).await.unwrap();
    sandbox.write("go", "").await.unwrap();
    until("its end is recorded", async || outcome().await.as_deref() == Some("exited 0")).await;
    let again = sandbox.run(command()).await.unwrap();
    assert_eq!((again.text().as_str(), again.outcome.end), ("once\n", End::Exited(0)));
    sandbox.keep_awake(Duration::ZERO).await.unwrap();
    until_state(&sandbox, SandboxState::Stopped).await;
}

#[tokio::test]
async fn a_replica_that_loses_its_session_ends_and_one_with_other_keys_does_not_start() {
    let (mut a, mut b) = pair(SMALL).await;
    let mut stranger = a.replica();
    stranger.use_identity(&stranger.path("own"));
    cli::finish(&mut stranger.serve_command()).await.assert_fails(1, &["other keys", "identity_dir"]);

    // While it is frozen its session ends, as it would when Postgres gave up on it.
    let sandbox = a.client().sandbox("ada").await.unwrap();
    b.terminate().await;
    cli::signal(a.pid(), Signal::STOP);
    a.stores().query("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'berth'");
    b.launch().await;
    b.client().get(sandbox.key()).await.unwrap().stop().await.unwrap();
    cli::signal(a.pid(), Signal::CONT);
    assert_eq!(a.exit().await.code(), Some(1));
    assert_has(&a.log(), "lost its session");
}

#[tokio::test]
async fn a_service_moves_from_sqlite_with_all_that_it_has() {
    let mut service = Service::on_sqlite(SMALL).started().await;
    let (_, token) = service.client().create_token(NewToken::new().tenant("acme")).await.unwrap();
    let client = service.client_with(&token);
    client.set_secret(NewSecret::new("API_KEY", "quince-and-fig", "api.test")).await.unwrap();
    let sandbox = client.acquire(Acquire::new("Zoë").label("plan", "pro")).await.unwrap();
    sh(&sandbox, "head -c 20000000 /dev/urandom > big; md5sum big > sum").await;
    let snapshot = sandbox.snapshot("before").await.unwrap();
    sh(&sandbox, "rm big").await;

    let stores = Stores::new();
    let config = format!("instance = '{}'\nidentity_dir = 'identity'", service.instance());
    fs::write(service.path("new.toml"), config).unwrap();
    let migrate = async |service: &Service| {
        cli::finish(service.command(&["migrate", "--config=new.toml", "--data-dir=data"]).envs(stores.env()))
            .await
    };
    migrate(&service).await.assert_fails(1, &["another Berth service"]);
    service.kill();
    fs::rename(service.path("data/keys.json"), service.path("away")).unwrap();
    migrate(&service).await.assert_fails(1, &["no keys.json"]);
    fs::rename(service.path("away"), service.path("data/keys.json")).unwrap();
    assert_has(&migrate(&service).await.stderr, "sandboxes 1");
    migrate(&service).await.assert_fails(1, &["name an empty one"]);
    fs::remove_dir_all(service.path("data")).unwrap();
    service.env = stores.env();
    service.use_identity(&service.path("identity"));
    service.launch().await;

    assert_eq!(client.list_labelled([("plan", "pro")]).await.unwrap()[0].id, sandbox.id());
    assert_eq!(client.secrets().await.unwrap()[0].problem, None);
    assert_eq!(sandbox.usage().await.unwrap().totals.commands, 2);
    sandbox.restore(&snapshot.id).await.unwrap();
    assert_eq!(sh(&sandbox, "md5sum -c sum").await, "big: OK\n");
    let mut events = client.events(EventQuery::new().stored_only()).await.unwrap();
    for state in [SandboxState::Creating, SandboxState::Running, SandboxState::Restoring] {
        assert_eq!(events.next().await.unwrap().unwrap().state, state);
    }
}

#[tokio::test]
async fn a_mistake_in_sharing_names_its_remedy_and_no_password() {
    let mut service = Service::prepare(SMALL).on_postgres();
    let good = service.env.clone();
    let wrong_password = service.stores().url().replace("test-password", "hunter2");
    for (name, value, words) in [
        ("BERTH_DATABASE", wrong_password.as_str(), "password authentication failed"),
        ("BERTH_DATABASE", "mysql://a:hunter2@b/c", "postgres://USER"),
        ("BERTH_SNAPSHOTS", "", "s3://BUCKET/PREFIX"),
        ("BERTH_SNAPSHOTS", "gs://bucket", "s3://BUCKET/PREFIX"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2", "AWS_ variables"),
    ] {
        service.env = [good.clone(), vec![(name, value.into())]].concat();
        let refused = cli::finish(&mut service.serve_command()).await;
        refused.assert_fails(1, &[words]);
        assert!(!refused.stderr.contains("hunter2"), "{}", refused.stderr);
    }
    service.env = good;
    service.stores().query("INSERT INTO berth._sqlx_migrations VALUES (99, '', now(), true, '', 0)");
    cli::finish(&mut service.serve_command()).await.assert_fails(1, &["format 99", "upgrade Berth"]);
}

#[tokio::test]
async fn a_sixty_fifth_replica_does_not_start() {
    let service = Service::prepare(SMALL).on_postgres();
    let others = sqlx::PgPool::connect(&service.stores().url()).await.unwrap();
    // The locks that 64 replicas would hold; the first number is `SEAT_LOCKS`.
    let seats = "SELECT pg_advisory_lock(1111818242, n) FROM generate_series(0, 63) AS n";
    sqlx::raw_sql(seats).execute(&others).await.unwrap();
    cli::finish(&mut service.serve_command()).await.assert_fails(1, &["64 replicas"]);
}

#[tokio::test]
async fn a_frozen_replica_loses_its_session() {
    let (mut a, b) = pair(SMALL).await;
    let (_, visited) = through_both(&a, &b, "ada").await;
    cli::signal(a.pid(), Signal::STOP);
    until("the other goes on alone", async || visited.stop().await.is_ok()).await;
    cli::signal(a.pid(), Signal::CONT);
    assert_eq!(a.exit().await.code(), Some(1));
}

#[tokio::test]
async fn a_deleted_secret_is_used_by_no_replica_though_its_notification_fails() {
    let b = Service::prepare(SMALL).on_postgres().started().await;
    let url = b.stores().url();
    let address = url.split(['@', '/']).nth(3).unwrap();
    let proxy = proxy::Proxy::to_service(address);
    let mut a = b.replica();
    a.env.push(("BERTH_DATABASE", url.replace(address, proxy.url.trim_start_matches("http://"))));
    let a = a.started().await;
    a.client().set_secret(NewSecret::new("API_KEY", "quince-and-fig", "api.test")).await.unwrap();
    assert_eq!(b.client().secrets().await.unwrap().len(), 1);

    proxy.cut_each_at(r#"{"question":"#);
    let client = a.client();
    tokio::select! {
        deleted = client.delete_secret("API_KEY", None) => panic!("no replica has confirmed it: {deleted:?}"),
        () = until("a notification has failed", async || proxy.snared() > 0) => {}
    }
    drop(a);
    until("the other has let go of it", async || b.client().secrets().await.unwrap().is_empty()).await;
}
