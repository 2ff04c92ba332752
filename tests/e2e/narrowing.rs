//! The party that a narrowing of hosts restricts cannot shed it.

use berth_client::{Acquire, Client, ErrorKind, NewToken, SandboxState};

use crate::support::*;

const SMALL: &str = "[templates.default]\nimage = 'berth-test-busybox'\nmemory = '64MiB'\ndisk = '16MiB'\n\
    allow = ['a.test', 'b.test', 'c.test']\n";

async fn key_client(service: &Service, key: &str) -> Client {
    service.client_with(&service.client().create_token(NewToken::new().key(key)).await.unwrap().1)
}

/// Makes the key's sandbox if it has none.
async fn hosts(client: &Client, key: &str) -> Option<String> {
    let info = client.sandbox(key).await.unwrap().info().await.unwrap();
    info.allow.map(|hosts| hosts.join(" "))
}

#[tokio::test]
async fn a_narrowing_from_above_outlives_the_sandbox() {
    let service = Service::with(SMALL).await;
    let (tenant, ada) = (service.client(), key_client(&service, "ada").await);
    let destroy = async || ada.get("ada").await.unwrap().destroy().await.unwrap();

    // What the key itself chose ends with its sandbox.
    ada.acquire(Acquire::new("ada").allow(["a.test"])).await.unwrap();
    destroy().await;
    assert_eq!(hosts(&ada, "ada").await, None);
    // Making the sandbox first is no way around the tenant's list.
    tenant.acquire(Acquire::new("ada").allow(["a.test", "b.test"])).await.unwrap();
    ada.get("ada").await.unwrap().set_allow(["a.test"]).await.unwrap();
    destroy().await;

    assert_fails(
        ada.acquire(Acquire::new("ada").allow(["c.test"])).await,
        ErrorKind::Forbidden,
        "only narrow",
    );
    for maker in [&ada, &tenant] {
        assert_eq!(hosts(maker, "ada").await.as_deref(), Some("a.test b.test"));
        destroy().await;
    }
    tenant.sandbox("ada").await.unwrap().reset_allow().await.unwrap();
    destroy().await;
    assert_eq!(hosts(&ada, "ada").await, None);
}

#[tokio::test]
async fn a_narrowing_outlives_the_database_in_any_state() {
    let config = format!(
        "{SMALL}[templates.drowsy]\nimage = 'berth-test-busybox'\nallow = ['*.test']\npause_after = '100ms'"
    );
    let mut service = Service::with(&config).await;
    let client = service.client();
    let (stopped, full) = (client.sandbox("stopped").await.unwrap(), client.sandbox("full").await.unwrap());
    stopped.stop().await.unwrap();
    run(&full, "cat /dev/zero > big; for n in $(seq 200); do echo x > small$n; done").await;
    let paused = service.sandbox("drowsy").await;
    until_state(&paused, SandboxState::Paused).await;
    for (sandbox, before) in
        [(&stopped, SandboxState::Stopped), (&paused, SandboxState::Paused), (&full, SandboxState::Running)]
    {
        sandbox.set_allow(["a.test"]).await.unwrap();
        assert_eq!(state(sandbox).await, before);
    }
    assert_eq!(service.made.running().len(), 2);

    service.lose_database();
    service.launch().await;
    client.recover(false).await.unwrap();
    let recovered = client.list().await.unwrap();
    assert_eq!(
        Vec::from_iter(recovered.into_iter().map(|info| info.allow)),
        vec![Some(vec!["a.test".to_owned()]); 3]
    );
    stopped.destroy().await.unwrap();
    assert_eq!(hosts(&key_client(&service, "stopped").await, "stopped").await.as_deref(), Some("a.test"));
}
