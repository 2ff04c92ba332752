//! `berth thread audit`, `spending` and `budget`.

use std::{
    process::ExitCode,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use berth_client::{AgentClient, Budget};
use serde_json::json;

use crate::report::{Format, time};

#[derive(clap::Args)]
pub(crate) struct Audit {
    /// Only this user's
    #[arg(long)]
    user: Option<String>,
    /// Only this thread's
    #[arg(long, value_name = "ID")]
    thread: Option<String>,
    /// The most records to show
    #[arg(long, value_name = "N", default_value_t = 100)]
    limit: usize,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub(crate) struct Spending {
    /// Only this user's
    #[arg(long)]
    user: Option<String>,
    /// Begin with the day that was this long ago [default: the first of this month, in UTC]
    #[arg(long, value_name = "TIME", value_parser = crate::values::period)]
    since: Option<Duration>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("amount").required(true).multiple(true))]
pub(crate) struct SetBudget {
    /// Whose budget [default: the tenant's, which needs an admin's token]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    user: Option<String>,
    /// The most input and output tokens
    #[arg(long, value_name = "N", group = "amount")]
    tokens: Option<u64>,
    /// The most cost, in the currency of the config's prices
    #[arg(long, value_name = "AMOUNT", group = "amount")]
    cost: Option<f64>,
    /// When it starts over
    #[arg(long, default_value = "month", value_parser = ["day", "month", "total"])]
    period: String,
    /// Go back to the config's budget
    #[arg(long, group = "amount", conflicts_with_all = ["tokens", "cost", "period"])]
    reset: bool,
}

pub(super) async fn audit(
    client: &AgentClient,
    Audit { user, thread, limit, format }: Audit,
) -> Result<ExitCode> {
    let records = client.audit(user.as_deref(), thread.as_deref(), limit).await?.into_iter().map(|record| {
        json!({
            "at": time(record.at), "action": record.action, "user": record.user, "thread_id": record.thread_id,
            "call_id": record.call_id, "tool": record.tool, "arguments": record.arguments, "outcome": record.outcome,
            "decided_by": record.decided_by, "token_id": record.token_id, "person": record.person,
            "message": record.message,
        })
    });
    format.list(records, &["at", "action", "user", "tool", "outcome", "decided_by", "person", "arguments"])
}

pub(super) async fn spending(
    client: &AgentClient,
    Spending { user, since, format }: Spending,
) -> Result<ExitCode> {
    let since = since.map(|ago| SystemTime::now().checked_sub(ago).unwrap_or(SystemTime::UNIX_EPOCH));
    let rows = client.spending(user.as_deref(), since).await?.into_iter().map(|row| {
        let user = row.user.or((!format.json).then(|| "(all)".into()));
        json!({
            "user": user, "model": row.model, "calls": row.calls, "input_tokens": row.input_tokens,
            "cache_read_tokens": row.cache_read_tokens, "output_tokens": row.output_tokens, "cost": row.cost,
            "unpriced_calls": row.unpriced_calls,
        })
    });
    format.list(rows, &["user", "model", "calls", "input_tokens", "output_tokens", "cost", "unpriced_calls"])
}

pub(super) async fn set_budget(client: &AgentClient, args: SetBudget) -> Result<ExitCode> {
    let budget = (!args.reset).then(|| Budget::new(args.period).tokens(args.tokens).cost(args.cost));
    client.set_budget(args.user.as_deref(), budget).await?;
    Ok(ExitCode::SUCCESS)
}
