//! Pulls images. Callers who want the same image share one pull, which goes on if they hang up.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use berth_proto::v1::PullImageResponse;
use bollard::{
    Docker,
    auth::DockerCredentials,
    errors::Error,
    models::CreateImageInfo,
    query_parameters::{CreateImageOptions, InspectImageOptions, TagImageOptions},
};
use docker_credential::DockerCredential;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::{
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};
use tracing::info;

use super::{DockerRuntime, engine::Image, images::pulled_tag};
use crate::{
    domain::{KeptImage, PULLED_REPOSITORY},
    host::Pressure,
    lock,
    runtime::{PullProgress, Result, RuntimeError},
};

const PULLS_AT_ONCE: usize = 4;
const MOST_WAITING: usize = 1024;
/// A pull is given up when the engine has said nothing of it for this long.
const STALL_TIMEOUT: Duration = Duration::from_mins(10);
const REPORT_EVERY: Duration = Duration::from_millis(100);
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

#[derive(Clone)]
enum State {
    Pulling(PullImageResponse),
    Ended(Result<()>),
}

/// The pulls that are under way or waiting for their turn, by the name of their image.
pub(super) struct Pulls {
    open: Arc<Mutex<HashMap<String, watch::Receiver<State>>>>,
    turns: Arc<Semaphore>,
}

impl Default for Pulls {
    fn default() -> Self {
        Self { open: Arc::default(), turns: Arc::new(Semaphore::new(PULLS_AT_ONCE)) }
    }
}

impl DockerRuntime {
    pub(super) async fn pull_if_missing(&self, image: &KeptImage) -> Result<PullProgress> {
        let reference = match (image.trusted_id(), image.trusted_digest()) {
            (_, Some(digest)) => digest.to_owned(),
            (None, None) if image.chosen => image.reference(),
            // A template's own image is the operator's to provide, and a local one has no registry.
            _ => return Ok(stream::empty().boxed()),
        };
        if self.find_kept(image).await?.is_some() {
            return Ok(stream::empty().boxed());
        }
        let states = self.join_pull(reference)?;
        let next = async |mut states: watch::Receiver<State>| {
            let _ = timeout(REPORT_EVERY * 10, states.changed()).await;
            let state = states.borrow_and_update().clone();
            match state {
                State::Ended(result) => result.map(|()| None),
                State::Pulling(progress) => {
                    sleep(REPORT_EVERY).await;
                    Ok(Some((progress, states)))
                }
            }
        };
        Ok(stream::try_unfold(states, next).boxed())
    }

    fn join_pull(&self, reference: String) -> Result<watch::Receiver<State>> {
        let mut open = lock(&self.pulls.open);
        if let Some(states) = open.get(&reference) {
            return Ok(states.clone());
        }
        if open.len() >= MOST_WAITING {
            return Err(RuntimeError::Full(format!(
                "{MOST_WAITING} images are waiting to be pulled; try again later"
            )));
        }
        if self.image_disk_pressure() >= Pressure::NoGrowth {
            return Err(RuntimeError::Full(format!(
                "the engine's disk is too full to pull {reference:?}; remove sandboxes or images, or enlarge it"
            )));
        }
        let (sender, states) = watch::channel(State::Pulling(PullImageResponse::default()));
        open.insert(reference.clone(), states.clone());
        let pull = Pull {
            api: self.engine.patient(),
            instance: self.instance.clone(),
            is_podman: self.engine.host.is_podman,
            reference,
            uses: self.image_uses.clone(),
        };
        let (open, turns) = (self.pulls.open.clone(), self.pulls.turns.clone());
        tokio::spawn(async move {
            let _turn = turns.acquire().await;
            let pulled = pull.run(&sender).await.map_err(|cause| pull.explain(cause));
            lock(&open).remove(&pull.reference);
            sender.send_replace(State::Ended(pulled));
        });
        Ok(states)
    }
}

struct Pull {
    api: Docker,
    instance: String,
    is_podman: bool,
    reference: String,
    uses: Arc<Mutex<HashMap<String, Instant>>>,
}

