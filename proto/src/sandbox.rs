//! What the service and the guest agree on about the inside of a sandbox.

use std::{str::FromStr, time::Duration};

/// The uid and gid of commands and file operations, unless the template or a chosen image names others.
pub const USER_ID: u32 = 1000;
/// Where commands start, unless the template or a chosen image names another folder.
pub const WORKSPACE: &str = "/workspace";
/// The sandbox user's `$HOME`.
pub const HOME: &str = "/home/sandbox";
/// The name that the sandbox user has for programs that were written for E2B.
pub const E2B_USER: &str = "user";
/// Where such programs expect that user's home. The storage of [`HOME`] is mounted there too.
pub const E2B_HOME: &str = "/home/user";
/// The interpreter's context for cells that name none.
pub const DEFAULT_CONTEXT: &str = "default";
/// The writable folders that outlive the container, each with the name of its storage.
pub const DURABLE_FOLDERS: [(&str, &str); 4] = [
    ("workspace", WORKSPACE),
    ("home", HOME),
    ("results", "/large_tool_results"),
    ("history", "/conversation_history"),
];
/// Holds temporary files on the sandbox's disk. It is emptied at each start.
pub const TMP: &str = "/tmp";
/// Holds temporary files that outlive a stop.
pub const VAR_TMP: &str = "/var/tmp";
/// Holds the guest's own folders.
pub const BERTH_FOLDER: &str = "/.berth";
/// Where a root file system that is on the sandbox's disk is mounted, until it takes the image's place.
pub const NEW_ROOT: &str = "/.berth/root";
/// The folder on that disk which holds the files that differ from the image's.
pub const UPPER_FOLDER: &str = "root.v1/upper";
/// Durable storage that only the guest can enter.
pub const PRIVATE_FOLDER: &str = "/.berth/private";
/// The file in that storage that lists the used ids. It exists once a guest has run there.
pub const LEDGER_FILE: &str = "ledger";
/// This file is in that storage once the folders have been seeded from the image.
pub const SEEDED_FILE: &str = "seeded";
/// A socket in that storage, on which a service on the same host can link without a relay.
pub const DIRECT_SOCKET: &str = "link";
/// Memory-backed storage that only the guest can enter, so links work on a full disk.
pub const RUN_FOLDER: &str = "/.berth/run";
/// Memory-backed storage that commands can only read, for the bundle of CAs and the machine's description.
pub const TRUST_FOLDER: &str = "/.berth/trust";
/// An empty folder on the host's disk that holds the sandbox's, by which the guest can tell the free room there.
pub const HOST_DISK_FOLDER: &str = "/.berth/host-disk";
/// The port of the HTTP proxy on the sandbox's loopback.
pub const PROXY_PORT: u16 = 7421;
/// The address at which the guest answers DNS queries.
pub const NAME_SERVER: &str = "127.0.0.53";
/// The network device through which the guest takes a gVisor sandbox's connections.
pub const TUN_DEVICE: &str = "berth0";
/// The sandbox's own name.
pub const HOST_NAME: &str = "sandbox";
/// The address that this name stands for.
pub const HOST_ADDRESS: &str = "127.0.1.1";
/// Where the guest's program is mounted.
pub const GUEST_FOLDER: &str = "/.berth/bin";
/// The guest's program.
pub const GUEST_PROGRAM: &str = "/.berth/bin/berth-guest";

/// The member of a snapshot that holds its format's number. Beside it is a directory for each
/// durable folder.
pub const SNAPSHOT_MARKER: &str = ".berth-snapshot";
/// The newest number in that member. Format 2 adds sparse members, and paths longer than Linux names.
/// Format 3 adds owners and the changes to an image, and only a sandbox that stays on an image writes it.
pub const SNAPSHOT_FORMAT: u32 = 3;
/// The format of a snapshot that has no changes to an image.
pub const PLAIN_SNAPSHOT_FORMAT: u32 = 2;
/// The member of a snapshot in format 3 that names its image, as JSON.
pub const SNAPSHOT_IMAGE: &str = ".berth-image";
/// The group that may use a hard disk's reserved blocks. Only the guest joins it, for a restore.
pub const RESERVE_GROUP_ID: u32 = 65_533;

/// Returns the name that one of the [`DURABLE_FOLDERS`] has in a snapshot.
pub fn name_in_snapshot(folder: &str) -> &str {
    if folder == HOME { "home" } else { &folder[1..] }
}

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
    /// The guest heeds the `user` of a command or a file call, and serves `Begin` and `Finish`.
    pub const USERS: &str = "users";
    /// The guest runs cells, moves, makes and watches folders, and heeds notes, `only_reader` and `no_follow`.
    pub const CELLS: &str = "cells";
    /// The guest serves `KillWriters`.
    pub const WRITERS: &str = "writers";
}

/// Where the changes to a sandbox's root file system are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RootFiles {
    /// None are kept, since the root is read-only or the sandbox is a throwaway one.
    #[default]
    Nowhere,
    /// The root is an overlay whose upper folder is on the sandbox's disk.
    OnDisk,
    /// The root is the container's own layer, and the guest saves its changes in private storage.
    Saved,
}

