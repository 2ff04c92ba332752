//! The client commands with no service configured.

use std::fs;

use rustix::process::Signal;
use sandbox_svc::DataDir;
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
};

use crate::support::{cli::*, *};

/// A home folder whose config names an instance, so that the test can see what is left.
struct Home(Service);

impl Home {
    fn new() -> Self {
        Self(Service::prepare("listen = \"127.0.0.1:0\""))
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = berth_in(self.0.folder(), args);
        command.env("BERTH_CONFIG", "berth.toml");
        command
    }

    fn data(&self) -> DataDir {
        DataDir::new(self.0.path(".local/share/berth"))
    }

    fn is_clean(&self) -> bool {
        self.0.made.containers().is_empty() && self.0.made.volumes().is_empty()
    }

    fn signal_service(&self, with: Signal) {
        if self.data().is_held() {
            signal(
                fs::read_to_string(self.data().path().join("lock")).unwrap().trim().parse().unwrap(),
                with,
            );
        }
    }

    async fn long_run(&self) -> Child {
        let mut run = self.command(&["run", "-c", "echo up; sleep 500"]).spawn().unwrap();
        run.stdout.as_mut().unwrap().read_exact(&mut [0; 3]).await.unwrap();
        assert_eq!(self.0.made.containers().len(), 1);
        run
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        self.signal_service(Signal::KILL);
    }
}

#[tokio::test]
async fn the_main_job_prints_the_result_brings_back_a_chart_and_leaves_nothing() {
    let home = Home::new();
    let example = |name| format!("{}/examples/quarterly-sales/{name}", env!("CARGO_MANIFEST_DIR"));
    let (data, script) = (example("sales.csv"), example("skills/sales-report/analyse.py"));
    let args = [
        "run",
        "--put",
        &data,
        "--put",
        &script,
        "--get",
        "chart.png",
        "--",
        "python",
        "analyse.py",
        "sales.csv",
    ];
    let finished = finish(&mut home.command(&args)).await;
    assert_eq!(finished.stderr, "");
    assert_has(&finished.ok(), "Q4");
    assert!(fs::read(home.0.path("chart.png")).unwrap().starts_with(b"\x89PNG"));
    assert!(home.is_clean() && !home.data().path().exists());
}

#[tokio::test]
async fn run_keeps_the_commands_code_and_gets_what_there_is() {
    let home = Home::new();
    let failed = finish(&mut home.command(&[
        "run",
        "--image",
        engine::BUSYBOX,
        "--get",
        "none",
        "--get",
        "log",
        "-c",
        "echo why > log; exit 3",
    ]))
    .await;
    failed.assert_fails(3, &["cannot get none"]);
    assert_eq!(fs::read_to_string(home.0.path("log")).unwrap(), "why\n");
    finish(&mut home.command(&["run", "--get", "none", "--", "true"]))
        .await
        .assert_fails(125, &["cannot get none"]);
    finish(&mut home.command(&["run", "--put", "none", "--", "true"]))
        .await
        .assert_fails(125, &["cannot put none"]);
    finish(&mut home.command(&["run", "--image", "berth-test-no-such-image", "--", "true"]))
        .await
        .assert_fails(125, &["docker pull"]);
    assert!(home.is_clean());
}

#[tokio::test]
async fn an_interrupted_or_killed_run_leaves_nothing() {
    let home = Home::new();
    let run = home.long_run().await;
    signal(run.id().unwrap(), Signal::INT);
    assert_eq!(wait(run).await.code, 130);
    assert!(home.is_clean());

    home.long_run().await.kill().await.unwrap();
    until("the sandbox has removed itself", async || home.is_clean()).await;
}

#[tokio::test]
async fn commands_at_once_start_one_local_service_and_say_so() {
    let home = Home::new();
    let both = ["ada", "bob"]
        .map(|key| home.command(&["exec", key, "-c", &format!("echo {key} | tee name")]).spawn().unwrap());
    let both = futures_util::future::join_all(both.map(wait)).await;
    assert_eq!(both.iter().filter(|finished| finished.stderr.contains("started a local service")).count(), 1);
    assert_eq!(both.into_iter().map(Finished::ok).collect::<Vec<_>>(), ["ada\n", "bob\n"]);
    assert_has(&finish(&mut home.command(&["doctor", "--quick"])).await.ok(), "accepts the token");

    home.signal_service(Signal::KILL);
    until("it is gone", async || !home.data().is_held()).await;
    assert_eq!(finish(&mut home.command(&["exec", "ada", "--", "cat", "name"])).await.ok(), "ada\n");
    finish(&mut home.command(&["rm", "ada", "bob"])).await.ok();
    home.signal_service(Signal::TERM);
    until("it has stopped", async || !home.data().is_held()).await;
    assert!(home.is_clean());
}
