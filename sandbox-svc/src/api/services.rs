//! The gRPC services. Each method only passes its request to the [`Call`](crate::service::Call) of the same job.

use berth_proto::v1::{
    admin_service_server::AdminService, file_service_server::FileService,
    monitor_service_server::MonitorService, network_service_server::NetworkService,
    process_service_server::ProcessService, sandbox_service_server::SandboxService,
    snapshot_service_server::SnapshotService, *,
};
use tonic::{Request, Streaming};

use super::{
    Api,
    status::{GrpcResult, ReplyStream, from_client, reply, reply_stream},
};

#[tonic::async_trait]
impl SandboxService for Api {
    type PullImageStream = ReplyStream<PullImageResponse>;

    async fn acquire(&self, request: Request<AcquireRequest>) -> GrpcResult<AcquireResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.acquire_sandbox(request).await)
    }

    async fn get(&self, request: Request<GetRequest>) -> GrpcResult<GetResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.get_sandbox(request).await)
    }

    async fn list(&self, request: Request<ListRequest>) -> GrpcResult<ListResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.list_sandboxes(request).await)
    }

    async fn stop(&self, request: Request<StopRequest>) -> GrpcResult<StopResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.stop_sandbox(request).await)
    }

    async fn pause(&self, request: Request<PauseRequest>) -> GrpcResult<PauseResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.pause_sandbox(request).await)
    }

    async fn destroy(&self, request: Request<DestroyRequest>) -> GrpcResult<DestroyResponse> {
        let (call, request) = self.continue_work(request)?;
        reply(call.destroy_sandbox(request).await)
    }

    async fn reset(&self, request: Request<ResetRequest>) -> GrpcResult<ResetResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.reset_sandbox(request).await)
    }

    async fn renew(&self, request: Request<RenewRequest>) -> GrpcResult<RenewResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.renew_sandbox(request).await)
    }

    async fn keep_awake(&self, request: Request<KeepAwakeRequest>) -> GrpcResult<KeepAwakeResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.keep_awake(request).await)
    }

    async fn set_labels(&self, request: Request<SetLabelsRequest>) -> GrpcResult<SetLabelsResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.set_labels(request).await)
    }

    async fn list_templates(
        &self,
        request: Request<ListTemplatesRequest>,
    ) -> GrpcResult<ListTemplatesResponse> {
        let (call, _) = self.begin(request)?;
        reply(call.list_templates().await)
    }

    async fn pull_image(&self, request: Request<PullImageRequest>) -> GrpcResult<Self::PullImageStream> {
        let (call, request) = self.begin(request)?;
        reply_stream(call.pull_image(request).await)
    }
}

#[tonic::async_trait]
impl ProcessService for Api {
    type AttachStream = ReplyStream<AttachResponse>;

    async fn run(&self, request: Request<RunRequest>) -> GrpcResult<RunResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.run_command(request).await)
    }

    async fn start(&self, request: Request<StartRequest>) -> GrpcResult<StartResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.start_command(request).await)
    }

    async fn attach(&self, request: Request<AttachRequest>) -> GrpcResult<Self::AttachStream> {
        let (call, request) = self.continue_work(request)?;
        reply_stream(call.attach_to_process(request).await)
    }

    async fn acknowledge(&self, request: Request<AcknowledgeRequest>) -> GrpcResult<AcknowledgeResponse> {
        let (call, request) = self.continue_work(request)?;
        reply(call.acknowledge_output(request).await)
    }

    async fn write_stdin(&self, request: Request<WriteStdinRequest>) -> GrpcResult<WriteStdinResponse> {
        let (call, request) = self.continue_work(request)?;
        reply(call.write_stdin(request).await)
    }

    async fn resize(&self, request: Request<ResizeRequest>) -> GrpcResult<ResizeResponse> {
        let (call, request) = self.continue_work(request)?;
        reply(call.resize_terminal(request).await)
    }

    async fn signal(&self, request: Request<SignalRequest>) -> GrpcResult<SignalResponse> {
        let (call, request) = self.continue_work(request)?;
        reply(call.signal_process(request).await)
    }

    async fn cancel(&self, request: Request<CancelRequest>) -> GrpcResult<CancelResponse> {
        let (call, request) = self.continue_work(request)?;
        reply(call.cancel_process(request).await)
    }

    async fn create_context(
        &self,
        request: Request<CreateContextRequest>,
    ) -> GrpcResult<CreateContextResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.create_context(request).await)
    }

    async fn list_contexts(&self, request: Request<ListContextsRequest>) -> GrpcResult<ListContextsResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.list_contexts(request).await)
    }

    async fn restart_context(
        &self,
        request: Request<RestartContextRequest>,
    ) -> GrpcResult<RestartContextResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.restart_context(request).await)
    }

    async fn delete_context(
        &self,
        request: Request<DeleteContextRequest>,
    ) -> GrpcResult<DeleteContextResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.delete_context(request).await)
    }

    async fn list_processes(
        &self,
        request: Request<ListProcessesRequest>,
    ) -> GrpcResult<ListProcessesResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.list_processes(request).await)
    }
}

