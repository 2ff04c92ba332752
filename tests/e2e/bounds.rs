//! The limits on what callers can store, and those that follow the host by default.

use berth_client::{Acquire, Command, ErrorKind, NewToken, OutputMode};
use futures_util::future::try_join_all;

use crate::support::*;

const SANDBOXES: &str = "[templates.default]\nimage = 'berth-test-busybox'\n";

#[tokio::test]
async fn by_default_awake_sandboxes_fit_in_the_hosts_memory_and_leave_room_for_another_tenant() {
    if cluster::is_in_use() {
        return;
    }
    let host: u64 = engine::docker(&["info", "--format", "{{.MemTotal}}"]).trim().parse().unwrap();
    let (third, ninth) = (host / 3 - (1 << 20), host / 9);
    let small = format!("[templates.small]\nimage = 'berth-test-busybox'\nmemory = {ninth}\n");
    let service = Service::with(&format!("{SANDBOXES}memory = {third}\n{small}")).await;
    let client = service.client();
    let mut busy = Vec::new();
    for key in ["a", "b", "c"] {
        let sandbox = client.sandbox(key).await.unwrap();
        sandbox.start(Command::shell("sleep 600"), OutputMode::Detached).await.unwrap();
        busy.push(sandbox);
    }
    assert_fails(client.sandbox("d").await, ErrorKind::HostFull, "`capacity.memory`");

    let other = service.tenant("other").await;
    busy[2].stop().await.unwrap();
    assert_fails(client.sandbox("d").await, ErrorKind::QuotaExceeded, "`quota.memory`");
    other.acquire(Acquire::new("e").template("small")).await.unwrap();
}

#[tokio::test]
async fn snapshots_are_limited_in_number_and_size_for_each_key_each_tenant_and_in_all() {
    let limits = "[quota]\nsnapshot_count_per_key = 2\nsnapshot_count = 3\nsnapshots_per_key = '6MiB'\n\
                  [capacity]\nsnapshot_count = 5\nsnapshots = '12MiB'\n";
    let service = Service::with(&format!("{limits}{SANDBOXES}")).await;
    let (first, second) = (service.client(), service.tenant("second").await);
    let sandboxes =
        [first.sandbox("ada"), first.sandbox("bob"), second.sandbox("ada"), second.sandbox("bob")];
    let [ada, bob, carol, dan] = &try_join_all(sandboxes).await.unwrap()[..] else { panic!() };
    let mut random = Seeded(1);
    for sandbox in [ada, bob, carol] {
        sandbox.write("f", random.bytes(4 << 20)).await.unwrap();
    }
    let refused = async |sandbox: &berth_client::Sandbox, words| {
        assert_fails(sandbox.snapshot("").await, ErrorKind::QuotaExceeded, words);
    };

    ada.snapshot("").await.unwrap();
    ada.write("f", random.bytes(4 << 20)).await.unwrap();
    refused(ada, "6.0 MiB of snapshots (`quota.snapshots_per_key`)").await;
    bob.snapshot("").await.unwrap();
    refused(carol, "12.0 MiB of snapshots (`capacity.snapshots`)").await;
    ada.delete("f").await.unwrap();
    let spare = ada.snapshot("").await.unwrap();
    refused(ada, "2 snapshots (`quota.snapshot_count_per_key`)").await;
    refused(bob, "3 snapshots (`quota.snapshot_count`)").await;
    try_join_all([dan.snapshot(""), dan.snapshot("")]).await.unwrap();
    carol.delete("f").await.unwrap();
    refused(carol, "5 snapshots (`capacity.snapshot_count`)").await;
    first.delete_snapshot(&spare.id).await.unwrap();
    carol.snapshot("").await.unwrap();
}

#[tokio::test]
async fn a_key_that_fills_its_part_of_the_audit_log_holds_up_no_other() {
    let limits = "reconcile_every = '200ms'\n[quota]\naudit_per_key = '20KiB'\naudit = '60KiB'\n";
    let service = Service::with(&format!("{limits}{SANDBOXES}")).await;
    let noisy = service.tenant("noisy").await;
    let (ada, bob) = (noisy.sandbox("ada").await.unwrap(), noisy.sandbox("bob").await.unwrap());
    let long = Command::shell(format!("true # {}", "long ".repeat(800)));
    for _ in 0..4 {
        ada.run(long.clone()).await.unwrap();
    }
    until("the key is refused", async || ada.run(Command::shell("true")).await.is_err()).await;
    assert_fails(
        ada.write("f", "").await,
        ErrorKind::QuotaExceeded,
        "20.0 KiB of audit records (`quota.audit_per_key`)",
    );
    sh(&bob, "true").await;
    ada.destroy().await.unwrap();

    // Deleting frees room, so it is not refused at the key's own quota.
    let path = "p/".repeat(2000);
    for _ in 0..12 {
        assert_fails(bob.delete(&path).await, ErrorKind::FileNotFound, "");
    }
    let new_token = async || noisy.create_token(NewToken::new().key("carol")).await;
    until("the tenant is refused", async || new_token().await.is_err()).await;
    assert_fails(new_token().await, ErrorKind::QuotaExceeded, "(`quota.audit`)");
    bob.stop().await.unwrap();
    sh(&service.client().sandbox("carol").await.unwrap(), "true").await;
}

#[tokio::test]
async fn a_tenant_has_only_so_many_tokens_and_ended_ones_make_way() {
    let service = Service::with("quota.tokens = 3").await;
    let acme = service.tenant("acme").await;
    let make = async || acme.create_token(NewToken::new().key("ada")).await.map(|(token, _)| token);
    let first = make().await.unwrap();
    make().await.unwrap();
    assert_fails(make().await, ErrorKind::QuotaExceeded, "3 tokens (`quota.tokens`)");
    service.tenant("other").await;
    acme.revoke_token(&first.id).await.unwrap();
    make().await.unwrap();
    assert_fails(make().await, ErrorKind::QuotaExceeded, "3 tokens");
}

#[tokio::test]
async fn with_no_quota_a_tenant_runs_as_many_commands_as_it_may_have_calls() {
    let service = Service::with(&format!("in_flight.calls_per_tenant = 3\n{SANDBOXES}")).await;
    let sandbox = service.client().sandbox("ada").await.unwrap();
    let start = async || sandbox.start(Command::shell("sleep 600"), OutputMode::Detached).await;
    for _ in 0..3 {
        start().await.unwrap();
    }
    assert_fails(start().await, ErrorKind::QuotaExceeded, "3 commands at once (`quota.commands`)");
}
