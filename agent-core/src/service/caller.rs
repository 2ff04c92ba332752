//! Who is asking. The sandbox service is the one authority on tokens, and is asked at each call.

use berth_client::Role;
use berth_proto::{limits, v1::Reason};
use tonic::metadata::MetadataMap;

use super::{Answer, Core, Record, Refusal};

/// The owner of the running thread. An [`AgentService`](crate::AgentService) puts it in each run's
/// [context](crate::Context::get).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct User {
    /// Two tenants can have users of one name, so a namespace needs both.
    pub tenant: String,
    /// The user's name, which is the key of their sandbox.
    pub name: String,
}

impl User {
    /// A user with these fields.
    pub fn new(tenant: impl Into<String>, name: impl Into<String>) -> Self {
        Self { tenant: tenant.into(), name: name.into() }
    }
}

#[derive(Clone)]
pub(crate) struct Caller {
    pub(super) tenant: String,
    /// `None` may act for every user of the tenant.
    pub(super) user: Option<String>,
    pub(super) template: Option<String>,
}

impl Caller {
    pub(super) fn owner_of(record: &Record) -> Self {
        let Record { tenant, user, token_template: template, .. } = record.clone();
        Self { tenant, user: Some(user), template }
    }

    pub(super) fn sees(&self, record: &Record) -> bool {
        self.tenant == record.tenant && self.user.as_ref().is_none_or(|user| *user == record.user)
    }

    /// The user that a request means, if it means one.
    pub(super) fn user(&self, named: String) -> Answer<Option<String>> {
        match &self.user {
            own if named.is_empty() => Ok(own.clone()),
            Some(own) if *own != named => Err(Refusal::new(
                Reason::Forbidden,
                "this token is one user's, and cannot act for another; use a tenant's token",
            )),
            _ if named.len() > limits::KEY_BYTES || named.contains('\0') => Err(Refusal::new(
                Reason::InvalidKey,
                format!("a user's name has up to {} bytes, and no NUL", limits::KEY_BYTES),
            )),
            _ => Ok(Some(named)),
        }
    }
}

impl Core {
    pub(super) async fn authenticate(&self, headers: &MetadataMap) -> Answer<Caller> {
        let header =
            |name| headers.get(name).and_then(|value| value.to_str().ok()).filter(|text| !text.is_empty());
        let secret =
            header("authorization").and_then(|value| value.strip_prefix("Bearer ")).ok_or_else(|| {
                Refusal::new(
                    Reason::Unauthenticated,
                    "the call has no token; send one of the sandbox service's",
                )
            })?;
        let (mut client, named) = (self.sandboxes.with_token(secret)?, header("berth-tenant"));
        if let Some(tenant) = named {
            client = client.in_tenant(tenant)?;
        }
        let token = client.who_am_i().await?;
        let tenant = named.filter(|_| token.role == Role::Admin).map_or(token.tenant, String::from);
        let own = self.own_token.get_or_try_init(|| self.sandboxes.who_am_i()).await.map_err(|error| {
            let is_refused = error.kind() == berth_client::ErrorKind::Unauthenticated;
            let message = "the agent service's own token is refused; the operator must give it another";
            if is_refused { Refusal::new(Reason::Internal, message) } else { error.into() }
        })?;
        let is_known = matches!(token.role, Role::Admin | Role::Tenant) || token.key.is_some();
        if !is_known || (own.role != Role::Admin && own.tenant != tenant) {
            return Err(Refusal::new(Reason::Forbidden, "this agent service is for another tenant"));
        }
        Ok(Caller { tenant, user: token.key, template: token.template })
    }
}
