//! Calls that make, find, change and remove sandboxes.

use std::time::Duration;

use berth_proto::{sandbox::WORKSPACE, v1::*};
use futures_util::{StreamExt, TryStreamExt, future::join_all, stream};

use super::{CallResult, Service, call::Call, page::Page};
use crate::{
    config::DEFAULT_TEMPLATE,
    domain::{CallError, Record, check_image_name, validate},
    lifecycle::{Change, Purpose, SandboxSpec, Target, choose_image},
    link::Replies,
};

const LONGEST_KEEP_AWAKE: Duration = Duration::from_hours(24);

impl Call {
    pub(crate) async fn acquire_sandbox(self, request: AcquireRequest) -> CallResult<AcquireResponse> {
        let owner = self.owner(request.key)?;
        validate::env(&request.env)?;
        validate::labels(&request.labels)?;
        if !request.labels.is_empty() {
            self.require_role(Role::Tenant, "set labels")?;
        }
        let files = match request.snapshot_id.as_str() {
            "" => None,
            id => Some(self.snapshot_files(id)),
        };
        let requires_template = !request.template.is_empty();
        let template = self.template_for(&owner.key, request.template)?;
        let image = Some(request.image).filter(|image| !image.is_empty());
        image.as_deref().map(check_image_name).transpose().map_err(validate::invalid)?;
        let detail = format!(
            "{template:.63}{}",
            image.as_ref().map(|image| format!(" on {image}")).unwrap_or_default()
        );
        let entry = self.audit_entry("sandbox.create", &owner.key, &request.snapshot_id, detail);
        let spec = SandboxSpec {
            requires_template,
            template,
            image,
            audit: Some((self.service.audit.clone(), entry)),
            env: request.env,
            allow: validate::allow(request.allow)?,
            may_widen: self.role() != Role::Key,
            labels: request.labels,
            limits: request.limits.unwrap_or_default().into(),
            lifetime: validate::duration("lifetime", request.lifetime)?,
            abandon_after: validate::duration("time to abandon after", request.abandon_after)?,
            e2b_user: request.e2b_user,
            files,
            fork_id: None,
        };
        let (record, created) = self.service.sandboxes.acquire(owner, spec).await?;
        Ok(AcquireResponse { sandbox: Some(self.describe(&record)), created })
    }

    pub(crate) async fn get_sandbox(self, request: GetRequest) -> CallResult<GetResponse> {
        let record = self.service.sandboxes.get(&self.target(request.sandbox)?).await?;
        Ok(GetResponse { sandbox: Some(self.describe(&record)) })
    }

    pub(crate) async fn list_sandboxes(self, request: ListRequest) -> CallResult<ListResponse> {
        let ListRequest { page_size, page_token, labels } = request;
        let page = Page::new(page_size, &page_token)?;
        let store = &self.service.store;
        validate::labels(&labels)?;
        let records = match self.only_key() {
            None => store.list(&self.tenant.id, page.after, &labels, page.to_fetch()).await?,
            Some(key) => {
                let has_labels = |record: &Record| {
                    labels.iter().all(|(name, value)| record.labels.get(name) == Some(value))
                };
                let owner = self.owner(key)?;
                let found = store.find(&owner).await?;
                Vec::from_iter(found.filter(has_labels))
            }
        };
        let (sandboxes, next_page_token) =
            page.cut(&records, |record| record.owner.key.clone(), |record| self.describe(record));
        Ok(ListResponse { sandboxes, next_page_token })
    }

    pub(crate) async fn stop_sandbox(self, request: StopRequest) -> CallResult<StopResponse> {
        let target = self.target(request.sandbox)?;
        let audit = self.begin_audit("sandbox.stop", &target.owner.key, "", "")?;
        let record = audit.end_with(self.service.sandboxes.stop(target).await)?;
        Ok(StopResponse { sandbox: Some(self.describe(&record)) })
    }

