//! `berth.v1.AdminService`.

use std::{sync::Arc, time::SystemTime};

use berth_proto::{user_digest, v1::{*, admin_service_server::AdminService}};
use tonic::{Request, Response, Status};

use super::{Api, Reply, call::{Call, finish}, page::Page};
use crate::{access::{Grant, QuotaChange, hash}, config::DEFAULT_TEMPLATE, domain::{CallError, Label, validate}, identity::new_token, new_id, store::{self, ErasureFilter}};

#[tonic::async_trait]
impl AdminService for Api {
    async fn who_am_i(&self, request: Request<WhoAmIRequest>) -> Reply<WhoAmIResponse> {
        let (call, _) = self.begin(request)?;
        let token = Some(call.describe_token(&call.grant.token().clone()));
        let (tenant_id, tenant_name) = (call.tenant.id.clone(), call.tenant.name.clone());
        let last_erasure = call.tenant.last_erasure();
        Ok(Response::new(WhoAmIResponse { token, tenant_id, tenant_name, last_erasure }))
    }

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Reply<CreateTokenResponse> {
        let (call, request) = self.begin(request)?;
        call.need(Role::Tenant, "make tokens")?;
        let secret = new_token();
        let tenant =
            if request.tenant.is_empty() { call.tenant.name.clone() } else { request.tenant.clone() };
        let mut token = call.new_token(request, &secret)?;
        if call.role() != Role::Admin && (token.role != Role::Key || tenant != call.tenant.name) {
            return Err(call.forbid("", "make any token but a key's in its own tenant", "an admin's"));
        }
        let audit = call.record("token.create", &token.key, &token.id, &summary(token.role, &tenant))?;
        let add = async move {
            if tenant != call.tenant.name {
                token.tenant = call.sandboxes.access.ensure_tenant(&tenant).await?.id.clone();
            }
            let described = call.describe_token(&token);
            call.sandboxes.access.add_token(token).await.map(|()| described)
        };
        Ok(Response::new(CreateTokenResponse { token: Some(finish(audit, add).await?), secret }))
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> Reply<ListTokensResponse> {
        let (call, ListTokensRequest { page_size, page_token, tenant }) = self.begin(request)?;
        call.need(Role::Tenant, "list tokens")?;
        let page = Page::new(page_size, &page_token)?;
        let is_admin = call.role() == Role::Admin;
        let named =
            call.sandboxes.access.tenant_named(&tenant).map(|named| named.id.clone()).unwrap_or_default();
        let wanted = |token: &store::Token| {
            (is_admin || call.is_own_key_token(token)) && (tenant.is_empty() || token.tenant == named)
        };
        let found = call.sandboxes.access.tokens(page.after, page.to_fetch(), wanted);
        let (tokens, next_page_token) =
            page.cut(&found, |token| token.id.clone(), |token| call.describe_token(token));
        Ok(Response::new(ListTokensResponse { tokens, next_page_token }))
    }

    async fn expire_token(&self, request: Request<ExpireTokenRequest>) -> Reply<ExpireTokenResponse> {
        let (call, request) = self.begin(request)?;
        let at = SystemTime::now() + validate::delay("time to expire after", request.after)?;
        Ok(Response::new(ExpireTokenResponse {
            token: Some(call.end_token(&request.token_id, at, false).await?),
        }))
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> Reply<RevokeTokenResponse> {
        let (call, request) = self.resume(request)?;
        let token = Some(call.end_token(&request.token_id, SystemTime::now(), true).await?);
        Ok(Response::new(RevokeTokenResponse { token }))
    }

    async fn set_quota(&self, request: Request<SetQuotaRequest>) -> Reply<SetQuotaResponse> {
        let (call, SetQuotaRequest { tenant, quota, unlimited, reset }) = self.begin(request)?;
        call.need(Role::Admin, "change a quota")?;
        let change = QuotaChange::new(quota.unwrap_or_default(), unlimited, reset)?;
        let audit = call.record("tenant.quota", "", &tenant, &change.to_string())?;
        let tenant =
            finish(audit, async move { call.sandboxes.access.change_quota(&tenant, change).await }).await?;
        Ok(Response::new(SetQuotaResponse { tenant: Some(tenant.describe()) }))
    }

    async fn list_tenants(&self, request: Request<ListTenantsRequest>) -> Reply<ListTenantsResponse> {
        let (call, request) = self.begin(request)?;
        call.need(Role::Admin, "list tenants")?;
        let page = Page::new(request.page_size, &request.page_token)?;
        let found = call.sandboxes.access.tenants(page.after, page.to_fetch());
        let (tenants, next_page_token) =
            page.cut(&found, |tenant| tenant.name.clone(), |tenant| tenant.describe());
        Ok(Response::new(ListTenantsResponse { tenants, next_page_token }))
    }

    async fn delete_tenant(&self, request: Request<DeleteTenantRequest>) -> Reply<DeleteTenantResponse> {
        let (call, DeleteTenantRequest { tenant, force }) = self.begin(request)?;
        call.need(Role::Admin, "remove a tenant")?;
        let (audit, api) = (call.record("tenant.delete", "", &tenant, "")?, self.clone());
        finish(audit, async move { api.erase_tenant(&tenant, force).await }).await?;
        Ok(Response::new(DeleteTenantResponse {}))
    }

    async fn erase_user(&self, request: Request<EraseUserRequest>) -> Reply<EraseUserResponse> {
        let (call, EraseUserRequest { key, mut request_id }) = self.begin(request)?;
        call.need(Role::Tenant, "erase a user")?;
        validate::id_or_new(&mut request_id)?;
        let owner = call.owner(key)?;
        // The record outlives the erasure, so it does not name the user.
        let audit = call.record("user.erase", "", &user_digest(&owner.tenant, &owner.key), "")?;
        let api = self.clone();
        finish(audit, async move { api.erase_owner(&owner, &request_id).await }).await?;
        Ok(Response::new(EraseUserResponse {}))
    }

    async fn list_erasures(&self, request: Request<ListErasuresRequest>) -> Reply<ListErasuresResponse> {
        let (call, ListErasuresRequest { page_size, after }) = self.begin(request)?;
        let user = call.only_key().map(|key| call.owner(key)).transpose()?;
        let filter = match &user {
            Some(user) => ErasureFilter::User(user),
            None if call.role() == Role::Admin => ErasureFilter::All,
            None => ErasureFilter::Tenant { id: &call.tenant.id, name: &call.tenant.name },
        };
        // A page fetches one more than it returns.
        let count = Page::new(page_size, "")?.to_fetch() - 1;
        let erasures = call.sandboxes.store.erasures(filter, after, count).await?;
        Ok(Response::new(ListErasuresResponse { erasures }))
    }

    async fn recover(&self, request: Request<RecoverRequest>) -> Reply<RecoverResponse> {
        let (call, RecoverRequest { dry_run }) = self.begin(request)?;
        call.need(Role::Admin, "recover workspaces")?;
        let (audit, snapshots) =
            (call.record("recover", "", "", if dry_run { "dry run" } else { "" })?, self.snapshots.clone());
        let recover = async move {
            let mut reply = call.sandboxes.recover(dry_run).await?;
            reply.found.extend(snapshots.recover(&call.sandboxes.access, dry_run).await?);
            Ok(reply)
        };
        finish(audit, recover).await.map(Response::new)
    }
}

impl Call {
    fn is_own_key_token(&self, token: &store::Token) -> bool {
        token.role == Role::Key && token.tenant == self.tenant.id
    }

    /// A tenant's token cannot make its equal, so revoking it leaves its holder no more than keys.
    fn manages(&self, token: &store::Token) -> bool {
        self.role() == Role::Admin || self.is_own_key_token(token)
    }

    fn new_token(&self, request: CreateTokenRequest, secret: &str) -> Result<store::Token, Status> {
        let CreateTokenRequest { role, key, mut template, name, expires_after, .. } = request;
        let role = match Role::try_from(role)
            .map_err(|_| validate::invalid("this service does not know that `role`"))?
        {
            Role::Unspecified if key.is_empty() => Role::Tenant,
            Role::Unspecified => Role::Key,
            role => role,
        };
        if role == Role::Key {
            if template.is_empty() {
                template = DEFAULT_TEMPLATE.into();
            }
            validate::key(&key).and(self.sandboxes.template(&template))?;
        } else if !key.is_empty() || !template.is_empty() {
            return Err(validate::invalid(
                "only a key's token has a key or a template; give a key and no other role, or neither",
            ));
        }
        validate::note(&name)?;
        let created_at = store::stored_now();
        Ok(store::Token {
            id: format!("{:.12}{}", new_id(), &new_id()[..4]),
            hash: hash(secret),
            tenant: self.tenant.id.clone(),
            role,
            key,
            template,
            name,
            created_at,
            created_by: self.grant.token().id.clone(),
            expires_at: validate::duration("time to expire after", expires_after)?
                .map(|after| created_at + after),
            revoked: false,
        })
    }

    fn managed_grant(&self, id: &str) -> Result<Arc<Grant>, Status> {
        self.need(Role::Tenant, "end tokens")?;
        let found =
            self.sandboxes.access.grant_by_id(id).filter(|grant| self.manages(&grant.token().clone()));
        // The id is not repeated, as it may be a secret that was given by mistake.
        found.ok_or_else(|| {
            CallError::new(
                Reason::TokenNotFound,
                "no token that you may manage has that id; `berth token ls` lists the ids",
            )
        })
    }

    async fn end_token(self, id: &str, at: SystemTime, revoked: bool) -> Result<Token, Status> {
        let grant = self.managed_grant(id)?;
        let token = self.describe_token(&grant.token().clone());
        let action = if revoked { "token.revoke" } else { "token.expire" };
        let audit = self.record(action, &token.key, id, &summary(token.role(), &token.tenant))?;
        let end = async move {
            let ended = self.sandboxes.access.end_token(&grant, at, revoked).await?;
            Ok(self.describe_token(&ended))
        };
        finish(audit, end).await
    }

    fn describe_token(&self, token: &store::Token) -> Token {
        let store::Token { id, role, key, template, name, created_by, revoked, .. } = token.clone();
        let (tenant, role) = (self.sandboxes.access.name_of(&token.tenant), role.into());
        let (created_at, expires_at) = (Some(token.created_at.into()), token.expires_at.map(Into::into));
        Token { id, tenant, role, key, template, name, created_at, created_by, expires_at, revoked }
    }
}

fn summary(role: Role, tenant: &str) -> String {
    format!("role {}, in tenant {tenant}", role.label())
}
