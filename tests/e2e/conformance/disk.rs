//! The disk limit, hard and watched.

use berth_client::{Acquire, Command, DiskLimit, ErrorKind, NoticeKind, OutputMode, RunResult, Sandbox};

use crate::support::{engine::*, *};

const MIB: u64 = 1 << 20;
const NEEDS_ROOT: &str = "the hard disk limit needs root on Docker's host; run the tests as root";

fn config(policy: &str, disk: &str) -> String {
    format!("disk_limit = \"{policy}\"\n[templates.default]\ndisk = \"{disk}\"\n")
}

#[track_caller]
fn assert_notice(result: &RunResult) {
    let notice = result.outcome.notices.iter().find(|notice| notice.kind == NoticeKind::DiskLimit);
    assert_has(&notice.unwrap_or_else(|| panic!("{:?} {}", result.outcome, result.text())).message, "64 MiB");
}

async fn fills_up_and_can_delete(service: &Service, kind: DiskLimit) -> Sandbox {
    let sandbox = service.sandbox("default").await;
    assert_eq!(sandbox.info().await.unwrap().disk_limit, kind, "{NEEDS_ROOT}");
    assert_has(&service.berth(&["doctor", "--quick"]).await.ok(), &format!("its disk limit is {kind}"));
    sandbox.write("old", "whole").await.unwrap();
    assert_notice(&run(&sandbox, "head -c 2G /dev/zero > one").await);
    let size = sandbox.stat("one").await.unwrap().size;
    assert!((62 * MIB..=66 * MIB).contains(&size), "{size}");
    sandbox.delete("one").await.unwrap();

    // Bounded, in case the limit fails: 2,000 MiB in files of 1 MiB, spread over the durable folders.
    let many = "mkdir -p ~/d; for n in $(seq 1000); do for d in ~/d /large_tool_results; do head -c 1M /dev/zero > $d/$n || exit; done; done";
    let filled = run(&sandbox, many).await;
    assert_ne!(filled.exit_code(), Some(0));
    assert_notice(&filled);
    assert!(sandbox.usage().await.unwrap().disk_bytes >= 62 * MIB);
    assert_fails(sandbox.write("old", vec![b'x'; 2 << 20]).await, ErrorKind::DiskFull, "disk limit");
    assert_fails(sandbox.upload("old", None, &[0; 2 << 20][..]).await, ErrorKind::DiskFull, "disk limit");
    sandbox.stop().await.unwrap();
    assert_eq!(sh(&sandbox, "cat old; rm -r ~/d /large_tool_results/*").await, "whole");
    sandbox.write("old", vec![b'x'; 2 << 20]).await.unwrap();
    assert!(sandbox.usage().await.unwrap().disk_bytes < 4 * MIB);
    sandbox
}

#[tokio::test]
async fn a_watched_limit_stops_growth() {
    fills_up_and_can_delete(&Service::with(&config("watched", "64MiB")).await, DiskLimit::Watched).await;
}

#[tokio::test]
async fn a_watched_limit_counts_open_files_that_have_no_name() {
    let service = Service::with(&config("watched", "64MiB")).await;
    let sandbox = service.sandbox("default").await;
    let hold = "exec 3> f; rm f; head -c 30M /dev/zero >&3; touch held; sleep 500";
    sandbox.start(Command::shell(hold), OutputMode::Detached).await.unwrap();
    until_exists(&sandbox, "held").await;
    let used = sandbox.usage().await.unwrap().disk_bytes;
    assert!((30 * MIB..32 * MIB).contains(&used), "{used}");
}

#[tokio::test]
async fn a_hard_limit_cannot_be_passed_in_any_way_or_is_refused() {
    if host::disk_limit() == DiskLimit::Watched {
        let service = Service::prepare(&config("hard", "64MiB"));
        return cli::finish(&mut service.serve_command())
            .await
            .assert_fails(1, &["hard disk limits; for those"]);
    }
    let service = Service::with(&config("auto", "64MiB")).await;
    let sandbox = fills_up_and_can_delete(&service, DiskLimit::Hard).await;
    for attempt in [
        // gVisor cannot reserve blocks past a file's end.
        if host::is_gvisor() { "fallocate -l 100M f" } else { "touch f; fallocate -n -l 100M f" },
        "exec 3> f; rm f; head -c 100M /dev/zero >&3",
        "python -c \"[open(f'/conversation_history/{n}', 'w').close() for n in range(50000)]\"",
    ] {
        assert_has(&run(&sandbox, attempt).await.text(), "No space left");
        sh(&sandbox, "rm -f f; find /conversation_history -type f -delete").await;
    }
}

#[tokio::test]
async fn a_write_is_refused_before_the_first_measurement_and_right_after_a_command() {
    let service = Service::with(&config("watched", "16MiB")).await;
    let sandbox = service.sandbox("default").await;
    // So many names take a while to measure, and little room.
    let names = "import os; open('0', 'w'); [os.link('0', str(n)) for n in range(1, COUNT)]";
    let names = names.replace("COUNT", &host::bulk(60_000).to_string());
    sh(&sandbox, &format!("python -c \"{names}\"; ln -s /workspace /tmp/link")).await;
    // This goes far over, because what other tests free on the same disk hides growth for a while.
    run(&sandbox, "for n in $(seq 20); do fallocate -l 15M big$n & done; wait").await;
    for path in ["more", "/tmp/link/more", "/tmp/more"] {
        assert_fails(sandbox.write(path, "x").await, ErrorKind::DiskFull, "16 MiB");
    }
    for _ in 0..3 {
        sandbox.stop().await.unwrap();
        assert_fails(sandbox.write("more", "x").await, ErrorKind::DiskFull, "16 MiB");
    }
}

#[tokio::test]
async fn an_images_volume_and_a_writable_root_do_not_escape_the_limit() {
    let image = OwnImage::new(&["VOLUME /open"]);
    let template = |name, root| {
        format!("[templates.{name}]\nimage = \"{}\"\ndisk = \"64MiB\"\nroot = {root}\n", image.name)
    };
    let templates = template("plain", false) + &template("root", true);
    let service = Service::with(&format!("disk_limit = 'watched'\n{templates}")).await;
    let plain = service.sandbox("plain").await;
    assert_has(&run(&plain, "ls /open; touch /open/f").await.text(), "kept\ntouch: /open/f: Read-only");
    plain.destroy().await.unwrap();
    service.until_nothing_is_left().await;

    for folder in ["/open", "/bin"] {
        let root = service.client().acquire(Acquire::new(folder).template("root")).await.unwrap();
        assert!(root.usage().await.unwrap().disk_bytes < MIB);
        assert_notice(
            &run(
                &root,
                &format!("for n in $(seq 2000); do head -c 1048576 /dev/zero > {folder}/fill$n; done"),
            )
            .await,
        );
        sh(&root, &format!("rm {folder}/fill*")).await;
        assert!(root.usage().await.unwrap().disk_bytes < MIB);
    }
}
