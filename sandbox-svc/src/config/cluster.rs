//! The settings for more than one machine.

use std::{collections::BTreeMap, fmt, path::PathBuf, time::Duration};

use serde::Deserialize;

use super::values;

/// The URL of a Postgres database. It may hold a password, so it is never shown.
#[derive(Clone, Deserialize)]
pub(crate) struct DatabaseUrl(pub(crate) String);

impl fmt::Debug for DatabaseUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("DatabaseUrl(..)")
    }
}

/// Where snapshots are kept.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) enum SnapshotLocation {
    Folder(PathBuf),
    Bucket { name: String, prefix: String },
}

impl TryFrom<String> for SnapshotLocation {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bucket = |rest: &str| {
            let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
            (!name.is_empty()).then(|| Self::Bucket { name: name.into(), prefix: prefix.into() })
        };
        let location = match text.split_once("://") {
            Some(("s3", rest)) => bucket(rest),
            None if !text.is_empty() => Some(Self::Folder(text.into())),
            _ => None,
        };
        location.ok_or(
            "write a folder's path, or a bucket as \"s3://BUCKET/PREFIX\" with its endpoint in AWS_ENDPOINT",
        )
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Kubernetes {
    pub(crate) namespace: String,
    /// An image that has this `berth`, from which each pod takes the guest.
    pub(crate) guest_image: Option<String>,
    pub(crate) image_pull_policy: PullPolicy,
    pub(crate) image_pull_secrets: Vec<String>,
    #[serde(deserialize_with = "values::period")]
    pub(crate) start_timeout: Duration,
    pub(crate) allow_open_network: bool,
}

impl Default for Kubernetes {
    fn default() -> Self {
        Self {
            namespace: "berth-sandboxes".into(),
            guest_image: None,
            image_pull_policy: PullPolicy::IfNotPresent,
            image_pull_secrets: Vec::new(),
            start_timeout: Duration::from_mins(3),
            allow_open_network: false,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, serde::Serialize)]
pub(crate) enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

/// Where and how a template's pods are scheduled.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Placement {
    pub(crate) storage_class: Option<String>,
    pub(crate) node_selector: BTreeMap<String, String>,
    pub(crate) tolerations: Vec<Toleration>,
    #[serde(deserialize_with = "values::some_amount")]
    pub(crate) cpu_request: Option<f64>,
    #[serde(deserialize_with = "values::some_size")]
    pub(crate) memory_request: Option<u64>,
}

/// A pod's toleration, which serializes with the field names that Kubernetes uses.
#[derive(Clone, Debug, PartialEq, Deserialize, serde::Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Toleration {
    key: Option<String>,
    operator: Option<String>,
    value: Option<String>,
    effect: Option<String>,
    #[serde(rename(serialize = "tolerationSeconds"))]
    seconds: Option<i64>,
}
