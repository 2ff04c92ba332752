//! `berth run`: one command in a sandbox that is gone afterwards.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use berth_client::{Acquire, Client, Sandbox};
use sandbox_svc::Server;
use tokio_util::sync::CancellationToken;

use crate::{
    OWN_ERROR, connect,
    copy::{Place, copy, copy_at_most},
    follow::{CommandArgs, follow},
    interrupt::Interrupts,
    local,
    terminal::{say, with_spinner},
    values,
};

/// If this program is killed, the service removes the sandbox after this long.
const ABANDON_AFTER: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(
    after_help = "Exits with the command's code; 124 after a timeout; 125 for an error of Berth's own."
)]
pub(crate) struct Args {
    /// Any Linux image that is on the engine; with BERTH_URL, one that a template has
    #[arg(long)]
    image: Option<String>,
    /// Copy a file or folder into the working folder first
    #[arg(long, value_name = "LOCAL")]
    put: Vec<PathBuf>,
    /// Copy a file or folder into the current folder afterwards
    #[arg(long, value_name = "PATH")]
    get: Vec<String>,
    /// The most that one --get copies [default: twice the sandbox's disk and memory, and 1GiB more]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    max_size: Option<u64>,
    #[command(flatten)]
    command: CommandArgs,
}

pub(crate) async fn main(args: Args) -> Result<ExitCode> {
    for path in &args.put {
        std::fs::metadata(path).with_context(|| format!("cannot put {}", path.display()))?;
    }
    let mut interrupts = Interrupts::new()?;
    if connect::is_remote() {
        let client = Client::from_env()?;
        let template = template_for(&client, args.image.as_deref()).await?;
        return in_new_sandbox(&client, template, args, &mut interrupts).await;
    }
    let server = Server::throwaway(local::config(None)?.only_default(args.image.as_deref())?).await?;
    let client = Client::builder().url(server.url()).token(server.token()).build()?;
    let done = CancellationToken::new();
    let job = async {
        let _stop_the_service = done.drop_guard_ref();
        let client = client;
        in_new_sandbox(&client, String::new(), args, &mut interrupts).await
    };
    let (served, code) = tokio::join!(server.run(done.cancelled()), job);
    served?;
    code
}

async fn template_for(client: &Client, image: Option<&str>) -> Result<String> {
    let Some(image) = image else { return Ok(String::new()) };
    let mut templates = client.templates().await?;
    templates
        .retain(|template| template.image.trim_end_matches(":latest") == image.trim_end_matches(":latest"));
    let chosen = templates.into_iter().min_by_key(|template| template.name != "default").with_context(|| {
        format!("the service at BERTH_URL has no template with image {image:?}; add one, or unset BERTH_URL to use this machine's Docker")
    })?;
    Ok(chosen.name)
}

async fn in_new_sandbox(
    client: &Client,
    template: String,
    args: Args,
    interrupts: &mut Interrupts,
) -> Result<ExitCode> {
    let acquire = Acquire::new(format!("run-{}", uuid::Uuid::new_v4().simple()))
        .template(template)
        .abandon_after(ABANDON_AFTER);
    let sandbox = with_spinner("starting the sandbox", client.acquire(acquire)).await?;
    let code = work(&sandbox, args, interrupts).await;
    let destroyed = sandbox.destroy().await;
    let code = code?;
    destroyed.context("the sandbox will be removed later")?;
    Ok(code.into())
}

async fn work(sandbox: &Sandbox, args: Args, interrupts: &mut Interrupts) -> Result<u8> {
    for path in args.put {
        tokio::select! {
            code = interrupts.next() => return Ok(code),
            copied = copy(Place::Local(path), Place::Sandbox(sandbox.clone(), format!("{}/", sandbox.workdir()))) => copied?,
        }
    }
    let mut code = follow(sandbox, args.command, None, interrupts).await?;
    if interrupts.any_received() {
        return Ok(code);
    }
    // Whatever exists is brought back, even after a failure, since the sandbox is about to go.
    for path in args.get {
        tokio::select! {
            code = interrupts.next() => return Ok(code),
            copied = copy_at_most(Place::Sandbox(sandbox.clone(), path.clone()), Place::Local("./".into()), args.max_size) => if let Err(error) = copied {
                say(format!("cannot get {path}: {error:#}"));
                code = if code == 0 { OWN_ERROR } else { code };
            },
        }
    }
    Ok(code)
}
