//! The limits of `docs/limits.md` that `bad_input` and the tests of each feature do not reach.

use std::time::{Duration, Instant};

use axum::Router;
use berth_client::{Acquire, Command, DiskLimit, ErrorKind, Event, NewSecret, Output, OutputMode};
use berth_proto::{
    reason_of,
    v1::{
        self, file_service_client::FileServiceClient, network_service_client::NetworkServiceClient,
        process_service_client::ProcessServiceClient, upload_request::Part,
    },
};
use futures_util::{StreamExt, future::try_join_all, stream};
use tonic::Status;

use crate::support::{
    raw::{channel, signed},
    site::{Site, allow},
    *,
};

const MIB: usize = 1 << 20;
const BUSYBOX: &str = "[templates.default]\nimage = \"berth-test-busybox\"\n";

fn text(bytes: usize) -> String {
    "x".repeat(bytes)
}

#[track_caller]
fn assert_too_large<T: std::fmt::Debug>(result: Result<T, Status>, words: &str) {
    let status = result.unwrap_err();
    assert_eq!(reason_of(&status), Some(v1::Reason::TooLarge), "{status}");
    assert_has(status.message(), words);
}

#[tokio::test]
async fn a_request_at_its_limit_is_taken_and_one_over_it_is_refused() {
    let service = Service::with(&format!("{BUSYBOX}allow = ['*.berth.test']")).await;
    let (client, sandbox) = (service.client(), service.sandbox("default").await);

    let with_variables = |count: usize, bytes| {
        sandbox.run(
            (0..count).fold(Command::shell("true"), |command, n| command.env(format!("V{n}"), text(bytes))),
        )
    };
    assert_eq!(with_variables(1024, 1).await.unwrap().exit_code(), Some(0));
    assert_fails(with_variables(1025, 1).await, ErrorKind::TooLarge, "1024");
    assert_fails(with_variables(5, 110_000).await, ErrorKind::TooLarge, "524288");

    let label = |name, value| sandbox.set_labels([(text(name), Some(text(value)))]);
    label(63, 256).await.unwrap();
    assert_fails(label(64, 1).await, ErrorKind::TooLarge, "63");
    assert_fails(label(1, 257).await, ErrorKind::TooLarge, "256");
    let labelled = (0..33).fold(Acquire::new("labelled"), |wish, n| wish.label(n.to_string(), ""));
    assert_fails(client.acquire(labelled).await, ErrorKind::TooLarge, "32");

    let hosts = |count| sandbox.set_allow((0..count).map(|n| format!("h{n}.berth.test")));
    hosts(256).await.unwrap();
    assert_fails(hosts(257).await, ErrorKind::TooLarge, "256");

    let long = text(16 * MIB + 1);
    assert_fails(sandbox.edit("f", &long, "", false).await, ErrorKind::TooLarge, "16777216");
    assert_fails(sandbox.edit("f", "a", &long, false).await, ErrorKind::TooLarge, "16777216");

    let channel = channel(&service).await;
    let named = Some(v1::SandboxRef { key: "default".into(), ..Default::default() });
    let write = async |bytes| {
        let request = v1::WriteRequest {
            sandbox: named.clone(),
            path: "f".into(),
            request_id: text(bytes),
            ..Default::default()
        };
        FileServiceClient::new(channel.clone()).write(signed(&service, request)).await
    };
    write(128).await.unwrap();
    assert_too_large(write(129).await, "128");
    let upload = async |bytes| {
        let header = v1::UploadHeader { sandbox: named.clone(), path: "f".into(), ..Default::default() };
        let parts = [Part::Header(header), Part::Data(text(bytes).into()), Part::Commit(v1::Commit {})];
        let messages = stream::iter(parts.map(|part| v1::UploadRequest { part: Some(part) }));
        FileServiceClient::new(channel.clone()).upload(signed(&service, messages)).await
    };
    upload(4 * MIB).await.unwrap();
    assert_too_large(upload(4 * MIB + 64).await, "smaller pieces");
    let data = text(4 * MIB + 1).into();
    let input = v1::WriteStdinRequest { sandbox: named, process_id: "p".into(), data, ..Default::default() };
    assert_too_large(
        ProcessServiceClient::new(channel).write_stdin(signed(&service, input)).await,
        "4194304",
    );

    let days = |count: u64| Some(Duration::from_hours(count * 24));
    assert_fails(sandbox.preview(80, days(31)).await, ErrorKind::InvalidArgument, "30 days");
    try_join_all((0..100).map(|_| sandbox.preview(80, days(30)))).await.unwrap();
    assert_fails(sandbox.preview(80, None).await, ErrorKind::TooLarge, "100");
    assert_eq!(client.list().await.unwrap().len(), 1);
}

