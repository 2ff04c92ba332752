//! Where sandboxes run. The rest of the service knows nothing of containers or volumes, only
//! of units: a guest with its storage, under an opaque name.

mod docker;
mod extents;
mod isolation;
#[cfg(feature = "kubernetes")]
pub(crate) mod kubernetes;
mod own_units;
mod shared_disks;
mod write_counters;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use berth_proto::{
    sandbox::{DURABLE_FOLDERS, E2B_HOME, GuestSettings, TMP, VAR_TMP},
    v1::{DiskLimit, Isolation, ProcessLimit, PullImageResponse, Reason},
};
use futures_util::stream::{self, BoxStream};
use tokio::io::{AsyncRead, AsyncWrite};

use self::docker::DockerRuntime;
pub(crate) use self::{
    own_units::OwnUnits,
    shared_disks::{DiskCopy, SharedDisks},
    write_counters::{WriteCounters, Writes},
};
use crate::{
    Config, Finding,
    config::Template,
    domain::{CallError, KeptImage},
    replicas::Replicas,
};

static GUEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/berth-guest"));

/// What [`Runtime::exit_cause`] says of a sandbox that its host ended for lack of memory.
pub(crate) const OUT_OF_MEMORY: &str = "its host ended it for lack of memory";

const INSTANCE_LABEL: &str = "berth.instance";
const UNIT_LABEL: &str = "berth.unit";

/// The capabilities that only the guest has. A command loses them when it leaves uid 0. CHOWN hands over
/// new folders, DAC_OVERRIDE lets the disk watch count folders that a command has locked, and
/// NET_BIND_SERVICE is for the name server.
const GUEST_CAPABILITIES: [&str; 6] =
    ["CHOWN", "DAC_OVERRIDE", "KILL", "NET_BIND_SERVICE", "SETGID", "SETUID"];

/// The further capabilities that package managers need, and that the guest needs to restore any user's files.
const ROOT_CAPABILITIES: [&str; 4] = ["FOWNER", "FSETID", "SETFCAP", "SYS_CHROOT"];

/// The file from which programs learn how many cores there are.
const ONLINE_CORES: &str = "/sys/devices/system/cpu/online";

/// The folders that are on the sandbox's storage but in no snapshot, each with the name of its part there.
const TEMPORARY_FOLDERS: [(&str, &str); 2] = [("tmp", TMP), ("var-tmp", VAR_TMP)];

fn capabilities(template: &Template) -> impl Iterator<Item = &'static str> {
    GUEST_CAPABILITIES.into_iter().chain(ROOT_CAPABILITIES.into_iter().filter(|_| template.kept.is_some()))
}

/// Lists the folders to mount from the sandbox's storage. A root that is kept has its own `/var/tmp`.
fn stored_folders(template: &Template) -> impl Iterator<Item = (&'static str, &'static str)> {
    let temporary =
        TEMPORARY_FOLDERS.into_iter().filter(|(_, folder)| *folder == TMP || template.kept.is_none());
    DURABLE_FOLDERS.into_iter().chain(temporary).chain(template.e2b_user.then_some(("home", E2B_HOME)))
}

/// Returns those of the guest's settings that follow from the template alone.
fn guest_settings(template: &Template) -> GuestSettings {
    GuestSettings {
        memory_bytes: template.memory,
        pids: template.pids.into(),
        cores: template.cpus.ceil() as u64,
        disk_bytes: template.disk,
        root: template.root,
        sudo: template.sudo,
        e2b_user: template.e2b_user,
        workdir: template.workdir.clone(),
        mounts: template.volumes.iter().map(|mount| mount.folder.clone()).collect(),
        network: !template.allow.is_empty(),
        ..GuestSettings::default()
    }
}

/// Returns the content of [`ONLINE_CORES`].
fn online_cores(cores: u64) -> String {
    if cores > 1 { format!("0-{}\n", cores - 1) } else { "0\n".into() }
}

