//! Programs that know nothing of proxies. Every destination is a server that the test started on loopback.

use std::{
    fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use axum::{Router, routing::get};
use berth_client::{NewSecret, NoticeKind, Sandbox};
use tempfile::TempDir;
use tokio::{io::AsyncWriteExt, net::TcpListener};

use crate::support::{
    resolver::Resolver,
    site::{Authority, Site},
    *,
};

const NO_PROXY: &str = "unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY NODE_USE_ENV_PROXY; ";
const ADVICE: &str = "this test needs PostgreSQL and aiohttp; run it with scripts/conformance";
const NOBODY: u32 = 65_534;

fn postgres_program(name: &str) -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").expect(ADVICE).flatten();
    versions
        .map(|version| version.path().join("bin").join(name))
        .filter(|program| program.exists())
        .max()
        .expect(ADVICE)
}

struct Postgres {
    port: u16,
    server: Child,
    _folder: TempDir,
}

impl Postgres {
    async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::os::unix::fs::chown(&folder, Some(NOBODY), None).unwrap();
        let program = |name| {
            let mut command = Command::new(postgres_program(name));
            command
                .uid(NOBODY)
                .current_dir(&folder)
                .args(["-D", "."])
                .stdout(Stdio::null())
                .stderr(Stdio::null());
            command
        };
        assert!(
            program("initdb")
                .args(["--username=ada", "--no-sync", "--auth=trust"])
                .status()
                .unwrap()
                .success()
        );
        let port = TcpListener::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap().port();
        let server =
            program("postgres").args(["-h", "127.0.0.1", "-k", "", "-p", &port.to_string()]).spawn().unwrap();
        let is_ready = || {
            fs::read_to_string(folder.path().join("postmaster.pid")).is_ok_and(|text| text.contains("ready"))
        };
        until("Postgres is ready", async || is_ready()).await;
        Self { port, server, _folder: folder }
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        cli::signal(self.server.id(), rustix::process::Signal::QUIT);
        let _ = self.server.wait();
    }
}

/// Copies this machine's psql with its libraries. Returns the command that runs it where `folder` is `/lent`.
fn lend_psql(folder: &Path) -> String {
    fs::set_permissions(folder, fs::Permissions::from_mode(0o755)).unwrap();
    let psql = postgres_program("psql");
    let libraries = String::from_utf8(Command::new("ldd").arg(&psql).output().unwrap().stdout).unwrap();
    let mut loader = String::new();
    for file in
        libraries.split_whitespace().filter(|word| word.starts_with('/')).map(Path::new).chain([&*psql])
    {
        let name = file.file_name().unwrap().to_str().unwrap();
        fs::copy(file, folder.join(name)).unwrap();
        if name.starts_with("ld-") {
            loader = name.into();
        }
    }
    format!("/lent/{loader} --library-path /lent /lent/psql")
}

/// A template's `allow` for these ports, by address and under every name below `allowed.test`.
fn allow(ports: &[u16]) -> String {
    let rules = ports.iter().flat_map(|port| [format!("*.allowed.test:{port}"), format!("127.0.0.1:{port}")]);
    format!("allow = {:?}\n", rules.collect::<Vec<_>>())
}

async fn service_with(resolver: &Resolver, config: &str) -> Service {
    let mut service = Service::prepare(config);
    service.name_server = Some(resolver.address);
    service.started().await
}

async fn direct(sandbox: &Sandbox, script: &str) -> berth_client::RunResult {
    run(sandbox, &format!("{NO_PROXY}{script}")).await
}

#[tokio::test]
async fn psql_aiohttp_and_node_reach_allowed_servers_and_no_others() {
    let (resolver, postgres, lent) =
        (Resolver::start().await, Postgres::start().await, tempfile::tempdir().unwrap());
    let hello = || Router::new().route("/", get("hello"));
    let (site, other) = (Site::start(hello(), None).await, Site::start(hello(), None).await);
    let psql = lend_psql(lent.path());
    let libraries = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("test-libraries");
    assert!(libraries.exists(), "{ADVICE}");
    let config = format!(
        "[templates.default]\n{}mounts = {{ '/lent' = 'psql', '/libraries' = 'aiohttp' }}\n\
         [volumes.psql]\npath = {:?}\n[volumes.aiohttp]\npath = {libraries:?}",
        allow(&[postgres.port, site.port]),
        lent.path()
    );
    let service = service_with(&resolver, &config).await;
    let sandbox = service.sandbox("default").await;
    let program = "import aiohttp, asyncio, sys\nasync def main():\n async with aiohttp.request('GET', sys.argv[1]) as reply:\n  print(await reply.text())\nasyncio.run(main())";
    sandbox.write("get.py", program).await.unwrap();
    let clients = |host: &str, database_port: u16, web_port: u16| {
        [
            format!("{psql} -h {host} -p {database_port} -U ada postgres -Atc \"select 'hello'\""),
            format!("PYTHONPATH=/libraries python get.py http://{host}:{web_port}"),
            format!(
                "node -e \"fetch('http://{host}:{web_port}').then(reply => reply.text()).then(console.log)\""
            ),
        ]
    };

    for script in
        ["db.allowed.test", "127.0.0.1"].map(|host| clients(host, postgres.port, site.port)).concat()
    {
        let result = direct(&sandbox, &script).await;
        assert_eq!((result.text().as_str(), &result.outcome.notices[..]), ("hello\n", &[][..]), "{script}");
    }
    for (host, port, named) in [
        ("db.allowed.test", other.port, format!("db.allowed.test:{}", other.port)),
        ("made-up.test", site.port, "made-up.test".into()),
    ] {
        for script in clients(host, port, port) {
            let result = direct(&sandbox, &script).await;
            assert_ne!(result.exit_code(), Some(0), "{script}");
            assert_told(&result, NoticeKind::Blocked, &named);
        }
    }
    // An address of the sandbox itself is not blocked, whether or not a server listens there.
    let own = direct(&sandbox, &format!("curl -s localhost:{0} '[::1]:{0}'", other.port)).await;
    assert_eq!((own.exit_code(), &own.outcome.notices[..]), (Some(7), &[][..]));
    assert_eq!(other.take_requests(), "");
    let audit = service.berth(&["audit", "--action", "egress.connect"]).await.ok();
    assert_has(&audit, &format!("db.allowed.test:{}", postgres.port));
    assert_has(&service.berth(&["audit", "--action", "egress.blocked"]).await.ok(), "made-up.test");
}

