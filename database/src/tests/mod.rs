//! The crate's tests. Those in `postgres` need a server, which `scripts/test` starts.

#[cfg(feature = "postgres")]
mod postgres;
mod sqlite;

use std::time::Duration;

use crate::{FormatRecord, Migrations, OpenError, Pool, PostgresSettings, escape_nul, unescape_nul};

/// These scripts work on both databases, and with both kinds of [`FormatRecord`].
const SCRIPTS: &[&str] = &[
    "CREATE TABLE format (version BIGINT NOT NULL); INSERT INTO format VALUES (0); \
     CREATE TABLE fruit (name TEXT PRIMARY KEY);",
    "ALTER TABLE fruit ADD COLUMN weight BIGINT;",
];

const POSTGRES: PostgresSettings = PostgresSettings {
    schema: "orchard",
    migrations: Migrations { scripts: SCRIPTS, record: FormatRecord::Counter },
    application_name: None,
    max_connections: 4,
    ping_after: Duration::ZERO,
    schema_lock: 1,
    liveness_lock: 2,
    session_timeout: Duration::from_secs(60),
    answer_timeout: Duration::from_secs(50),
};

fn assert_is_newer(opened: Result<Pool, OpenError>) {
    let error = opened.err().expect("a newer format was accepted");
    assert!(matches!(error, OpenError::NewerFormat { found: 2, known: 1, .. }), "{error}");
}

#[test]
fn escaped_texts_have_no_nul_and_keep_their_order() {
    let sorted =
        ["", "\0", "\0\0", "\0\x01", "\0\x02", "\x01", "\x01\0", "\x01\x01", "\x01\x02", "\x02", "a"];
    let escaped = sorted.map(escape_nul);
    assert!(escaped.is_sorted());
    assert!(escaped.iter().all(|text| !text.contains('\0')));
    assert_eq!(escaped.map(unescape_nul), sorted);
}

#[tokio::test]
async fn a_url_of_another_database_is_refused_without_its_password() {
    let error = Pool::connect("mysql://ada:plum@localhost/x", &POSTGRES).await.err().unwrap().to_string();
    assert!(error.contains("postgres://USER") && !error.contains("plum"), "{error}");
}

#[cfg(not(feature = "postgres"))]
#[tokio::test]
async fn a_postgres_url_names_the_missing_feature() {
    let error = Pool::connect("postgres://ada:plum@localhost/x", &POSTGRES).await.err().unwrap().to_string();
    assert!(error.contains("feature `postgres`") && !error.contains("plum"), "{error}");
}
