//! The handlers of `berth.v1.AgentService`. Each hands its request to [`Core`] in a task of its own.

use std::sync::Arc;

use berth_proto::{
    limits,
    v1::{agent_service_server::AgentService, *},
};
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use tonic::{Request, Response, Status};

use super::{Caller, Core, ServiceError, ServiceResult, admission::Reservation, threads::PAGE_BYTES};

type Reply<T> = Result<Response<T>, Status>;

pub(super) struct Api(pub(super) Arc<Core>);

impl Core {
    /// Runs `work` in a task of its own, so that a caller who hangs up leaves nothing half done.
    pub(crate) async fn detached<T: Send + 'static>(
        &self,
        work: impl Future<Output = ServiceResult<T>> + Send + 'static,
    ) -> ServiceResult<T> {
        match tokio::spawn(self.closing.clone().run_until_cancelled_owned(work)).await {
            Ok(Some(answer)) => answer,
            Ok(None) => {
                Err(ServiceError::new(Reason::Unavailable, "the agent service is stopping; try again"))
            }
            Err(_) => Err(ServiceError::new(Reason::Internal, "the agent service failed; its log has more")),
        }
    }
}

impl Api {
    async fn answer<R, T: Send + 'static, F>(
        &self,
        request: Request<R>,
        work: impl FnOnce(Arc<Core>, Caller, R) -> F,
    ) -> Reply<T>
    where
        F: Future<Output = ServiceResult<T>> + Send + 'static,
    {
        let (_, mut extensions, request) = request.into_parts();
        let caller =
            extensions.remove().ok_or_else(|| Status::internal("the call has not passed the gate"))?;
        let work = work(self.0.clone(), caller, request);
        // The extensions hold the call's share of memory, which the work needs even if its caller hangs up.
        let work = async move {
            let _reservation = extensions;
            work.await
        };
        Ok(Response::new(self.0.detached(work).await?))
    }
}

/// Counts a reply that can be large toward its caller's bytes in flight, before it is made.
fn reserve_reply<R>(request: &Request<R>, bytes: usize) -> Result<(), Status> {
    request.extensions().get::<Arc<Reservation>>().map_or(Ok(()), |reservation| reservation.add(bytes as u64))
}

#[tonic::async_trait]
impl AgentService for Api {
    async fn create_thread(&self, request: Request<CreateThreadRequest>) -> Reply<CreateThreadResponse> {
        self.answer(request, |core, caller, request| async move {
            Ok(CreateThreadResponse { thread: Some(core.create(&caller, request, None).await?) })
        })
        .await
    }

    async fn get_thread(&self, request: Request<GetThreadRequest>) -> Reply<GetThreadResponse> {
        if request.get_ref().first_message.is_some() {
            reserve_reply(&request, PAGE_BYTES)?;
        }
        self.answer(request, |core, caller, request| async move { core.get(&caller, request).await }).await
    }

    async fn list_threads(&self, request: Request<ListThreadsRequest>) -> Reply<ListThreadsResponse> {
        self.answer(request, |core, caller, request| async move { core.list(&caller, request).await }).await
    }

    async fn delete_thread(&self, request: Request<DeleteThreadRequest>) -> Reply<DeleteThreadResponse> {
        self.answer(request, |core, caller, request| async move {
            core.delete(&caller, &request.thread_id).await.map(|()| DeleteThreadResponse {})
        })
        .await
    }

    async fn start_run(&self, request: Request<StartRunRequest>) -> Reply<StartRunResponse> {
        self.answer(request, |core, caller, request| async move { core.start(&caller, request).await }).await
    }

    async fn resume_run(&self, request: Request<ResumeRunRequest>) -> Reply<ResumeRunResponse> {
        self.answer(request, |core, caller, request| async move { core.resume(&caller, request).await }).await
    }

    async fn cancel_run(&self, request: Request<CancelRunRequest>) -> Reply<CancelRunResponse> {
        self.answer(request, |core, caller, request| async move {
            Ok(CancelRunResponse { thread: Some(core.cancel(&caller, request).await?) })
        })
        .await
    }

    async fn update_thread(&self, request: Request<UpdateThreadRequest>) -> Reply<UpdateThreadResponse> {
        self.answer(request, |core, caller, request| async move {
            Ok(UpdateThreadResponse { thread: Some(core.update(&caller, request).await?) })
        })
        .await
    }

    async fn get_run(&self, request: Request<GetRunRequest>) -> Reply<GetRunResponse> {
        self.answer(request, |core, caller, request| async move {
            Ok(GetRunResponse { run: Some(core.get_run(&caller, request).await?) })
        })
        .await
    }

