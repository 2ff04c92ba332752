//! What both databases must do alike, what happens in an upgrade, and the fencing of a replica.

use std::panic::AssertUnwindSafe;

use berth_database::{Migrations, SqliteSettings, sql};
use berth_proto::v1::{Cause, Quota};
use futures_util::{FutureExt, future::join_all};
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};

use super::*;
use crate::{config::Capacity, domain::Details};

/// Runs `test` with the URL of a new Postgres database, and drops that database even if the test fails.
async fn with_postgres(test: impl AsyncFnOnce(&str)) {
    let server =
        std::env::var("BERTH_TEST_POSTGRES").expect("these tests need Postgres; run them with scripts/test");
    let name = format!("test_{}", crate::new_id());
    let url = format!("{server}/{name}");
    let mut admin = PgConnection::connect(&format!("{server}/postgres")).await.unwrap();
    admin.execute(AssertSqlSafe(format!("CREATE DATABASE {name}"))).await.unwrap();
    let outcome = AssertUnwindSafe(test(&url)).catch_unwind().await;
    admin.execute(AssertSqlSafe(format!("DROP DATABASE {name} WITH (FORCE)"))).await.unwrap();
    if let Err(panic) = outcome {
        std::panic::resume_unwind(panic);
    }
}

/// Runs `test` on each database, with a tenant "t".
async fn on_both(test: impl AsyncFn(&Store)) {
    let run_on = async |store: Store| {
        store.save_tenant(&StoredTenant::new("t".into(), "team".into())).await.unwrap();
        test(&store).await;
    };
    run_on(Store::open(None).await.unwrap()).await;
    if cfg!(feature = "postgres") {
        with_postgres(async |url| run_on(Store::connect(url).await.unwrap()).await).await;
    }
}

fn record(key: &str) -> Record {
    Record {
        id: format!("id {key}"),
        version: 0,
        unit: format!("unit {key}"),
        owner: Owner { tenant: "t".into(), key: key.into() },
        state: State::Running,
        cause: Cause::Requested,
        awake: true,
        labels: [("initial".into(), key.chars().take(1).collect())].into(),
        details: Details::default(),
    }
}

/// Returns the record if it was saved.
fn done(saved: Result<Saved>) -> Option<Record> {
    if let Saved::Done(record) = saved.unwrap() { Some(*record) } else { None }
}

#[tokio::test]
async fn racing_writers_get_exactly_the_quota_and_one_wins_a_swap() {
    on_both(async |store| {
        let room = Room {
            quota: Quota { sandboxes: Some(3), ..Default::default() },
            capacity: &Capacity::default(),
        };
        let records: Vec<_> = (0..20).map(|key| record(&key.to_string())).collect();
        let saved = join_all(records.iter().map(|record| store.save(None, record, Some(&room)))).await;
        let saved: Vec<_> = saved.into_iter().filter_map(done).collect();
        assert_eq!(saved.len(), 3);
        let swaps = join_all((0..8).map(|_| store.save(Some(&saved[0]), &saved[0], None))).await;
        assert_eq!(swaps.into_iter().filter_map(done).count(), 1);
    })
    .await;
}

#[tokio::test]
async fn keys_are_listed_by_their_bytes_and_selected_by_label() {
    on_both(async |store| {
        for key in ["b", "B", "a b", "é", "ab"] {
            done(store.save(None, &record(key), None).await).unwrap();
        }
        let keys = async |after, labels| {
            store
                .list("t", after, &labels, 9)
                .await
                .unwrap()
                .into_iter()
                .map(|record| record.owner.key)
                .collect::<Vec<_>>()
        };
        assert_eq!(keys("", Default::default()).await, ["B", "a b", "ab", "b", "é"]);
        assert_eq!(keys("a b", record("a").labels).await, ["ab"]);
    })
    .await;
}

#[tokio::test]
async fn a_unit_that_is_being_destroyed_goes_to_no_sandbox_and_a_sandboxs_is_never_retired() {
    on_both(async |store| {
        for key in ["a", "b"] {
            assert!(store.add_spare(&record(key).unit, 7, None).await.unwrap());
        }
        done(store.save(None, &record("a"), None).await).unwrap();
        assert_eq!(store.replicas_with_duties().await.unwrap(), [7]);
        store.inherit_spares(7, 8).await.unwrap();
        assert!(done(store.save(None, &record("b"), None).await).is_none());
        assert!(!store.retire("unit a").await.unwrap());
        assert!(store.retire("unit b").await.unwrap());
    })
    .await;
}

#[tokio::test]
async fn a_command_is_counted_once_however_often_its_record_arrives() {
    on_both(async |store| {
        done(store.save(None, &record("a"), None).await).unwrap();
        let begun = AuditEntry {
            at: 5,
            tenant: "t".into(),
            sandbox: "id a".into(),
            detail: "50% \\u0000".into(),
            action: "command".into(),
            ..Default::default()
        };
        let ended =
            AuditEntry { outcome: Some("exited 0".into()), ended_at: Some(6), ran: true, ..begun.clone() };
        for _ in 0..2 {
            store.add_audit(json(&[&begun, &ended])).await.unwrap();
        }
        assert_eq!(store.tenant_usage("t").await.unwrap().totals.unwrap().commands, 1);
        assert_eq!(store.sandbox_usage("id a").await.unwrap().totals.unwrap().commands, 1);
        for (contains, found) in [("% \\u", 1), ("5_", 0), ("\0", 0)] {
            let filter = AuditFilter {
                tenant: None,
                key: Default::default(),
                token: Default::default(),
                action: Default::default(),
                contains: contains.into(),
                at: 0..9,
            };
            assert_eq!(store.search_audit(&filter, 9).await.unwrap().len(), found, "{contains:?}");
        }
    })
    .await;
}

