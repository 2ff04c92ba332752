//! Migrations, sessions, fencing and copying, against a real server.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures_util::{FutureExt, future::join_all};
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};

use super::{POSTGRES, SCRIPTS, assert_is_newer};
use crate::{
    CopyError, FormatRecord, LockKey, Migrations, Pool, PostgresSettings, Query, Session, SessionEnded,
    copy_tables, escape_nul, is_fenced, sql,
};

const TEST_TIMEOUT: Duration = Duration::from_mins(2);

/// Runs `test` with the URL of a new database, and drops that database even if the test fails.
async fn with_database(test: impl AsyncFnOnce(&str)) {
    let server =
        std::env::var("BERTH_TEST_POSTGRES").expect("these tests need Postgres; run them with scripts/test");
    let name = format!("test_{}", uuid::Uuid::new_v4().simple());
    let url = format!("{server}/{name}");
    let mut admin = PgConnection::connect(&format!("{server}/postgres")).await.unwrap();
    admin.execute(AssertSqlSafe(format!("CREATE DATABASE {name}"))).await.unwrap();
    let outcome = AssertUnwindSafe(tokio::time::timeout(TEST_TIMEOUT, test(&url))).catch_unwind().await;
    admin.execute(AssertSqlSafe(format!("DROP DATABASE {name} WITH (FORCE)"))).await.unwrap();
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).expect("the test timed out");
}

async fn join(pool: &Pool, replica: i32) -> Session {
    let session = pool.open_session().await.unwrap().unwrap();
    session.join(replica);
    session.heartbeat().await.unwrap();
    session
}

/// Has the server end the session of `replica`, and leaves the replica's other connections alone.
async fn terminate_session(pool: &Pool, replica: i64) {
    let terminate = "SELECT pg_terminate_backend(pid, 60000) FROM pg_locks \
        WHERE locktype = 'advisory' AND classid::bigint = $1 AND objid::bigint = $2 \
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    let terminate = sql!(terminate, i64::from(POSTGRES.liveness_lock), replica);
    assert!(terminate.one::<bool>(pool).await.unwrap());
}

fn add_fruit(name: &str) -> Query {
    sql!("INSERT INTO fruit (name) VALUES ($1) RETURNING name", name)
}

async fn all_fruit(pool: &Pool) -> Vec<String> {
    sql!("SELECT name FROM fruit ORDER BY name").all(pool).await.unwrap()
}

#[tokio::test]
async fn replicas_that_start_at_once_migrate_and_an_older_one_is_refused() {
    const fn settings(format: usize, record: FormatRecord) -> PostgresSettings {
        PostgresSettings {
            migrations: Migrations { scripts: SCRIPTS.split_at(format).0, record },
            ..POSTGRES
        }
    }
    static RELEASES: [[PostgresSettings; 2]; 2] = [
        [settings(1, FormatRecord::Checksums), settings(2, FormatRecord::Checksums)],
        [settings(1, FormatRecord::Counter), settings(2, FormatRecord::Counter)],
    ];
    for [old, new] in &RELEASES {
        with_database(async |url| {
            for pool in join_all((0..4).map(|_| Pool::connect(url, old))).await {
                assert!(all_fruit(&pool.unwrap()).await.is_empty());
            }
            let pool = Pool::connect(url, new).await.unwrap();
            sql!("INSERT INTO fruit (name, weight) VALUES ($1, 3)", "pl\0um").run(&pool).await.unwrap();
            assert_eq!(all_fruit(&pool).await, ["pl\u{fffd}um"]);
            assert_is_newer(Pool::connect(url, old).await);
        })
        .await;
    }
}

#[test]
fn the_key_of_a_named_lock_is_the_start_of_its_digest() {
    assert_eq!(LockKey::from_name("abc"), LockKey::Single(0xba78_16bf_8f01_cfea_u64 as i64));
}

