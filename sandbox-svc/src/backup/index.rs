//! The index of a backup. Its field names are stored.

use std::{collections::BTreeMap, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::Summary;
use crate::domain::KeptImage;

#[derive(Serialize, Deserialize)]
pub(super) struct Index {
    pub(super) created_at: SystemTime,
    pub(super) instance: String,
    /// The content of `token` and `keys.json`, if the operator asked for them.
    pub(super) identity: BTreeMap<String, String>,
    pub(super) database: Part,
    /// Each by the name of its file in a data folder.
    pub(super) agent_databases: BTreeMap<String, Part>,
    /// Each by its sandbox's id.
    pub(super) workspaces: BTreeMap<String, Part>,
    /// Each by its id.
    pub(super) snapshots: BTreeMap<String, Part>,
    /// Why the files of these sandboxes and snapshots are not in the backup, by their ids.
    pub(super) unsaved: BTreeMap<String, String>,
    pub(super) added_bytes: u64,
}

/// A database's rows, or a tar.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Part {
    /// What messages call it.
    pub(super) title: String,
    /// The id of the tenant whose chunks it shares. It is empty for a database.
    pub(super) tenant: String,
    pub(super) manifest: String,
    pub(super) size: u64,
    pub(super) sha256: String,
    pub(super) plain: bool,
    pub(super) image: Option<KeptImage>,
    /// Its files are the same in a later backup if this is. It is empty for files that can change at any time.
    pub(super) version: String,
}

impl Index {
    pub(super) fn parts(&self) -> impl Iterator<Item = &Part> {
        let others = [&self.agent_databases, &self.workspaces, &self.snapshots];
        [&self.database].into_iter().chain(others.into_iter().flat_map(BTreeMap::values))
    }

    pub(super) fn summary(&self, id: &str) -> Summary {
        let images = self.parts().filter_map(|part| part.image.as_ref());
        let local_images = images.filter(|image| image.digest.is_empty() && !image.id.is_empty());
        Summary {
            local_images: local_images.map(|image| (image.id.clone(), image.name.clone())).collect(),
            id: id.into(),
            created_at: Some(self.created_at),
            workspaces: self.workspaces.len(),
            snapshots: self.snapshots.len(),
            agent_databases: self.agent_databases.keys().cloned().collect(),
            has_keys: !self.identity.is_empty(),
            bytes: self.parts().map(|part| part.size).sum(),
            added_bytes: self.added_bytes,
            problems: self.unsaved.values().cloned().collect(),
        }
    }
}
