//! `berth.v1.SandboxService`.

use std::time::Duration;

use berth_proto::v1::{*, sandbox_service_server::SandboxService};
use futures_util::future::join_all;
use tonic::{Request, Response, Status};

use super::{Api, Reply, call::Call, page::Page};
use crate::{config::DEFAULT_TEMPLATE, domain::{Record, validate}, lifecycle::{Change, Target, Use, Wish}};

const LONGEST_KEEP_AWAKE: Duration = Duration::from_hours(24);

#[tonic::async_trait]
impl SandboxService for Api {
    async fn acquire(&self, request: Request<AcquireRequest>) -> Reply<AcquireResponse> {
        let (call, request) = self.begin(request)?;
        let owner = call.owner(request.key)?;
        validate::env(&request.env).and(validate::labels(&request.labels))?;
        if !request.labels.is_empty() {
            call.need(Role::Tenant, "set labels")?;
        }
        let seed = match request.snapshot_id.as_str() {
            "" => None,
            id => Some(self.seed(&call, id)),
        };
        let (insists, template) =
            (!request.template.is_empty(), call.template_for(&owner.key, request.template)?);
        let entry = call.entry("sandbox.create", &owner.key, &request.snapshot_id, format!("{template:.63}"));
        let wish = Wish {
            insists,
            template,
            audit: Some((call.audit.clone(), entry)),
            env: request.env,
            allow: validate::allow(request.allow)?,
            may_widen: call.role() != Role::Key,
            labels: request.labels,
            limits: request.limits.unwrap_or_default().into(),
            lifetime: validate::duration("lifetime", request.lifetime)?,
            abandon_after: validate::duration("time to abandon after", request.abandon_after)?,
            seed,
            fork_id: None,
        };
        let (record, created) = call.sandboxes.acquire(owner, wish).await?;
        Ok(Response::new(AcquireResponse { sandbox: Some(call.describe(&record)), created }))
    }

    async fn get(&self, request: Request<GetRequest>) -> Reply<GetResponse> {
        let (call, request) = self.begin(request)?;
        let record = call.sandboxes.get(&call.target(request.sandbox)?).await?;
        Ok(Response::new(GetResponse { sandbox: Some(call.describe(&record)) }))
    }

    async fn list(&self, request: Request<ListRequest>) -> Reply<ListResponse> {
        let (call, ListRequest { page_size, page_token, labels }) = self.begin(request)?;
        let (page, store) = (Page::new(page_size, &page_token)?, &call.sandboxes.store);
        validate::labels(&labels)?;
        let records = match call.only_key() {
            None => store.list(&call.tenant.id, page.after, &labels, page.to_fetch()).await?,
            Some(key) => {
                let has_labels = |record: &Record| {
                    labels.iter().all(|(name, value)| record.labels.get(name) == Some(value))
                };
                Vec::from_iter(store.find(&call.owner(key)?).await?.filter(has_labels))
            }
        };
        let (sandboxes, next_page_token) =
            page.cut(&records, |record| record.owner.key.clone(), |record| call.describe(record));
        Ok(Response::new(ListResponse { sandboxes, next_page_token }))
    }

    async fn stop(&self, request: Request<StopRequest>) -> Reply<StopResponse> {
        let (call, request) = self.begin(request)?;
        let target = call.target(request.sandbox)?;
        let audit = call.record("sandbox.stop", &target.owner.key, "", "")?;
        let record = audit.end_with(call.sandboxes.stop(target).await)?;
        Ok(Response::new(StopResponse { sandbox: Some(call.describe(&record)) }))
    }

    async fn destroy(&self, request: Request<DestroyRequest>) -> Reply<DestroyResponse> {
        let (call, request) = self.resume(request)?;
        let target = call.target(request.sandbox)?;
        let audit = call.record("sandbox.destroy", &target.owner.key, "", "")?;
        audit.end_with(call.sandboxes.destroy(target).await)?;
        Ok(Response::new(DestroyResponse {}))
    }

    async fn reset(&self, request: Request<ResetRequest>) -> Reply<ResetResponse> {
        let (call, request) = self.begin(request)?;
        let target = call.target(request.sandbox)?;
        let audit = call.record("sandbox.reset", &target.owner.key, "", "")?;
        let (record, was_lost) = audit.end_with(call.sandboxes.reset(target).await)?;
        Ok(Response::new(ResetResponse { sandbox: Some(call.describe(&record)), was_lost }))
    }

    async fn renew(&self, request: Request<RenewRequest>) -> Reply<RenewResponse> {
        let (call, request) = self.begin(request)?;
        call.need(Role::Tenant, "renew a lifetime")?;
        let (target, lifetime) =
            (call.target(request.sandbox)?, validate::duration("lifetime", request.lifetime)?);
        let detail = lifetime.map(|lifetime| humantime::format_duration(lifetime).to_string());
        let sandbox = call
            .change(target, "sandbox.renew", &detail.unwrap_or_default(), Change::Renew(lifetime))
            .await?;
        Ok(Response::new(RenewResponse { sandbox }))
    }

