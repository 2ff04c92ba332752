//! The loop devices behind a hard disk limit.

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
