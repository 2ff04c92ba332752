//! A Postgres database and a place in a bucket, both the test's own.

use std::process::Command;

const ADVICE: &str = "These tests need Postgres and S3; run them with scripts/test, or see scripts/stores";

pub(crate) struct Stores {
    name: String,
}

fn server(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set. {ADVICE}"))
}

fn psql(database: &str, statement: &str) -> std::io::Result<std::process::Output> {
    let url = format!("{}/{database}", server("BERTH_TEST_POSTGRES"));
    Command::new("psql").args([&url, "-XAtq", "--command", statement]).output()
}

impl Stores {
    pub(crate) fn new() -> Self {
        let name = format!("test_{}", uuid::Uuid::new_v4().simple());
        let made = psql("postgres", &format!("CREATE DATABASE {name}")).expect(ADVICE);
        assert!(made.status.success(), "{}\n{ADVICE}", String::from_utf8_lossy(&made.stderr));
        Self { name }
    }

    pub(crate) fn url(&self) -> String {
        format!("{}/{}", server("BERTH_TEST_POSTGRES"), self.name)
    }

    /// What points a service at them.
    pub(crate) fn env(&self) -> Vec<(&'static str, String)> {
        vec![
            ("BERTH_DATABASE", self.url()),
            ("BERTH_SNAPSHOTS", format!("s3://berth/{}", self.name)),
            ("AWS_ENDPOINT", server("BERTH_TEST_S3")),
            ("AWS_ALLOW_HTTP", "true".into()),
            ("AWS_ACCESS_KEY_ID", "test-key".into()),
            ("AWS_SECRET_ACCESS_KEY", "test-secret".into()),
        ]
    }

    pub(crate) fn query(&self, statement: &str) -> String {
        let output = psql(&self.name, statement).unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    pub(crate) fn dump(&self) -> Vec<u8> {
        let output = Command::new("pg_dump").arg(self.url()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    /// How many files of snapshots the bucket has for this test, directly in `folder`.
    pub(crate) fn objects(&self, folder: &str) -> usize {
        let folder = folder.replace('/', "%2F");
        let url = format!(
            "{}/berth?delimiter=%2F&list-type=2&prefix={}%2F{folder}",
            server("BERTH_TEST_S3"),
            self.name
        );
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--fail", "--noproxy", "*", "--aws-sigv4", "aws:amz:us-east-1:s3"]);
        curl.args([
            "--user",
            "test-key:test-secret",
            "--header",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
            &url,
        ]);
        let listing = curl.output().unwrap();
        assert!(listing.status.success());
        let listing = String::from_utf8_lossy(&listing.stdout);
        listing.matches("<Key>").count() - listing.matches("/instance</Key>").count()
    }
}

impl Drop for Stores {
    fn drop(&mut self) {
        let _ = psql("postgres", &format!("DROP DATABASE {} WITH (FORCE)", self.name));
    }
}
