//! The E2B front door at the level of HTTP: who may call each route, and bad input. The SDKs' tests are in Python.

use std::time::Duration;

use berth_client::NewToken;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use crate::support::*;

const CANARY: &str = "canary";

struct Door {
    url: String,
    http: reqwest::Client,
}

impl Door {
    fn of(service: &Service) -> Self {
        let http = reqwest::Client::builder().no_proxy().timeout(Duration::from_mins(1)).build().unwrap();
        Self { url: service.url.clone(), http }
    }

    fn request(&self, method: &str, path: &str) -> RequestBuilder {
        self.http.request(Method::from_bytes(method.as_bytes()).unwrap(), format!("{}{path}", self.url))
    }

    async fn create(&self, token: &str, note: &str) -> Value {
        let body = json!({"templateID": "busybox", "timeout": 3600, "metadata": {"note": note}});
        let (status, text) =
            send(self.request("POST", "/sandboxes").header("x-api-key", token).json(&body)).await;
        assert_eq!(status, 201, "{text}");
        serde_json::from_str(&text).unwrap()
    }
}

async fn send(request: RequestBuilder) -> (u16, String) {
    let reply = request.send().await.unwrap();
    (reply.status().as_u16(), String::from_utf8_lossy(&reply.bytes().await.unwrap()).into())
}

fn frame(flag: u8, length: u32, body: &[u8]) -> Vec<u8> {
    [&[flag][..], &length.to_be_bytes(), body].concat()
}

fn text<'a>(handle: &'a Value, name: &str) -> &'a str {
    handle[name].as_str().unwrap()
}

/// The routes come from the service's own table, so a new one is tried without being listed here.
#[tokio::test]
async fn no_route_serves_a_stranger() {
    let service = Service::start().await;
    let (admin, door) = (service.client(), Door::of(&service));
    let token_of = async |new: NewToken| admin.create_token(new).await.unwrap().1;
    let victims = token_of(NewToken::new().tenant("victim")).await;
    let other_tenants = token_of(NewToken::new().tenant("intruder")).await;
    let other_keys = token_of(NewToken::new().tenant("victim").key("intruder")).await;
    let victim = door.create(&victims, CANARY).await;
    let id = text(&victim, "sandboxID");
    let others = [door.create(&victims, "sibling").await, door.create(&other_tenants, "own").await];
    let owner = service.client_with(&victims);
    let info = owner.list().await.unwrap().into_iter().find(|info| info.id == id).unwrap();
    let sandbox = owner.get(&info.key).await.unwrap();
    let request = door.request("POST", &format!("/sandboxes/{id}/snapshots")).header("x-api-key", &victims);
    let snapshot: Value =
        serde_json::from_str(&send(request.json(&json!({"name": CANARY}))).await.1).unwrap();

    let routes = sandbox_svc::e2b_routes();
    let first_of_sandbox = routes.iter().position(|route| route.1 == "/health").unwrap();
    for (index, (method, pattern)) in routes.into_iter().enumerate() {
        let target = if pattern.starts_with("/templates") { text(&snapshot, "snapshotID") } else { id };
        let path = pattern.replace("{id}", target).replace("/*", "/any");
        let body = json!({"timeout": 1, "templateID": snapshot["snapshotID"], "path": "intruded"});
        let call = async |headers: &[(&str, &str)]| {
            let request =
                door.request(&method.replace('*', "POST"), &format!("{path}?path=intruded")).json(&body);
            let addressed = request.header("e2b-sandbox-id", id);
            send(headers.iter().fold(addressed, |request, (name, value)| request.header(*name, *value))).await
        };
        assert_eq!(call(&[]).await.0, 401, "{method} {pattern}");
        let mut sandbox_tokens = vec!["wrong".to_owned(), format!("{}0", text(&victim, "envdAccessToken"))];
        for handle in &others {
            for name in ["envdAccessToken", "trafficAccessToken"] {
                sandbox_tokens.push(text(handle, name).into());
                sandbox_tokens.push(text(handle, name).replace(text(handle, "sandboxID"), id));
            }
        }
        for token in &sandbox_tokens {
            let headers =
                ["x-api-key", "x-access-token", "e2b-traffic-access-token"].map(|name| (name, &**token));
            assert_eq!(call(&headers).await.0, 401, "{method} {pattern}");
        }
        for token in [&other_tenants, &other_keys] {
            let (status, reply) = call(&[("x-api-key", token), ("x-access-token", token)]).await;
            let allowed: &[u16] = match (method, pattern) {
                _ if index >= first_of_sandbox => &[401],
                ("GET", "/v2/sandboxes" | "/snapshots") => &[200],
                ("*", _) => &[501],
                _ => &[403, 404],
            };
            assert!(allowed.contains(&status), "{method} {pattern}: {status} {reply}");
            assert!(!reply.contains(CANARY) && (status != 200 || !reply.contains(id)), "{pattern}: {reply}");
        }
        // A sandbox's own tokens are no API keys, and its traffic token reaches no command or file.
        let own = if index < first_of_sandbox { "envdAccessToken" } else { "trafficAccessToken" };
        let own = text(&victim, own);
        assert_eq!(call(&[("x-api-key", own), ("x-access-token", own)]).await.0, 401, "{method} {pattern}");
    }
    assert_eq!(sandbox.info().await.unwrap(), info);
    assert_eq!((sh(&sandbox, "ls").await, owner.snapshots(None).await.unwrap().len()), (String::new(), 1));

    let health = || door.request("GET", "/health").header("x-access-token", text(&victim, "envdAccessToken"));
    assert_eq!(send(health()).await.0, 204);
    let token_id = owner.who_am_i().await.unwrap().id;
    admin.in_tenant("victim").unwrap().revoke_token(&token_id).await.unwrap();
    assert_eq!(send(health()).await.0, 401);
}

