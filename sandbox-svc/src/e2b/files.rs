//! envd's plain routes, which stream files in and out.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use async_compression::tokio::bufread::GzipDecoder;
use berth_proto::{
    limits::CHUNK_BYTES,
    v1::{download_response, upload_request::Part, *},
};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{
    HeaderValue,
    header::{CONTENT_DISPOSITION, CONTENT_LENGTH, X_CONTENT_TYPE_OPTIONS},
};
use serde_json::{Value, json};
use tokio_util::io::{ReaderStream, StreamReader};

use super::{
    Result,
    exchange::{Exchange, Reply, next_piece, no_content, streamed},
    filesystem::{entry_at, name_of},
};
use crate::{
    RequestBody,
    budget::{LimitReached, PEER_TIMEOUT, Pool, WINDOW_BYTES, WORK_TIMEOUT},
    domain::{CallError, validate},
    link::Chunks,
};

/// A transfer holds the window of one stream, and a chunk at each step on its way.
const TRANSFER_BYTES: usize = WINDOW_BYTES + 8 * CHUNK_BYTES;
/// The parser of a form may be given this much without finding the start of a part or any of its data.
const UNPARSED_BYTES: usize = 1 << 20;
const MOST_FILES: usize = 10_000;

pub(super) async fn health(_: Exchange, _: RequestBody) -> Result<Reply> {
    no_content()
}

async fn make_room(exchange: &Exchange) -> Result<()> {
    exchange.meter.hold(Pool::Transfers, TRANSFER_BYTES, 0).await.map_err(LimitReached::into_rate_limited)?;
    exchange.meter.renew(WORK_TIMEOUT);
    Ok(())
}

