//! Implements `berth.v1.FileService`.

use std::path::Path;

use berth_files::{self as files, Content, disk};
use berth_proto::v1::{file_service_server::FileService, *};
use tonic::{Request, Response, Status, Streaming};

use super::{
    Api, Replies, Reply,
    entries::{self, entry},
    paths::{failed, failed_change, resolve},
};
use crate::user;

const DEFAULT_READ_LINES: u64 = 2000;
const DIRECTORY_BYTES: usize = 4096;

impl Api {
    /// Runs `operation` on `path` with the rights of the user that a call names.
    async fn read_as<T: Send + 'static>(
        &self,
        user: &str,
        path: &str,
        operation: impl FnOnce(&Path) -> Result<T, files::Error> + Send + 'static,
    ) -> Result<T, Status> {
        let account = user::named(user)?;
        let path = resolve(path, &account)?;
        self.threads.run_as(&account, move || operation(&path).map_err(failed)).await
    }

    /// Works like [`Self::read_as`], for an operation that changes files.
    async fn change_as<T: Send + 'static>(
        &self,
        user: &str,
        path: &str,
        operation: impl FnOnce(&Path) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let account = user::named(user)?;
        let path = resolve(path, &account)?;
        let writer = self.saver.as_ref().map(|saver| saver.writer());
        let change = move || {
            let _writer = writer;
            operation(&path)
        };
        self.threads.run_as(&account, change).await
    }

    /// Moves at most once, in the given way. Returns false, and leaves the id unused, if that way cannot do it.
    async fn try_move(
        &self,
        request: &MoveRequest,
        way: fn(&Path, &Path) -> files::Result<bool>,
    ) -> Result<bool, Status> {
        let MoveRequest { source, destination, request_id, user, .. } = request.clone();
        let to = resolve(&destination, &*user::named(&user)?)?;
        let once = self.once.clone();
        let attempt = move |from: &Path| {
            let mut is_possible = true;
            let moved = once.run(&request_id, &[b"move", source.as_bytes(), destination.as_bytes()], || {
                is_possible = way(from, &to).map_err(failed_change(&to))?;
                if is_possible { Ok(0) } else { Err(Status::aborted("")) }
            });
            if is_possible { moved.map(|_| true) } else { Ok(false) }
        };
        self.change_as(&user, &request.source, attempt).await
    }

    /// Fails if `bytes` more would not fit, unless this is a retry.
    pub(super) async fn reserve(&self, bytes: usize, request_id: Option<&str>) -> Result<(), Status> {
        if bytes == 0 {
            return Ok(());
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
        let StatRequest { path, user, no_follow, .. } = request.into_inner();
        let found = self.read_as(&user, &path, move |path| entries::stat(path, !no_follow)).await?;
        Ok(Response::new(StatResponse { entry: Some(found) }))
    }

    async fn ls(&self, request: Request<LsRequest>) -> Reply<LsResponse> {
        let LsRequest { path, user, .. } = request.into_inner();
        self.read_as(&user, &path, entries::ls).await.map(Response::new)
    }

    async fn read(&self, request: Request<ReadRequest>) -> Reply<ReadResponse> {
        let ReadRequest { path, offset, limit, user, .. } = request.into_inner();
        let limit = limit.unwrap_or(DEFAULT_READ_LINES);
        let content = match self.read_as(&user, &path, move |path| disk::read(path, offset, limit)).await? {
            Content::Binary(bytes) => Some(read_response::Content::Binary(bytes.into())),
            Content::Text(files::Page {
                text,
                start_line,
                end_line,
                total_lines,
                next_offset,
                truncated,
                guessed_encoding,
                ..
            }) => Some(read_response::Content::Page(Page {
                text,
                start_line,
                end_line,
                total_lines,
                next_offset,
                truncated,
                guessed_encoding: guessed_encoding.unwrap_or_default(),
            })),
            _ => None,
        };
        Ok(Response::new(ReadResponse { content }))
    }

    async fn write(&self, request: Request<WriteRequest>) -> Reply<WriteResponse> {
        let WriteRequest { path, content, request_id, user, .. } = request.into_inner();
        self.reserve(content.len(), Some(&request_id)).await?;
        let once = self.once.clone();
        let named = path.clone();
        let write = move |file: &Path| {
            once.run(&request_id, &[b"write", named.as_bytes(), &content], || {
                disk::write(file, &content).map(|_| 0).map_err(failed_change(file))
            })
        };
        self.change_as(&user, &path, write).await?;
        Ok(Response::new(WriteResponse {}))
    }

    async fn edit(&self, request: Request<EditRequest>) -> Reply<EditResponse> {
        let EditRequest { path, old_text, new_text, replace_all, request_id, user, .. } =
            request.into_inner();
        self.reserve(new_text.len().saturating_sub(old_text.len()), Some(&request_id)).await?;
        // Replacing every occurrence can add more than was reserved.
        let _active = replace_all.then(|| self.disk.activity());
        let once = self.once.clone();
        let named = path.clone();
        let edit = move |file: &Path| {
            let parts =
                [b"edit", named.as_bytes(), old_text.as_bytes(), new_text.as_bytes(), &[replace_all.into()]];
            once.run(&request_id, &parts, || {
                disk::edit(file, &old_text, &new_text, replace_all).map_err(failed_change(file))
            })
        };
        Ok(Response::new(EditResponse { occurrences: self.change_as(&user, &path, edit).await? }))
    }

    async fn delete(&self, request: Request<DeleteRequest>) -> Reply<DeleteResponse> {
        let DeleteRequest { path, request_id, user, .. } = request.into_inner();
        let once = self.once.clone();
        let named = path.clone();
        let delete = move |file: &Path| {
            once.run(&request_id, &[b"delete", named.as_bytes()], || {
                disk::delete(file).map(|_| 0).map_err(failed_change(file))
            })
        };
        self.change_as(&user, &path, delete).await?;
        Ok(Response::new(DeleteResponse {}))
    }

    async fn make_directory(&self, request: Request<MakeDirectoryRequest>) -> Reply<MakeDirectoryResponse> {
        let MakeDirectoryRequest { path, request_id, user, .. } = request.into_inner();
        self.reserve(DIRECTORY_BYTES, Some(&request_id)).await?;
        let once = self.once.clone();
        let named = path.clone();
        let make = move |folder: &Path| {
            once.run(&request_id, &[b"make", named.as_bytes()], || {
                disk::make_directory(folder).map(u64::from).map_err(failed_change(folder))
            })
        };
        Ok(Response::new(MakeDirectoryResponse { created: self.change_as(&user, &path, make).await? == 1 }))
    }

    async fn r#move(&self, request: Request<MoveRequest>) -> Reply<MoveResponse> {
        let request = request.into_inner();
        if !self.try_move(&request, disk::rename).await? {
            let bytes = self.read_as(&request.user, &request.source, disk::tree_bytes).await?;
            self.reserve(
                bytes.try_into().unwrap_or(usize::MAX).min(usize::MAX / 2),
                Some(&request.request_id),
            )
            .await?;
            self.try_move(&request, |from, to| disk::move_by_copy(from, to).map(|()| true)).await?;
        }
        Ok(Response::new(MoveResponse {}))
    }

    async fn start_watch(&self, request: Request<StartWatchRequest>) -> Reply<StartWatchResponse> {
        let StartWatchRequest { path, user, recursive, watch_id, .. } = request.into_inner();
        let account = user::named(&user)?;
        let folder = resolve(&path, &account)?;
        self.watches.start(watch_id, (folder, recursive), account, self.threads.clone()).await?;
        Ok(Response::new(StartWatchResponse {}))
    }

    async fn read_watch(&self, request: Request<ReadWatchRequest>) -> Reply<ReadWatchResponse> {
        let ReadWatchRequest { watch_id, after, wait, .. } = request.into_inner();
        let wait = wait.and_then(|wait| wait.try_into().ok()).unwrap_or_default();
        self.watches.read(&watch_id, after, wait).await.map(Response::new)
    }

    async fn stop_watch(&self, request: Request<StopWatchRequest>) -> Reply<StopWatchResponse> {
        Ok(Response::new(StopWatchResponse { existed: self.watches.stop(&request.into_inner().watch_id) }))
    }

    async fn glob(&self, request: Request<GlobRequest>) -> Reply<GlobResponse> {
        let GlobRequest { pattern, path, user, .. } = request.into_inner();
        let found = self.read_as(&user, &path, move |root| disk::glob(root, &pattern)).await?;
        let truncation = truncation(found.truncation).into();
        Ok(Response::new(GlobResponse { entries: found.items.into_iter().map(entry).collect(), truncation }))
    }

    async fn grep(&self, request: Request<GrepRequest>) -> Reply<GrepResponse> {
        let GrepRequest { pattern, path, glob, max_count, one_per_file, user, .. } = request.into_inner();
        let glob = (!glob.is_empty()).then_some(glob);
        let max_count = (max_count > 0).then_some(max_count);
        let search = move |root: &Path| {
            disk::run_grep(
                root,
                files::Grep::new(&pattern, glob.as_deref(), max_count)?.one_per_file(one_per_file),
            )
        };
        let found = self.read_as(&user, &path, search).await?;
        let matches = found.items.into_iter().map(|found| Match {
            path: found.path,
            line: found.line,
            text: found.text,
            further_lines: found.further_lines,
            is_ignored: found.is_ignored,
            guessed_encoding: found.guessed_encoding.unwrap_or_default(),
        });
        Ok(Response::new(GrepResponse {
            matches: matches.collect(),
            truncation: truncation(found.truncation).into(),
            binary_files: found.binary_files,
            further_binary_files: found.further_binary_files,
        }))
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

fn truncation(truncation: Option<files::Truncation>) -> Truncation {
    match truncation {
        None => Truncation::Unspecified,
        Some(files::Truncation::Time) => Truncation::Time,
        Some(files::Truncation::Unreadable) => Truncation::Unreadable,
        Some(_) => Truncation::Limit,
    }
}
