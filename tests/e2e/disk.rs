//! The disk limit, hard and watched.

use berth_client::{Acquire, DiskLimit, ErrorKind, NoticeKind, RunResult, Sandbox};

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
    assert_has(&service.berth(&["doctor"]).await.ok(), &format!("its disk limit is {kind}"));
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
async fn a_hard_limit_cannot_be_passed_in_any_way() {
    let service = Service::with(&config("auto", "64MiB")).await;
    let sandbox = fills_up_and_can_delete(&service, DiskLimit::Hard).await;
    for attempt in [
        "touch f; fallocate -n -l 100M f",
        "exec 3> f; rm f; head -c 100M /dev/zero >&3",
        "python -c \"[open(f'/conversation_history/{n}', 'w').close() for n in range(50000)]\"",
    ] {
        assert_has(&run(&sandbox, attempt).await.text(), "No space left");
        sh(&sandbox, "rm -f f; find /conversation_history -type f -delete").await;
    }
}

#[tokio::test]
async fn a_disk_outlives_its_device_and_grows_with_its_template() {
    let mut service = Service::with(&config("auto", "32MiB")).await;
    let [ada, bob] =
        [service.client().sandbox("ada").await.unwrap(), service.client().sandbox("bob").await.unwrap()];
    for sandbox in [&ada, &bob] {
        assert_eq!(loop_devices(sandbox.id()), 1, "{NEEDS_ROOT}");
        sandbox.write("name", sandbox.key().to_owned()).await.unwrap();
    }
    // What a reboot leaves: no service, no container running, and device numbers free for anyone.
    service.kill();
    docker(&["kill", &container_of(&ada), &container_of(&bob)]);
    until("the devices are gone", async || loop_devices(ada.id()) + loop_devices(bob.id()) == 0).await;
    service.configure(&config("watched", "300MiB"));
    service.launch().await;
    for sandbox in [&bob, &ada] {
        assert_eq!(sh(sandbox, "cat name; fallocate -l 290M big").await, sandbox.key());
        assert_eq!(sandbox.info().await.unwrap().disk_limit, DiskLimit::Hard);
    }

    ada.stop().await.unwrap();
    service.configure(&config("auto", "32MiB"));
    service.restart().await;
    assert_fails(ada.write("more", "x").await, ErrorKind::DiskFull, "32 MiB");
    assert_eq!(ada.info().await.unwrap().disk_limit, DiskLimit::Watched);
    for sandbox in [&ada, &bob] {
        sandbox.destroy().await.unwrap();
        until("its device is gone", async || loop_devices(sandbox.id()) == 0).await;
    }
}

#[tokio::test]
async fn a_write_is_refused_before_the_first_measurement_and_right_after_a_command() {
    let service = Service::with(&config("watched", "16MiB")).await;
    let sandbox = service.sandbox("default").await;
    // So many names take a while to measure, and little room.
    let names = "import os; open('0', 'w'); [os.link('0', str(n)) for n in range(1, 60000)]";
    sh(&sandbox, &format!("python -c \"{names}\"; ln -s /workspace /tmp/link")).await;
    run(&sandbox, "fallocate -l 9M a & fallocate -l 9M b; wait").await;
    for path in ["more", "/tmp/link/more"] {
        assert_fails(sandbox.write(path, "x").await, ErrorKind::DiskFull, "16 MiB");
    }
    sandbox.write("/tmp/fine", "x").await.unwrap();
    for _ in 0..3 {
        sandbox.stop().await.unwrap();
        assert_fails(sandbox.write("more", "x").await, ErrorKind::DiskFull, "16 MiB");
    }
}

#[tokio::test]
async fn a_crash_between_attaching_and_mounting_leaves_no_device() {
    let mut service = Service::behind_proxy().await;
    let sandbox = service.sandbox("busybox").await;
    sandbox.stop().await.unwrap();
    until("its device is gone", async || loop_devices(sandbox.id()) == 0).await;
    service.engine().hold_at("/start ");
    tokio::select! {
        _ = sandbox.ls("") => panic!("it started"),
        () = until("the start is held", async || service.engine().has_cut()) => {}
    }
    assert_eq!(loop_devices(sandbox.id()), 1, "{NEEDS_ROOT}");
    service.kill();
    until("the device is gone", async || loop_devices(sandbox.id()) == 0).await;
    service.launch().await;
    sh(&sandbox, "true").await;
}

#[tokio::test]
async fn an_images_volume_and_a_writable_root_do_not_escape_the_limit() {
    let image = OwnImage::new(&["VOLUME /open"]);
    let template = |name, root| {
        format!("[templates.{name}]\nimage = \"{}\"\ndisk = \"64MiB\"\nroot = {root}\n", image.name)
    };
    let service = Service::with(&(template("plain", false) + &template("root", true))).await;
    let plain = service.sandbox("plain").await;
    assert_has(&run(&plain, "ls /open; touch /open/f").await.text(), "kept\ntouch: /open/f: Read-only");
    plain.destroy().await.unwrap();
    service.until_nothing_is_left().await;

    for folder in ["/open", "/bin"] {
        let root = service.client().acquire(Acquire::new(folder).template("root")).await.unwrap();
        assert_eq!(root.info().await.unwrap().disk_limit, DiskLimit::Watched);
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
