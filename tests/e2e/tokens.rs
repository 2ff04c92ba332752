//! Making, narrowing and ending tokens.

use std::time::Duration;

use berth_client::{Acquire, AuditQuery, Command, ErrorKind, EventQuery, NewToken, OutputMode};

use crate::support::*;

#[tokio::test]
async fn tenants_share_no_sandbox_and_only_hashes_are_stored() {
    let mut service = Service::start().await;
    let secret = service.berth(&["token", "create", "--tenant", "acme"]).await.ok();
    assert_eq!(secret.lines().count(), 1);
    let (acme, own) = (
        service.client_with(&secret).sandbox("ada").await.unwrap(),
        service.client().sandbox("ada").await.unwrap(),
    );
    acme.write("f", "acme's").await.unwrap();
    assert_eq!(sh(&own, "ls").await, "");
    let as_admin =
        cli::finish(service.command(&["exec", "ada", "--", "cat", "f"]).env("BERTH_TENANT", "acme")).await;
    assert_eq!(as_admin.ok(), "acme's");

    service.restart().await;
    assert_eq!(sh(&acme, "cat f").await, "acme's");
    assert_eq!(service.json(&["token", "ls", "--tenant", "acme"]).await[0]["role"], "tenant");
    assert!(!service.holds(secret.trim()));

    service.berth(&["tenant", "rm", "acme"]).await.assert_fails(1, &["still has sandboxes"]);
    acme.destroy().await.unwrap();
    service.berth(&["tenant", "rm", "acme"]).await.ok();
    assert_fails(service.client_with(&secret).list().await, ErrorKind::Unauthenticated, "BERTH_TOKEN");
    let successor = service.tenant("acme").await;
    assert_eq!(successor.audit(&AuditQuery::new(), 10, None).await.unwrap().records, []);
    service.berth(&["token", "create", "--tenant", "a b"]).await.assert_fails(1, &["letters, digits"]);
}

#[tokio::test]
async fn a_keys_token_reaches_its_own_sandbox_and_template_alone() {
    let service = Service::start().await;
    let tenant = service.tenant("acme").await;
    let others =
        tenant.acquire(Acquire::new("bob").template("busybox")).await.unwrap().snapshot("").await.unwrap();
    let ada = service
        .client_with(&tenant.create_token(NewToken::new().key("ada").template("small")).await.unwrap().1);
    assert_fails(
        ada.acquire(Acquire::new("ada").template("default")).await,
        ErrorKind::Forbidden,
        "\"small\"",
    );
    assert_fails(
        ada.acquire(Acquire::new("ada").label("plan", "paid")).await,
        ErrorKind::Forbidden,
        "labels",
    );
    let sandbox = ada.sandbox("ada").await.unwrap();
    assert_eq!(
        ada.list().await.unwrap().iter().map(|info| (&*info.key, &*info.template)).collect::<Vec<_>>(),
        [("ada", "small")]
    );

    let own = sandbox.snapshot("").await.unwrap();
    assert_eq!(ada.snapshots(None).await.unwrap(), [own]);
    assert_fails(sandbox.restore(&others.id).await, ErrorKind::SnapshotNotFound, "snapshot ls");
    assert_fails(sandbox.fork("eve").await, ErrorKind::Forbidden, "another key");
    assert_fails(sandbox.renew(None).await, ErrorKind::Forbidden, "renew");
    assert_fails(tenant.create_token(NewToken::new().key("")).await, ErrorKind::InvalidKey, "empty");
    assert_eq!(tenant.audit(&AuditQuery::new().action("denied"), 10, None).await.unwrap().records.len(), 4);
}

#[tokio::test]
async fn the_end_of_a_token_ends_its_open_calls() {
    let mut service = Service::start().await;
    let (admin, watched) = (service.client(), service.sandbox("default").await);
    let mut ended = Vec::new();
    for fate in ["revoked", "expired"] {
        let (token, secret) = admin.create_token(NewToken::new()).await.unwrap();
        let client = service.client_with(&secret);
        let sandbox = client.get("default").await.unwrap();
        let process = sandbox.start(Command::shell("sleep 600"), OutputMode::Detached).await.unwrap();
        let mut events = client.events(EventQuery::new()).await.unwrap();
        let (_held_open, source) = tokio::io::duplex(1);
        let end = async {
            until_exists(&watched, fate).await;
            match fate {
                "revoked" => admin.revoke_token(&token.id).await.unwrap(),
                _ => admin.expire_token(&token.id, Duration::from_millis(300)).await.unwrap(),
            }
        };
        let running = sandbox.run(Command::shell(format!("touch {fate}; sleep 600")));
        let (attached, ran, event, uploaded, _) =
            tokio::join!(process.wait(), running, events.next(), sandbox.upload("up", None, source), end);
        for result in [attached.map(drop), ran.map(drop), event.map(drop), uploaded.map(drop)] {
            assert_fails(result, ErrorKind::Unauthenticated, fate);
        }
        ended.push((client, fate));
    }
    assert_eq!(count_processes(&watched, "sleep").await, 4);
    service.restart().await;
    for (client, fate) in ended {
        assert_fails(client.list().await, ErrorKind::Unauthenticated, fate);
    }
}

#[tokio::test]
async fn the_data_folders_token_stays_revoked_until_it_is_replaced() {
    let mut service = Service::start().await;
    let old = service.client();
    service.berth(&["token", "revoke", "initial"]).await.ok();
    service.restart().await;
    assert_fails(service.client().list().await, ErrorKind::Unauthenticated, "delete the `token` file");
    std::fs::remove_file(service.path("data/token")).unwrap();
    service.restart().await;
    assert_eq!(service.json(&["token", "show"]).await["role"], "admin");
    assert_fails(old.list().await, ErrorKind::Unauthenticated, "does not accept");
}

#[tokio::test]
async fn a_revoked_reader_that_has_stalled_keeps_nothing_awake() {
    let service = Service::with("[templates.default]\npause_after = \"1s\"").await;
    let (token, secret) = service.client().create_token(NewToken::new()).await.unwrap();
    let watched = service.sandbox("default").await;
    sh(&watched, "head -c 64M /dev/zero > big").await;
    let stalled = service.client_with(&secret).get("default").await.unwrap().download("big").await.unwrap();
    service.client().revoke_token(&token.id).await.unwrap();
    until_state(&watched, berth_client::SandboxState::Paused).await;
    assert_fails(stalled.bytes().await, ErrorKind::Unauthenticated, "revoked");
}
