//! The files of one [`State`](crate::State), by absolute path.

use std::{collections::BTreeMap, io};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use crate::{error::BackendError, path};

#[derive(Clone, Debug, Default)]
pub(crate) struct FileTable(pub(crate) BTreeMap<String, Bytes>);

impl FileTable {
    pub(crate) fn get(&self, path: &str) -> Option<Bytes> {
        self.0.get(&path::absolute("/", path).ok()?).cloned()
    }

    pub(crate) fn write(&mut self, path: &str, content: Bytes) -> Result<(), BackendError> {
        let resolved = path::absolute("/", path)?;
        if path.ends_with('/') || resolved == "/" || self.below(&format!("{resolved}/")).next().is_some() {
            return Err(BackendError::io(io::ErrorKind::IsADirectory, path));
        }
        if path::ancestors(&resolved).any(|ancestor| self.0.contains_key(ancestor)) {
            return Err(BackendError::io(io::ErrorKind::NotADirectory, path));
        }
        self.0.insert(resolved, content);
        Ok(())
    }

    pub(crate) fn below<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a String, &'a Bytes)> {
        self.0.range(prefix.to_owned()..).take_while(move |(path, _)| path.starts_with(prefix))
    }
}

impl Serialize for FileTable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(path, content)| (path, SavedFile(content.clone()))))
    }
}

impl<'de> Deserialize<'de> for FileTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut table = Self::default();
        for (path, SavedFile(content)) in BTreeMap::<String, _>::deserialize(deserializer)? {
            table.write(&path, content).map_err(D::Error::custom)?;
        }
        Ok(table)
    }
}

/// A file's content in JSON, where text stays readable.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "Encoded", try_from = "Encoded")]
pub(crate) struct SavedFile(pub(crate) Bytes);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Encoded {
    Text(String),
    Base64(String),
}

impl From<SavedFile> for Encoded {
    fn from(SavedFile(content): SavedFile) -> Self {
        str::from_utf8(&content)
            .map_or_else(|_| Self::Base64(BASE64_STANDARD.encode(&content)), |text| Self::Text(text.into()))
    }
}

impl TryFrom<Encoded> for SavedFile {
    type Error = base64::DecodeError;

    fn try_from(encoded: Encoded) -> Result<Self, Self::Error> {
        Ok(Self(match encoded {
            Encoded::Text(text) => text.into(),
            Encoded::Base64(text) => BASE64_STANDARD.decode(text)?.into(),
        }))
    }
}
