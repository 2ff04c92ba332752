//! Calls on a sandbox's allowed hosts, secrets, forwarded ports and preview URLs.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use berth_proto::v1::*;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::{
    Reply,
    call::{Call, finish},
    page::Page,
};
use crate::{
    domain::{CallError, validate},
    egress::Traffic,
    lifecycle::{Change, Purpose},
    link::{GUEST_TIMEOUT, Replies, Tunnel, holding, within},
    lock, new_id,
    store::{Preview, stored_now},
};

const PREVIEW_LIFETIME: Duration = Duration::from_hours(1);
const LONGEST_PREVIEW: Duration = Duration::from_hours(30 * 24);

impl Call {
    pub(crate) async fn set_allow(self, request: SetAllowRequest) -> Reply<SetAllowResponse> {
        let SetAllowRequest { sandbox, allow } = request;
        let (target, detail) = (
            self.target(sandbox)?,
            allow.as_ref().map_or("the template's".into(), |allow| allow.hosts.join(" ")),
        );
        let change = Change::Allow { rules: validate::allow(allow)?, may_widen: self.role() != Role::Key };
        Ok(SetAllowResponse { sandbox: self.change(target, "sandbox.allow", &detail, change).await? })
    }

    pub(crate) async fn set_secret(self, request: SetSecretRequest) -> Reply<SetSecretResponse> {
        let SetSecretRequest { secret, value } = request;
        self.need(Role::Tenant, "set a secret")?;
        let secret = secret.unwrap_or_default();
        let key = self.key_filter(secret.key.clone())?;
        // Masked, in case the value was put in another field as well.
        let detail =
            crate::audit::mask(&format!("{} for {}", secret.name, secret.host), [&value].into_iter());
        let audit = self.record("secret.set", &key, "", &format!("{detail:.400}"))?;
        let setting = async move { self.service.egress.secrets.set(&self.tenant.id, secret, &value).await };
        Ok(SetSecretResponse { secret: Some(finish(audit, setting).await?.describe()) })
    }

    pub(crate) async fn list_secrets(self, request: ListSecretsRequest) -> Reply<ListSecretsResponse> {
        let ListSecretsRequest { page_size, page_token } = request;
        self.need(Role::Tenant, "list secrets")?;
        let page = Page::new(page_size, &page_token)?;
        let found = self.service.egress.secrets.list(&self.tenant.id, page.after, page.to_fetch());
        let (secrets, next_page_token) =
            page.cut(&found, |secret| secret.position(), |secret| secret.describe());
        Ok(ListSecretsResponse { secrets, next_page_token })
    }

    pub(crate) async fn delete_secret(self, request: DeleteSecretRequest) -> Reply<DeleteSecretResponse> {
        let DeleteSecretRequest { name, key } = request;
        self.need(Role::Tenant, "remove a secret")?;
        let key = self.key_filter(key)?;
        let audit = self.record("secret.delete", &key, "", &format!("{name:.128}"))?;
        let removing = async move { self.service.egress.secrets.remove(&self.tenant.id, &name, &key).await };
        Ok(DeleteSecretResponse { existed: finish(audit, removing).await? })
    }

    pub(crate) async fn forward_port(
        self,
        mut incoming: Replies<ForwardRequest>,
    ) -> Reply<Replies<ForwardResponse>> {
        let ForwardRequest { sandbox, port, data } =
            within(GUEST_TIMEOUT, incoming.try_next()).await?.unwrap_or_default();
        let (target, port) = (self.target(sandbox)?, validate::port(port)?);
        let record = self.record("port.forward", &target.owner.key, "", &port.to_string())?;
        let connected = async {
            let lease = self.service.sandboxes.lease(&target, Purpose::Work).await?;
            Ok::<_, CallError>((lease.link().connect(port).await?, lease))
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
                next = incoming.try_next().await.ok().flatten().map(|request| request.data);
            }
        }));
        let replies = replies.inspect_ok(move |reply| lock(&traffic).sent += reply.data.len() as u64);
        let replies = stream::iter([Ok(ForwardResponse::default())]).chain(replies).boxed();
        // A tunnel can be idle for days, so a drain does not wait for it.
        let call = Call { _open: TaskTracker::new().token(), ..self };
        Ok(call.stream(holding((lease, feeding), replies)))
    }

    pub(crate) async fn create_preview(self, request: CreatePreviewRequest) -> Reply<CreatePreviewResponse> {
        let CreatePreviewRequest { sandbox, port, lifetime } = request;
        let (target, port) = (self.target(sandbox)?, validate::port(port)?);
        let lifetime = validate::duration("lifetime", lifetime)?.unwrap_or(PREVIEW_LIFETIME);
        if lifetime > LONGEST_PREVIEW {
            return Err(CallError::new(
                Reason::InvalidArgument,
                "a preview URL lasts at most 30 days; ask for less",
            ));
        }
        let (record, token) = (self.service.sandboxes.get(&target).await?, self.grant.token().id.clone());
        let (id, expires_at) = (format!("{:.12}", new_id()), stored_now() + lifetime);
        let audit = self.record("preview.create", &record.owner.key, &id, &port.to_string())?;
        let preview =
            Preview { id: id.clone(), owner: record.owner, sandbox: record.id, port, token, expires_at };
        let url = audit.end_with(self.service.previews.create(&preview).await)?;
        Ok(CreatePreviewResponse { id, url, expires_at: Some(expires_at.into()) })
    }

    pub(crate) async fn revoke_previews(
        self,
        request: RevokePreviewsRequest,
    ) -> Reply<RevokePreviewsResponse> {
        let RevokePreviewsRequest { sandbox, id } = request;
        let record = self.service.sandboxes.get(&self.target(sandbox)?).await?;
        let audit = self.record("preview.revoke", &record.owner.key, &id, "")?;
        let revoked =
            audit.end_with(self.service.store.remove_previews(&record.id, &id).await.map_err(Into::into))?;
        Ok(RevokePreviewsResponse { revoked: revoked as u32 })
    }
}