    pub(crate) async fn pause_sandbox(self, request: PauseRequest) -> CallResult<PauseResponse> {
        let target = self.target(request.sandbox)?;
        let audit = self.begin_audit("sandbox.pause", &target.owner.key, "", "")?;
        let record = audit.end_with(self.service.sandboxes.pause(target, request.end_processes).await)?;
        Ok(PauseResponse { sandbox: Some(self.describe(&record)) })
    }

    pub(crate) async fn destroy_sandbox(self, request: DestroyRequest) -> CallResult<DestroyResponse> {
        let target = self.target(request.sandbox)?;
        let audit = self.begin_audit("sandbox.destroy", &target.owner.key, "", "")?;
        audit.end_with(self.service.sandboxes.destroy(target).await)?;
        Ok(DestroyResponse {})
    }

    pub(crate) async fn reset_sandbox(self, request: ResetRequest) -> CallResult<ResetResponse> {
        let target = self.target(request.sandbox)?;
        let audit = self.begin_audit("sandbox.reset", &target.owner.key, "", "")?;
        let (record, was_lost) = audit.end_with(self.service.sandboxes.reset(target).await)?;
        Ok(ResetResponse { sandbox: Some(self.describe(&record)), was_lost })
    }

    pub(crate) async fn renew_sandbox(self, request: RenewRequest) -> CallResult<RenewResponse> {
        self.require_role(Role::Tenant, "renew a lifetime")?;
        let target = self.target(request.sandbox)?;
        let lifetime = validate::duration("lifetime", request.lifetime)?;
        let detail = lifetime.map(|lifetime| humantime::format_duration(lifetime).to_string());
        let sandbox = self
            .change(target, "sandbox.renew", &detail.unwrap_or_default(), Change::Renew(lifetime))
            .await?;
        Ok(RenewResponse { sandbox })
    }

    pub(crate) async fn keep_awake(self, request: KeepAwakeRequest) -> CallResult<KeepAwakeResponse> {
        let target = self.target(request.sandbox)?;
        let duration = validate::delay("duration", request.duration)?;
        if duration > LONGEST_KEEP_AWAKE {
            return Err(validate::invalid(
                "a sandbox is kept awake for at most 24 hours at a time; ask again before they end",
            ));
        }
        let _awake = self.service.sandboxes.lease(&target, Purpose::Work).await?;
        let detail = humantime::format_duration(duration).to_string();
        let sandbox = self
            .change(
                target,
                "sandbox.keep_awake",
                &detail,
                Change::KeepAwake { duration, then_pause: request.then_pause },
            )
            .await?;
        Ok(KeepAwakeResponse { sandbox })
    }

    pub(crate) async fn set_labels(self, request: SetLabelsRequest) -> CallResult<SetLabelsResponse> {
        let SetLabelsRequest { sandbox, labels, remove } = request;
        self.require_role(Role::Tenant, "set labels")?;
        validate::labels(&labels)?;
        let names = remove.iter().chain(labels.keys()).map(String::as_str).collect::<Vec<_>>().join(" ");
        let target = self.target(sandbox)?;
        let change = Change::Labels { set: labels, remove };
        let sandbox = self.change(target, "sandbox.label", &names, change).await?;
        Ok(SetLabelsResponse { sandbox })
    }

    pub(crate) async fn list_templates(self) -> CallResult<ListTemplatesResponse> {
        let Service { runtime, sandboxes, .. } = &*self.service;
        let all = sandboxes.templates();
        let offered =
            all.iter().filter(|(name, _)| self.role() != Role::Key || **name == self.grant.token().template);
        let templates = offered.map(async |(name, template)| Template {
            name: name.clone(),
            problem: match runtime.check(template).await {
                Ok(_) => String::new(),
                Err(problem) => problem.to_string(),
            },
            image: template.image.clone(),
            limits: Some(template.limits().into()),
            disk_limit: runtime.disk_limit(template).into(),
            isolation: runtime.isolation(template).into(),
            warm: template.warm,
            warm_ready: sandboxes.warm_count(name) as u32,
            root: template.root,
            sudo: template.sudo,
            images: template.images.iter().map(ToString::to_string).collect(),
            mounts: template.mounts.keys().cloned().collect(),
            pauses: template.pause_after.is_some() && runtime.can_pause(),
            process_limit: runtime.process_limit().into(),
            allow: template.allow.iter().map(ToString::to_string).collect(),
        });
        Ok(ListTemplatesResponse { templates: join_all(templates).await })
    }

