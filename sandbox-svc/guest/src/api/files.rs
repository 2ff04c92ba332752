//! Implements `berth.v1.FileService`.

use std::path::Path;

use berth_files::{self as files, Content, disk};
use berth_proto::v1::{file_service_server::FileService, *};
use tonic::{Request, Response, Status, Streaming};

use super::{
    Api, Replies, Reply,
    paths::{failed, failed_change, is_in_tmp, resolve},
};

const DEFAULT_READ_LINES: u64 = 2000;

impl Api {
    /// Runs `operation` on `path` with the user's rights.
    async fn read_as_user<T: Send + 'static>(
        &self,
        path: String,
        operation: impl FnOnce(&Path) -> Result<T, files::Error> + Send + 'static,
    ) -> Result<T, Status> {
        self.threads.run(move || operation(&resolve(&path)?).map_err(failed)).await
    }

    /// Fails if `bytes` more would not fit, unless this is a retry, or `path` is not on the disk.
    pub(super) async fn reserve(
        &self,
        path: &str,
        bytes: usize,
        request_id: Option<&str>,
    ) -> Result<(), Status> {
        if bytes == 0 {
            return Ok(());
        }
        if path.starts_with("/tmp/") {
            // /tmp is in memory, but a symbolic link there may lead to the disk.
            let path = path.to_owned();
            if self.threads.run(move || Ok(is_in_tmp(&resolve(&path)?))).await? {
                return Ok(());
            }
        }
        match self.disk.reserve(bytes as u64).await {
            Err(_) if request_id.is_some_and(|id| self.once.is_known(id)) => Ok(()),
            reserved => reserved,
        }
    }
}

#[tonic::async_trait]
impl FileService for Api {
    async fn stat(&self, request: Request<StatRequest>) -> Reply<StatResponse> {
        let found = self.read_as_user(request.into_inner().path, disk::stat).await?;
        Ok(Response::new(StatResponse { entry: Some(entry(found)) }))
    }

    async fn ls(&self, request: Request<LsRequest>) -> Reply<LsResponse> {
        let listing = self.read_as_user(request.into_inner().path, disk::ls).await?;
        Ok(Response::new(LsResponse {
            entries: listing.entries.into_iter().map(entry).collect(),
            truncated: listing.truncated,
        }))
    }

    async fn read(&self, request: Request<ReadRequest>) -> Reply<ReadResponse> {
        let ReadRequest { path, offset, limit, .. } = request.into_inner();
        let limit = limit.unwrap_or(DEFAULT_READ_LINES);
        let content = match self.read_as_user(path, move |path| disk::read(path, offset, limit)).await? {
            Content::Binary(bytes) => Some(read_response::Content::Binary(bytes.into())),
            Content::Text(files::Page {
                text,
                start_line,
                end_line,
                total_lines,
                next_offset,
                truncated,
                ..
            }) => Some(read_response::Content::Page(Page {
                text,
                start_line,
                end_line,
                total_lines,
                next_offset,
                truncated,
            })),
            _ => None,
        };
        Ok(Response::new(ReadResponse { content }))
    }

    async fn write(&self, request: Request<WriteRequest>) -> Reply<WriteResponse> {
        let WriteRequest { path, content, request_id, .. } = request.into_inner();
        self.reserve(&path, content.len(), Some(&request_id)).await?;
        let once = self.once.clone();
        let write = move || {
            let file = resolve(&path)?;
            once.run(&request_id, &[b"write", path.as_bytes(), &content], || {
                disk::write(&file, &content).map(|_| 0).map_err(failed_change(&file))
            })
        };
        self.threads.run(write).await?;
        Ok(Response::new(WriteResponse {}))
    }

