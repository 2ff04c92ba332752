//! Obtains the image that a recipe starts from: out of a registry, or out of the host's Debian sources.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Result, anyhow, ensure};
use tokio::process::Command;

use super::docker::{self, RECIPE_LABEL};
use super::recipe::{BOOTSTRAP_SCRIPT, Packages};
use super::steps::{Interrupted, Steps, Stop, say};

const PUBLIC_BASE: &str = "debian:trixie-slim";
/// A pull prints its first line once the registry answers. A firewall may drop the request instead.
const REGISTRY_WAIT: Duration = Duration::from_secs(10);
const OTHER_REMEDY: &str = "or pass --base with a Debian image that Docker has or can pull";

pub(super) struct Base {
    pub(super) name: String,
    /// It was bootstrapped for this image, and has no use if the build fails.
    pub(super) is_new: bool,
}

enum Route {
    Image(String),
    HostSources,
}

pub(super) struct Bases {
    chosen: Option<String>,
    /// Whether a base that an earlier run bootstrapped will do.
    reuse: bool,
    route: Option<Route>,
    bootstrapped: HashSet<&'static str>,
}

impl Bases {
    pub(super) fn new(chosen: Option<String>, reuse: bool) -> Self {
        Self { chosen, reuse, route: None, bootstrapped: HashSet::new() }
    }

    /// What tells the base that the user chose from any other.
    pub(super) async fn chosen_id(&self, steps: &mut Steps) -> Result<Option<String>> {
        let Some(image) = &self.chosen else { return Ok(None) };
        if docker::image_id(image).await.is_none() {
            let pulled = pull(steps, image, Stop::OnSignal).await;
            pulled.map_err(|error| with_remedy(error, "Check the name given to --base, or leave it out."))?;
        }
        Ok(docker::image_id(image).await)
    }

    pub(super) async fn obtain(
        &mut self,
        steps: &mut Steps,
        packages: &Packages,
        scratch: &Path,
    ) -> Result<Base> {
        if self.route.is_none() {
            self.route = Some(self.find_route(steps).await?);
        }
        if let Some(Route::Image(name)) = &self.route {
            return Ok(Base { name: name.clone(), is_new: false });
        }

        let name = packages.base_name;
        let is_current = self.bootstrapped.contains(name)
            || self.reuse && docker::has_fingerprint(name, &packages.fingerprint()).await;
        if !is_current {
            bootstrap(steps, packages, scratch).await?;
            self.bootstrapped.insert(name);
        }
        Ok(Base { name: name.to_owned(), is_new: !is_current })
    }

    async fn find_route(&self, steps: &mut Steps) -> Result<Route> {
        if let Some(image) = &self.chosen {
            return Ok(Route::Image(image.clone()));
        }
        match pull(steps, PUBLIC_BASE, Stop::OnSignalOrSilence(REGISTRY_WAIT)).await {
            Ok(()) => Ok(Route::Image(PUBLIC_BASE.to_owned())),
            Err(error) if error.is::<Interrupted>() => Err(error),
            Err(error) => {
                let error = error.to_string();
                let reason = error.lines().last().unwrap_or_default().trim();
                say(&format!(
                    "Cannot pull {PUBLIC_BASE}, so the base comes from this host's sources ({reason})"
                ));
                Ok(Route::HostSources)
            }
        }
    }
}

async fn pull(steps: &mut Steps, image: &str, stop: Stop) -> Result<()> {
    steps.run(&format!("Pulling {image}"), docker::command(&["pull", "--", image]), stop).await
}

async fn bootstrap(steps: &mut Steps, packages: &Packages, scratch: &Path) -> Result<()> {
    let os_release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    ensure!(
        os_release.lines().any(|line| line == "ID=debian"),
        "no registry answers, and only a Debian host can make the base from its own sources\n\
         Let Docker reach a registry, {OTHER_REMEDY}."
    );
    ensure!(
        env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .any(|dir| dir.join("mmdebstrap").is_file()),
        "no registry answers, and mmdebstrap is not installed to make the base\n\
         Run `sudo apt-get install mmdebstrap`, {OTHER_REMEDY}."
    );

    let name = packages.base_name;
    let (script, tar_file) = (scratch.join(BOOTSTRAP_SCRIPT.0), scratch.join("base.tar"));
    fs::write(&script, BOOTSTRAP_SCRIPT.1)?;
    let mut bootstrap = Command::new("sh");
    bootstrap.arg(script).arg(&tar_file).args(packages.names());
    steps.run(&format!("Installing Debian packages for {name}"), bootstrap, Stop::OnSignal).await.map_err(
        |error| {
            let remedy = if rustix::process::geteuid().is_root() {
                "Check that `apt-get update` works and that TMPDIR has 2 GB free"
            } else {
                "mmdebstrap needs root or user namespaces. Run this command with sudo"
            };
            with_remedy(error, &format!("{remedy}, {OTHER_REMEDY}."))
        },
    )?;

    let label = format!("LABEL {RECIPE_LABEL}={}", packages.fingerprint());
    let mut import = docker::command(&["import", "--change", &label, "--change", r#"CMD ["bash"]"#]);
    import.arg(&tar_file).arg(name);
    steps.run(&format!("Importing {name}"), import, Stop::Never).await?;
    Ok(fs::remove_file(tar_file)?)
}

fn with_remedy(error: anyhow::Error, remedy: &str) -> anyhow::Error {
    if error.is::<Interrupted>() { error } else { anyhow!("{error:#}\n{remedy}") }
}
