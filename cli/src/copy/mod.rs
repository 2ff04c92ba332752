//! `berth cp`: decides what goes where, as `cp -r` would, and streams it.

pub(crate) mod host;
mod limit;
mod place;

use std::process::ExitCode;

use anyhow::{Result, bail};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use tokio::io::AsyncRead;
use tokio_util::io::{InspectReader, StreamReader};

pub(crate) use place::Place;

use self::{
    limit::Limit,
    place::{Kind, split_key},
};
use crate::{connect, interrupt::Interrupts, terminal, values};

pub(crate) type Reader = Box<dyn AsyncRead + Send + Unpin>;

pub(crate) fn reader(chunks: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Reader {
    Box::new(StreamReader::new(Box::pin(chunks.map_err(std::io::Error::other))))
}

#[derive(clap::Args)]
#[command(
    after_help = "A folder that is copied to an existing folder goes inside it; FOLDER/. copies only its contents. \
                        Write ./a:b for a local name with a colon."
)]
pub(crate) struct Args {
    /// A local path, KEY:PATH, or - for stdin
    #[arg(value_name = "SRC")]
    source: String,
    /// A local path, KEY:PATH, or - for stdout. The key's sandbox is made if there is none
    #[arg(value_name = "DST")]
    destination: String,
    /// The most to copy from a sandbox to this machine [default: twice its disk and memory, and 1GiB more]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    max_size: Option<u64>,
    /// Read and write in the sandbox as this user, if its template has `sudo` or `root`
    #[arg(short, long, value_name = "NAME")]
    user: Option<String>,
}

pub(crate) async fn main(args: Args) -> Result<ExitCode> {
    let from = split_key(&args.source);
    let to = split_key(&args.destination);
    if from.is_none() && to.is_none() {
        bail!("neither side is in a sandbox; write one as KEY:/path");
    }
    let client = connect::client().await?;
    let user = args.user.unwrap_or_default();
    let source = match from {
        Some((key, path)) => Place::Sandbox(client.get(key).await?.as_user(&user), path),
        None => Place::local(&args.source),
    };
    // The source is checked first, so that a wrong one does not leave a new sandbox behind.
    source.existing_kind().await?;
    let destination = match to {
        Some((key, path)) => Place::Sandbox(
            terminal::with_spinner("starting the sandbox", client.sandbox(key)).await?.as_user(&user),
            path,
        ),
        None => Place::local(&args.destination),
    };
    let mut interrupts = Interrupts::new()?;
    tokio::select! {
        code = interrupts.next() => Ok(code.into()),
        copied = copy_at_most(source, destination, args.max_size) => copied.map(|()| ExitCode::SUCCESS),
    }
}

pub(crate) async fn copy(source: Place, destination: Place) -> Result<()> {
    copy_at_most(source, destination, None).await
}

pub(crate) async fn copy_at_most(source: Place, mut destination: Place, max_size: Option<u64>) -> Result<()> {
    let limit = Limit::between(&source, &destination, max_size).await?;
    let kind = source.existing_kind().await?;
    let mut existing = destination.kind().await?;
    if existing == Some(Kind::Folder) || destination.ends_with_slash() {
        match (source.name(), kind) {
            (Some(name), _) => {
                destination = destination.child(&name)?;
                existing = destination.kind().await?;
            }
            (None, Kind::Folder) => {}
            (None, _) => bail!("{destination} is a folder; give the file's name too"),
        }
    }
    match (kind, existing) {
        (Kind::Folder, Some(Kind::File { .. })) => {
            bail!("{source} is a folder and {destination} is a file; choose another name")
        }
        (Kind::Folder, _) => {
            destination.put_tree(counted(limit.bound(source.tree().await?), &source, None)).await
        }
        (Kind::File { size, mode }, _) => {
            limit.check(size)?;
            // As with `cp`, a file that is replaced keeps its own mode.
            let mode = existing.is_none().then_some(mode & 0o777);
            destination.put_file(counted(limit.bound(source.file().await?), &source, Some(size)), mode).await
        }
        (Kind::Stream, _) => destination.put_file(counted(source.file().await?, &source, None), None).await,
    }
}

pub(crate) fn counted(reader: Reader, source: &impl ToString, total: Option<u64>) -> Reader {
    let bar = terminal::byte_bar(&source.to_string(), total);
    Box::new(InspectReader::new(reader, move |data| bar.inc(data.len() as u64)))
}
