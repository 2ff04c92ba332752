//! Every RPC, with no token, another tenant's and another key's.

use std::collections::BTreeSet;

use berth_client::{Acquire, Command as Shell, NewSecret, NewToken, OutputMode as Mode};
use berth_proto::{reason_of, v1::*};
use bytes::{Buf, BufMut};
use prost::Message;
use tonic::{
    Request, Status,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    transport::Channel,
};

use crate::support::*;

const KEY: &str = "victim-key";
const CANARY: &str = "canary";

/// An RPC, a request that aims at the victim, and what another tenant and another key get for it.
/// `None` is a reply, which must say nothing of the victim.
struct Case {
    name: &'static str,
    messages: Vec<Vec<u8>>,
    refusals: [Option<Reason>; 2],
}

/// In an order in which each works for the victim itself.
fn cases(snapshot_id: String, token_id: String) -> Vec<Case> {
    use Reason::{Forbidden, SandboxNotFound, SnapshotNotFound, TokenNotFound};
    let (sandbox, path, process_id) =
        (Some(SandboxRef { key: KEY.into(), id: String::new() }), CANARY.to_owned(), CANARY.to_owned());
    let (tenant, key, pattern) = ("victim".to_owned(), KEY.to_owned(), CANARY.to_owned());
    let command = Some(Command {
        program: Some(command::Program::Script("touch intruded".into())),
        ..Default::default()
    });
    let secret =
        Some(Secret { name: "A".into(), key: KEY.into(), host: "a.test".into(), ..Default::default() });
    let hidden = [Some(SandboxNotFound), Some(Forbidden)];
    let (no_snapshot, admins) = ([Some(SnapshotNotFound); 2], [Some(Forbidden); 2]);
    let (open, not_for_keys) = ([None; 2], [None, Some(Forbidden)]);
    macro_rules! case {
        ($name:literal, $refusals:expr, $request:ident { $($field:ident $(: $value:expr)?),* }) => {{
            let mut request = $request::default();
            let _ = &mut request;
            $(request.$field = case!(@value $field $($value)?);)*
            Case { name: $name, messages: vec![request.encode_to_vec()], refusals: $refusals }
        }};
        (@value $field:ident) => { $field.clone() };
        (@value $field:ident $value:expr) => { $value };
    }
    let upload = [
        upload_request::Part::Header(UploadHeader {
            sandbox: sandbox.clone(),
            path: "up".into(),
            ..Default::default()
        }),
        upload_request::Part::Commit(Commit {}),
    ];
    let tree = [
        upload_tree_request::Part::Header(UploadTreeHeader {
            sandbox: sandbox.clone(),
            path: "tree".into(),
            ..Default::default()
        }),
        upload_tree_request::Part::Data(vec![0; 1024].into()),
    ];
    let import = {
        use import_snapshot_request::Part::*;
        [
            Header(ImportSnapshotHeader { key: KEY.into(), name: String::new() }),
            Data(vec![0; 1024].into()),
            Commit(Default::default()),
        ]
    };
    vec![
        case!("Get", hidden, GetRequest { sandbox }),
        case!("List", open, ListRequest {}),
        case!("ListTemplates", open, ListTemplatesRequest {}),
        case!("PullImage", open, PullImageRequest { image: "berth-sandbox".into() }),
        case!("Renew", hidden, RenewRequest { sandbox }),
        case!("KeepAwake", hidden, KeepAwakeRequest { sandbox }),
        case!("SetLabels", hidden, SetLabelsRequest { sandbox, remove: vec![CANARY.into()] }),
        case!("Run", hidden, RunRequest { sandbox, command }),
        case!("Start", hidden, StartRequest { sandbox, command }),
        case!("Acknowledge", hidden, AcknowledgeRequest { sandbox, process_id }),
        case!("WriteStdin", hidden, WriteStdinRequest { sandbox, process_id }),
        case!("Signal", hidden, SignalRequest { sandbox, process_id, signal: 28 }),
        case!(
            "Resize",
            hidden,
            ResizeRequest { sandbox, process_id, size: Some(TerminalSize { rows: 1, columns: 1 }) }
        ),
        case!("SetAllow", hidden, SetAllowRequest { sandbox }),
        case!("Forward", hidden, ForwardRequest { sandbox, port: 80 }),
        case!("CreatePreview", hidden, CreatePreviewRequest { sandbox, port: 80 }),
        case!("RevokePreviews", hidden, RevokePreviewsRequest { sandbox }),
        case!("SetSecret", not_for_keys, SetSecretRequest { secret, value: "12345678".into() }),
        case!("ListSecrets", not_for_keys, ListSecretsRequest {}),
        case!("DeleteSecret", not_for_keys, DeleteSecretRequest { name: CANARY.into() }),
        case!("Cancel", hidden, CancelRequest { sandbox, process_id }),
        case!("Attach", hidden, AttachRequest { sandbox, process_id }),
        case!("ListProcesses", hidden, ListProcessesRequest { sandbox }),
        case!("CreateContext", hidden, CreateContextRequest { sandbox, context: Some(Context::default()) }),
        case!("ListContexts", hidden, ListContextsRequest { sandbox }),
        case!("RestartContext", hidden, RestartContextRequest { sandbox }),
        case!("DeleteContext", hidden, DeleteContextRequest { sandbox }),
        case!("StartWatch", hidden, StartWatchRequest { sandbox, watch_id: CANARY.into() }),
        case!("ReadWatch", hidden, ReadWatchRequest { sandbox, watch_id: CANARY.into() }),
        case!("StopWatch", hidden, StopWatchRequest { sandbox, watch_id: CANARY.into() }),
        case!("MakeDirectory", hidden, MakeDirectoryRequest { sandbox, path: "made".into() }),
        case!("Move", hidden, MoveRequest { sandbox, source: "made".into(), destination: "moved".into() }),
        case!("Stat", hidden, StatRequest { sandbox, path }),
        case!("Ls", hidden, LsRequest { sandbox }),
        case!("Read", hidden, ReadRequest { sandbox, path }),
        case!("Glob", hidden, GlobRequest { sandbox, pattern }),
        case!("Grep", hidden, GrepRequest { sandbox, pattern }),
        case!("Download", hidden, DownloadRequest { sandbox, path }),
        case!("DownloadTree", hidden, DownloadTreeRequest { sandbox }),
        case!("Edit", hidden, EditRequest { sandbox, path, old_text: CANARY.into(), new_text: "x".into() }),
        case!("Write", hidden, WriteRequest { sandbox, path }),
        case!("Delete", hidden, DeleteRequest { sandbox, path }),
        Case {
            name: "Upload",
            messages: upload.map(|part| UploadRequest { part: Some(part) }.encode_to_vec()).into(),
            refusals: hidden,
        },
        Case {
            name: "UploadTree",
            messages: tree.map(|part| UploadTreeRequest { part: Some(part) }.encode_to_vec()).into(),
            refusals: hidden,
        },
        case!("CreateSnapshot", hidden, CreateSnapshotRequest { sandbox }),
        case!("GetSnapshot", no_snapshot, GetSnapshotRequest { snapshot_id }),
        case!("ListSnapshots", open, ListSnapshotsRequest {}),
        case!(
            "ExportFiles",
            admins,
            ExportFilesRequest { what: Some(export_files_request::What::SnapshotId(snapshot_id.clone())) }
        ),
        case!("ExportDatabase", admins, ExportDatabaseRequest {}),
        case!("ExportSnapshot", no_snapshot, ExportSnapshotRequest { snapshot_id }),
        case!("Restore", hidden, RestoreRequest { sandbox, snapshot_id }),
        case!("Fork", hidden, ForkRequest { sandbox, new_key: "intruder-key".into() }),
        case!("Acquire", [Some(SnapshotNotFound), Some(Forbidden)], AcquireRequest { key, snapshot_id }),
        // In another tenant, the same key is another user's.
        Case {
            name: "ImportSnapshot",
            messages: import.map(|part| ImportSnapshotRequest { part: Some(part) }.encode_to_vec()).into(),
            refusals: not_for_keys,
        },
        case!("DeleteSnapshot", no_snapshot, DeleteSnapshotRequest { snapshot_id }),
        case!(
            "ListAudit",
            not_for_keys,
            ListAuditRequest { action: "command".into(), contains: "sleep".into() }
        ),
        case!("ListAudit", admins, ListAuditRequest { all_tenants: true }),
        case!("WatchEvents", open, WatchEventsRequest { stored_only: true }),
        case!("WatchEvents", admins, WatchEventsRequest { stored_only: true, all_tenants: true }),
        case!("GetSandboxUsage", hidden, GetSandboxUsageRequest { sandbox }),
        case!("GetTenantUsage", not_for_keys, GetTenantUsageRequest {}),
        case!("GetMetrics", admins, GetMetricsRequest {}),
        case!("WhoAmI", open, WhoAmIRequest {}),
        case!("CreateToken", admins, CreateTokenRequest { tenant, key }),
        case!("CreateToken", admins, CreateTokenRequest { role: Role::Admin.into() }),
        case!("CreateToken", admins, CreateTokenRequest {}),
        case!("ListTokens", not_for_keys, ListTokensRequest { tenant }),
        case!("ExpireToken", [Some(TokenNotFound), Some(Forbidden)], ExpireTokenRequest { token_id }),
        case!("RevokeToken", [Some(TokenNotFound), Some(Forbidden)], RevokeTokenRequest { token_id }),
        case!("SetQuota", admins, SetQuotaRequest { tenant }),
        case!("ListTenants", admins, ListTenantsRequest {}),
        case!("DeleteTenant", admins, DeleteTenantRequest { tenant }),
        case!("Recover", admins, RecoverRequest {}),
        case!("ListErasures", open, ListErasuresRequest {}),
        case!("EraseUser", not_for_keys, EraseUserRequest { key: "nobody".into() }),
        case!("Reset", hidden, ResetRequest { sandbox }),
        case!("Pause", hidden, PauseRequest { sandbox }),
        case!("Stop", hidden, StopRequest { sandbox }),
        case!("Destroy", hidden, DestroyRequest { sandbox }),
    ]
}

