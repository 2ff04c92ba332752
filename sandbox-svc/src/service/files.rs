//! Calls on a sandbox's files. Each is checked here and passed to the guest. The service itself never opens
//! a path that a caller names.

use std::time::Duration;

use berth_proto::{limits::CONTENT_BYTES, sandbox::capability, v1::*};
use futures_util::{StreamExt, TryStreamExt};
use prost::Message;

use super::{
    CallResult,
    call::{Call, with_user},
};
use crate::{
    audit::OpenRecord,
    domain::{CallError, State, validate},
    lifecycle::{Purpose, Target},
    link::{Bounds, GUEST_TIMEOUT, Method, Replies, misbehaved},
};

/// A read of a watch must end well within the time that a guest has for any answer.
const LONGEST_WATCH_WAIT: Duration = Duration::from_secs(50);

fn check_watch_id(id: &str) -> CallResult<()> {
    if id.is_empty() {
        return Err(validate::invalid("`watch_id` is empty; choose an id, such as a UUID"));
    }
    validate::process_id(id)
}

/// Checks the user that a request names, and returns the guest's method for it.
macro_rules! method {
    ($name:literal, $user:expr) => {{
        validate::user(&$user)?;
        Method {
            path: concat!("/berth.v1.FileService/", $name),
            capability: capability::FILES,
            bounds: Bounds::FILES,
        }
        .for_user(&$user)
    }};
}

impl Call {
    fn begin_file_audit(
        &self,
        action: &str,
        target: &Target,
        id: &str,
        path: &str,
        user: &str,
    ) -> CallResult<OpenRecord> {
        self.begin_audit(action, &target.owner.key, id, &with_user(path, user))
    }

    pub(crate) async fn stat_file(self, mut request: StatRequest) -> CallResult<StatResponse> {
        validate::path(&request.path)?;
        let method = method!("Stat", request.user).for_cells(request.no_follow);
        let target = self.target(request.sandbox.take())?;
        self.call_file_method(&target, method, request).await
    }

    pub(crate) async fn list_folder(self, mut request: LsRequest) -> CallResult<LsResponse> {
        validate::folder(&request.path)?;
        let method = method!("Ls", request.user);
        let target = self.target(request.sandbox.take())?;
        self.call_file_method(&target, method, request).await
    }

    pub(crate) async fn read_file(self, mut request: ReadRequest) -> CallResult<ReadResponse> {
        validate::path(&request.path)?;
        let method = method!("Read", request.user);
        let target = self.target(request.sandbox.take())?;
        self.call_file_method(&target, method, request).await
    }

    pub(crate) async fn write_file(self, mut request: WriteRequest) -> CallResult<WriteResponse> {
        validate::path(&request.path)?;
        validate::id_or_new(&mut request.request_id)?;
        validate::size("the content", request.content.len(), CONTENT_BYTES, "upload it instead")?;
        let method = method!("Write", request.user);
        let target = self.target(request.sandbox.take())?;
        let audit =
            self.begin_file_audit("file.write", &target, &request.request_id, &request.path, &request.user)?;
        audit.end_with(self.change_file(&target, method, request).await)
    }

    pub(crate) async fn edit_file(self, mut request: EditRequest) -> CallResult<EditResponse> {
        validate::path(&request.path)?;
        validate::id_or_new(&mut request.request_id)?;
        let longest = request.old_text.len().max(request.new_text.len());
        validate::size("a text of the edit", longest, CONTENT_BYTES, "upload the new file instead")?;
        let method = method!("Edit", request.user);
        let target = self.target(request.sandbox.take())?;
        let audit =
            self.begin_file_audit("file.edit", &target, &request.request_id, &request.path, &request.user)?;
        audit.end_with(self.change_file(&target, method, request).await)
    }

