//! The queries about spending and budgets. An empty user stands for the whole tenant.

use std::ops::Range;

use berth_database::{FromRow, Row, sql};
use berth_proto::v1;
use sqlx::AssertSqlSafe;

use super::{Table, decode, encode};
use crate::{
    Budget, Result,
    service::spending::{COST_UNITS, Charge, Payer},
};

const COUNTS: [&str; 6] =
    ["calls", "unpriced_calls", "input_tokens", "cache_read_tokens", "output_tokens", "cost"];

/// The sums of one user on one model, after the name of their tenant.
struct Sums(String, v1::Spending);

impl FromRow for Sums {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        let count = |column: &str| row.get::<i64>(column).map(|count| count as u64);
        let usage = v1::TokenUsage {
            input_tokens: count("input_tokens")?,
            cache_read_tokens: count("cache_read_tokens")?,
            output_tokens: count("output_tokens")?,
        };
        let spending = v1::Spending {
            user: row.get("user")?,
            model: row.get("model")?,
            calls: count("calls")?,
            unpriced_calls: count("unpriced_calls")?,
            usage: Some(usage),
            cost: count("cost")? as f64 / COST_UNITS,
        };
        Ok(Self(row.get("tenant_name")?, spending))
    }
}

fn select_sums(condition: &str, page: &str) -> AssertSqlSafe<String> {
    let sums = COUNTS.map(|column| format!("CAST(sum({column}) AS BIGINT) AS {column}")).join(", ");
    AssertSqlSafe(format!(
        "SELECT tenant_name, \"user\", model, {sums} FROM spending WHERE {condition} \
         GROUP BY 1, 2, 3 ORDER BY 1, 2, 3 {page}"
    ))
}

impl Table {
    pub(in crate::service) async fn charge(&self, payer: &Payer, charge: &Charge) -> Result<()> {
        let Charge { day, model, usage, cost } = charge;
        let additions =
            COUNTS.map(|column| format!("{column} = spending.{column} + excluded.{column}")).join(", ");
        // It adds nothing once the thread is gone, so a charge that is late cannot bring back an erased user.
        let upsert = |user: &str| {
            let text = format!(
                "INSERT INTO spending (tenant, \"user\", day, model, tenant_name, {}) \
                 SELECT tenant, {user}, $2, $3, $4, 1, $5, $6, $7, $8, $9 FROM sizes WHERE thread = $1 \
                 ON CONFLICT (tenant, \"user\", day, model) DO UPDATE SET {additions}",
                COUNTS.join(", ")
            );
            sql!(
                AssertSqlSafe(text),
                &payer.thread,
                *day,
                model,
                &payer.owner.tenant,
                i64::from(cost.is_none()),
                usage.input_tokens as i64,
                usage.cache_read_tokens as i64,
                usage.output_tokens as i64,
                cost.unwrap_or(0),
            )
        };
        self.commit_all(vec![upsert("\"user\""), upsert("''")]).await
    }

    /// Returns the tokens and the cost.
    pub(crate) async fn spent(&self, tenant: &str, user: &str, days: Range<i64>) -> Result<(u64, f64)> {
        let select = "SELECT CAST(coalesce(sum(input_tokens + output_tokens), 0) AS BIGINT), \
                      CAST(coalesce(sum(cost), 0) AS BIGINT) FROM spending \
                      WHERE tenant = $1 AND \"user\" = $2 AND day >= $3 AND day < $4";
        let select = sql!(select, tenant, self.0.escape(user), days.start, days.end);
        let (tokens, cost): (i64, i64) = self.0.checked(select.one(&self.0.pool)).await?;
        Ok((tokens as u64, cost as f64 / COST_UNITS))
    }

    pub(crate) async fn spending(
        &self,
        tenant: &str,
        user: Option<&str>,
        days: Range<i64>,
        skipped: i64,
        count: u32,
    ) -> Result<Vec<v1::Spending>> {
        let whose = if user.is_some() { "\"user\" = $2" } else { "$2 = ''" };
        let select =
            select_sums(&format!("tenant = $1 AND {whose} AND day >= $3 AND day < $4"), "LIMIT $5 OFFSET $6");
        let user = self.0.escape(user.unwrap_or_default());
        let rows = self.sums(sql!(select, tenant, user, days.start, days.end, count, skipped)).await?;
        Ok(rows.into_iter().map(|(_, spending)| spending).collect())
    }

    /// All that has been spent, by one tenant or by every one, with each row's tenant's name.
    pub(crate) async fn all_spending(
        &self,
        tenant: Option<&str>,
        by_user: bool,
    ) -> Result<Vec<(String, v1::Spending)>> {
        let whose = if by_user { "\"user\" <> ''" } else { "\"user\" = ''" };
        let select = select_sums(&format!("{whose} AND $1 IN ('', tenant)"), "");
        self.sums(sql!(select, tenant.unwrap_or_default())).await
    }

    async fn sums(&self, select: berth_database::Query) -> Result<Vec<(String, v1::Spending)>> {
        let rows: Vec<Sums> = self.0.checked(select.all(&self.0.pool)).await?;
        let restore = |Sums(tenant, row)| (tenant, v1::Spending { user: self.0.unescape(row.user), ..row });
        Ok(rows.into_iter().map(restore).collect())
    }

    pub(crate) async fn budget(&self, tenant: &str, user: &str) -> Result<Option<Budget>> {
        let select = sql!(
            "SELECT budget FROM budgets WHERE tenant = $1 AND \"user\" = $2",
            tenant,
            self.0.escape(user)
        );
        self.0.checked(async { select.first(&self.0.pool).await?.map(decode).transpose() }).await
    }

    pub(crate) async fn set_budget(&self, tenant: &str, user: &str, budget: Option<Budget>) -> Result<()> {
        let user = self.0.escape(user);
        let upsert = "INSERT INTO budgets (tenant, \"user\", budget) VALUES ($1, $2, $3) \
                      ON CONFLICT (tenant, \"user\") DO UPDATE SET budget = $3";
        let statement = match budget {
            Some(budget) => sql!(upsert, tenant, user, encode(&budget)?),
            None => sql!("DELETE FROM budgets WHERE tenant = $1 AND \"user\" = $2", tenant, user),
        };
        self.commit_all(vec![statement]).await
    }
}