    async fn list_runs(&self, request: Request<ListRunsRequest>) -> Reply<ListRunsResponse> {
        self.answer(request, |core, caller, request| async move { core.list_runs(&caller, request).await })
            .await
    }

    async fn list_agents(&self, request: Request<ListAgentsRequest>) -> Reply<ListAgentsResponse> {
        self.answer(request, |core, caller, _| async move {
            Ok(ListAgentsResponse { agents: core.agents_for(&caller) })
        })
        .await
    }

    async fn list_memory(&self, request: Request<ListMemoryRequest>) -> Reply<ListMemoryResponse> {
        self.answer(request, |core, caller, request| async move { core.list_memory(&caller, request).await })
            .await
    }

    async fn read_memory(&self, request: Request<ReadMemoryRequest>) -> Reply<ReadMemoryResponse> {
        reserve_reply(&request, limits::CONTENT_BYTES)?;
        self.answer(request, |core, caller, request| async move {
            Ok(ReadMemoryResponse { content: core.read_memory(&caller, request).await? })
        })
        .await
    }

    async fn write_memory(&self, request: Request<WriteMemoryRequest>) -> Reply<WriteMemoryResponse> {
        self.answer(request, |core, caller, request| async move {
            core.write_memory(&caller, request).await.map(|()| WriteMemoryResponse {})
        })
        .await
    }

    async fn delete_memory(&self, request: Request<DeleteMemoryRequest>) -> Reply<DeleteMemoryResponse> {
        self.answer(request, |core, caller, request| async move {
            core.delete_memory(&caller, request).await.map(|()| DeleteMemoryResponse {})
        })
        .await
    }

    async fn search_memory(&self, request: Request<SearchMemoryRequest>) -> Reply<SearchMemoryResponse> {
        self.answer(
            request,
            |core, caller, request| async move { core.search_memory(&caller, request).await },
        )
        .await
    }

    async fn list_agent_audit(
        &self,
        request: Request<ListAgentAuditRequest>,
    ) -> Reply<ListAgentAuditResponse> {
        self.answer(request, |core, caller, request| async move { core.list_audit(&caller, request).await })
            .await
    }

    async fn get_spending(&self, request: Request<GetSpendingRequest>) -> Reply<GetSpendingResponse> {
        self.answer(request, |core, caller, request| async move { core.spending(&caller, request).await })
            .await
    }

    async fn set_budget(&self, request: Request<SetBudgetRequest>) -> Reply<SetBudgetResponse> {
        self.answer(request, |core, caller, request| async move {
            core.set_budget(&caller, request).await.map(|()| SetBudgetResponse {})
        })
        .await
    }

    type WatchThreadStream = BoxStream<'static, Result<WatchThreadResponse, Status>>;

    async fn watch_thread(&self, request: Request<WatchThreadRequest>) -> Reply<Self::WatchThreadStream> {
        let headers = request.metadata().clone();
        self.answer(
            request,
            |core, caller, request| async move { core.watch((caller, headers), request).await },
        )
        .await
    }

    type ExportThreadsStream = BoxStream<'static, Result<ExportThreadsResponse, Status>>;

    async fn export_threads(
        &self,
        request: Request<ExportThreadsRequest>,
    ) -> Reply<Self::ExportThreadsStream> {
        self.answer(request, |core, caller, _| async move {
            if !caller.is_admin {
                return Err(ServiceError::new(
                    Reason::Forbidden,
                    "this token may not back the service up; use an admin's token",
                ));
            }
            let rows = core.store.export().map_err(|error| Status::from(ServiceError::from(error)));
            Ok(rows.map_ok(|data| ExportThreadsResponse { data }).boxed())
        })
        .await
    }

    async fn get_thread_file(&self, request: Request<GetThreadFileRequest>) -> Reply<GetThreadFileResponse> {
        reserve_reply(&request, limits::CONTENT_BYTES)?;
        self.answer(request, |core, caller, request| async move {
            Ok(GetThreadFileResponse { content: core.file(&caller, request).await? })
        })
        .await
    }

    async fn rewind_thread(&self, request: Request<RewindThreadRequest>) -> Reply<RewindThreadResponse> {
        self.answer(request, |core, caller, request| async move {
            Ok(RewindThreadResponse { thread: Some(core.rewind(&caller, request).await?) })
        })
        .await
    }

    async fn branch_thread(&self, request: Request<BranchThreadRequest>) -> Reply<BranchThreadResponse> {
        self.answer(request, |core, caller, request| async move {
            Ok(BranchThreadResponse { thread: Some(core.branch(&caller, request).await?) })
        })
        .await
    }
}
