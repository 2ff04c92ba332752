//! Tokens, tenants and recovery.

use std::time::{Duration, SystemTime};

use berth_proto::v1;

use crate::{
    Client, Error, Result,
    connection::{call, list_all, new_id},
    wire::{required_time, system_time, unless_empty, wire_duration, wire_enum},
};

impl Client {
    /// Describes this client's own token.
    pub async fn who_am_i(&self) -> Result<Token> {
        Ok(self.identify().await?.token)
    }

    /// Works like [`Self::who_am_i`], and also describes the tenant that this client acts in.
    pub async fn identify(&self) -> Result<Identity> {
        let reply = call!(self.connection, admin.who_am_i(v1::WhoAmIRequest {}))?;
        let v1::WhoAmIResponse { token, tenant_id, tenant_name, last_erasure } = reply;
        Ok(Identity { token: Token::of(token)?, tenant_id, tenant_name, last_erasure })
    }

    /// Makes a token, and its tenant if need be. Returns it with its secret, which is not shown again.
    ///
    /// If the first reply is lost, a second token is made, and nobody has the secret of the first.
    pub async fn create_token(&self, token: NewToken) -> Result<(Token, String)> {
        let reply = call!(self.connection, admin.create_token(token.0))?;
        Ok((Token::of(reply.token)?, reply.secret))
    }

    /// Returns the tokens that this client may manage: one tenant's, or all.
    pub async fn tokens(&self, tenant: Option<&str>) -> Result<Vec<Token>> {
        let request =
            v1::ListTokensRequest { tenant: tenant.unwrap_or_default().into(), ..Default::default() };
        list_all!(self.connection, admin.list_tokens(request).tokens).map(Some).map(Token::of).collect()
    }

    /// Makes a token expire `after` from now, unless it would expire sooner.
    pub async fn expire_token(&self, id: &str, after: Duration) -> Result<Token> {
        let request = v1::ExpireTokenRequest { token_id: id.into(), after: Some(wire_duration(after)) };
        Token::of(call!(self.connection, admin.expire_token(request))?.token)
    }

    /// Revokes a token now, which also ends its open calls and streams.
    pub async fn revoke_token(&self, id: &str) -> Result<Token> {
        let request = v1::RevokeTokenRequest { token_id: id.into() };
        let reply = call!(self.connection, admin.revoke_token(request))?;
        Token::of(reply.token)
    }

    /// Changes a tenant's quota, and makes the tenant if need be.
    pub async fn set_quota(&self, tenant: &str, change: QuotaChange) -> Result<Tenant> {
        let request = v1::SetQuotaRequest { tenant: tenant.into(), ..change.0 };
        Tenant::of(call!(self.connection, admin.set_quota(request))?.tenant)
    }

    /// Returns every tenant, in the order of their names.
    pub async fn tenants(&self) -> Result<Vec<Tenant>> {
        let request = v1::ListTenantsRequest::default();
        let tenants = list_all!(self.connection, admin.list_tenants(request).tenants);
        tenants.map(|tenant| Tenant::of(Some(tenant))).collect()
    }

    /// Removes a tenant that has no sandbox, and erases its data in this service and in every agent service.
    pub async fn delete_tenant(&self, name: &str) -> Result<()> {
        let request = v1::DeleteTenantRequest { tenant: name.into(), force: false };
        call!(self.connection, admin.delete_tenant(request)).map(drop)
    }

    /// Works like [`Self::delete_tenant`], and destroys the tenant's sandboxes too.
    pub async fn force_delete_tenant(&self, name: &str) -> Result<()> {
        let request = v1::DeleteTenantRequest { tenant: name.into(), force: true };
        call!(self.connection, admin.delete_tenant(request)).map(drop)
    }

    /// Erases a user: the key's sandbox, snapshots, secrets and tokens and, in every agent service, the
    /// user's threads and memory.
    pub async fn erase_user(&self, key: &str) -> Result<()> {
        let request = v1::EraseUserRequest { key: key.into(), request_id: new_id() };
        call!(self.connection, admin.erase_user(request)).map(drop)
    }