#[tokio::test]
async fn secrets_are_counted_and_measured_and_list_in_pages() {
    let mut service = Service::on_sqlite(BUSYBOX).started().await;
    let client = service.client();
    let set = |n: usize, key: &str, value: &str| {
        let secret = NewSecret::new(format!("S{n}"), value, "api.berth.test");
        client.set_secret(if key.is_empty() { secret } else { secret.key(key) })
    };
    for value in [text(7), text(8193), "é".repeat(8)] {
        assert_fails(set(0, "", &value).await, ErrorKind::InvalidArgument, "8 to 8192");
    }
    for key in ["", "ada"] {
        try_join_all((0..64).map(|n| set(n, key, &text(8)))).await.unwrap();
        assert_fails(set(64, key, &text(8)).await, ErrorKind::TooLarge, "64");
        set(63, key, &text(8192)).await.unwrap();
    }

    // Setting so many one by one would take minutes.
    service.kill();
    let database = sqlx::SqlitePool::connect(service.path("data/berth.db").to_str().unwrap()).await.unwrap();
    let copies = "WITH RECURSIVE counter(n) AS (SELECT 129 UNION ALL SELECT n + 1 FROM counter WHERE n < 19999) \
        INSERT INTO secrets (tenant, name, key, host, header, sealed, updated_at) \
        SELECT tenant, name, n, host, header, x'', updated_at FROM counter, (SELECT * FROM secrets LIMIT 1)";
    sqlx::raw_sql(copies).execute(&database).await.unwrap();
    database.close().await;
    service.launch().await;
    set(0, "bob", &text(8)).await.unwrap();
    assert_fails(set(1, "bob", &text(8)).await, ErrorKind::TooLarge, "20000");

    let mut network = NetworkServiceClient::new(channel(&service).await);
    for (page_size, given) in [(0, 100), (5000, 1000)] {
        let request = signed(&service, v1::ListSecretsRequest { page_size, ..Default::default() });
        assert_eq!(network.list_secrets(request).await.unwrap().into_inner().secrets.len(), given);
    }
}

#[tokio::test]
async fn connections_in_are_capped_and_connections_out_are_paced() {
    let site = Site::start(Router::new(), None).await;
    let service = Service::with(&format!("[templates.default]\n{}", allow(&[site.port]))).await;
    let sandbox = service.sandbox("default").await;

    let listen = "import signal, socket; s = socket.create_server(('127.0.0.1', 8000), backlog=999); \
        open('up', 'w'); signal.pause()";
    sandbox.start(Command::argv(["python", "-c", listen]), OutputMode::Detached).await.unwrap();
    until_exists(&sandbox, "up").await;
    let open = try_join_all((0..256).map(|_| sandbox.connect(8000))).await.unwrap();
    assert_fails(sandbox.connect(8000).await, ErrorKind::SandboxBusy, "256");
    drop(open);

    // A name that is not allowed is never looked up.
    let allowed = format!("127.0.0.1:{}", site.port);
    let paced = async |host: &str, status: &str, burst: usize, each_second: usize| {
        let count = burst + 3 * each_second;
        let program = format!(
            "import socket\nfor _ in range({count}):\n with socket.create_connection(('127.0.0.1', {})) as s:\n  \
             s.sendall(b'CONNECT {host} HTTP/1.1\\r\\n\\r\\n'); print(s.recv(999).split()[1].decode())",
            berth_proto::sandbox::PROXY_PORT
        );
        let began = Instant::now();
        let result = sandbox.run(Command::argv(["python", "-c", &program])).await.unwrap();
        assert_eq!(result.text(), format!("{status}\n").repeat(count));
        began.elapsed()
    };
    let times = tokio::join!(paced(&allowed, "200", 500, 50), paced("blocked.berth.test:443", "403", 100, 2));
    assert!(times.0.min(times.1) > Duration::from_millis(2400), "{times:?}");
    // With no burst, the refusals would take 53 seconds.
    assert!(times.1 < Duration::from_secs(45), "{times:?}");
}

