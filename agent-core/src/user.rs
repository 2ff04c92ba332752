//! The person on whose behalf a run works, and what its caller has said about it.

use serde_json::{Map, Value};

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

/// What the caller of a run has given for its tools. An [`AgentService`](crate::AgentService) puts it in each run's
/// [context](crate::Context::get). The model neither sees nor changes it.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct CallerContext {
    /// What the application has set. A tool can trust it.
    pub application: Map<String, Value>,
    /// What the user has sent with a token of their own. They can put anything here.
    pub user: Map<String, Value>,
}

impl CallerContext {
    /// A context that the application has set.
    pub fn new(application: Map<String, Value>) -> Self {
        Self { application, user: Map::new() }
    }
}
