//! Macros that compile one piece of sqlx code for each database.
//!
//! Each macro is defined twice, because a `#[cfg]` inside it would test the features of the crate
//! that calls it, and not those of this one.

/// Evaluates `$body` with `$name` bound to the sqlx pool inside a `&Pool`.
///
/// A statement that runs this way is not fenced, and its text values are bound as they are.
#[cfg(feature = "postgres")]
#[macro_export]
macro_rules! with_pool {
    ($pool:expr, |$name:ident| $body:expr) => {
        match $pool {
            $crate::Pool::Sqlite($name) => $body,
            $crate::Pool::Postgres(postgres) => {
                let $name = postgres.connections();
                $body
            }
        }
    };
}

/// Evaluates `$body` with `$name` bound to the sqlx pool inside a `&Pool`.
#[cfg(not(feature = "postgres"))]
#[macro_export]
macro_rules! with_pool {
    ($pool:expr, |$name:ident| $body:expr) => {
        match $pool {
            $crate::Pool::Sqlite($name) => $body,
        }
    };
}

/// Evaluates `$body` with `$name` bound to the sqlx connection inside a `&mut Transaction`.
#[cfg(feature = "postgres")]
#[macro_export]
macro_rules! with_transaction {
    ($transaction:expr, |$name:ident| $body:expr) => {
        match $transaction {
            $crate::Transaction::Sqlite(sqlite) => {
                let $name = &mut **sqlite;
                $body
            }
            $crate::Transaction::Postgres(postgres) => {
                let $name = postgres.connection();
                $body
            }
        }
    };
}

/// Evaluates `$body` with `$name` bound to the sqlx connection inside a `&mut Transaction`.
#[cfg(not(feature = "postgres"))]
#[macro_export]
macro_rules! with_transaction {
    ($transaction:expr, |$name:ident| $body:expr) => {
        match $transaction {
            $crate::Transaction::Sqlite(sqlite) => {
                let $name = &mut **sqlite;
                $body
            }
        }
    };
}
