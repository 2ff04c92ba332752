//! Calls on a sandbox's files. Each is checked here and passed to the guest; no path is opened here.

use berth_proto::{limits::CONTENT_BYTES, sandbox::capability, v1::*};
use futures_util::{StreamExt, TryStreamExt};
use prost::Message;

use super::{Reply, call::Call};
use crate::{
    domain::{CallError, validate},
    lifecycle::{Purpose, Target},
    link::{Bounds, GUEST_TIMEOUT, Method, Replies, misbehaved},
};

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
        self.call_guest(target, Purpose::Work, method, GUEST_TIMEOUT, request).await
    }
}

impl Call {
    pub(crate) async fn stat_file(self, mut request: StatRequest) -> Reply<StatResponse> {
        validate::path(&request.path)?;
        self.file(&self.target(request.sandbox.take())?, method!("Stat"), request).await
    }

    pub(crate) async fn list_folder(self, mut request: LsRequest) -> Reply<LsResponse> {
        validate::folder(&request.path)?;
        self.file(&self.target(request.sandbox.take())?, method!("Ls"), request).await
    }

    pub(crate) async fn read_file(self, mut request: ReadRequest) -> Reply<ReadResponse> {
        validate::path(&request.path)?;
        self.file(&self.target(request.sandbox.take())?, method!("Read"), request).await
    }

    pub(crate) async fn write_file(self, mut request: WriteRequest) -> Reply<WriteResponse> {
        validate::path(&request.path)?;
        validate::id_or_new(&mut request.request_id)?;
        validate::size("the content", request.content.len(), CONTENT_BYTES, "upload it instead")?;
        let target = self.target(request.sandbox.take())?;
        let record = self.record("file.write", &target.owner.key, &request.request_id, &request.path)?;
        record.end_with(self.file(&target, method!("Write"), request).await)
    }

    pub(crate) async fn edit_file(self, mut request: EditRequest) -> Reply<EditResponse> {
        validate::path(&request.path)?;
        validate::id_or_new(&mut request.request_id)?;
        let longest = request.old_text.len().max(request.new_text.len());
        validate::size("a text of the edit", longest, CONTENT_BYTES, "upload the new file instead")?;
        let target = self.target(request.sandbox.take())?;
        let record = self.record("file.edit", &target.owner.key, &request.request_id, &request.path)?;
        record.end_with(self.file(&target, method!("Edit"), request).await)
    }

    pub(crate) async fn delete_file(self, mut request: DeleteRequest) -> Reply<DeleteResponse> {
        validate::path(&request.path)?;
        validate::id_or_new(&mut request.request_id)?;
        let target = self.target(request.sandbox.take())?;
        let record = self.record("file.delete", &target.owner.key, &request.request_id, &request.path)?;
        record.end_with(self.file(&target, method!("Delete"), request).await)
    }

    pub(crate) async fn glob(self, mut request: GlobRequest) -> Reply<GlobResponse> {
        validate::folder(&request.path)?;
        validate::pattern(&request.pattern)?;
        self.file(&self.target(request.sandbox.take())?, method!("Glob"), request).await
    }

    pub(crate) async fn grep(self, mut request: GrepRequest) -> Reply<GrepResponse> {
        validate::folder(&request.path)?;
        validate::pattern(&request.pattern)?;
        validate::pattern(&request.glob)?;
        self.file(&self.target(request.sandbox.take())?, method!("Grep"), request).await
    }

    pub(crate) async fn upload_file(self, mut messages: Replies<UploadRequest>) -> Reply<UploadResponse> {
        use upload_request::Part;
        let Some(Part::Header(mut header)) = messages.try_next().await?.and_then(|message| message.part)
        else {
            return Err(validate::no_header());
        };
        validate::path(&header.path)?;
        if header.mode.is_some_and(|mode| mode > 0o7777) {
            return Err(validate::invalid(
                "`mode` holds more than permission bits; use a value such as 0o644, which is 420",
            ));
        }
        let target = self.target(header.sandbox.take())?;
        let record = self.record("file.upload", &target.owner.key, "", &header.path)?;
        let first = UploadRequest { part: Some(Part::Header(header)) };
        record.end_with(self.upload_to_guest(&target, method!("Upload"), first, messages).await)
    }

    pub(crate) async fn download_file(
        self,
        mut request: DownloadRequest,
    ) -> Reply<Replies<DownloadResponse>> {
        validate::path(&request.path)?;
        let mut expected = Expected { offset: request.offset, left: None };
        let target = self.target(request.sandbox.take())?;
        let record = self.record("file.download", &target.owner.key, "", &request.path)?;
        let replies = record.end_with(
            self.stream_from_guest(&target, Purpose::Work, method!("Download"), GUEST_TIMEOUT, request).await,
        )?;
        Ok(replies.map(move |reply| expected.admit(reply?)).boxed())
    }

    pub(crate) async fn upload_tree(
        self,
        mut messages: Replies<UploadTreeRequest>,
    ) -> Reply<UploadTreeResponse> {
        use upload_tree_request::Part;
        let Some(Part::Header(mut header)) = messages.try_next().await?.and_then(|message| message.part)
        else {
            return Err(validate::no_header());
        };
        validate::folder(&header.path)?;
        let target = self.target(header.sandbox.take())?;
        let record = self.record("file.upload", &target.owner.key, "", &header.path)?;
        let first = UploadTreeRequest { part: Some(Part::Header(header)) };
        record.end_with(self.upload_to_guest(&target, method!("UploadTree"), first, messages).await)
    }

    pub(crate) async fn download_tree(
        self,
        mut request: DownloadTreeRequest,
    ) -> Reply<Replies<DownloadTreeResponse>> {
        validate::folder(&request.path)?;
        let target = self.target(request.sandbox.take())?;
        let record = self.record("file.download", &target.owner.key, "", &request.path)?;
        record.end_with(
            self.stream_from_guest(&target, Purpose::Work, method!("DownloadTree"), GUEST_TIMEOUT, request)
                .await,
        )
    }
}

/// Holds a download to the size that its header announced.
struct Expected {
    offset: u64,
    left: Option<u64>,
}

impl Expected {
    fn admit(&mut self, reply: DownloadResponse) -> Result<DownloadResponse, CallError> {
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
