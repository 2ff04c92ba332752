//! The operator's volumes, which are folders of the engine's host.

use std::path::Path;

use bollard::models::{Mount, MountBindOptions};

use super::{DockerRuntime, container::bind};
use crate::{
    config::{SharedMount, Template, Volume},
    runtime::{Result, Runtime, RuntimeError},
};

fn paths(template: &Template) -> impl Iterator<Item = (&SharedMount, &str)> {
    template.volumes.iter().filter_map(|mount| match &mount.volume {
        Volume::Path(path) => Some((mount, path.as_str())),
        Volume::Claim(_) => None,
    })
}

pub(super) fn mounts(template: &Template) -> impl Iterator<Item = Mount> {
    paths(template).map(|(mount, path)| Mount {
        read_only: Some(true),
        // Only the top mount would be made read-only, so any that are below it are left out.
        bind_options: Some(MountBindOptions { non_recursive: Some(true), ..Default::default() }),
        ..bind(path, &mount.folder)
    })
}

fn missing(name: &str, path: &str) -> RuntimeError {
    RuntimeError::Refused(format!(
        "the volume {name:?} is missing: the engine's host has no folder {path}; make it, or correct `volumes.{name}.path`"
    ))
}

impl DockerRuntime {
    /// Fails if a volume cannot be mounted. Only the engine can tell that of a host which is not this one.
    pub(super) fn check_volumes(&self, template: &Template) -> Result<()> {
        for SharedMount { name, volume, .. } in &template.volumes {
            let Volume::Path(path) = volume else {
                let remedy = format!("set `volumes.{name}.path` to a folder on the engine's host");
                return Err(RuntimeError::Refused(format!(
                    "the volume {name:?} is a Kubernetes claim; {remedy}"
                )));
            };
            let is_missing = Path::new(path)
                .metadata()
                .map_or_else(|cause| cause.kind() == std::io::ErrorKind::NotFound, |found| !found.is_dir());
            if is_missing && self.storage_folder().is_some() {
                return Err(missing(name, path));
            }
        }
        Ok(())
    }

    /// Rewords a refusal in which the engine says that it lacks a volume's folder.
    pub(super) fn blame_volume(&self, template: &Template) -> impl Fn(RuntimeError) -> RuntimeError {
        move |error| {
            let text = error.to_string();
            let is_about_absence = text.contains("does not exist") || text.contains("no such file");
            let blamed = paths(template)
                .find(|(_, path)| is_about_absence && text.contains(path.trim_end_matches('/')));
            blamed.map_or(error, |(mount, path)| missing(&mount.name, path))
        }
    }
}