#[tokio::test]
async fn the_first_format_opens_with_its_rows() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("berth.db");
    let current = open::SQLITE.migrations;
    let migrations = Migrations { scripts: &current.scripts[..1], ..current };
    let old = Pool::open(&path, &SqliteSettings { migrations, ..open::SQLITE }).await.unwrap();
    let old = old.as_sqlite().unwrap();
    let rows = r#"INSERT INTO tenants (name, created_at) VALUES ('t', 0);
        INSERT INTO spare_units (unit, awake) VALUES ('warm', 1);
        INSERT INTO sandboxes (id, version, unit, tenant, key, state, cause, changed_at, awake, memory, millicpus, labels, details)
        VALUES ('i', 1, 'u', 't', 'ada', 'stopped', 1, 0, 0, 0, 0, '{}', '{"template": "small"}')"#;
    sqlx::raw_sql(rows).execute(old).await.unwrap();
    old.close().await;
    let store = Store::open(Some(&path)).await.unwrap();
    let details = store.all_sandboxes().await.unwrap().remove(0).details;
    assert_eq!(details.template, "small");
    assert_eq!(details.allow, None);
    assert_eq!(store.secrets().await.unwrap().len(), 0);
    assert_eq!(store.inherit_spares(0, 1).await.unwrap(), ["warm"]);
}

#[tokio::test]
async fn a_newer_format_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("berth.db");
    let store = Store::open(Some(&path)).await.unwrap();
    let newer = "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time) VALUES (99, '', 1, x'', 0)";
    sql!(newer).run(&store.pool).await.unwrap();
    let error = Store::open(Some(&path)).await.err().unwrap().to_string();
    assert!(error.contains("format 99") && error.contains("upgrade"), "{error}");
}

#[tokio::test]
async fn a_silence_holds_timers_for_as_long_again_up_to_a_day() {
    on_both(async |store| {
        for (silent, held) in [(9_i64, 0), (11, 11), (3000, 1440)] {
            let at = now() - silent * 60_000;
            sql!("UPDATE heartbeat SET at = $1, hold_until = 0", at).run(&store.pool).await.unwrap();
            let until = store.postpone_deletion_after_downtime(Duration::from_mins(10)).await.unwrap();
            let left = until.duration_since(SystemTime::now()).unwrap_or_default();
            assert_eq!((left.as_secs() + 30) / 60, held);
        }
    })
    .await;
}

/// Connects a replica and has it join the others, as the service does when it starts.
#[cfg(feature = "postgres")]
async fn start_replica(url: &str) -> (Store, Session) {
    let store = Store::connect(url).await.unwrap();
    // The service clones its store before it opens the session, and the clones must be fenced too.
    let clone = store.clone();
    let session = store.session().await.unwrap().unwrap();
    session.join();
    session.refresh_membership().await;
    (clone, session)
}

#[cfg(feature = "postgres")]
#[tokio::test]
async fn a_replica_that_has_lost_its_session_can_no_longer_write() {
    with_postgres(async |url| {
        let (lost, lost_session) = start_replica(url).await;
        let (other, other_session) = start_replica(url).await;
        lost.save_tenant(&StoredTenant::new("t".into(), "team".into())).await.unwrap();
        let saved = done(lost.save(None, &record("a"), None).await).unwrap();
        assert!(lost.add_spare("spare", lost_session.replica, None).await.unwrap());

        // Only the session's connection ends, so the replica can still reach the database.
        let terminate = "SELECT pg_terminate_backend(pid, 60000) FROM pg_locks \
            WHERE locktype = 'advisory' AND classid::bigint = $1 AND objid::bigint = $2 \
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
        let terminate = sql!(terminate, i64::from(open::POSTGRES.liveness_lock), lost_session.replica);
        assert!(terminate.one::<bool>(&other.pool).await.unwrap());
        other_session.refresh_membership().await;
        assert_eq!(*other_session.live.borrow(), [other_session.replica].into());

        // The first write is a transaction, and the second is a single statement.
        let stopped = Record { state: State::Stopped, ..saved.clone() };
        let refused = lost.save(Some(&saved), &stopped, None).await.err().unwrap();
        assert!(is_fenced(&refused.0), "{refused}");
        let refused = lost.forget_spare("spare").await.unwrap_err();
        assert!(is_fenced(&refused.0), "{refused}");

        assert_eq!(other.all_sandboxes().await.unwrap()[0].state, State::Running);
        assert!(other.holders().await.unwrap().contains_key("spare"));
        assert!(done(other.save(Some(&saved), &stopped, None).await).is_some());
    })
    .await;
}
