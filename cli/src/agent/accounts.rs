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
#[command(group = clap::ArgGroup::new("amount").multiple(true))]
pub(crate) struct BudgetArgs {
    /// Whose budget [default: the tenant's, which only an admin may change]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    user: Option<String>,
    /// The most input and output tokens
    #[arg(long, value_name = "N", group = "amount")]
    tokens: Option<u64>,
    /// The most cost, in the currency of the config's prices
    #[arg(long, value_name = "AMOUNT", group = "amount")]
    cost: Option<f64>,
    /// When it starts over
    #[arg(long, default_value = "month", value_parser = ["day", "month", "total"], requires = "amount")]
    period: String,
    /// Go back to the config's budget
    #[arg(long, group = "amount", conflicts_with_all = ["tokens", "cost", "period"])]
    reset: bool,
    #[command(flatten)]
    format: Format,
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

pub(super) async fn budget(client: &AgentClient, args: BudgetArgs) -> Result<ExitCode> {
    let BudgetArgs { user, tokens, cost, period, reset, format } = args;
    if reset || tokens.is_some() || cost.is_some() {
        let budget = (!reset).then(|| Budget::new(period).tokens(tokens).cost(cost));
        client.set_budget(user.as_deref(), budget).await?;
    }
    let Some(budget) = client.budget(user.as_deref()).await? else {
        return format.either(&json!(null), "There is no budget.");
    };
    format.object(&json!({
        "period": budget.period, "tokens": budget.tokens, "tokens_used": budget.tokens_used,
        "cost": budget.cost, "cost_used": budget.cost_used,
    }))
}
