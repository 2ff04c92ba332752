//! `berth.v1.FileService`: checks each request and passes it to the guest. No path is opened here.

use berth_proto::{limits::CONTENT_BYTES, sandbox::capability, v1::{*, file_service_server::FileService}};
use futures_util::StreamExt;
use prost::Message;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Reply, call::Call};
use crate::{domain::validate, lifecycle::{Target, Use}, link::{Bounds, GUEST_PATIENCE, Method, Replies, misbehaved}};

macro_rules! method {
    ($name:literal) => {
        Method {
            path: concat!("/berth.v1.FileService/", $name),
            capability: capability::FILES,
            bounds: Bounds::FILES,
        }
    };
}

impl Call {
    async fn file<Q, R>(&self, target: &Target, method: Method, request: Q) -> Reply<R>
    where
        Q: Message + Clone + 'static,
        R: Message + Default + 'static,
    {
        self.forward(target, Use::Work, method, GUEST_PATIENCE, request).await.map(Response::new)
    }
}

#[tonic::async_trait]
impl FileService for Api {
    async fn stat(&self, request: Request<StatRequest>) -> Reply<StatResponse> {
        let (call, mut request) = self.begin(request)?;
        validate::path(&request.path)?;
        call.file(&call.target(request.sandbox.take())?, method!("Stat"), request).await
    }

    async fn ls(&self, request: Request<LsRequest>) -> Reply<LsResponse> {
        let (call, mut request) = self.begin(request)?;
        validate::folder(&request.path)?;
        call.file(&call.target(request.sandbox.take())?, method!("Ls"), request).await
    }

    async fn read(&self, request: Request<ReadRequest>) -> Reply<ReadResponse> {
        let (call, mut request) = self.begin(request)?;
        validate::path(&request.path)?;
        call.file(&call.target(request.sandbox.take())?, method!("Read"), request).await
    }

    async fn write(&self, request: Request<WriteRequest>) -> Reply<WriteResponse> {
        let (call, mut request) = self.begin(request)?;
        validate::path(&request.path)?;
        validate::id_or_new(&mut request.request_id)?;
        validate::size("the content", request.content.len(), CONTENT_BYTES, "upload it instead")?;
        let target = call.target(request.sandbox.take())?;
        let record = call.record("file.write", &target.owner.key, &request.request_id, &request.path)?;
        record.end_with(call.file(&target, method!("Write"), request).await)
    }

    async fn edit(&self, request: Request<EditRequest>) -> Reply<EditResponse> {
        let (call, mut request) = self.begin(request)?;
        validate::path(&request.path)?;
        validate::id_or_new(&mut request.request_id)?;
        let longest = request.old_text.len().max(request.new_text.len());
        validate::size("a text of the edit", longest, CONTENT_BYTES, "upload the new file instead")?;
        let target = call.target(request.sandbox.take())?;
        let record = call.record("file.edit", &target.owner.key, &request.request_id, &request.path)?;
        record.end_with(call.file(&target, method!("Edit"), request).await)
    }

    async fn delete(&self, request: Request<DeleteRequest>) -> Reply<DeleteResponse> {
        let (call, mut request) = self.begin(request)?;
        validate::path(&request.path)?;
        validate::id_or_new(&mut request.request_id)?;
        let target = call.target(request.sandbox.take())?;
        let record = call.record("file.delete", &target.owner.key, &request.request_id, &request.path)?;
        record.end_with(call.file(&target, method!("Delete"), request).await)
    }

    async fn glob(&self, request: Request<GlobRequest>) -> Reply<GlobResponse> {
        let (call, mut request) = self.begin(request)?;
        validate::folder(&request.path)?;
        validate::pattern(&request.pattern)?;
        call.file(&call.target(request.sandbox.take())?, method!("Glob"), request).await
    }