    pub(crate) async fn pull_image(
        self,
        request: PullImageRequest,
    ) -> CallResult<Replies<PullImageResponse>> {
        check_image_name(&request.image).map_err(validate::invalid)?;
        let key = self.only_key().unwrap_or_default();
        let name = self.template_for(&key, request.template)?;
        let sandboxes = &self.service.sandboxes;
        let Some(image) = choose_image(&name, &*sandboxes.template(&name)?, &request.image)? else {
            return Ok(stream::empty().boxed());
        };
        let audit = self.begin_audit("image.pull", &key, "", &image.name)?;
        let progress = audit.end_with(sandboxes.pull_image(&image).await)?;
        Ok(self.stream(progress.map_err(CallError::from).boxed()))
    }
}

impl Call {
    /// Chooses the template for a new sandbox. A key's token may use only the one that it was made for.
    fn template_for(&self, key: &str, asked: String) -> Result<String, CallError> {
        if self.role() != Role::Key {
            return Ok(if asked.is_empty() { DEFAULT_TEMPLATE.into() } else { asked });
        }
        let own = self.grant.token().template.clone();
        if asked.is_empty() || asked == own {
            return Ok(own);
        }
        Err(self.forbid(key, &format!("use any template but {own:?}"), "a tenant's"))
    }

    /// Changes a sandbox's record under an audit record, and describes the result.
    pub(super) async fn change(
        &self,
        target: Target,
        action: &str,
        detail: &str,
        change: Change,
    ) -> Result<Option<Sandbox>, CallError> {
        let audit = self.begin_audit(action, &target.owner.key, "", detail)?;
        let changed = self.service.sandboxes.change(target, change).await;
        let record = audit.end_with(changed)?;
        Ok(Some(self.describe(&record)))
    }

    pub(super) fn describe(&self, record: &Record) -> Sandbox {
        let details = &record.details;
        Sandbox {
            key: record.owner.key.clone(),
            id: record.id.clone(),
            state: record.state.public().into(),
            template: details.template.clone(),
            image: details.image.as_ref().map(|image| image.name.clone()).unwrap_or_default(),
            workdir: if details.workdir.is_empty() { WORKSPACE.into() } else { details.workdir.clone() },
            created_at: details.created_at.map(Into::into),
            tenant: self.tenant.name.clone(),
            labels: record.labels.clone(),
            limits: Some(details.limits.into()),
            disk_limit: if details.hard_disk { DiskLimit::Hard } else { DiskLimit::Watched }.into(),
            expires_at: details.expires_at.map(Into::into),
            isolation: details.isolation,
            starts: details.starts,
            stopped_at: details.stopped_at.map(Into::into),
            stop_cause: details.stop_cause,
            stop_detail: details.stop_detail.clone(),
            unit: record.unit.clone(),
            storage_lost: details.storage_lost,
            // A sandbox that was stopped when its pause fell due may have no timer to mark it.
            paused_on_request: details.paused_on_request
                || (details.pauses_after_awake
                    && !record.awake
                    && details.awake_until < Some(crate::clock::now())),
            awake_until: details.awake_until.map(Into::into),
            shares_blocks: details.hard_disk && self.service.snapshots.keeps_disks(),
            allow: details
                .allow
                .as_ref()
                .map(|rules| AllowList { hosts: rules.iter().map(ToString::to_string).collect() }),
        }
    }
}
