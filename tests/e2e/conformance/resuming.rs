//! Nothing runs twice and no output is lost, whatever is cut or restarted.

use berth_client::{Command, End, ErrorKind, Event, Output, OutputMode};
use sha2::{Digest, Sha256};
use tokio::io::AsyncReadExt;

use crate::support::{engine::*, proxy::Proxy, *};

const UNTIL_GO: &str = "touch begun; until [ -e go ]; do sleep 0.02; done";

#[tokio::test]
async fn a_dropped_reply_is_fetched_again_and_not_run_again() {
    let service = Service::start().await;
    let proxy = Proxy::to_service(service.address());
    let sandbox = service.client_at(&proxy.url).sandbox("ada").await.unwrap();
    // Only the reply holds these bytes.
    proxy.cut_at("reply-42");
    let result = run(&sandbox, "echo t >> tally; echo reply-$((6 * 7)) $(wc -l < tally)").await;
    assert!(proxy.has_cut());
    assert_eq!(result.text(), "reply-42 1\n");
    assert_eq!(sh(&sandbox, "cat tally").await, "t\n");
}

#[tokio::test]
async fn an_id_runs_once_and_only_for_its_own_command() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let command = || Command::shell("echo t >> tally; echo said; exit 3").id("once");
    for result in futures_util::future::join_all((0..10).map(|_| sandbox.run(command()))).await {
        assert_eq!(result.unwrap().text(), "said\n");
    }
    assert_fails(
        sandbox.run(Command::shell("true").id("once")).await,
        ErrorKind::IdReused,
        "different command",
    );

    // A restarted guest still knows the end, and admits that the output is gone.
    sandbox.stop().await.unwrap();
    let recalled = sandbox.run(command()).await.unwrap();
    assert_eq!((recalled.outcome.end, recalled.output), (End::Exited(3), vec![Output::Gap(5)]));
    assert_fails(
        sandbox.run(Command::shell("true").id("once")).await,
        ErrorKind::IdReused,
        "different command",
    );
    assert_eq!(sh(&sandbox, "cat tally").await, "t\n");
}

#[tokio::test]
async fn a_command_whose_container_dies_or_stops_is_lost_and_not_run_again() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let script = format!("echo t >> tally; {UNTIL_GO}");
    let (killed, ()) = tokio::join!(run(&sandbox, &script), async {
        until_exists(&sandbox, "begun").await;
        docker(&["kill", &container_of(&sandbox)]);
    });
    assert_eq!(killed.outcome.end, End::Lost);
    assert_eq!(sh(&sandbox, "cat tally; rm begun").await, "t\n");

    let script = format!("echo so far; {UNTIL_GO}");
    let (stopped, ()) = tokio::join!(run(&sandbox, &script), async {
        until_exists(&sandbox, "begun").await;
        sandbox.stop().await.unwrap();
    });
    assert_eq!((stopped.outcome.end, stopped.text().as_str()), (End::Lost, "so far\n"));
    assert_eq!(sandbox.info().await.unwrap().state.to_string(), "stopped");
}

#[tokio::test]
async fn a_command_outlives_its_link() {
    let service = Service::behind_proxy().await;
    let sandbox = service.sandbox("default").await;
    let script = format!("echo a; {UNTIL_GO}; exit 9");
    let (result, ()) = tokio::join!(run(&sandbox, &script), async {
        until_exists(&sandbox, "begun").await;
        service.engine().cut();
        sandbox.write("go", "").await.unwrap();
    });
    assert_eq!((result.text().as_str(), result.exit_code()), ("a\n", Some(9)));
    assert_has(&service.log(), "the link was cut");
    until("the old relay is gone", async || sh(&sandbox, "pgrep -fc 'guest lin[k]'").await == "1\n").await;
}

#[tokio::test]
async fn a_command_and_its_reader_outlive_the_service() {
    let mut service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let exec = service
        .command(&["exec", "default", "-c", &format!("echo a; {UNTIL_GO}; echo b; exit 9")])
        .spawn()
        .unwrap();
    until_exists(&sandbox, "begun").await;
    service.restart().await;
    sandbox.write("go", "").await.unwrap();
    let finished = cli::wait(exec).await;
    assert_eq!((finished.stdout.as_str(), finished.code), ("a\nb\n", 9));
}

/// So many megabytes of seeded bytes on stdout, then their hash on stderr.
const LONG_STREAM: &str = "
import hashlib, random, sys
generator, digest = random.Random(7), hashlib.sha256()
pool = generator.randbytes(2_000_000)
for _ in range(int(sys.argv[1])):
    start = generator.randrange(1_000_000)
    block = pool[start:start + 1_000_000]
    digest.update(block)
    sys.stdout.buffer.write(block)
sys.stdout.flush()
sys.stderr.write(digest.hexdigest())
";

#[tokio::test]
async fn seven_hundred_megabytes_arrive_exact_across_every_kind_of_cut() {
    let mut service = Service::behind_proxy().await;
    let sandbox = service.sandbox("small").await;
    let proxy = Proxy::to_service(service.address());
    let mut exec = service
        .command(&["exec", "small", "--", "python", "-c", LONG_STREAM, &host::bulk(700).to_string()])
        .env("BERTH_URL", &proxy.url)
        .spawn()
        .unwrap();
    let (mut stdout, mut block, mut digest) =
        (exec.stdout.take().unwrap(), vec![0; 1_000_000], Sha256::new());
    for megabytes in 0..host::bulk(700) {
        match [100, 250, 400, 650].iter().position(|&at| host::bulk(at) == megabytes) {
            Some(0) => proxy.cut(),
            Some(1) => service.engine().cut(),
            Some(2) => service.restart().await,
            Some(_) => {
                let peaks = [exec.id().unwrap(), service.pid()].map(peak_mib_of);
                assert!(peaks[0] < 96 && peaks[1] < 128, "{peaks:?}");
            }
            None => {}
        }
        tokio::time::timeout(PATIENCE, stdout.read_exact(&mut block)).await.unwrap().unwrap();
        digest.update(&block);
    }
    assert_eq!(stdout.read(&mut block).await.unwrap(), 0);
    let finished = cli::wait(exec).await;
    assert_eq!((finished.code, finished.stderr), (0, hex::encode(digest.finalize())));
    assert!(peak_mib(&sh(&sandbox, "cat /proc/1/status").await) < 32);
}

#[tokio::test]
async fn a_reader_is_told_when_the_sandbox_is_destroyed_under_it() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let mut events =
        sandbox.start(Command::shell("echo a; sleep 500"), OutputMode::Streamed).await.unwrap().events(0);
    assert!(matches!(events.next().await.unwrap(), Event::Output(_)));
    sandbox.destroy().await.unwrap();
    assert_fails(events.next().await, ErrorKind::SandboxStopped, "destroyed");
}
