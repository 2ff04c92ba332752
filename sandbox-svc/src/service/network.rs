//! Calls on a sandbox's allowed hosts, secrets, forwarded ports and preview URLs.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use berth_proto::v1::*;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::{
    CallResult,
    call::{Call, run_to_completion},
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
    pub(crate) async fn set_allow(self, request: SetAllowRequest) -> CallResult<SetAllowResponse> {
        let SetAllowRequest { sandbox, allow } = request;
        let target = self.target(sandbox)?;
        let detail = match &allow {
            Some(allow) => allow.hosts.join(" "),
            None => "the template's".to_owned(),
        };
        let change = Change::Allow { rules: validate::allow(allow)?, may_widen: self.role() != Role::Key };
        Ok(SetAllowResponse { sandbox: self.change(target, "sandbox.allow", &detail, change).await? })
    }

    pub(crate) async fn set_secret(self, request: SetSecretRequest) -> CallResult<SetSecretResponse> {
        let SetSecretRequest { secret, value } = request;
        self.require_role(Role::Tenant, "set a secret")?;
        let secret = secret.unwrap_or_default();
        let key = self.key_filter(secret.key.clone())?;
        // The detail is masked, in case the caller put the secret's value in another field as well.
        let detail =
            crate::audit::mask(&format!("{} for {}", secret.name, secret.host), [&value].into_iter());
        let audit = self.begin_audit("secret.set", &key, "", &format!("{detail:.400}"))?;
        let setting = async move { self.service.egress.secrets.set(&self.tenant.id, secret, &value).await };
        Ok(SetSecretResponse { secret: Some(run_to_completion(audit, setting).await?.describe()) })
    }

    pub(crate) async fn list_secrets(self, request: ListSecretsRequest) -> CallResult<ListSecretsResponse> {
        let ListSecretsRequest { page_size, page_token } = request;
        self.require_role(Role::Tenant, "list secrets")?;
        let page = Page::new(page_size, &page_token)?;
        let found = self.service.egress.secrets.list(&self.tenant.id, page.after, page.to_fetch());
        let (secrets, next_page_token) =
            page.cut(&found, |secret| secret.position(), |secret| secret.describe());
        Ok(ListSecretsResponse { secrets, next_page_token })
    }

    pub(crate) async fn delete_secret(
        self,
        request: DeleteSecretRequest,
    ) -> CallResult<DeleteSecretResponse> {
        let DeleteSecretRequest { name, key } = request;
        self.require_role(Role::Tenant, "remove a secret")?;
        let key = self.key_filter(key)?;
        let audit = self.begin_audit("secret.delete", &key, "", &format!("{name:.128}"))?;
        let removing = async move { self.service.egress.secrets.remove(&self.tenant.id, &name, &key).await };
        Ok(DeleteSecretResponse { existed: run_to_completion(audit, removing).await? })
    }

    pub(crate) async fn forward_port(
        self,
        mut incoming: Replies<ForwardRequest>,
    ) -> CallResult<Replies<ForwardResponse>> {
        let ForwardRequest { sandbox, port, data } =
            within(GUEST_TIMEOUT, incoming.try_next()).await?.unwrap_or_default();
        let target = self.target(sandbox)?;
        let port = validate::port(port)?;
        let audit = self.begin_audit("port.forward", &target.owner.key, "", &port.to_string())?;
        let connected = async {
            let lease = self.service.sandboxes.lease(&target, Purpose::Work).await?;
            let tunnel = lease.link().connect(port).await?;
            Ok::<_, CallError>((tunnel, lease))
        };
        let (Tunnel { requests, replies }, lease) = match connected.await {
            Ok(connected) => connected,
            Err(refusal) => return audit.end_with(Err(refusal)),
        };
        let traffic = Arc::new(Mutex::new(Traffic::new(audit)));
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

    pub(crate) async fn create_preview(
        self,
        request: CreatePreviewRequest,
    ) -> CallResult<CreatePreviewResponse> {
        let CreatePreviewRequest { sandbox, port, lifetime } = request;
        let target = self.target(sandbox)?;
        let port = validate::port(port)?;
        let lifetime = validate::duration("lifetime", lifetime)?.unwrap_or(PREVIEW_LIFETIME);
        if lifetime > LONGEST_PREVIEW {
            return Err(CallError::new(
                Reason::InvalidArgument,
                "a preview URL lasts at most 30 days; ask for less",
            ));
        }
        let record = self.service.sandboxes.get(&target).await?;
        let token = self.grant.token().id.clone();
        let id = format!("{:.12}", new_id());
        let expires_at = stored_now() + lifetime;
        let audit = self.begin_audit("preview.create", &record.owner.key, &id, &port.to_string())?;
        let preview =
            Preview { id: id.clone(), owner: record.owner, sandbox: record.id, port, token, expires_at };
        let url = audit.end_with(self.service.previews.create(&preview).await)?;
        Ok(CreatePreviewResponse { id, url, expires_at: Some(expires_at.into()) })
    }

    pub(crate) async fn revoke_previews(
        self,
        request: RevokePreviewsRequest,
    ) -> CallResult<RevokePreviewsResponse> {
        let RevokePreviewsRequest { sandbox, id } = request;
        let record = self.service.sandboxes.get(&self.target(sandbox)?).await?;
        let audit = self.begin_audit("preview.revoke", &record.owner.key, &id, "")?;
        let removed = self.service.store.remove_previews(&record.id, &id).await;
        let revoked = audit.end_with(removed.map_err(CallError::from))?;
        Ok(RevokePreviewsResponse { revoked: revoked as u32 })
    }
}
