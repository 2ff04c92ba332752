//! Making and migrating a service's schema, which several replicas may try at once.

use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, query, query_scalar};

use super::{PostgresPool, configure};
use crate::{FormatRecord, OpenError, PostgresSettings};

impl PostgresPool {
    /// Brings the schema up to date. It closes `connection`, which releases the locks that it took.
    pub(super) async fn migrate(&self, mut connection: PgConnection) -> Result<(), OpenError> {
        let name = self.name();
        let failed = |cause| OpenError::failed(&name, cause);
        let migrations = self.settings.migrations;

        configure(&mut connection, self.settings).await.map_err(failed)?;
        create_schema(&mut connection, self.settings.schema).await.map_err(failed)?;
        match migrations.record {
            FormatRecord::Checksums => migrations.run_with_checksums(&name, &self.connections).await?,
            FormatRecord::Counter => {
                let found = migrate_with_counter(&mut connection, self.settings).await.map_err(failed)?;
                migrations.refuse_newer(&name, found)?;
            }
        }
        // The socket is closed even if the server does not get the farewell.
        let _ = connection.close().await;
        Ok(())
    }
}

/// Makes the schema unless it exists. `IF NOT EXISTS` would need the right to make schemas even where
/// an administrator has made this one.
async fn create_schema(connection: &mut PgConnection, schema: &str) -> sqlx::Result<()> {
    if schema_exists(connection, schema).await? {
        return Ok(());
    }
    let created = connection.execute(AssertSqlSafe(format!("CREATE SCHEMA {schema}"))).await;
    // Another replica may have made it in the meantime.
    if let Err(cause) = created
        && !schema_exists(connection, schema).await?
    {
        return Err(cause);
    }
    Ok(())
}

async fn schema_exists(connection: &mut PgConnection, schema: &str) -> sqlx::Result<bool> {
    let select = "SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1)";
    query_scalar(select).bind(schema).fetch_one(connection).await
}

/// Runs the scripts that the database lacks, and returns the format that it had before.
async fn migrate_with_counter(
    connection: &mut PgConnection,
    settings: &PostgresSettings,
) -> sqlx::Result<i64> {
    // The lock comes before the transaction, so that this sees the tables of whoever held it first.
    query("SELECT pg_advisory_lock($1, 0)").bind(settings.schema_lock).execute(&mut *connection).await?;
    let mut transaction = connection.begin().await?;

    let has_format = query_scalar("SELECT to_regclass('format') IS NOT NULL");
    let found = if has_format.fetch_one(&mut *transaction).await? {
        query_scalar("SELECT version FROM format").fetch_one(&mut *transaction).await?
    } else {
        0
    };
    for (format, script) in settings.migrations.after(found) {
        transaction.execute(script).await?;
        query("UPDATE format SET version = $1").bind(format).execute(&mut *transaction).await?;
    }
    transaction.commit().await?;
    Ok(found)
}
