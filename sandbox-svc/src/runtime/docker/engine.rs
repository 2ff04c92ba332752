//! The connection to the Docker engine, and its errors in a user's terms.

use std::{
    env,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use bollard::{
    Docker,
    errors::Error,
    models::{ContainerCreateBody, ContainerInspectResponse, SystemInfo, Volume},
    query_parameters::{CreateContainerOptions, RemoveContainerOptions, RemoveVolumeOptions},
};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Finding, Verdict,
    runtime::{Result, RuntimeError},
};

const DEFAULT_HOST: &str = "unix:///var/run/docker.sock";
const OLDEST_API: (u32, u32) = (1, 41);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// Once a call has taken this long, the engine is pinged. The call is given up if the ping takes too
/// long.
const PING_AFTER: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
const CONFLICT: u16 = 409;

pub(super) struct Engine {
    pub(super) api: Docker,
    host: String,
    api_version: String,
    pub(super) info: SystemInfo,
    /// Whether the last ping got no answer.
    is_unresponsive: AtomicBool,
}

pub(super) struct Image {
    pub(super) id: String,
    /// The folders that the image declares with `VOLUME`, sorted.
    pub(super) volumes: Vec<String>,
}

impl Engine {
    pub(super) async fn connect() -> Result<Self> {
        let host = env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty());
        let host = host.unwrap_or_else(|| DEFAULT_HOST.into());
        let connecting = async {
            let api = Docker::connect_with_host(&host)?.with_timeout(CALL_TIMEOUT);
            let (version, info) = tokio::try_join!(api.version(), api.info())?;
            Ok((api, version.api_version.unwrap_or_default(), info))
        };
        match timeout(CONNECT_TIMEOUT, connecting).await.unwrap_or(Err(Error::RequestTimeoutError)) {
            Ok((api, api_version, info)) => {
                Ok(Self { api, host, api_version, info, is_unresponsive: AtomicBool::new(false) })
            }
            Err(cause) => Err(unavailable(&host, &cause)),
        }
    }

    pub(super) fn is_local(&self) -> bool {
        self.host == DEFAULT_HOST
    }

    pub(super) fn findings(&self) -> Vec<Finding> {
        let info = &self.info;
        let version = info.server_version.as_deref().unwrap_or("?");
        let api = &self.api_version;
        let cgroup = info.cgroup_version.map(|version| version.to_string()).unwrap_or_default();
        let numbers =
            api.split_once('.').and_then(|(major, minor)| Some((major.parse().ok()?, minor.parse().ok()?)));
        if numbers < Some(OLDEST_API) {
            return vec![Finding::new(
                Verdict::Broken,
                format!(
                    "Docker {version} has API {api}, and Berth needs 1.41; upgrade to Docker 20.10 or later"
                ),
            )];
        }
        let mut findings = vec![Finding::new(
            Verdict::Fine,
            format!("Docker {version} answers at {} (API {api}, cgroup v{cgroup})", self.host),
        )];
        for (works, limit, controller) in [
            (info.memory_limit, "memory", "memory"),
            (info.cpu_cfs_quota, "CPU", "cpu"),
            (info.pids_limit, "processes", "pids"),
        ] {
            if works == Some(false) {
                let text = format!(
                    "Docker cannot limit {limit} on this host; enable the `{controller}` cgroup controller, and delegate it if Docker is rootless"
                );
                findings.push(Finding::new(Verdict::Broken, text));
            }
        }
        let mut security_options = info.security_options.iter().flatten();
        let has_seccomp =
            security_options.any(|option| option.contains("name=seccomp") && !option.contains("unconfined"));
        if !has_seccomp {
            findings.push(Finding::new(
                Verdict::Warning,
                "Docker applies no seccomp filter; enable its default profile",
            ));
        }
        findings
    }

    pub(super) fn check_cpus(&self, cpus: f64) -> Result<()> {
        match self.info.ncpu {
            Some(cores) if cpus > cores as f64 => Err(RuntimeError::Refused(format!(
                "`cpus` is {cpus}, and Docker's host has {cores}; lower it in the template"
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn check_runtime(&self, runtime: Option<&str>) -> Result<()> {
        let mut known: Vec<&str> =
            self.info.runtimes.iter().flatten().map(|(name, _)| name.as_str()).collect();
        // The engine finds a containerd shim by its name, without listing it.
        match runtime.filter(|name| !known.contains(name) && !name.starts_with("io.containerd.")) {
            None => Ok(()),
            Some(name) => {
                known.sort_unstable();
                Err(RuntimeError::Refused(format!(
                    "Docker has no runtime {name:?}; add it to Docker's daemon.json and restart the service, or choose from: {}",
                    known.join(", ")
                )))
            }
        }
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
        answer.map(drop).map_err(|cause| unavailable(&self.host, &cause))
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
                format!("Docker refused to {step}: {message}; `berth doctor` may say why"),
            ),
            cause => unavailable(&self.host, &cause),
        }
    }

    pub(super) async fn image(&self, image: &str) -> Result<Image> {
        let Some(details) =
            found(self.api.inspect_image(image).await).map_err(self.failed("look up the image"))?
        else {
            let remedy = match image {
                "berth-sandbox" | "berth-sandbox:latest" => "build it with `berth image build`".into(),
                _ => format!(
                    "fetch it with `docker pull {image}`, or build the default image with `berth image build`"
                ),
            };
            return Err(RuntimeError::ImageNotFound(format!(
                "image {image:?} is not on the Docker engine; {remedy}"
            )));
        };
        let mut volumes = details.config.and_then(|config| config.volumes).unwrap_or_default();
        volumes.sort();
        Ok(Image { id: details.id.unwrap_or_else(|| image.into()), volumes })
    }

    pub(super) async fn container(&self, name: &str) -> Result<Option<ContainerInspectResponse>> {
        found(self.api.inspect_container(name, None).await).map_err(self.failed("look up the container"))
    }

    pub(super) async fn create_container(&self, name: &str, body: ContainerCreateBody) -> Result<()> {
        let options = CreateContainerOptions { name: Some(name.into()), ..Default::default() };
        self.api
            .create_container(Some(options), body)
            .await
            .map(drop)
            .map_err(self.failed("create the container"))
    }

    /// Removes a container together with its unnamed volumes, such as those that its image declares.
    pub(super) async fn remove_container(&self, name: &str) -> Result<()> {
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

fn unavailable(host: &str, error: &Error) -> RuntimeError {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    let remedy = if cause.contains("ermission denied") {
        "add this user to the `docker` group, or run as root"
    } else {
        "install and start Docker, or point DOCKER_HOST at it (unix:// or tcp://)"
    };
    RuntimeError::Unavailable(format!("cannot reach Docker at {host} ({cause}); {remedy}"))
}
