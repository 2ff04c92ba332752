//! The operator's settings. `docs/configuration.md` describes each key.

mod bounds;
mod cluster;
mod file;
mod network;
mod template;
mod values;
mod volumes;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use berth_common::Tls;
use serde::Deserialize;

pub(crate) use bounds::{Capacity, Quota};
pub(crate) use cluster::{Kubernetes, SnapshotLocation};
pub(crate) use network::{EgressConfig, PreviewUrl, UpstreamProxy};
pub(crate) use template::{MIN_DISK, Template};
pub(crate) use volumes::{SharedMount, Volume};

use crate::domain::{Name, check_image_name};

pub(crate) const DEFAULT_TEMPLATE: &str = "default";

/// The service's settings.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) instance: Option<Name>,
    #[serde(deserialize_with = "values::address")]
    pub(crate) listen: Option<String>,
    #[serde(deserialize_with = "values::address")]
    pub(crate) metrics_listen: Option<String>,
    pub(crate) allow_plaintext: bool,
    pub(crate) tls: Option<Tls>,
    #[serde(deserialize_with = "values::duration")]
    pub(crate) drain_timeout: Duration,
    #[serde(deserialize_with = "values::period")]
    pub(crate) reconcile_every: Duration,
    pub(crate) disk_limit: DiskPolicy,
    pub(crate) disks: Option<PathBuf>,
    pub(crate) database: Option<cluster::DatabaseUrl>,
    pub(crate) identity_dir: Option<PathBuf>,
    pub(crate) snapshots: Option<SnapshotLocation>,
    pub(crate) kubernetes: Option<Kubernetes>,
    pub(crate) capacity: Capacity,
    pub(crate) quota: Quota,
    pub(crate) in_flight: bounds::InFlight,
    pub(crate) audit: Audit,
    pub(crate) egress: EgressConfig,
    pub(crate) preview: network::Preview,
    #[serde(deserialize_with = "values::templates")]
    pub(crate) templates: BTreeMap<String, Template>,
    volumes: BTreeMap<Name, Volume>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum DiskPolicy {
    Auto,
    Hard,
    Watched,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Audit {
    #[serde(deserialize_with = "values::period_or_never")]
    pub(crate) delete_after: Option<Duration>,
    pub(crate) command_text: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            instance: None,
            listen: None,
            metrics_listen: None,
            allow_plaintext: false,
            tls: None,
            // This leaves time to tidy up within the ten seconds that Docker allows before SIGKILL.
            drain_timeout: Duration::from_secs(8),
            reconcile_every: Duration::from_secs(30),
            disk_limit: DiskPolicy::Auto,
            disks: None,
            database: None,
            identity_dir: None,
            snapshots: None,
            kubernetes: None,
            capacity: Capacity::default(),
            quota: Quota::default(),
            in_flight: bounds::InFlight::default(),
            audit: Audit::default(),
            egress: EgressConfig::default(),
            preview: network::Preview::default(),
            templates: [(DEFAULT_TEMPLATE.into(), Template::default())].into(),
            volumes: BTreeMap::new(),
        }
    }
}

impl Default for Audit {
    fn default() -> Self {
        Self { delete_after: Some(Duration::from_hours(30 * 24)), command_text: true }
    }
}

impl Config {
    /// The address to listen at that the config file names, if it has one.
    pub fn listen(&self) -> Option<&str> {
        self.listen.as_deref()
    }

    /// Returns the instance's name, which is the identity's unless the config has one.
    pub(crate) fn instance_in(&self, identity: &crate::Identity) -> Result<Name, crate::Error> {
        self.instance.clone().map_or_else(|| identity.instance(), Ok)
    }

    /// Whether sandboxes are pods.
    pub fn uses_kubernetes(&self) -> bool {
        self.kubernetes.is_some()
    }

    /// Lets the service listen off loopback without TLS.
    pub fn allow_plaintext(&mut self) {
        self.allow_plaintext = true;
    }

    /// Lets `BERTH_DATABASE`, `BERTH_SNAPSHOTS` and `BERTH_GUEST_IMAGE` stand in for their keys.
    pub fn with_environment(mut self) -> Result<Self, crate::Error> {
        let variable = |name| {
            std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        self.database = variable("BERTH_DATABASE").map(cluster::DatabaseUrl).or(self.database);
        if let Some(text) = variable("BERTH_SNAPSHOTS") {
            let location = SnapshotLocation::try_from(text)
                .map_err(|mistake| crate::Error(format!("BERTH_SNAPSHOTS: {mistake}")))?;
            self.snapshots = Some(location);
        }
        if let Some(kubernetes) = &mut self.kubernetes {
            kubernetes.guest_image = variable("BERTH_GUEST_IMAGE").or(kubernetes.guest_image.take());
        }
        Ok(self)
    }

    /// Checks that a shared database comes with a shared identity and shared snapshots. Replicas that
    /// each used their own data folder would not be one service.
    pub(crate) fn check_sharing(&self) -> Result<(), crate::Error> {
        let mistake = match (&self.database, &self.identity_dir, &self.snapshots) {
            (Some(_), None, _) => {
                "`identity_dir` to a folder that `berth identity DIR` has made, the same for every replica"
            }
            (Some(_), _, None) => {
                "`snapshots` to \"s3://BUCKET/PREFIX\", or to a folder that every replica shares"
            }
            _ => return Ok(()),
        };
        Err(crate::Error(format!(
            "the config has a `database`, which replicas can share; also set {mistake}"
        )))
    }

    /// Keeps only what decides how sandboxes are made, for a service that tries them and stores nothing.
    pub fn for_trial(mut self) -> Self {
        for template in self.templates.values_mut() {
            template.warm = 0;
        }
        let Self { disk_limit, disks, kubernetes, templates, .. } = self;
        Self { disk_limit, disks, kubernetes, templates, ..Self::default() }
    }

    /// Keeps only what one throwaway job needs: the default template, with `image` in place of its
    /// own if one is given.
    pub fn only_default(mut self, image: Option<&str>) -> Result<Self, crate::Error> {
        let mut template = self.templates.remove(DEFAULT_TEMPLATE).unwrap_or_default();
        if let Some(image) = image {
            check_image_name(image).map_err(crate::Error)?;
            template.image = image.into();
        }
        let template =
            Template { warm: 0, pause_after: None, stop_after: None, delete_after: None, ..template };
        let templates = [(DEFAULT_TEMPLATE.into(), template)].into();
        Ok(Self {
            instance: self.instance,
            egress: self.egress,
            disk_limit: DiskPolicy::Watched,
            templates,
            ..Self::default()
        })
    }
}
