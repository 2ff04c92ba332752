//! The commands that make, list, change and end sandboxes.

use std::{process::ExitCode, time::Duration};

use anyhow::{Result, bail};
use berth_client::{Acquire, Limits, Sandbox, SandboxInfo};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use crate::{
    connect,
    report::{Format, time},
    terminal::{self, with_spinner},
    values,
};

/// How many sandboxes are stopped or removed at once.
const AT_ONCE: usize = 8;

#[derive(clap::Subcommand)]
pub(crate) enum SandboxCommand {
    /// Make a key's sandbox, with labels, a lifetime or lower limits
    Create(CreateArgs),
    /// List sandboxes
    Ls {
        /// Only those with this label
        #[arg(short, long, value_name = "NAME=VALUE", value_parser = values::pair)]
        label: Vec<(String, String)>,
        #[command(flatten)]
        format: Format,
    },
    /// Freeze a sandbox's processes until its next use
    Pause(Keys),
    /// End a sandbox's processes and keep its files
    Stop(Keys),
    /// Remove a sandbox and its files
    Rm(Keys),
    /// Give a sandbox that has lost its storage a fresh start, with no files
    Reset(OneSandbox),
    /// Copy a sandbox to one or more new keys
    Fork {
        #[command(flatten)]
        original: OneSandbox,
        /// Keys that have no sandbox
        #[arg(required = true, value_name = "NEW_KEY")]
        new_keys: Vec<String>,
    },
    /// Set or remove a sandbox's labels
    Label {
        #[command(flatten)]
        sandbox: OneSandbox,
        /// Labels to set
        #[arg(value_name = "NAME=VALUE", value_parser = values::pair, required_unless_present = "remove")]
        labels: Vec<(String, String)>,
        /// A label to remove
        #[arg(long, value_name = "NAME")]
        remove: Vec<String>,
    },
    /// Set a new end to a sandbox's lifetime
    Renew {
        #[command(flatten)]
        sandbox: OneSandbox,
        /// From now, such as 2h [default: the template's lifetime, or else no end]
        #[arg(value_parser = values::period)]
        lifetime: Option<Duration>,
    },
    /// Keep a sandbox from pausing or stopping for a while
    KeepAwake {
        #[command(flatten)]
        sandbox: OneSandbox,
        /// From now, up to 24h; 0 ends an earlier request
        #[arg(value_parser = values::duration)]
        duration: Duration,
    },
    /// List the service's templates and their pools
    Templates(Format),
}

#[derive(clap::Args)]
pub(crate) struct OneSandbox {
    /// Whose sandbox
    key: String,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub(crate) struct Keys {
    /// Whose sandbox
    #[arg(required_unless_present = "label", conflicts_with = "label", value_name = "KEY")]
    keys: Vec<String>,
    /// Every sandbox with this label, in place of keys; if repeated, with all of them
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = values::pair)]
    label: Vec<(String, String)>,
}

#[derive(clap::Args)]
pub(crate) struct CreateArgs {
    #[command(flatten)]
    sandbox: OneSandbox,
    /// The template [default: default]
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    /// An image that the template allows, in place of its own; it is pulled if need be
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    image: Option<String>,
    /// Start with this snapshot's files
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    snapshot: Option<String>,
    /// A label, which `berth ls` can select by
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = values::pair)]
    label: Vec<(String, String)>,
    /// A variable for every command; NAME alone passes on yours
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = values::variable)]
    env: Vec<(String, String)>,
    /// Remove it, files and all, after this long unless it is renewed
    #[arg(long, value_name = "DURATION", value_parser = values::period)]
    lifetime: Option<Duration>,
    /// Reach only this one of the template's hosts; may be repeated
    #[arg(long, value_name = "HOST")]
    allow: Vec<String>,
    /// Less memory than the template's
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    memory: Option<u64>,
    /// Fewer cores than the template's
    #[arg(long, value_name = "CORES")]
    cpus: Option<f64>,
    /// Fewer processes than the template's
    #[arg(long, value_name = "COUNT")]
    pids: Option<u32>,
    /// Less disk than the template's
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    disk: Option<u64>,
}

