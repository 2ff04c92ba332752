//! The API as a client in another language sees it.

use berth_proto::{
    reason_of,
    v1::{file_service_client::FileServiceClient, process_service_client::ProcessServiceClient, *},
};
use futures_util::stream;
use prost::Message;
use prost_types::FileDescriptorProto;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};

use crate::support::{
    raw::{channel, signed},
    *,
};

fn by_key(key: &str) -> Option<SandboxRef> {
    Some(SandboxRef { key: key.into(), ..Default::default() })
}

#[tokio::test]
async fn health_and_reflection_show_the_public_api_alone() {
    let service = Service::start().await;
    let channel = channel(&service).await;
    let health = HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(health.into_inner().status(), ServingStatus::Serving);

    let asked = [
        MessageRequest::ListServices(String::new()),
        MessageRequest::FileContainingSymbol("berth.v1.ProcessService".into()),
    ];
    let requests =
        asked.map(|request| ServerReflectionRequest { host: String::new(), message_request: Some(request) });
    let mut replies = ServerReflectionClient::new(channel)
        .server_reflection_info(stream::iter(requests))
        .await
        .unwrap()
        .into_inner();
    let mut next = async || replies.message().await.unwrap().unwrap().message_response.unwrap();
    let MessageResponse::ListServicesResponse(listed) = next().await else { panic!() };
    let mut names: Vec<_> =
        listed.service.iter().filter_map(|service| service.name.strip_prefix("berth.")).collect();
    names.sort();
    assert_eq!(
        names,
        ["Admin", "File", "Monitor", "Network", "Process", "Sandbox", "Snapshot"]
            .map(|name| format!("v1.{name}Service"))
    );
    let MessageResponse::FileDescriptorResponse(files) = next().await else { panic!() };
    assert_eq!(
        FileDescriptorProto::decode(&files.file_descriptor_proto[0][..]).unwrap().service[0].method[0].name(),
        "Run"
    );
}

#[tokio::test]
async fn a_repeated_change_happens_once_even_after_a_restart() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    sandbox.write("f", "a").await.unwrap();
    let mut files = FileServiceClient::new(channel(&service).await);
    let edit = EditRequest {
        sandbox: by_key("default"),
        path: "f".into(),
        old_text: "a".into(),
        new_text: "ab".into(),
        request_id: "e".into(),
        replace_all: true,
        ..Default::default()
    };
    for _ in 0..2 {
        for _ in 0..2 {
            assert_eq!(files.edit(signed(&service, edit.clone())).await.unwrap().into_inner().occurrences, 1);
        }
        sandbox.stop().await.unwrap();
    }
    assert_eq!(sh(&sandbox, "cat f").await, "ab");
    let other = files.edit(signed(&service, EditRequest { new_text: "c".into(), ..edit })).await.unwrap_err();
    assert_eq!(reason_of(&other), Some(Reason::IdReused));
}

#[tokio::test]
async fn the_least_request_works_and_an_upload_needs_its_commit() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let channel = channel(&service).await;
    let command = Some(Command {
        program: Some(command::Program::Script("echo old | tee f".into())),
        ..Default::default()
    });
    let request = RunRequest { sandbox: by_key("default"), command, ..Default::default() };
    let reply =
        ProcessServiceClient::new(channel.clone()).run(signed(&service, request)).await.unwrap().into_inner();
    assert_eq!(reply.output[0].piece, Some(output::Piece::Stdout("old\n".into())));
    assert_eq!(reply.process.unwrap().end.unwrap().exit_code, Some(0));

    let header = upload_request::Part::Header(UploadHeader {
        sandbox: by_key("default"),
        path: "f".into(),
        ..Default::default()
    });
    let parts =
        [header, upload_request::Part::Data("new".into())].map(|part| UploadRequest { part: Some(part) });
    let status =
        FileServiceClient::new(channel).upload(signed(&service, stream::iter(parts))).await.unwrap_err();
    assert_has(status.message(), "commit");
    assert_eq!(sh(&sandbox, "cat f").await, "old\n");
}
