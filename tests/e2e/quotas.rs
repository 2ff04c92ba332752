//! Quotas and the host's capacity, under races.

use std::time::{Duration, Instant};

use berth_client::{
    Acquire, Cause, Client, Command, ErrorKind, OutputMode, QuotaChange, QuotaField, SandboxState,
};
use futures_util::future::join_all;

use crate::support::*;

const SMALL: &str =
    "[templates.default]\nimage = \"berth-test-busybox\"\nmemory = \"64MiB\"\ncpus = 0.1\ndisk = \"64MiB\"\n";

async fn limit(service: &Service, tenant: &str, field: QuotaField, amount: f64) -> Client {
    service.client().set_quota(tenant, QuotaChange::new().limit(field, amount)).await.unwrap();
    service.tenant(tenant).await
}

#[tokio::test]
async fn racing_acquires_get_exactly_the_quota() {
    let service = Service::with(&format!("[capacity]\nevict_after = \"never\"\n{SMALL}")).await;
    let quotas = [
        ("count", QuotaField::Sandboxes, 3.0),
        ("memory", QuotaField::MemoryBytes, (200 << 20) as f64),
        ("cpu", QuotaField::Cpus, 0.3),
    ];
    for (round, (tenant, field, amount)) in quotas.into_iter().enumerate() {
        let client = limit(&service, tenant, field, amount).await;
        let made = admitted(
            join_all((0..12).map(|n| client.sandbox(format!("k{n}")))).await,
            ErrorKind::QuotaExceeded,
        );
        assert_eq!((made.len(), service.made.running().len()), (3, 3 * (round + 1)), "{tenant}");

        made[0].stop().await.unwrap();
        if field == QuotaField::Sandboxes {
            let refusal = client.sandbox("next").await.unwrap_err();
            assert_eq!((refusal.kind(), refusal.retry_after()), (ErrorKind::QuotaExceeded, None));
            made[0].destroy().await.unwrap();
            client.sandbox("next").await.unwrap();
        } else {
            client.sandbox("next").await.unwrap();
            assert!(made[0].ls("").await.unwrap_err().retry_after().is_some());
        }
    }
}

#[tokio::test]
async fn commands_count_until_they_end_even_across_a_hang_up_and_a_restart() {
    let mut service = Service::with(&format!("[quota]\ncommands = 3\n{SMALL}")).await;
    let client = service.client();
    let sandbox = client.sandbox("ada").await.unwrap();
    tokio::select! {
        _ = sandbox.run(Command::shell("touch begun; sleep 600").id("hung-up")) => panic!("it ended"),
        () = until_exists(&sandbox, "begun") => {}
    }
    let start = |n| sandbox.start(Command::shell("sleep 600").id(format!("p{n}")), OutputMode::Detached);
    let running = admitted(join_all((0..10).map(start)).await, ErrorKind::QuotaExceeded);
    assert_eq!(running.len(), 2);

    service.restart().await;
    assert_fails(sandbox.run(Command::shell("true")).await, ErrorKind::QuotaExceeded, "3 commands");
    sandbox.start(Command::shell("sleep 600").id(running[0].id()), OutputMode::Detached).await.unwrap();
    sh(&service.tenant("other").await.sandbox("bob").await.unwrap(), "true").await;
    running[0].cancel().await.unwrap();
    until("one has ended", async || client.usage().await.unwrap().commands == 2).await;
    for _ in 0..50 {
        sh(&sandbox, "true").await;
    }
    sandbox.stop().await.unwrap();
    until("none is left", async || client.usage().await.unwrap().commands == 0).await;
}

#[tokio::test]
async fn racing_snapshots_stay_within_the_quota() {
    let service = Service::with(SMALL).await;
    let client = limit(&service, "acme", QuotaField::SnapshotBytes, (10 << 20) as f64).await;
    let sandbox = client.sandbox("ada").await.unwrap();
    // Only content that is new to the tenant counts.
    let import = async |seed| {
        let mut archive = tar::Builder::new(Vec::new());
        let mut header = tar::Header::new_gnu();
        header.set_size(3 << 20);
        archive.append_data(&mut header, "f", &Seeded(seed).bytes(3 << 20)[..]).unwrap();
        client.import_snapshot("", "", &archive.into_inner().unwrap()[..]).await
    };
    let mut saved = admitted(join_all((0..6).map(import)).await, ErrorKind::QuotaExceeded);
    // Half-written ones count too, so the race may leave room, all of which must then be usable.
    while saved.len() < 3 {
        saved.push(import(10 + saved.len() as u64).await.unwrap());
    }
    sandbox.write("f", Seeded(20).bytes(3 << 20)).await.unwrap();
    assert_fails(sandbox.snapshot("").await, ErrorKind::QuotaExceeded, "10.0 MiB");
    let stored: u64 = saved.iter().map(|snapshot| snapshot.stored_bytes).sum();
    assert_eq!((saved.len(), client.usage().await.unwrap().snapshot_bytes), (3, stored));
    assert_eq!(service.snapshot_files(), 2 * 3);
    client.delete_snapshot(&saved[0].id).await.unwrap();
    sandbox.snapshot("").await.unwrap();
}

