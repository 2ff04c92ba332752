//! A kind of sandbox, and how a client may lower its limits.

use std::{collections::BTreeMap, time::Duration};

use berth_proto::sandbox::E2B_HOME;
use bytesize::ByteSize;
use serde::Deserialize;

use super::{SharedMount, cluster::Placement, values, volumes};
use crate::domain::{ImagePattern, KeptImage, Limits, Rule};

/// The guest takes about eight pids and a few megabytes; below these minimums, nothing useful is left for
/// commands.
pub(super) const MIN_MEMORY: u64 = 32 << 20;
pub(super) const MIN_PIDS: u32 = 16;
pub(super) const MIN_CPUS: f64 = 0.01;
pub(crate) const MIN_DISK: u64 = 8 << 20;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Template {
    #[serde(deserialize_with = "values::image")]
    pub(crate) image: String,
    pub(crate) images: Vec<ImagePattern>,
    #[serde(deserialize_with = "values::memory")]
    pub(crate) memory: u64,
    #[serde(deserialize_with = "values::cpus")]
    pub(crate) cpus: f64,
    #[serde(deserialize_with = "values::pids")]
    pub(crate) pids: u32,
    #[serde(deserialize_with = "values::disk")]
    pub(crate) disk: u64,
    #[serde(deserialize_with = "values::env")]
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) runtime: Option<String>,
    pub(crate) root: bool,
    pub(crate) sudo: bool,
    #[serde(deserialize_with = "values::folder")]
    pub(crate) workdir: Option<String>,
    /// The script that runs at each start. It is empty if there is none.
    #[serde(deserialize_with = "values::script")]
    pub(crate) start: String,
    #[serde(deserialize_with = "volumes::mounts")]
    pub(crate) mounts: BTreeMap<String, String>,
    pub(crate) warm: u32,
    #[serde(deserialize_with = "values::period_or_never")]
    pub(crate) pause_after: Option<Duration>,
    #[serde(deserialize_with = "values::period_or_never")]
    pub(crate) stop_after: Option<Duration>,
    #[serde(deserialize_with = "values::period_or_never")]
    pub(crate) delete_after: Option<Duration>,
    #[serde(deserialize_with = "values::period_or_never")]
    pub(crate) lifetime: Option<Duration>,
    pub(crate) allow: Vec<Rule>,
    #[serde(deserialize_with = "values::connections")]
    pub(crate) connections: u32,
    pub(crate) kubernetes: Placement,
    /// The volumes that `mounts` names.
    #[serde(skip)]
    pub(crate) volumes: Vec<SharedMount>,
    /// The image that one sandbox stays on, in place of `image`. See [`Self::on_image`].
    #[serde(skip)]
    pub(crate) kept: Option<KeptImage>,
    /// See [`Self::with_e2b_user`].
    #[serde(skip)]
    pub(crate) e2b_user: bool,
}

impl Default for Template {
    fn default() -> Self {
        Self {
            image: "berth-sandbox".into(),
            memory: 1 << 30,
            cpus: 1.0,
            pids: 256,
            disk: 5 << 30,
            env: BTreeMap::new(),
            runtime: None,
            root: false,
            sudo: false,
            images: Vec::new(),
            workdir: None,
            start: String::new(),
            mounts: BTreeMap::new(),
            volumes: Vec::new(),
            kept: None,
            e2b_user: false,
            warm: 0,
            pause_after: Some(Duration::from_mins(5)),
            stop_after: Some(Duration::from_hours(1)),
            delete_after: None,
            lifetime: None,
            allow: Vec::new(),
            connections: 64,
            kubernetes: Placement::default(),
        }
    }
}

impl Template {
    pub(crate) fn can_be_root(&self) -> bool {
        self.root || self.sudo
    }

    /// Returns the template for a sandbox that stays on `image`. Such a sandbox keeps its changes to the root
    /// file system. One that can be root always stays on an image, which by default is the template's.
    pub(crate) fn on_image(self, image: Option<KeptImage>) -> Self {
        let own = self.can_be_root().then(|| KeptImage::named(&self.image, false));
        Self { kept: image.or(own), ..self }
    }

    /// Returns the template for a sandbox whose user has, or has not, the name and the home that E2B's have.
    pub(crate) fn with_e2b_user(self, e2b_user: bool) -> Self {
        let workdir = self.workdir.clone().or(e2b_user.then(|| E2B_HOME.into()));
        Self { e2b_user, workdir, ..self }
    }

    pub(crate) fn has_chosen_image(&self) -> bool {
        self.kept.as_ref().is_some_and(|kept| kept.chosen)
    }

    pub(crate) fn allows_image(&self, image: &str) -> bool {
        self.images.iter().any(|pattern| pattern.matches(image))
    }

    pub(crate) fn limits(&self) -> Limits {
        Limits { memory: self.memory, cpus: self.cpus, pids: self.pids, disk: self.disk }
    }

    /// The template with the lower limits that a client asked for. This never raises a limit, even if the
    /// template has been lowered since the client asked.
    pub(crate) fn lowered(&self, asked: Limits) -> Self {
        fn lower<T: PartialOrd>(own: T, asked: T, least: T) -> T {
            if least <= asked && asked < own { asked } else { own }
        }
        Self {
            memory: lower(self.memory, asked.memory, MIN_MEMORY),
            cpus: lower(self.cpus, asked.cpus, MIN_CPUS),
            pids: lower(self.pids, asked.pids, MIN_PIDS),
            disk: lower(self.disk, asked.disk, MIN_DISK),
            ..self.clone()
        }
    }

    /// Fails, and names the limit, if a client asks for one that is out of range.
    pub(crate) fn check_lowering(&self, asked: Limits) -> Result<(), String> {
        fn within<T: PartialOrd + Default + std::fmt::Display>(
            name: &str,
            asked: T,
            least: T,
            most: T,
        ) -> Result<(), String> {
            if asked == T::default() || (least <= asked && asked <= most) {
                return Ok(());
            }
            Err(format!("the {name} limit cannot be {asked}; ask for {least} up to the template's {most}"))
        }
        within("memory", ByteSize(asked.memory), ByteSize(MIN_MEMORY), ByteSize(self.memory))?;
        within("CPU", asked.cpus, MIN_CPUS, self.cpus)?;
        within("process", asked.pids, MIN_PIDS, self.pids)?;
        within("disk", ByteSize(asked.disk), ByteSize(MIN_DISK), ByteSize(self.disk))
    }
}
