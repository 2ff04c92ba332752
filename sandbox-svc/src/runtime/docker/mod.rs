//! Sandboxes as Docker containers, with their durable folders on volumes.

mod container;
mod engine;
mod guest;
mod relay;

use async_trait::async_trait;
use bollard::{
    models::ContainerInspectResponse,
    query_parameters::{LogsOptions, StopContainerOptions},
};
use futures_util::{StreamExt, future::try_join_all};
use tokio::sync::Mutex;
use tracing::info;

use self::engine::Engine;
use super::{Result, Runtime, RuntimeError, Stream};
use crate::{Finding, config::Template};

/// The guest needs about a second at worst; after this the engine kills it.
const STOP_SECONDS: i32 = 5;

pub(crate) struct DockerRuntime {
    engine: Engine,
    instance: String,
    /// Nothing may outlive the link: the container removes itself, and its volumes go with it.
    throwaway: bool,
    /// Held while the guest's volume is checked or filled.
    delivering: Mutex<()>,
}

impl DockerRuntime {
    pub(crate) async fn connect(instance: &str, throwaway: bool) -> Result<Self> {
        Ok(Self {
            engine: Engine::connect().await?,
            instance: instance.into(),
            throwaway,
            delivering: Mutex::new(()),
        })
    }

    pub(crate) fn findings(&self) -> Vec<Finding> {
        self.engine.findings()
    }

    async fn inspect(&self, id: &str) -> Result<Option<ContainerInspectResponse>> {
        self.engine.container(&container::name(id)).await
    }
}

#[async_trait]
impl Runtime for DockerRuntime {
    async fn check(&self, template: &Template) -> Result<()> {
        self.engine.check_cpus(template.cpus)?;
        self.engine.image_id(&template.image).await.map(drop)
    }

    async fn start(&self, id: &str, template: &Template) -> Result<()> {
        let name = container::name(id);
        let existing = self.inspect(id).await?;
        if existing.as_ref().is_some_and(is_running) {
            return Ok(());
        }
        // The old container is only a shell around the volumes, and is replaced when it is out of date.
        let image = match (self.engine.image_id(&template.image).await, &existing) {
            (
                Err(RuntimeError::ImageNotFound(_)),
                Some(ContainerInspectResponse { image: Some(old), .. }),
            ) => old.clone(),
            (found, _) => found?,
        };
        let wanted = self.describe(id, template, &image);
        if !self.throwaway {
            self.deliver_guest(&image).await?;
        }
        if !existing.as_ref().is_some_and(|existing| container::is_current(existing, &wanted)) {
            if existing.is_some() {
                info!(id, "replacing an outdated container");
                self.engine.remove_container(&name).await?;
            }
            self.engine.create_container(&name, wanted).await?;
        }
        if self.throwaway {
            self.copy_guest_into(&name).await?;
        }
        self.engine.api.start_container(&name, None).await.map_err(self.engine.failed("start the container"))
    }

    async fn is_running(&self, id: &str) -> Result<bool> {
        Ok(self.inspect(id).await?.as_ref().is_some_and(is_running))
    }

    async fn connect(&self, id: &str) -> Result<Box<dyn Stream>> {
        let name = container::name(id);
        match relay::open(&self.engine, &name).await {
            // Someone paused it by hand, and a paused container refuses exec.
            Err(RuntimeError::Refused(_)) if self.engine.api.unpause_container(&name).await.is_ok() => {
                relay::open(&self.engine, &name).await
            }
            opened => opened,
        }
    }

    async fn last_words(&self, id: &str) -> String {
        let options = LogsOptions { stderr: true, tail: "3".into(), ..Default::default() };
        let lines = self.engine.api.logs(&container::name(id), Some(options)).take(3);
        lines
            .filter_map(|line| async { Some(line.ok()?.to_string()) })
            .collect::<String>()
            .await
            .trim()
            .to_owned()
    }

    async fn stop(&self, id: &str) -> Result<()> {
        let options = StopContainerOptions { t: Some(STOP_SECONDS), signal: None };
        let stopped = self.engine.api.stop_container(&container::name(id), Some(options)).await;
        engine::found(stopped).map(drop).map_err(self.engine.failed("stop the container"))
    }

    async fn destroy(&self, id: &str) -> Result<()> {
        self.engine.remove_container(&container::name(id)).await?;
        if !self.throwaway {
            try_join_all(
                container::volumes(id).map(|(name, _)| async move { self.engine.remove_volume(&name).await }),
            )
            .await?;
        }
        Ok(())
    }

    async fn tidy(&self) {
        if !self.throwaway {
            self.remove_unused_guests().await;
        }
    }
}

fn is_running(container: &ContainerInspectResponse) -> bool {
    container.state.as_ref().is_some_and(|state| state.running == Some(true))
}
