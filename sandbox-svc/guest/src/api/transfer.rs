//! Streams files and trees in and out.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::{FileExt, MetadataExt},
    path::PathBuf,
    sync::Arc,
};

use berth_files::{disk, disk::Replacement, tree};
use berth_proto::{error, limits::CHUNK_BYTES, v1::*};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tonic::{Status, Streaming};

use super::{
    Api, Replies,
    entries::entry,
    paths::{failed, failed_change, resolve},
    pump,
};
use crate::user::{self, UserThreads};

/// Files in /proc claim to be empty, and some of them never end.
const UNSIZED_FILE_BYTES: u64 = 4 << 20;
/// Files in /sys claim the length of a page. A longer one with no blocks is all holes.
const PAGE_BYTES: u64 = 64 << 10;

impl Api {
    pub(super) async fn receive_file(
        &self,
        mut messages: Streaming<UploadRequest>,
    ) -> Result<UploadResponse, Status> {
        use upload_request::Part;
        let Some(Part::Header(header)) = messages.message().await?.and_then(|message| message.part) else {
            return Err(out_of_order());
        };
        let account = user::named(&header.user)?;
        let path = resolve(&header.path, &account)?;
        let _writer = self.saver.as_ref().map(|saver| saver.writer());
        let begin = move || {
            let file = Replacement::begin(&path, header.mode).map_err(failed_change(&path))?;
            Ok((Arc::new(path), file))
        };
        let (path, mut file) = self.threads.run_as(&account, begin).await?;
        loop {
            let path = path.clone();
            match messages.message().await?.map(|message| message.part) {
                Some(Some(Part::Data(data))) => {
                    self.reserve(data.len(), None).await?;
                    file = self
                        .threads
                        .run_as(&account, move || {
                            file.write(&data).map(|_| file).map_err(failed_change(&path))
                        })
                        .await?;
                }
                Some(Some(Part::Commit(_))) => {
                    let size_bytes = self
                        .threads
                        .run_as(&account, move || file.commit().map_err(failed_change(&path)))
                        .await?;
                    return Ok(UploadResponse { size_bytes });
                }
                Some(_) => return Err(out_of_order()),
                None => {
                    return Err(error(
                        Reason::InvalidArgument,
                        "the upload ended without a `commit` message, so nothing was changed",
                    ));
                }
            }
        }
    }

    pub(super) async fn send_file(
        &self,
        request: DownloadRequest,
    ) -> Result<Replies<DownloadResponse>, Status> {
        use download_response::Part;
        let offset = request.offset;
        let account = user::named(&request.user)?;
        let path = resolve(&request.path, &account)?;
        let (source, header) = self.threads.run_as(&account, move || Source::open(path, &request)).await?;
        let threads = self.threads.clone();
        let source = Arc::new(source);
        let data = stream::try_unfold(offset, move |offset| source.clone().chunk(offset, threads.clone()));
        let parts = stream::iter([Ok(Part::Header(header))]).chain(data.map(|data| data.map(Part::Data)));
        Ok(parts.map(|part| Ok(DownloadResponse { part: Some(part?) })).boxed())
    }

    pub(super) async fn receive_tree(
        &self,
        mut messages: Streaming<UploadTreeRequest>,
    ) -> Result<UploadTreeResponse, Status> {
        use upload_tree_request::Part;
        let Some(Part::Header(header)) = messages.message().await?.and_then(|message| message.part) else {
            return Err(out_of_order());
        };
        let account = user::named(&header.user)?;
        let folder = resolve(&header.path, &account)?;
        let chunks = messages.map(|message| match message?.part {
            Some(Part::Data(data)) => Ok(data),
            _ => Err(out_of_order()),
        });
        let unpack = move |tar| tree::unpack(tar, &folder).map_err(failed_change(&folder));
        let reserve = |bytes| self.reserve(bytes, None);
        let totals = self.consume(account, chunks, reserve, unpack).await?;
        Ok(UploadTreeResponse { entries: totals.entries, size_bytes: totals.bytes })
    }

    pub(super) async fn send_tree(
        &self,
        request: DownloadTreeRequest,
    ) -> Result<Replies<DownloadTreeResponse>, Status> {
        let account = user::named(&request.user)?;
        let folder = resolve(&request.path, &account)?;
        let chunks = pump::produce(account, move |out| tree::pack(&folder, out).map_err(failed)).await?;
        Ok(chunks.map(|data| Ok(DownloadTreeResponse { data: data? })).boxed())
    }
}

fn out_of_order() -> Status {
    error(Reason::InvalidArgument, "an upload is one `header` message and then its `data` messages")
}

/// A file being downloaded.
enum Source {
    OnDisk { file: File, path: PathBuf, size: u64 },
    InMemory(Bytes),
}

impl Source {
    fn open(path: PathBuf, request: &DownloadRequest) -> Result<(Self, DownloadHeader), Status> {
        let io_failed = |cause| failed(berth_files::Error::io(cause, &path));
        let (file, found) = disk::open(&path).map_err(failed)?;
        let metadata = file.metadata().map_err(io_failed)?;
        let version = format!(
            "{:x}-{:x}-{:x}.{:x}",
            metadata.ino(),
            metadata.len(),
            metadata.ctime(),
            metadata.ctime_nsec()
        );
        if !request.version.is_empty() && request.version != version {
            return Err(changed(&path));
        }
        let mut entry = entry(found);
        let source = if metadata.blocks() == 0 && metadata.len() <= PAGE_BYTES {
            let mut content = Vec::new();
            (&file).take(UNSIZED_FILE_BYTES + 8).read_to_end(&mut content).map_err(io_failed)?;
            if content.len() as u64 > UNSIZED_FILE_BYTES {
                return Err(error(
                    Reason::TooLarge,
                    format!(
                        "{path:?} has no fixed size and is too long; copy the part you need to a file first"
                    ),
                ));
            }
            entry.size_bytes = content.len() as u64;
            Self::InMemory(content.into())
        } else {
            Self::OnDisk { file, path, size: entry.size_bytes }
        };
        if request.offset > entry.size_bytes {
            return Err(error(
                Reason::OffsetPastEnd,
                format!("offset {} is past the file's {} bytes", request.offset, entry.size_bytes),
            ));
        }
        Ok((source, DownloadHeader { entry: Some(entry), version }))
    }

    /// Returns the chunk at `offset` and the offset of the next one, or `None` at the end.
    async fn chunk(
        self: Arc<Self>,
        offset: u64,
        threads: UserThreads,
    ) -> Result<Option<(Bytes, u64)>, Status> {
        let read = move || match &*self {
            Self::InMemory(content) => {
                Ok(content.slice(offset as usize..content.len().min(offset as usize + CHUNK_BYTES)))
            }
            Self::OnDisk { file, path, size } => {
                let mut data = vec![0; (size - offset).min(CHUNK_BYTES as u64) as usize];
                match file.read_exact_at(&mut data, offset) {
                    Ok(()) => Ok(data.into()),
                    Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Err(changed(path)),
                    Err(cause) => Err(failed(berth_files::Error::io(cause, path))),
                }
            }
        };
        let data: Bytes = threads.run(read).await?;
        let next = offset + data.len() as u64;
        Ok((next > offset).then_some((data, next)))
    }
}

fn changed(path: &std::path::Path) -> Status {
    error(Reason::FileChanged, format!("{path:?} changed during its download; download it again"))
}