    pub(crate) async fn delete_file(self, mut request: DeleteRequest) -> CallResult<DeleteResponse> {
        validate::path(&request.path)?;
        validate::id_or_new(&mut request.request_id)?;
        let method = method!("Delete", request.user);
        let target = self.target(request.sandbox.take())?;
        let audit =
            self.begin_file_audit("file.delete", &target, &request.request_id, &request.path, &request.user)?;
        audit.end_with(self.call_file_method(&target, method, request).await)
    }

    pub(crate) async fn make_directory(
        self,
        mut request: MakeDirectoryRequest,
    ) -> CallResult<MakeDirectoryResponse> {
        validate::path(&request.path)?;
        validate::id_or_new(&mut request.request_id)?;
        let method = method!("MakeDirectory", request.user).for_cells(true);
        let target = self.target(request.sandbox.take())?;
        let audit =
            self.begin_file_audit("file.mkdir", &target, &request.request_id, &request.path, &request.user)?;
        audit.end_with(self.change_file(&target, method, request).await)
    }

    pub(crate) async fn move_file(self, mut request: MoveRequest) -> CallResult<MoveResponse> {
        validate::path(&request.source)?;
        validate::path(&request.destination)?;
        validate::id_or_new(&mut request.request_id)?;
        let method = method!("Move", request.user).for_cells(true);
        let target = self.target(request.sandbox.take())?;
        let paths = format!("{} -> {}", request.source, request.destination);
        let audit =
            self.begin_file_audit("file.move", &target, &request.request_id, &paths, &request.user)?;
        audit.end_with(self.change_file(&target, method, request).await)
    }

    pub(crate) async fn start_watch(self, mut request: StartWatchRequest) -> CallResult<StartWatchResponse> {
        validate::folder(&request.path)?;
        check_watch_id(&request.watch_id)?;
        let method = method!("StartWatch", request.user).for_cells(true);
        let target = self.target(request.sandbox.take())?;
        self.call_file_method(&target, method, request).await
    }

    pub(crate) async fn read_watch(self, mut request: ReadWatchRequest) -> CallResult<ReadWatchResponse> {
        check_watch_id(&request.watch_id)?;
        request.wait = validate::delay("wait", request.wait)?.min(LONGEST_WATCH_WAIT).try_into().ok();
        let target = self.target(request.sandbox.take())?;
        self.call_file_method(&target, method!("ReadWatch", "").for_cells(true), request).await
    }

    /// This wakes no sandbox. The watch of one that is paused gives way when its room is needed.
    pub(crate) async fn stop_watch(self, mut request: StopWatchRequest) -> CallResult<StopWatchResponse> {
        check_watch_id(&request.watch_id)?;
        let target = self.target(request.sandbox.take())?;
        if self.service.sandboxes.get(&target).await?.state != State::Running {
            return Ok(StopWatchResponse::default());
        }
        self.call_file_method(&target, method!("StopWatch", "").for_cells(true), request).await
    }

    pub(crate) async fn glob(self, mut request: GlobRequest) -> CallResult<GlobResponse> {
        validate::folder(&request.path)?;
        validate::pattern(&request.pattern)?;
        let method = method!("Glob", request.user);
        let target = self.target(request.sandbox.take())?;
        self.call_file_method(&target, method, request).await
    }

    pub(crate) async fn grep(self, mut request: GrepRequest) -> CallResult<GrepResponse> {
        validate::folder(&request.path)?;
        validate::pattern(&request.pattern)?;
        validate::pattern(&request.glob)?;
        let method = method!("Grep", request.user);
        let target = self.target(request.sandbox.take())?;
        self.call_file_method(&target, method, request).await
    }

    pub(crate) async fn upload_file(
        self,
        mut messages: Replies<UploadRequest>,
    ) -> CallResult<UploadResponse> {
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
        let method = method!("Upload", header.user);
        let target = self.target(header.sandbox.take())?;
        let audit = self.begin_file_audit("file.upload", &target, "", &header.path, &header.user)?;
        let first = UploadRequest { part: Some(Part::Header(header)) };
        audit.end_with(self.upload_to_guest(&target, method, first, messages).await)
    }

