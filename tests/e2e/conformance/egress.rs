//! The way out of a sandbox. Every destination is a server that the test started on loopback.

use std::{
    convert::Infallible,
    fs,
    path::{Path, PathBuf},
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::State,
    response::{Html, Redirect},
    routing::{get, post},
};
use berth_client::{Acquire, Command, End, ErrorKind, NewToken, OutputMode};
use futures_util::{StreamExt, stream};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
};

use crate::support::{
    site::{Authority, Site, allow},
    *,
};

const WHEEL: &str = "plum-1.0-py3-none-any.whl";
const MAKE_PROJECT: &str = r#"
mkdir -p made/plum-1.0.dist-info && cd made && echo 'COLOUR = "purple"' > plum.py
printf 'Metadata-Version: 2.1\nName: plum\nVersion: 1.0\n' > plum-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > plum-1.0.dist-info/WHEEL
touch plum-1.0.dist-info/RECORD && python -m zipfile -c ../plum.whl plum.py plum-1.0.dist-info"#;

fn hello() -> Router {
    Router::new().route("/", get("hello"))
}

async fn git(folder: &Path, args: &[&str], input: &[u8]) -> Vec<u8> {
    let mut command = cli::program_in("git".as_ref(), folder, args);
    let mut child = command.stdin(Stdio::piped()).spawn().expect("this test needs git; install it");
    child.stdin.take().unwrap().write_all(input).await.unwrap();
    let finished = cli::wait(child).await;
    assert_eq!(finished.code, 0, "{}", finished.stderr);
    finished.bytes
}

/// A package index and a git server, for what is in `folder`.
fn forge(folder: &Path) -> Router {
    let refs = async |State(folder): State<PathBuf>| {
        let refs = git(&folder, &["upload-pack", "--stateless-rpc", "--advertise-refs", "."], b"").await;
        let kind = [("content-type", "application/x-git-upload-pack-advertisement")];
        (kind, [&b"001e# service=git-upload-pack\n0000"[..], &refs].concat())
    };
    let pack = async |State(folder): State<PathBuf>, wants: Bytes| {
        git(&folder, &["upload-pack", "--stateless-rpc", "."], &wants).await
    };
    Router::new()
        .route("/simple/plum/", get(Html(format!("<a href='/{WHEEL}'>{WHEEL}</a>"))))
        .route(&format!("/{WHEEL}"), get(async |State(at): State<PathBuf>| fs::read(at.join(WHEEL)).unwrap()))
        .route("/repo/info/refs", get(refs))
        .route("/repo/git-upload-pack", post(pack))
        .with_state(folder.to_owned())
}

async fn audited(service: &Service, action: &str) -> Vec<String> {
    let records = service.json(&["audit", "--action", action]).await;
    records
        .as_array()
        .unwrap()
        .iter()
        .map(|record| format!("{} {}", record["detail"], record["outcome"]))
        .collect()
}

#[tokio::test]
async fn pip_and_git_work_where_allowed_and_say_why_where_not() {
    let (folder, authority) = (tempfile::tempdir().unwrap(), Authority::new());
    let other = Site::start(forge(folder.path()), Some(&authority)).await;
    let away = Redirect::temporary(&format!("{}/simple/plum/", other.url));
    let plain = Site::start(forge(folder.path()).route("/away", get(away)), None).await;
    let secure = Site::start(forge(folder.path()), Some(&authority)).await;
    let allow = allow(&[plain.port, secure.port]);
    let service = Service::prepare(&format!("egress.ca_files = ['ca.pem']\n[templates.default]\n{allow}"));
    fs::write(service.path("ca.pem"), authority.pem()).unwrap();
    let service = service.started().await;
    let sandbox = service.sandbox("default").await;
    sh(&sandbox, MAKE_PROJECT).await;
    service.berth(&["cp", "default:plum.whl", folder.path().join(WHEEL).to_str().unwrap()]).await.ok();
    for args in ["init", "add .", "-c user.name=Test -c user.email=test@berth.test commit -m Add"] {
        git(folder.path(), &args.split(' ').collect::<Vec<_>>(), b"").await;
    }

    let install = |site: &Site| {
        let options = "--no-cache-dir --disable-pip-version-check --retries 1";
        format!("pip install {options} -i {}/simple -t lib{} plum", site.url, site.port)
    };
    let clone = |site: &Site| format!("git clone {}/repo clone{}", site.url, site.port);
    for site in [&plain, &secure] {
        sh(&sandbox, &format!("{} && {}", install(site), clone(site))).await;
        let check =
            "cmp plum.whl clone$P/*.whl && PYTHONPATH=lib$P python -c 'import plum; print(plum.COLOUR)'";
        assert_eq!(sh(&sandbox, &format!("P={}; {check}", site.port)).await, "purple\n");
    }
    let fetch = |url: &str| format!("python -c 'import urllib.request as u; u.urlopen(\"{url}\")'");
    sh(&sandbox, &fetch(&format!("{}/simple/plum/", secure.url))).await;

    let blocked = format!("blocked the connection to localhost:{}", other.port);
    let redirected = format!("curl -fsSL {}/away", plain.url);
    for (script, shows_it) in
        [(install(&other), true), (fetch(&other.url), true), (clone(&other), false), (redirected, false)]
    {
        let result = run(&sandbox, &script).await;
        assert_ne!(result.exit_code(), Some(0), "{script}");
        assert_has(&format!("{:?}", result.outcome.notices), &blocked);
        assert!(!shows_it || result.text().contains(&blocked), "{}", result.text());
    }
    service
        .berth(&["exec", "default", "--", "git", "clone", &other.url])
        .await
        .assert_fails(128, &[&blocked]);
    assert_eq!(other.take_requests(), "");
    assert_eq!(sh(&sandbox, NETWORK_DEVICES).await, "lo\n");
    assert_has(&audited(&service, "egress.blocked").await.concat(), &format!("localhost:{}", other.port));
}

