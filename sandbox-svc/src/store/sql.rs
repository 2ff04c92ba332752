//! One way to run a statement on either database, so that the queries are written once.

use sqlx::{
    ColumnIndex, Decode, PgPool, Postgres, SqlSafeStr, SqlStr, Sqlite, SqlitePool, Transaction, Type,
    postgres::PgRow, sqlite::SqliteRow,
};

#[derive(Clone)]
pub(super) enum Pool {
    Sqlite(SqlitePool),
    Postgres(PgPool),
}

/// A transaction, which is rolled back if dropped.
pub(super) enum Work {
    Sqlite(Transaction<'static, Sqlite>),
    Postgres(Transaction<'static, Postgres>),
}

impl Work {
    pub(super) async fn commit(self) -> sqlx::Result<()> {
        match self {
            Self::Sqlite(work) => work.commit().await,
            Self::Postgres(work) => work.commit().await,
        }
    }
}

pub(super) enum On<'a> {
    Pool(&'a Pool),
    Work(&'a mut Work),
}

impl<'a> From<&'a Pool> for On<'a> {
    fn from(pool: &'a Pool) -> Self {
        Self::Pool(pool)
    }
}

impl<'a> From<&'a mut Work> for On<'a> {
    fn from(work: &'a mut Work) -> Self {
        Self::Work(work)
    }
}

pub(super) enum Value {
    Integer(Option<i64>),
    Flag(bool),
    Text(Option<String>),
    Bytes(Vec<u8>),
}

macro_rules! values {
    ($($kind:ty => $make:expr;)*) => {$(
        impl From<$kind> for Value {
            fn from(value: $kind) -> Self {
                $make(value)
            }
        }
    )*};
}

values! {
    Option<i64> => Self::Integer;
    i64 => |number| Self::Integer(Some(number));
    u32 => |number| Self::from(i64::from(number));
    bool => Self::Flag;
    Option<&str> => |text: Option<&str>| Self::Text(text.map(Into::into));
    String => |text| Self::Text(Some(text));
    &str => |text| Self::from(Some(text));
    &String => |text: &String| Self::from(text.clone());
    &[u8] => |bytes: &[u8]| Self::Bytes(bytes.into());
}

/// `sql!("... $1 ... $2", first, second)`.
macro_rules! sql {
    ($text:expr $(, $value:expr)* $(,)?) => {
        $crate::store::sql::Query::new($text, vec![$($value.into()),*])
    };
}
pub(super) use sql;

pub(super) struct Query {
    text: SqlStr,
    values: Vec<Value>,
}

/// Calls one of sqlx's methods, and passes its result through the function for that database.
macro_rules! dispatch {
    ($query:expr, $on:expr, $method:ident, $of_sqlite:expr, $of_postgres:expr) => {
        match $on {
            On::Pool(Pool::Sqlite(pool)) => $query.for_sqlite().$method(pool).await.map($of_sqlite),
            On::Work(Work::Sqlite(work)) => $query.for_sqlite().$method(&mut **work).await.map($of_sqlite),
            On::Pool(Pool::Postgres(pool)) => $query.for_postgres().$method(pool).await.map($of_postgres),
            On::Work(Work::Postgres(work)) => {
                $query.for_postgres().$method(&mut **work).await.map($of_postgres)
            }
        }
    };
}

macro_rules! bound {
    ($query:expr, $text:expr) => {
        $query.values.into_iter().fold(sqlx::query($query.text), |query, value| match value {
            Value::Integer(number) => query.bind(number),
            Value::Flag(flag) => query.bind(flag),
            Value::Text(text) => query.bind(text.map($text)),
            Value::Bytes(bytes) => query.bind(bytes),
        })
    };
}

type Bound<D> = sqlx::query::Query<'static, D, <D as sqlx::Database>::Arguments>;

impl Query {
    pub(super) fn new(text: impl SqlSafeStr, values: Vec<Value>) -> Self {
        Self { text: text.into_sql_str(), values }
    }

    /// Returns how many rows it changed.
    pub(super) fn run<'a>(self, on: impl Into<On<'a>>) -> impl Future<Output = sqlx::Result<u64>> + 'a {
        let on = on.into();
        async move { dispatch!(self, on, execute, |done| done.rows_affected(), |done| done.rows_affected()) }
    }

    pub(super) async fn all<T: FromRow>(self, on: impl Into<On<'_>>) -> sqlx::Result<Vec<T>> {
        self.rows(on.into()).await?.iter().map(T::from_row).collect()
    }

    /// For a query that gives at most one row.
    pub(super) async fn first<T: FromRow>(self, on: impl Into<On<'_>>) -> sqlx::Result<Option<T>> {
        Ok(self.all(on).await?.pop())
    }

    pub(super) async fn one<T: FromRow>(self, on: impl Into<On<'_>>) -> sqlx::Result<T> {
        self.first(on).await?.ok_or(sqlx::Error::RowNotFound)
    }

    pub(super) async fn rows(self, on: On<'_>) -> sqlx::Result<Vec<Row>> {
        fn each<R>(rows: Vec<R>, wrap: fn(R) -> Row) -> Vec<Row> {
            rows.into_iter().map(wrap).collect()
        }
        dispatch!(self, on, fetch_all, |rows| each(rows, Row::Sqlite), |rows| each(rows, Row::Postgres))
    }

    fn for_sqlite(self) -> Bound<Sqlite> {
        bound!(self, |text| text)
    }

    fn for_postgres(self) -> Bound<Postgres> {
        bound!(self, |text| super::without_nul(&text))
    }
}

pub(super) enum Row {
    Sqlite(SqliteRow),
    Postgres(PgRow),
}

pub(super) trait Column:
    for<'r> Decode<'r, Sqlite> + Type<Sqlite> + for<'r> Decode<'r, Postgres> + Type<Postgres>
{
}

impl<T> Column for T where
    T: for<'r> Decode<'r, Sqlite> + Type<Sqlite> + for<'r> Decode<'r, Postgres> + Type<Postgres>
{
}

impl Row {
    pub(super) fn get<T: Column>(
        &self,
        column: impl ColumnIndex<SqliteRow> + ColumnIndex<PgRow>,
    ) -> sqlx::Result<T> {
        match self {
            Self::Sqlite(row) => sqlx::Row::try_get(row, column),
            Self::Postgres(row) => sqlx::Row::try_get(row, column),
        }
    }
}

pub(super) trait FromRow: Sized {
    fn from_row(row: &Row) -> sqlx::Result<Self>;
}

macro_rules! from_first_column {
    ($($kind:ty),*) => {$(
        impl FromRow for $kind {
            fn from_row(row: &Row) -> sqlx::Result<Self> {
                row.get(0)
            }
        }
    )*};
}
from_first_column!(i64, bool, String);

impl<T: Column, const N: usize> FromRow for [T; N] {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        let columns = (0..N).map(|index| row.get(index)).collect::<sqlx::Result<Vec<T>>>()?;
        columns.try_into().map_err(|_| sqlx::Error::RowNotFound)
    }
}

impl<A: Column, B: Column> FromRow for (A, B) {
    fn from_row(row: &Row) -> sqlx::Result<Self> {
        Ok((row.get(0)?, row.get(1)?))
    }
}
