//! Sandboxes with disks of their own, on a host whose disk fills up. `scripts/test-gvisor` runs these too.

use berth_client::{Command, End, ErrorKind, NoticeKind, OutputMode, Sandbox};

use crate::support::{engine::*, small_disk::SmallDisk, *};

async fn on_small_host(mebibytes: u64) -> (Service, SmallDisk) {
    let template = "[templates.default]\nimage = 'berth-test-busybox'\ndisk = '1GiB'";
    let mut service = Service::prepare(&format!("disks = 'disks'\n{template}"));
    let disk = SmallDisk::mount(&service.path("disks"), mebibytes);
    service.launch().await;
    (service, disk)
}

/// Returns a script that overwrites the file `big`, and prints its count of mebibytes as it goes. So small a disk
/// has a small reserve, so the script slows down near the end of the room, at the count that is also returned.
fn overwrite_big(mebibytes: u64, disk: &SmallDisk) -> (String, u64) {
    let quick = (disk.free_bytes() >> 20).saturating_sub(80);
    let script = format!(
        "n=0; while yes | head -c 1048576 | dd of=big bs=1M seek=$n conv=notrunc 2>/dev/null; do \
         n=$((n + 1)); echo $n; [ $n -lt {quick} ] || sleep 0.1; [ $n -lt {mebibytes} ] || exit 0; done"
    );
    (script, quick)
}

async fn assert_overwritten(sandbox: &Sandbox, mebibytes: u64) {
    let digest = format!("head -c {} | md5sum", mebibytes << 20);
    let found = sh(sandbox, &format!("< big {digest}")).await;
    assert_eq!(found, sh(sandbox, &format!("yes | {digest}")).await);
}

#[tokio::test]
async fn new_work_is_refused_before_the_hosts_disk_is_full() {
    let (service, disk) = on_small_host(256).await;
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
    let (service, disk) = on_small_host(256).await;
    let ada = service.client().sandbox("ada").await.unwrap();

    let fill = "until [ $(stat -f -c %a .) -lt 100000 ]; do sleep 0.1; done; dd if=/dev/zero of=big bs=1M; sync big && exit 7";
    let result = run(&ada, fill).await;
    assert_has(&result.text(), "No space left on device");
    assert_eq!(result.exit_code(), Some(7), "what was accepted must reach the disk: {}", result.text());
    assert_told(&result, NoticeKind::DiskLimit, "The host's disk is nearly full");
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
    let (service, disk) = on_small_host(512).await;
    let ada = service.client().sandbox("ada").await.unwrap();
    sh(&ada, "dd if=/dev/zero of=big bs=1M count=250 conv=fsync").await;
    let bob = ada.fork("bob").await.unwrap();
    let bystander = ada.start(Command::shell("sleep 600"), OutputMode::Detached).await.unwrap();

    let (overwrite, quick) = overwrite_big(250, &disk);
    let result = run(&bob, &overwrite).await;
    assert_told(&result, NoticeKind::DiskLimit, "The host's disk is nearly full");
    let written: u64 = result.text().lines().last().unwrap().parse().unwrap();
    assert!((quick..250).contains(&written), "{written}");
    assert_eq!(bystander.cancel().await.unwrap().end, End::Cancelled);
    bob.stop().await.unwrap();
    assert!(disk.free_bytes() > 20 << 20, "quick overwrites must be stopped with a margin");

    ada.destroy().await.unwrap();
    until("there is room again", async || bob.run(Command::shell("true")).await.is_ok()).await;
    assert_overwritten(&bob, written).await;
}

#[tokio::test]
async fn commands_wait_for_the_service_if_the_host_fills_while_it_is_down() {
    let (mut service, disk) = on_small_host(320).await;
    let ada = service.client().sandbox("ada").await.unwrap();
    sh(&ada, "dd if=/dev/zero of=big bs=1M count=80 conv=fsync").await;
    let bob = ada.fork("bob").await.unwrap();
    let filler = vec![1; disk.free_bytes() as usize - (70 << 20)];
    std::fs::write(service.path("disks/filler"), filler).unwrap();

    let (overwrite, _) = overwrite_big(80, &disk);
    let script = format!("echo $$ > /tmp/pid; until [ -e /tmp/go ]; do sleep 0.1; done; {overwrite}");
    let writer = bob.start(Command::shell(script), OutputMode::Detached).await.unwrap();
    sh(&bob, "until [ -s /tmp/pid ]; do sleep 0.1; done").await;
    service.kill();
    let inside = |script| docker(&["exec", "--user=1000", &container_of(&bob), "sh", "-c", script]);
    inside("touch /tmp/go");
    until("it is paused", async || inside("cat /proc/$(cat /tmp/pid)/status").contains("(stopped)")).await;
    assert!(disk.free_bytes() > 1 << 20);

    disk.free();
    service.launch().await;
    let outcome = writer.wait().await.unwrap();
    assert_eq!(outcome.end, End::Exited(0));
    assert_has(&outcome.notices[0].message, "paused for a time, since the service was down");
    bob.stop().await.unwrap();
    assert_overwritten(&bob, 80).await;
}