#[tokio::test]
async fn a_name_does_not_open_a_private_address_nor_a_tunnel_another_name() {
    let authority = Authority::new();
    let (private, secure) = (Site::start(hello(), None).await, Site::start(hello(), Some(&authority)).await);
    let rules = format!("['localhost:{}', '127.0.0.1:{}']", private.port, secure.port);
    let service = Service::with(&format!("[templates.default]\nallow = {rules}")).await;
    let sandbox = service.sandbox("default").await;
    assert_has(&sh(&sandbox, &format!("curl -s {}", private.url)).await, "private or reserved");

    let through = format!("curl -sk --connect-to ::127.0.0.1:{}", secure.port);
    assert_eq!(sh(&sandbox, &format!("{through} https://127.0.0.1/")).await, "hello");
    secure.take_requests();
    let fronted = run(&sandbox, &format!("{through} https://other.berth.test/")).await;
    assert_ne!(fronted.exit_code(), Some(0));
    until("the refusal is audited", async || {
        audited(&service, "egress.blocked").await.concat().contains("asks for other.berth.test")
    })
    .await;
    assert_eq!(private.take_requests() + &secure.take_requests(), "");
}

#[tokio::test]
async fn narrowing_cuts_connections_lasts_and_cannot_be_undone_by_the_keys_token() {
    let endless =
        || async { Body::from_stream(stream::iter([Ok::<_, Infallible>("begun")]).chain(stream::pending())) };
    let (kept, dropped) =
        (Site::start(hello(), None).await, Site::start(hello().route("/endless", get(endless)), None).await);
    let mut service =
        Service::with(&format!("[templates.default]\n{}", allow(&[kept.port, dropped.port]))).await;
    let (sandbox, only) = (service.sandbox("default").await, format!("localhost:{}", kept.port));
    let download = Command::shell(format!("curl -sN {}/endless > got", dropped.url));
    let download = sandbox.start(download, OutputMode::Detached).await.unwrap();
    until("it downloads", async || run(&sandbox, "cat got").await.text() == "begun").await;

    let token = service.client().create_token(NewToken::new().key("default")).await.unwrap().1;
    let own = service.client_with(&token).get("default").await.unwrap();
    own.set_allow([&only]).await.unwrap();
    assert_ne!(download.wait().await.unwrap().end, End::Exited(0));
    assert_fails(own.reset_allow().await, ErrorKind::Forbidden, "narrow");
    service.berth(&["allow", "default", "pypi.org"]).await.assert_fails(1, &["pypi.org", "template"]);

    service.restart().await;
    assert_eq!(service.berth(&["allow", "default"]).await.ok().trim(), only);
    let both = format!("curl -s {} {}", kept.url, dropped.url);
    assert_has(&sh(&sandbox, &both).await, "helloBerth blocked");
    assert_has(&sh(&sandbox.fork("forked").await.unwrap(), &both).await, "helloBerth blocked");
    service.berth(&["allow", "default", "--reset"]).await.ok();
    assert_eq!(sh(&sandbox, &both).await, "hellohello");
    let closed = service.client().acquire(Acquire::new("closed").allow([""; 0])).await.unwrap();
    assert_has(&sh(&closed, &both).await, "may reach no host");
}