#[tonic::async_trait]
impl FileService for Api {
    type DownloadStream = ReplyStream<DownloadResponse>;
    type DownloadTreeStream = ReplyStream<DownloadTreeResponse>;

    async fn stat(&self, request: Request<StatRequest>) -> GrpcResult<StatResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.stat_file(request).await)
    }

    async fn ls(&self, request: Request<LsRequest>) -> GrpcResult<LsResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.list_folder(request).await)
    }

    async fn read(&self, request: Request<ReadRequest>) -> GrpcResult<ReadResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.read_file(request).await)
    }

    async fn write(&self, request: Request<WriteRequest>) -> GrpcResult<WriteResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.write_file(request).await)
    }

    async fn edit(&self, request: Request<EditRequest>) -> GrpcResult<EditResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.edit_file(request).await)
    }

    async fn delete(&self, request: Request<DeleteRequest>) -> GrpcResult<DeleteResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.delete_file(request).await)
    }

    async fn make_directory(
        &self,
        request: Request<MakeDirectoryRequest>,
    ) -> GrpcResult<MakeDirectoryResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.make_directory(request).await)
    }

    async fn r#move(&self, request: Request<MoveRequest>) -> GrpcResult<MoveResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.move_file(request).await)
    }

    async fn start_watch(&self, request: Request<StartWatchRequest>) -> GrpcResult<StartWatchResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.start_watch(request).await)
    }

    async fn read_watch(&self, request: Request<ReadWatchRequest>) -> GrpcResult<ReadWatchResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.read_watch(request).await)
    }

    async fn stop_watch(&self, request: Request<StopWatchRequest>) -> GrpcResult<StopWatchResponse> {
        let (call, request) = self.continue_work(request)?;
        reply(call.stop_watch(request).await)
    }

    async fn glob(&self, request: Request<GlobRequest>) -> GrpcResult<GlobResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.glob(request).await)
    }

    async fn grep(&self, request: Request<GrepRequest>) -> GrpcResult<GrepResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.grep(request).await)
    }

    async fn upload(&self, request: Request<Streaming<UploadRequest>>) -> GrpcResult<UploadResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.upload_file(from_client(request)).await)
    }

    async fn download(&self, request: Request<DownloadRequest>) -> GrpcResult<Self::DownloadStream> {
        let (call, request) = self.begin(request)?;
        reply_stream(call.download_file(request).await)
    }

    async fn upload_tree(
        &self,
        request: Request<Streaming<UploadTreeRequest>>,
    ) -> GrpcResult<UploadTreeResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.upload_tree(from_client(request)).await)
    }

    async fn download_tree(
        &self,
        request: Request<DownloadTreeRequest>,
    ) -> GrpcResult<Self::DownloadTreeStream> {
        let (call, request) = self.begin(request)?;
        reply_stream(call.download_tree(request).await)
    }
}

#[tonic::async_trait]
impl SnapshotService for Api {
    type ExportSnapshotStream = ReplyStream<ExportSnapshotResponse>;

    async fn create_snapshot(
        &self,
        request: Request<CreateSnapshotRequest>,
    ) -> GrpcResult<CreateSnapshotResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.create_snapshot(request).await)
    }

    async fn get_snapshot(&self, request: Request<GetSnapshotRequest>) -> GrpcResult<GetSnapshotResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.get_snapshot(request).await)
    }

    async fn list_snapshots(
        &self,
        request: Request<ListSnapshotsRequest>,
    ) -> GrpcResult<ListSnapshotsResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.list_snapshots(request).await)
    }

    async fn delete_snapshot(
        &self,
        request: Request<DeleteSnapshotRequest>,
    ) -> GrpcResult<DeleteSnapshotResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.delete_snapshot(request).await)
    }

    async fn restore(&self, request: Request<RestoreRequest>) -> GrpcResult<RestoreResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.restore_snapshot(request).await)
    }

    async fn fork(&self, request: Request<ForkRequest>) -> GrpcResult<ForkResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.fork_sandbox(request).await)
    }

    async fn export_snapshot(
        &self,
        request: Request<ExportSnapshotRequest>,
    ) -> GrpcResult<Self::ExportSnapshotStream> {
        let (call, request) = self.begin(request)?;
        reply_stream(call.export_snapshot(request).await)
    }

    async fn import_snapshot(
        &self,
        request: Request<Streaming<ImportSnapshotRequest>>,
    ) -> GrpcResult<ImportSnapshotResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.import_snapshot(from_client(request)).await)
    }
}

