//! Finds out who is calling. The sandbox service is the one authority on tokens, and is asked at each call.

use std::sync::Arc;

use berth_client::Role;
use berth_proto::{limits, v1::Reason};
use tonic::metadata::MetadataMap;

use super::{Core, Record, ServiceError, ServiceResult};

#[derive(Clone)]
pub(crate) struct Caller {
    /// The tenant's id.
    pub(super) tenant: String,
    pub(super) tenant_name: Option<String>,
    /// The one user that the token is for. With `None`, the caller may act for every user of the tenant.
    pub(super) user: Option<String>,
    pub(super) template: Option<String>,
    /// The sequence number of the tenant's last erasure when the caller's token was checked.
    pub(super) last_erasure: u64,
    pub(super) is_admin: bool,
    /// The id of the token. It is `None` when the service itself acts for a running thread.
    pub(super) token_id: Option<String>,
}

/// What the service knows of its own token.
pub(super) struct OwnToken {
    /// The id of the one tenant that it serves, unless the token is an admin's.
    pub(super) only_tenant: Option<String>,
}

impl Caller {
    pub(super) fn owner_of(record: &Record) -> Self {
        let Record { tenant, tenant_name, user, token_template: template, .. } = record.clone();
        // An erasure of this user stops the run, and then looks again for tasks that it has started.
        Self {
            tenant,
            tenant_name,
            user: Some(user),
            template,
            last_erasure: u64::MAX,
            is_admin: false,
            token_id: None,
        }
    }

    /// Whether the token is a tenant's or an admin's, and not one user's.
    pub(super) fn is_application(&self) -> bool {
        self.user.is_none()
    }

    pub(super) fn require_application(&self, action: &str) -> ServiceResult<()> {
        if self.is_application() {
            return Ok(());
        }
        Err(ServiceError::new(
            Reason::Forbidden,
            format!("a user's token may not {action}; use a tenant's token"),
        ))
    }

    pub(super) fn sees(&self, record: &Record) -> bool {
        let is_theirs = self.user.as_ref().is_none_or(|user| *user == record.user);
        self.tenant == record.tenant && is_theirs && !record.lifecycle.is_hidden()
    }

    /// Returns the user that a request is about: the one that it names, or else the caller's own.
    pub(super) fn user(&self, named: String) -> ServiceResult<Option<String>> {
        match &self.user {
            own if named.is_empty() => Ok(own.clone()),
            Some(own) if *own != named => Err(ServiceError::new(
                Reason::Forbidden,
                "this token is one user's, and cannot act for another; use a tenant's token",
            )),
            _ if named.len() > limits::KEY_BYTES || named.contains('\0') => Err(ServiceError::new(
                Reason::InvalidKey,
                format!("a user's name has up to {} bytes, and no NUL", limits::KEY_BYTES),
            )),
            _ => Ok(Some(named)),
        }
    }
}

impl Core {
    pub(super) async fn authenticate(self: &Arc<Self>, headers: &MetadataMap) -> ServiceResult<Caller> {
        let header =
            |name| headers.get(name).and_then(|value| value.to_str().ok()).filter(|text| !text.is_empty());
        let secret =
            header("authorization").and_then(|value| value.strip_prefix("Bearer ")).ok_or_else(|| {
                ServiceError::new(
                    Reason::Unauthenticated,
                    "the call has no token; send one of the sandbox service's",
                )
            })?;
        let mut client = self.sandboxes.with_token(secret)?;
        if let Some(id) = header("berth-tenant-id") {
            client = client.in_tenant_with_id(id)?;
        } else if let Some(name) = header("berth-tenant") {
            client = client.in_tenant(name)?;
        }
        let identity = client.identify().await?;
        let token = identity.token;
        let tenant = identity.tenant_id;
        let is_known = matches!(token.role, Role::Admin | Role::Tenant) || token.key.is_some();
        if !is_known || self.own_token().await?.only_tenant.as_ref().is_some_and(|own| *own != tenant) {
            return Err(ServiceError::new(Reason::Forbidden, "this agent service is for another tenant"));
        }
        let last_erasure = self.catch_up(&tenant, identity.last_erasure).await?;
        let tenant_name = Some(identity.tenant_name);
        Ok(Caller {
            tenant,
            tenant_name,
            user: token.key,
            template: token.template,
            last_erasure,
            is_admin: token.role == Role::Admin,
            token_id: Some(token.id),
        })
    }

    /// Identifies the service's own token, once. Every call, run and erasure waits for this, so it also
    /// finishes an upgrade of the database.
    pub(super) async fn own_token(&self) -> ServiceResult<&OwnToken> {
        // The callers of an outage do not wait for each other's attempts to reach the sandbox service.
        if let Some(own) = self.own.get() {
            return Ok(own);
        }
        let identity = self.sandboxes.identify().await.map_err(|error| {
            let is_refused = error.kind() == berth_client::ErrorKind::Unauthenticated;
            let message = "the agent service's own token is refused; the operator must give it another";
            if is_refused { ServiceError::new(Reason::Internal, message) } else { error.into() }
        })?;
        if identity.tenant_id.is_empty() {
            let message =
                "the sandbox service is older than this agent service; the operator must upgrade it";
            return Err(ServiceError::new(Reason::Unsupported, message));
        }
        let is_admin = identity.token.role == Role::Admin;
        let finishing = || async {
            self.move_names_to_ids(is_admin).await?;
            Ok(OwnToken { only_tenant: (!is_admin).then_some(identity.tenant_id) })
        };
        self.own.get_or_try_init(finishing).await
    }
}
