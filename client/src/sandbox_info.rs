//! What the service says about sandboxes and templates.

use std::{collections::BTreeMap, time::SystemTime};

use berth_proto::v1;

use crate::{
    Error, Result,
    wire::{or_workspace, required_time, system_time, unless_empty, wire_enum},
};

/// What the service knows about a sandbox.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// The caller's name for it.
    pub key: String,
    /// An opaque id, which is never reused.
    pub id: String,
    /// The tenant that it belongs to.
    pub tenant: String,
    /// Its current state.
    pub state: SandboxState,
    /// The template that it was made from.
    pub template: String,
    /// The name of the image that it stays on. `None` if it follows its template's image.
    pub image: Option<String>,
    /// The folder in which commands start, and which relative paths start from.
    pub workdir: String,
    /// The caller's own notes on it.
    pub labels: BTreeMap<String, String>,
    /// The limits that it was last started with.
    pub limits: Limits,
    /// How its disk limit is enforced.
    pub disk_limit: DiskLimit,
    /// Whether its snapshots share blocks with its disk, and so are quick at any size.
    pub shares_blocks: bool,
    /// What kept it from the host's kernel when it last ran.
    pub isolation: Isolation,
    /// When it was first acquired.
    pub created_at: SystemTime,
    /// When it will be destroyed, if it has a lifetime.
    pub expires_at: Option<SystemTime>,
    /// How many times it has started. When this rises, every earlier process is gone.
    pub starts: u64,
    /// When and why its processes were last ended.
    pub last_stop: Option<(SystemTime, Cause)>,
    /// If it died at that stop, the runtime's explanation, such as that its pod was evicted and why.
    pub stop_detail: Option<String>,
    /// The name that its container and volumes share, which helps an operator to find them.
    pub unit: String,
    /// The hosts that it has been narrowed to. `None` if it may reach all that its template allows.
    pub allow: Option<Vec<String>>,
    /// Whether its storage is gone or damaged, so that it must be restored or reset before it can run.
    pub storage_lost: bool,
}

impl SandboxInfo {
    pub(crate) fn of(sandbox: Option<v1::Sandbox>) -> Result<Self> {
        sandbox.map(Self::from_wire).ok_or_else(|| Error::malformed("sandbox"))
    }

    pub(crate) fn from_wire(sandbox: v1::Sandbox) -> Self {
        Self {
            state: SandboxState::from_wire(sandbox.state()),
            disk_limit: DiskLimit::from_wire(sandbox.disk_limit()),
            isolation: Isolation::from_wire(sandbox.isolation()),
            last_stop: system_time(sandbox.stopped_at).map(|at| (at, Cause::from_wire(sandbox.stop_cause()))),
            limits: Limits::from_wire(sandbox.limits),
            created_at: required_time(sandbox.created_at),
            expires_at: system_time(sandbox.expires_at),
            key: sandbox.key,
            id: sandbox.id,
            tenant: sandbox.tenant,
            template: sandbox.template,
            image: unless_empty(sandbox.image),
            workdir: or_workspace(sandbox.workdir),
            labels: sandbox.labels,
            starts: sandbox.starts,
            stop_detail: unless_empty(sandbox.stop_detail),
            unit: sandbox.unit,
            allow: sandbox.allow.map(|list| list.hosts),
            storage_lost: sandbox.storage_lost,
            shares_blocks: sandbox.shares_blocks,
        }
    }
}

/// A kind of sandbox that the operator offers.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Template {
    /// What [`crate::Acquire::template`] takes.
    pub name: String,
    /// The container image.
    pub image: String,
    /// Patterns for the images that [`crate::Acquire::image`] may name.
    pub images: Vec<String>,
    /// The most that a sandbox may use.
    pub limits: Limits,
    /// How the disk limit of a new sandbox is enforced.
    pub disk_limit: DiskLimit,
    /// How the process limit of its sandboxes is enforced.
    pub process_limit: ProcessLimit,
    /// The isolation that its sandboxes get when they start.
    pub isolation: Isolation,
    /// Whether an idle sandbox is paused before it is stopped.
    pub pauses: bool,
    /// Whether commands run as root, on a writable root file system.
    pub root: bool,
    /// Whether commands run as the sandbox's user, who may become root.
    pub sudo: bool,
    /// The folders at which the operator's volumes are mounted, read-only.
    pub mounts: Vec<String>,
    /// The hosts that its sandboxes may reach.
    pub allow: Vec<String>,
    /// How many sandboxes the operator wants kept ready.
    pub warm: u32,
    /// How many are ready now.
    pub warm_ready: u32,
    /// Why no sandbox can be made from it now, if none can.
    pub problem: Option<String>,
}

