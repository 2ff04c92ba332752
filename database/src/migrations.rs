//! Bringing a database's format up to date, and refusing a format that is newer than the program.

use sqlx::{
    SqlSafeStr,
    migrate::{Migrate, MigrateError, Migration, MigrationType, Migrator},
};

use crate::OpenError;

/// The scripts that make a service's tables in one kind of database.
#[derive(Clone, Copy, Debug)]
pub struct Migrations {
    /// The scripts in order. The database has format N once the first N have run. A script never
    /// changes after it has been released.
    pub scripts: &'static [&'static str],
    /// How the database records which scripts have run.
    pub record: FormatRecord,
}

/// How a database records its format. The record is stored, so a service cannot change its choice.
#[derive(Clone, Copy, Debug)]
pub enum FormatRecord {
    /// The table `_sqlx_migrations` has a row with the checksum of each script that has run.
    Checksums,
    /// One number counts the scripts that have run. In SQLite it is `PRAGMA user_version`. In Postgres
    /// it is the column `version` of the table `format`, which the first script must make with one row.
    Counter,
}

impl Migrations {
    /// Returns the scripts that follow the format `found`, each with the format that it leads to.
    pub(crate) fn after(self, found: i64) -> impl Iterator<Item = (i64, &'static str)> {
        let numbered = (1..).zip(self.scripts.iter().copied());
        numbered.skip(found as usize)
    }

    /// Fails if the database `name`, which has the format `found`, is newer than these scripts.
    pub(crate) fn refuse_newer(self, name: &str, found: i64) -> Result<(), OpenError> {
        if found as usize > self.scripts.len() {
            return Err(self.newer_format(name, found));
        }
        Ok(())
    }

    /// Migrates a database that keeps [`FormatRecord::Checksums`].
    pub(crate) async fn run_with_checksums<D>(self, name: &str, pool: &sqlx::Pool<D>) -> Result<(), OpenError>
    where
        D: sqlx::Database<Connection: Migrate>,
    {
        let mut migrations = Vec::new();
        for (format, script) in self.after(0) {
            let script = script.into_sql_str();
            migrations.push(Migration::new(format, "".into(), MigrationType::Simple, script, false));
        }
        match Migrator::with_migrations(migrations).run(pool).await {
            Ok(()) => Ok(()),
            Err(MigrateError::VersionMissing(found)) => Err(self.newer_format(name, found)),
            Err(cause) => Err(OpenError::failed(name, cause)),
        }
    }

    fn newer_format(self, name: &str, found: i64) -> OpenError {
        OpenError::NewerFormat { name: name.into(), found, known: self.scripts.len() }
    }
}
