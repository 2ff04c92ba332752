//! A transaction on either database.

#[cfg(feature = "postgres")]
use crate::PostgresTransaction;

/// A transaction, which is rolled back if it is dropped.
///
/// The variants are public for this crate's macros. Other code should not match on them, because
/// `Postgres` exists only with the feature `postgres`.
pub enum Transaction {
    /// A transaction on SQLite.
    Sqlite(sqlx::Transaction<'static, sqlx::Sqlite>),
    /// A transaction on Postgres.
    #[cfg(feature = "postgres")]
    Postgres(PostgresTransaction),
}

#[cfg_attr(not(feature = "postgres"), expect(unused_variables))]
impl Transaction {
    /// Commits as `replica`, which must then be alive. It does nothing on SQLite.
    pub fn fence(&mut self, replica: i32) {
        match self {
            Self::Sqlite(_) => {}
            #[cfg(feature = "postgres")]
            Self::Postgres(transaction) => transaction.fence(replica),
        }
    }

    /// Sends `payload` to the sessions that listen on `channel`, if and when the transaction commits.
    /// A transaction sends one such notification at most. It does nothing on SQLite.
    pub fn notify_on_commit(&mut self, channel: &'static str, payload: String) {
        match self {
            Self::Sqlite(_) => {}
            #[cfg(feature = "postgres")]
            Self::Postgres(transaction) => transaction.notify_on_commit(channel, payload),
        }
    }

    /// Commits the transaction.
    ///
    /// If it is fenced and its replica is no longer alive, it fails with an error that
    /// [`is_fenced`](crate::is_fenced) recognises. If it is fenced and only the server's reply is
    /// lost, it finds out from the server that it has committed, and succeeds.
    pub async fn commit(self) -> sqlx::Result<()> {
        match self {
            Self::Sqlite(transaction) => transaction.commit().await,
            #[cfg(feature = "postgres")]
            Self::Postgres(transaction) => transaction.commit().await,
        }
    }
}
