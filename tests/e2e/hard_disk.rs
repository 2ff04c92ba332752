//! The disks and loop devices behind a hard disk limit.

use berth_client::{DiskLimit, ErrorKind};

use crate::support::{engine::*, *};

const NEEDS_ROOT: &str = "the hard disk limit needs root on Docker's host; run the tests as root";

fn config(policy: &str, disk: &str) -> String {
    format!("disk_limit = \"{policy}\"\n[templates.default]\ndisk = \"{disk}\"\n")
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

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_sandbox_goes_on_writing_if_the_service_is_killed_during_a_freeze() {
    let mut service = Service::with(&config("auto", "256MiB")).await;
    let sandbox = service.sandbox("default").await;
    let mount = inspect(&format!("berth-{}-disk", sandbox.id()))["Mountpoint"].take();
    // A disk that is being written cannot be copied without a freeze.
    sh(&sandbox, "while :; do head -c 20M /dev/zero > busy; done >/dev/null 2>&1 &").await;
    let copied = sandbox.clone();
    let copying = tokio::spawn(async move { while copied.snapshot("").await.is_ok() {} });
    while service.count_in_pool("frozen") == 0 {
        assert!(!copying.is_finished(), "no copy froze the disk");
        std::thread::yield_now();
    }
    service.kill();
    copying.abort();
    let probe = std::path::Path::new(mount.as_str().unwrap()).join("probe");
    let writing = std::thread::spawn(move || std::fs::write(probe, "plum").unwrap());
    until("the disk takes a write", async || writing.is_finished()).await;
    writing.join().unwrap();
    service.launch().await;
}

#[tokio::test]
async fn a_disk_that_a_killed_service_left_frozen_is_thawed() {
    let mut service = Service::with(&config("auto", "32MiB")).await;
    let sandbox = service.sandbox("default").await;
    // This is how a copy leaves things at its worst moment.
    std::fs::write(service.in_pool(&format!("frozen/{}", sandbox.id())), "").unwrap();
    let mount = inspect(&format!("berth-{}-disk", sandbox.id()))["Mountpoint"].take();
    service.kill();
    assert!(
        std::process::Command::new("fsfreeze")
            .args(["--freeze", mount.as_str().unwrap()])
            .status()
            .unwrap()
            .success()
    );
    service.launch().await;
    assert_eq!(sh(&sandbox, "echo plum > f; sync f; cat f").await, "plum\n");
    assert_eq!(service.count_in_pool("frozen"), 0);
}