pub(super) async fn download(exchange: Exchange, _: RequestBody) -> Result<Reply> {
    let path = exchange.path(&exchange.query("path").unwrap_or_default());
    make_room(&exchange).await?;
    let request =
        DownloadRequest { sandbox: exchange.reference(), path, user: exchange.user(), ..Default::default() };
    let mut replies = exchange.call().download_file(request).await?;
    let size = match replies.try_next().await?.and_then(|first| first.part) {
        Some(download_response::Part::Header(header)) => header.entry.unwrap_or_default().size_bytes,
        _ => return Err(crate::link::misbehaved("a download with no header")),
    };
    let meter = exchange.meter.clone();
    let data = replies.map_ok(move |reply| {
        meter.renew(PEER_TIMEOUT);
        if let Some(download_response::Part::Data(data)) = reply.part { data } else { Bytes::new() }
    });
    let mut reply = streamed("application/octet-stream", data);
    let headers = reply.headers_mut();
    headers.insert(CONTENT_LENGTH, size.into());
    // A browser must never show a sandbox's file as a page of the service's own origin.
    headers.insert(CONTENT_DISPOSITION, HeaderValue::from_static("attachment"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    Ok(reply)
}

pub(super) async fn upload(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    make_room(&exchange).await?;
    let (path, data) = (exchange.query("path"), decoded(&exchange, body)?);
    let kind = exchange.header("content-type").unwrap_or_default();
    if !kind.to_ascii_lowercase().starts_with("multipart/") {
        let path = path.ok_or_else(|| validate::invalid("the upload has no `path`; add it to the query"))?;
        return exchange.large_reply(json!([store(&exchange, &path, data).await?]).to_string().into()).await;
    }
    let mut form = Form::new(data, multer::parse_boundary(kind).map_err(malformed)?);
    let mut stored = Vec::new();
    while let Some((name, data)) = form.next_file().await? {
        if stored.len() == MOST_FILES || (path.is_some() && !stored.is_empty()) {
            let message = format!(
                "one upload has up to {MOST_FILES} files, or one if it has a `path`; those so far are stored"
            );
            return Err(CallError::new(Reason::TooLarge, message));
        }
        let path = path
            .clone()
            .or(name)
            .ok_or_else(|| validate::invalid("a file has no name; give it a `filename`"))?;
        stored.push(store(&exchange, &path, data).await?);
    }
    exchange.large_reply(json!(stored).to_string().into()).await
}

/// Returns the request's data, without any compression.
fn decoded(exchange: &Exchange, body: RequestBody) -> Result<Chunks> {
    let pieces = stream::try_unfold((body, exchange.meter.clone()), async |(mut body, meter)| {
        meter.renew(PEER_TIMEOUT);
        let piece = next_piece(&mut body).await?;
        meter.renew(WORK_TIMEOUT);
        Ok::<_, CallError>(piece.map(|piece| (piece, (body, meter))))
    });
    match exchange.header("content-encoding") {
        None | Some("identity") => Ok(pieces.boxed()),
        Some("gzip") => Ok(gunzip(pieces.boxed())),
        Some(other) => {
            Err(validate::invalid(format!("an upload cannot be in {other:.20}; use gzip, or no compression")))
        }
    }
}

fn gunzip(pieces: Chunks) -> Chunks {
    let mut decoder = GzipDecoder::new(StreamReader::new(pieces.map_err(io::Error::other)));
    decoder.multiple_members(true);
    let data = ReaderStream::with_capacity(decoder, CHUNK_BYTES);
    data.map_err(|cause| {
        validate::invalid(format!("the upload is not whole gzip data ({cause}); send it again"))
    })
    .boxed()
}

/// Stores one file, and describes it. The file changes only if all of its data arrives.
async fn store(exchange: &Exchange, path: &str, data: Chunks) -> Result<Value> {
    validate::path(path)?;
    let header = UploadHeader {
        sandbox: exchange.reference(),
        path: exchange.path(path),
        user: exchange.user(),
        mode: None,
    };
    let parts = stream::iter([Ok(Part::Header(header))])
        .chain(data.map_ok(Part::Data))
        .chain(stream::iter([Ok(Part::Commit(Commit {}))]));
    exchange.call().upload_file(parts.map_ok(|part| UploadRequest { part: Some(part) }).boxed()).await?;
    let path = entry_at(exchange, path).await?.path;
    Ok(json!({"name": name_of(&path), "type": "file", "path": path}))
}

fn malformed(cause: multer::Error) -> CallError {
    validate::invalid(format!("the upload is not a whole multipart form ({cause:.200}); send it again"))
}

/// The files of a multipart form, read in bounded memory.
struct Form {
    parts: multer::Multipart<'static>,
    /// How much the parser has been given since it last returned anything.
    unparsed: Arc<AtomicUsize>,
}

impl Form {
    fn new(data: Chunks, boundary: String) -> Self {
        let unparsed = Arc::new(AtomicUsize::new(0));
        let counter = unparsed.clone();
        let data = data.and_then(move |piece| {
            let bytes = counter.fetch_add(piece.len(), Ordering::Relaxed);
            async move {
                // The parser buffers all that is ready, so no two pieces may be ready at once.
                tokio::task::yield_now().await;
                validate::size("a part's header", bytes, UNPARSED_BYTES, "check the form's boundary")
                    .map(|()| piece)
            }
        });
        // The parser takes a form for cut short if its first boundary and its end are ready at once.
        let pause = stream::once(tokio::task::yield_now()).filter_map(async |()| None);
        Self { parts: multer::Multipart::new(data.chain(pause), boundary), unparsed }
    }

    /// Returns the name and the data of the next part that is a file.
    async fn next_file(&mut self) -> Result<Option<(Option<String>, Chunks)>> {
        while let Some(part) = self.parts.next_field().await.map_err(malformed)? {
            self.unparsed.store(0, Ordering::Relaxed);
            if part.name() == Some("file") {
                // This is how the SDKs write a backslash and a quotation mark.
                let name = part.file_name().map(|name| name.replace("\\\\", "\\").replace("%22", "\""));
                let unparsed = self.unparsed.clone();
                let data = part.map_err(malformed).inspect_ok(move |_| unparsed.store(0, Ordering::Relaxed));
                return Ok(Some((name, data.boxed())));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORM: &str = "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a/漢 %22.txt\"\r\n\r\none\r\n--c\r\n\
                        --b\r\nContent-Disposition: form-data; name=\"other\"\r\n\r\nx\r\n\
                        --b\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n\r\n--b--\r\n";

    fn in_pieces(bytes: &[u8], step: usize) -> Chunks {
        stream::iter(Vec::from_iter(bytes.chunks(step).map(|piece| Ok(Bytes::copy_from_slice(piece)))))
            .boxed()
    }

    async fn files(data: Chunks) -> Result<Vec<(Option<String>, Vec<u8>)>> {
        let (mut form, mut files) = (Form::new(data, "b".into()), Vec::new());
        while let Some((name, data)) = form.next_file().await? {
            files.push((name, data.try_collect::<Vec<_>>().await?.concat()));
        }
        Ok(files)
    }

    #[test]
    fn fuzz_forms_and_gzip() {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let wanted = [(Some("a/漢 \".txt".into()), b"one\r\n--c".to_vec()), (None, vec![])];
        for step in 1..=FORM.len() {
            assert_eq!(runtime.block_on(files(in_pieces(FORM.as_bytes(), step))).unwrap(), wanted);
        }
        let mut zipped = Vec::new();
        let mut encoder = async_compression::tokio::bufread::GzipEncoder::new(FORM.as_bytes());
        runtime.block_on(tokio::io::copy(&mut encoder, &mut zipped)).unwrap();
        assert_eq!(runtime.block_on(files(gunzip(in_pieces(&zipped, 7)))).unwrap(), wanted);

        berth_fuzz::run(1000, |rng| {
            let damaged = rng.mutate(&zipped, &["\x1f", "\0\0"]);
            let unzipped = runtime.block_on(gunzip(in_pieces(&damaged, 9)).try_collect::<Vec<_>>());
            // The checksum lets nothing through but whole copies of the original.
            unzipped.iter().for_each(|data| assert_eq!(data.concat().len() % FORM.len(), 0));

            let form = rng.mutate(FORM.as_bytes(), &["--b", "\r\n", "\"", "filename=", "--"]);
            let read = runtime.block_on(files(in_pieces(&form, 1 + rng.below(300))));
            read.iter().flatten().for_each(|(_, data)| assert!(data.len() < form.len()));
            read.is_ok()
        });
    }

    #[tokio::test]
    async fn a_form_that_never_gets_to_its_data_is_refused() {
        let endless = stream::repeat(Ok(Bytes::from(vec![b'x'; 1 << 16])));
        let error = files(in_pieces(b"--b\r\nName: ", 99).chain(endless).boxed()).await.unwrap_err();
        assert!(error.message().contains("not a whole multipart form"), "{error}");
    }
}