    pub(crate) async fn download_file(
        self,
        mut request: DownloadRequest,
    ) -> CallResult<Replies<DownloadResponse>> {
        validate::path(&request.path)?;
        let mut size = DownloadSize { offset: request.offset, left: None };
        let method = method!("Download", request.user);
        let target = self.target(request.sandbox.take())?;
        let audit = self.begin_file_audit("file.download", &target, "", &request.path, &request.user)?;
        let opened = self.stream_from_guest(&target, Purpose::Work, method, GUEST_TIMEOUT, request).await;
        let replies = audit.end_with(opened)?;
        Ok(replies.map(move |reply| size.check(reply?)).boxed())
    }

    pub(crate) async fn upload_tree(
        self,
        mut messages: Replies<UploadTreeRequest>,
    ) -> CallResult<UploadTreeResponse> {
        use upload_tree_request::Part;
        let Some(Part::Header(mut header)) = messages.try_next().await?.and_then(|message| message.part)
        else {
            return Err(validate::no_header());
        };
        validate::folder(&header.path)?;
        let method = method!("UploadTree", header.user);
        let target = self.target(header.sandbox.take())?;
        let audit = self.begin_file_audit("file.upload", &target, "", &header.path, &header.user)?;
        let first = UploadTreeRequest { part: Some(Part::Header(header)) };
        audit.end_with(self.upload_to_guest(&target, method, first, messages).await)
    }

    pub(crate) async fn download_tree(
        self,
        mut request: DownloadTreeRequest,
    ) -> CallResult<Replies<DownloadTreeResponse>> {
        validate::folder(&request.path)?;
        let method = method!("DownloadTree", request.user);
        let target = self.target(request.sandbox.take())?;
        let audit = self.begin_file_audit("file.download", &target, "", &request.path, &request.user)?;
        let opened = self.stream_from_guest(&target, Purpose::Work, method, GUEST_TIMEOUT, request).await;
        audit.end_with(opened)
    }
}

impl Call {
    /// Passes a file request to the guest. It counts as work, and is repeated if the link is cut.
    async fn call_file_method<Q, R>(&self, target: &Target, method: Method, request: Q) -> CallResult<R>
    where
        Q: Message + Clone + 'static,
        R: Message + Default + 'static,
    {
        self.call_guest(target, Purpose::Work, method, GUEST_TIMEOUT, request).await
    }

    /// Works like [`Self::call_file_method`], for a request that takes room.
    async fn change_file<Q, R>(&self, target: &Target, method: Method, request: Q) -> CallResult<R>
    where
        Q: Message + Clone + 'static,
        R: Message + Default + 'static,
    {
        let lease = self.service.sandboxes.lease(target, Purpose::Work).await?;
        self.service.sandboxes.check_room_for_writes(lease.record())?;
        Ok(self.call_leased_guest(lease, method, GUEST_TIMEOUT, request).await?.0)
    }
}

/// Checks that a download sends no more than the size that its header announced.
struct DownloadSize {
    offset: u64,
    /// How many bytes may still come. It is `None` until the header has arrived.
    left: Option<u64>,
}

impl DownloadSize {
    fn check(&mut self, reply: DownloadResponse) -> Result<DownloadResponse, CallError> {
        use download_response::Part;
        self.left = match (&reply.part, self.left) {
            (Some(Part::Header(header)), None) => {
                header.entry.as_ref().and_then(|entry| entry.size_bytes.checked_sub(self.offset))
            }
            (Some(Part::Data(data)), Some(left)) if !data.is_empty() => left.checked_sub(data.len() as u64),
            _ => None,
        };
        if self.left.is_none() {
            return Err(misbehaved("a download that does not match its header"));
        }
        Ok(reply)
    }
}