#[tokio::test]
async fn a_lock_is_free_again_when_it_is_dropped_or_abandoned_or_its_session_ends() {
    with_database(async |url| {
        let pool = Pool::connect(url, &POSTGRES).await.unwrap();
        let first = join(&pool, 1).await;
        let second = join(&pool, 2).await;
        let key = LockKey::from_name("plum");

        let held = first.lock(key).await.unwrap();
        assert!(second.try_lock(key).await.unwrap().is_none());
        drop(held);
        drop(second.lock(key).await.unwrap());
        second.heartbeat().await.unwrap();

        // The request is sent, and its caller gives up before the answer.
        assert!(first.try_lock(key).now_or_never().is_none());
        first.heartbeat().await.unwrap();
        let _held = second.lock(key).await.unwrap();

        let mut live = first.watch_replicas().await.unwrap();
        assert_eq!(*live.borrow(), [1, 2].into());
        second.end();
        first.lock(key).await.unwrap();
        live.wait_for(|live| *live == [1].into()).await.unwrap();
        assert!(second.try_lock(key).await.is_err());
    })
    .await;
}

#[tokio::test]
async fn a_replica_that_has_lost_its_session_commits_nothing() {
    with_database(async |url| {
        let pool = Pool::connect(url, &POSTGRES).await.unwrap();
        let session = join(&pool, 1).await;
        pool.fence(1);
        add_fruit("apple").run(&pool).await.unwrap();
        let mut begun_in_time = pool.begin_exclusive().await.unwrap();
        add_fruit("fig").run(&mut begun_in_time).await.unwrap();

        terminate_session(&pool, 1).await;
        assert!(is_fenced(&begun_in_time.commit().await.unwrap_err()));
        assert!(is_fenced(&add_fruit("lime").run(&pool).await.unwrap_err()));
        assert!(is_fenced(&add_fruit("pear").one::<String>(&pool).await.unwrap_err()));
        add_fruit("quince").unfenced().run(&pool).await.unwrap();
        assert_eq!(all_fruit(&pool).await, ["apple", "quince"]);
        assert!(pool.live_replicas().await.unwrap().is_empty());
        assert!(matches!(session.ended().await, SessionEnded::Lost(_)));
    })
    .await;
}

#[tokio::test]
async fn only_a_transaction_that_commits_sends_its_notification() {
    with_database(async |url| {
        let pool = Pool::connect(url, &POSTGRES).await.unwrap();
        let session = join(&pool, 1).await;
        let mut notifications = session.listen(vec!["news".into()]).await.unwrap();
        for (replica, payload, commits) in
            [(Some(2), "dead", false), (Some(1), "live", true), (None, "none", true)]
        {
            let mut transaction = pool.begin().await.unwrap();
            if let Some(replica) = replica {
                transaction.fence(replica);
            }
            transaction.notify_on_commit("news", payload.into());
            assert_eq!(transaction.commit().await.is_ok(), commits, "{payload}");
        }
        assert_eq!(notifications.recv().await.unwrap(), "live");
        assert_eq!(notifications.recv().await.unwrap(), "none");
        terminate_session(&pool, 1).await;
        assert_eq!(notifications.recv().await, None);
    })
    .await;
}

#[tokio::test]
async fn a_copy_of_several_batches_has_every_row_and_needs_empty_tables() {
    with_database(async |url| {
        let sqlite = Pool::in_memory(POSTGRES.migrations).await.unwrap();
        let fill = "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 1200) \
            INSERT INTO fruit SELECT 'fruit ' || n, n FROM numbers";
        sql!(fill).run(&sqlite).await.unwrap();
        add_fruit("pl\0um").run(&sqlite).await.unwrap();
        let source = sqlite.as_sqlite().unwrap();
        let postgres = Pool::connect(url, &POSTGRES).await.unwrap();

        let mut target = postgres.begin().await.unwrap();
        let counts = copy_tables(source, &mut target, &["fruit"], escape_nul).await.unwrap();
        target.commit().await.unwrap();
        assert_eq!(counts, [("fruit", 1201)]);
        let totals = sql!("SELECT count(*), sum(weight)::bigint FROM fruit");
        assert_eq!(totals.one::<[i64; 2]>(&postgres).await.unwrap(), [1201, 1200 * 1201 / 2]);
        let unweighed = sql!("SELECT name FROM fruit WHERE weight IS NULL");
        assert_eq!(unweighed.one::<String>(&postgres).await.unwrap(), "pl\x01\x01um");

        let mut target = postgres.begin().await.unwrap();
        let again = copy_tables(source, &mut target, &["fruit"], escape_nul).await;
        assert!(matches!(again, Err(CopyError::TargetNotEmpty)));
    })
    .await;
}