#[tokio::test]
async fn connections_are_capped_and_a_closed_one_frees_its_place() {
    let site = Site::start(hello(), None).await;
    let service =
        Service::with(&format!("[templates.default]\nconnections = 2\n{}", allow(&[site.port]))).await;
    let script = format!(
        r#"python - <<'EOF'
import socket
def connect():
    peer = socket.create_connection(("127.0.0.1", 7421))
    peer.sendall(b"CONNECT localhost:{} HTTP/1.1\r\n\r\n")
    return peer, peer.recv(4096).decode().splitlines()[0]
held = [connect() for _ in range(3)]
print(*(line for _, line in held), sep="\n")
held.pop(0)[0].close()
while "200" not in connect()[1]:
    pass
EOF"#,
        site.port
    );
    let lines = sh(&service.sandbox("default").await, &script).await;
    assert!(lines.starts_with("HTTP/1.1 200 OK\nHTTP/1.1 200 OK\nHTTP/1.1 429"), "{lines}");
    assert_has(&lines, "2 connections open already");
}

#[tokio::test]
async fn an_upstream_proxy_carries_all_but_direct_hosts() {
    let (far, near) = (Site::start(hello(), None).await, Site::start(hello(), None).await);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, far_port) = (listener.local_addr().unwrap(), far.port);
    let upstream = tokio::spawn(async move {
        let (mut client, mut head) = (listener.accept().await.unwrap().0, String::new());
        while !head.ends_with("\r\n\r\n") {
            head.push(client.read_u8().await.unwrap().into());
        }
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
        let mut server = TcpStream::connect(("127.0.0.1", far_port)).await.unwrap();
        let _ = copy_bidirectional(&mut client, &mut server).await;
        head
    });
    let egress =
        format!("[egress]\nproxy = 'http://ada:p%40ss@{address}'\ndirect = ['localhost:{}']", near.port);
    let service =
        Service::with(&format!("{egress}\n[templates.default]\n{}", allow(&[far.port, near.port]))).await;
    let sandbox = service.sandbox("default").await;
    assert_eq!(sh(&sandbox, &format!("curl -s {}; curl -s {}", near.url, far.url)).await, "hellohello");
    let head = upstream.await.unwrap();
    assert_has(&head, &format!("CONNECT 127.0.0.1:{far_port} "));
    assert_has(&head, "Proxy-Authorization: Basic YWRhOnBAc3M=");
    assert_has(&sh(&sandbox, &format!("curl -s {}", far.url)).await, "the service's own proxy failed");
}

#[tokio::test]
async fn stalled_tunnels_delay_nothing_and_a_gibibyte_passes_in_flat_memory() {
    const PIECE: usize = 64 << 10;
    static ZEROS: [u8; PIECE] = [0; PIECE];
    let served = Arc::new(AtomicU64::new(0));
    let gibibyte = async |State(served): State<Arc<AtomicU64>>| {
        Body::from_stream(stream::iter(0..host::bulk((1 << 30) / PIECE)).map(move |_| {
            served.fetch_add(PIECE as u64, Ordering::Relaxed);
            Ok::<_, Infallible>(Bytes::from_static(&ZEROS))
        }))
    };
    let site = Site::start(Router::new().route("/", get(gibibyte)).with_state(served.clone()), None).await;
    let service = Service::with(&format!("[templates.default]\n{}", allow(&[site.port]))).await;
    let sandbox = service.sandbox("default").await;
    let stall = format!(
        "for i in $(seq 24); do curl -sp {} | (head -c1 > begun$i; sleep 600) & done; wait",
        site.url
    );
    let stalled = sandbox.start(Command::shell(stall), OutputMode::Detached).await.unwrap();
    until("all have begun", async || run(&sandbox, "cat begun* | wc -c").await.text() == "24\n").await;
    // Every window is full once several commands pass with no more served.
    until("all have stalled", async || {
        let before = served.load(Ordering::Relaxed);
        for _ in 0..5 {
            assert_eq!(sh(&sandbox, "head -c 500000 /dev/zero").await.len(), 500_000);
        }
        served.load(Ordering::Relaxed) == before
    })
    .await;

    let guest_peak = async || peak_mib(&sh(&sandbox, "cat /proc/1/status").await);
    let bytes = host::bulk((1 << 30) / PIECE) * PIECE;
    let before = peak_mib_of(service.pid());
    assert_eq!(sh(&sandbox, &format!("curl -s {} | wc -c", site.url)).await, format!("{bytes}\n"));
    let (after, guest) = (peak_mib_of(service.pid()), guest_peak().await);
    assert!(after < before + 24 && guest < 64, "service {before} to {after} MiB, guest {guest} MiB");
    stalled.cancel().await.unwrap();
    until("its bytes are audited", async || {
        audited(&service, "egress.connect")
            .await
            .concat()
            .contains(&format!("received {}", (bytes + 5000) / 1_000_000))
    })
    .await;
}
