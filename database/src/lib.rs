//! SQLite and Postgres behind one interface, for Berth's services.
//!
//! A service brings its own tables and queries. This crate does the rest:
//!
//! - A [`Pool`] opens either database, applies the service's [`Migrations`], and refuses a newer format.
//! - [`sql!`] runs one statement on either database. [`with_pool!`] and [`with_transaction!`] do the
//!   same for code that needs more of sqlx, such as a stream of rows.
//! - A [`Session`] is a replica's lasting connection to Postgres. It shows that the replica is alive,
//!   holds its locks, and receives its notifications.
//! - [`copy_tables`] moves a service from SQLite to Postgres.
//! - [`Pool::dump`] and [`Pool::load`] take a database into a backup and out of it.
//!
//! # Fencing
//!
//! When a replica's session ends, its locks are released and other replicas take over its work. The
//! replica may not have noticed yet, and its other connections may still work. Fencing keeps it from
//! writing over what the others have done since: just before a fenced transaction commits, it checks
//! that the session still exists, and fails if it does not. See [`Pool::fence`] and [`Transaction::fence`].
//!
//! # Features
//!
//! The feature `postgres` compiles the Postgres driver. Without it [`Pool::connect`] fails, and code
//! that uses this crate compiles unchanged.

mod copy;
mod dispatch;
mod dump;
mod error;
mod migrations;
mod nul;
mod pool;
#[cfg(feature = "postgres")]
mod postgres;
mod query;
mod row;
#[cfg_attr(not(feature = "postgres"), expect(dead_code, reason = "only Postgres has sessions"))]
mod session;
mod settings;
mod sqlite;
#[cfg(test)]
mod tests;
mod transaction;

#[cfg(feature = "postgres")]
pub use self::postgres::{PostgresPool, PostgresTransaction};
pub use self::{
    copy::{CopyError, copy_tables},
    dump::LoadError,
    error::{OpenError, SessionEnded, is_disk_full, is_fenced},
    migrations::{FormatRecord, Migrations},
    nul::{escape_nul, replace_nul, unescape_nul},
    pool::Pool,
    query::{Query, Target, Value},
    row::{Column, ColumnIndex, FromRow, Row},
    session::{LockKey, Session, SessionLock},
    settings::{PostgresSettings, SqliteSettings},
    sqlite::OpeningLock,
    transaction::Transaction,
};
