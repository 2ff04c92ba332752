//! Finding and removing the text that a thread moved out of its model's context and into files.
//!
//! The name of each such file or folder ends in a tag that stands for the thread. So the text can be
//! found even if a crash came between writing it and the next checkpoint.

use std::{collections::BTreeSet, sync::LazyLock};

use regex::Regex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    Checkpoints, Context, Result,
    backend::{BackendError, BackendErrorKind, Files},
    path,
};

pub(crate) const RESULTS: &str = "large_tool_results";
pub(crate) const HISTORY: &str = "conversation_history";

/// Version 0.1.0 put no tag in names, so those are read from checkpoints. The quotes are JSON's own,
/// which keeps a thread from claiming a file whose name it has only seen in some text.
static UNTAGGED: LazyLock<Regex> = LazyLock::new(|| {
    let stub = r#""text":"Tool result too large to show \([0-9]+ lines\)\. All of it is in "#;
    let result = r#"([^"]*/large_tool_results/[A-Za-z0-9_-]*-[0-9a-f]{8}): search"#;
    let history = r#""folder":"([^"]*/conversation_history/session_[0-9a-f]{32})""#;
    Regex::new(&format!("{stub}{result}|{history}")).expect("the pattern is valid")
});

fn tag(thread_id: &str) -> String {
    format!("-{:.16}", hex::encode(Sha256::digest(thread_id)))
}

/// A new path in `folder` for the running thread.
pub(crate) fn new_path(folder: &str, start: &str, context: &Context) -> String {
    let hosted = || context.host().map(|host| host.thread_id());
    let tag = context.thread_id().or_else(hosted).map(tag).unwrap_or_default();
    let unique = uuid::Uuid::new_v4().simple().to_string();
    context.scope.backend.artifact(&format!("{folder}/{start}{unique:.12}{tag}"))
}

/// The prompts, results and history that a thread and its subagents moved into files.
///
/// [`Agent::delete_thread`](crate::Agent::delete_thread) removes them with the thread. Keep this value instead to remove them later.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Offloaded {
    pub(crate) threads: Vec<String>,
    pub(crate) untagged: BTreeSet<String>,
}

impl Offloaded {
    /// What the thread `id` has offloaded. Ask before the thread is deleted.
    pub async fn of(store: &dyn Checkpoints, id: &str) -> Result<Self> {
        Ok(Self { threads: vec![id.into()], untagged: untagged_paths(&store.records(id).await?) })
    }

    /// Removes it from `files`, where `root` is the agent's [`artifacts_root`](crate::AgentBuilder::artifacts_root).
    /// It is safe to repeat.
    pub async fn remove(&self, files: &dyn Files, root: &str, context: &Context) -> Result<()> {
        for tag in self.threads.iter().map(|id| tag(id)) {
            remove_tagged(files, &path::join(root, RESULTS), &tag, "", context).await?;
            remove_tagged(files, &path::join(root, HISTORY), &tag, "/*", context).await?;
        }
        for path in &self.untagged {
            unless_missing(files.delete(path, context).await)?;
        }
        Ok(())
    }
}

pub(crate) fn untagged_paths(records: &[String]) -> BTreeSet<String> {
    let found = records.iter().flat_map(|record| UNTAGGED.captures_iter(record));
    found.filter_map(|found| Some(found.get(1).or(found.get(2))?.as_str().to_owned())).collect()
}

/// A search finds only files, so a folder is found by the pattern `below` it.
async fn remove_tagged(
    files: &dyn Files,
    folder: &str,
    tag: &str,
    below: &str,
    context: &Context,
) -> Result<(), BackendError> {
    let pattern = format!("*{tag}{below}");
    while let Some(found) = unless_missing(files.glob(&pattern, Some(folder), context).await)? {
        let tagged = found.items.iter().filter_map(|entry| Some(entry.path.rsplit_once(tag)?.0));
        let paths: BTreeSet<_> = tagged.map(|start| format!("{start}{tag}")).collect();
        let mut has_removed = false;
        for path in &paths {
            has_removed |= unless_missing(files.delete(path, context).await)?.is_some();
        }
        if found.truncation.is_none() || !has_removed {
            break;
        }
    }
    Ok(())
}

fn unless_missing<T>(result: Result<T, BackendError>) -> Result<Option<T>, BackendError> {
    match result {
        Err(error)
            if matches!(error.kind(), BackendErrorKind::NotFound | BackendErrorKind::NotADirectory) =>
        {
            Ok(None)
        }
        result => result.map(Some),
    }
}
