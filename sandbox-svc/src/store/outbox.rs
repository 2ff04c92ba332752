//! Messages between replicas that must arrive even if their notification does not. Only Postgres has this
//! table.

use berth_database::sql;

use super::{Result, Store};

impl Store {
    pub(crate) async fn add_to_outbox(&self, message: String) -> Result<i64> {
        Ok(sql!("INSERT INTO outbox (message) VALUES ($1) RETURNING id", message).one(&self.pool).await?)
    }

    pub(crate) async fn remove_from_outbox(&self, id: i64) -> Result<()> {
        sql!("DELETE FROM outbox WHERE id = $1", id).run(&self.pool).await?;
        Ok(())
    }

    pub(crate) async fn outbox(&self) -> Result<Vec<String>> {
        Ok(sql!("SELECT message FROM outbox ORDER BY id").all(&self.pool).await?)
    }

    /// Deletes the messages that are over five minutes old. A replica that cannot read the outbox for
    /// that long has left by then.
    pub(crate) async fn expire_outbox(&self) -> Result<()> {
        sql!("DELETE FROM outbox WHERE at < now() - interval '5 minutes'").run(&self.pool).await?;
        Ok(())
    }
}