#[tokio::test]
async fn bad_frames_and_uploads_get_a_quick_error() {
    let service = Service::start().await;
    let door = Door::of(&service);
    let handle = door.create(&service.token, "").await;
    let post = |path: &str, kind: &str| {
        let request =
            door.request("POST", path).header("x-api-key", &service.token).header("content-type", kind);
        request.header("x-access-token", text(&handle, "envdAccessToken"))
    };
    // A body that never ends shows that the refusal does not wait for the rest.
    let unfinished = |start: Vec<u8>| {
        reqwest::Body::wrap_stream(
            stream::iter([Ok::<_, std::io::Error>(Bytes::from(start))]).chain(stream::pending()),
        )
    };
    let start = || post("/process.Process/Start", "application/connect+json");
    let form = || post("/files?path=kept", "multipart/form-data; boundary=b");
    let part = "--b\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n";
    assert_eq!(send(form().body(format!("{part}whole\r\n--b--\r\n"))).await.0, 200);
    let raw = || post("/files?path=kept", "application/octet-stream");
    let cases = [
        start().body(unfinished(frame(0, u32::MAX, b"{"))),
        start().body(frame(0, 100, b"{}")),
        start().body(frame(1, 2, b"{}")),
        start().body(frame(0, 2, b"\xff\xfe")),
        start().body(frame(0, 2, b"{}")),
        start().body(""),
        post("/filesystem.Filesystem/Stat", "application/json").body("[".repeat(100_000)),
        post("/filesystem.Filesystem/Stat", "application/json").json(&json!({"path": "a\0b"})),
        post("/sandboxes", "application/json").body(unfinished(vec![b' '; (2 << 20) + 1])),
        post("/sandboxes", "application/json").json(&json!({"templateID": "base", "timeout": -1})),
        post("/execute", "application/json").json(&json!({"code": 1})),
        form().body(format!("{part}cut short")),
        form().body("no form"),
        post("/files?path=kept", "multipart/form-data").body(part),
        raw().header("content-encoding", "gzip").body("not gzip"),
        raw().header("content-encoding", "br").body(unfinished(vec![0])),
    ];
    for (index, request) in cases.into_iter().enumerate() {
        let (status, reply) = send(request).await;
        let is_refused = status == 400 || (status == 200 && reply.contains(r#""code":"invalid_argument""#));
        assert!(is_refused && reply.contains("message"), "case {index}: {status} {reply}");
    }
    let read =
        door.request("GET", "/files?path=kept").header("x-access-token", text(&handle, "envdAccessToken"));
    assert_eq!(send(read).await, (200, "whole".into()));
}

#[tokio::test]
async fn host_names_route_as_headers_do() {
    let service = Service::start().await;
    let door = Door::of(&service);
    let create = door
        .request("POST", "/sandboxes")
        .header("host", "api.berth.test")
        .header("x-api-key", &service.token);
    let public = json!({"templateID": "busybox", "network": {"allowPublicTraffic": true}});
    let handle: Value = serde_json::from_str(&send(create.json(&public)).await.1).unwrap();
    assert_eq!(handle["domain"], "berth.test");
    let health = async |port: u16, id: &str| {
        let request = door.request("GET", "/health").header("host", format!("{port}-{id}.berth.test"));
        send(request.header("x-access-token", text(&handle, "envdAccessToken"))).await
    };
    let id = text(&handle, "sandboxID");
    assert_eq!((health(49983, id).await.0, health(49983, &"0".repeat(32)).await.0), (204, 401));
    assert_has(&health(8000, id).await.1, "port is not open");

    // This door must not open the ports of a sandbox that was made in another way.
    let native = service.sandbox("busybox").await;
    assert_has(&health(8000, native.id()).await.1, "was not found");
}