    async fn keep_awake(&self, request: Request<KeepAwakeRequest>) -> Reply<KeepAwakeResponse> {
        let (call, request) = self.begin(request)?;
        let (target, duration) = (call.target(request.sandbox)?, validate::delay("duration", request.duration)?);
        if duration > LONGEST_KEEP_AWAKE {
            return Err(validate::invalid(
                "a sandbox is kept awake for at most 24 hours at a time; ask again before they end",
            ));
        }
        let _awake = call.sandboxes.lease(&target, Use::Work).await?;
        let detail = humantime::format_duration(duration).to_string();
        let sandbox = call.change(target, "sandbox.keep_awake", &detail, Change::KeepAwake(duration)).await?;
        Ok(Response::new(KeepAwakeResponse { sandbox }))
    }

    async fn set_labels(&self, request: Request<SetLabelsRequest>) -> Reply<SetLabelsResponse> {
        let (call, SetLabelsRequest { sandbox, labels, remove }) = self.begin(request)?;
        call.need(Role::Tenant, "set labels")?;
        validate::labels(&labels)?;
        let names = remove.iter().chain(labels.keys()).map(String::as_str).collect::<Vec<_>>().join(" ");
        let sandbox = call
            .change(call.target(sandbox)?, "sandbox.label", &names, Change::Labels { set: labels, remove })
            .await?;
        Ok(Response::new(SetLabelsResponse { sandbox }))
    }

    async fn list_templates(&self, request: Request<ListTemplatesRequest>) -> Reply<ListTemplatesResponse> {
        let (call, _) = self.begin(request)?;
        let sandboxes = &call.sandboxes;
        let offered = sandboxes.config.templates.iter();
        let offered =
            offered.filter(|(name, _)| call.role() != Role::Key || **name == call.grant.token().template);
        let templates = offered.map(async |(name, template)| Template {
            name: name.clone(),
            problem: sandboxes
                .runtime
                .check(template)
                .await
                .err()
                .map(|problem| problem.to_string())
                .unwrap_or_default(),
            image: template.image.clone(),
            limits: Some(template.limits().into()),
            disk_limit: sandboxes.runtime.disk_limit(template).into(),
            warm: template.warm,
            warm_ready: sandboxes.pool.ready(name) as u32,
            root: template.root,
            pauses: template.pause_after.is_some() && sandboxes.runtime.can_pause(),
            process_limit: sandboxes.runtime.process_limit().into(),
            allow: template.allow.iter().map(ToString::to_string).collect(),
        });
        Ok(Response::new(ListTemplatesResponse { templates: join_all(templates).await }))
    }
}

impl Call {
    /// The template for a new sandbox.
    fn template_for(&self, key: &str, asked: String) -> Result<String, Status> {
        if self.role() != Role::Key {
            return Ok(if asked.is_empty() { DEFAULT_TEMPLATE.into() } else { asked });
        }
        let own = self.grant.token().template.clone();
        if asked.is_empty() || asked == own {
            return Ok(own);
        }
        Err(self.forbid(key, &format!("use any template but {own:?}"), "a tenant's"))
    }

    pub(super) async fn change(
        &self,
        target: Target,
        action: &str,
        detail: &str,
        change: Change,
    ) -> Result<Option<Sandbox>, Status> {
        let audit = self.record(action, &target.owner.key, "", detail)?;
        Ok(Some(self.describe(&audit.end_with(self.sandboxes.change(target, change).await)?)))
    }

    pub(super) fn describe(&self, record: &Record) -> Sandbox {
        let details = &record.details;
        Sandbox {
            key: record.owner.key.clone(),
            id: record.id.clone(),
            state: record.state.public().into(),
            template: details.template.clone(),
            created_at: details.created_at.map(Into::into),
            tenant: self.tenant.name.clone(),
            labels: record.labels.clone(),
            limits: Some(details.limits.into()),
            disk_limit: if details.hard_disk { DiskLimit::Hard } else { DiskLimit::Watched }.into(),
            expires_at: details.expires_at.map(Into::into),
            starts: details.starts,
            stopped_at: details.stopped_at.map(Into::into),
            stop_cause: details.stop_cause,
            stop_detail: details.stop_detail.clone(),
            unit: record.unit.clone(),
            storage_lost: details.storage_lost,
            allow: details
                .allow
                .as_ref()
                .map(|rules| AllowList { hosts: rules.iter().map(ToString::to_string).collect() }),
        }
    }
}
