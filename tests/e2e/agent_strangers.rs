//! Every agent RPC and console route, with no token, another tenant's and another user's.

use std::collections::BTreeSet;

use berth_client::NewToken;
use berth_proto::{reason_of, v1::*};
use prost::Message;
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};
use tonic::transport::Channel;

use crate::{
    every_rpc::call,
    support::{agents::*, model::*, *},
};

/// The console's calls that name a sandbox, and those that name nothing of the victim's.
const OF_A_SANDBOX: &str = "Stop Destroy GetSandboxUsage ListProcesses Attach Cancel Ls Read Delete CreateSnapshot Restore \
    SetLabels WriteStdin";
const GENERAL: &str = "WhoAmI List ListTemplates GetTenantUsage ListTenants ListAudit ListSnapshots ListThreads \
    ListAgents ListAgentAudit GetSpending";

const NOTE: &str = "/memories/canary";

#[tokio::test]
async fn no_agent_rpc_or_console_route_serves_a_stranger() {
    let (service, model) = (Service::start().await, ScriptedModel::start("127.0.0.1").await);
    let config = "serve.snapshots = 1\nroutes.'/memories' = 'store'";
    let agents = Listening::agents(&service, &model, "a", config).await;
    let token = async |tenant: &str, key: &str| {
        service.client().create_token(NewToken::new().tenant(tenant).key(key)).await.unwrap()
    };
    let ((own, victim), neighbour) = (token("home", "victim").await, token("home", "other").await.1);
    let foreigner = service.client().create_token(NewToken::new().tenant("abroad")).await.unwrap().1;
    let client = agents.client(&victim);
    let id = new_thread(&client, "").await;
    let before =
        turn(&client, &id, json!([["write_file", {"file_path": "canary", "content": "canary"}]])).await;
    let application = service.client().create_token(NewToken::new().tenant("home")).await.unwrap().1;
    let application = agents.client(&application);
    application.write_memory("victim", [(NOTE.into(), "canary".into())]).await.unwrap();
    let snapshot = service.client_with(&victim).snapshots(None).await.unwrap().remove(0).id;

    let files = prost_types::FileDescriptorSet::decode(berth_proto::AGENT_DESCRIPTOR_SET).unwrap().file;
    let methods: BTreeSet<_> = files
        .iter()
        .flat_map(|file| &file.service)
        .flat_map(|each| &each.method)
        .map(|each| each.name())
        .collect();
    let channel = Channel::from_shared(agents.url.clone()).unwrap().connect().await.unwrap();
    let of_victim = ListMemoryRequest { user: "victim".into(), ..Default::default() }.encode_to_vec();
    let of_note = ReadMemoryRequest { user: "victim".into(), path: NOTE.into() }.encode_to_vec();
    let files = [(NOTE.into(), "planted".into())].into();
    let planting = WriteMemoryRequest { user: "victim".into(), files }.encode_to_vec();
    for &name in &methods {
        // Each of the others has the thread's id as its first field.
        let (request, refusals) = match name {
            "CreateThread" => (
                CreateThreadRequest { user: "victim".into(), ..Default::default() }.encode_to_vec(),
                [Some(Reason::Forbidden), None],
            ),
            "ExportThreads" => (Vec::new(), [Some(Reason::Forbidden); 2]),
            "ListThreads" | "ListAgents" => (Vec::new(), [None; 2]),
            // Another tenant's calls that name the victim are about a user of its own.
            "ListMemory" | "GetSpending" | "SetBudget" => {
                (of_victim.clone(), [Some(Reason::Forbidden), None])
            }
            "ListAgentAudit" => (Vec::new(), [Some(Reason::Forbidden), None]),
            "ReadMemory" => (of_note.clone(), [Some(Reason::Forbidden), Some(Reason::FileNotFound)]),
            "SearchMemory" => (of_note.clone(), [Some(Reason::Forbidden), Some(Reason::Unsupported)]),
            "DeleteMemory" => (of_note.clone(), [Some(Reason::Forbidden), None]),
            "WriteMemory" => (planting.clone(), [Some(Reason::Forbidden), None]),
            _ => (
                DeleteThreadRequest { thread_id: id.clone() }.encode_to_vec(),
                [Some(Reason::ThreadNotFound); 2],
            ),
        };
        let path = format!("/berth.v1.AgentService/{name}");
        for (token, tenant, refusal) in [
            (None, "", Some(Reason::Unauthenticated)),
            (Some("wrong"), "", Some(Reason::Unauthenticated)),
            (Some(&foreigner), "home", Some(Reason::Forbidden)),
            (Some(&neighbour), "", refusals[0]),
            (Some(&foreigner), "", refusals[1]),
        ] {
            let bearer = token.map(|token| format!("Bearer {token}"));
            let headers = Vec::from_iter(
                bearer.iter().map(|bearer| ("authorization", &**bearer)).chain([("berth-tenant", tenant)]),
            );
            let result = call(channel.clone(), &path, vec![request.clone()], &headers).await;
            assert_eq!(result.as_ref().err().and_then(reason_of), refusal, "{name}: {result:?}");
            let reply = result.unwrap_or_default();
            assert!(![&id, "canary", "scripted"].iter().any(|mark| reply.contains(mark)), "{name}: {reply}");
        }
    }
    assert_eq!(application.read_memory("victim", NOTE).await.unwrap(), "canary");

    let console =
        Listening::start(&service, service.command(&["console", "--agent-url", &agents.url]), "127.0.0.1:0")
            .await;
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let send = async |method: Method, path: &str, body: Value, headers: &[(&str, String)]| {
        let request = http.request(method, format!("{}/{path}", console.url)).json(&body);
        headers
            .iter()
            .fold(request, |request, (name, value)| request.header(*name, value))
            .send()
            .await
            .unwrap()
    };
    let sign_in = async |token: &str| {
        let reply =
            send(Method::POST, "session", json!({"token": token}), &[("x-berth-proof", "none".into())]).await;
        let cookie = reply.headers()["set-cookie"].to_str().unwrap().to_owned();
        assert_has(&cookie, "HttpOnly; SameSite=Strict");
        let proof = reply.json::<Value>().await.unwrap()["proof"].as_str().unwrap().to_owned();
        vec![("cookie", cookie.split(';').next().unwrap().to_owned()), ("x-berth-proof", proof)]
    };
    let (session, strangers) =
        (sign_in(&victim).await, [sign_in(&neighbour).await, sign_in(&foreigner).await]);
    let size = json!({"rows": 24, "columns": 80});
    let is_general = |name: &str| name == "CreateThread" || GENERAL.split(' ').any(|general| general == name);
    let of_thread = methods.iter().filter(|name| !is_general(name));
    let routes = (of_thread.map(|name| (*name, json!({"thread_id": id}), true)))
        .chain(OF_A_SANDBOX.split(' ').map(|name| (name, json!({"sandbox": {"key": "victim"}}), true)))
        .chain(GENERAL.split(' ').map(|name| (name, json!({}), false)))
        .chain([("CreateThread", json!({"user": "victim"}), false), ("CreateToken", json!({}), true)])
        .chain([("DeleteSnapshot", json!({"snapshot_id": snapshot}), true)])
        .map(|(name, body, is_refused)| (Method::POST, format!("api/{name}"), body, is_refused))
        .chain(
            [Method::GET, Method::PUT]
                .map(|method| (method, "file?key=victim&path=canary".into(), json!(0), true)),
        )
        .chain([
            (Method::POST, "terminal".into(), json!(["victim", size]), true),
            (Method::POST, "terminal/size".into(), json!(["unknown", size]), false),
            (Method::POST, "markdown".into(), json!("text"), false),
            (Method::POST, "diff".into(), json!(["old", "new"]), false),
        ]);
    let cross_site = [&session[..], &[("sec-fetch-site", "same-site".into())]].concat();
    for (method, path, body, is_refused) in routes {
        for (headers, status) in
            [(&[][..], 401), (&session[..1], 401), (&session[1..], 401), (&cross_site, 403)]
        {
            assert_eq!(send(method.clone(), &path, body.clone(), headers).await.status(), status, "{path}");
        }
        for stranger in &strangers {
            let reply = send(method.clone(), &path, body.clone(), stranger).await;
            assert!(!is_refused || reply.status().is_client_error(), "{path}");
            // A refusal may quote the id that it was given.
            let text = reply.text().await.unwrap().replace(body["snapshot_id"].as_str().unwrap_or("\0"), "");
            assert!(
                ![&id, &snapshot, &own.id, "canary"].iter().any(|mark| text.contains(mark)),
                "{path}: {text}"
            );
        }
    }
    assert_eq!(client.threads(None).await.unwrap().len(), 1);
    assert_eq!(client.thread(&id).await.unwrap(), before);

    let download = async |session: &[(&str, String)]| {
        send(Method::GET, "file?key=victim&path=canary", json!(0), session).await
    };
    let file = download(&session).await;
    assert_eq!(file.headers()["content-type"], "application/octet-stream");
    assert_has(file.headers()["content-security-policy"].to_str().unwrap(), "default-src 'none'");
    assert_eq!(file.text().await.unwrap(), "canary");
    assert_eq!(
        send(Method::DELETE, "session", json!(0), &session[..1]).await.status(),
        StatusCode::UNAUTHORIZED
    );
    send(Method::DELETE, "session", json!(0), &session).await;
    assert_eq!(download(&session).await.status(), StatusCode::UNAUTHORIZED);

    let mut events = client.events(&id, 0).follow();
    events.next().await.unwrap();
    service.client().revoke_token(&own.id).await.unwrap();
    until("the stream ends with its token", async || events.next().await.is_err()).await;
}
