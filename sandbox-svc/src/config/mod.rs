//! The operator's settings. `docs/configuration.md` describes each key.

mod file;
mod values;

use std::{collections::BTreeMap, time::Duration};

use serde::Deserialize;

pub(crate) use values::Name;

pub(crate) const DEFAULT_TEMPLATE: &str = "default";

/// The service's settings.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) instance: Option<Name>,
    #[serde(deserialize_with = "values::address")]
    pub(crate) listen: Option<String>,
    #[serde(deserialize_with = "values::duration")]
    pub(crate) drain_timeout: Duration,
    #[serde(deserialize_with = "values::templates")]
    pub(crate) templates: BTreeMap<String, Template>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Template {
    #[serde(deserialize_with = "values::image")]
    pub(crate) image: String,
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
}

impl Default for Config {
    fn default() -> Self {
        Self {
            instance: None,
            listen: None,
            // Inside the ten seconds that Docker allows between SIGTERM and SIGKILL.
            drain_timeout: Duration::from_secs(8),
            templates: [(DEFAULT_TEMPLATE.into(), Template::default())].into(),
        }
    }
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
        }
    }
}

impl Config {
    /// The address in the file, if it has one.
    pub fn listen(&self) -> Option<&str> {
        self.listen.as_deref()
    }

    /// Leaves only the default template, with `image` in place of its own if one is given.
    pub fn only_default(mut self, image: Option<&str>) -> Result<Self, crate::Error> {
        let mut template = self.templates.remove(DEFAULT_TEMPLATE).unwrap_or_default();
        if let Some(image) = image {
            template.image = values::check_image(image.into()).map_err(crate::Error)?;
        }
        self.templates = [(DEFAULT_TEMPLATE.into(), template)].into();
        Ok(self)
    }
}
