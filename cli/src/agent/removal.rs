//! `berth agent rm`, and the queue of offloaded text that is still to be removed from a sandbox.

use std::{collections::BTreeSet, process::ExitCode};

use agent_core::{
    Checkpoints, Context, Database, Offloaded, Store,
    backend::{Composite, StateFiles, StoreFiles},
};
use anyhow::{Result, bail};
use berth_client::{ErrorKind, Sandbox};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{inspect::One, launch::Launch};
use crate::terminal::say;

#[derive(Serialize, Deserialize)]
struct Leftover {
    thread: String,
    sandbox_key: String,
    text: Offloaded,
}

/// A `store` route's namespace has three parts, so none is this one.
fn queue() -> [String; 1] {
    ["berth.leftovers".into()]
}

pub(super) async fn remove(One { thread, data }: One) -> Result<ExitCode> {
    let _lock = data.lock_thread(&thread)?;
    let store = data.open().await?;
    let text = Offloaded::of(&store, &thread).await?;
    let launches = launches(&store.records(&thread).await?);
    let keys: BTreeSet<_> =
        launches.iter().filter_map(|launch| launch.last_sandbox.clone()).map(|(key, _)| key).collect();
    for sandbox_key in keys {
        let leftover =
            serde_json::to_vec(&Leftover { thread: thread.clone(), sandbox_key, text: text.clone() })?;
        store.put(&queue(), &uuid::Uuid::new_v4().to_string(), leftover.into()).await?;
    }
    for launch in &launches {
        remove_from_store(&store, launch.user.as_deref().unwrap_or("default"), &text).await?;
    }
    let existed = store.delete_thread(&thread).await?;
    if let Err(error) = remove_leftovers(&store, None).await {
        say(format!(
            "some offloaded text is still in a sandbox ({error:#}); the next `berth agent rm`, or run in that sandbox, removes it"
        ));
    }
    if !existed {
        bail!("there is no thread {thread:?}; `berth agent threads` lists them");
    }
    Ok(ExitCode::SUCCESS)
}

/// Each set of flags that the thread has run with, since it can have moved between sandboxes.
fn launches(records: &[String]) -> Vec<Launch> {
    let key = <Launch as agent_core::Slot>::KEY;
    let launch_in = |record: &String| {
        let record: Value = serde_json::from_str(record).ok()?;
        let saved = record["states"].as_array()?.iter().find_map(|state| state["slots"].get(key))?;
        Launch::deserialize(saved).ok()
    };
    records.iter().filter(|record| record.contains(key)).filter_map(launch_in).collect()
}

/// A config can put the two folders of offloaded text on `store` routes.
async fn remove_from_store(store: &Database, user: &str, text: &Offloaded) -> Result<()> {
    let mut files = Composite::new(StateFiles);
    for route in ["/large_tool_results", "/conversation_history"] {
        let namespace = vec!["local".to_owned(), user.to_owned(), route.to_owned()];
        files = files.route(route, StoreFiles::new(store.clone(), move |_| Some(namespace.clone())))?;
    }
    Ok(text.remove(&files, "/", &Context::new()).await?)
}

/// Works through the queue: all of it, or only the part that is in one sandbox.
pub(super) async fn remove_leftovers(store: &Database, only: Option<&Sandbox>) -> Result<()> {
    for item in store.list(&queue(), "").await? {
        let Some(json) = store.get(&queue(), &item.key).await? else { continue };
        let Leftover { thread, sandbox_key, text } = serde_json::from_slice(&json)?;
        let is_elsewhere = only.is_some_and(|sandbox| sandbox.key() != sandbox_key);
        // A thread of that id needs its text: a crash kept it from being deleted, or it is a new one.
        if is_elsewhere || !store.records(&thread).await?.is_empty() {
            continue;
        }
        let found = match only {
            Some(sandbox) => Ok(sandbox.clone()),
            None => crate::connect::client().await?.get(&sandbox_key).await,
        };
        match found {
            Err(error) if error.kind() == ErrorKind::SandboxNotFound => {}
            found => text.remove(&found?, "/", &Context::new()).await?,
        }
        store.remove(&queue(), &item.key).await?;
    }
    Ok(())
}