pub(crate) async fn main(command: SandboxCommand) -> Result<ExitCode> {
    let client = connect::client().await?;
    let (format, info) = match command {
        SandboxCommand::Ls { label, format } => {
            let sandboxes = client.list_labelled(label).await?;
            return list(&sandboxes, format);
        }
        SandboxCommand::Templates(format) => {
            let templates = client.templates().await?.into_iter().map(|template| {
                json!({
                    "name": template.name, "image": template.image, "limits": limits(template.limits),
                    "disk_limit": template.disk_limit.to_string(), "root": template.root, "allow": template.allow,
                    "process_limit": template.process_limit.to_string(), "pauses": template.pauses,
                    "isolation": template.isolation.to_string(), "images": template.images, "sudo": template.sudo,
                    "mounts": template.mounts,
                    "warm": template.warm, "warm_ready": template.warm_ready, "problem": template.problem,
                })
            });
            return format.list(
                templates,
                &["name", "image", "isolation", "disk_limit", "warm", "warm_ready", "allow", "problem"],
            );
        }
        SandboxCommand::Pause(keys) => {
            return for_each(&client, keys, async |sandbox| sandbox.pause().await.map(drop)).await;
        }
        SandboxCommand::Stop(keys) => {
            return for_each(&client, keys, async |sandbox| sandbox.stop().await).await;
        }
        SandboxCommand::Rm(keys) => {
            return for_each(&client, keys, async |sandbox| sandbox.destroy().await).await;
        }
        SandboxCommand::Reset(OneSandbox { key, format }) => {
            let sandbox = client.get(&key).await?;
            if !with_spinner("resetting the sandbox", sandbox.reset()).await? {
                terminal::say(format!("the sandbox of {key:?} has its storage, so it was left as it is"));
            }
            (format, sandbox.info().await?)
        }
        SandboxCommand::Create(args) => {
            let format = args.sandbox.format;
            let key = args.sandbox.key.clone();
            // An existing sandbox is refused, since acquiring it would succeed and silently ignore every
            // flag.
            match client.get(&key).await {
                Ok(_) => {
                    bail!("key {key:?} has a sandbox already; use it with `berth exec`, or remove it first")
                }
                Err(error) if error.kind() == berth_client::ErrorKind::SandboxNotFound => {}
                Err(error) => return Err(error.into()),
            }
            if let Some(image) = &args.image {
                pull(&client, args.template.as_deref().unwrap_or_default(), image).await?;
            }
            let sandbox = with_spinner("starting the sandbox", client.acquire(args.into())).await?;
            (format, sandbox.info().await?)
        }
        SandboxCommand::Fork { original, new_keys } => {
            let sandbox = client.get(original.key).await?;
            let mut copies = Vec::new();
            for copy in with_spinner("copying the sandbox", sandbox.fork_many(new_keys)).await? {
                copies.push(describe(&copy.info().await?));
            }
            let described = if copies.len() == 1 { copies.remove(0) } else { copies.into() };
            return original.format.either(&described, "");
        }
        SandboxCommand::Label { sandbox, labels, remove } => {
            let set = labels.into_iter().map(|(name, value)| (name, Some(value)));
            let changes = remove.into_iter().map(|name| (name, None)).chain(set);
            (sandbox.format, client.get(sandbox.key).await?.set_labels(changes).await?)
        }
        SandboxCommand::Renew { sandbox, lifetime } => {
            (sandbox.format, client.get(sandbox.key).await?.renew(lifetime).await?)
        }
        SandboxCommand::KeepAwake { sandbox: OneSandbox { key, format }, duration } => {
            let sandbox = client.get(key).await?;
            sandbox.keep_awake(duration).await?;
            (format, sandbox.info().await?)
        }
    };
    format.either(&describe(&info), "")
}

/// Pulls an image if it is missing. A log gets one line about that, and a terminal a bar too.
pub(crate) async fn pull(client: &berth_client::Client, template: &str, image: &str) -> Result<()> {
    let mut bar = None;
    let show = |done, total| {
        let bar = bar.get_or_insert_with(|| {
            terminal::say(format!("pulling {image}"));
            terminal::byte_bar(image, Some(total))
        });
        bar.set_length(total);
        bar.set_position(done);
    };
    Ok(client.pull_image(template, image, show).await?)
}

