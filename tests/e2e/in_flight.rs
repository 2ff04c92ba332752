//! The budget for calls and bytes in flight.

use std::time::Duration;

use berth_client::{Client, Command, ErrorKind, NewToken, OutputMode, Sandbox};
use berth_proto::{
    reason_of, retry_hint,
    v1::{
        AttachRequest, DownloadRequest, DownloadResponse, ReadRequest, Reason, SandboxRef,
        file_service_client::FileServiceClient, process_service_client::ProcessServiceClient,
    },
};
use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use prost::Message;
use rustix::process::Resource;
use tokio::{io::AsyncReadExt, net::TcpStream};
use tonic::{
    Request, Status, Streaming,
    body::Body,
    codegen::{Service as _, http},
    transport::Channel,
};

use crate::support::*;

const SANDBOXES: &str = "[templates.default]\nimage = 'berth-test-busybox'\n";

/// A caller who takes no more than the first 64 KiB of a reply until it is asked to.
struct SlowReader {
    channel: Channel,
    token: String,
    key: String,
}

impl SlowReader {
    async fn new(service: &Service, token: &str, key: &str) -> Self {
        let endpoint = Channel::from_shared(service.url.clone()).unwrap();
        let endpoint = endpoint.initial_stream_window_size(64 << 10).initial_connection_window_size(1 << 30);
        Self { channel: endpoint.connect().await.unwrap(), token: token.into(), key: key.into() }
    }

    fn sandbox(&self) -> Option<SandboxRef> {
        Some(SandboxRef { key: self.key.clone(), ..Default::default() })
    }

    fn signed<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert("authorization", format!("Bearer {}", self.token).parse().unwrap());
        request
    }

    /// Makes a `Read` call, and leaves the body of its reply unread.
    async fn read_without_reading(&self, path: &str) -> http::Response<Body> {
        let message = ReadRequest { sandbox: self.sandbox(), path: path.into(), ..Default::default() };
        let length = u32::try_from(message.encoded_len()).unwrap().to_be_bytes();
        let body = axum::body::Body::from([&[0][..], &length, &message.encode_to_vec()].concat());
        let request = http::Request::post("/berth.v1.FileService/Read")
            .header("authorization", format!("Bearer {}", self.token))
            .header("content-type", "application/grpc");
        let mut channel = self.channel.clone();
        std::future::poll_fn(|context| channel.poll_ready(context)).await.unwrap();
        channel.call(request.body(Body::new(body)).unwrap()).await.unwrap()
    }

    /// Opens `count` downloads of the file `big` at once, and returns those admitted and the refusals.
    async fn downloads(&self, count: usize) -> (Vec<Streaming<DownloadResponse>>, Vec<Status>) {
        let open = async |_| {
            let request =
                DownloadRequest { sandbox: self.sandbox(), path: "big".into(), ..Default::default() };
            FileServiceClient::new(self.channel.clone()).download(self.signed(request)).await
        };
        let (mut admitted, mut refusals) = (Vec::new(), Vec::new());
        for result in join_all((0..count).map(open)).await {
            match result {
                Ok(reply) => admitted.push(reply.into_inner()),
                Err(status) => refusals.push(status),
            }
        }
        for status in &refusals {
            assert_eq!(reason_of(status), Some(Reason::RateLimited), "{status}");
            assert!(retry_hint(status).is_some());
        }
        (admitted, refusals)
    }
}

async fn with_big_file(client: &Client, key: &str) -> Sandbox {
    let sandbox = client.sandbox(key).await.unwrap();
    sh(&sandbox, "head -c 8388608 /dev/zero > big").await;
    sandbox
}

async fn new_token(service: &Service, token: NewToken) -> String {
    service.client().create_token(token).await.unwrap().1
}