/// Whether a text has the form of a unit's name. A label can be set by anyone who reaches the runtime,
/// and a unit's name goes into paths and URLs.
fn is_unit(name: &str) -> bool {
    name.len() == 32 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The runtime that the config names. With `throwaway`, nothing may outlive its link.
pub(crate) async fn connect(
    config: &Config,
    instance: &str,
    throwaway: bool,
    replicas: Option<Arc<Replicas>>,
) -> Result<Box<dyn Runtime>> {
    Ok(match &config.kubernetes {
        #[cfg(not(feature = "kubernetes"))]
        Some(_) => return Err(RuntimeError::Refused(crate::missing_feature("kubernetes"))),
        #[cfg(feature = "kubernetes")]
        Some(settings) => {
            Box::new(kubernetes::KubernetesRuntime::connect(instance, settings, config.disk_limit).await?)
        }
        None => Box::new(DockerRuntime::connect(config, instance, throwaway, replicas).await?),
    })
}

/// A byte stream to a guest.
pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum RuntimeError {
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    ImageNotFound(String),
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Full(String),
    /// The unit's storage is gone or damaged. The text says how.
    #[error("{0}")]
    Lost(String),
}

impl From<RuntimeError> for CallError {
    fn from(cause: RuntimeError) -> Self {
        match cause {
            RuntimeError::Unavailable(message) => CallError::new(Reason::RuntimeUnavailable, message),
            RuntimeError::ImageNotFound(message) => CallError::new(Reason::ImageNotFound, message),
            RuntimeError::Refused(message) => CallError::new(Reason::SandboxFailed, message),
            RuntimeError::Full(message) => CallError::new(Reason::HostFull, message),
            RuntimeError::Lost(message) => CallError::new(Reason::StorageLost, message),
        }
    }
}

pub(crate) type Result<T, E = RuntimeError> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GuestState {
    Running,
    Paused,
    /// The guest has ended, or does not exist at all.
    Stopped,
}

/// The storage that the runtime holds.
#[derive(Default)]
pub(crate) struct Inventory {
    pub(crate) units: BTreeSet<String>,
    /// The units of other instances, each with its instance's name.
    pub(crate) foreign_units: HashMap<String, String>,
}

impl Inventory {
    /// Sorts a volume by its labels, and so decides what the reconciler may destroy.
    fn note<'a>(&mut self, own_instance: &str, label: impl Fn(&str) -> Option<&'a String>) {
        let Some(instance) = label(INSTANCE_LABEL) else { return };
        let Some(unit) = label(UNIT_LABEL).filter(|unit| is_unit(unit)) else { return };
        if instance == own_instance {
            self.units.insert(unit.clone());
        } else {
            self.foreign_units.insert(unit.clone(), instance.clone());
        }
    }
}

/// The progress of a pull. It ends when the image is ready, or with the reason why it is not.
pub(crate) type PullProgress = BoxStream<'static, Result<PullImageResponse>>;

/// What decides which images may be removed.
pub(crate) struct ImageNeeds {
    /// The ids of the images that sandboxes and snapshots stay on, and the names of the templates' own and of
    /// those on which sandboxes are being made.
    pub(crate) in_use: BTreeSet<String>,
    /// When `in_use` was read.
    pub(crate) listed_at: Instant,
    /// What the images that Berth has pulled may take together.
    pub(crate) most_bytes: Option<u64>,
    /// An image that was pulled or used less than this before then stays, since its sandbox may be on its way.
    pub(crate) grace: Duration,
}

/// Each method may be called twice, or after one that never finished. Calls for one unit never
/// overlap, except those that destroy it.
#[async_trait]
pub(crate) trait Runtime: Send + Sync {
    /// What the runtime offers and lacks. This changes nothing.
    fn findings(&self) -> Vec<Finding>;

    /// Tests whether sandboxes are cut off from the runtime's network. Returns `None` if they have no
    /// network, or if the operator accepts an open one.
    async fn test_isolation(&self, _: &Template) -> Result<Option<Finding>> {
        Ok(None)
    }

    /// A text that identifies the engine or namespace. It is equal for replicas that see the same units.
    fn location(&self) -> String;

