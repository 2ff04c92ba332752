//! What a tenant or a user has stored ends with them, and a later one of the same name gets none of it.

use berth_client::{Acquire, AuditQuery, Client, ErrorKind, NewSecret, NewToken, Sandbox};

use crate::support::*;

const SMALL: &str = "[templates.default]\nimage = 'berth-test-busybox'\nmemory = '64MiB'\ndisk = '16MiB'\nallow = ['a.test', 'b.test']\n";
const ADA: &str = "ada.lovelace@example.com";

/// Gives the key one of everything, with `mark` in each. Returns a client with the key's token too.
async fn fill(service: &Service, tenant: &Client, key: &str, mark: &str) -> (Sandbox, Client) {
    let wish = Acquire::new(key).env("NOTE", mark).label("note", mark).allow(["a.test"]);
    let sandbox = tenant.acquire(wish).await.unwrap();
    sh(&sandbox, &format!("echo command-{mark} > file-{mark}")).await;
    sandbox.snapshot(mark).await.unwrap();
    tenant.set_secret(NewSecret::new("OWN", "quince-and-fig", "a.test").key(key)).await.unwrap();
    let (_, token) = tenant.create_token(NewToken::new().key(key).name(mark)).await.unwrap();
    (sandbox, service.client_with(&token))
}

#[tokio::test]
async fn erasing_a_user_leaves_nothing_of_theirs_and_all_of_the_others() {
    let service = Service::with(SMALL).await;
    let (acme, other) = (service.tenant("acme").await, service.tenant("other").await);
    let (erased, own_token) = fill(&service, &acme, ADA, "greengage").await;
    let (neighbour, _) = fill(&service, &acme, "bob", "damson").await;
    assert!(service.holds("greengage"));
    assert_fails(own_token.erase_user(ADA).await, ErrorKind::Forbidden, "erase a user");
    other.erase_user(ADA).await.unwrap();
    sh(&erased, "true").await;

    acme.erase_user(ADA).await.unwrap();
    assert!(!service.holds("greengage"));
    assert_fails(erased.ls("").await, ErrorKind::SandboxNotFound, "destroyed");
    assert_fails(own_token.who_am_i().await, ErrorKind::Unauthenticated, "does not accept");
    assert_eq!((service.made.containers().len(), service.snapshot_files()), (1, 2));
    assert_eq!(acme.secrets().await.unwrap().len(), 1);
    assert_eq!(acme.audit(&AuditQuery::new().key(ADA), 9, None).await.unwrap().records.len(), 0);
    assert_eq!(sh(&neighbour, "cat file-damson").await, "command-damson\n");

    let [erasure] = &acme.erasures(0).await.unwrap()[..] else { panic!("not one erasure") };
    assert!(erasure.covers(ADA) && !erasure.covers("bob"));
    assert_eq!(acme.identify().await.unwrap().last_erasure, erasure.sequence);
    assert_eq!(service.client().erasures(0).await.unwrap().len(), 2);

    let fresh = acme.sandbox(ADA).await.unwrap();
    assert_eq!((&*sh(&fresh, "ls; echo $OWN").await, fresh.info().await.unwrap().allow), ("\n", None));
    fresh.snapshot("").await.unwrap();
}

#[tokio::test]
async fn a_new_tenant_of_an_old_name_gets_nothing() {
    let service = Service::with(SMALL).await;
    let (admin, old) = (service.client(), service.tenant("acme").await);
    let old_id = old.identify().await.unwrap().tenant_id;
    fill(&service, &old, ADA, "greengage").await;
    assert_fails(admin.delete_tenant("acme").await, ErrorKind::TenantNotEmpty, "--force");
    assert_eq!(old.secrets().await.unwrap().len(), 1);

    admin.force_delete_tenant("acme").await.unwrap();
    assert!(!service.holds("greengage"));
    assert_eq!((service.made.sandbox_volumes().len(), service.snapshot_files()), (0, 0));
    assert_eq!(old.who_am_i().await.unwrap_err().removed_tenant_id(), Some(&*old_id));

    let new = service.tenant("acme").await;
    assert_ne!(new.identify().await.unwrap().tenant_id, old_id);
    assert!(new.snapshots(None).await.unwrap().is_empty() && new.secrets().await.unwrap().is_empty());
    assert!(new.audit(&AuditQuery::new(), 9, None).await.unwrap().records.is_empty());
    assert_eq!(new.sandbox(ADA).await.unwrap().info().await.unwrap().allow, None);
    assert_fails(admin.in_tenant_with_id(&old_id).unwrap().list().await, ErrorKind::TenantNotFound, "acme");
    let [erasure] = &new.erasures(0).await.unwrap()[..] else { panic!("not one erasure") };
    assert!(erasure.is_whole_tenant() && erasure.tenant_id == old_id);
}

#[tokio::test]
async fn an_erasure_is_finished_after_a_crash() {
    let mut service = Service::prepare(SMALL).proxied().started().await;
    let (acme, doomed) = (service.tenant("acme").await, service.tenant("doomed").await);
    let (sandbox, _) = fill(&service, &acme, ADA, "greengage").await;
    fill(&service, &doomed, ADA, "damson").await;
    service.engine().set_down(true);
    assert_fails(acme.erase_user(ADA).await, ErrorKind::RuntimeUnavailable, "is recorded");
    assert_fails(
        service.client().force_delete_tenant("doomed").await,
        ErrorKind::RuntimeUnavailable,
        "is recorded",
    );
    service.kill();
    service.engine().set_down(false);
    service.launch().await;
    assert_fails(sandbox.ls("").await, ErrorKind::SandboxNotFound, "destroyed");
    service.until_nothing_is_left().await;
    assert_eq!(service.snapshot_files(), 0);
}

#[tokio::test]
async fn recover_gives_tenants_their_ids_back_and_never_an_erased_user() {
    let mut service = Service::with(SMALL).await;
    let mut ids = Vec::new();
    for name in ["forgotten", "remade", "busy"] {
        let tenant = service.tenant(name).await;
        ids.push(tenant.identify().await.unwrap().tenant_id);
        fill(&service, &tenant, ADA, name).await;
    }
    fill(&service, &service.client(), ADA, "greengage").await;
    service.lose_database();
    service.launch().await;
    let (admin, remade, busy) =
        (service.client(), service.tenant("remade").await, service.tenant("busy").await);
    busy.sandbox("newcomer").await.unwrap();
    admin.erase_user(ADA).await.unwrap();

    assert_eq!(admin.recover(false).await.unwrap().found.len(), 6);
    let forgotten = service.tenant("forgotten").await;
    for (tenant, name) in [(&forgotten, "forgotten"), (&remade, "remade"), (&busy, "busy")] {
        assert_eq!(sh(&tenant.get(ADA).await.unwrap(), "cat file-*").await, format!("command-{name}\n"));
        assert_eq!(tenant.snapshots(None).await.unwrap().len(), 1);
    }
    // The agent service knows threads by these ids, so even that of `busy` must name some tenant.
    let tenants = admin.tenants().await.unwrap();
    let name_of = |id: &String| &tenants.iter().find(|tenant| tenant.id == *id).unwrap().name;
    assert_eq!([name_of(&ids[0]), name_of(&ids[1])], ["forgotten", "remade"]);
    assert_has(name_of(&ids[2]), "busy.recovered-");
    assert!(admin.list().await.unwrap().is_empty());
    assert_eq!((service.made.containers().len(), service.snapshot_files()), (4, 6));
}
