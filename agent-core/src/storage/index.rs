//! The index with which a database is searched by meaning.
//!
//! A write to the store never waits for an embedding. Its trigger drops the value's passages and marks it as not
//! indexed. The index catches up before each search, and a service also has it do so in the background.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use berth_database::{FromRow, Row, sql};
use sha2::{Digest, Sha256};
use sqlx::AssertSqlSafe;

use super::{
    Database, Embedder, SearchResults,
    semantic::{Document, PASSAGES_AT_ONCE, SEARCHED_BYTES, embed, query_vector},
};
use crate::Result;

/// A search spends about this long on values that are not indexed, and then says how many it has left out.
const CATCH_UP_TIME: Duration = Duration::from_secs(20);
/// A vector can be 100 times the size of its passage, so the limit on a namespace's text does not bound its index.
const MOST_PASSAGES: i64 = 50_000;

/// An embedding model, as the index knows it.
pub(crate) struct IndexModel<'a> {
    embedder: &'a dyn Embedder,
    dimensions: usize,
    /// What the rows call it. A server that gives vectors of another size under the same name has another model.
    id: String,
}

impl<'a> IndexModel<'a> {
    fn new(embedder: &'a dyn Embedder, dimensions: usize) -> Self {
        let digest = Sha256::digest(format!("{} {dimensions}", embedder.name()));
        Self { embedder, dimensions, id: format!("{:.16}", hex::encode(digest)) }
    }

    pub(crate) async fn ask(embedder: &'a dyn Embedder) -> Result<Self> {
        Ok(Self::new(embedder, query_vector(embedder, "How large are the vectors?").await?.len()))
    }
}

/// One version of a value.
struct Version {
    number: i64,
    key: String,
    start: Vec<u8>,
    namespace: String,
}

impl FromRow for Version {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        Ok(Self {
            number: row.get(0)?,
            key: row.get(1)?,
            start: row.get::<Option<_>>(2)?.unwrap_or_default(),
            namespace: row.get(3)?,
        })
    }
}

impl Database {
    pub(super) async fn search_index(
        &self,
        namespace: &str,
        query: &str,
        limit: usize,
        embedder: &dyn Embedder,
    ) -> Result<SearchResults> {
        let query = query_vector(embedder, query).await?;
        let model = IndexModel::new(embedder, query.len());
        let deadline = Instant::now() + CATCH_UP_TIME;
        while Instant::now() < deadline && self.index_more(Some(namespace), &model).await? {}

        let nearest = self.nearest_passages(namespace, &model.id, &query, limit).await?;
        let mut results = SearchResults::default();
        // A value that has changed since its passage was found has another number, and is left out.
        for version in self.versions(nearest.iter().map(|passage| passage.version)).await? {
            let Some(passage) = nearest.iter().find(|passage| passage.version == version.number) else {
                continue;
            };
            let key = self.unescape(version.key);
            results.hits.extend(Document::new(&version.start).hit(key, passage.range.clone(), passage.score));
        }
        results.keep_best(limit);
        let count = "SELECT (SELECT count(*) FROM versions WHERE namespace = $1 AND model < $2) \
                     + (SELECT count(*) FROM versions WHERE namespace = $1 AND model > $2) \
                     + (SELECT count(*) FROM (SELECT model FROM versions WHERE namespace = $1 AND is_partial \
                        LIMIT 1000000) AS partial WHERE model = $2)";
        let unsearched: i64 = self.checked(sql!(count, namespace, &*model.id).one(&self.pool)).await?;
        Ok(SearchResults { unsearched: unsearched as u64, ..results })
    }

    /// Indexes a few values, of one namespace or of any. It returns `false` if none was left to do.
    pub(crate) async fn index_more(&self, namespace: Option<&str>, model: &IndexModel<'_>) -> Result<bool> {
        let scope = if namespace.is_some() { "namespace = $2" } else { "$2 = ''" };
        // Two ranges can use an index, and `<>` cannot.
        let select = format!(
            "SELECT number FROM versions WHERE {scope} AND model < $1 \
             UNION ALL SELECT number FROM versions WHERE {scope} AND model > $1 LIMIT {PASSAGES_AT_ONCE}"
        );
        let select = sql!(AssertSqlSafe(select), &*model.id, namespace.unwrap_or_default());
        let stale: Vec<i64> = self.checked(select.all(&self.pool)).await?;
        if stale.is_empty() || !self.has_room().await? {
            return Ok(false);
        }
        let mut numbers = Vec::new();
        let mut is_full = HashMap::new();
        let mut documents: Vec<Document> = Vec::new();
        for version in self.versions(stale).await? {
            if documents.iter().map(Document::passage_count).sum::<usize>() >= PASSAGES_AT_ONCE {
                break;
            }
            if !is_full.contains_key(&version.namespace) {
                let count = "SELECT count(*) FROM passages WHERE namespace = $1 AND model = $2";
                let count: i64 =
                    self.checked(sql!(count, &*version.namespace, &*model.id).one(&self.pool)).await?;
                is_full.insert(version.namespace.clone(), count >= MOST_PASSAGES);
            }
            numbers.push(version.number);
            documents.push(if is_full[&version.namespace] {
                Document::left_out()
            } else {
                Document::new(&version.start)
            });
        }
        embed(model.embedder, &mut documents, model.dimensions).await?;

        let vector_type = self.vector_type().await?;
        let storing = async {
            let mut transaction = self.begin(None).await?;
            for (number, document) in numbers.into_iter().zip(documents) {
                let claim =
                    "UPDATE versions SET model = $2, is_partial = $3 WHERE number = $1 AND model <> $2";
                // Meanwhile the value may have changed, or another search may have indexed it.
                if sql!(claim, number, &*model.id, document.is_partial).run(&mut transaction).await? == 0 {
                    continue;
                }
                sql!("DELETE FROM passages WHERE version = $1", number).run(&mut transaction).await?;
                for (range, vector) in document.passages {
                    vector_type.insert(number, range, &vector).run(&mut transaction).await?;
                }
            }
            transaction.commit().await
        };
        self.checked(storing).await.map(|()| true)
    }

    async fn versions(&self, numbers: impl IntoIterator<Item = i64>) -> Result<Vec<Version>> {
        let list: String = numbers.into_iter().map(|number| format!(", {number}")).collect();
        let key = if self.is_postgres() {
            "hashed(store.key) = hashed(versions.key)"
        } else {
            "store.key = versions.key"
        };
        let select = format!(
            "SELECT number, store.key, substr(value, 1, {}), store.namespace FROM versions \
             JOIN store ON store.namespace = versions.namespace AND {key} WHERE number IN (0{list}) ORDER BY number",
            SEARCHED_BYTES + 1
        );
        self.checked(sql!(AssertSqlSafe(select)).all(&self.pool)).await
    }
}
