//! `berth tenant`.

use std::process::ExitCode;

use anyhow::Result;
use berth_client::{Quota, QuotaChange, QuotaField, Tenant};
use serde_json::{Value, json};

use crate::{
    connect,
    report::{Format, time},
    values,
};

#[derive(clap::Subcommand)]
pub(crate) enum TenantCommand {
    /// List tenants and their quotas
    Ls(Format),
    /// Change a tenant's quota, and make the tenant if need be
    #[command(after_help = "Each limit may also be `unlimited`, or `default` to follow the config.")]
    Set(SetArgs),
    /// Remove a tenant, and erase its snapshots, secrets, tokens, threads and memory for good
    Rm {
        /// The tenant
        name: String,
        /// Destroy its sandboxes too. Otherwise a tenant that has any is not removed
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
pub(crate) struct SetArgs {
    /// The tenant
    name: String,
    /// Sandboxes in any state
    #[arg(long, value_name = "COUNT", value_parser = count)]
    sandboxes: Option<Setting>,
    /// The memory limits of its running and paused sandboxes together
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<Setting>,
    /// Their CPU limits together
    #[arg(long, value_name = "CORES", value_parser = amount)]
    cpus: Option<Setting>,
    /// Commands at once
    #[arg(long, value_name = "COUNT", value_parser = count)]
    commands: Option<Setting>,
    /// Its snapshots together
    #[arg(long, value_name = "SIZE", value_parser = size)]
    snapshots: Option<Setting>,
    /// Calls a second
    #[arg(long, value_name = "RATE", value_parser = amount)]
    requests_per_second: Option<Setting>,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy)]
enum Setting {
    Limit(f64),
    Unlimited,
    Default,
}

fn setting(text: &str, limit: Result<f64, &str>) -> Result<Setting, String> {
    match text {
        "unlimited" => Ok(Setting::Unlimited),
        "default" => Ok(Setting::Default),
        _ => limit.map(Setting::Limit).map_err(|remedy| format!("{remedy}, or `unlimited` or `default`")),
    }
}

fn count(text: &str) -> Result<Setting, String> {
    setting(text, text.parse::<u32>().map(f64::from).or(Err("write a whole number")))
}

fn size(text: &str) -> Result<Setting, String> {
    setting(text, values::size(text).map(|bytes| bytes as f64))
}

fn amount(text: &str) -> Result<Setting, String> {
    setting(text, text.parse().or(Err("write a number")))
}

pub(crate) async fn main(command: TenantCommand) -> Result<ExitCode> {
    let client = connect::client().await?;
    match command {
        TenantCommand::Ls(format) => {
            let columns = [
                "name",
                "sandboxes",
                "memory_bytes",
                "cpus",
                "commands",
                "snapshot_bytes",
                "requests_per_second",
            ];
            format.list(client.tenants().await?.iter().map(describe), &columns)
        }
        TenantCommand::Set(args) => {
            let settings = [
                (QuotaField::Sandboxes, args.sandboxes),
                (QuotaField::MemoryBytes, args.memory),
                (QuotaField::Cpus, args.cpus),
                (QuotaField::Commands, args.commands),
                (QuotaField::SnapshotBytes, args.snapshots),
                (QuotaField::RequestsPerSecond, args.requests_per_second),
            ];
            let mut change = QuotaChange::new();
            for (field, setting) in settings {
                change = match setting {
                    Some(Setting::Limit(amount)) => change.limit(field, amount),
                    Some(Setting::Unlimited) => change.unlimited(field),
                    Some(Setting::Default) => change.reset(field),
                    None => change,
                };
            }
            args.format.object(&describe(&client.set_quota(&args.name, change).await?))
        }
        TenantCommand::Rm { name, force } => {
            if force {
                client.force_delete_tenant(&name).await?;
            } else {
                client.delete_tenant(&name).await?;
            }
            Ok(ExitCode::SUCCESS)
        }
    }
}

fn describe(tenant: &Tenant) -> Value {
    let mut object = json!({ "name": tenant.name, "id": tenant.id, "created_at": time(tenant.created_at) });
    for (name, limit) in quota(tenant.quota).as_object().into_iter().flatten() {
        object[name] = limit.clone();
    }
    object
}

pub(crate) fn quota(quota: Quota) -> Value {
    json!({
        "sandboxes": quota.sandboxes,
        "memory_bytes": quota.memory_bytes,
        "cpus": quota.cpus,
        "commands": quota.commands,
        "snapshot_bytes": quota.snapshot_bytes,
        "requests_per_second": quota.requests_per_second,
    })
}
