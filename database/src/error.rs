//! The crate's errors, and the two failures of a statement that a service treats specially.

use sqlx::error::BoxDynError;

const SQLITE_DISK_FULL: &str = "13";
const POSTGRES_DISK_FULL: &str = "53100";

/// Why a database could not be opened. No message shows the URL, because it may hold a password.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// The URL is malformed, or is not one for Postgres.
    #[error(
        "the database's URL is not valid ({0}); write it as postgres://USER:PASSWORD@HOST/NAME, \
         with special characters percent-encoded"
    )]
    InvalidUrl(String),
    /// The crate was compiled without the feature `postgres`.
    #[error(
        "this Berth was built without Postgres; build it with the cargo feature `postgres`, \
         or name no database to use SQLite"
    )]
    PostgresNotBuilt,
    /// The server lacks functions and settings that this crate uses.
    #[error("the database {name} is before Postgres 14; upgrade it")]
    OldServer {
        /// The database, as [`Pool::name`](crate::Pool::name) describes it.
        name: String,
    },
    /// A later release has migrated the database.
    #[error("the database {name} has format {found}, and this Berth reads up to {known}; upgrade Berth")]
    NewerFormat {
        /// The database, as [`Pool::name`](crate::Pool::name) describes it.
        name: String,
        /// The format that the database has.
        found: i64,
        /// The latest format that this program has a migration for.
        known: usize,
    },
    /// The file or the server failed. The service adds the remedy that fits how it is deployed.
    #[error("cannot open the database {name}: {cause}")]
    Failed {
        /// The database, as [`Pool::name`](crate::Pool::name) describes it.
        name: String,
        /// What went wrong.
        cause: BoxDynError,
    },
}

impl OpenError {
    pub(crate) fn failed(name: &str, cause: impl Into<BoxDynError>) -> Self {
        Self::Failed { name: name.into(), cause: cause.into() }
    }

    /// Returns whether opening failed because the database's disk is full.
    pub fn is_disk_full(&self) -> bool {
        let Self::Failed { cause, .. } = self else { return false };
        cause.downcast_ref().is_some_and(is_disk_full)
    }
}

/// Why a [`Session`](crate::Session) has ended. Its locks are gone.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SessionEnded {
    /// The replica itself ended it.
    #[error("this replica ended it")]
    Requested,
    /// The connection failed, or the server did not answer in time.
    #[error("{0}")]
    Lost(String),
}

/// The cause inside the error of a commit that fencing has refused.
#[derive(Debug, thiserror::Error)]
#[error("this replica has lost its session")]
pub(crate) struct Fenced;

/// Returns whether a statement failed because the database's disk is full.
pub fn is_disk_full(error: &sqlx::Error) -> bool {
    let code = error.as_database_error().and_then(|cause| cause.code());
    matches!(code.as_deref(), Some(SQLITE_DISK_FULL | POSTGRES_DISK_FULL))
}

/// Returns whether a write was refused, and rolled back, because its replica has lost its session.
pub fn is_fenced(error: &sqlx::Error) -> bool {
    let sqlx::Error::Io(error) = error else { return false };
    error.get_ref().is_some_and(|cause| cause.is::<Fenced>())
}
