//! The queries of the audit records.

use berth_database::{Query, Value, sql};
use sqlx::AssertSqlSafe;

use super::{Table, decode, encode};
use crate::{
    Result,
    service::audit::{AuditEntry, AuditRow},
};

pub(super) const CLOSE_CALLS: &str =
    "UPDATE audit SET outcome = 'unknown' WHERE thread = $1 AND outcome = ''";
const SELECT: &str = "SELECT id, \"user\", thread, outcome, entry FROM audit";

/// It adds nothing once the thread is gone, so a call that is late cannot bring back the name of an erased user.
pub(super) fn insert(thread: &str, entry: &AuditEntry) -> Result<Query> {
    let insert = "INSERT INTO audit (id, tenant, \"user\", thread, outcome, entry) \
                  SELECT $2, tenant, \"user\", thread, $3, $4 FROM sizes WHERE thread = $1";
    Ok(sql!(insert, thread, &entry.id, &entry.outcome, encode(entry)?))
}

impl Table {
    pub(in crate::service) async fn add_audit(&self, thread: &str, entry: &AuditEntry) -> Result<()> {
        self.commit_all(vec![insert(thread, entry)?]).await
    }

    pub(crate) async fn end_call(&self, id: &str, outcome: &str) -> Result<()> {
        self.commit_all(vec![sql!("UPDATE audit SET outcome = $2 WHERE id = $1", id, outcome)]).await
    }

    pub(in crate::service) async fn audit_row(&self, id: &str) -> Result<Option<AuditRow>> {
        let select = sql!(AssertSqlSafe(format!("{SELECT} WHERE id = $1")), self.0.escape(id));
        Ok(self.select_audit(select).await?.pop())
    }

    /// Lists the newest records whose ids are below `before`, unless that is empty.
    pub(in crate::service) async fn audit(
        &self,
        tenant: &str,
        user: Option<String>,
        thread: Option<String>,
        before: &str,
        count: u32,
    ) -> Result<Vec<AuditRow>> {
        let mut select = format!("{SELECT} WHERE tenant = $1");
        let mut values = vec![Value::from(tenant)];
        let before = (!before.is_empty()).then(|| before.to_owned());
        for (condition, value) in [("\"user\" =", user), ("thread =", thread), ("id <", before)] {
            if let Some(value) = value {
                values.push(self.0.escape(&value).into());
                select += &format!(" AND {condition} ${}", values.len());
            }
        }
        self.select_audit(Query::new(
            AssertSqlSafe(format!("{select} ORDER BY id DESC LIMIT {count}")),
            values,
        ))
        .await
    }

    async fn select_audit(&self, select: Query) -> Result<Vec<AuditRow>> {
        let row = |[id, user, thread, outcome, json]: [String; 5]| {
            let mut entry: AuditEntry = decode(json)?;
            (entry.id, entry.outcome) = (id, outcome);
            Ok(AuditRow { user: self.0.unescape(user), thread, entry })
        };
        self.0.checked(async { select.all(&self.0.pool).await?.into_iter().map(row).collect() }).await
    }

    pub(crate) async fn delete_audit_before(&self, id: &str) -> Result<()> {
        self.delete_audit("id < $1", &[id]).await
    }

    /// Deletes in small transactions, which a full disk has room for.
    pub(super) async fn delete_audit(&self, condition: &str, values: &[&str]) -> Result<()> {
        let some = format!("SELECT id FROM audit WHERE {condition} LIMIT 64");
        let query = |text: String| {
            Query::new(AssertSqlSafe(text), values.iter().map(|value| (*value).into()).collect())
        };
        while self.0.checked(query(some.clone()).first::<String>(&self.0.pool)).await?.is_some() {
            self.commit_all(vec![query(format!("DELETE FROM audit WHERE id IN ({some})"))]).await?;
            self.0.fold_log_if_short_of_room().await?;
        }
        Ok(())
    }
}
