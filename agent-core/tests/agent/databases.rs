//! Where SQLite and Postgres could differ, and the move from one to the other.

use std::time::UNIX_EPOCH;

use agent_core::{Checkpoints, Database, ErrorKind, Standing, Store, ThreadInfo};
use futures_util::future::join_all;

use crate::{postgres::Postgres, server::assert_has};

/// In the order of their bytes.
fn odd_keys() -> Vec<String> {
    let long: String = (0..200).map(|_| uuid::Uuid::new_v4().to_string()).collect();
    let short = ["B", "a", "a\0", "a\0b", "a\x01", "a\x01\x01", "a\x01\x02", "a%", "a\\141", "aa", "a\u{e9}"];
    short.into_iter().map(String::from).chain([format!("z{long}")]).collect()
}

fn info(checkpoints: u64) -> ThreadInfo {
    ThreadInfo::new("t", "a\0\x01title", Standing::Finished, checkpoints, UNIX_EPOCH)
}

#[tokio::test]
async fn odd_text_is_kept_by_both_and_survives_a_copy() {
    let (folder, direct, copied) =
        (tempfile::tempdir().unwrap(), Postgres::new().await, Postgres::new().await);
    let sqlite = Database::open(folder.path().join("db")).await.unwrap();
    let (postgres, copy) =
        (Database::connect(&direct.url).await.unwrap(), Database::connect(&copied.url).await.unwrap());
    let (keys, namespace) = (odd_keys(), ["\0".to_owned()]);
    for store in [&sqlite, &postgres] {
        for key in keys.iter().rev() {
            store.put(&namespace, key, key.clone().into()).await.unwrap();
        }
        store.append(&info(keys.len() as u64), keys.clone()).await.unwrap();
    }
    assert_eq!(sqlite.copy_to(&copy).await.unwrap(), 1);
    assert_has(sqlite.copy_to(&copy).await.unwrap_err(), "data already");
    for store in [&sqlite, &postgres, &copy] {
        let list = async |prefix| {
            Vec::from_iter(store.list(&namespace, prefix).await.unwrap().into_iter().map(|item| item.key))
        };
        assert_eq!((list("").await, list("a\0").await), (keys.clone(), keys[2..4].into()));
        for key in &keys {
            assert_eq!(store.get(&namespace, key).await.unwrap().unwrap(), key);
        }
        assert_eq!(store.records("t").await.unwrap(), keys);
        assert_eq!(store.threads().await.unwrap(), [info(keys.len() as u64)]);
    }
}

#[tokio::test]
async fn all_who_start_at_once_connect_and_one_of_rival_writers_wins() {
    let postgres = Postgres::new().await;
    let stores = join_all((0..4).map(|_| async { Database::connect(&postgres.url).await.unwrap() })).await;
    for count in 1..=3 {
        let info = info(count);
        let appends = join_all(stores.iter().map(|store| store.append(&info, vec!["x".into()]))).await;
        let failures = Vec::from_iter(appends.into_iter().filter_map(|append| Some(append.err()?.kind())));
        assert_eq!(failures, [ErrorKind::Conflict; 3]);
    }
    stores[0].put(&[], "k", "old".into()).await.unwrap();
    let swaps = join_all(stores.iter().map(|store| store.swap(&[], "k", b"old", "new".into()))).await;
    assert_eq!(swaps.into_iter().filter(|swap| *swap.as_ref().unwrap()).count(), 1);
}

#[tokio::test]
async fn a_bad_url_is_refused_without_its_password() {
    let postgres = Postgres::new().await;
    let wrong = format!("postgres://nobody:plum@{}", postgres.url.rsplit_once('@').unwrap().1);
    for url in ["mysql://ada:plum@localhost/x", "postgres://ada:plum@localhost:port/x", &wrong] {
        let error = Database::connect(url).await.unwrap_err().to_string();
        assert!(error.contains("URL") && !error.contains("plum"), "{error}");
    }
}

#[tokio::test]
async fn a_file_of_format_2_opens_and_keeps_its_rewinds_claim() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("db");
    let pool = sqlx::SqlitePool::connect(&format!("{}?mode=rwc", path.display())).await.unwrap();
    let old = concat!(
        include_str!("../../migrations/sqlite/0001_tables.sql"),
        include_str!("../../migrations/sqlite/0002_service.sql"),
        "PRAGMA user_version = 2; INSERT INTO store VALUES ('[]', 'k', x'61', 0);",
        r#"INSERT INTO served VALUES (1, 't', 'home', 'ada', 'ada', 1, 1, '{"rewinding": {"snapshot": "s"}}');"#,
    );
    sqlx::raw_sql(old).execute(&pool).await.unwrap();
    assert_eq!(Database::open(&path).await.unwrap().get(&[], "k").await.unwrap().unwrap(), "a");
    assert!(sqlx::query_scalar::<_, bool>("SELECT restores FROM served").fetch_one(&pool).await.unwrap());
}
