//! What a front door needs whose callers name a sandbox by its id, and hold credentials that are derived from a token.

use berth_proto::v1::{Sandbox, SandboxRef};
use http::{Request, Response};

use super::{Call, CallResult, Caller, Service};
use crate::{RequestBody, domain::Rule, egress::relay::Body};

impl Service {
    /// Returns a signature that only this service and its replicas can make.
    pub(crate) fn sign(&self, statement: &str) -> String {
        self.egress.keys.sign(statement)
    }

    /// Returns the caller who holds the token with this id, unless that token has ended. An id is no secret, so the
    /// front door must have other proof.
    pub(crate) fn caller_with_id(&self, token_id: &str) -> Option<Caller> {
        let grant = self.access.grant_by_id(token_id).filter(|grant| self.access.check(grant).is_ok())?;
        Some(Caller { tenant: self.access.acting_tenant(&grant, None, None).ok()?, grant })
    }

    /// Returns the id of each sandbox that has this label, with the label's value. With an id, it looks at that one.
    pub(crate) async fn labelled(
        &self,
        label: &str,
        sandbox_id: Option<&str>,
    ) -> CallResult<Vec<(String, String)>> {
        Ok(match sandbox_id {
            Some(id) => {
                let found = self.store.find_by_id(id).await?;
                Vec::from_iter(found.and_then(|mut record| Some((record.id, record.labels.remove(label)?))))
            }
            None => self.store.label_values(label).await?,
        })
    }

    /// Returns the hosts that a template allows. It fails if there is no such template.
    pub(crate) fn allowed_hosts(&self, template: &str) -> CallResult<Vec<Rule>> {
        Ok(self.sandboxes.template(template)?.allow.clone())
    }
}

impl Call {
    /// Describes the sandbox with this id, if the caller may reach it.
    pub(crate) async fn sandbox_with_id(self, id: &str) -> CallResult<Option<Sandbox>> {
        if !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Ok(None);
        }
        let found = self.service.store.find_by_id(id).await?;
        let found = found.filter(|record| record.owner.tenant == self.tenant.id);
        let found = found.filter(|record| self.only_key().is_none_or(|key| key == record.owner.key));
        Ok(found.map(|record| self.describe(&record)))
    }

    /// Records that a new sandbox's ports are open to anyone.
    pub(crate) fn record_public_ports(self, sandbox: &Sandbox) -> CallResult<()> {
        self.begin_audit("port.publish", &sandbox.key, &sandbox.id, "")?.end_with(Ok(()))
    }

    /// Passes an HTTP request to a port of the sandbox, as a preview URL with this origin would.
    pub(crate) async fn pass_to_port(
        self,
        sandbox: Option<SandboxRef>,
        port: u16,
        request: Request<RequestBody>,
        origin: &str,
    ) -> CallResult<Response<Body>> {
        let (target, grant) = (self.target(sandbox)?, self.grant.clone());
        let token_ended = async move { drop(grant.ended().await) };
        self.service.previews.pass_on(request, (target, port), origin, token_ended).await
    }
}
