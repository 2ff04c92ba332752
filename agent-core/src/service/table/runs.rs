//! The queries about runs and their inputs.

use berth_database::{Query, sql};
use sqlx::AssertSqlSafe;

use super::{Table, audit, decode, encode};
use crate::{
    Result,
    service::{Record, run_record::Run},
    storage::GROW,
};

impl Table {
    /// The statements that store a record's [changes](Record::changes).
    pub(super) fn changes_of(&self, record: &Record) -> Result<Vec<Query>> {
        let Record { id: thread, changes, .. } = record;
        let mut statements = Vec::new();
        for run in &changes.runs {
            let upsert = "INSERT INTO runs (thread, number, id, request_id, run) VALUES ($1, $2, $3, $4, $5) \
                          ON CONFLICT (thread, number) DO UPDATE SET run = $5";
            let json = encode(run)?;
            if run.ended_at.is_some() {
                statements.push(sql!(GROW, thread, json.len() as i64));
            }
            statements.push(sql!(
                upsert,
                thread,
                run.number as i64,
                &run.id,
                self.0.escape(&run.request_id),
                json
            ));
        }
        for (number, content) in &changes.inputs {
            let insert = "INSERT INTO inputs (thread, number, content) VALUES ($1, $2, $3)";
            statements.push(sql!(insert, thread, *number as i64, &content[..]));
        }
        let mut delete = "DELETE FROM inputs WHERE thread = $1".to_owned();
        for kept in record.inputs().map(|inputs| inputs.numbers()) {
            delete += &format!(" AND number NOT BETWEEN {} AND {}", kept.start, kept.end - 1);
        }
        statements.push(sql!(AssertSqlSafe(delete), thread));
        if changes.closes_calls {
            statements.push(sql!(audit::CLOSE_CALLS, thread));
        }
        for entry in &changes.audit {
            statements.push(audit::insert(thread, entry)?);
        }
        Ok(statements)
    }

    pub(crate) async fn input(&self, thread: &str, number: u64) -> Result<Vec<u8>> {
        let select =
            sql!("SELECT content FROM inputs WHERE thread = $1 AND number = $2", thread, number as i64);
        let [content] = self.0.checked(select.one(&self.0.pool)).await?;
        Ok(content)
    }

    pub(in crate::service) async fn run(&self, thread: &str, id: &str) -> Result<Option<Run>> {
        // The `||` keeps the planner from going through all of the thread's runs instead.
        let select =
            sql!("SELECT run FROM runs WHERE id = $2 AND thread || '' = $1", thread, self.0.escape(id));
        Ok(self.select_runs(select).await?.pop())
    }

    pub(in crate::service) async fn run_of_request(
        &self,
        thread: &str,
        request_id: &str,
    ) -> Result<Option<Run>> {
        let select =
            "SELECT run FROM runs WHERE thread = $1 AND request_id = $2 ORDER BY number DESC LIMIT 1";
        Ok(self.select_runs(sql!(select, thread, self.0.escape(request_id))).await?.pop())
    }

    pub(in crate::service) async fn runs(&self, thread: &str, before: i64, count: u32) -> Result<Vec<Run>> {
        let select = "SELECT run FROM runs WHERE thread = $1 AND number < $2 ORDER BY number DESC LIMIT $3";
        self.select_runs(sql!(select, thread, before, count)).await
    }

    async fn select_runs(&self, select: Query) -> Result<Vec<Run>> {
        self.0.checked(async { select.all(&self.0.pool).await?.into_iter().map(decode).collect() }).await
    }
}
