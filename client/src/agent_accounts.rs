//! An agent service's accounts: its audit records, what has been spent, and budgets.

use std::time::SystemTime;

use berth_proto::v1;

use crate::{
    AgentClient, Result,
    connection::{call, list_all},
    wire::{required_time, unless_empty},
};

/// A decision on a call, or a call of a business tool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AgentAuditRecord {
    /// When it was made.
    pub at: SystemTime,
    /// `decision` or `call`.
    pub action: String,
    /// The user whose thread it was.
    pub user: String,
    /// The id of the thread.
    pub thread_id: String,
    /// The id of the call, which a decision and the call that it allowed have in common.
    pub call_id: String,
    /// The tool.
    pub tool: String,
    /// The start of its arguments.
    pub arguments: String,
    /// The kind of decision. For a call it is `ok`, `failed` or `unknown`, and `None` while the call runs.
    pub outcome: Option<String>,
    /// For a decision, `user` or `reviewer`.
    pub decided_by: Option<String>,
    /// For a decision, the id of the token that made it.
    pub token_id: Option<String>,
    /// For a decision, the user's name, or the reviewer whom the application named.
    pub person: Option<String>,
    /// The start of the text of a rejection or a response.
    pub message: Option<String>,
}

/// What one user, or the whole tenant, has spent on one model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Spending {
    /// The user, or `None` for the tenant's total.
    pub user: Option<String>,
    /// The model, as `PROVIDER:NAME`.
    pub model: String,
    /// How often it was called.
    pub calls: u64,
    /// The input tokens, cached or not.
    pub input_tokens: u64,
    /// How many of the input tokens came from a cache.
    pub cache_read_tokens: u64,
    /// The output tokens.
    pub output_tokens: u64,
    /// The cost of the calls that had a price.
    pub cost: f64,
    /// How many calls had none.
    pub unpriced_calls: u64,
}

/// The most that a user or a tenant may spend in each period. A new one has no limit.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Budget(v1::Budget);

impl Budget {
    /// Makes a budget whose `period` is `day`, `month` or `total`.
    pub fn new(period: impl Into<String>) -> Self {
        Self(v1::Budget { period: period.into(), ..Default::default() })
    }

    /// Limits input and output tokens together.
    pub fn tokens(self, most: Option<u64>) -> Self {
        Self(v1::Budget { tokens: most, ..self.0 })
    }

    /// Limits the cost, in the currency of the config's prices.
    pub fn cost(self, most: Option<f64>) -> Self {
        Self(v1::Budget { cost: most, ..self.0 })
    }
}

/// A budget, and how much of it is used in the present period.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BudgetUse {
    /// `day`, `month` or `total`.
    pub period: String,
    /// The limit on tokens, if there is one.
    pub tokens: Option<u64>,
    /// The input and output tokens so far.
    pub tokens_used: u64,
    /// The limit on cost, if there is one.
    pub cost: Option<f64>,
    /// The cost so far.
    pub cost_used: f64,
}

impl AgentClient {
    /// Returns up to `limit` audit records, newest first, of all threads or of those that are named.
    pub async fn audit(
        &self,
        user: Option<&str>,
        thread: Option<&str>,
        limit: usize,
    ) -> Result<Vec<AgentAuditRecord>> {
        let mut request = v1::ListAgentAuditRequest {
            user: user.unwrap_or_default().into(),
            thread_id: thread.unwrap_or_default().into(),
            ..Default::default()
        };
        let mut all = Vec::new();
        while all.len() < limit {
            request.page_size = (limit - all.len()).min(1000) as u32;
            let page = call!(self.connection, agents.list_agent_audit(&request))?;
            all.extend(page.records.into_iter().map(|record| AgentAuditRecord {
                at: required_time(record.at),
                action: record.action,
                user: record.user,
                thread_id: record.thread_id,
                call_id: record.call_id,
                tool: record.tool,
                arguments: record.arguments,
                outcome: unless_empty(record.outcome),
                decided_by: unless_empty(record.decided_by),
                token_id: unless_empty(record.token_id),
                person: unless_empty(record.person),
                message: unless_empty(record.message),
            }));
            if page.next_page_token.is_empty() {
                break;
            }
            request.page_token = page.next_page_token;
        }
        Ok(all)
    }

    /// Returns what has been spent since the start of the day of `since`, or else in this month. Days are UTC's.
    pub async fn spending(&self, user: Option<&str>, since: Option<SystemTime>) -> Result<Vec<Spending>> {
        let user = user.unwrap_or_default().into();
        let request = v1::GetSpendingRequest { user, since: since.map(Into::into), ..Default::default() };
        let row = |row: v1::Spending| {
            let usage = row.usage.unwrap_or_default();
            Spending {
                user: unless_empty(row.user),
                model: row.model,
                calls: row.calls,
                input_tokens: usage.input_tokens,
                cache_read_tokens: usage.cache_read_tokens,
                output_tokens: usage.output_tokens,
                cost: row.cost,
                unpriced_calls: row.unpriced_calls,
            }
        };
        Ok(list_all!(self.connection, agents.get_spending(request).rows).map(row).collect())
    }

    /// Returns the budget of a user or, with `None`, of the tenant, if there is one.
    pub async fn budget(&self, user: Option<&str>) -> Result<Option<BudgetUse>> {
        let user = user.unwrap_or_default().into();
        let request = v1::GetSpendingRequest { user, page_size: 1, ..Default::default() };
        let reply = call!(self.connection, agents.get_spending(request))?;
        Ok(reply.budget.map(|v1::Budget { tokens, cost, period }| BudgetUse {
            period,
            tokens,
            tokens_used: reply.budget_tokens_used,
            cost,
            cost_used: reply.budget_cost_used,
        }))
    }

    /// Replaces the config's budget for a user or, with `None` for that, for the tenant. With no `budget`, the
    /// config's applies again.
    pub async fn set_budget(&self, user: Option<&str>, budget: Option<Budget>) -> Result<()> {
        let user = user.unwrap_or_default().into();
        let request = v1::SetBudgetRequest { user, budget: budget.map(|budget| budget.0) };
        call!(self.connection, agents.set_budget(request)).map(drop)
    }
}
