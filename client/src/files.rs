//! File operations that take one round trip. A relative path starts at the working folder.

use berth_proto::v1::{self, read_response};
use bytes::Bytes;

use crate::{
    Content, Entry, Error, Found, Grep, Match, Page, Result, Sandbox,
    connection::{call, new_id},
};

impl Sandbox {
    /// Describes one path, following links.
    pub async fn stat(&self, path: &str) -> Result<Entry> {
        self.describe(path, false).await
    }

    /// Describes one path. If that is a link, it describes the link itself.
    pub async fn lstat(&self, path: &str) -> Result<Entry> {
        self.describe(path, true).await
    }

    async fn describe(&self, path: &str, no_follow: bool) -> Result<Entry> {
        let request = v1::StatRequest {
            sandbox: self.reference(),
            user: self.user.clone(),
            path: path.into(),
            no_follow,
        };
        Entry::of(call!(self.connection, files.stat(request))?.entry)
    }

    /// Lists one directory.
    pub async fn ls(&self, path: &str) -> Result<Found<Entry>> {
        let request = v1::LsRequest { sandbox: self.reference(), user: self.user.clone(), path: path.into() };
        let reply = call!(self.connection, files.ls(request))?;
        let truncation = if reply.truncated { v1::Truncation::Limit } else { v1::Truncation::Unspecified };
        Ok(Found::from_wire(reply.entries, Entry::from_wire, truncation.into()))
    }

    /// Reads up to `limit` lines after skipping `offset`, or all of a small binary file.
    pub async fn read(&self, path: &str, offset: u64, limit: u64) -> Result<Content> {
        let request = v1::ReadRequest {
            sandbox: self.reference(),
            user: self.user.clone(),
            path: path.into(),
            offset,
            limit: Some(limit),
        };
        match call!(self.connection, files.read(request))?.content {
            Some(read_response::Content::Page(page)) => Ok(Content::Text(Page::from_wire(page))),
            Some(read_response::Content::Binary(bytes)) => Ok(Content::Binary(bytes)),
            None => Err(Error::malformed("content")),
        }
    }

    /// Makes or replaces a file of up to 16 MiB. A failure leaves the old file whole.
    pub async fn write(&self, path: &str, content: impl Into<Bytes>) -> Result<()> {
        let request = v1::WriteRequest {
            sandbox: self.reference(),
            user: self.user.clone(),
            path: path.into(),
            content: content.into(),
            request_id: new_id(),
        };
        call!(self.connection, files.write(request)).map(drop)
    }

    /// Replaces literal text, and returns how many places changed.
    pub async fn edit(&self, path: &str, old: &str, new: &str, replace_all: bool) -> Result<u64> {
        let request = v1::EditRequest {
            sandbox: self.reference(),
            user: self.user.clone(),
            path: path.into(),
            old_text: old.into(),
            new_text: new.into(),
            replace_all,
            request_id: new_id(),
        };
        Ok(call!(self.connection, files.edit(request))?.occurrences)
    }

    /// Removes a file, a link or a whole tree.
    pub async fn delete(&self, path: &str) -> Result<()> {
        let request = v1::DeleteRequest {
            sandbox: self.reference(),
            user: self.user.clone(),
            path: path.into(),
            request_id: new_id(),
        };
        call!(self.connection, files.delete(request)).map(drop)
    }

    /// Makes a directory and its parents. It returns false if the directory was there already.
    pub async fn mkdir(&self, path: &str) -> Result<bool> {
        let request = v1::MakeDirectoryRequest {
            sandbox: self.reference(),
            user: self.user.clone(),
            path: path.into(),
            request_id: new_id(),
        };
        Ok(call!(self.connection, files.make_directory(request))?.created)
    }

    /// Moves a file, a link or a whole tree. It makes parents, and replaces a file or an empty directory.
    pub async fn rename(&self, source: &str, destination: &str) -> Result<()> {
        let request = v1::MoveRequest {
            sandbox: self.reference(),
            user: self.user.clone(),
            source: source.into(),
            destination: destination.into(),
            request_id: new_id(),
        };
        call!(self.connection, files.r#move(request)).map(drop)
    }

    /// Finds files by name below `path`, or below the working folder.
    pub async fn glob(&self, pattern: &str, path: Option<&str>) -> Result<Found<Entry>> {
        let request = v1::GlobRequest {
            sandbox: self.reference(),
            user: self.user.clone(),
            pattern: pattern.into(),
            path: path.unwrap_or_default().into(),
        };
        let reply = call!(self.connection, files.glob(request))?;
        Ok(Found::from_wire(reply.entries, Entry::from_wire, reply.truncation))
    }

    /// Finds lines that hold a literal text.
    pub async fn grep(&self, search: Grep) -> Result<Found<Match>> {
        let request = v1::GrepRequest { sandbox: self.reference(), user: self.user.clone(), ..search.0 };
        let reply = call!(self.connection, files.grep(request))?;
        let found = Found::from_wire(reply.matches, Match::from_wire, reply.truncation);
        Ok(Found {
            binary_files: reply.binary_files,
            further_binary_files: reply.further_binary_files,
            ..found
        })
    }
}
