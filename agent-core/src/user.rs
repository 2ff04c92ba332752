//! The person on whose behalf a run works.

/// The owner of the running thread. An [`AgentService`](crate::AgentService) puts it in each run's
/// [context](crate::Context::get).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct User {
    /// The tenant's name. Once the tenant is removed, a new one can have the same name.
    pub tenant: String,
    /// The tenant's id, which is never reused. Two tenants can have users of one name, so keep a user's
    /// data under this and `name`.
    pub tenant_id: String,
    /// The user's name, which is the key of their sandbox.
    pub name: String,
}

impl User {
    /// A user of a tenant whose id is its name.
    pub fn new(tenant: impl Into<String>, name: impl Into<String>) -> Self {
        let tenant = tenant.into();
        Self { tenant_id: tenant.clone(), tenant, name: name.into() }
    }
}
