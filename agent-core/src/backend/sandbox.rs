//! The sandbox backend. Paths pass through as they are, so they mean what they mean to the shell.

use async_trait::async_trait;
use berth_client::{self as client, ErrorKind, Outcome, Output};

use super::{
    BackendError, BackendErrorKind, Bytes, Command, Content, DOWNLOAD_BYTES, Edit, End, Entry, EntryKind,
    Execution, Files, Found, Listing, Match, Page, Result, Sandbox, Search, Truncation,
    cells::{self, Shown},
    too_large,
};
use crate::{Context, path};

/// More than any buffered command keeps. The guest is not trusted to end a stream.
const ENDED_OUTPUT_BYTES: usize = 16 << 20;
/// The sandbox service takes no more than this in one request, so a larger file is streamed.
const SINGLE_WRITE_BYTES: usize = 16 << 20;

// Inherent methods win over trait methods, so `self.ls` and the like are the client's.
#[async_trait]
impl Files for client::Sandbox {
    fn working_directory(&self) -> &str {
        self.workdir()
    }

    /// The API does not tell where a link leads, so a path through one is refused.
    async fn real_path(&self, path: &str, _: &Context) -> Result<String> {
        let path = path::absolute(self.working_directory(), path)?;
        let mut parent = "/";
        for step in path::ancestors(&path).chain([&*path]).collect::<Vec<_>>() {
            let listing = match self.ls(parent).await {
                Err(error) if matches!(error.kind(), ErrorKind::FileNotFound | ErrorKind::NotADirectory) => {
                    break;
                }
                listing => listing?,
            };
            let found = listing.items.iter().find(|entry| entry.path == step);
            if found.map_or(listing.truncation.is_some(), |entry| entry.kind == client::EntryKind::Symlink) {
                let message = format!(
                    "{step:?} may be a link, which permissions cannot follow; use the path that it leads to"
                );
                return Err(BackendError::new(BackendErrorKind::Other, message));
            }
            parent = step;
        }
        Ok(path)
    }

    async fn download(&self, path: &str, _: &Context) -> Result<Bytes> {
        let mut download = self.download(path).await?;
        let mut content = Vec::new();
        while let Some(chunk) = download.chunk().await? {
            content.extend_from_slice(&chunk);
            if content.len() > DOWNLOAD_BYTES {
                return Err(too_large(path));
            }
        }
        Ok(content.into())
    }

    async fn ls(&self, path: &str, _: &Context) -> Result<Listing> {
        let found = found(self.ls(path).await?, entry);
        Ok(Listing::new(found.items, found.truncation.is_some()))
    }

    async fn read(&self, path: &str, offset: u64, limit: u64, _: &Context) -> Result<Content> {
        match self.read(path, offset, limit).await? {
            client::Content::Text(read) => {
                let client::Page { start_line, end_line, total_lines, next_offset, truncated, .. } = read;
                let mut page =
                    Page::new(read.text, start_line, end_line, total_lines, next_offset, truncated);
                page.guessed_encoding = read.guessed_encoding;
                Ok(Content::Text(page))
            }
            client::Content::Binary(bytes) => Ok(Content::Binary(bytes.into())),
            _ => Err(BackendError::new(
                BackendErrorKind::Other,
                format!("{path} is of a kind that cannot be shown"),
            )),
        }
    }

    async fn write(&self, path: &str, content: Bytes, _: &Context) -> Result<()> {
        if content.len() > SINGLE_WRITE_BYTES {
            return self.upload(path, None, &content[..]).await.map(drop).map_err(failed_change);
        }
        self.write(path, content).await.map_err(failed_change)
    }

    async fn edit(&self, path: &str, edit: &Edit, _: &Context) -> Result<u64> {
        self.edit(path, &edit.old, &edit.new, edit.replace_all).await.map_err(failed_change)
    }

    async fn delete(&self, path: &str, _: &Context) -> Result<()> {
        self.delete(path).await.map_err(failed_change)
    }