#[tokio::test]
async fn under_512_mib_it_survives_large_writes_and_stalled_downloads_and_serves_another_tenant() {
    let mut service = Service::prepare(SANDBOXES);
    service.limits.push((Resource::Data, 512 << 20));
    service.launch().await;
    let token = new_token(&service, NewToken::new().tenant("noisy").key("ada")).await;
    let client = Client::builder().url(&service.url).token(&token).retry_for(PATIENCE).build().unwrap();
    let noisy = with_big_file(&client, "ada").await;
    let quiet = service.tenant("quiet").await.sandbox("bob").await.unwrap();

    let content = Bytes::from(vec![7; 16 << 20]);
    let reader = SlowReader::new(&service, &token, "ada").await;
    let load = async {
        let writes = (0..64).map(|_| {
            let (noisy, content) = (noisy.clone(), content.clone());
            tokio::spawn(async move { noisy.write("written", content).await })
        });
        let writes = try_join_all(writes);
        let (stalled, refusals) = reader.downloads(1100).await;
        assert!(refusals.len() > 1000);
        assert_has(refusals[0].message(), "in_flight.");
        assert_eq!(sh(&quiet, "echo during").await, "during\n");
        assert_eq!(sh(&noisy, "echo own").await, "own\n");
        drop(stalled);
        writes.await.unwrap().into_iter().for_each(|written| written.unwrap());
    };
    let commands = async {
        loop {
            assert_eq!(sh(&quiet, "echo up").await, "up\n");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        () = load => {}
        () = commands => {}
    }
    let (stalled, _) = reader.downloads(1100).await;
    assert!(!stalled.is_empty());
    assert_eq!(sh(&quiet, "echo after").await, "after\n");
    assert_eq!(noisy.stat("written").await.unwrap().size, 16 << 20);
    let peak = peak_mib_of(service.pid());
    assert!(peak < 256, "{peak} MiB");
}

#[tokio::test]
async fn stalled_downloads_give_way_to_another_key_and_to_another_tenant() {
    let limits = "[in_flight]\nmemory = '32MiB'\nmemory_per_tenant = '32MiB'\nmemory_per_key = '32MiB'\n";
    let service = Service::with(&format!("{limits}{SANDBOXES}")).await;
    // With a tenant's token, the key is read from the request.
    let token = new_token(&service, NewToken::new().tenant("noisy")).await;
    with_big_file(&service.client_with(&token), "ada").await;
    let reader = SlowReader::new(&service, &token, "ada").await;
    for other in [service.client_with(&token), service.tenant("quiet").await] {
        let other = other.sandbox("bob").await.unwrap();
        let (stalled, refusals) = reader.downloads(12).await;
        assert_has(refusals[0].message(), "32.0 MiB for data in flight (`in_flight.memory_per_");

        other.write("large", vec![1; 5 << 20]).await.unwrap();
        let cut = join_all(stalled.into_iter().map(async |mut download| {
            loop {
                match download.message().await {
                    Ok(Some(_)) => {}
                    ended => return ended.is_err(),
                }
            }
        }));
        assert!(cut.await.contains(&true));
    }
}

#[tokio::test]
async fn replies_and_output_that_nobody_reads_are_bounded() {
    let service = Service::with(&format!("in_flight.memory_per_key = '32MiB'\n{SANDBOXES}")).await;
    let sandbox = service.client().sandbox("ada").await.unwrap();
    sh(&sandbox, "yes $(printf %0200d 0) | head -c 4000000 > text").await;
    let printing = Command::shell("cat text").id("printing").max_output_bytes(4 << 20);
    sandbox.start(printing, OutputMode::Detached).await.unwrap().wait().await.unwrap();
    let before = peak_mib_of(service.pid());

    let reader = SlowReader::new(&service, &service.token, "ada").await;
    let mut unread = Vec::new();
    for _ in 0..60 {
        let request =
            AttachRequest { sandbox: reader.sandbox(), process_id: "printing".into(), ..Default::default() };
        unread.push(ProcessServiceClient::new(reader.channel.clone()).attach(reader.signed(request)).await);
    }
    let _unread_too = join_all((0..200).map(|_| reader.read_without_reading("text"))).await;

    // The key's own stalled streams make way for one that is read.
    let whole = sandbox.run(Command::shell("cat text").max_output_bytes(4 << 20)).await.unwrap();
    assert_eq!(whole.text().len(), 4_000_000);
    let peak = peak_mib_of(service.pid());
    assert!(peak < before + 64, "from {before} to {peak} MiB");
}

#[tokio::test]
async fn parallel_transfers_over_the_budget_wait_their_turn() {
    let service = Service::with(&format!("in_flight.memory_per_key = '32MiB'\n{SANDBOXES}")).await;
    let client = Client::builder().url(&service.url).token(&service.token).retry_for(PATIENCE).build();
    let sandbox = client.unwrap().sandbox("ada").await.unwrap();
    let data = Bytes::from(Seeded(3).bytes(1_500_000));
    let round_trip = async |number: usize| {
        let path = format!("file-{number}");
        sandbox.write(&path, data.clone()).await?;
        sandbox.download(&path).await?.bytes().await
    };
    assert!(try_join_all((0..64).map(round_trip)).await.unwrap().iter().all(|copy| *copy == data));
}

#[tokio::test]
async fn a_request_of_countless_tiny_entries_is_refused_before_it_is_decoded() {
    let service = Service::with(SANDBOXES).await;
    let sandbox = service.client().sandbox("ada").await.unwrap();
    let before = peak_mib_of(service.pid());
    let command = Command::argv(std::iter::once("true").chain(std::iter::repeat_n("", 3_000_000)));
    assert_fails(sandbox.run(command).await, ErrorKind::TooLarge, "entries");
    assert!(peak_mib_of(service.pid()) < before + 40);
}

#[tokio::test]
async fn open_calls_and_connections_with_no_token_are_limited() {
    let service = Service::with(&format!("[in_flight]\ncalls = 64\ncalls_per_tenant = 4\n{SANDBOXES}")).await;
    let token = new_token(&service, NewToken::new().tenant("noisy")).await;
    let noisy = Client::builder().url(&service.url).token(&token).retry_for(Duration::ZERO).build().unwrap();
    let watches = join_all((0..10).map(|_| noisy.events(Default::default()))).await;
    let watches = admitted(watches, ErrorKind::RateLimited);
    assert_eq!(watches.len(), 4);
    assert_fails(noisy.list().await, ErrorKind::RateLimited, "4 open calls (`in_flight.calls_per_tenant`)");

    let mut idle = Vec::new();
    for _ in 0..100 {
        idle.push(TcpStream::connect(service.address()).await.unwrap());
    }
    service.client().list().await.unwrap();
    // The oldest has been closed, so reading it comes to an end.
    let _ = tokio::time::timeout(PATIENCE, idle[0].read_to_end(&mut Vec::new())).await.unwrap();
    drop(watches);
    until("the calls are returned", async || noisy.list().await.is_ok()).await;
}
