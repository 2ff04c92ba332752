//! The application's calls on a user's memory in an agent service.

use std::time::SystemTime;

use berth_proto::v1;
use bytes::Bytes;

use crate::{
    AgentClient, Result,
    connection::{call, list_all},
    wire::required_time,
};

/// A file of a user's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryFile {
    /// Its path as the model sees it, such as `/memories/notes.md`.
    pub path: String,
    /// Its length.
    pub size_bytes: u64,
    /// When it last changed.
    pub modified_at: SystemTime,
}

/// The passage of one file that is closest to a query.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MemoryMatch {
    /// The file.
    pub path: String,
    /// The line on which the passage begins, counted from 1.
    pub line: u64,
    /// The passage.
    pub text: String,
    /// The cosine similarity, from -1 to 1.
    pub score: f32,
}

/// What a search of a user's memory found.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MemoryMatches {
    /// The matches, closest first.
    pub matches: Vec<MemoryMatch>,
    /// How many files were not searched, or not in full.
    pub unsearched_files: u64,
}

impl AgentClient {
    /// Lists the files of a user's memory.
    pub async fn list_memory(&self, user: &str) -> Result<Vec<MemoryFile>> {
        let request = v1::ListMemoryRequest { user: user.into(), ..Default::default() };
        let file = |v1::MemoryFile { path, size_bytes, modified_at }| MemoryFile {
            path,
            size_bytes,
            modified_at: required_time(modified_at),
        };
        Ok(list_all!(self.connection, agents.list_memory(request).files).map(file).collect())
    }

    /// Returns one file of a user's memory.
    pub async fn read_memory(&self, user: &str, path: &str) -> Result<Bytes> {
        let request = v1::ReadMemoryRequest { user: user.into(), path: path.into() };
        Ok(call!(self.connection, agents.read_memory(request))?.content)
    }

    /// Makes or replaces up to 1,000 files of a user's memory, each given with its path.
    pub async fn write_memory(
        &self,
        user: &str,
        files: impl IntoIterator<Item = (String, Bytes)>,
    ) -> Result<()> {
        let request = v1::WriteMemoryRequest { user: user.into(), files: files.into_iter().collect() };
        call!(self.connection, agents.write_memory(request)).map(drop)
    }

    /// Removes a file or a folder of a user's memory. The path `/` means all of it.
    pub async fn delete_memory(&self, user: &str, path: &str) -> Result<()> {
        let request = v1::DeleteMemoryRequest { user: user.into(), path: path.into() };
        call!(self.connection, agents.delete_memory(request)).map(drop)
    }

    /// Returns the `limit` files of a user's memory that are closest in meaning to `query`.
    pub async fn search_memory(&self, user: &str, query: &str, limit: u32) -> Result<MemoryMatches> {
        let request = v1::SearchMemoryRequest { user: user.into(), query: query.into(), limit };
        let found = call!(self.connection, agents.search_memory(request))?;
        let one = |v1::MemoryMatch { path, line, text, score }| MemoryMatch { path, line, text, score };
        Ok(MemoryMatches {
            matches: found.matches.into_iter().map(one).collect(),
            unsearched_files: found.unsearched_files,
        })
    }
}