impl Template {
    pub(crate) fn from_wire(template: v1::Template) -> Self {
        Self {
            disk_limit: DiskLimit::from_wire(template.disk_limit()),
            process_limit: ProcessLimit::from_wire(template.process_limit()),
            isolation: Isolation::from_wire(template.isolation()),
            limits: Limits::from_wire(template.limits),
            name: template.name,
            image: template.image,
            images: template.images,
            pauses: template.pauses,
            root: template.root,
            sudo: template.sudo,
            mounts: template.mounts,
            allow: template.allow,
            warm: template.warm,
            warm_ready: template.warm_ready,
            problem: unless_empty(template.problem),
        }
    }
}

/// What one sandbox may use.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Limits {
    /// Memory, with `/dev/shm` counted in.
    pub memory_bytes: u64,
    /// Processor time, in cores.
    pub cpus: f64,
    /// Processes and threads at once.
    pub pids: u32,
    /// All the files that it has written, those in `/tmp` too.
    pub disk_bytes: u64,
}

impl Limits {
    fn from_wire(limits: Option<v1::Limits>) -> Self {
        let v1::Limits { memory_bytes, cpus, pids, disk_bytes } = limits.unwrap_or_default();
        Self { memory_bytes, cpus, pids, disk_bytes }
    }
}

wire_enum! {
    /// The states of a sandbox.
    SandboxState {
        /// It is being made for the first time.
        Creating,
        /// It is ready for calls.
        Running,
        /// Its processes are frozen, and go on when a call wakes it.
        Paused,
        /// Its processes are being ended.
        Stopping,
        /// Only its files remain.
        Stopped,
        /// It is waking from a stop.
        Starting,
        /// Its files are being replaced by a snapshot's.
        Restoring,
        /// It is being removed.
        Destroying,
        /// It is gone. Only an event has this state.
        Destroyed,
    }
}

wire_enum! {
    /// Why a sandbox changed its state.
    Cause {
        /// A call asked for it, or needed it.
        Requested,
        /// It was idle for as long as its template allows.
        Idle,
        /// It was idle, and another sandbox needed the room.
        Evicted,
        /// Its lifetime ended.
        Expired,
        /// No call to it was open for as long as its `abandon_after` allows.
        Abandoned,
        /// Its container died or was removed.
        Died,
        /// A create, start or restore failed, and is undone.
        Failed,
        /// Its files were replaced by a snapshot's.
        Restored,
        /// [`crate::Client::recover`] found its storage.
        Recovered,
        /// Its storage was found to be gone or damaged.
        StorageLost,
        /// [`crate::Sandbox::reset`] gave it new, empty storage.
        Reset,
        /// Its template now asks for an isolation that it did not have.
        TemplateChanged,
    }
}

wire_enum! {
    /// How a disk limit is enforced.
    DiskLimit {
        /// A write past the limit fails.
        Hard,
        /// A command can pass the limit for a moment before it is killed.
        Watched,
    }
}

wire_enum! {
    /// How the number of a sandbox's processes is limited.
    ProcessLimit {
        /// The kernel enforces the template's limit.
        Own,
        /// The kernel enforces the limit that the Kubernetes node sets for every pod. A command that alone
        /// passes the template's limit is killed.
        Node,
    }
}

wire_enum! {
    /// What stands between a sandbox's programs and the host's kernel.
    Isolation {
        /// Namespaces and a seccomp filter, on the host's own kernel.
        Container,
        /// gVisor's kernel answers the programs' system calls.
        Gvisor,
        /// A Linux kernel that is not the host's, as under Kata Containers.
        Vm,
    }
}
