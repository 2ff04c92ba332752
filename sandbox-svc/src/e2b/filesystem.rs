//! envd's service for describing, arranging and watching files.

use std::{path::Path, time::Duration};

use berth_proto::v1::*;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Result, connect,
    exchange::{Exchange, Reply, ok, rfc3339},
};
use crate::{
    RequestBody,
    domain::{CallError, validate},
    new_id,
    service::Call,
};

const LISTING_BYTES: usize = 16 << 20;
const WATCH_WAIT: Duration = Duration::from_secs(30);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Fields {
    path: String,
    depth: u32,
    source: String,
    destination: String,
    recursive: bool,
    watcher_id: String,
}

pub(super) fn name_of(path: &str) -> &str {
    Path::new(path).file_name().and_then(|name| name.to_str()).unwrap_or(path)
}

fn describe(entry: &Entry) -> Value {
    let is_link = entry.kind() == EntryKind::Symlink;
    let is_folder = entry.kind() == EntryKind::Directory || entry.target_kind() == EntryKind::Directory;
    let rights = "rwxrwxrwx"
        .chars()
        .enumerate()
        .map(|(index, right)| if entry.mode & (0o400 >> index) == 0 { '-' } else { right });
    let first = if is_link {
        'L'
    } else if is_folder {
        'd'
    } else {
        '-'
    };
    let mut described = json!({
        "name": name_of(&entry.path),
        "path": entry.path,
        // The Python SDK leaves an entry with no type out of a listing, so even a broken link has one.
        "type": if is_folder { "FILE_TYPE_DIRECTORY" } else { "FILE_TYPE_FILE" },
        "size": entry.size_bytes.to_string(),
        "mode": entry.mode & 0o777,
        "permissions": String::from_iter([first].into_iter().chain(rights)),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": rfc3339(entry.modified_at).or_else(|| rfc3339(Some(Default::default()))),
    });
    if is_link {
        described["symlinkTarget"] =
            json!(if entry.real_path.is_empty() { &entry.link_target } else { &entry.real_path });
        described["isSymlink"] = true.into();
    }
    described
}

pub(super) async fn entry_at(exchange: &Exchange, path: &str) -> Result<Entry> {
    let request = StatRequest {
        sandbox: exchange.reference(),
        path: exchange.path(path),
        user: exchange.user(),
        no_follow: true,
    };
    Ok(exchange.call().stat_file(request).await?.entry.unwrap_or_default())
}

async fn entry_reply(exchange: &Exchange, path: &str) -> Result<Reply> {
    ok(&json!({"entry": describe(&entry_at(exchange, path).await?)}))
}

pub(super) async fn stat(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    entry_reply(&exchange, &exchange.json::<Fields>(body).await?.path).await
}

pub(super) async fn list(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let Fields { path, depth, .. } = exchange.json(body).await?;
    let too_large = |what| {
        CallError::new(Reason::TooLarge, format!("{what}; list less, or use a command such as `find`"))
    };
    let entries_in = async |path: String| {
        let listed = exchange
            .call()
            .list_folder(LsRequest { sandbox: exchange.reference(), path, user: exchange.user() })
            .await?;
        if listed.truncated {
            Err(too_large("a folder has over 10,000 entries"))
        } else {
            Ok(listed.entries.into_iter())
        }
    };
    let mut json = br#"{"entries":["#.to_vec();
    let mut open = vec![entries_in(exchange.path(&path)).await?];
    // The entries that wait in `open` take memory too.
    let mut unsent = 0;
    while let Some(entries) = open.last_mut() {
        let Some(entry) = entries.next() else {
            open.pop();
            continue;
        };
        if json.ends_with(b"}") {
            json.push(b',');
        }
        json.extend(describe(&entry).to_string().bytes());
        if entry.kind() == EntryKind::Directory && open.len() < depth as usize {
            match entries_in(entry.path).await {
                Ok(below) => {
                    unsent += below.as_slice().iter().map(prost::Message::encoded_len).sum::<usize>();
                    open.push(below);
                }
                // A command has removed the folder meanwhile.
                Err(error) if error.reason() == Reason::FileNotFound => {}
                Err(error) => return Err(error),
            }
        }
        if json.len().max(unsent) > LISTING_BYTES {
            return Err(too_large("the listing would be over 16 MiB"));
        }
    }
    json.extend(b"]}");
    exchange.large_reply(json).await
}

pub(super) async fn make_directory(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let Fields { path, .. } = exchange.json(body).await?;
    let request = MakeDirectoryRequest {
        sandbox: exchange.reference(),
        path: exchange.path(&path),
        user: exchange.user(),
        request_id: new_id(),
    };
    match exchange.call().make_directory(request).await {
        Ok(made) if made.created => entry_reply(&exchange, &path).await,
        Ok(_) => Err(CallError::new(Reason::IdReused, format!("directory already exists: {path}"))),
        Err(error) if error.reason() == Reason::NotADirectory && entry_at(&exchange, &path).await.is_ok() => {
            Err(validate::invalid(format!("path already exists but it is not a directory: {path}")))
        }
        Err(error) => Err(error),
    }
}

