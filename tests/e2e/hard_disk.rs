//! The disks and loop devices behind a hard disk limit.

use berth_client::{Command, DiskLimit, ErrorKind, OutputMode};

use crate::support::{engine::*, small_disk::SmallDisk, *};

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

#[tokio::test]
async fn new_work_is_refused_before_the_hosts_disk_is_full() {
    let template = "[templates.default]\nimage = 'berth-test-busybox'\ndisk = '1GiB'";
    let mut service = Service::prepare(&format!("disks = 'disks'\n{template}"));
    let disk = SmallDisk::mount(&service.path("disks"), 256);
    service.launch().await;
    let (ada, bob) =
        (service.client().sandbox("ada").await.unwrap(), service.client().sandbox("bob").await.unwrap());
    bob.write("kept", "kept").await.unwrap();

    let mut count = 0;
    let refusal = loop {
        count += 1;
        let write = format!("dd if=/dev/zero of=f{count} bs=1M count=4 conv=fsync; sleep 0.1");
        match ada.run(Command::argv(["sh", "-ec", &write])).await {
            Ok(result) => assert_eq!(result.exit_code(), Some(0), "{}", result.text()),
            refused => break refused,
        }
    };
    assert_fails(refusal, ErrorKind::HostFull, "in reserve; delete files");
    assert!(disk.free_bytes() > 8 << 20);
    assert_fails(bob.write("more", "x").await, ErrorKind::HostFull, "`disks`");
    assert_fails(bob.fork("copy").await, ErrorKind::HostFull, "");
    assert_fails(service.client().sandbox("carol").await, ErrorKind::HostFull, "");
    assert_eq!(bob.download("kept").await.unwrap().bytes().await.unwrap(), b"kept");

    ada.delete("f1").await.unwrap();
    ada.destroy().await.unwrap();
    until("there is room again", async || {
        bob.snapshot("").await.is_ok() && bob.write("more", "x").await.is_ok()
    })
    .await;
}

#[tokio::test]
async fn a_running_command_runs_out_of_room_before_the_host_does() {
    let template = "[templates.default]\nimage = 'berth-test-busybox'\ndisk = '1GiB'";
    let mut service = Service::prepare(&format!("disks = 'disks'\n{template}"));
    let disk = SmallDisk::mount(&service.path("disks"), 256);
    service.launch().await;
    let ada = service.client().sandbox("ada").await.unwrap();

    let fill = "until [ $(stat -f -c %a .) -lt 100000 ]; do sleep 0.1; done; dd if=/dev/zero of=big bs=1M; sync big && exit 7";
    let result = run(&ada, fill).await;
    assert_has(&result.text(), "No space left on device");
    assert_eq!(result.exit_code(), Some(7), "what was accepted must reach the disk: {}", result.text());
    assert_told(&result, berth_client::NoticeKind::DiskLimit, "The host's disk is nearly full");
    assert!(disk.free_bytes() > 1 << 20);

    ada.delete("big").await.unwrap();
    let write = || Command::shell("dd if=/dev/zero of=big bs=1M count=60 conv=fsync");
    until("there is room again", async || {
        ada.run(write()).await.is_ok_and(|result| result.exit_code() == Some(0))
    })
    .await;
}

#[tokio::test]
async fn a_command_that_overwrites_shared_blocks_is_killed_before_the_host_is_full() {
    let template = "[templates.default]\nimage = 'berth-test-busybox'\ndisk = '1GiB'";
    let mut service = Service::prepare(&format!("disks = 'disks'\n{template}"));
    let disk = SmallDisk::mount(&service.path("disks"), 512);
    service.launch().await;
    let ada = service.client().sandbox("ada").await.unwrap();
    sh(&ada, "dd if=/dev/zero of=big bs=1M count=250 conv=fsync").await;
    let bob = ada.fork("bob").await.unwrap();
    let bystander = ada.start(Command::shell("sleep 600"), OutputMode::Detached).await.unwrap();

    // So small a disk has a small reserve, so the last of it is written slowly.
    let quick = (disk.free_bytes() >> 20) - 50;
    let overwrite = format!(
        "n=0; while yes | head -c 1048576 | dd of=big bs=1M seek=$n conv=notrunc 2>/dev/null; do \
         n=$((n + 1)); echo $n; [ $n -lt {quick} ] || sleep 0.1; [ $n -lt 250 ] || exit; done"
    );
    let result = run(&bob, &overwrite).await;
    assert_told(&result, berth_client::NoticeKind::DiskLimit, "The host's disk is nearly full");
    let written: u64 = result.text().lines().last().unwrap().parse().unwrap();
    assert!((quick..250).contains(&written), "{written}");
    assert_eq!(bystander.cancel().await.unwrap().end, berth_client::End::Cancelled);
    bob.stop().await.unwrap();
    assert!(disk.free_bytes() > 0);

    ada.destroy().await.unwrap();
    let count = format!("head -c {} big | grep -c y", written << 20);
    until("there is room again", async || bob.run(Command::shell("true")).await.is_ok()).await;
    assert_eq!(sh(&bob, &count).await, format!("{}\n", written << 19));
}