/// What the guest is told on its command line, as `name=value` arguments.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GuestSettings {
    /// The container's memory limit.
    pub memory_bytes: u64,
    /// The container's process limit.
    pub pids: u64,
    /// The container's limit on processor time, rounded up to whole cores.
    pub cores: u64,
    /// What the sandbox's files may hold together.
    pub disk_bytes: u64,
    /// The files are on a file system of that size, so nothing needs watching.
    pub hard_disk: bool,
    /// Commands and file operations are root's.
    pub root: bool,
    /// Commands and file operations may become any user's.
    pub sudo: bool,
    /// Where the changes to the root file system are kept.
    pub root_files: RootFiles,
    /// For an image that a caller chose, its `USER`, which may be empty.
    pub image_user: Option<String>,
    /// The folder in which commands start, if the template names one.
    pub workdir: Option<String>,
    /// The folders at which the operator's volumes are mounted.
    pub mounts: Vec<String>,
    /// The template allows some hosts, so connections that pass the proxy by are to be carried too.
    pub network: bool,
    /// The user has the name [`E2B_USER`] and the home [`E2B_HOME`].
    pub e2b_user: bool,
    /// The sandbox is a Kubernetes pod, whose process limit is the node's.
    pub in_pod: bool,
    /// The guest exits after this long with no link, so that a throwaway sandbox cannot be leaked.
    pub exit_unlinked: Option<Duration>,
}

impl GuestSettings {
    /// Returns whether any command can be root.
    pub fn can_be_root(&self) -> bool {
        self.root || self.sudo
    }

    /// Lists the mounts that a root file system on the sandbox's disk takes over from the image's.
    pub fn mounts_to_carry(&self) -> Vec<&str> {
        let guests = [GUEST_FOLDER, PRIVATE_FOLDER, RUN_FOLDER, TRUST_FOLDER, HOST_DISK_FOLDER];
        let fixed = ["/proc", "/dev", "/sys"].into_iter().chain(guests).chain([TMP]);
        let durable = DURABLE_FOLDERS.map(|(_, folder)| folder);
        let durable = durable.into_iter().chain(self.e2b_user.then_some(E2B_HOME));
        fixed.chain(durable).chain(self.mounts.iter().map(String::as_str)).collect()
    }

    /// Lists the durable folders that begin with a copy of what the image has there.
    pub fn seeded_folders(&self) -> &'static [&'static str] {
        if self.image_user.is_some() { &[WORKSPACE, HOME] } else { &[] }
    }

    /// Returns the arguments that [`Self::parse`] reads.
    pub fn to_args(&self) -> Vec<String> {
        let mut args = vec![
            format!("memory={}", self.memory_bytes),
            format!("pids={}", self.pids),
            format!("cores={}", self.cores),
            format!("disk={}", self.disk_bytes),
        ];
        let flags = [
            ("hard-disk", self.hard_disk),
            ("root", self.root),
            ("sudo", self.sudo),
            ("network", self.network),
            ("pod", self.in_pod),
            ("e2b-user", self.e2b_user),
        ];
        args.extend(flags.iter().filter(|(_, is_set)| *is_set).map(|(name, _)| format!("{name}=1")));
        match self.root_files {
            RootFiles::Nowhere => {}
            RootFiles::OnDisk => args.push("root-files=on-disk".into()),
            RootFiles::Saved => args.push("root-files=saved".into()),
        }
        args.extend(self.image_user.iter().map(|user| format!("image-user={user}")));
        args.extend(self.workdir.iter().map(|folder| format!("workdir={folder}")));
        args.extend(self.mounts.iter().map(|folder| format!("mount={folder}")));
        args.extend((self.exit_unlinked).map(|after| format!("exit-unlinked={}", after.as_secs())));
        args
    }

    /// Reads the arguments that [`Self::to_args`] wrote.
    pub fn parse(args: impl Iterator<Item = String>) -> Result<Self, String> {
        let mut settings = Self::default();
        for arg in args {
            let (name, text) = arg.split_once('=').unwrap_or_default();
            match (name, text, u64::from_str(text)) {
                ("memory", _, Ok(bytes)) => settings.memory_bytes = bytes,
                ("pids", _, Ok(count)) => settings.pids = count,
                ("cores", _, Ok(count)) => settings.cores = count,
                ("disk", _, Ok(bytes)) => settings.disk_bytes = bytes,
                ("hard-disk", "1", _) => settings.hard_disk = true,
                ("root", "1", _) => settings.root = true,
                ("sudo", "1", _) => settings.sudo = true,
                ("network", "1", _) => settings.network = true,
                ("e2b-user", "1", _) => settings.e2b_user = true,
                ("pod", "1", _) => settings.in_pod = true,
                ("root-files", "on-disk", _) => settings.root_files = RootFiles::OnDisk,
                ("root-files", "saved", _) => settings.root_files = RootFiles::Saved,
                ("image-user", ..) => settings.image_user = Some(text.into()),
                ("workdir", ..) => settings.workdir = Some(text.into()),
                ("mount", ..) => settings.mounts.push(text.into()),
                ("exit-unlinked", _, Ok(seconds)) => {
                    settings.exit_unlinked = Some(Duration::from_secs(seconds));
                }
                _ => return Err(format!("unknown setting {arg:?}")),
            }
        }
        Ok(settings)
    }
}
