//! The warm pool.

use berth_client::{Acquire, ErrorKind, QuotaChange, QuotaField};

use crate::support::{engine::*, *};

async fn until_warm(service: &Service, count: u32) {
    until("the pool is full", async || service.client().templates().await.unwrap()[0].warm_ready == count)
        .await;
}

#[tokio::test]
async fn a_new_key_takes_a_warm_container_and_never_gives_it_back() {
    let mut service = Service::with("[templates.default]\nwarm = 2\nenv = { FROM = \"template\" }").await;
    until_warm(&service, 2).await;
    let (client, warm) = (service.client(), service.made.running());
    let ada = client.acquire(Acquire::new("ada").env("OWN", "ada's")).await.unwrap();
    assert!(warm.contains(&container_of(&ada)));
    assert_eq!(sh(&ada, "ls -A; echo $FROM $OWN; touch mark").await, "template ada's\n");
    let smaller = client.acquire(Acquire::new("smaller").pids(32)).await.unwrap();
    assert!(!warm.contains(&container_of(&smaller)));
    ada.destroy().await.unwrap();
    until_warm(&service, 2).await;
    assert!(!service.made.running().contains(&container_of(&ada)));

    // A dead spare is passed over or mended, unseen by the caller.
    for spare in service.made.running().iter().filter(|name| **name != container_of(&smaller)) {
        docker(&["kill", spare]);
    }
    let bob = client.sandbox("bob").await.unwrap();
    assert_eq!(sh(&bob, "ls -A; echo $OWN").await, "\n");
    bob.destroy().await.and(smaller.destroy().await).unwrap();
    until("the pool is whole", async || {
        service.made.running().len() == 2 && service.made.containers().len() == 2
    })
    .await;
    service.assert_leaves_nothing().await;
}

#[tokio::test]
async fn claims_that_are_refused_do_not_keep_the_pool_from_refilling() {
    let service = Service::with("[templates.default]\nimage = 'berth-test-busybox'\nwarm = 2").await;
    let client = service.client();
    client.set_quota("full", QuotaChange::new().limit(QuotaField::Sandboxes, 0.0)).await.unwrap();
    let full = service.tenant("full").await;
    until_warm(&service, 2).await;
    let refused = async {
        loop {
            assert_fails(full.sandbox("more").await, ErrorKind::QuotaExceeded, "0 sandboxes");
        }
    };
    client.sandbox("ada").await.unwrap();
    let refilled = until("it refills", async || client.templates().await.unwrap()[0].warm_ready >= 2);
    tokio::select! {
        () = refused => {}
        () = refilled => {}
    }
}

#[tokio::test]
async fn the_pool_and_stopped_sandboxes_follow_a_new_image_and_a_new_config() {
    let mut image = OwnImage::new(&["ENV BUILD=1"]);
    let config = format!("[templates.default]\nimage = \"{}\"\nwarm = 1\n", image.name);
    let mut service = Service::with(&config).await;
    let old = service.client().sandbox("old").await.unwrap();
    assert_eq!(sh(&old, "echo $BUILD | tee f").await, "1\n");
    old.stop().await.unwrap();
    let replaced = async |service: &Service, before: Vec<String>| {
        until("it is replaced", async || service.made.running().iter().all(|name| !before.contains(name)))
            .await;
        until_warm(service, 1).await;
    };
    until_warm(&service, 1).await;
    let before = service.made.running();
    image.rebuild(&["ENV BUILD=2"]);
    replaced(&service, before).await;
    for sandbox in [(&service.client().sandbox("new").await.unwrap(), "2\n"), (&old, "1\n2\n")] {
        assert_eq!(sh(sandbox.0, "cat f 2>/dev/null; echo $BUILD").await, sandbox.1);
        sandbox.0.destroy().await.unwrap();
    }

    until_warm(&service, 1).await;
    let before = service.made.running();
    service.configure(&format!("{config}memory = \"100MiB\""));
    service.restart().await;
    replaced(&service, before).await;
    assert_eq!(inspect(&service.made.running()[0])["HostConfig"]["Memory"], 100 << 20);
}
