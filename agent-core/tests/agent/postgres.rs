//! A Postgres database of the test's own. The end-to-end tests use this file too.

use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};

/// It is dropped with this value.
pub(crate) struct Postgres {
    pub(crate) url: String,
    name: String,
}

impl Postgres {
    pub(crate) async fn new() -> Self {
        let name = format!("agent_test_{}", uuid::Uuid::new_v4().simple());
        execute(&format!("{}/postgres", server()), format!("CREATE DATABASE {name}")).await;
        Self { url: format!("{}/{name}", server()), name }
    }

    pub(crate) async fn execute(&self, sql: &str) {
        execute(&self.url, sql.into()).await;
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        let (url, sql) =
            (format!("{}/postgres", server()), format!("DROP DATABASE {} WITH (FORCE)", self.name));
        // The test's own runtime cannot be blocked on.
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let dropped = std::thread::spawn(move || runtime().block_on(execute(&url, sql))).join();
        assert!(dropped.is_ok() || std::thread::panicking(), "{} is left behind", self.name);
    }
}

fn server() -> String {
    std::env::var("BERTH_TEST_POSTGRES")
        .expect("these tests need a Postgres in BERTH_TEST_POSTGRES; run them with scripts/test")
}

async fn execute(url: &str, sql: String) {
    PgConnection::connect(url).await.unwrap().execute(AssertSqlSafe(sql)).await.unwrap();
}
