//! Calls on tokens, tenants and quotas, and those that erase or recover data.

use std::{sync::Arc, time::SystemTime};

use berth_proto::{user_digest, v1::*};

use super::{
    CallResult,
    call::{Call, run_to_completion},
    page::Page,
};
use crate::{
    access::{Grant, QuotaChange, hash},
    config::DEFAULT_TEMPLATE,
    domain::{CallError, Label, validate},
    identity::new_token,
    new_id,
    store::{self, ErasureFilter},
};

impl Call {
    pub(crate) async fn who_am_i(self) -> CallResult<WhoAmIResponse> {
        let token = Some(self.describe_token(&self.grant.token().clone()));
        let tenant_id = self.tenant.id.clone();
        let tenant_name = self.tenant.name.clone();
        let last_erasure = self.tenant.last_erasure();
        Ok(WhoAmIResponse { token, tenant_id, tenant_name, last_erasure })
    }

    pub(crate) async fn create_token(self, request: CreateTokenRequest) -> CallResult<CreateTokenResponse> {
        self.require_role(Role::Tenant, "make tokens")?;
        let secret = new_token();
        let tenant =
            if request.tenant.is_empty() { self.tenant.name.clone() } else { request.tenant.clone() };
        let mut token = self.new_token(request, &secret)?;
        if self.role() != Role::Admin && (token.role != Role::Key || tenant != self.tenant.name) {
            return Err(self.forbid("", "make any token but a key's in its own tenant", "an admin's"));
        }
        let audit = self.begin_audit("token.create", &token.key, &token.id, &summary(token.role, &tenant))?;
        let add = async move {
            if tenant != self.tenant.name {
                token.tenant = self.service.access.ensure_tenant(&tenant).await?.id.clone();
            }
            let described = self.describe_token(&token);
            self.service.access.add_token(token).await?;
            Ok(described)
        };
        let token = run_to_completion(audit, add).await?;
        Ok(CreateTokenResponse { token: Some(token), secret })
    }

    pub(crate) async fn list_tokens(self, request: ListTokensRequest) -> CallResult<ListTokensResponse> {
        let ListTokensRequest { page_size, page_token, tenant } = request;
        self.require_role(Role::Tenant, "list tokens")?;
        let page = Page::new(page_size, &page_token)?;
        let is_admin = self.role() == Role::Admin;
        let named =
            self.service.access.tenant_named(&tenant).map(|named| named.id.clone()).unwrap_or_default();
        let wanted = |token: &store::Token| {
            (is_admin || self.is_own_key_token(token)) && (tenant.is_empty() || token.tenant == named)
        };
        let found = self.service.access.tokens(page.after, page.to_fetch(), wanted);
        let (tokens, next_page_token) =
            page.cut(&found, |token| token.id.clone(), |token| self.describe_token(token));
        Ok(ListTokensResponse { tokens, next_page_token })
    }

    pub(crate) async fn expire_token(self, request: ExpireTokenRequest) -> CallResult<ExpireTokenResponse> {
        let at = SystemTime::now() + validate::delay("time to expire after", request.after)?;
        Ok(ExpireTokenResponse { token: Some(self.end_token(&request.token_id, at, false).await?) })
    }

    pub(crate) async fn revoke_token(self, request: RevokeTokenRequest) -> CallResult<RevokeTokenResponse> {
        let token = Some(self.end_token(&request.token_id, SystemTime::now(), true).await?);
        Ok(RevokeTokenResponse { token })
    }

    pub(crate) async fn set_quota(self, request: SetQuotaRequest) -> CallResult<SetQuotaResponse> {
        let SetQuotaRequest { tenant, quota, unlimited, reset } = request;
        self.require_role(Role::Admin, "change a quota")?;
        let change = QuotaChange::new(quota.unwrap_or_default(), unlimited, reset)?;
        let audit = self.begin_audit("tenant.quota", "", &tenant, &change.to_string())?;
        let tenant =
            run_to_completion(audit, async move { self.service.access.change_quota(&tenant, change).await })
                .await?;
        Ok(SetQuotaResponse { tenant: Some(tenant.describe()) })
    }

    pub(crate) async fn list_tenants(self, request: ListTenantsRequest) -> CallResult<ListTenantsResponse> {
        self.require_role(Role::Admin, "list tenants")?;
        let page = Page::new(request.page_size, &request.page_token)?;
        let found = self.service.access.tenants(page.after, page.to_fetch());
        let (tenants, next_page_token) =
            page.cut(&found, |tenant| tenant.name.clone(), |tenant| tenant.describe());
        Ok(ListTenantsResponse { tenants, next_page_token })
    }

    pub(crate) async fn delete_tenant(
        self,
        request: DeleteTenantRequest,
    ) -> CallResult<DeleteTenantResponse> {
        let DeleteTenantRequest { tenant, force } = request;
        self.require_role(Role::Admin, "remove a tenant")?;
        let audit = self.begin_audit("tenant.delete", "", &tenant, "")?;
        let service = self.service.clone();
        run_to_completion(audit, async move { service.erase_tenant(&tenant, force).await }).await?;
        Ok(DeleteTenantResponse {})
    }