    /// The memory of the one host, if there is only one.
    fn host_memory(&self) -> Option<u64> {
        None
    }

    /// A folder on the disk that holds the sandboxes' files, if that is on this machine.
    fn storage_folder(&self) -> Option<std::path::PathBuf> {
        None
    }

    /// The means to copy disks by sharing their blocks, if units can have such disks.
    fn shared_disks(&self) -> Option<&dyn SharedDisks> {
        None
    }

    /// How many units may start at once. More would only make each of them slower.
    fn starts_at_once(&self) -> usize;

    fn can_pause(&self) -> bool;

    fn process_limit(&self) -> ProcessLimit;

    /// Fails if sandboxes of this template cannot be made. Otherwise it returns a text that changes
    /// when the template's image does. It makes nothing.
    async fn check(&self, template: &Template) -> Result<String>;

    /// Pulls the image that a sandbox stays on if it is missing, unless the runtime does that by itself.
    async fn pull(&self, _: &KeptImage) -> Result<PullProgress> {
        Ok(Box::pin(stream::empty()))
    }

    /// Identifies the image that a unit has just started on, and keeps it for later starts.
    async fn keep_image(&self, unit: &str, asked: &KeptImage) -> Result<KeptImage>;

    /// Lets go of the images that nothing needs, and removes those of Berth's own if room is short.
    async fn tidy_images(&self, _: &ImageNeeds) -> Result<()> {
        Ok(())
    }

    /// The isolation that a unit of this template is to have when it starts.
    fn isolation(&self, template: &Template) -> Isolation;

    /// The release of the one host's kernel, if there is only one host.
    fn host_kernel(&self) -> Option<&str> {
        None
    }

    /// The kind of disk limit that a new unit would get.
    fn disk_limit(&self, template: &Template) -> DiskLimit;

    /// Makes the guest of a new unit run, making whatever is missing.
    async fn start(&self, unit: &str, template: &Template) -> Result<DiskLimit>;

    /// Makes the guest run on the storage that the unit had, or fails with [`RuntimeError::Lost`].
    async fn resume(&self, unit: &str, template: &Template) -> Result<DiskLimit>;

    /// Fails with [`RuntimeError::Lost`] if the unit's storage is missing. Only a start finds damage.
    async fn check_storage(&self, unit: &str) -> Result<()>;

    /// Makes the guest of a unit whose template is not known run, changing as little as it can.
    async fn revive(&self, unit: &str, fallback: &Template) -> Result<()>;

    async fn guest_state(&self, unit: &str) -> Result<GuestState>;

    /// Opens a new stream to a running guest.
    async fn connect(&self, unit: &str) -> Result<Box<dyn Stream>>;

    /// What the guest last logged, to explain why it does not answer.
    async fn recent_log(&self, unit: &str) -> String;

    /// Says why a guest has stopped running.
    async fn exit_cause(&self, unit: &str) -> String;

    /// Freezes or thaws every process. Streams stay open.
    async fn set_paused(&self, unit: &str, paused: bool) -> Result<()>;

    /// Ends the guest and every process, and keeps the storage.
    async fn stop(&self, unit: &str) -> Result<()>;

    /// Removes everything, storage included.
    async fn destroy(&self, unit: &str) -> Result<()>;

    /// This instance's units that have a guest, running or not. Whatever else has this instance's
    /// name, and can hold no workspace, is removed.
    async fn survey(&self) -> Result<HashMap<String, GuestState>>;

    /// Lists the units that have storage. This is slower than [`Self::survey`].
    async fn list_storage(&self) -> Result<Inventory>;

    /// Removes what was shared between sandboxes and is no longer used. With `all`, also what the
    /// next sandbox would use.
    async fn tidy(&self, all: bool);

    /// The holder of one of this instance's locks, which are small named objects in the runtime.
    async fn lock_holder(&self, name: &str) -> Result<Option<String>>;

    /// Makes the lock unless it exists, in one step. Returns its holder either way.
    async fn make_lock(&self, name: &str, holder: &str) -> Result<String>;

    async fn remove_lock(&self, name: &str) -> Result<()>;
}
