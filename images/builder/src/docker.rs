//! Quick calls to the Docker engine, made through the `docker` command.

use std::io;
use std::process::{Output, Stdio};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::process::Command;
use tokio::time::{Instant, sleep, timeout};

/// The label that holds the fingerprint of what an image was built from.
pub(crate) const RECIPE_LABEL: &str = "berth.recipe";
/// The label that says which run of `docker build` made a layer.
pub(crate) const BUILD_LABEL: &str = "berth.build";

const ENGINE_WAIT: Duration = Duration::from_secs(15);
const CANCEL_WAIT: Duration = Duration::from_secs(60);

pub(crate) fn command(args: &[&str]) -> Command {
    let mut command = Command::new("docker");
    command.args(args);
    command
}

async fn run(args: &[&str]) -> io::Result<Output> {
    // The command gets its own process group, so that a second Ctrl-C cannot cut a clean-up short.
    command(args).stdin(Stdio::null()).process_group(0).kill_on_drop(true).output().await
}

async fn stdout_of(args: &[&str]) -> Option<String> {
    let output = run(args).await.ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

pub(crate) async fn require_engine() -> Result<()> {
    let Ok(output) = timeout(ENGINE_WAIT, run(&["version", "--format", "{{.Server.Version}}"])).await else {
        bail!("Docker did not answer in {} s; restart it, or check DOCKER_HOST", ENGINE_WAIT.as_secs());
    };
    let output = match output {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => output,
        Err(error) => {
            bail!("cannot run `docker`: {error}\nInstall Docker: https://docs.docker.com/engine/install/")
        }
    };
    let reason = String::from_utf8_lossy(&output.stderr);
    let remedy = if reason.contains("permission denied") {
        "Join the docker group (`sudo usermod -aG docker $USER`) and log in again."
    } else {
        "Start it (`sudo systemctl start docker`), or point DOCKER_HOST at a running engine."
    };
    bail!("cannot reach Docker: {}\n{remedy}", reason.trim())
}

/// Finds a mistyped name before minutes are spent on its base.
pub(crate) async fn require_valid_name(image: &str) -> Result<()> {
    // Unlike `inspect`, `history` tells a malformed name from an unknown one.
    let output = run(&["image", "history", "--quiet", "--", image]).await?;
    ensure!(
        !String::from_utf8_lossy(&output.stderr).contains("invalid reference format"),
        "{image:?} is not an image name; use lower-case letters, digits and `._-/`, as in my-sandbox:v2"
    );
    Ok(())
}

pub(crate) async fn image_id(image: &str) -> Option<String> {
    stdout_of(&["image", "inspect", "--format", "{{.Id}}", "--", image]).await
}

pub(crate) async fn has_fingerprint(image: &str, fingerprint: &str) -> bool {
    let format = format!("{{{{index .Config.Labels {RECIPE_LABEL:?}}}}}");
    stdout_of(&["image", "inspect", "--format", &format, "--", image]).await.as_deref() == Some(fingerprint)
}

pub(crate) async fn remove_image(image: &str) {
    stdout_of(&["image", "rm", "--", image]).await;
}

/// Removes the layers of a build that did not finish.
pub(crate) async fn remove_unfinished(build_id: &str) {
    let filter = format!("label={BUILD_LABEL}={build_id}");
    // The engine winds a cancelled step down by itself, and may yet commit its layer.
    let deadline = Instant::now() + CANCEL_WAIT;
    loop {
        sleep(Duration::from_millis(300)).await;
        let containers = stdout_of(&["ps", "--all", "--quiet", "--filter", &filter]).await;
        if containers.is_none_or(|ids| ids.is_empty()) || Instant::now() > deadline {
            break;
        }
    }
    stdout_of(&["image", "prune", "--force", "--filter", &filter]).await;
}