    /// Returns the next page of erasures after the one with this sequence number, oldest first. It is empty
    /// at the end.
    pub async fn erasures(&self, after: u64) -> Result<Vec<Erasure>> {
        let request = v1::ListErasuresRequest { page_size: 1000, after };
        let page = call!(self.connection, admin.list_erasures(request))?.erasures;
        let erasures = page.into_iter().map(|erasure| Erasure {
            sequence: erasure.sequence,
            tenant_id: erasure.tenant_id,
            user_digest: unless_empty(erasure.user_digest),
        });
        Ok(erasures.collect())
    }

    /// Gives workspaces and snapshots that the service's database does not know back to their owners.
    pub async fn recover(&self, dry_run: bool) -> Result<Recovery> {
        let reply = call!(self.connection, admin.recover(v1::RecoverRequest { dry_run }))?;
        let found = reply.found.into_iter().map(|found| Recovered {
            unit: unless_empty(found.unit),
            snapshot_id: unless_empty(found.snapshot_id),
            tenant: found.tenant,
            key: found.key,
            recovered_key: found.recovered_key,
            problem: unless_empty(found.problem),
        });
        Ok(Recovery { found: found.collect(), other_instances: reply.other_instances })
    }
}

wire_enum! {
    /// What a token may do.
    Role {
        /// The token may do anything, in any tenant.
        Admin,
        /// The token may do anything within one tenant.
        Tenant,
        /// The token may use one key's sandbox and snapshots.
        Key,
    }
}

/// A token to make. By default it has the tenant's role, in the caller's tenant, and never expires.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct NewToken(v1::CreateTokenRequest);

impl NewToken {
    /// Starts from the defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the tenant that it acts in.
    pub fn tenant(mut self, name: impl Into<String>) -> Self {
        self.0.tenant = name.into();
        self
    }

    /// Gives the token the admin role.
    pub fn admin(mut self) -> Self {
        self.0.role = v1::Role::Admin.into();
        self
    }

    /// Narrows it to one key. An empty key is an error, and never gives a wider token.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.0.role = v1::Role::Key.into();
        self.0.key = key.into();
        self
    }

    /// Sets the one template from which a key's token may make its sandbox. The default is "default".
    pub fn template(mut self, name: impl Into<String>) -> Self {
        self.0.template = name.into();
        self
    }

    /// Sets a name for the token, which is only a note for people.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.0.name = name.into();
        self
    }

    /// Sets how long it lasts.
    pub fn expires_after(mut self, duration: Duration) -> Self {
        self.0.expires_after = Some(wire_duration(duration));
        self
    }
}

/// A token, without its secret.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// The id that identifies the token in calls and in the audit log.
    pub id: String,
    /// The tenant that it acts in.
    pub tenant: String,
    /// What it may do.
    pub role: Role,
    /// The key that it is narrowed to.
    pub key: Option<String>,
    /// The template that it is narrowed to.
    pub template: Option<String>,
    /// The name that the token's creator gave it.
    pub name: String,
    /// When it was made.
    pub created_at: SystemTime,
    /// The id of the token that made it.
    pub created_by: Option<String>,
    /// When it stops, or stopped, being accepted.
    pub expires_at: Option<SystemTime>,
    /// Whether it was revoked.
    pub revoked: bool,
}

impl Token {
    fn of(token: Option<v1::Token>) -> Result<Self> {
        let token = token.ok_or_else(|| Error::malformed("token"))?;
        Ok(Self {
            role: Role::from_wire(token.role()),
            id: token.id,
            tenant: token.tenant,
            key: unless_empty(token.key),
            template: unless_empty(token.template),
            name: token.name,
            created_at: required_time(token.created_at),
            created_by: unless_empty(token.created_by),
            expires_at: system_time(token.expires_at),
            revoked: token.revoked,
        })
    }
}

/// Who a client is to the service.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Identity {
    /// Its token.
    pub token: Token,
    /// The id of the tenant that it acts in, which for an admin can differ from the token's.
    pub tenant_id: String,
    /// The name of that tenant.
    pub tenant_name: String,
    /// The sequence number of the latest erasure of a user of that tenant, or 0 if there has been none.
    pub last_erasure: u64,
}

/// The record that a tenant or a user was erased.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Erasure {
    /// This is greater than that of every earlier erasure. It is the time in microseconds since 1970, made
    /// unique.
    pub sequence: u64,
    /// The tenant's id.
    pub tenant_id: String,
    user_digest: Option<String>,
}

impl Erasure {
    /// Whether the tenant was erased with all its users.
    pub fn is_whole_tenant(&self) -> bool {
        self.user_digest.is_none()
    }

