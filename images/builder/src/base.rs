//! Obtains the image that a recipe starts from: out of a registry, or out of the host's Debian sources.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Result, anyhow, ensure};
use tokio::process::Command;

use crate::docker::{self, RECIPE_LABEL};
use crate::recipe::Packages;
use crate::steps::{Interrupted, StepRunner, Stop, say};

const PUBLIC_BASE: &str = "debian:trixie-slim";
/// A pull prints its first line once the registry answers. A firewall may drop the request instead.
const REGISTRY_WAIT: Duration = Duration::from_secs(10);
const OTHER_REMEDY: &str = "or pass --base with a Debian image that Docker has or can pull";

pub(crate) struct Base {
    pub(crate) name: String,
    /// Whether the base was bootstrapped for this image, and so should be removed if the build fails.
    pub(crate) is_new: bool,
}

enum BaseSource {
    Image(String),
    HostSources,
}

pub(crate) struct Bases {
    chosen: Option<String>,
    /// Whether a base that an earlier run bootstrapped may be used again.
    reuse: bool,
    source: Option<BaseSource>,
    bootstrapped: HashSet<&'static str>,
}

impl Bases {
    pub(crate) fn new(chosen: Option<String>, reuse: bool) -> Self {
        Self { chosen, reuse, source: None, bootstrapped: HashSet::new() }
    }

    /// Returns the id of the base that the user chose, if there is one, and pulls that image if Docker lacks
    /// it.
    pub(crate) async fn chosen_id(&self, steps: &mut StepRunner) -> Result<Option<String>> {
        let Some(image) = &self.chosen else { return Ok(None) };
        if docker::image_id(image).await.is_none() {
            let pulled = pull(steps, image, Stop::OnSignal).await;
            pulled.map_err(|error| with_remedy(error, "Check the name given to --base, or leave it out."))?;
        }
        Ok(docker::image_id(image).await)
    }

    pub(crate) async fn obtain(
        &mut self,
        steps: &mut StepRunner,
        packages: &Packages,
        scratch: &Path,
    ) -> Result<Base> {
        if self.source.is_none() {
            self.source = Some(self.find_source(steps).await?);
        }
        if let Some(BaseSource::Image(name)) = &self.source {
            return Ok(Base { name: name.clone(), is_new: false });
        }

        let name = packages.base_name;
        let is_current = self.bootstrapped.contains(name)
            || (self.reuse && docker::has_fingerprint(name, &packages.fingerprint()).await);
        if !is_current {
            bootstrap(steps, packages, scratch).await?;
            self.bootstrapped.insert(name);
        }
        Ok(Base { name: name.to_owned(), is_new: !is_current })
    }

    async fn find_source(&self, steps: &mut StepRunner) -> Result<BaseSource> {
        if let Some(image) = &self.chosen {
            return Ok(BaseSource::Image(image.clone()));
        }
        match pull(steps, PUBLIC_BASE, Stop::OnSignalOrSilence(REGISTRY_WAIT)).await {
            Ok(()) => Ok(BaseSource::Image(PUBLIC_BASE.to_owned())),
            Err(error) if error.is::<Interrupted>() => Err(error),
            Err(error) => {
                let error = error.to_string();
                let reason = error.lines().last().unwrap_or_default().trim();
                say(&format!(
                    "Cannot pull {PUBLIC_BASE}, so the base comes from this host's sources ({reason})"
                ));
                Ok(BaseSource::HostSources)
            }
        }
    }
}

async fn pull(steps: &mut StepRunner, image: &str, stop: Stop) -> Result<()> {
    steps.run(&format!("Pulling {image}"), docker::command(&["pull", "--", image]), stop).await
}

async fn bootstrap(steps: &mut StepRunner, packages: &Packages, scratch: &Path) -> Result<()> {
    let os_release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    ensure!(
        os_release.lines().any(|line| line == "ID=debian"),
        "no registry answers, and only a Debian host can make the base from its own sources\n\
         Let Docker reach a registry, {OTHER_REMEDY}."
    );
    let search_path = env::var_os("PATH").unwrap_or_default();
    ensure!(
        env::split_paths(&search_path).any(|folder| folder.join("mmdebstrap").is_file()),
        "no registry answers, and mmdebstrap is not installed to make the base\n\
         Run `sudo apt-get install mmdebstrap`, {OTHER_REMEDY}."
    );

    let name = packages.base_name;
    let script = packages.write_bootstrap(scratch)?;
    let tar_file = scratch.join("base.tar");
    let mut bootstrap = Command::new("sh");
    bootstrap.arg(script).arg(&tar_file).args(packages.names());
    let title = format!("Installing Debian packages for {name}");
    if let Err(error) = steps.run(&title, bootstrap, Stop::OnSignal).await {
        let remedy = if rustix::process::geteuid().is_root() {
            "Check that `apt-get update` works, that pip can reach its index, and that TMPDIR has 4 GB free"
        } else {
            "mmdebstrap needs root or user namespaces. Run this command with sudo"
        };
        return Err(with_remedy(error, &format!("{remedy}, {OTHER_REMEDY}.")));
    }

    let label = format!("LABEL {RECIPE_LABEL}={}", packages.fingerprint());
    let mut import = docker::command(&["import", "--change", &label, "--change", r#"CMD ["bash"]"#]);
    import.arg(&tar_file).arg(name);
    steps.run(&format!("Importing {name}"), import, Stop::Never).await?;
    Ok(fs::remove_file(tar_file)?)
}

fn with_remedy(error: anyhow::Error, remedy: &str) -> anyhow::Error {
    if error.is::<Interrupted>() { error } else { anyhow!("{error:#}\n{remedy}") }
}
