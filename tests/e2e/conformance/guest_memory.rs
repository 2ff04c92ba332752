//! Calls take a bounded part of a sandbox's memory, so its commands are not killed for them.

use berth_client::{Command, End, ErrorKind, OutputMode, Process, Sandbox};
use futures_util::future::{join_all, try_join_all};

use crate::support::*;

/// Holds 70 MiB of the small template's 128 until the file `done` exists.
async fn start_job(sandbox: &Sandbox) -> Process {
    let job = "import os, time\nheld = b'x' * (70 << 20)\nopen('ready', 'w')\n\
        while not os.path.exists('done'): time.sleep(0.05)";
    let job = sandbox.start(Command::argv(["python", "-c", job]), OutputMode::Detached).await.unwrap();
    until_exists(sandbox, "ready").await;
    job
}

async fn assert_survives(sandbox: &Sandbox, job: Process) {
    sh(sandbox, "touch done").await;
    assert_eq!(job.wait().await.unwrap().end, End::Exited(0));
}

#[tokio::test]
async fn downloads_that_nobody_reads_are_refused_before_they_fill_the_memory() {
    let service = Service::start().await;
    let sandbox = service.sandbox("small").await;
    sh(&sandbox, "head -c 20M /dev/urandom > big").await;
    let job = start_job(&sandbox).await;

    let (files, trees) = tokio::join!(
        join_all((0..450).map(|_| sandbox.download("big"))),
        join_all((0..50).map(|_| sandbox.download_tree("")))
    );
    let refusals = files.iter().filter_map(|file| file.as_ref().err());
    let busy: Vec<_> = refusals.filter(|refusal| refusal.kind() == ErrorKind::SandboxBusy).collect();
    assert_has(&busy[0].to_string(), "`memory`");
    // Other kinds of call have memory of their own.
    sandbox.write("other", vec![b'x'; 2 << 20]).await.unwrap();
    sandbox.snapshot("").await.unwrap();
    assert_survives(&sandbox, job).await;

    drop((files, trees));
    until("there is room again", async || sandbox.download("other").await.is_ok()).await;
}

#[tokio::test]
async fn a_crowd_of_calls_that_make_progress_waits_its_turn() {
    let service = Service::start().await;
    let sandbox = service.sandbox("small").await;
    let flood = Command::shell("head -c 1M /dev/zero | tee big").id("flood");
    sandbox.run(flood.clone()).await.unwrap();
    let job = start_job(&sandbox).await;

    let copy = async |index: usize| {
        let name = format!("small/{index}");
        sandbox.upload(&name, None, name.as_bytes()).await?;
        assert_eq!(sandbox.download(&name).await?.bytes().await?, name.as_bytes());
        assert_eq!(sandbox.download("big").await?.bytes().await?.len(), 1 << 20);
        sandbox.run(flood.clone()).await
    };
    try_join_all((0..60).map(copy)).await.unwrap();
    assert_survives(&sandbox, job).await;
}

#[tokio::test]
async fn connections_that_a_program_does_not_read_are_reset_before_they_fill_the_memory() {
    let service = Service::with("[templates.default]\nmemory = '128MiB'").await;
    let sandbox = service.sandbox("default").await;
    let deaf = "import socket, time\nserver = socket.create_server(('', 8000))\nopen('listens', 'w')\ntime.sleep(600)";
    sandbox.start(Command::argv(["python", "-c", deaf]), OutputMode::Detached).await.unwrap();
    until_exists(&sandbox, "listens").await;
    let flood = async || {
        let endless = tokio::io::join(tokio::io::repeat(0), tokio::io::sink());
        sandbox.connect(8000).await.unwrap().carry(endless).await
    };
    // There is room for 16 to stall.
    let floods = futures_util::future::select_all((0..17).map(|_| Box::pin(flood())));
    let (reset, ..) = tokio::time::timeout(PATIENCE, floods).await.expect("none was reset");
    assert_fails(reset, ErrorKind::SandboxBusy, "have not read");
    sh(&sandbox, "true").await;
}
