//! Turns a recipe into a tagged image. A build that fails leaves no layers behind.

use std::fs::{self, File, TryLockError};
use std::process;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};

use crate::base::Bases;
use crate::docker::{self, BUILD_LABEL, RECIPE_LABEL};
use crate::recipe::Recipe;
use crate::steps::{StepRunner, Stop, say};

/// This path names the running binary even after an upgrade has replaced its file.
const RUNNING_BINARY: &str = "/proc/self/exe";
/// If Docker's classic builder is cancelled during a COPY, it still commits that layer at some later time,
/// when the clean-up may be over. So a build is stopped only between COPY steps.
const STOP_BUILD: Stop = Stop::OnSignalOutside(" : COPY ");

pub(crate) struct Builder {
    steps: StepRunner,
    bases: Bases,
    if_missing: bool,
    _lock: Option<File>,
}

impl Builder {
    pub(crate) async fn new(base: Option<String>, if_missing: bool) -> Result<Self> {
        // The lock is taken before signals are caught, so that Ctrl-C ends the wait for it.
        let lock = lock_builds().await;
        Ok(Self { steps: StepRunner::new()?, bases: Bases::new(base, if_missing), if_missing, _lock: lock })
    }

    pub(crate) async fn build(&mut self, recipe: &Recipe, tag: &str) -> Result<()> {
        let started = Instant::now();
        let binary = if recipe.holds_binary { Some(running_binary()?) } else { None };
        let chosen_base = self.bases.chosen_id(&mut self.steps).await?;
        let fingerprint = recipe.fingerprint(chosen_base.as_deref(), binary.as_deref());
        if self.if_missing && docker::has_fingerprint(tag, &fingerprint).await {
            say(&format!("{tag} is up to date"));
            return Ok(());
        }

        let scratch = tempfile::tempdir().context("cannot make a temporary folder; check TMPDIR")?;
        let context = scratch.path().join("context");
        let build_id = format!("{}-{}", SystemTime::UNIX_EPOCH.elapsed()?.as_millis(), process::id());
        let labels = format!("{BUILD_LABEL}={build_id} {RECIPE_LABEL}={fingerprint}");
        recipe.write_context(&context, &labels, binary.as_deref()).context("cannot write the recipe")?;
        let base = self.bases.obtain(&mut self.steps, &recipe.packages, scratch.path()).await?;

        let mut build = docker::command(&["build", "--force-rm", "--no-cache"]);
        build.arg(format!("--tag={tag}")).arg(format!("--build-arg=BASE={}", base.name)).arg(context);
        if let Err(error) = self.steps.run(&format!("Building {tag}"), build, STOP_BUILD).await {
            docker::remove_unfinished(&build_id).await;
            if base.is_new {
                docker::remove_image(&base.name).await;
            }
            return Err(explain(error, &base.name));
        }
        say(&format!("Built {tag} in {} s", started.elapsed().as_secs()));
        Ok(())
    }
}

/// Lets one build run at a time, so that two with `--if-missing` do the work once. The lock is on the binary
/// because that leaves no file behind. If it cannot be taken, the only cost is that both do the work.
async fn lock_builds() -> Option<File> {
    let binary = File::open(RUNNING_BINARY).ok()?;
    let is_busy = || matches!(binary.try_lock(), Err(TryLockError::WouldBlock));
    if is_busy() {
        say("Waiting for another `berth image build`");
        while is_busy() {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
    Some(binary)
}

fn running_binary() -> Result<Vec<u8>> {
    ensure!(cfg!(target_os = "linux"), "this image holds a copy of berth itself; build it on Linux");
    fs::read(RUNNING_BINARY).context("cannot read the running berth binary")
}

/// Adds a remedy to those failures whose cause is hard to see in the log.
fn explain(error: anyhow::Error, base: &str) -> anyhow::Error {
    let log = error.to_string();
    let remedy = if log.contains("GLIBC_") {
        format!(
            "The C library of {base} is older than this berth needs. Pass --base with a Debian or Ubuntu \
             release at least as new as the system that compiled berth, or compile berth on an older one."
        )
    } else if log.contains("berth: not found") || log.contains("Exec format error") {
        format!(
            "This berth cannot run in {base}. It needs a base with glibc, for {}.",
            std::env::consts::ARCH
        )
    } else if log.contains("Unable to locate package") || log.contains("Failed to fetch") {
        format!("Check that containers can reach the package sources of {base}, through a proxy if need be.")
    } else {
        return error;
    };
    anyhow!("{log}\n{remedy}")
}