    async fn glob(&self, pattern: &str, path: Option<&str>, _: &Context) -> Result<Found<Entry>> {
        Ok(found(self.glob(pattern, path).await?, entry))
    }

    async fn grep(&self, search: &Search, _: &Context) -> Result<Found<Match>> {
        let request = client::Grep::new(&search.pattern)
            .path(search.path.as_deref().unwrap_or_default())
            .glob(search.glob.as_deref().unwrap_or_default())
            .max_count(search.max_count);
        let request = if search.one_per_file { request.one_per_file() } else { request };
        Ok(found(self.grep(request).await?, line))
    }
}

#[async_trait]
impl Sandbox for client::Sandbox {
    async fn execute(&self, command: &Command, _: &Context) -> Result<Execution> {
        let request = client::Command::shell(&command.script)
            .id(&command.id)
            .timeout(command.timeout)
            .max_output_bytes(command.max_output_bytes)
            .merge_stderr();
        match self.run(request).await {
            Ok(result) => Ok(execution(&result.output, result.outcome)),
            Err(error) => after_failed_run(&self.process(&command.id), error).await,
        }
    }

    async fn run_python(&self, variables: &str, cell: &Command, _: &Context) -> Result<Execution> {
        let request = client::Command::python_in(variables, &cell.script)
            .id(&cell.id)
            .timeout(cell.timeout)
            .max_output_bytes(cell.max_output_bytes);
        let result = match self.run(request).await {
            Ok(result) => result,
            Err(error) => return after_failed_run(&self.process(&cell.id), error).await,
        };
        let results = result.results.into_iter().map(Shown::from).collect();
        Ok(cells::complete(execution(&result.output, result.outcome), results, result.error))
    }

    async fn cancel(&self, id: &str, _: &Context) -> Result<Execution> {
        let process = self.process(id);
        let outcome = process.cancel().await?;
        Ok(with_output(&process, outcome).await)
    }
}

/// The model reads a failure only if the command never started, since it would try again under a new id.
/// Otherwise it gets the command's end, or the run ends and a resume asks again under the same id.
async fn after_failed_run(process: &client::Process, error: client::Error) -> Result<Execution> {
    if matches!(error.kind(), ErrorKind::SandboxStopped | ErrorKind::OutcomeUnknown) {
        // Asking again would tell no more.
        return Ok(Execution { notices: vec![error.to_string()], ..Execution::new("", End::Lost) });
    }
    if error.may_have_run() {
        return Err(in_doubt(&error));
    }
    if ends_the_run(error.kind()) || error.kind() == ErrorKind::IdReused {
        return Err(error.into());
    }
    // This call was refused, but an agent that died before it may have started the command.
    let mut events = process.watch(0);
    loop {
        match events.next().await {
            Ok(client::Event::Ended(outcome)) => return Ok(with_output(process, outcome).await),
            Ok(_) => {}
            Err(unknown) if unknown.kind() == ErrorKind::ProcessNotFound => return Err(error.into()),
            Err(_) => return Err(in_doubt(&error)),
        }
    }
}

/// The command has ended, which is what matters: output that cannot be had counts as dropped.
async fn with_output(process: &client::Process, outcome: Outcome) -> Execution {
    let mut events = process.watch(0);
    let mut output = Vec::new();
    let mut room = ENDED_OUTPUT_BYTES;
    let (mut results, mut error) = (Vec::new(), None);
    while room > 0 {
        match events.next().await {
            Ok(client::Event::Output(piece)) => {
                room = room.saturating_sub(size_of::<Output>() + data(&piece).len());
                output.push(piece);
            }
            Ok(client::Event::Result(shown)) => {
                let shown = Shown::from(*shown);
                room = room.saturating_sub(shown.size());
                results.push(shown);
            }
            Ok(client::Event::Error(raised)) if error.is_none() => error = Some(raised),
            _ => break,
        }
    }
    if events.offset() < outcome.output_bytes {
        output.push(Output::Gap(outcome.output_bytes - events.offset()));
    }
    cells::complete(execution(&output, outcome), results, error)
}