#[tokio::test]
async fn a_snapshot_and_shared_memory_go_by_the_sandboxs_size() {
    let mut service = Service::with(&format!("{BUSYBOX}disk = '128MiB'\nmemory = '128MiB'")).await;
    let (client, sandbox) = (service.client(), service.sandbox("default").await);
    assert_eq!(sh(&sandbox, "df -m /dev/shm | awk 'NR > 1 { print $2 }'").await, "16\n");

    // Holes do not count, so only a lowered disk limit lets files pass the 80 MiB that a snapshot may have.
    sh(&sandbox, "for n in $(seq 11); do yes | head -c 8388608 > file$n; done").await;
    sandbox.stop().await.unwrap();
    service.configure(&format!("{BUSYBOX}disk = '8MiB'\nmemory = '128MiB'"));
    service.restart().await;
    assert_fails(sandbox.snapshot("").await, ErrorKind::TooLarge, "twice the sandbox's disk limit");
    let endless = tokio::io::repeat(0);
    assert_fails(client.import_snapshot("", "", endless).await, ErrorKind::TooLarge, "largest template");
    assert_eq!(client.snapshots(None).await.unwrap(), []);
    sh(&sandbox, "rm file1 file2").await;
    assert!(sandbox.snapshot("").await.unwrap().size > 72 << 20);
}

#[tokio::test]
async fn empty_files_count_toward_either_kind_of_disk_limit() {
    for (policy, kind) in [("auto", host::disk_limit()), ("watched", DiskLimit::Watched)] {
        let service = Service::with(&format!("disk_limit = '{policy}'\n{BUSYBOX}disk = '64MiB'")).await;
        let sandbox = service.sandbox("default").await;
        assert_eq!(sandbox.info().await.unwrap().disk_limit, kind);
        if kind == DiskLimit::Hard {
            // One for each 8 KiB of an image that also holds the journal and the ledger.
            let files: usize = sh(&sandbox, "stat -f -c %c .").await.trim().parse().unwrap();
            assert!((8192..10_240).contains(&files), "{files}");
        } else {
            sh(&sandbox, "seq 2000 | xargs touch").await;
            let used = sandbox.usage().await.unwrap().disk_bytes;
            assert!((2000 * 256..2000 * 512).contains(&used), "{used}");
        }
    }
}

#[tokio::test]
async fn old_commands_and_their_output_make_room_but_unread_output_stays() {
    let service = Service::with(&format!("{BUSYBOX}memory = '128MiB'")).await;
    let sandbox = service.sandbox("default").await;
    let unread = sandbox.start(Command::shell("echo unread"), OutputMode::Streamed).await.unwrap();

    // A quarter of 128 MiB cannot hold all five.
    let flood = |n: u32| {
        sandbox.run(Command::shell("head -c 8000000 /dev/zero").id(n.to_string()).max_output_bytes(8 << 20))
    };
    for n in 0..5 {
        assert_eq!(flood(n).await.unwrap().dropped_bytes(), 0);
    }
    assert_eq!(flood(4).await.unwrap().dropped_bytes(), 0);
    assert_eq!(flood(0).await.unwrap().output, [Output::Gap(8_000_000)]);

    let runs = stream::iter(0..1030).map(|_| sandbox.run(Command::argv(["true"]).max_output_bytes(1024)));
    runs.buffer_unordered(4).for_each(async |result| drop(result.unwrap())).await;
    assert!((1000..=1024).contains(&sandbox.processes().await.unwrap().len()));
    assert_eq!(unread.events(0).next().await.unwrap(), Event::Output(Output::Stdout("unread\n".into())));
}

#[tokio::test]
async fn a_small_sandbox_still_has_16_mib_for_output() {
    let service = Service::with(&format!("{BUSYBOX}memory = '48MiB'")).await;
    let sandbox = service.sandbox("default").await;
    let start = || sandbox.start(Command::shell("sleep 500").max_output_bytes(8 << 20), OutputMode::Detached);
    try_join_all([start(), start()]).await.unwrap();
    assert_fails(start().await, ErrorKind::SandboxBusy, "cancel some");
}