#[tokio::test]
async fn no_rpc_serves_a_stranger() {
    let service = Service::start().await;
    let (admin, victim) = (service.client(), service.tenant("victim").await);
    let sandbox = victim.acquire(Acquire::new(KEY).label(CANARY, CANARY)).await.unwrap();
    sandbox.write(CANARY, CANARY).await.unwrap();
    sandbox.start(Shell::shell("sleep 600 # canary").id(CANARY).open_stdin(), Mode::Detached).await.unwrap();
    let snapshot = sandbox.snapshot(CANARY).await.unwrap();
    let secret = victim.set_secret(NewSecret::new(CANARY, "12345678", "a.test")).await.unwrap();
    let (token, _) = victim.create_token(NewToken::new().key(KEY).name(CANARY)).await.unwrap();
    let (_, other_tenant) = admin.create_token(NewToken::new().tenant("intruder")).await.unwrap();
    let (_, other_key) = victim.create_token(NewToken::new().key("intruder-key")).await.unwrap();
    let cases = cases(snapshot.id.clone(), token.id.clone());

    let files = prost_types::FileDescriptorSet::decode(berth_proto::DESCRIPTOR_SET).unwrap().file;
    let services = files.iter().flat_map(|file| &file.service);
    let paths: Vec<_> = services
        .flat_map(|s| {
            s.method.iter().map(move |m| (m.name(), format!("/berth.v1.{}/{}", s.name(), m.name())))
        })
        .collect();
    assert_eq!(
        BTreeSet::from_iter(cases.iter().map(|case| case.name)),
        paths.iter().map(|path| path.0).collect(),
        "each RPC needs a case"
    );
    assert_eq!(BTreeSet::from_iter(paths.iter().map(|path| path.0)).len(), paths.len());

    let channel = Channel::from_shared(service.url.clone()).unwrap().connect().await.unwrap();
    let send = async |case: &Case, headers: &[(&'static str, &str)]| {
        call(
            channel.clone(),
            &paths.iter().find(|path| path.0 == case.name).unwrap().1,
            case.messages.clone(),
            headers,
        )
        .await
    };
    let reason =
        |result: &Result<String, Status>| result.as_ref().err().map(|status| reason_of(status).unwrap());
    let [admin_bearer, other_tenant, other_key] =
        [&service.token, &other_tenant, &other_key].map(|token| format!("Bearer {token}"));
    let (mut refusals, victim_id) = (Vec::new(), victim.identify().await.unwrap().tenant_id);
    for case in &cases {
        for headers in [
            &[][..],
            &[("authorization", "Bearer wrong")],
            &[("authorization", "Bearer ")],
            &[("authorization", &service.token)],
        ] {
            assert_eq!(reason(&send(case, headers).await), Some(Reason::Unauthenticated), "{}", case.name);
        }
        for disguise in [("berth-tenant", "victim"), ("berth-tenant-id", &victim_id)] {
            let posing = send(case, &[("authorization", &other_tenant), disguise]).await;
            assert_eq!(reason(&posing), Some(Reason::Forbidden), "{}", case.name);
        }
        for (bearer, refusal) in [&other_tenant, &other_key].into_iter().zip(case.refusals) {
            let result = send(case, &[("authorization", bearer)]).await;
            assert_eq!(reason(&result), refusal, "{}: {result:?}", case.name);
            match result {
                Ok(reply) => assert!(
                    ![CANARY, sandbox.id(), &snapshot.id, &token.id].iter().any(|mark| reply.contains(mark)),
                    "{}",
                    case.name
                ),
                Err(status) => refusals.push((case, bearer, status.message().to_owned())),
            }
        }
    }
    assert_eq!(sh(&sandbox, "ls; cat canary").await, "canary\ncanary");
    assert_eq!(count_processes(&sandbox, "sleep").await, 1);
    assert_eq!(victim.snapshots(None).await.unwrap(), [snapshot]);
    assert_eq!(victim.secrets().await.unwrap(), [secret]);

    // The requests were real ones: they work for an admin in the victim's tenant, and the last destroys it.
    for case in &cases {
        let result = send(case, &[("authorization", &admin_bearer), ("berth-tenant", "victim")]).await;
        assert_eq!(
            reason(&result),
            match case.name {
                "DeleteTenant" => Some(Reason::TenantNotEmpty),
                "Forward" => Some(Reason::PortClosed),
                _ => None,
            },
            "{}: {result:?}",
            case.name
        );
    }
    for (case, bearer, before) in refusals {
        assert_eq!(
            send(case, &[("authorization", bearer)]).await.unwrap_err().message(),
            before,
            "a refusal shows what exists"
        );
    }
}

/// Returns every reply, as text.
pub(crate) async fn call(
    channel: Channel,
    path: &str,
    messages: Vec<Vec<u8>>,
    headers: &[(&'static str, &str)],
) -> Result<String, Status> {
    let mut request = Request::new(futures_util::stream::iter(messages));
    headers
        .iter()
        .for_each(|(name, value)| drop(request.metadata_mut().insert(*name, value.parse().unwrap())));
    let mut grpc = tonic::client::Grpc::new(channel);
    grpc.ready().await.unwrap();
    let (mut replies, mut text) =
        (grpc.streaming(request, path.parse().unwrap(), Raw).await?.into_inner(), String::new());
    while let Some(reply) = replies.message().await? {
        text += &reply;
    }
    Ok(text)
}

struct Raw;

impl Codec for Raw {
    type Encode = Vec<u8>;
    type Decode = String;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        out.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = String;
    type Error = Status;

    fn decode(&mut self, source: &mut DecodeBuf<'_>) -> Result<Option<String>, Status> {
        Ok(Some(String::from_utf8_lossy(&source.copy_to_bytes(source.remaining())).into()))
    }
}
