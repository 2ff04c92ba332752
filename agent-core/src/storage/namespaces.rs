//! Queries on all of the store's namespaces that start with the same parts, such as a tenant and a user.

use serde_json::json;
use sqlx::{query, query_as, query_scalar};

use super::{Database, in_transaction, on_pool};
use crate::Result;

/// How much one transaction deletes. SQLite writes that much to its log, and the disk may be full.
const DELETE_BYTES_AT_ONCE: i64 = 256 << 10;

/// The stored name of a namespace with these parts, without its closing bracket.
fn opening(parts: &[&str]) -> String {
    let mut name = json!(parts).to_string();
    name.pop();
    name
}

/// After the opening comes a comma or the closing bracket, which are in this order as bytes.
fn range(parts: &[&str]) -> (String, String) {
    let opening = opening(parts);
    (format!("{opening},"), format!("{opening}]"))
}

impl Database {
    pub(crate) async fn namespaces(&self, start: &[&str]) -> Result<Vec<Vec<String>>> {
        let (first, last) = range(start);
        let select = "SELECT DISTINCT namespace FROM store WHERE namespace BETWEEN $1 AND $2";
        let names: Vec<String> =
            on_pool!(self, |pool| query_scalar(select).bind(&first).bind(&last).fetch_all(pool).await)?;
        names.iter().map(|name| serde_json::from_str(name).map_err(|cause| self.failure(cause))).collect()
    }

    /// Returns how many values they hold, and how many bytes.
    pub(crate) async fn measure_namespaces(&self, start: &[&str]) -> Result<(u64, u64)> {
        let (first, last) = range(start);
        let select =
            "SELECT count(*), coalesce(sum(length(value)), 0) FROM store WHERE namespace BETWEEN $1 AND $2";
        let (values, bytes): (i64, i64) =
            on_pool!(self, |pool| query_as(select).bind(&first).bind(&last).fetch_one(pool).await)?;
        Ok((values as u64, bytes as u64))
    }

    pub(crate) async fn remove_namespaces(&self, start: &[&str]) -> Result<()> {
        let (first, last) = range(start);
        let select = "SELECT namespace, key, CAST(length(value) AS BIGINT) FROM store \
                      WHERE namespace BETWEEN $1 AND $2 LIMIT 256";
        loop {
            let mut rows: Vec<(String, String, i64)> =
                on_pool!(self, |pool| query_as(select).bind(&first).bind(&last).fetch_all(pool).await)?;
            if rows.is_empty() {
                return Ok(());
            }
            rows.truncate(self.plan_deletion(rows.iter().map(|row| row.2)));
            in_transaction!(self, None, |transaction| {
                for (namespace, key, _) in &rows {
                    let delete = query(self.at_key("DELETE FROM store WHERE"));
                    delete.bind(namespace).bind(key).execute(&mut *transaction).await?;
                }
            })?;
            self.fold_log_if_short_of_room().await?;
        }
    }

    /// Says how many rows of these sizes to delete in one transaction, and makes room for that.
    pub(crate) fn plan_deletion(&self, sizes: impl Iterator<Item = i64>) -> usize {
        let mut count = 0;
        let mut bytes = 0;
        for size in sizes {
            count += 1;
            bytes += size;
            if bytes >= DELETE_BYTES_AT_ONCE {
                break;
            }
        }
        self.make_room(bytes as u64);
        count
    }

    /// Gives the namespaces whose first part is `old` the first part `new`.
    pub(crate) async fn rename_namespaces(&self, old: &str, new: &str) -> Result<()> {
        let (first, last) = range(&[old]);
        let rest_at = opening(&[old]).chars().count() as i32 + 1;
        let update =
            "UPDATE store SET namespace = $3 || substr(namespace, $4) WHERE namespace BETWEEN $1 AND $2";
        in_transaction!(self, None, |transaction| {
            let update = query(update).bind(&first).bind(&last).bind(opening(&[new])).bind(rest_at);
            update.execute(&mut *transaction).await?;
        })
    }
}
