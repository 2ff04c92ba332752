//! `true` through Berth's Rust client, beside Docker's exec API on the same container, in one run.

#[allow(dead_code)]
#[path = "../support/mod.rs"]
mod support;

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use berth_client::{Command, Sandbox};
use bollard::{Docker, exec::StartExecResults, models::ExecConfig};
use futures_util::StreamExt;

use support::{Service, engine::container_of};

const TARGET: f64 = 15.0;
/// The two take turns, so that a busy spell on the machine falls on both.
const ROUNDS: usize = 20;
const BERTH_CALLS: usize = 100;
const DOCKER_CALLS: usize = 5;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let service = Service::with("[templates.default]\nwarm = 0").await;
    let sandbox = service.sandbox("default").await;
    let (docker, container) = (Docker::connect_with_defaults().unwrap(), container_of(&sandbox));
    let compare = async |command: Command, argv: &[&str]| {
        println!("{}", argv.join(" "));
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            time(&mut ours, BERTH_CALLS, async || through_berth(&sandbox, command.clone()).await).await;
            time(&mut theirs, DOCKER_CALLS, async || through_docker(&docker, &container, argv).await).await;
        }
        let (ours, theirs) = (report("berth", ours), report("docker exec", theirs));
        println!("  Berth is {:.1} times as fast", theirs.div_duration_f64(ours));
        theirs.div_duration_f64(ours)
    };
    let ratio = compare(Command::argv(["true"]), &["true"]).await;
    // Both sides then also pay for starting bash, which depends on the engine's storage driver.
    compare(Command::shell("true"), &["bash", "-c", "true"]).await;
    println!("The target for the first is {TARGET}");
    if ratio >= TARGET { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn through_berth(sandbox: &Sandbox, command: Command) {
    assert_eq!(sandbox.run(command).await.unwrap().exit_code(), Some(0));
}

/// The same user, and the three calls that it takes to learn the exit code.
async fn through_docker(docker: &Docker, container: &str, argv: &[&str]) {
    let config = ExecConfig {
        cmd: Some(argv.iter().map(ToString::to_string).collect()),
        user: Some("1000".into()),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        ..Default::default()
    };
    let id = docker.create_exec(container, config).await.unwrap().id;
    if let StartExecResults::Attached { output, .. } = docker.start_exec(&id, None).await.unwrap() {
        output.count().await;
    }
    assert_eq!(docker.inspect_exec(&id).await.unwrap().exit_code, Some(0));
}

async fn time(times: &mut Vec<Duration>, calls: usize, call: impl AsyncFn()) {
    for _ in 0..calls {
        let began = Instant::now();
        call().await;
        times.push(began.elapsed());
    }
}

/// Returns the median.
fn report(name: &str, mut times: Vec<Duration>) -> Duration {
    times.sort();
    let [median, p99] = [50, 99].map(|percent| times[times.len() * percent / 100]);
    println!("  {name:<12} median {median:>8.2?}   p99 {p99:>8.2?}   {} calls", times.len());
    median
}
