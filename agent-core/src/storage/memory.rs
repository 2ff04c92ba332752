//! Checkpoints and a store that last as long as the process.

use std::{
    collections::{BTreeMap, HashMap},
    time::SystemTime,
};

use async_trait::async_trait;
use bytes::Bytes;

use super::{Store, StoreItem, conflict};
use crate::{Checkpoints, Result, ThreadInfo, shared::Handle};

type Namespace = BTreeMap<String, (Bytes, SystemTime)>;

/// [`Checkpoints`] and a [`Store`] in memory. Clones share their contents.
#[derive(Clone, Debug, Default)]
pub struct InMemory {
    threads: Handle<HashMap<String, KeptThread>>,
    namespaces: Handle<HashMap<Vec<String>, Namespace>>,
}

#[derive(Debug)]
struct KeptThread {
    info: ThreadInfo,
    records: Vec<String>,
    cached_state: Option<String>,
}

impl InMemory {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }
}

#[async_trait]
impl Checkpoints for InMemory {
    async fn append(&self, info: &ThreadInfo, records: Vec<String>) -> Result<()> {
        let mut threads = self.threads.lock();
        let known = threads.get(&info.id).map_or(0, |kept| kept.records.len());
        if (known + records.len()) as u64 != info.checkpoints {
            return Err(conflict(&info.id));
        }
        let new = || KeptThread { info: info.clone(), records: Vec::new(), cached_state: None };
        let kept = threads.entry(info.id.clone()).or_insert_with(new);
        kept.info.clone_from(info);
        kept.records.extend(records);
        Ok(())
    }

    async fn records(&self, id: &str) -> Result<Vec<String>> {
        self.records_from(id, 1).await
    }

    async fn records_from(&self, id: &str, first: u64) -> Result<Vec<String>> {
        let threads = self.threads.lock();
        let records = threads.get(id).and_then(|kept| kept.records.get(first.saturating_sub(1) as usize..));
        Ok(records.unwrap_or_default().to_vec())
    }

    async fn cache_state(&self, id: &str, state: String) -> Result<()> {
        if let Some(kept) = self.threads.lock().get_mut(id) {
            kept.cached_state = Some(state);
        }
        Ok(())
    }

    async fn cached_state(&self, id: &str) -> Result<Option<String>> {
        Ok(self.threads.lock().get(id).and_then(|kept| kept.cached_state.clone()))
    }

    async fn threads(&self) -> Result<Vec<ThreadInfo>> {
        let mut threads: Vec<_> = self.threads.lock().values().map(|kept| kept.info.clone()).collect();
        threads.sort_by_key(|info| std::cmp::Reverse(info.updated));
        Ok(threads)
    }

    async fn delete_thread(&self, id: &str) -> Result<bool> {
        Ok(self.threads.lock().remove(id).is_some())
    }
}

#[async_trait]
impl Store for InMemory {
    async fn get(&self, namespace: &[String], key: &str) -> Result<Option<Bytes>> {
        Ok(self.namespaces.lock().get(namespace).and_then(|values| Some(values.get(key)?.0.clone())))
    }

    async fn put(&self, namespace: &[String], key: &str, value: Bytes) -> Result<()> {
        self.namespaces
            .lock()
            .entry(namespace.to_vec())
            .or_default()
            .insert(key.into(), (value, SystemTime::now()));
        Ok(())
    }

    async fn swap(&self, namespace: &[String], key: &str, old: &[u8], new: Bytes) -> Result<bool> {
        let mut namespaces = self.namespaces.lock();
        let found = namespaces.get_mut(namespace).and_then(|values| values.get_mut(key));
        Ok(found.filter(|(value, _)| value == old).map(|entry| *entry = (new, SystemTime::now())).is_some())
    }

    async fn remove(&self, namespace: &[String], key: &str) -> Result<()> {
        self.namespaces.lock().get_mut(namespace).map(|values| values.remove(key));
        Ok(())
    }

    async fn list(&self, namespace: &[String], prefix: &str) -> Result<Vec<StoreItem>> {
        let namespaces = self.namespaces.lock();
        let from = namespaces.get(namespace).into_iter().flat_map(|values| values.range(prefix.to_owned()..));
        let below = from.take_while(|(key, _)| key.starts_with(prefix));
        Ok(below.map(|(key, (value, at))| StoreItem::new(key, value.len() as u64, Some(*at))).collect())
    }
}
