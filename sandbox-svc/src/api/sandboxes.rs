//! `berth.v1.SandboxService`.

use berth_proto::v1::{sandbox_service_server::SandboxService, *};
use futures_util::future::join_all;
use tonic::{Request, Response};

use super::{Api, Reply, check};
use crate::{
    lifecycle::Wish,
    store::{Record, State},
};

const DEFAULT_PAGE: u32 = 100;
const LARGEST_PAGE: u32 = 1000;
/// A page token is this and the last key, which leaves room for other kinds.
const AFTER_KEY: &str = "after:";

#[tonic::async_trait]
impl SandboxService for Api {
    async fn acquire(&self, request: Request<AcquireRequest>) -> Reply<AcquireResponse> {
        let (call, AcquireRequest { key, template, env, abandon_after }) = self.begin(request)?;
        check::env(&env)?;
        let abandon_after = check::duration("time to abandon after", abandon_after)?;
        let wish = Wish { template: Some(template).filter(|name| !name.is_empty()), env, abandon_after };
        let (lease, created) = call.sandboxes.acquire(call.owner(key)?, wish).await?;
        Ok(Response::new(AcquireResponse { sandbox: Some(describe(lease.record())), created }))
    }

    async fn get(&self, request: Request<GetRequest>) -> Reply<GetResponse> {
        let (call, request) = self.begin(request)?;
        let record = call.sandboxes.get(&call.target(request.sandbox)?).await?;
        Ok(Response::new(GetResponse { sandbox: Some(describe(&record)) }))
    }

    async fn list(&self, request: Request<ListRequest>) -> Reply<ListResponse> {
        let (call, ListRequest { page_size, page_token }) = self.begin(request)?;
        let after = match page_token.strip_prefix(AFTER_KEY) {
            None if !page_token.is_empty() => {
                return Err(check::invalid(
                    "`page_token` is not one that List returned; leave it empty for the first page",
                ));
            }
            after => after.unwrap_or_default(),
        };
        let size = if page_size == 0 { DEFAULT_PAGE } else { page_size.min(LARGEST_PAGE) };
        let records = call.sandboxes.list(&call.caller.tenant, after, size + 1).await?;
        let sandboxes: Vec<Sandbox> = records.iter().take(size as usize).map(describe).collect();
        let last = sandboxes.last().filter(|_| records.len() > sandboxes.len());
        let next_page_token = last.map(|last| format!("{AFTER_KEY}{}", last.key)).unwrap_or_default();
        Ok(Response::new(ListResponse { sandboxes, next_page_token }))
    }

    async fn stop(&self, request: Request<StopRequest>) -> Reply<StopResponse> {
        let (call, request) = self.begin(request)?;
        let record = call.sandboxes.stop(call.target(request.sandbox)?).await?;
        Ok(Response::new(StopResponse { sandbox: Some(describe(&record)) }))
    }

    async fn destroy(&self, request: Request<DestroyRequest>) -> Reply<DestroyResponse> {
        let (call, request) = self.resume(request)?;
        call.sandboxes.destroy(call.target(request.sandbox)?).await?;
        Ok(Response::new(DestroyResponse {}))
    }

    async fn list_templates(&self, request: Request<ListTemplatesRequest>) -> Reply<ListTemplatesResponse> {
        let (call, _) = self.begin(request)?;
        let sandboxes = &call.sandboxes;
        let templates = sandboxes.config().templates.iter().map(async |(name, template)| Template {
            name: name.clone(),
            problem: sandboxes.problem_with(template).await.unwrap_or_default(),
            image: template.image.clone(),
            limits: Some(Limits {
                memory_bytes: template.memory,
                cpus: template.cpus,
                pids: template.pids,
                disk_bytes: template.disk,
            }),
        });
        Ok(Response::new(ListTemplatesResponse { templates: join_all(templates).await }))
    }
}

fn describe(record: &Record) -> Sandbox {
    let state = match record.state {
        State::Creating => SandboxState::Creating,
        State::Running => SandboxState::Running,
        State::Stopping => SandboxState::Stopping,
        State::Stopped => SandboxState::Stopped,
        State::Starting => SandboxState::Starting,
        State::Destroying => SandboxState::Destroying,
    };
    Sandbox {
        key: record.owner.key.clone(),
        id: record.id.clone(),
        state: state.into(),
        template: record.template.clone(),
        created_at: Some(record.created_at.into()),
    }
}
