//! The commands that show what has happened and what is in use.

use std::{
    io::{self, Write},
    process::ExitCode,
    time::SystemTime,
};

use anyhow::Result;
use berth_client::{AuditQuery, Client, EventQuery, Totals};
use serde_json::{Value, json};

use crate::{
    connect,
    report::{Format, cell, time},
    sandboxes, tenant, terminal, values,
};

#[derive(clap::Subcommand)]
pub(crate) enum MonitorCommand {
    /// Show who did what, when, and how it ended
    Audit(AuditArgs),
    /// Follow the changes of sandboxes' states, a line for each
    Events(EventArgs),
    /// Show what a sandbox, or the tenant, uses
    Usage {
        /// Whose sandbox [default: the tenant as a whole]
        key: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Print the service's Prometheus metrics
    Metrics(Format),
}

#[derive(clap::Args)]
pub(crate) struct Scope {
    /// Only this key's
    #[arg(long)]
    key: Option<String>,
    /// From this time on: how long ago, such as 2h, or a time in UTC
    #[arg(long, value_name = "TIME", value_parser = values::moment)]
    since: Option<SystemTime>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
#[command(after_help = "An admin sees every tenant's, unless BERTH_TENANT names one.")]
pub(crate) struct AuditArgs {
    #[command(flatten)]
    scope: Scope,
    /// Before this time
    #[arg(long, value_name = "TIME", value_parser = values::moment)]
    until: Option<SystemTime>,
    /// Only this action or family, such as command, file or token.revoke
    #[arg(long)]
    action: Option<String>,
    /// Only what this token did
    #[arg(long, value_name = "ID")]
    token: Option<String>,
    /// Only records whose command or path holds this
    #[arg(long, value_name = "TEXT")]
    contains: Option<String>,
    /// How many of the newest to show; 0 shows all
    #[arg(short = 'n', long, value_name = "COUNT", default_value_t = 100)]
    limit: usize,
}

#[derive(clap::Args)]
#[command(after_help = "An admin sees every tenant's, unless BERTH_TENANT names one.")]
pub(crate) struct EventArgs {
    #[command(flatten)]
    scope: Scope,
    /// Print the stored events, and wait for no new ones
    #[arg(long)]
    no_follow: bool,
}

pub(crate) async fn main(command: MonitorCommand) -> Result<ExitCode> {
    let client = connect::client().await?;
    match command {
        MonitorCommand::Audit(args) => audit(&client, args).await,
        MonitorCommand::Events(args) => events(&client, args).await,
        MonitorCommand::Usage { key: Some(key), format } => {
            let usage = client.get(key).await?.usage().await?;
            let mut object = sandboxes::describe(&usage.sandbox);
            object["used"] = json!({
                "memory_bytes": usage.memory_bytes, "pids": usage.pids, "disk_bytes": usage.disk_bytes, "commands": usage.commands,
            });
            object["totals"] = totals(usage.totals);
            format.object(&object)
        }
        MonitorCommand::Usage { key: None, format } => {
            let usage = client.usage().await?;
            format.object(&json!({
                "tenant": usage.tenant.name,
                "used": {
                    "sandboxes": usage.sandboxes, "memory_bytes": usage.memory_bytes, "cpus": usage.cpus,
                    "commands": usage.commands, "snapshot_bytes": usage.snapshot_bytes, "disk_bytes": usage.disk_bytes,
                },
                "quota": tenant::quota(usage.tenant.quota),
                "totals": totals(usage.totals),
            }))
        }
        MonitorCommand::Metrics(format) => {
            let text = client.metrics().await?;
            let samples =
                text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.rsplit_once(' '));
            let object = samples.map(|(series, value)| (series, json!(value.parse::<f64>().ok()))).collect();
            format.either(&object, text.trim_end())
        }
    }
}

async fn sees_all_tenants(client: &Client) -> Result<bool> {
    Ok(crate::local::variable("BERTH_TENANT").is_none()
        && client.who_am_i().await?.role == berth_client::Role::Admin)
}

async fn audit(client: &Client, args: AuditArgs) -> Result<ExitCode> {
    let mut query =
        if sees_all_tenants(client).await? { AuditQuery::new().all_tenants() } else { AuditQuery::new() };
    query = query.key(args.scope.key.unwrap_or_default()).action(args.action.unwrap_or_default());
    query = query.token_id(args.token.unwrap_or_default()).contains(args.contains.unwrap_or_default());
    if let Some(since) = args.scope.since {
        query = query.since(since);
    }
    if let Some(until) = args.until {
        query = query.until(until);
    }
    let limit = if args.limit == 0 { usize::MAX } else { args.limit };
    let mut records = Vec::new();
    let mut token = None;
    loop {
        let page = client.audit(&query, (limit - records.len()).min(1000) as u32, token.as_deref()).await?;
        records.extend(page.records);
        token = page.next;
        if token.is_none() || records.len() >= limit {
            break;
        }
    }
    if token.is_some() {
        terminal::say(format!("these are the newest {limit} records; --limit shows more"));
    }
    let objects = records.into_iter().rev().map(|record| {
        json!({
            "at": time(record.at), "tenant": record.tenant, "token": record.token_id, "peer": record.peer,
            "action": record.action, "key": record.key, "id": record.id, "detail": record.detail,
            "outcome": record.outcome, "ended_at": record.ended_at.map(time),
        })
    });
    args.scope.format.list(objects, &["at", "tenant", "token", "key", "action", "outcome", "detail"])
}

async fn events(client: &Client, EventArgs { scope, no_follow }: EventArgs) -> Result<ExitCode> {
    let mut query =
        if sees_all_tenants(client).await? { EventQuery::new().all_tenants() } else { EventQuery::new() };
    query = query.key(scope.key.unwrap_or_default());
    if let Some(since) = scope.since {
        query = query.since(since);
    }
    if no_follow {
        query = query.stored_only();
    }
    let mut events = client.events(query).await?;
    while let Some(event) = events.next().await? {
        let object = json!({
            "at": time(event.at), "tenant": event.tenant, "key": event.key, "id": event.sandbox_id,
            "state": event.state.to_string(), "cause": event.cause.to_string(),
        });
        let cells = ["at", "tenant", "key", "state", "cause"]
            .map(|name| terminal::printable(&cell(name, &object[name])));
        let line = if scope.format.json { object.to_string() } else { cells.join("  ") };
        match writeln!(io::stdout(), "{line}") {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            written => written?,
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn totals(totals: Totals) -> Value {
    let seconds = |time: std::time::Duration| time.as_millis() as f64 / 1000.0;
    json!({ "running_seconds": seconds(totals.running_time), "cpu_seconds": seconds(totals.cpu_time), "commands": totals.commands })
}
