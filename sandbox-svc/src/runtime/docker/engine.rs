//! The connection to the Docker engine, and its errors in a user's terms.

use std::{
    fs::File,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use bollard::{
    Docker,
    errors::Error,
    models::{ContainerCreateBody, ContainerInspectResponse, ImageInspect, Volume},
    query_parameters::{
        CreateContainerOptions, InspectImageOptions, RemoveContainerOptions, RemoveVolumeOptions,
    },
};
use tokio::time::{Instant, sleep, timeout};

use super::{endpoint::Endpoint, host::Host};
use crate::{
    Finding,
    runtime::{Result, RuntimeError},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const COPY_TIMEOUT: Duration = Duration::from_hours(1);
/// Once a call has taken this long, the engine is pinged. The call is given up if the ping takes too
/// long.
const PING_AFTER: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
const CONFLICT: u16 = 409;

pub(super) struct Engine {
    pub(super) api: Docker,
    endpoint: Endpoint,
    pub(super) host: Host,
    /// Whether the last ping got no answer.
    is_unresponsive: AtomicBool,
}

pub(super) struct Image {
    pub(super) id: String,
    /// The folders that the image declares with `VOLUME`, sorted.
    pub(super) volumes: Vec<String>,
    pub(super) user: String,
    pub(super) workdir: String,
    /// Whether the image comes from Berth's own recipe, and so already lists the sandbox's user.
    pub(super) is_berths: bool,
    /// The names that the image has, with tags or with digests.
    pub(super) names: Vec<String>,
    /// The folders of the image's layers from the top down, if the kernel's overlay can use them as they are.
    pub(super) layers: Option<Vec<PathBuf>>,
}

impl From<ImageInspect> for Image {
    fn from(details: ImageInspect) -> Self {
        let config = details.config.unwrap_or_default();
        let mut volumes = config.volumes.unwrap_or_default();
        volumes.sort();
        let layers = details.graph_driver.filter(|driver| driver.name == "overlay2").map(|driver| {
            let lists = ["UpperDir", "LowerDir"].into_iter().filter_map(|name| driver.data.get(name));
            lists.flat_map(|list| list.split(':')).map(PathBuf::from).collect()
        });
        Self {
            id: details.id.unwrap_or_default(),
            volumes,
            user: config.user.unwrap_or_default(),
            workdir: config.working_dir.unwrap_or_default(),
            is_berths: config.labels.is_some_and(|labels| labels.contains_key("berth.recipe")),
            names: details.repo_tags.into_iter().chain(details.repo_digests).flatten().collect(),
            layers,
        }
    }
}

impl Image {
    /// Returns the part of the id that goes into the names of tags and volumes.
    pub(super) fn short_id(id: &str) -> String {
        format!("{:.24}", id.rsplit(':').next().unwrap_or(id))
    }
}

impl Engine {
    pub(super) async fn connect() -> Result<Self> {
        let endpoint = Endpoint::find()?;
        let connecting = async {
            let api = timeout(CONNECT_TIMEOUT, endpoint.connect())
                .await
                .unwrap_or(Err(Error::RequestTimeoutError))?;
            let api = api.with_timeout(CALL_TIMEOUT);
            let (version, info) = tokio::try_join!(api.version(), api.info())?;
            Ok((api, version, info))
        };
        let (api, version, info) = connecting.await.map_err(|cause| unavailable(&endpoint, &cause))?;
        let lacks_swap = endpoint.is_usual() && rustix::system::sysinfo().totalswap == 0;
        let host = Host::new(version, info, lacks_swap);
        Ok(Self { api, endpoint, host, is_unresponsive: AtomicBool::new(false) })
    }

    /// Returns a client for the calls that copy a whole image.
    pub(super) fn patient(&self) -> Docker {
        self.api.clone().with_timeout(COPY_TIMEOUT)
    }

    pub(super) fn is_local(&self) -> bool {
        self.endpoint.is_usual()
    }

    pub(super) fn findings(&self) -> Vec<Finding> {
        self.host.findings(&self.endpoint.to_string())
    }

    /// Runs `work`, and pings the engine while it is slow. If the engine has stopped answering, this
    /// fails quickly.
    pub(super) async fn unless_unresponsive<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        if self.is_unresponsive.load(Ordering::Relaxed) {
            self.ping(PING_TIMEOUT / 5).await?;
        }
        let watch = async {
            loop {
                sleep(PING_AFTER).await;
                self.ping(PING_TIMEOUT).await?;
            }
        };
        tokio::select! {
            biased;
            done = work => done,
            failed = watch => failed,
        }
    }

    async fn ping(&self, time_limit: Duration) -> Result<()> {
        let answer = timeout(time_limit, self.api.ping()).await.unwrap_or(Err(Error::RequestTimeoutError));
        self.is_unresponsive.store(answer.is_err(), Ordering::Relaxed);
        answer.map(drop).map_err(|cause| unavailable(&self.endpoint, &cause))
    }

    pub(super) async fn has_volume(&self, name: &str) -> Result<bool> {
        Ok(self.volume(name).await?.is_some())
    }

    pub(super) async fn volume(&self, name: &str) -> Result<Option<Volume>> {
        found(self.api.inspect_volume(name).await).map_err(self.failed("look up a volume"))
    }

    /// Describes a failure to do `step`.
    pub(super) fn failed(&self, step: &str) -> impl Fn(Error) -> RuntimeError {
        move |cause| match cause {
            // The other codes are those of a proxy in front of the engine.
            Error::DockerResponseServerError { message, status_code: ..=501 } => RuntimeError::Refused(
                format!("{} refused to {step}: {message}; `berth doctor` may say why", self.host.product()),
            ),
            cause => unavailable(&self.endpoint, &cause),
        }
    }

    pub(super) async fn image(&self, image: &str) -> Result<Option<Image>> {
        let details = found(self.api.inspect_image(image, None::<InspectImageOptions>).await);
        Ok(details.map_err(self.failed("look up the image"))?.map(Image::from))
    }

    /// Opens the mount namespace in which the engine looks up the sources of mounts, if that can be told.
    pub(super) async fn mount_namespace(&self) -> Option<File> {
        File::open(format!("/proc/{}/ns/mnt", self.endpoint.server_pid().await?)).ok()
    }

    pub(super) async fn container(&self, name: &str) -> Result<Option<ContainerInspectResponse>> {
        found(self.api.inspect_container(name, None).await).map_err(self.failed("look up the container"))
    }

    pub(super) async fn create_container(&self, name: &str, mut body: ContainerCreateBody) -> Result<()> {
        if self.host.is_podman {
            self.adapt_for_podman(&mut body).await?;
        }
        let options = CreateContainerOptions { name: Some(name.into()), ..Default::default() };
        let created = self.api.create_container(Some(options), body).await;
        let warnings = created.map_err(self.failed("create the container"))?.warnings;
        if let Err(refusal) = self.host.check_warnings(&warnings) {
            // A container that stayed would be started at the next attempt, with no warning.
            self.remove_container(name).await?;
            return Err(refusal);
        }
        Ok(())
    }

    /// Removes a container together with its unnamed volumes, such as those that its image declares.
    pub(super) async fn remove_container(&self, name: &str) -> Result<()> {
        if self.host.is_podman {
            // Podman would first wait for the container to stop. This fails if it does not run.
            let _ = self.api.kill_container(name, None).await;
        }
        let options = RemoveContainerOptions { force: true, v: true, link: false };
        retry_while_conflicting(|| self.api.remove_container(name, Some(options.clone())))
            .await
            .map_err(self.failed("remove the container"))
    }

    pub(super) async fn remove_volume(&self, name: &str) -> Result<()> {
        retry_while_conflicting(|| self.api.remove_volume(name, None::<RemoveVolumeOptions>))
            .await
            .map_err(self.failed("remove a volume"))
    }
}

/// Turns "no such object" into `None`.
pub(super) fn found<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(Error::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
        result => result.map(Some),
    }
}

/// A removal conflicts with one that is already under way, so it waits for that to end.
async fn retry_while_conflicting<F: Future<Output = Result<(), Error>>>(
    remove: impl Fn() -> F,
) -> Result<(), Error> {
    let deadline = Instant::now() + Duration::from_secs(10);
    loop {
        match found(remove().await) {
            Err(Error::DockerResponseServerError { status_code: CONFLICT, .. })
                if Instant::now() < deadline =>
            {
                sleep(Duration::from_millis(25)).await
            }
            result => return result.map(drop),
        }
    }
}

fn unavailable(endpoint: &Endpoint, error: &Error) -> RuntimeError {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    let remedy = if cause.contains("ermission denied") {
        "add this user to the `docker` group, or run as root"
    } else {
        "install and start Docker or Podman, or point DOCKER_HOST or `docker context use` at it"
    };
    RuntimeError::Unavailable(format!("cannot reach Docker at {endpoint} ({cause}); {remedy}"))
}