    /// Whether it erased this user of its tenant. The record holds a hash, and not the user's key.
    pub fn covers(&self, key: &str) -> bool {
        self.user_digest
            .as_ref()
            .is_none_or(|digest| *digest == berth_proto::user_digest(&self.tenant_id, key))
    }
}

/// A customer or team, whose sandboxes no other can see.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tenant {
    /// An opaque id, which is never reused.
    pub id: String,
    /// Its name.
    pub name: String,
    /// What it may use.
    pub quota: Quota,
    /// When it was made.
    pub created_at: SystemTime,
}

impl Tenant {
    pub(crate) fn of(tenant: Option<v1::Tenant>) -> Result<Self> {
        let v1::Tenant { id, name, quota, created_at } = tenant.ok_or_else(|| Error::malformed("tenant"))?;
        let v1::Quota { sandboxes, memory_bytes, cpus, commands, snapshot_bytes, requests_per_second } =
            quota.unwrap_or_default();
        let quota = Quota { sandboxes, memory_bytes, cpus, commands, snapshot_bytes, requests_per_second };
        Ok(Self { id, name, quota, created_at: required_time(created_at) })
    }
}

/// What a tenant may use. `None` is no limit. [`QuotaField`] says what each field counts.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Quota {
    pub sandboxes: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub cpus: Option<f64>,
    pub commands: Option<u64>,
    pub snapshot_bytes: Option<u64>,
    pub requests_per_second: Option<f64>,
}

/// One part of a quota.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QuotaField {
    /// The number of sandboxes, in any state.
    Sandboxes,
    /// The sum of the memory limits of running and paused sandboxes.
    MemoryBytes,
    /// The sum of the processor limits of running and paused sandboxes, in cores.
    Cpus,
    /// The number of commands that run at once.
    Commands,
    /// The total size of all snapshots.
    SnapshotBytes,
    /// The number of calls in each second.
    RequestsPerSecond,
}

impl QuotaField {
    fn name(self) -> String {
        let name = match self {
            Self::Sandboxes => "sandboxes",
            Self::MemoryBytes => "memory_bytes",
            Self::Cpus => "cpus",
            Self::Commands => "commands",
            Self::SnapshotBytes => "snapshot_bytes",
            Self::RequestsPerSecond => "requests_per_second",
        };
        name.into()
    }
}

/// A change to a quota. Fields that it does not name stay as they are.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct QuotaChange(v1::SetQuotaRequest);

impl QuotaChange {
    /// Makes an empty change.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a limit. Counts and sizes are rounded down.
    pub fn limit(mut self, field: QuotaField, amount: f64) -> Self {
        let quota = self.0.quota.get_or_insert_default();
        match field {
            QuotaField::Sandboxes => quota.sandboxes = Some(amount as u64),
            QuotaField::MemoryBytes => quota.memory_bytes = Some(amount as u64),
            QuotaField::Cpus => quota.cpus = Some(amount),
            QuotaField::Commands => quota.commands = Some(amount as u64),
            QuotaField::SnapshotBytes => quota.snapshot_bytes = Some(amount as u64),
            QuotaField::RequestsPerSecond => quota.requests_per_second = Some(amount),
        }
        self
    }

    /// Lifts a limit, whatever the service's config says.
    pub fn unlimited(mut self, field: QuotaField) -> Self {
        self.0.unlimited.push(field.name());
        self
    }

    /// Makes a field follow the service's config again.
    pub fn reset(mut self, field: QuotaField) -> Self {
        self.0.reset.push(field.name());
        self
    }
}

/// What [`Client::recover`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recovery {
    /// The workspaces and snapshots that were found.
    pub found: Vec<Recovered>,
    /// Other values of `instance` that have workspaces on the engine.
    pub other_instances: Vec<String>,
}

/// A workspace or snapshot that the database did not know.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recovered {
    /// For a workspace, the name that its container and volumes share.
    pub unit: Option<String>,
    /// For a snapshot, its id.
    pub snapshot_id: Option<String>,
    /// The tenant of its owner. It is empty if that is not known.
    pub tenant: String,
    /// Its owner's key.
    pub key: String,
    /// The key that it has now. This differs from `key` if that key has got another sandbox meanwhile.
    pub recovered_key: String,
    /// Why it was left as it is, if it was.
    pub problem: Option<String>,
}
