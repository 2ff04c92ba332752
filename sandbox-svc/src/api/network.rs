//! `berth.v1.NetworkService`.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use berth_proto::v1::{*, network_service_server::NetworkService};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Reply, call::{Call, finish, holding}, page::Page};
use crate::{domain::{CallError, validate}, egress::Traffic, lifecycle::{Change, Use}, link::{GUEST_PATIENCE, Replies, Tunnel, within}, lock, new_id, store::{Preview, stored_now}};

const PREVIEW_LIFETIME: Duration = Duration::from_hours(1);
const LONGEST_PREVIEW: Duration = Duration::from_hours(30 * 24);

#[tonic::async_trait]
impl NetworkService for Api {
    async fn set_allow(&self, request: Request<SetAllowRequest>) -> Reply<SetAllowResponse> {
        let (call, SetAllowRequest { sandbox, allow }) = self.begin(request)?;
        let (target, detail) = (
            call.target(sandbox)?,
            allow.as_ref().map_or("the template's".into(), |allow| allow.hosts.join(" ")),
        );
        let change = Change::Allow { rules: validate::allow(allow)?, may_widen: call.role() != Role::Key };
        Ok(Response::new(SetAllowResponse {
            sandbox: call.change(target, "sandbox.allow", &detail, change).await?,
        }))
    }

    async fn set_secret(&self, request: Request<SetSecretRequest>) -> Reply<SetSecretResponse> {
        let (call, SetSecretRequest { secret, value }) = self.begin(request)?;
        call.need(Role::Tenant, "set a secret")?;
        let secret = secret.unwrap_or_default();
        let key = call.key_filter(secret.key.clone())?;
        // Masked, in case the value was put in another field as well.
        let detail =
            crate::audit::mask(&format!("{} for {}", secret.name, secret.host), [&value].into_iter());
        let audit = call.record("secret.set", &key, "", &format!("{detail:.400}"))?;
        let setting =
            async move { call.sandboxes.network.secrets.set(&call.tenant.id, secret, &value).await };
        Ok(Response::new(SetSecretResponse { secret: Some(finish(audit, setting).await?.describe()) }))
    }

    async fn list_secrets(&self, request: Request<ListSecretsRequest>) -> Reply<ListSecretsResponse> {
        let (call, ListSecretsRequest { page_size, page_token }) = self.begin(request)?;
        call.need(Role::Tenant, "list secrets")?;
        let page = Page::new(page_size, &page_token)?;
        let found = call.sandboxes.network.secrets.list(&call.tenant.id, page.after, page.to_fetch());
        let (secrets, next_page_token) =
            page.cut(&found, |secret| secret.position(), |secret| secret.describe());
        Ok(Response::new(ListSecretsResponse { secrets, next_page_token }))
    }

    async fn delete_secret(&self, request: Request<DeleteSecretRequest>) -> Reply<DeleteSecretResponse> {
        let (call, DeleteSecretRequest { name, key }) = self.begin(request)?;
        call.need(Role::Tenant, "remove a secret")?;
        let key = call.key_filter(key)?;
        let audit = call.record("secret.delete", &key, "", &format!("{name:.128}"))?;
        let removing =
            async move { call.sandboxes.network.secrets.remove(&call.tenant.id, &name, &key).await };
        Ok(Response::new(DeleteSecretResponse { existed: finish(audit, removing).await? }))
    }

    type ForwardStream = Replies<ForwardResponse>;

    async fn forward(&self, request: Request<Streaming<ForwardRequest>>) -> Reply<Self::ForwardStream> {
        let (call, mut incoming) = self.begin(request)?;
        let ForwardRequest { sandbox, port, data } =
            within(GUEST_PATIENCE, incoming.message()).await?.unwrap_or_default();
        let (target, port) = (call.target(sandbox)?, validate::port(port)?);
        let record = call.record("port.forward", &target.owner.key, "", &port.to_string())?;
        let connected = async {
            let lease = call.sandboxes.lease(&target, Use::Work).await?;
            Ok::<_, Status>((lease.link().connect(port).await?, lease))
        };
        let (Tunnel { requests, replies }, lease) = match connected.await {
            Ok(connected) => connected,
            Err(refusal) => return record.end_with(Err(refusal)),
        };
        let traffic = Arc::new(Mutex::new(Traffic::new(record)));
        let inward = traffic.clone();
        let feeding = AbortOnDropHandle::new(tokio::spawn(async move {
            let mut next = Some(data);
            while let Some(data) = next {
                lock(&inward).received += data.len() as u64;
                if requests.send(ForwardRequest { data, ..Default::default() }).await.is_err() {
                    return;
                }
                next = incoming.message().await.ok().flatten().map(|request| request.data);
            }
        }));
        let replies = replies.inspect_ok(move |reply| lock(&traffic).sent += reply.data.len() as u64);
        let replies = stream::iter([Ok(ForwardResponse::default())]).chain(replies).boxed();
        // A tunnel can be idle for days, so a drain does not wait for it.
        let call = Call { _open: TaskTracker::new().token(), ..call };
        Ok(Response::new(call.stream(holding((lease, feeding), replies))))
    }

    async fn create_preview(&self, request: Request<CreatePreviewRequest>) -> Reply<CreatePreviewResponse> {
        let (call, CreatePreviewRequest { sandbox, port, lifetime }) = self.begin(request)?;
        let (target, port) = (call.target(sandbox)?, validate::port(port)?);
        let lifetime = validate::duration("lifetime", lifetime)?.unwrap_or(PREVIEW_LIFETIME);
        if lifetime > LONGEST_PREVIEW {
            return Err(CallError::new(Reason::InvalidArgument, "a preview URL lasts at most 30 days; ask for less"));
        }
        let (record, token) = (call.sandboxes.get(&target).await?, call.grant.token().id.clone());
        let (id, expires_at) = (format!("{:.12}", new_id()), stored_now() + lifetime);
        let audit = call.record("preview.create", &record.owner.key, &id, &port.to_string())?;
        let preview =
            Preview { id: id.clone(), owner: record.owner, sandbox: record.id, port, token, expires_at };
        let url = audit.end_with(self.previews.create(&preview).await)?;
        Ok(Response::new(CreatePreviewResponse { id, url, expires_at: Some(expires_at.into()) }))
    }

    async fn revoke_previews(
        &self,
        request: Request<RevokePreviewsRequest>,
    ) -> Reply<RevokePreviewsResponse> {
        let (call, RevokePreviewsRequest { sandbox, id }) = self.begin(request)?;
        let record = call.sandboxes.get(&call.target(sandbox)?).await?;
        let audit = call.record("preview.revoke", &record.owner.key, &id, "")?;
        let revoked = audit
            .end_with(call.sandboxes.store.remove_previews(&record.id, &id).await.map_err(Into::into))?;
        Ok(Response::new(RevokePreviewsResponse { revoked: revoked as u32 }))
    }
}
