//! Stores and compares vectors: as bytes in SQLite, and with pgvector on Postgres.
//!
//! A search compares the query with every passage of one namespace. That is exact, and a namespace is one user's, so
//! it is small. An approximate index over all users would miss results once it was filtered to one of them.

use std::{collections::HashMap, ops::Range};

use berth_database::{FromRow, Query, Row, sql};
use serde_json::json;
use sqlx::AssertSqlSafe;

use super::Database;
use crate::{Error, Result};

/// The vectors that are read from SQLite at once have about this many bytes.
const PAGE_BYTES: usize = 1 << 20;

/// How a database holds vectors.
pub(super) enum VectorType {
    Bytes,
    /// The extension is in this schema, whose name is quoted where that is needed.
    PgVector(String),
}

impl VectorType {
    pub(super) fn insert(&self, version: i64, range: Range<usize>, vector: &[f32]) -> Query {
        let statement = |value: &str| {
            AssertSqlSafe(format!(
                "INSERT INTO passages (version, namespace, model, start, length, embedding) \
                 SELECT number, namespace, model, $2, $3, {value} FROM versions WHERE number = $1"
            ))
        };
        let (start, length) = (range.start as i64, range.len() as i64);
        match self {
            Self::Bytes => {
                let bytes: Vec<u8> = vector.iter().flat_map(|number| number.to_le_bytes()).collect();
                sql!(statement("$4"), version, start, length, &bytes[..])
            }
            Self::PgVector(schema) => {
                sql!(
                    statement(&format!("$4::{schema}.vector")),
                    version,
                    start,
                    length,
                    json!(vector).to_string()
                )
            }
        }
    }
}

/// The passage of one value that is closest to a query.
pub(super) struct Nearest {
    pub(super) version: i64,
    pub(super) range: Range<usize>,
    pub(super) score: f32,
}

impl FromRow for Nearest {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        let (start, length): (i64, i64) = (row.get(1)?, row.get(2)?);
        let range = start as usize..(start + length) as usize;
        Ok(Self { version: row.get(0)?, range, score: row.get::<f64>(3)? as f32 })
    }
}

impl Database {
    /// On Postgres, the first call sets up pgvector.
    pub(super) async fn vector_type(&self) -> Result<&VectorType> {
        let set_up = || async {
            if !self.is_postgres() {
                return Ok(VectorType::Bytes);
            }
            // This also fails if another replica has just done it, so only the next query decides.
            let created = sql!("CREATE EXTENSION IF NOT EXISTS vector").run(&self.pool).await;
            let select = "SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'vector'";
            let Some(schema): Option<String> = self.checked(sql!(select).first(&self.pool)).await? else {
                let cause = created.err().map(|cause| format!(" ({cause})")).unwrap_or_default();
                return Err(Error::config(format!(
                    "searching by meaning needs pgvector, which the database {} lacks{cause}; install it on the \
                     server, and have a superuser run `CREATE EXTENSION vector` there",
                    self.name
                )));
            };
            let add = format!("ALTER TABLE passages ADD COLUMN IF NOT EXISTS embedding {schema}.vector");
            self.checked(sql!(AssertSqlSafe(add)).run(&self.pool)).await?;
            Ok(VectorType::PgVector(schema))
        };
        self.vector_type.get_or_try_init(set_up).await
    }

    /// Fails with advice if the database cannot hold vectors.
    pub(crate) async fn check_vectors(&self) -> Result<()> {
        self.vector_type().await.map(drop)
    }

    pub(super) async fn nearest_passages(
        &self,
        namespace: &str,
        model: &str,
        query: &[f32],
        limit: usize,
    ) -> Result<Vec<Nearest>> {
        let VectorType::PgVector(schema) = self.vector_type().await? else {
            return self.checked(self.nearest_in_sqlite(namespace, model, query, limit)).await;
        };
        let select = format!(
            "SELECT * FROM (SELECT DISTINCT ON (version) version, start, length, \
                 {schema}.inner_product(embedding, (SELECT $3::{schema}.vector)) AS score \
                 FROM passages WHERE namespace = $1 AND model = $2 ORDER BY version, score DESC) AS best \
             ORDER BY score DESC, version LIMIT $4"
        );
        let select = sql!(AssertSqlSafe(select), namespace, model, json!(query).to_string(), limit as i64);
        self.checked(select.all(&self.pool)).await
    }

    async fn nearest_in_sqlite(
        &self,
        namespace: &str,
        model: &str,
        query: &[f32],
        limit: usize,
    ) -> sqlx::Result<Vec<Nearest>> {
        // Each page comes as one row, since the driver takes longer to hand a row over than we take to compare it.
        let select = "SELECT json_group_array(json_array(id, version, start, length)), \
                      CAST(group_concat(embedding, '') AS BLOB) FROM (SELECT * FROM passages \
                      WHERE namespace = $1 AND model = $2 AND id > $3 ORDER BY id LIMIT $4)";
        let vector_bytes = size_of_val(query);
        let page_rows = (PAGE_BYTES / vector_bytes + 1) as i64;
        let mut best = HashMap::<i64, Nearest>::new();
        let mut last_id = 0;
        loop {
            let (places, vectors): (String, Option<Vec<u8>>) =
                sql!(select, namespace, model, last_id, page_rows).one(&self.pool).await?;
            let Some(vectors) = vectors else { break };
            let places: Vec<(i64, i64, usize, usize)> =
                serde_json::from_str(&places).map_err(sqlx::Error::decode)?;
            for ((id, version, start, length), vector) in places.into_iter().zip(vectors.chunks(vector_bytes))
            {
                last_id = last_id.max(id);
                let score = dot_product(vector.as_chunks().0, query);
                if best.get(&version).is_none_or(|known| known.score < score) {
                    best.insert(version, Nearest { version, range: start..start + length, score });
                }
            }
        }
        let mut nearest: Vec<_> = best.into_values().collect();
        nearest.sort_unstable_by(|a, b| b.score.total_cmp(&a.score).then(a.version.cmp(&b.version)));
        nearest.truncate(limit);
        Ok(nearest)
    }
}

/// It keeps several sums, which the processor adds at once. With one, each addition would wait for the last.
fn dot_product(stored: &[[u8; 4]], query: &[f32]) -> f32 {
    const LANES: usize = 16;
    let (stored_groups, stored_rest) = stored.as_chunks::<LANES>();
    let (query_groups, query_rest) = query.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    let mut add = |stored: &[[u8; 4]], query: &[f32]| {
        for ((sum, bytes), number) in sums.iter_mut().zip(stored).zip(query) {
            *sum += f32::from_le_bytes(*bytes) * number;
        }
    };
    stored_groups.iter().zip(query_groups).for_each(|(stored, query)| add(stored, query));
    add(stored_rest, query_rest);
    sums.iter().sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dot_product_covers_every_number() {
        for length in [0_u16, 3, 16, 37] {
            let stored: Vec<_> = (1..=length).map(|number| f32::from(number).to_le_bytes()).collect();
            assert_eq!(dot_product(&stored, &vec![2.0; stored.len()]) as u16, length * (length + 1));
        }
    }
}
