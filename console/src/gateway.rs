//! Serves `POST /api/METHOD`, which is a public RPC in its JSON form. A stream has one reply on each line.

use std::{collections::HashMap, convert::Infallible, sync::LazyLock};

use axum::{
    body::{Body, Bytes},
    extract::Path,
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use berth_proto::v1::Reason;
use futures_util::StreamExt;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MethodDescriptor, SerializeOptions};

use crate::{failure::Failure, session::Session};

/// Only the methods that the pages use are offered, so a session can make no token and set no secret.
const SANDBOX_METHODS: &str = "WhoAmI List ListTemplates Stop Destroy Reset GetSandboxUsage GetTenantUsage ListTenants ListAudit \
    ListProcesses Attach Cancel Ls Read Delete ListSnapshots CreateSnapshot Restore DeleteSnapshot \
    SetLabels WriteStdin";
const AGENT_METHODS: &str = "CreateThread GetThread ListThreads DeleteThread StartRun ResumeRun CancelRun WatchThread \
    GetThreadFile RewindThread BranchThread ListAgents ListAgentAudit GetSpending";

static METHODS: LazyLock<HashMap<String, MethodDescriptor>> = LazyLock::new(|| {
    let mut methods = HashMap::new();
    for (set, names) in
        [(berth_proto::DESCRIPTOR_SET, SANDBOX_METHODS), (berth_proto::AGENT_DESCRIPTOR_SET, AGENT_METHODS)]
    {
        for service in DescriptorPool::decode(set).expect("the build wrote these descriptors").services() {
            let offered =
                service.methods().filter(|method| names.split(' ').any(|name| name == method.name()));
            methods.extend(offered.map(|method| (method.name().to_owned(), method)));
        }
    }
    methods
});

pub(crate) async fn call(
    session: Session,
    Path(name): Path<String>,
    body: Bytes,
) -> Result<Response, Failure> {
    let method = METHODS
        .get(&name)
        .ok_or_else(|| Failure::new(Reason::Forbidden, "the console does not offer this call"))?;
    let request =
        DynamicMessage::deserialize(method.input(), &mut serde_json::Deserializer::from_slice(&body))
            .map_err(|cause| {
                Failure::new(Reason::InvalidArgument, format!("this is not a request for {name}: {cause}"))
            })?;
    let service = method.parent_service();
    let client = if service.name() == "AgentService" { &session.agents } else { &session.sandboxes };
    let replies = client
        .call_encoded(&format!("/{}/{name}", service.full_name()), request.encode_to_vec().into())
        .await?;
    let mut replies = replies.map(|reply| json(method, reply?));
    if !method.is_server_streaming() {
        let reply = replies
            .next()
            .await
            .ok_or_else(|| Failure::new(Reason::Internal, "the service did not reply"))??;
        return Ok(([(CONTENT_TYPE, "application/json")], reply).into_response());
    }
    let lines = replies.take_until(session.ended.cancelled_owned()).map(|reply| {
        let mut line = reply.unwrap_or_else(|failure| failure.json().to_string().into());
        line.push(b'\n');
        Ok::<_, Infallible>(line)
    });
    Ok((
        [(CONTENT_TYPE.as_str(), "application/x-ndjson"), ("x-accel-buffering", "no")],
        Body::from_stream(lines),
    )
        .into_response())
}

fn json(method: &MethodDescriptor, reply: Bytes) -> Result<Vec<u8>, Failure> {
    let unreadable = |cause: &dyn std::fmt::Display| {
        Failure::new(Reason::Internal, format!("cannot show the reply: {cause}"))
    };
    let options = SerializeOptions::new()
        .use_proto_field_name(true)
        .skip_default_fields(false)
        .stringify_64_bit_integers(false);
    let reply = DynamicMessage::decode(method.output(), reply).map_err(|cause| unreadable(&cause))?;
    let mut json = Vec::new();
    reply
        .serialize_with_options(&mut serde_json::Serializer::new(&mut json), &options)
        .map_err(|cause| unreadable(&cause))?;
    Ok(json)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_offered_method_exists() {
        assert_eq!(METHODS.len(), SANDBOX_METHODS.split(' ').chain(AGENT_METHODS.split(' ')).count());
    }
}
