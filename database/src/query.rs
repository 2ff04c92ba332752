//! One way to run a statement on either database, so that each query is written once.

use sqlx::{Encode, SqlSafeStr, SqlStr, Type};

use crate::{FromRow, Pool, Row, Transaction, replace_nul, with_pool, with_transaction};

/// Makes a [`Query`] from a statement and the values of its parameters `$1`, `$2` and so on.
///
/// ```
/// # async fn example(pool: &berth_database::Pool) -> sqlx::Result<()> {
/// use berth_database::sql;
///
/// let count: i64 = sql!("SELECT count(*) FROM fruit WHERE name = $1", "plum").one(pool).await?;
/// # Ok(()) }
/// ```
#[macro_export]
macro_rules! sql {
    ($text:expr $(, $value:expr)* $(,)?) => {
        $crate::Query::new($text, vec![$($value.into()),*])
    };
}

/// The value of a statement's parameter. `None` stands for NULL.
pub enum Value {
    /// A 64-bit integer.
    Integer(Option<i64>),
    /// A boolean.
    Boolean(bool),
    /// A text. On Postgres it goes through [`replace_nul`].
    Text(Option<String>),
    /// A string of bytes.
    Bytes(Vec<u8>),
}

macro_rules! value_from {
    ($($source:ty => |$value:ident| $conversion:expr;)*) => {$(
        impl From<$source> for Value {
            fn from($value: $source) -> Self {
                $conversion
            }
        }
    )*};
}

value_from! {
    Option<i64> => |number| Self::Integer(number);
    i64 => |number| Self::Integer(Some(number));
    u32 => |number| Self::Integer(Some(number.into()));
    bool => |boolean| Self::Boolean(boolean);
    Option<&str> => |text| Self::Text(text.map(String::from));
    String => |text| Self::Text(Some(text));
    &str => |text| Self::Text(Some(text.into()));
    &String => |text| Self::Text(Some(text.clone()));
    &[u8] => |bytes| Self::Bytes(bytes.into());
}

/// Where a query runs. Both `&Pool` and `&mut Transaction` convert to this.
pub enum Target<'a> {
    /// The statement runs on any connection, and commits by itself.
    Pool(&'a Pool),
    /// The statement is part of the transaction.
    Transaction(&'a mut Transaction),
}

impl<'a> From<&'a Pool> for Target<'a> {
    fn from(pool: &'a Pool) -> Self {
        Self::Pool(pool)
    }
}

impl<'a> From<&'a mut Transaction> for Target<'a> {
    fn from(transaction: &'a mut Transaction) -> Self {
        Self::Transaction(transaction)
    }
}

/// A statement with its values, as [`sql!`] makes it.
///
/// On a pool that is [fenced](Pool::fence), every statement that does not start with `SELECT` counts
/// as a write, and runs in a fenced transaction of its own.
pub struct Query {
    text: SqlStr,
    values: Vec<Value>,
    skips_fence: bool,
}

/// Awaits `$body`, which gives a `sqlx::Result`, with `$executor` bound to the pool or the connection
/// that the query must run on.
macro_rules! on_target {
    ($query:expr, $target:expr, |$executor:ident| $body:expr) => {{
        let mut own_transaction = None;
        let target = match $target {
            Target::Pool(pool) if $query.needs_fence(pool) => {
                Target::Transaction(own_transaction.insert(pool.begin().await?))
            }
            target => target,
        };
        let output = match target {
            Target::Pool(pool) => with_pool!(pool, |$executor| $body),
            Target::Transaction(transaction) => with_transaction!(transaction, |$executor| $body),
        };
        if let Some(transaction) = own_transaction {
            transaction.commit().await?;
        }
        Ok(output)
    }};
}

impl Query {
    /// Makes a query whose number of values is not known at compile time.
    pub fn new(text: impl SqlSafeStr, values: Vec<Value>) -> Self {
        Self { text: text.into_sql_str(), values, skips_fence: false }
    }

    /// Lets the statement commit even if its replica has lost its session. That saves three round
    /// trips to Postgres, and suits a frequent write that no lock protects.
    pub fn unfenced(self) -> Self {
        Self { skips_fence: true, ..self }
    }

    /// Runs the statement, and returns how many rows it changed.
    pub fn run<'a>(self, target: impl Into<Target<'a>>) -> impl Future<Output = sqlx::Result<u64>> + 'a {
        let target = target.into();
        async move { on_target!(self, target, |executor| self.bind().execute(executor).await?.rows_affected()) }
    }

    /// Runs the statement, and returns all of its rows.
    pub async fn all<T: FromRow>(self, target: impl Into<Target<'_>>) -> sqlx::Result<Vec<T>> {
        let rows = self.rows(target.into()).await?;
        rows.iter().map(T::from_row).collect()
    }

    /// Runs a statement that gives one row or none.
    pub async fn first<T: FromRow>(self, target: impl Into<Target<'_>>) -> sqlx::Result<Option<T>> {
        Ok(self.all(target).await?.pop())
    }

    /// Runs a statement that gives exactly one row.
    pub async fn one<T: FromRow>(self, target: impl Into<Target<'_>>) -> sqlx::Result<T> {
        self.first(target).await?.ok_or(sqlx::Error::RowNotFound)
    }

    async fn rows(self, target: Target<'_>) -> sqlx::Result<Vec<Row>> {
        on_target!(self, target, |executor| {
            let rows = self.bind().fetch_all(executor).await?;
            rows.into_iter().map(Row::from).collect()
        })
    }

    fn needs_fence(&self, pool: &Pool) -> bool {
        pool.is_fenced() && !self.skips_fence && !self.text.as_str().starts_with("SELECT")
    }

    /// Turns the query into sqlx's own, for the driver `D`.
    fn bind<D: Driver>(self) -> sqlx::query::Query<'static, D, D::Arguments>
    where
        Option<i64>: for<'q> Encode<'q, D> + Type<D>,
        bool: for<'q> Encode<'q, D> + Type<D>,
        Option<String>: for<'q> Encode<'q, D> + Type<D>,
        Vec<u8>: for<'q> Encode<'q, D> + Type<D>,
    {
        let mut query = sqlx::query(self.text);
        for value in self.values {
            query = match value {
                Value::Integer(number) => query.bind(number),
                Value::Boolean(boolean) => query.bind(boolean),
                Value::Text(text) if D::STORES_NUL => query.bind(text),
                Value::Text(text) => query.bind(text.as_deref().map(replace_nul)),
                Value::Bytes(bytes) => query.bind(bytes),
            };
        }
        query
    }
}

trait Driver: sqlx::Database {
    /// Whether a text may contain the character NUL.
    const STORES_NUL: bool;
}

impl Driver for sqlx::Sqlite {
    const STORES_NUL: bool = true;
}

#[cfg(feature = "postgres")]
impl Driver for sqlx::Postgres {
    const STORES_NUL: bool = false;
}