#[tonic::async_trait]
impl NetworkService for Api {
    type ForwardStream = ReplyStream<ForwardResponse>;

    async fn set_allow(&self, request: Request<SetAllowRequest>) -> GrpcResult<SetAllowResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.set_allow(request).await)
    }

    async fn set_secret(&self, request: Request<SetSecretRequest>) -> GrpcResult<SetSecretResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.set_secret(request).await)
    }

    async fn list_secrets(&self, request: Request<ListSecretsRequest>) -> GrpcResult<ListSecretsResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.list_secrets(request).await)
    }

    async fn delete_secret(&self, request: Request<DeleteSecretRequest>) -> GrpcResult<DeleteSecretResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.delete_secret(request).await)
    }

    async fn forward(&self, request: Request<Streaming<ForwardRequest>>) -> GrpcResult<Self::ForwardStream> {
        let (call, request) = self.begin(request)?;
        reply_stream(call.forward_port(from_client(request)).await)
    }

    async fn create_preview(
        &self,
        request: Request<CreatePreviewRequest>,
    ) -> GrpcResult<CreatePreviewResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.create_preview(request).await)
    }

    async fn revoke_previews(
        &self,
        request: Request<RevokePreviewsRequest>,
    ) -> GrpcResult<RevokePreviewsResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.revoke_previews(request).await)
    }
}

#[tonic::async_trait]
impl AdminService for Api {
    type ExportDatabaseStream = ReplyStream<ExportDatabaseResponse>;
    type ExportFilesStream = ReplyStream<ExportFilesResponse>;

    async fn who_am_i(&self, request: Request<WhoAmIRequest>) -> GrpcResult<WhoAmIResponse> {
        let (call, _) = self.begin(request)?;
        reply(call.who_am_i().await)
    }

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> GrpcResult<CreateTokenResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.create_token(request).await)
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> GrpcResult<ListTokensResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.list_tokens(request).await)
    }

    async fn expire_token(&self, request: Request<ExpireTokenRequest>) -> GrpcResult<ExpireTokenResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.expire_token(request).await)
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> GrpcResult<RevokeTokenResponse> {
        let (call, request) = self.continue_work(request)?;
        reply(call.revoke_token(request).await)
    }

    async fn set_quota(&self, request: Request<SetQuotaRequest>) -> GrpcResult<SetQuotaResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.set_quota(request).await)
    }

    async fn list_tenants(&self, request: Request<ListTenantsRequest>) -> GrpcResult<ListTenantsResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.list_tenants(request).await)
    }

    async fn delete_tenant(&self, request: Request<DeleteTenantRequest>) -> GrpcResult<DeleteTenantResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.delete_tenant(request).await)
    }

    async fn erase_user(&self, request: Request<EraseUserRequest>) -> GrpcResult<EraseUserResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.erase_user(request).await)
    }

    async fn list_erasures(&self, request: Request<ListErasuresRequest>) -> GrpcResult<ListErasuresResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.list_erasures(request).await)
    }

    async fn recover(&self, request: Request<RecoverRequest>) -> GrpcResult<RecoverResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.recover(request).await)
    }

    async fn export_database(
        &self,
        request: Request<ExportDatabaseRequest>,
    ) -> GrpcResult<Self::ExportDatabaseStream> {
        let (call, _) = self.begin(request)?;
        reply_stream(call.export_database().await)
    }

    async fn export_files(
        &self,
        request: Request<ExportFilesRequest>,
    ) -> GrpcResult<Self::ExportFilesStream> {
        let (call, request) = self.begin(request)?;
        reply_stream(call.export_files(request).await)
    }
}

#[tonic::async_trait]
impl MonitorService for Api {
    type WatchEventsStream = ReplyStream<WatchEventsResponse>;

    async fn list_audit(&self, request: Request<ListAuditRequest>) -> GrpcResult<ListAuditResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.list_audit(request).await)
    }

    async fn watch_events(
        &self,
        request: Request<WatchEventsRequest>,
    ) -> GrpcResult<Self::WatchEventsStream> {
        let (call, request) = self.begin(request)?;
        reply_stream(call.watch_events(request).await)
    }

    async fn get_sandbox_usage(
        &self,
        request: Request<GetSandboxUsageRequest>,
    ) -> GrpcResult<GetSandboxUsageResponse> {
        let (call, request) = self.begin(request)?;
        reply(call.get_sandbox_usage(request).await)
    }

    async fn get_tenant_usage(
        &self,
        request: Request<GetTenantUsageRequest>,
    ) -> GrpcResult<GetTenantUsageResponse> {
        let (call, _) = self.begin(request)?;
        reply(call.get_tenant_usage().await)
    }

    async fn get_metrics(&self, request: Request<GetMetricsRequest>) -> GrpcResult<GetMetricsResponse> {
        let (call, _) = self.begin(request)?;
        reply(call.get_metrics().await)
    }
}
