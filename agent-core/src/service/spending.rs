//! What each user and tenant has spent on models, and the budgets that stop them.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use berth_proto::v1::{self, Reason};
use futures_util::{FutureExt, future::BoxFuture};

use super::{Caller, Core, ServiceError, ServiceResult, driver::retry_until_done, threads::page};
use crate::{
    Budget, BudgetPeriod, Error, ErrorKind, Price, Result, Usage, User,
    price::{DAY_SECONDS, MOST_TOKENS, day_of},
};

/// Costs are stored as whole billionths of the currency, so that sums are exact.
pub(super) const COST_UNITS: f64 = 1e9;

fn is_amount(number: f64) -> bool {
    (0.0..1e9).contains(&number)
}

/// The config's prices and budgets.
#[derive(Default)]
pub(super) struct Tariff {
    pub(super) prices: BTreeMap<String, Price>,
    pub(super) per_user: Option<Budget>,
    pub(super) per_tenant: Option<Budget>,
}

impl Tariff {
    pub(super) fn check(&self) -> Result<()> {
        if let Some(model) = self.prices.keys().find(|model| !model.contains(':')) {
            return Err(Error::config(format!("a price is for {model:?}; name its model as PROVIDER:NAME")));
        }
        let prices = self.prices.values();
        let prices = prices
            .flat_map(|price| [Some(price.input), Some(price.output), price.cache_read, price.cache_write]);
        let costs = self.per_user.iter().chain(&self.per_tenant).map(|budget| budget.cost);
        if !prices.chain(costs).flatten().all(is_amount) {
            return Err(Error::config("a price or a budget is negative or too large; correct it"));
        }
        Ok(())
    }
}

/// Who is charged for a thread's calls.
#[derive(Clone)]
pub(super) struct Payer {
    pub(super) owner: User,
    pub(super) thread: String,
}

/// One call of a model, as it is added to the sums.
pub(super) struct Charge {
    pub(super) day: i64,
    pub(super) model: String,
    pub(super) usage: Usage,
    /// It is `None` if the model has no price.
    pub(super) cost: Option<i64>,
}

impl Core {
    pub(super) fn charge(
        self: &Arc<Self>,
        payer: Payer,
        model: String,
        mut usage: Usage,
    ) -> BoxFuture<'static, ()> {
        let cost = self.tariff.prices.get(&model).map(|price| (price.of(usage) * COST_UNITS).round() as i64);
        for count in [&mut usage.input_tokens, &mut usage.cache_read_tokens, &mut usage.output_tokens] {
            *count = MOST_TOKENS.min(*count);
        }
        let charge = Charge { day: day_of(SystemTime::now()), model, usage, cost };
        let core = self.clone();
        let (done, stored) = tokio::sync::oneshot::channel::<()>();
        self.spawn(async move {
            retry_until_done(&payer.thread, || async { Ok(core.table.charge(&payer, &charge).await?) }).await;
            drop(done);
        });
        // A database that is down is for the run's own checkpoint to report.
        async move { drop(tokio::time::timeout(Duration::from_secs(10), stored).await) }.boxed()
    }

    /// The budget of a user, or with an empty name that of the tenant.
    async fn budget(&self, tenant: &str, user: &str) -> Result<Option<Budget>> {
        let usual = if user.is_empty() { self.tariff.per_tenant } else { self.tariff.per_user };
        Ok(self.table.budget(tenant, user).await?.or(usual))
    }

    pub(super) async fn check_budget(&self, owner: &User, model: &str) -> Result<()> {
        for (who, user) in [("user", &*owner.name), ("tenant", "")] {
            let Some(budget) = self.budget(&owner.tenant_id, user).await? else { continue };
            if budget.cost.is_some() && !self.tariff.prices.contains_key(model) {
                return Err(Error::config(format!(
                    "the {who} has a budget for cost, and the model {model} has no price; have the operator add it to \
                     [serve.prices], and then resume the thread"
                )));
            }
            let (tokens, cost) =
                self.table.spent(&owner.tenant_id, user, budget.period.days(SystemTime::now())).await?;
            let limit = match (budget.tokens, budget.cost) {
                (Some(most), _) if tokens >= most => format!("{most} tokens"),
                (_, Some(most)) if cost >= most => format!("{most} in cost"),
                _ => continue,
            };
            let (span, renewal) = match budget.period {
                BudgetPeriod::Total => (String::new(), String::new()),
                period => (format!(" for this {period}"), format!(", or in the next {period} (UTC)")),
            };
            return Err(Error::new(
                ErrorKind::OverBudget,
                format!(
                    "the {who} has spent the budget of {limit}{span}; resume the thread once it is raised{renewal}"
                ),
            ));
        }
        Ok(())
    }

    pub(super) async fn spending(
        &self,
        caller: &Caller,
        request: v1::GetSpendingRequest,
    ) -> ServiceResult<v1::GetSpendingResponse> {
        let user = caller.user(request.user)?;
        let (size, skipped) = page(request.page_size, &request.page_token)?;
        let skipped = skipped.unwrap_or(0);
        let now = SystemTime::now();
        let month = BudgetPeriod::Month.days(now);
        let first = request.since.map_or(month.start, |since| since.seconds / DAY_SECONDS);
        let end = request.until.map_or(month.end, |until| until.seconds / DAY_SECONDS);
        let rows = self.table.spending(&caller.tenant, user.as_deref(), first..end, skipped, size).await?;
        let is_full = rows.len() == size as usize;
        let next_page_token = if is_full { (skipped + i64::from(size)).to_string() } else { String::new() };
        let mut reply = v1::GetSpendingResponse { rows, next_page_token, ..Default::default() };
        let user = user.unwrap_or_default();
        if let Some(Budget { tokens, cost, period }) = self.budget(&caller.tenant, &user).await? {
            reply.budget = Some(v1::Budget { tokens, cost, period: period.to_string() });
            (reply.budget_tokens_used, reply.budget_cost_used) =
                self.table.spent(&caller.tenant, &user, period.days(now)).await?;
        }
        Ok(reply)
    }

    pub(super) async fn set_budget(
        &self,
        caller: &Caller,
        request: v1::SetBudgetRequest,
    ) -> ServiceResult<()> {
        caller.require_application("set a budget")?;
        let user = caller.user(request.user)?;
        if user.is_none() && !caller.is_admin {
            let message = "only an admin's token may set a tenant's budget; name a user";
            return Err(ServiceError::new(Reason::Forbidden, message));
        }
        let budget = request.budget.map(budget_of).transpose()?;
        Ok(self.table.set_budget(&caller.tenant, &user.unwrap_or_default(), budget).await?)
    }
}

fn budget_of(v1::Budget { tokens, cost, period }: v1::Budget) -> ServiceResult<Budget> {
    let period =
        if period.is_empty() { Ok(BudgetPeriod::Month) } else { serde_json::from_value(period.into()) };
    let period =
        period.map_err(|_| ServiceError::invalid("a budget's period is \"day\", \"month\" or \"total\""))?;
    if !cost.is_none_or(is_amount) {
        return Err(ServiceError::invalid(
            "a budget's cost is negative or too large; leave it out for no limit",
        ));
    }
    Ok(Budget { tokens, cost, period })
}