#[tokio::test]
async fn a_tenant_over_its_rate_is_told_to_wait_and_others_are_not() {
    let service = Service::with(SMALL).await;
    service.berth(&["tenant", "set", "acme", "--requests-per-second", "5"]).await.ok();
    let secret = service.berth(&["token", "create", "--tenant", "acme"]).await.ok();
    let impatient =
        Client::builder().url(&service.url).token(&secret).retry_for(Duration::ZERO).build().unwrap();
    let began = Instant::now();
    let results = join_all((0..200).map(|_| impatient.list())).await;
    let most = 5.0 + began.elapsed().as_secs_f64() * 5.0;
    assert!(
        results.iter().filter_map(|result| result.as_ref().err()).all(|error| error.retry_after().is_some())
    );
    assert!((5.0..=most).contains(&(admitted(results, ErrorKind::RateLimited).len() as f64)));
    let (other, patient) = (service.client(), service.client_with(&secret));
    assert!(join_all((0..200).map(|_| other.list())).await.iter().all(Result::is_ok));
    assert!(join_all((0..10).map(|_| patient.list())).await.iter().all(Result::is_ok));
    assert!(service.json(&["tenant", "set", "acme", "--requests-per-second", "default"]).await["requests_per_second"].is_null());
}

#[tokio::test]
async fn a_full_host_gives_up_its_pool_then_stops_the_longest_idle_then_refuses() {
    let service = Service::with(&format!(
        "[capacity]\nsandboxes = 3\nevict_after = \"1ms\"\n{SMALL}[templates.pooled]\nwarm = 2"
    ))
    .await;
    let client = service.client();
    until("the pool is full", async || client.templates().await.unwrap()[1].warm_ready == 2).await;
    let mut three = Vec::new();
    for key in ["a", "b", "c"] {
        three.push(client.sandbox(key).await.unwrap());
        assert_eq!(service.made.running().len(), 3);
    }
    three[1].write("f", "kept").await.unwrap();
    for index in [2, 0] {
        sh(&three[index], "true").await;
    }
    let fourth = client.sandbox("d").await.unwrap();
    assert_eq!(three[1].info().await.unwrap().last_stop.unwrap().1, Cause::Evicted);
    assert_eq!(service.made.running().len(), 3);

    let mut busy = Vec::new();
    for sandbox in [&three[0], &three[2], &fourth] {
        busy.push(sandbox.start(Command::shell("sleep 600"), OutputMode::Detached).await.unwrap());
    }
    let refusal = client.sandbox("e").await.unwrap_err();
    assert_eq!((refusal.kind(), refusal.retry_after().is_some()), (ErrorKind::HostFull, true));
    assert_eq!(client.list().await.unwrap().len(), 4);
    busy[2].cancel().await.unwrap();
    until("there is room", async || three[1].stat("f").await.is_ok()).await;
    assert_eq!(state(&fourth).await, SandboxState::Stopped);
}

#[tokio::test]
async fn a_tenant_that_fills_the_host_and_the_queue_does_not_starve_another() {
    let service = Service::with(&format!(
        "[capacity]\nsandboxes = 41\nevict_after = \"1h\"\n{}",
        SMALL.replace("0.1", "1")
    ))
    .await;
    let (busy, quiet) = (service.tenant("busy").await, service.tenant("quiet").await);
    let flood = join_all((0..40).map(|n| busy.sandbox(format!("k{n}"))));
    let one = async {
        until("all forty are queued", async || busy.list().await.unwrap().len() == 40).await;
        quiet.sandbox("first").await.unwrap();
        busy.list().await.unwrap().iter().filter(|info| info.state == SandboxState::Creating).count()
    };
    let (flooded, still_queued) = tokio::join!(flood, one);
    assert!(flooded.iter().all(Result::is_ok) && still_queued > 0);
    assert_fails(busy.sandbox("more").await, ErrorKind::HostFull, "41 sandboxes");
    until("it gets its share", async || quiet.acquire(Acquire::new("second")).await.is_ok()).await;
    assert_eq!(service.made.running().len(), 41);
}