    async fn grep(&self, request: Request<GrepRequest>) -> Reply<GrepResponse> {
        let (call, mut request) = self.begin(request)?;
        validate::folder(&request.path)?;
        validate::pattern(&request.pattern)?;
        validate::pattern(&request.glob)?;
        call.file(&call.target(request.sandbox.take())?, method!("Grep"), request).await
    }

    async fn upload(&self, request: Request<Streaming<UploadRequest>>) -> Reply<UploadResponse> {
        use upload_request::Part;
        let (call, mut messages) = self.begin(request)?;
        let Some(Part::Header(mut header)) = messages.message().await?.and_then(|message| message.part)
        else {
            return Err(validate::no_header());
        };
        validate::path(&header.path)?;
        if header.mode.is_some_and(|mode| mode > 0o7777) {
            return Err(validate::invalid(
                "`mode` holds more than permission bits; use a value such as 0o644, which is 420",
            ));
        }
        let target = call.target(header.sandbox.take())?;
        let record = call.record("file.upload", &target.owner.key, "", &header.path)?;
        let first = UploadRequest { part: Some(Part::Header(header)) };
        record
            .end_with(call.forward_upload(&target, method!("Upload"), first, messages).await)
            .map(Response::new)
    }

    type DownloadStream = Replies<DownloadResponse>;

    async fn download(&self, request: Request<DownloadRequest>) -> Reply<Self::DownloadStream> {
        let (call, mut request) = self.begin(request)?;
        validate::path(&request.path)?;
        let mut expected = Expected { offset: request.offset, left: None };
        let target = call.target(request.sandbox.take())?;
        let record = call.record("file.download", &target.owner.key, "", &request.path)?;
        let replies = record.end_with(
            call.forward_stream(&target, Use::Work, method!("Download"), GUEST_PATIENCE, request).await,
        )?;
        Ok(Response::new(replies.map(move |reply| expected.admit(reply?)).boxed()))
    }

    async fn upload_tree(&self, request: Request<Streaming<UploadTreeRequest>>) -> Reply<UploadTreeResponse> {
        use upload_tree_request::Part;
        let (call, mut messages) = self.begin(request)?;
        let Some(Part::Header(mut header)) = messages.message().await?.and_then(|message| message.part)
        else {
            return Err(validate::no_header());
        };
        validate::folder(&header.path)?;
        let target = call.target(header.sandbox.take())?;
        let record = call.record("file.upload", &target.owner.key, "", &header.path)?;
        let first = UploadTreeRequest { part: Some(Part::Header(header)) };
        record
            .end_with(call.forward_upload(&target, method!("UploadTree"), first, messages).await)
            .map(Response::new)
    }

    type DownloadTreeStream = Replies<DownloadTreeResponse>;

    async fn download_tree(&self, request: Request<DownloadTreeRequest>) -> Reply<Self::DownloadTreeStream> {
        let (call, mut request) = self.begin(request)?;
        validate::folder(&request.path)?;
        let target = call.target(request.sandbox.take())?;
        let record = call.record("file.download", &target.owner.key, "", &request.path)?;
        record
            .end_with(
                call.forward_stream(&target, Use::Work, method!("DownloadTree"), GUEST_PATIENCE, request)
                    .await,
            )
            .map(Response::new)
    }
}

/// Holds a download to the size that its header announced.
struct Expected {
    offset: u64,
    left: Option<u64>,
}

impl Expected {
    fn admit(&mut self, reply: DownloadResponse) -> Result<DownloadResponse, Status> {
        use download_response::Part;
        self.left = match (&reply.part, self.left) {
            (Some(Part::Header(header)), None) => {
                header.entry.as_ref().and_then(|entry| entry.size_bytes.checked_sub(self.offset))
            }
            (Some(Part::Data(data)), Some(left)) if !data.is_empty() => left.checked_sub(data.len() as u64),
            _ => None,
        };
        self.left.map(|_| reply).ok_or_else(|| misbehaved("a download that does not match its header"))
    }
}
