//! A lock is an empty volume whose label names its holder.

use bollard::models::{Volume, VolumeCreateRequest};

use super::DockerRuntime;
use crate::runtime::Result;

const HOLDER_LABEL: &str = "berth.holder";

fn holder_of(mut volume: Volume) -> String {
    volume.labels.remove(HOLDER_LABEL).unwrap_or_default()
}

impl DockerRuntime {
    pub(super) async fn read_lock(&self, name: &str) -> Result<Option<String>> {
        Ok(self.engine.volume(name).await?.map(holder_of))
    }

    /// Asked for a volume that exists, the engine returns it as it is, with its old labels.
    pub(super) async fn create_lock(&self, name: &str, holder: &str) -> Result<String> {
        let labels = Some(self.labels(HOLDER_LABEL, holder));
        let request = VolumeCreateRequest { name: Some(name.into()), labels, ..Default::default() };
        self.engine
            .api
            .create_volume(request)
            .await
            .map(holder_of)
            .map_err(self.engine.failed("create a volume"))
    }
}
