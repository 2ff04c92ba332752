//! Streaming files and trees in and out.

use berth_proto::v1::{self, download_response, upload_request, upload_tree_request};
use bytes::Bytes;
use tokio::io::AsyncRead;
use tonic::Streaming;

use crate::{Entry, Error, ErrorKind, Result, Sandbox, connection::call, retry::Resuming, upload::Envelope};

/// A download into memory is limited to this size, since a sandbox can make a sparse file of any size.
const IN_MEMORY_BYTES: u64 = 1 << 30;

impl Sandbox {
    /// Streams `source` to a file, and returns its size. `mode` defaults to the old file's, or 0644.
    ///
    /// If the call fails or is dropped, the old file stays whole. It waits out a rate limit, but is not
    /// repeated after a fault, since `source` cannot be read again.
    pub async fn upload(&self, path: &str, mode: Option<u32>, source: impl AsyncRead + Unpin) -> Result<u64> {
        use upload_request::Part;
        let message = |part| v1::UploadRequest { part: Some(part) };
        let header =
            v1::UploadHeader { sandbox: self.reference(), user: self.user.clone(), path: path.into(), mode };
        let envelope = Envelope {
            first: message(Part::Header(header)),
            data: |data| v1::UploadRequest { part: Some(Part::Data(data)) },
            last: Some(message(Part::Commit(v1::Commit {}))),
        };
        let call = |messages| async { self.connection.files().upload(messages).await };
        Ok(envelope.send(&self.connection, source, call).await?.size_bytes)
    }

    /// Unpacks an uncompressed tar over a directory, and returns the size of its files together.
    pub async fn upload_tree(&self, path: &str, tar: impl AsyncRead + Unpin) -> Result<u64> {
        use upload_tree_request::Part;
        let message = |part| v1::UploadTreeRequest { part: Some(part) };
        let header =
            v1::UploadTreeHeader { sandbox: self.reference(), user: self.user.clone(), path: path.into() };
        let envelope = Envelope {
            first: message(Part::Header(header)),
            data: |data| v1::UploadTreeRequest { part: Some(Part::Data(data)) },
            last: None,
        };
        let call = |messages| async { self.connection.files().upload_tree(messages).await };
        Ok(envelope.send(&self.connection, tar, call).await?.size_bytes)
    }

    /// Opens a file for streaming out.
    pub async fn download(&self, path: &str) -> Result<Download> {
        let mut request = v1::DownloadRequest {
            sandbox: self.reference(),
            user: self.user.clone(),
            path: path.into(),
            ..Default::default()
        };
        let connection = &self.connection;
        let mut replies = Resuming::new();
        let open = || async { connection.once(connection.files().download(request.clone())).await };
        let header = header(replies.next(connection, false, open).await?)?;
        request.version = header.version;
        Ok(Download { sandbox: self.clone(), request, entry: Entry::of(header.entry)?, replies })
    }

    /// Streams out the contents of a directory as a tar. Treat that tar as untrusted.
    pub async fn download_tree(&self, path: &str) -> Result<TreeDownload> {
        let request =
            v1::DownloadTreeRequest { sandbox: self.reference(), user: self.user.clone(), path: path.into() };
        let stream = call!(self.connection, files.download_tree(request))?;
        Ok(TreeDownload { sandbox: self.clone(), stream })
    }
}

/// A download of one file. It resumes if its connection drops.
#[derive(Debug)]
pub struct Download {
    sandbox: Sandbox,
    /// This request asks for whatever has not arrived yet.
    request: v1::DownloadRequest,
    entry: Entry,
    replies: Resuming<v1::DownloadResponse>,
}

impl Download {
    /// Returns the file as it was when opened.
    pub fn entry(&self) -> &Entry {
        &self.entry
    }

    /// Returns the next bytes, or `None` once all have arrived.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        let connection = &self.sandbox.connection;
        let request = &self.request;
        // Each new stream begins with a header. It is read here, so that it does not count as progress and
        // reset the retries.
        let reopen = || async {
            let mut stream = connection.once(connection.files().download(request.clone())).await?;
            let first = stream.message().await.map_err(|status| connection.error(&status))?;
            header(first)?;
            Ok(stream)
        };
        let reply = self.replies.next(connection, request.offset >= self.entry.size, reopen).await?;
        match reply.map(|reply| reply.part) {
            Some(Some(download_response::Part::Data(data))) => {
                self.request.offset += data.len() as u64;
                Ok(Some(data))
            }
            Some(_) => Err(Error::malformed("data")),
            None => Ok(None),
        }
    }

    /// Reads the rest of the file into memory. More than 1 GiB is refused; read such a file with
    /// [`Self::chunk`].
    pub async fn bytes(mut self) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            all.extend_from_slice(&chunk);
            let to_come = self.entry.size.saturating_sub(self.request.offset);
            if to_come.saturating_add(all.len() as u64) > IN_MEMORY_BYTES {
                let message = format!("{:?} is over 1 GiB; read it in chunks", self.request.path);
                return Err(Error::new(ErrorKind::TooLarge, message));
            }
        }
        Ok(all)
    }
}

fn header(first: Option<v1::DownloadResponse>) -> Result<v1::DownloadHeader> {
    match first.ok_or_else(Error::cut_short)?.part {
        Some(download_response::Part::Header(header)) => Ok(header),
        _ => Err(Error::malformed("header")),
    }
}

/// A download of a directory as a tar. A dropped connection is an error, since a tree cannot be resumed.
#[derive(Debug)]
pub struct TreeDownload {
    sandbox: Sandbox,
    stream: Streaming<v1::DownloadTreeResponse>,
}

impl TreeDownload {
    /// The next bytes, or `None` once all have arrived.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        match self.stream.message().await {
            Ok(message) => Ok(message.map(|message| message.data)),
            Err(status) => Err(self.sandbox.connection.error(&status)),
        }
    }
}
