//! Watches a directory for changes.

use std::time::Duration;

use berth_proto::v1;

use crate::{
    Result, Sandbox,
    connection::{call, new_id},
    wire::{wire_duration, wire_enum},
};

impl Sandbox {
    /// Begins to note the changes in a directory, and with `recursive` in those below it. The watch lasts until
    /// [`Watch::stop`], or until the sandbox stops.
    pub async fn watch(&self, path: &str, recursive: bool) -> Result<Watch> {
        let id = new_id();
        let request = v1::StartWatchRequest {
            sandbox: self.reference(),
            user: self.user.clone(),
            path: path.into(),
            recursive,
            watch_id: id.clone(),
        };
        call!(self.connection, files.start_watch(request))?;
        Ok(Watch { sandbox: self.clone(), id, position: 0 })
    }
}

/// A directory whose changes the sandbox is noting.
#[derive(Debug)]
pub struct Watch {
    sandbox: Sandbox,
    id: String,
    position: u64,
}

impl Watch {
    /// Returns the changes since the last read. If there are none, it waits for up to `wait`, or 50 seconds.
    pub async fn read(&mut self, wait: Duration) -> Result<Changes> {
        let request = v1::ReadWatchRequest {
            sandbox: self.sandbox.reference(),
            watch_id: self.id.clone(),
            after: Some(self.position),
            wait: Some(wire_duration(wait)),
        };
        let reply = call!(self.sandbox.connection, files.read_watch(request))?;
        self.position = reply.position;
        let convert =
            |change: v1::FileChange| Change { kind: ChangeKind::from_wire(change.kind()), path: change.path };
        Ok(Changes { items: reply.changes.into_iter().map(convert).collect(), missed: reply.missed })
    }

    /// Ends the watch.
    pub async fn stop(self) -> Result<()> {
        let request = v1::StopWatchRequest { sandbox: self.sandbox.reference(), watch_id: self.id };
        call!(self.sandbox.connection, files.stop_watch(request)).map(drop)
    }
}

/// What one read of a watch gives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Changes {
    /// The changes, oldest first.
    pub items: Vec<Change>,
    /// Whether some changes before these were not kept, because too many came at once.
    pub missed: bool,
}

/// One change in a watched directory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// The path below that directory.
    pub path: String,
    /// What happened.
    pub kind: ChangeKind,
}

wire_enum! {
    /// What has happened to a path.
    ChangeKind {
        /// It was made, or moved here.
        Created,
        /// Its content changed.
        Written,
        /// It was removed.
        Removed,
        /// It was moved away from this path.
        Renamed,
        /// Its mode, owner or times changed.
        Attributes,
    }
}
