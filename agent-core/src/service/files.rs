//! Reads a file from where a thread's agent works, and holds it to its review if it has one.

use berth_client::Sandbox;
use berth_proto::v1::{self, Reason};
use bytes::Bytes;

use super::{Caller, Core, Record, ServiceError, ServiceResult};
use crate::{Context, backend::Files, conversation::ReviewedFiles, error::BackendErrorKind, path};

/// A path in a thread's sandbox or, with none, in the thread itself.
pub(super) struct ThreadFile {
    pub(super) sandbox: Option<Sandbox>,
    pub(super) path: String,
    /// The reviews that the content must agree with.
    pub(super) reviews: Vec<ReviewedFiles>,
}

impl Core {
    pub(super) async fn file(
        &self,
        caller: &Caller,
        request: v1::GetThreadFileRequest,
    ) -> ServiceResult<Bytes> {
        let record = self.find(caller, &request.thread_id).await?;
        let file = self.file_for(caller, &record, &request.path).await?;
        if let Some(sandbox) = &file.sandbox
            && sandbox.stat(&file.path).await?.size > berth_proto::limits::CONTENT_BYTES as u64
        {
            let message = format!("{:?} is over 16 MiB; get it from the sandbox", request.path);
            return Err(ServiceError::new(Reason::TooLarge, message));
        }
        self.whole_content(&record, &file).await
    }

    /// Finds a file for a caller. A reviewer must see what the tool will get, and not what the user has put there
    /// for the time of the review.
    pub(super) async fn file_for(
        &self,
        caller: &Caller,
        record: &Record,
        path: &str,
    ) -> ServiceResult<ThreadFile> {
        let mut file = self.find_file(record, path).await?;
        if caller.is_application() {
            let waiting = self.state(&record.id).await?.approvals();
            let reviews = waiting.into_iter().filter_map(|approval| approval.gate.files);
            file.reviews = reviews.filter(|review| review.has(&file.path)).collect();
        }
        Ok(file)
    }

    pub(super) async fn find_file(&self, record: &Record, path: &str) -> ServiceResult<ThreadFile> {
        let sandbox = match &record.sandbox_key {
            Some(key) => Some(self.sandboxes_of(record)?.get(key).await?),
            None => None,
        };
        let path = path::absolute(sandbox.as_ref().map_or("/", Sandbox::workdir), path);
        let path = path.map_err(|cause| ServiceError::new(Reason::InvalidArgument, cause.to_string()))?;
        Ok(ThreadFile { sandbox, path, reviews: Vec::new() })
    }

    pub(super) async fn whole_content(&self, record: &Record, file: &ThreadFile) -> ServiceResult<Bytes> {
        let path = &file.path;
        let missing = || ServiceError::new(Reason::FileNotFound, format!("the thread has no file {path:?}"));
        let content = match &file.sandbox {
            None => self.state(&record.id).await?.file(path).ok_or_else(missing)?,
            Some(sandbox) => match Files::download(sandbox, path, &Context::new()).await {
                Err(cause) if cause.kind() == BackendErrorKind::NotFound => return Err(missing()),
                content => content.map_err(|cause| ServiceError::new(Reason::FileIo, cause.to_string()))?,
            },
        };
        for review in &file.reviews {
            review.check(path, &content).map_err(|cause| ServiceError::new(Reason::FileChanged, cause))?;
        }
        Ok(content)
    }
}
