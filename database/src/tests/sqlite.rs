//! Opening and migrating SQLite files.

use std::{os::unix::fs::PermissionsExt, path::Path, time::Duration};

use super::{SCRIPTS, assert_is_newer};
use crate::{FormatRecord, Migrations, OpenError, Pool, SqliteSettings, is_disk_full, sql};

async fn open(path: &Path, format: usize, record: FormatRecord) -> Result<Pool, OpenError> {
    let migrations = Migrations { scripts: &SCRIPTS[..format], record };
    Pool::open(path, &SqliteSettings { migrations, busy_timeout: Duration::from_secs(30) }).await
}

#[tokio::test]
async fn an_older_file_is_migrated_and_a_newer_one_is_refused() {
    for record in [FormatRecord::Checksums, FormatRecord::Counter] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("db");
        let old = open(&path, 1, record).await.unwrap();
        sql!("INSERT INTO fruit VALUES ($1)", "pl\0um").run(&old).await.unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);

        let new = open(&path, 2, record).await.unwrap();
        let fruit: (String, Option<i64>) = sql!("SELECT name, weight FROM fruit").one(&new).await.unwrap();
        assert_eq!(fruit, ("pl\0um".into(), None));
        assert_is_newer(open(&path, 1, record).await);
    }
}

#[tokio::test]
async fn a_full_disk_is_told_from_other_failures() {
    let pool = Pool::in_memory(Migrations { scripts: SCRIPTS, record: FormatRecord::Counter }).await.unwrap();
    sql!("PRAGMA max_page_count = 8").run(&pool).await.unwrap();
    let too_large = sql!("INSERT INTO fruit (name) VALUES ($1)", "a".repeat(1 << 20));
    assert!(is_disk_full(&too_large.run(&pool).await.unwrap_err()));
    assert!(!is_disk_full(&sql!("DELETE FROM vegetables").run(&pool).await.unwrap_err()));
}