#[tokio::test]
async fn a_lookup_reaches_no_resolver() {
    let (resolver, site) = (Resolver::start().await, Site::start(Router::new(), None).await);
    let service = service_with(
        &resolver,
        &format!(
            "[templates.default]\nsudo = true\nimage = '{}'\n{}[templates.closed]",
            engine::BUSYBOX,
            allow(&[site.port])
        ),
    )
    .await;
    let root = service.sandbox("default").await.as_user("root");
    assert_has(&direct(&root, "nslookup -type=a quince.allowed.test").await.text(), "198.18.");
    assert_has(&direct(&root, "nslookup -type=a quince.made-up.test").await.text(), "NXDOMAIN");
    let others = format!(
        "nslookup -type=txt quince.allowed.test; timeout 1 nslookup quince.test {}",
        resolver.address
    );
    direct(&root, &others).await;
    let closed = direct(&service.sandbox("closed").await, "getent hosts quince.test").await;
    assert_told(&closed, NoticeKind::Blocked, "may reach no host");
    assert!(!resolver.was_asked("quince"));

    // This shows that the resolver would have seen them.
    direct(&root, &format!("wget -qO- http://medlar.allowed.test:{}", site.port)).await;
    assert!(resolver.was_asked("medlar"));
}

#[tokio::test]
async fn a_server_may_speak_first_and_the_users_own_keeps_its_port() {
    let (resolver, listener) = (Resolver::start().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let port = listener.local_addr().unwrap().port();
    let _greeter = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let _ = socket.write_all(b"220 outside").await;
        }
    }));
    let service = service_with(&resolver, &format!("[templates.default]\n{}", allow(&[port]))).await;
    let sandbox = service.sandbox("default").await;
    let program = format!(
        "import socket\n\
         def hear(host): print(socket.create_connection((host, {port})).recv(99).decode())\n\
         hear('mail.allowed.test'); hear('127.0.0.1')\n\
         own, low = socket.create_server(('0.0.0.0', {port})), socket.create_server(('0.0.0.0', 80))\n\
         import threading; threading.Thread(target=lambda: own.accept()[0].send(b'220 own')).start()\n\
         hear('mail.allowed.test'); hear('127.0.0.1')"
    );
    sandbox.write("talk.py", program).await.unwrap();
    assert_eq!(
        direct(&sandbox, "python talk.py").await.text(),
        "220 outside\n220 outside\n220 outside\n220 own\n"
    );
}

#[tokio::test]
async fn a_secret_is_added_and_another_name_in_the_handshake_is_refused() {
    let (resolver, authority) = (Resolver::start().await, Authority::new());
    let site = Site::start(Router::new().route("/", get("hello")), Some(&authority)).await;
    let mut service = Service::prepare(&format!(
        "egress.ca_files = ['ca.pem']\n[templates.default]\n{}",
        allow(&[site.port])
    ));
    fs::write(service.path("ca.pem"), authority.pem()).unwrap();
    service.name_server = Some(resolver.address);
    let service = service.started().await;
    let sandbox = service.sandbox("default").await;
    let host = format!("api.allowed.test:{}", site.port);
    let fronted = format!("curl -ks --connect-to ::{host} https://other.test");
    until("the refusal is recorded", async || {
        assert_ne!(direct(&sandbox, &fronted).await.exit_code(), Some(0));
        service.berth(&["audit", "--action", "egress.blocked"]).await.ok().contains("asks for other.test")
    })
    .await;
    assert_eq!(site.take_requests(), "");

    service.client().set_secret(NewSecret::new("API_KEY", "sk-greengage-0123456789", &host)).await.unwrap();
    assert_eq!(
        direct(&sandbox, &format!("curl -sS -H \"Authorization: $API_KEY\" https://{host}")).await.text(),
        "hello"
    );
    assert_has(&site.take_requests(), "authorization: sk-greengage-0123456789\n");
}