    pub(crate) async fn erase_user(self, request: EraseUserRequest) -> CallResult<EraseUserResponse> {
        let EraseUserRequest { key, mut request_id } = request;
        self.require_role(Role::Tenant, "erase a user")?;
        validate::id_or_new(&mut request_id)?;
        let owner = self.owner(key)?;
        // The audit record outlives the erasure, so it holds a digest and not the user's key.
        let audit = self.begin_audit("user.erase", "", &user_digest(&owner.tenant, &owner.key), "")?;
        let service = self.service.clone();
        run_to_completion(audit, async move { service.erase_owner(&owner, &request_id).await }).await?;
        Ok(EraseUserResponse {})
    }

    pub(crate) async fn list_erasures(
        self,
        request: ListErasuresRequest,
    ) -> CallResult<ListErasuresResponse> {
        let ListErasuresRequest { page_size, after } = request;
        let user = self.only_key().map(|key| self.owner(key)).transpose()?;
        let filter = match &user {
            Some(user) => ErasureFilter::User(user),
            None if self.role() == Role::Admin => ErasureFilter::All,
            None => ErasureFilter::Tenant { id: &self.tenant.id, name: &self.tenant.name },
        };
        // This listing has no page token, so it does not need the extra item that a page fetches.
        let count = Page::new(page_size, "")?.to_fetch() - 1;
        let erasures = self.service.store.erasures(filter, after, count).await?;
        Ok(ListErasuresResponse { erasures })
    }

    pub(crate) async fn recover(self, request: RecoverRequest) -> CallResult<RecoverResponse> {
        let RecoverRequest { dry_run } = request;
        self.require_role(Role::Admin, "recover workspaces")?;
        let audit = self.begin_audit("recover", "", "", if dry_run { "dry run" } else { "" })?;
        let snapshots = self.service.snapshots.clone();
        let recover = async move {
            let mut reply = self.service.sandboxes.recover(dry_run).await?;
            reply.found.extend(snapshots.recover(&self.service.access, dry_run).await?);
            Ok(reply)
        };
        run_to_completion(audit, recover).await
    }
}

impl Call {
    fn is_own_key_token(&self, token: &store::Token) -> bool {
        token.role == Role::Key && token.tenant == self.tenant.id
    }

    /// Whether the caller may end this token. A tenant's token manages only keys' tokens. It cannot make
    /// another tenant's token either, so once it is revoked its holder has at most keys' tokens left.
    fn manages(&self, token: &store::Token) -> bool {
        self.role() == Role::Admin || self.is_own_key_token(token)
    }

    fn new_token(&self, request: CreateTokenRequest, secret: &str) -> Result<store::Token, CallError> {
        let CreateTokenRequest { role, key, mut template, name, expires_after, .. } = request;
        let role =
            Role::try_from(role).map_err(|_| validate::invalid("this service does not know that `role`"))?;
        let role = match role {
            Role::Unspecified if key.is_empty() => Role::Tenant,
            Role::Unspecified => Role::Key,
            role => role,
        };
        if role == Role::Key {
            if template.is_empty() {
                template = DEFAULT_TEMPLATE.into();
            }
            validate::key(&key)?;
            self.service.sandboxes.template(&template)?;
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

    fn managed_grant(&self, id: &str) -> Result<Arc<Grant>, CallError> {
        self.require_role(Role::Tenant, "end tokens")?;
        let found = self.service.access.grant_by_id(id).filter(|grant| self.manages(&grant.token().clone()));
        // The error does not quote the id, which may be a secret that was given by mistake.
        found.ok_or_else(|| {
            CallError::new(
                Reason::TokenNotFound,
                "no token that you may manage has that id; `berth token ls` lists the ids",
            )
        })
    }

    async fn end_token(self, id: &str, at: SystemTime, revoked: bool) -> Result<Token, CallError> {
        let grant = self.managed_grant(id)?;
        let token = self.describe_token(&grant.token().clone());
        let action = if revoked { "token.revoke" } else { "token.expire" };
        let audit = self.begin_audit(action, &token.key, id, &summary(token.role(), &token.tenant))?;
        let end = async move {
            let ended = self.service.access.end_token(&grant, at, revoked).await?;
            Ok(self.describe_token(&ended))
        };
        run_to_completion(audit, end).await
    }

    fn describe_token(&self, token: &store::Token) -> Token {
        let store::Token { id, role, key, template, name, created_by, revoked, .. } = token.clone();
        let tenant = self.service.access.name_of(&token.tenant);
        let role = role.into();
        let created_at = Some(token.created_at.into());
        let expires_at = token.expires_at.map(Into::into);
        Token { id, tenant, role, key, template, name, created_at, created_by, expires_at, revoked }
    }
}

fn summary(role: Role, tenant: &str) -> String {
    format!("role {}, in tenant {tenant}", role.label())
}
