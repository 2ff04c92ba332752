//! What depends most on the engine and the runtime: isolation, pausing, and containers that remove themselves.

use berth_client::{Command, End, OutputMode, SandboxState};

use crate::support::{cli::*, engine::*, *};

#[tokio::test]
async fn the_isolation_that_is_shown_is_the_one_that_the_sandbox_has() {
    let service = Service::start().await;
    let sandbox = service.sandbox("busybox").await;
    let hosts = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    assert_eq!(sh(&sandbox, "uname -r").await != hosts, host::is_gvisor());
    sandbox.stop().await.unwrap();
    assert_eq!(sandbox.info().await.unwrap().isolation, host::isolation());
    assert_eq!(service.client().templates().await.unwrap()[0].isolation, host::isolation());
    assert_has(&service.berth(&["ls"]).await.ok(), &format!(" {} ", host::isolation()));
}

#[tokio::test]
async fn a_paused_sandbox_wakes_with_its_processes_and_can_be_stopped() {
    let service =
        Service::with(&format!("[templates.default]\nimage = '{BUSYBOX}'\npause_after = '1s'")).await;
    let sandbox = service.sandbox("default").await;
    sh(&sandbox, "echo kept > f; sleep 500 & echo $! > pid").await;
    until_state(&sandbox, SandboxState::Paused).await;
    sh(&sandbox, "kill -0 $(cat pid)").await;
    until("it is frozen", async || inspect(&container_of(&sandbox))["State"]["Paused"] == true).await;
    sandbox.stop().await.unwrap();
    assert_eq!(inspect(&container_of(&sandbox))["State"]["Running"], false);
    assert_has(&sh(&sandbox, "cat f").await, "kept");
}

#[tokio::test]
async fn files_outlive_a_killed_and_a_removed_container_and_nothing_outlives_the_sandbox() {
    let mut service = Service::start().await;
    let sandbox = service.sandbox("busybox").await;
    sandbox.write("f", "kept").await.unwrap();
    let cut = sandbox.start(Command::argv(["sleep", "500"]), OutputMode::Detached).await.unwrap();
    docker(&["kill", &container_of(&sandbox)]);
    assert_eq!(cut.wait().await.unwrap().end, End::Lost);
    docker(&["rm", "--force", &container_of(&sandbox)]);
    assert_eq!(sh(&sandbox, "cat f").await, "kept");
    sandbox.destroy().await.unwrap();
    service.assert_leaves_nothing().await;
}

#[tokio::test]
async fn no_folder_in_memory_is_without_a_limit() {
    let service = Service::start().await;
    let sandbox = service.sandbox("small").await;
    let fill = "for folder in /var/tmp /run /dev; do head -c 100M /dev/zero > $folder/f && echo $folder; done 2>&-; :";
    assert_eq!(sh(&sandbox, fill).await, "");
}

#[tokio::test]
async fn berth_run_works_with_no_service_and_leaves_nothing() {
    let home = Service::prepare("");
    let args = ["run", "--image", BUSYBOX, "--get", "out", "-c", "id -u > out; ls -A"];
    let mut run = berth_in(home.folder(), &args);
    // Podman copies what the image has in /workspace to a volume that has no name.
    let listing = if host::is_podman() { "from-the-image\nout\n" } else { "out\n" };
    assert_eq!(finish(run.env("BERTH_CONFIG", "berth.toml")).await.ok(), listing);
    assert_eq!(std::fs::read_to_string(home.path("out")).unwrap(), "1000\n");
    assert_eq!((home.made.containers(), home.made.volumes()), (vec![], vec![]));
}
