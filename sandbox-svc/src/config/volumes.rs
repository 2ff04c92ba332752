//! The operator's volumes, and the folders at which templates mount them.

use std::{collections::BTreeMap, path::Path};

use berth_proto::sandbox::{BERTH_FOLDER, DURABLE_FOLDERS, TMP, VAR_TMP};
use serde::{Deserialize, Deserializer, de::Error};

use super::{Config, values};
use crate::domain::Name;

/// Data that many sandboxes read.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Keys")]
pub(crate) enum Volume {
    /// A folder on the engine's host.
    Path(String),
    /// A persistent volume claim in the sandboxes' namespace.
    Claim(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    path: Option<String>,
    claim: Option<Name>,
}

impl TryFrom<Keys> for Volume {
    type Error = String;

    fn try_from(keys: Keys) -> Result<Self, String> {
        match (keys.path, keys.claim) {
            (Some(path), None) if path.starts_with('/') => Ok(Self::Path(path)),
            (Some(path), None) => Err(format!(
                "{path:?} is not a whole path; the engine looks it up, so write it as \"/srv/data\""
            )),
            (None, Some(claim)) => Ok(Self::Claim(claim.as_str().into())),
            _ => Err("give a volume either a `path` on Docker's host, or a `claim` on Kubernetes".into()),
        }
    }
}

/// A volume as one template mounts it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SharedMount {
    pub(crate) folder: String,
    pub(crate) name: String,
    pub(crate) volume: Volume,
}

/// Reads a template's `mounts`, which maps each folder to the name of a volume.
pub(super) fn mounts<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<String, String>, D::Error> {
    let own = DURABLE_FOLDERS.map(|(_, folder)| folder);
    let system = ["/proc", "/sys", "/dev", "/etc/passwd", BERTH_FOLDER, TMP, VAR_TMP];
    let mut mounts: BTreeMap<String, String> = BTreeMap::new();
    for (folder, volume) in BTreeMap::<String, String>::deserialize(input)? {
        let folder = values::check_folder(&folder).map_err(Error::custom)?;
        let overlaps =
            |other: &&str| Path::new(&folder).starts_with(other) || Path::new(other).starts_with(&folder);
        if let Some(other) =
            own.into_iter().chain(system).chain(mounts.keys().map(String::as_str)).find(overlaps)
        {
            return Err(Error::custom(format!(
                "a volume at {folder} would overlap {other}; mount it at a folder of its own, such as /data"
            )));
        }
        mounts.insert(folder, volume);
    }
    Ok(mounts)
}

impl Config {
    /// Gives each template the volumes that it names.
    pub(super) fn resolve_mounts(&mut self) -> Result<(), String> {
        for (template_name, template) in &mut self.templates {
            for (folder, name) in &template.mounts {
                let Some((_, volume)) = self.volumes.iter().find(|(known, _)| known.as_str() == name) else {
                    return Err(format!(
                        "template {template_name:?} mounts the volume {name:?}, which the config does not have; \
                         add a table [volumes.{name}] with its `path` or its `claim`"
                    ));
                };
                template.volumes.push(SharedMount {
                    folder: folder.clone(),
                    name: name.clone(),
                    volume: volume.clone(),
                });
            }
        }
        Ok(())
    }
}
