//! The ways into a sandbox: forwarded ports and preview URLs.

use std::time::Duration;

use berth_client::{Acquire, Command, ErrorKind, OutputMode, Sandbox, SandboxState};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

use crate::support::*;

/// Serves files, and echoes after an upgrade.
const SERVER: &str = r#"
import http.server, time
class Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def end_headers(self):
        self.send_header("Set-Cookie", "a=b; Domain=localhost; Path=/")
        super().end_headers()
    def do_GET(self):
        if self.headers["Hang"]:
            open("hung", "w")
            time.sleep(600)
        if self.headers["Upgrade"] != "websocket":
            return super().do_GET()
        self.wfile.write(b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")
        while data := self.rfile.read1():
            self.wfile.write(data)
http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"#;

async fn serving(service: &Service, key: &str) -> Sandbox {
    let sandbox = service.client().acquire(Acquire::new(key)).await.unwrap();
    sandbox.write("index.html", format!("page of {key}")).await.unwrap();
    sandbox.start(Command::argv(["python", "-c", SERVER]), OutputMode::Detached).await.unwrap();
    until("it serves", async || run(&sandbox, "curl -fs localhost:8000").await.exit_code() == Some(0)).await;
    sandbox
}

/// As a browser does, which takes any name under `localhost` for loopback.
async fn request(url: &str, headers: &str) -> TcpStream {
    let host = url.trim_start_matches("http://").trim_end_matches('/');
    let port: u16 = host.rsplit(':').next().unwrap().parse().unwrap();
    let mut socket = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    socket.write_all(format!("GET / HTTP/1.1\r\nHost: {host}\r\n{headers}\r\n").as_bytes()).await.unwrap();
    socket
}

async fn fetch(url: &str) -> String {
    let mut reply = String::new();
    request(url, "Connection: close\r\n").await.read_to_string(&mut reply).await.unwrap();
    reply
}

#[tokio::test]
async fn a_forwarded_port_reaches_the_sandboxs_server() {
    let service = Service::start().await;
    let sandbox = serving(&service, "ada").await;
    let mut forward = service.command(&["port-forward", "ada", "0:8000", "0:8001"]).spawn().unwrap();
    let mut lines = BufReader::new(forward.stderr.take().unwrap()).lines();
    let mut next_line = async || lines.next_line().await.unwrap().unwrap();
    let address = |line: String| line.split(' ').find(|word| word.starts_with("127.")).unwrap().to_owned();
    let (open, closed) = (address(next_line().await), address(next_line().await));
    assert_has(&fetch(&open).await, "page of ada");
    assert!(TcpStream::connect(closed).await.unwrap().read(&mut [0]).await.is_err());
    assert_has(&next_line().await, "8001");
    assert_fails(sandbox.connect(8001).await, ErrorKind::PortClosed, "8001");
    assert_has(&service.berth(&["audit"]).await.ok(), "port.forward");
}

#[tokio::test]
async fn a_tunnel_loses_no_byte_and_passes_on_a_half_close() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let server = "import socket; s = socket.create_server(('127.0.0.1', 7000)); open('up', 'w'); \
        c = s.accept()[0]; c.sendall(c.makefile('rb').read()[::-1])";
    sandbox.start(Command::argv(["python", "-c", server]), OutputMode::Detached).await.unwrap();
    until_exists(&sandbox, "up").await;
    let ((mut near, far), mut sent) = (tokio::io::duplex(4096), Seeded(6).bytes(5 << 20));
    let carrying = tokio::spawn(sandbox.connect(7000).await.unwrap().carry(far));
    near.write_all(&sent).await.unwrap();
    near.shutdown().await.unwrap();
    let mut received = Vec::new();
    near.read_to_end(&mut received).await.unwrap();
    sent.reverse();
    assert!(received == sent);
    carrying.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_preview_serves_its_own_sandbox_until_it_ends() {
    let service = Service::start().await;
    let (ada, bob) = (serving(&service, "ada").await, serving(&service, "bob").await);
    let url = service.berth(&["preview", "ada", "8000"]).await.ok().trim().to_owned();
    let (page, bobs) = (fetch(&url).await, bob.preview(8000, None).await.unwrap().url);
    assert_has(&page, "page of ada");
    assert_has(&page, "a=b; Path=/\r\n");
    assert_has(&fetch(&bobs).await, "page of bob");
    assert_has(&fetch(&ada.preview(8001, None).await.unwrap().url).await, "502 No server");

    let (own, (others, secret)) = (url.split_once('-').unwrap().1, bobs.split_once('-').unwrap());
    assert_has(&fetch(&format!("{others}-{own}")).await, " 404 ");
    assert!(!service.holds(&secret[..32]));
    let brief = ada.preview(8000, Some(Duration::from_secs(1))).await.unwrap().url;
    until("it has expired", async || fetch(&brief).await.contains("404 This preview URL has expired")).await;

    let mut socket = BufReader::new(request(&url, "Connection: Upgrade\r\nUpgrade: websocket\r\n").await);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        assert_ne!(socket.read_line(&mut head).await.unwrap(), 0);
    }
    assert_has(&head, " 101 ");
    socket.write_u32(0x8102_6869).await.unwrap();
    assert_eq!(socket.read_u32().await.unwrap(), 0x8102_6869);
    service.berth(&["preview", "ada", "--revoke"]).await.ok();
    assert!(socket.read_u8().await.is_err());
    assert_has(&fetch(&url).await, " 404 ");

    bob.destroy().await.unwrap();
    serving(&service, "bob").await;
    assert_has(&fetch(&bobs).await, " 404 ");
}

#[tokio::test]
async fn a_visitor_who_has_left_does_not_keep_the_sandbox_awake() {
    let service = Service::with("[templates.default]\npause_after = '1s'").await;
    let sandbox = service.sandbox("default").await;
    sandbox.write("server.py", SERVER).await.unwrap();
    sh(&sandbox, "python server.py &>/dev/null & until curl -fs localhost:8000; do sleep .02; done").await;
    let visitor = request(&sandbox.preview(8000, None).await.unwrap().url, "Hang: yes\r\n").await;
    until_exists(&sandbox, "hung").await;
    drop(visitor);
    until_state(&sandbox, SandboxState::Paused).await;
}

#[tokio::test]
async fn a_preview_url_outlives_a_restart() {
    let mut service = Service::alone().await;
    let url = serving(&service, "ada").await.preview(8000, None).await.unwrap().url;
    service.restart().await;
    assert_has(&fetch(&url).await, "page of ada");
}
