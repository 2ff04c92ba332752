//! The audit log's journal, which is two files of JSON lines that alternate: one is written while the
//! other's records go to the database. Nothing is synced, so a power loss can take the last moment's
//! records.

use std::{
    fs::{File, OpenOptions},
    io::{self, BufRead, BufReader, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use crate::store::AuditEntry;

pub(super) struct Journal {
    current: File,
    previous: File,
}

impl Journal {
    pub(super) fn open(folder: &Path) -> io::Result<Self> {
        // The names carry the format's version.
        let open = |name| {
            OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(folder.join(name))
        };
        Ok(Self { current: open("audit-a.v1")?, previous: open("audit-b.v1")? })
    }

    /// Reads the entries of both files, with each record's beginning before its end. A line that was cut
    /// short is left out.
    pub(super) fn read(&mut self) -> io::Result<Vec<AuditEntry>> {
        let mut entries = Vec::new();
        for file in [&self.current, &self.previous] {
            for line in BufReader::new(file).split(b'\n') {
                if let Ok(entry) = serde_json::from_slice::<AuditEntry>(&line?) {
                    entries.push(entry);
                }
            }
        }
        entries.sort_by_key(|entry| (entry.at, entry.outcome.is_some()));
        Ok(entries)
    }

    pub(super) fn append(&mut self, line: &str) -> io::Result<()> {
        // The line break comes first, so that a line cut short by a full disk does not spoil the next.
        self.current.write_all(&[b"\n", line.as_bytes()].concat())
    }

    pub(super) fn rotate(&mut self) {
        std::mem::swap(&mut self.current, &mut self.previous);
    }

    pub(super) fn clear_previous(&self) -> io::Result<()> {
        self.previous.set_len(0)
    }

    pub(super) fn clear(&self) -> io::Result<()> {
        self.current.set_len(0).and_then(|()| self.clear_previous())
    }
}