impl Pull {
    /// Pulls the image, and marks it as pulled by Berth.
    async fn run(&self, states: &watch::Sender<State>) -> Result<(), Error> {
        info!(image = self.reference, "pulling");
        let options = CreateImageOptions { from_image: Some(self.reference.clone()), ..Default::default() };
        let mut reports = self.api.create_image(Some(options), None, self.credentials().await);
        let mut layers = Layers::default();
        while let Some(report) =
            timeout(STALL_TIMEOUT, reports.try_next()).await.map_err(|_| Error::RequestTimeoutError)??
        {
            states.send_replace(State::Pulling(layers.add(report)));
        }
        let image = Image::from(self.api.inspect_image(&self.reference, None::<InspectImageOptions>).await?);
        lock(&self.uses).insert(image.id.clone(), Instant::now());
        // The engine lists a name with its default registry left out, or put in.
        let listed = image.names.iter().find(|name| **name == self.reference);
        let similar = image
            .names
            .iter()
            .find(|name| name.ends_with(&self.reference) || self.reference.ends_with(*name));
        let tag = pulled_tag(&self.instance, listed.or(similar).unwrap_or(&self.reference));
        self.api
            .tag_image(
                &image.id,
                Some(TagImageOptions { repo: Some(PULLED_REPOSITORY.into()), tag: Some(tag) }),
            )
            .await?;
        Ok(())
    }

    fn registry(&self) -> &str {
        match self.reference.split_once('/') {
            Some(("docker.io", _)) | None => DOCKER_HUB,
            Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => host,
            Some(_) => DOCKER_HUB,
        }
    }

    /// An engine stores no credentials itself. These are what `docker login` has left for the service's user.
    async fn credentials(&self) -> Option<DockerCredentials> {
        let registry = self.registry().to_owned();
        let read = if self.is_podman {
            docker_credential::get_podman_credential
        } else {
            docker_credential::get_credential
        };
        let for_registry = DockerCredentials { serveraddress: Some(registry.clone()), ..Default::default() };
        Some(match tokio::task::spawn_blocking(move || read(&registry)).await.ok()?.ok()? {
            DockerCredential::IdentityToken(token) => {
                DockerCredentials { identitytoken: Some(token), ..for_registry }
            }
            DockerCredential::UsernamePassword(name, password) => {
                DockerCredentials { username: Some(name), password: Some(password), ..for_registry }
            }
        })
    }

    fn explain(&self, cause: Error) -> RuntimeError {
        let reference = &self.reference;
        match cause {
            Error::DockerResponseServerError { message, .. }
            | Error::DockerStreamError { error: message } => RuntimeError::ImageNotFound(format!(
                "cannot pull the image {reference:?} ({message}); check its name, and if it is private, have the \
                     operator run `docker login {}` as the service's user",
                self.registry()
            )),
            cause => {
                RuntimeError::Unavailable(format!("the pull of {reference:?} broke off ({cause}); try again"))
            }
        }
    }
}

/// How much of each layer has been downloaded.
#[derive(Default)]
struct Layers(HashMap<String, PullImageResponse>);

impl Layers {
    /// Takes note of one of the engine's reports, and returns the sum over all layers.
    fn add(&mut self, report: CreateImageInfo) -> PullImageResponse {
        let layer = self.0.entry(report.id.unwrap_or_default()).or_default();
        let detail = report.progress_detail.unwrap_or_default();
        let [current, total] = [detail.current, detail.total].map(|bytes| bytes.unwrap_or(0).max(0) as u64);
        layer.total_bytes = layer.total_bytes.max(total);
        layer.done_bytes = match report.status.as_deref() {
            Some("Downloading") => current,
            Some("Download complete" | "Extracting" | "Pull complete") => layer.total_bytes,
            _ => layer.done_bytes,
        };
        PullImageResponse {
            done_bytes: self.0.values().map(|layer| layer.done_bytes).sum(),
            total_bytes: self.0.values().map(|layer| layer.total_bytes).sum(),
        }
    }
}
