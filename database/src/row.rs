//! Reading the rows that either database returns.

use sqlx::{Decode, Sqlite, Type, sqlite::SqliteRow};
#[cfg(feature = "postgres")]
use sqlx::{Postgres, postgres::PgRow};

/// One row of a result.
pub struct Row(DriverRow);

enum DriverRow {
    Sqlite(SqliteRow),
    #[cfg(feature = "postgres")]
    Postgres(PgRow),
}

impl Row {
    /// Reads a column, by its name or its position.
    pub fn get<T: Column>(&self, column: impl ColumnIndex) -> sqlx::Result<T> {
        match &self.0 {
            DriverRow::Sqlite(row) => sqlx::Row::try_get(row, column),
            #[cfg(feature = "postgres")]
            DriverRow::Postgres(row) => sqlx::Row::try_get(row, column),
        }
    }
}

impl From<SqliteRow> for Row {
    fn from(row: SqliteRow) -> Self {
        Self(DriverRow::Sqlite(row))
    }
}

#[cfg(feature = "postgres")]
impl From<PgRow> for Row {
    fn from(row: PgRow) -> Self {
        Self(DriverRow::Postgres(row))
    }
}

/// A type that can be read from a column of either database.
#[cfg(feature = "postgres")]
pub trait Column:
    for<'r> Decode<'r, Sqlite> + Type<Sqlite> + for<'r> Decode<'r, Postgres> + Type<Postgres>
{
}

/// A type that can be read from a column.
#[cfg(not(feature = "postgres"))]
pub trait Column: for<'r> Decode<'r, Sqlite> + Type<Sqlite> {}

impl Column for i64 {}
impl Column for f64 {}
impl Column for bool {}
impl Column for String {}
impl Column for Vec<u8> {}
impl<T: Column> Column for Option<T> {}

/// The name or the position of a column.
#[cfg(feature = "postgres")]
pub trait ColumnIndex: sqlx::ColumnIndex<SqliteRow> + sqlx::ColumnIndex<PgRow> {}

/// The name or the position of a column.
#[cfg(not(feature = "postgres"))]
pub trait ColumnIndex: sqlx::ColumnIndex<SqliteRow> {}

impl ColumnIndex for usize {}
impl ColumnIndex for &str {}

/// A value that is made from one row.
pub trait FromRow: Sized {
    /// Reads the value's columns.
    fn from_row(row: &Row) -> sqlx::Result<Self>;
}

impl FromRow for i64 {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        row.get(0)
    }
}

impl FromRow for bool {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        row.get(0)
    }
}

impl FromRow for String {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        row.get(0)
    }
}

impl<A: Column, B: Column> FromRow for (A, B) {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        Ok((row.get(0)?, row.get(1)?))
    }
}

impl<T: Column, const N: usize> FromRow for [T; N] {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        let columns = (0..N).map(|index| row.get(index)).collect::<sqlx::Result<Vec<T>>>()?;
        columns.try_into().map_err(|_| sqlx::Error::RowNotFound)
    }
}