fn in_doubt(error: &client::Error) -> BackendError {
    let message = format!("{error}. The command may have run, so look at its effects before repeating it");
    BackendError::new(BackendErrorKind::Unavailable, message)
}

fn failed_change(error: client::Error) -> BackendError {
    if !error.may_have_run() {
        return error.into();
    }
    let message = format!("{error}. The change may have been made, so look at the file before repeating it");
    BackendError::new(BackendError::from(error).kind(), message)
}

fn execution(output: &[Output], outcome: Outcome) -> Execution {
    // Joined before decoding, since a piece may end inside a character.
    let mut bytes = Vec::new();
    let mut dropped_bytes = 0u64;
    for piece in output {
        bytes.extend_from_slice(data(piece));
        if let Output::Gap(size) = piece {
            bytes.extend_from_slice(format!("\n[... {size} bytes left out ...]\n").as_bytes());
            dropped_bytes = dropped_bytes.saturating_add(*size);
        }
    }
    let notices = outcome.notices.into_iter().map(|notice| notice.message).collect();
    Execution { dropped_bytes, notices, ..Execution::new(String::from_utf8_lossy(&bytes), outcome.end) }
}

fn data(piece: &Output) -> &[u8] {
    match piece {
        Output::Stdout(data) | Output::Stderr(data) => data,
        _ => &[],
    }
}

fn found<T, U>(found: client::Found<T>, convert: fn(T) -> U) -> Found<U> {
    let truncation = found.truncation.map(|truncation| match truncation {
        client::Truncation::Time => Truncation::Time,
        client::Truncation::Unreadable => Truncation::Unreadable,
        _ => Truncation::Limit,
    });
    let mut converted = Found::new(found.items.into_iter().map(convert).collect(), truncation);
    converted.binary_files = found.binary_files;
    converted.further_binary_files = found.further_binary_files;
    converted
}

fn line(found: client::Match) -> Match {
    let mut line = Match::new(found.path, found.line, found.text);
    line.further_lines = found.further_lines;
    line.is_ignored = found.is_ignored;
    line.guessed_encoding = found.guessed_encoding;
    line
}

fn entry(entry: client::Entry) -> Entry {
    let kind = match entry.kind {
        client::EntryKind::File => EntryKind::File,
        client::EntryKind::Directory => EntryKind::Directory,
        client::EntryKind::Symlink => EntryKind::Symlink,
        _ => EntryKind::Other,
    };
    let mut converted = Entry::new(entry.path, kind, entry.size, entry.mode, entry.modified);
    converted.is_ignored = entry.is_ignored;
    converted
}

impl From<client::Error> for BackendError {
    fn from(error: client::Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::FileNotFound => BackendErrorKind::NotFound,
            ErrorKind::NotADirectory => BackendErrorKind::NotADirectory,
            kind if ends_the_run(kind) => BackendErrorKind::Unavailable,
            _ => BackendErrorKind::Other,
        };
        Self::new(kind, error.to_string())
    }
}

/// Whether the sandbox cannot be used at all, so that the remedy is a person's and not the model's.
fn ends_the_run(kind: ErrorKind) -> bool {
    matches!(
        kind,
        ErrorKind::Config
            | ErrorKind::Unreachable
            | ErrorKind::Unavailable
            | ErrorKind::Unauthenticated
            | ErrorKind::TenantNotFound
            | ErrorKind::SandboxNotFound
            | ErrorKind::TemplateNotFound
            | ErrorKind::ImageNotFound
            | ErrorKind::ImageNotAllowed
            | ErrorKind::RuntimeUnavailable
            | ErrorKind::SandboxFailed
            | ErrorKind::StorageLost
            | ErrorKind::DataFolderFull
    )
}