    async fn edit(&self, request: Request<EditRequest>) -> Reply<EditResponse> {
        let EditRequest { path, old_text, new_text, replace_all, request_id, .. } = request.into_inner();
        self.reserve(&path, new_text.len().saturating_sub(old_text.len()), Some(&request_id)).await?;
        // Replacing every occurrence can add more than was reserved.
        let _active = replace_all.then(|| self.disk.activity());
        let once = self.once.clone();
        let edit = move || {
            let file = resolve(&path)?;
            let parts =
                [b"edit", path.as_bytes(), old_text.as_bytes(), new_text.as_bytes(), &[replace_all.into()]];
            once.run(&request_id, &parts, || {
                disk::edit(&file, &old_text, &new_text, replace_all).map_err(failed_change(&file))
            })
        };
        Ok(Response::new(EditResponse { occurrences: self.threads.run(edit).await? }))
    }

    async fn delete(&self, request: Request<DeleteRequest>) -> Reply<DeleteResponse> {
        let DeleteRequest { path, request_id, .. } = request.into_inner();
        let once = self.once.clone();
        let delete = move || {
            let file = resolve(&path)?;
            once.run(&request_id, &[b"delete", path.as_bytes()], || {
                disk::delete(&file).map(|_| 0).map_err(failed_change(&file))
            })
        };
        self.threads.run(delete).await?;
        Ok(Response::new(DeleteResponse {}))
    }

    async fn glob(&self, request: Request<GlobRequest>) -> Reply<GlobResponse> {
        let GlobRequest { pattern, path, .. } = request.into_inner();
        let found = self.read_as_user(path, move |root| disk::glob(root, &pattern)).await?;
        let truncation = truncation(found.truncation).into();
        Ok(Response::new(GlobResponse { entries: found.items.into_iter().map(entry).collect(), truncation }))
    }

    async fn grep(&self, request: Request<GrepRequest>) -> Reply<GrepResponse> {
        let GrepRequest { pattern, path, glob, max_count, .. } = request.into_inner();
        let glob = (!glob.is_empty()).then_some(glob);
        let max_count = (max_count > 0).then_some(max_count);
        let found = self
            .read_as_user(path, move |root| disk::grep(root, &pattern, glob.as_deref(), max_count))
            .await?;
        let truncation = truncation(found.truncation).into();
        let matches =
            found.items.into_iter().map(|files::Match { path, line, text, .. }| Match { path, line, text });
        Ok(Response::new(GrepResponse { matches: matches.collect(), truncation }))
    }

    async fn upload(&self, request: Request<Streaming<UploadRequest>>) -> Reply<UploadResponse> {
        self.receive_file(request.into_inner()).await.map(Response::new)
    }

    type DownloadStream = Replies<DownloadResponse>;

    async fn download(&self, request: Request<DownloadRequest>) -> Reply<Self::DownloadStream> {
        self.send_file(request.into_inner()).await.map(Response::new)
    }

    async fn upload_tree(&self, request: Request<Streaming<UploadTreeRequest>>) -> Reply<UploadTreeResponse> {
        self.receive_tree(request.into_inner()).await.map(Response::new)
    }

    type DownloadTreeStream = Replies<DownloadTreeResponse>;

    async fn download_tree(&self, request: Request<DownloadTreeRequest>) -> Reply<Self::DownloadTreeStream> {
        self.send_tree(request.into_inner()).await.map(Response::new)
    }
}

pub(super) fn entry(entry: files::Entry) -> Entry {
    let kind = match entry.kind {
        files::EntryKind::File => EntryKind::File,
        files::EntryKind::Directory => EntryKind::Directory,
        files::EntryKind::Symlink => EntryKind::Symlink,
        _ => EntryKind::Other,
    };
    Entry {
        path: entry.path,
        kind: kind.into(),
        size_bytes: entry.size,
        mode: entry.mode,
        modified_at: entry.modified.map(Into::into),
    }
}

fn truncation(truncation: Option<files::Truncation>) -> Truncation {
    match truncation {
        None => Truncation::Unspecified,
        Some(files::Truncation::Time) => Truncation::Time,
        Some(files::Truncation::Unreadable) => Truncation::Unreadable,
        Some(_) => Truncation::Limit,
    }
}
