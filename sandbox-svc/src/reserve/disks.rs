//! The disks that the service fills, as the metrics and `berth doctor` show them.

use std::path::PathBuf;

use bytesize::ByteSize;

use crate::{
    Config, DataDir, Finding, Verdict,
    config::SnapshotLocation,
    host::{Disk, Pressure},
    runtime::Runtime,
};

/// What a disk holds. One disk can have several roles.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Data,
    Snapshots,
    Sandboxes,
}

impl Role {
    pub(crate) const ALL: [Self; 3] = [Self::Data, Self::Snapshots, Self::Sandboxes];

    /// The role's label in the metrics.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Data => "data",
            Self::Snapshots => "snapshots",
            Self::Sandboxes => "sandboxes",
        }
    }

    pub(crate) fn examine(self, disk: Disk) -> Finding {
        let (contents, refused) = match self {
            Self::Data => ("the data folder", "snapshots there and new sandboxes"),
            Self::Snapshots => ("the snapshots", "snapshots"),
            Self::Sandboxes => ("the sandboxes' files", "new sandboxes"),
        };
        let room =
            format!("the disk of {contents} has {} free of {}", ByteSize(disk.free), ByteSize(disk.size));
        let (verdict, state) = match disk.pressure() {
            Pressure::None => return Finding::new(Verdict::Fine, room),
            Pressure::Low => {
                let floor = ByteSize(disk.threshold(Pressure::NoGrowth));
                (Verdict::Warning, format!("it is nearly full, and below {floor} {refused} will be refused"))
            }
            Pressure::Full if self == Self::Data => {
                (Verdict::Broken, "it is full, and only calls that read or free room work".into())
            }
            _ => (Verdict::Warning, format!("it is so full that {refused} are refused")),
        };
        Finding::new(verdict, format!("{room}: {state}; delete snapshots or sandboxes, or enlarge it"))
    }
}

/// A folder on each disk that the service fills and this machine can see.
pub(crate) struct Disks(Vec<(Role, PathBuf)>);

impl Disks {
    pub(crate) fn new(config: &Config, data: Option<&DataDir>, runtime: Option<&dyn Runtime>) -> Self {
        let mut folders = Vec::new();
        folders.extend(data.map(|data| (Role::Data, data.path().into())));
        if let Some(SnapshotLocation::Folder(folder)) = &config.snapshots {
            folders.push((Role::Snapshots, folder.clone()));
        }
        folders.extend(runtime.and_then(Runtime::storage_folder).map(|folder| (Role::Sandboxes, folder)));
        Self(folders)
    }

    pub(crate) fn measure(&self) -> impl Iterator<Item = (Role, Disk)> {
        self.0.iter().filter_map(|(role, folder)| Some((*role, Disk::of(folder)?)))
    }
}
