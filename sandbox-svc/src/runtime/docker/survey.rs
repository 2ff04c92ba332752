//! What the engine holds under this instance's label.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use bollard::{
    models::ContainerSummaryStateEnum as State,
    query_parameters::{ListContainersOptions, ListVolumesOptions},
};
use tracing::info;

use super::{
    DockerRuntime,
    container::{THROWAWAY_LABEL, name},
    guest::GUEST_LABEL,
    image_files::IMAGE_LABEL,
};
use crate::runtime::{GuestState, INSTANCE_LABEL, Inventory, Result, UNIT_LABEL, is_unit};

/// A throwaway container that has not started after this long was left by a killed `berth run`.
const THROWAWAY_AGE: Duration = Duration::from_mins(5);

pub(super) fn with_labels(labels: Vec<String>) -> Option<HashMap<String, Vec<String>>> {
    Some(HashMap::from([("label".into(), labels)]))
}

fn unit_in(labels: &HashMap<String, String>) -> Option<&String> {
    labels.get(UNIT_LABEL).filter(|unit| is_unit(unit))
}

impl DockerRuntime {
    pub(super) async fn survey_containers(&self) -> Result<HashMap<String, GuestState>> {
        let filters = with_labels(vec![format!("{INSTANCE_LABEL}={}", self.instance)]);
        let listed = self.engine.api.list_containers(Some(ListContainersOptions {
            all: true,
            filters,
            ..Default::default()
        }));
        let mut units = HashMap::new();
        for container in listed.await.map_err(self.engine.failed("list containers"))? {
            let labels = container.labels.unwrap_or_default();
            let names = container.names.unwrap_or_default();
            let state = match container.state {
                Some(State::RUNNING | State::RESTARTING) => GuestState::Running,
                Some(State::PAUSED) => GuestState::Paused,
                _ => GuestState::Stopped,
            };
            let created =
                SystemTime::UNIX_EPOCH + Duration::from_secs(container.created.unwrap_or(0).max(0) as u64);
            let is_stray = if labels.contains_key(THROWAWAY_LABEL) {
                state == GuestState::Stopped && created.elapsed().is_ok_and(|age| age > THROWAWAY_AGE)
            } else if let Some(unit) =
                unit_in(&labels).filter(|unit| names.contains(&format!("/{}", name(unit))))
            {
                units.insert(unit.clone(), state);
                false
            } else {
                !labels.contains_key(GUEST_LABEL) && !labels.contains_key(IMAGE_LABEL)
            };
            if let Some(id) = container.id.filter(|_| is_stray) {
                info!(container = id, "removing a stray container of this instance");
                self.engine.remove_container(&id).await?;
            }
        }
        Ok(units)
    }

    pub(super) async fn survey_volumes(&self) -> Result<Inventory> {
        let options =
            ListVolumesOptions { filters: with_labels(vec![INSTANCE_LABEL.into(), UNIT_LABEL.into()]) };
        let listed =
            self.engine.api.list_volumes(Some(options)).await.map_err(self.engine.failed("list volumes"))?;
        let mut stored = Inventory::default();
        for volume in listed.volumes.iter().flatten() {
            if volume.labels.contains_key(THROWAWAY_LABEL) {
                continue;
            }
            stored.note(&self.instance, |name| volume.labels.get(name));
        }
        Ok(stored)
    }
}