fn list(sandboxes: &[SandboxInfo], format: Format) -> Result<ExitCode> {
    let row = |sandbox: &SandboxInfo| {
        let mut object = describe(sandbox);
        // The table has no column for a loss, and "stopped" would say that the files are kept.
        if sandbox.storage_lost && !format.json {
            object["state"] = "storage_lost".into();
        }
        object
    };
    let code = format.list(
        sandboxes.iter().map(row),
        &["key", "state", "template", "isolation", "created_at", "labels"],
    )?;
    for sandbox in sandboxes.iter().filter(|sandbox| sandbox.storage_lost) {
        let key = terminal::shell_word(&sandbox.key);
        terminal::say(format!(
            "{key} has lost its storage; find a snapshot with `berth snapshot ls {key}` and run \
             `berth snapshot restore {key} ID`, or start with no files with `berth reset {key}`"
        ));
    }
    Ok(code)
}

impl From<CreateArgs> for Acquire {
    fn from(args: CreateArgs) -> Self {
        let mut acquire = Self::new(args.sandbox.key)
            .template(args.template.unwrap_or_default())
            .image(args.image.unwrap_or_default())
            .snapshot(args.snapshot.unwrap_or_default())
            .memory_bytes(args.memory.unwrap_or_default())
            .cpus(args.cpus.unwrap_or_default())
            .pids(args.pids.unwrap_or_default())
            .disk_bytes(args.disk.unwrap_or_default());
        for (name, value) in args.label {
            acquire = acquire.label(name, value);
        }
        for (name, value) in args.env {
            acquire = acquire.env(name, value);
        }
        if !args.allow.is_empty() {
            acquire = acquire.allow(args.allow);
        }
        if let Some(lifetime) = args.lifetime {
            acquire = acquire.lifetime(lifetime);
        }
        acquire
    }
}

pub(crate) fn describe(sandbox: &SandboxInfo) -> Value {
    json!({
        "key": sandbox.key,
        "state": sandbox.state.to_string(),
        "shares_blocks": sandbox.shares_blocks,
        "storage_lost": sandbox.storage_lost,
        "template": sandbox.template,
        "image": sandbox.image,
        "workdir": sandbox.workdir,
        "id": sandbox.id,
        "tenant": sandbox.tenant,
        "labels": sandbox.labels,
        "limits": limits(sandbox.limits),
        "disk_limit": sandbox.disk_limit.to_string(),
        "isolation": sandbox.isolation.to_string(),
        "created_at": time(sandbox.created_at),
        "expires_at": sandbox.expires_at.map(time),
        "starts": sandbox.starts,
        "stopped_at": sandbox.last_stop.map(|(at, _)| time(at)),
        "stop_cause": sandbox.last_stop.map(|(_, cause)| cause.to_string()),
        "stop_detail": sandbox.stop_detail,
        "unit": sandbox.unit,
        "allow": sandbox.allow,
    })
}

fn limits(limits: Limits) -> Value {
    json!({ "memory_bytes": limits.memory_bytes, "cpus": limits.cpus, "pids": limits.pids, "disk_bytes": limits.disk_bytes })
}

/// Applies `act` to each key's sandbox. A failure is reported, and the other keys are still tried.
async fn for_each(
    client: &berth_client::Client,
    keys: Keys,
    act: impl AsyncFn(Sandbox) -> berth_client::Result<()>,
) -> Result<ExitCode> {
    let labelled = if keys.label.is_empty() { Vec::new() } else { client.list_labelled(keys.label).await? };
    if keys.keys.is_empty() && labelled.is_empty() {
        terminal::say("no sandbox has those labels");
    }
    let named = keys.keys.into_iter().map(|key| (key, None));
    let chosen = named.chain(labelled.into_iter().map(|sandbox| (sandbox.key, Some(sandbox.id))));
    let act_on = async |(key, id): (String, Option<String>)| match (client.get(key).await, id) {
        // A sandbox that was listed may have gone since, and its key may have a new one with other labels.
        (Ok(sandbox), Some(id)) if sandbox.id() != id => Ok(()),
        (Err(error), Some(_)) if error.kind() == berth_client::ErrorKind::SandboxNotFound => Ok(()),
        (sandbox, _) => act(sandbox?).await,
    };
    let mut results = stream::iter(chosen).map(&act_on).buffered(AT_ONCE);
    let mut code = ExitCode::SUCCESS;
    while let Some(result) = results.next().await {
        if let Err(error) = result {
            terminal::say(error);
            code = ExitCode::FAILURE;
        }
    }
    Ok(code)
}
