//! Moving a SQLite database's rows to Postgres.

use sqlx::AssertSqlSafe;

use super::{
    Result, Store,
    sql::{Query, Value, sql},
};

/// Each after those that it refers to.
const TABLES: [&str; 12] = [
    "heartbeat",
    "tenants",
    "tokens",
    "sandboxes",
    "spare_units",
    "snapshots",
    "events",
    "audit",
    "secrets",
    "previews",
    "erasures",
    "narrowings",
];
const BATCH: u32 = 500;

impl Store {
    /// Whether no service has ever started on it.
    pub(crate) async fn is_unused(&self) -> Result<bool> {
        Ok(sql!("SELECT NOT EXISTS (SELECT 1 FROM tenants)").one(&self.pool).await?)
    }

    /// All or nothing. Returns how many rows each table has.
    pub(crate) async fn copy_from(&self, source: &Self) -> Result<Vec<(&'static str, usize)>> {
        let (mut work, mut counts) = (self.begin().await?, Vec::new());
        sql!("DELETE FROM heartbeat").run(&mut work).await?;
        for table in TABLES {
            let columns = "SELECT column_name::text, data_type::text FROM information_schema.columns \
                WHERE table_schema = 'berth' AND table_name = $1 ORDER BY ordinal_position";
            let columns: Vec<(String, String)> = sql!(columns, table).all(&mut work).await?;
            let (mut after, mut count) = (i64::MIN, 0);
            loop {
                let select =
                    format!("SELECT rowid AS place, * FROM {table} WHERE rowid > $1 ORDER BY rowid LIMIT $2");
                let rows = sql!(AssertSqlSafe(select), after, BATCH).rows((&source.pool).into()).await?;
                let Some(last) = rows.last() else { break };
                (after, count) = (last.get("place")?, count + rows.len());
                let (mut values, mut tuples) = (Vec::new(), Vec::new());
                for row in &rows {
                    let mut places = Vec::new();
                    for (name, kind) in &columns {
                        values.push(match kind.as_str() {
                            "bigint" => Value::Integer(row.get(name.as_str())?),
                            "boolean" => Value::Flag(row.get(name.as_str())?),
                            "bytea" => Value::Bytes(row.get(name.as_str())?),
                            _ => Value::Text(row.get(name.as_str())?),
                        });
                        places.push(format!("${}", values.len()));
                    }
                    tuples.push(format!("({})", places.join(",")));
                }
                let insert = format!("INSERT INTO {table} VALUES {}", tuples.join(","));
                Query::new(AssertSqlSafe(insert), values).run(&mut work).await?;
            }
            counts.push((table, count));
        }
        // So that the cursors which clients hold stay good.
        sql!("SELECT setval('events_sequence_seq', $1 + 1, false)", source.latest_event().await?)
            .run(&mut work)
            .await?;
        work.commit().await?;
        Ok(counts)
    }
}