pub(super) async fn move_entry(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let Fields { source, destination, .. } = exchange.json(body).await?;
    let request = MoveRequest {
        sandbox: exchange.reference(),
        source: exchange.path(&source),
        destination: exchange.path(&destination),
        user: exchange.user(),
        request_id: new_id(),
    };
    exchange.call().move_file(request).await?;
    entry_reply(&exchange, &destination).await
}

pub(super) async fn remove(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let Fields { path, .. } = exchange.json(body).await?;
    // A missing field must not stand for the home folder here.
    validate::path(&path)?;
    let request = DeleteRequest {
        sandbox: exchange.reference(),
        path: exchange.path(&path),
        user: exchange.user(),
        request_id: new_id(),
    };
    match exchange.call().delete_file(request).await {
        Err(error) if error.reason() != Reason::FileNotFound => Err(error),
        _ => ok(&json!({})),
    }
}

async fn start_watch(exchange: &Exchange, Fields { path, recursive, .. }: Fields) -> Result<String> {
    let watch_id = new_id();
    let request = StartWatchRequest {
        sandbox: exchange.reference(),
        path: exchange.path(&path),
        user: exchange.user(),
        recursive,
        watch_id: watch_id.clone(),
    };
    exchange.call().start_watch(request).await.map(|_| watch_id)
}

/// Returns a watch's next changes, and the position after them. E2B has no way to say that some were missed, other
/// than an error.
async fn read_watch(call: Call, request: ReadWatchRequest) -> Result<(Vec<Value>, u64)> {
    let read = call.read_watch(request).await?;
    if read.missed {
        let message = "more changes came at once than a watch keeps, and some are lost; list the folder, and watch it again";
        return Err(CallError::new(Reason::FileChanged, message));
    }
    let describe = |change: FileChange| {
        let kind = match change.kind() {
            ChangeKind::Created => "CREATE",
            ChangeKind::Written => "WRITE",
            ChangeKind::Removed => "REMOVE",
            ChangeKind::Renamed => "RENAME",
            ChangeKind::Attributes | ChangeKind::Unspecified => "CHMOD",
        };
        json!({"name": change.path, "type": format!("EVENT_TYPE_{kind}")})
    };
    Ok((read.changes.into_iter().map(describe).collect(), read.position))
}

/// A watch that ends with its stream.
struct Streamed {
    call: Box<dyn Fn() -> Call + Send + Sync>,
    request: ReadWatchRequest,
}

impl Drop for Streamed {
    fn drop(&mut self) {
        let request = StopWatchRequest {
            sandbox: self.request.sandbox.take(),
            watch_id: self.request.watch_id.clone(),
        };
        tokio::spawn((self.call)().stop_watch(request));
    }
}

pub(super) async fn watch(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let watch_id = start_watch(&exchange, connect::request(&exchange, body).await?).await?;
    let (service, caller, peer) = (exchange.service.clone(), exchange.caller.clone(), exchange.peer);
    let watch = Streamed {
        call: Box::new(move || service.accept(caller.clone(), peer)),
        request: ReadWatchRequest {
            sandbox: exchange.reference(),
            watch_id,
            after: Some(0),
            wait: WATCH_WAIT.try_into().ok(),
        },
    };
    let batches = stream::unfold(watch, async |mut watch| {
        let items: Vec<_> = match read_watch((watch.call)(), watch.request.clone()).await {
            Ok((changes, position)) => {
                watch.request.after = Some(position);
                changes.into_iter().map(|change| Ok(json!({"filesystem": change}))).collect()
            }
            Err(error) => vec![connect::item(Err(error))],
        };
        Some((stream::iter(items), watch))
    });
    let messages = stream::iter([Ok(json!({"start": {}}))]).chain(batches.flatten());
    Ok(connect::reply(&exchange, messages, json!({"keepalive": {}}), connect::time_allowed(&exchange)))
}

pub(super) async fn create_watcher(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    ok(&json!({"watcherId": start_watch(&exchange, exchange.json(body).await?).await?}))
}

pub(super) async fn watcher_events(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let Fields { watcher_id, .. } = exchange.json(body).await?;
    let request =
        ReadWatchRequest { sandbox: exchange.reference(), watch_id: watcher_id, after: None, wait: None };
    let (events, _) = read_watch(exchange.call(), request).await?;
    exchange.large_reply(json!({"events": events}).to_string().into()).await
}

pub(super) async fn remove_watcher(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let Fields { watcher_id, .. } = exchange.json(body).await?;
    exchange
        .call()
        .stop_watch(StopWatchRequest { sandbox: exchange.reference(), watch_id: watcher_id })
        .await?;
    ok(&json!({}))
}
