//! The end of a transaction on Postgres.

use std::time::Duration;

use sqlx::{PgPool, Postgres, Transaction, query_as, query_scalar};
use tokio::time::{sleep, timeout};

use super::session::{CHANNEL, LIFE_LOCK, News};

const ASK_EVERY: Duration = Duration::from_millis(100);
/// By then the server has ended an open transaction, or the replica has lost its session.
const OUTCOME_WAIT: Duration = Duration::from_secs(15);

/// A replica's commit tells the others `news`, and fails if its work may be another's by now.
///
/// If the reply is lost, the server is asked what happened. To take it for a failure would leave a
/// thread stored as running with nothing to run it, or have a run's end recorded twice.
pub(crate) async fn commit(
    pool: &PgPool,
    mut transaction: Transaction<'_, Postgres>,
    replica: Option<i32>,
    news: Option<News>,
) -> sqlx::Result<()> {
    let Some(replica) = replica else { return transaction.commit().await };
    let select = query_as(
        "SELECT pg_try_advisory_xact_lock_shared($1, $2), pg_current_xact_id()::TEXT, \
         CASE WHEN $4 IS NOT NULL THEN pg_notify($3, $4)::TEXT END",
    );
    let news = news.map(|news| serde_json::json!([replica, news]).to_string());
    let (is_dead, id): (bool, String) =
        select.bind(LIFE_LOCK).bind(replica).bind(CHANNEL).bind(news).fetch_one(&mut *transaction).await?;
    if is_dead {
        return Err(sqlx::Error::Io(std::io::Error::other("this replica has lost its session")));
    }
    match transaction.commit().await {
        Err(_) if timeout(OUTCOME_WAIT, has_committed(pool, &id)).await == Ok(true) => Ok(()),
        committed => committed,
    }
}

async fn has_committed(pool: &PgPool, id: &str) -> bool {
    loop {
        let select = query_scalar::<_, Option<String>>("SELECT pg_xact_status($1::xid8)").bind(id);
        match select.fetch_one(pool).await.as_ref().map(Option::as_deref) {
            Ok(Some("in progress")) | Err(_) => sleep(ASK_EVERY).await,
            Ok(status) => return status == Some("committed"),
        }
    }
}
