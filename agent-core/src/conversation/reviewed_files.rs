//! Ties a review to the content of the files that a call names. The user could otherwise show the reviewer one
//! report, and have another published.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The SHA-256 of each file that a call named when it began to wait for a reviewer, by its absolute path.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct ReviewedFiles(BTreeMap<String, String>);

impl ReviewedFiles {
    pub(crate) fn add(&mut self, path: String, content: &[u8]) {
        self.0.insert(path, hash(content));
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    pub(crate) fn has(&self, path: &str) -> bool {
        self.0.contains_key(path)
    }

    /// Fails, with the cause and the remedy, unless this is a file of the review with the content that it had then.
    pub(crate) fn check(&self, path: &str, content: &[u8]) -> Result<(), String> {
        match self.0.get(path) {
            Some(reviewed) if *reviewed == hash(content) => Ok(()),
            Some(_) => Err(format!(
                "{path:?} has changed since the call began to wait for its review; the agent must make the call \
                 again, to have the new content reviewed"
            )),
            None => Err(format!(
                "{path:?} was no part of this call's review; the agent must make the call again once the file is \
                 there, with its path as an argument"
            )),
        }
    }
}

fn hash(content: &[u8]) -> String {
    hex::encode(Sha256::digest(content))
}
