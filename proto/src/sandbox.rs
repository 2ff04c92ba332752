//! What the service and the guest agree on about the inside of a sandbox.

use std::{str::FromStr, time::Duration};

/// The uid and gid of commands and file operations, unless the template makes them root's.
pub const USER_ID: u32 = 1000;
/// Where commands start, and what relative paths start from.
pub const WORKSPACE: &str = "/workspace";
/// The sandbox user's `$HOME`.
pub const HOME: &str = "/home/sandbox";
/// The writable folders that outlive the container, each with the name of its storage.
pub const DURABLE_FOLDERS: [(&str, &str); 4] = [
    ("workspace", WORKSPACE),
    ("home", HOME),
    ("results", "/large_tool_results"),
    ("history", "/conversation_history"),
];
/// Durable storage that only the guest can enter.
pub const PRIVATE_FOLDER: &str = "/.berth/private";
/// A socket in that storage, on which a service on the same host can link without a relay.
pub const DIRECT_SOCKET: &str = "link";
/// Memory-backed storage that only the guest can enter, so links work on a full disk.
pub const RUN_FOLDER: &str = "/.berth/run";
/// Memory-backed storage that commands can only read, for the bundle of CAs.
pub const TRUST_FOLDER: &str = "/.berth/trust";
/// The port of the HTTP proxy on the sandbox's loopback.
pub const PROXY_PORT: u16 = 7421;
/// Where the guest's program is mounted.
pub const GUEST_FOLDER: &str = "/.berth/bin";
/// The guest's program.
pub const GUEST_PROGRAM: &str = "/.berth/bin/berth-guest";

/// The member of a snapshot that holds its format's number. Beside it is a directory for each
/// durable folder, named as the last part of that folder's path is, except that `$HOME` is `home`.
pub const SNAPSHOT_MARKER: &str = ".berth-snapshot";
/// The number in that member. Format 2 adds sparse members, and paths longer than Linux names.
pub const SNAPSHOT_FORMAT: u32 = 2;
/// The group that may use a hard disk's reserved blocks. Only the guest joins it, for a restore.
pub const RESERVE_GROUP_ID: u32 = 65_533;

/// What a guest can list in its hello.
pub mod capability {
    /// The guest serves `berth.v1.ProcessService`.
    pub const PROCESSES: &str = "processes";
    /// The guest serves `berth.v1.FileService`.
    pub const FILES: &str = "files";
    /// The guest serves `Look` and `AwaitEnd`.
    pub const WATCH: &str = "watch";
    /// The guest serves `Pack`, `Seal`, `Inherit`, `Recall` and `Fill`.
    pub const SNAPSHOTS: &str = "snapshots";
    /// The guest serves `Accept`, `Connect` and `Tell`.
    pub const NETWORK: &str = "network";
    /// The guest supports commands with a terminal, `Resize`, and input that is appended.
    pub const TERMINALS: &str = "terminals";
}

/// What the guest is told on its command line, as `name=value` arguments.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GuestSettings {
    /// The container's memory limit.
    pub memory_bytes: u64,
    /// The container's process limit.
    pub pids: u64,
    /// What the durable folders may hold together.
    pub disk_bytes: u64,
    /// The durable folders are on a file system of that size, so nothing needs watching.
    pub hard_disk: bool,
    /// Commands and file operations are root's, and the root file system is writable.
    pub root: bool,
    /// The sandbox is a Kubernetes pod, whose process limit is the node's.
    pub in_pod: bool,
    /// The guest exits after this long with no link, so that a throwaway sandbox cannot be leaked.
    pub exit_unlinked: Option<Duration>,
}

impl GuestSettings {
    /// Returns the uid and gid of commands and file operations.
    pub fn user(&self) -> u32 {
        if self.root { 0 } else { USER_ID }
    }

    /// Returns the arguments that [`Self::parse`] reads.
    pub fn to_args(&self) -> Vec<String> {
        let mut args = vec![
            format!("memory={}", self.memory_bytes),
            format!("pids={}", self.pids),
            format!("disk={}", self.disk_bytes),
            format!("hard-disk={}", u8::from(self.hard_disk)),
            format!("root={}", u8::from(self.root)),
        ];
        args.extend(self.in_pod.then(|| "pod=1".into()));
        args.extend((self.exit_unlinked).map(|after| format!("exit-unlinked={}", after.as_secs())));
        args
    }

    /// Reads the arguments that [`Self::to_args`] wrote.
    pub fn parse(args: impl Iterator<Item = String>) -> Result<Self, String> {
        let mut settings = Self::default();
        for arg in args {
            let pair = arg.split_once('=');
            match pair.map(|(name, value)| (name, u64::from_str(value))) {
                Some(("memory", Ok(bytes))) => settings.memory_bytes = bytes,
                Some(("pids", Ok(count))) => settings.pids = count,
                Some(("disk", Ok(bytes))) => settings.disk_bytes = bytes,
                Some(("hard-disk", Ok(flag))) => settings.hard_disk = flag != 0,
                Some(("root", Ok(flag))) => settings.root = flag != 0,
                Some(("pod", Ok(flag))) => settings.in_pod = flag != 0,
                Some(("exit-unlinked", Ok(seconds))) => {
                    settings.exit_unlinked = Some(Duration::from_secs(seconds));
                }
                _ => return Err(format!("unknown setting {arg:?}")),
            }
        }
        Ok(settings)
    }
}
