//! Acquiring, stopping and destroying, with nothing lost or leaked.

use std::time::Duration;

use berth_client::{Acquire, ErrorKind, SandboxState};
use futures_util::future::try_join_all;

use crate::support::{engine::*, *};

const MARK_ALL: &str =
    "for d in /workspace $HOME /large_tool_results /conversation_history /tmp; do echo $d > $d/mark; done";
const DURABLE: &str = "/workspace\n/home/sandbox\n/large_tool_results\n/conversation_history\n";
const READ_ALL: &str =
    "cat {/workspace,$HOME,/large_tool_results,/conversation_history,/tmp}/mark 2>/dev/null; true";

#[tokio::test]
async fn twenty_first_calls_make_one_container() {
    let service = Service::start().await;
    let sandboxes = try_join_all((0..20).map(async |_| service.client().sandbox("new").await)).await.unwrap();
    assert!(sandboxes.iter().all(|sandbox| sandbox.id() == sandboxes[0].id()));
    assert_eq!(service.made.containers().len(), 1);
}

#[tokio::test]
async fn only_a_service_that_cannot_reach_the_guests_socket_starts_a_relay() {
    for (service, has_relay) in [(Service::start().await, false), (Service::behind_proxy().await, true)] {
        let processes = sh(&service.sandbox("busybox").await, "ps").await;
        assert_eq!(processes.contains("berth-guest link"), has_relay, "this test needs root: {processes}");
    }
}

#[tokio::test]
async fn files_outlive_a_stop_the_container_and_the_service() {
    let mut service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    sh(&sandbox, &format!("{MARK_ALL}; sleep 500 &")).await;
    for _ in 0..2 {
        sandbox.stop().await.unwrap();
    }
    assert_eq!(
        service.client().get("default").await.unwrap().info().await.unwrap().state,
        SandboxState::Stopped
    );
    assert_eq!(inspect(&container_of(&sandbox))["State"]["Running"], false);
    assert_eq!(sh(&sandbox, READ_ALL).await, DURABLE);
    assert_eq!(count_processes(&sandbox, "sleep").await, 0);

    docker(&["rm", "--force", &container_of(&sandbox)]);
    assert_eq!(sh(&sandbox, READ_ALL).await, DURABLE);

    sandbox.stop().await.unwrap();
    service.configure("[templates.default]\nmemory = \"200MiB\"");
    service.restart().await;
    assert_eq!(sh(&sandbox, READ_ALL).await, DURABLE);
    assert_eq!(inspect(&container_of(&sandbox))["HostConfig"]["Memory"], 200 << 20);
}

#[tokio::test]
async fn a_destroyed_key_starts_afresh_and_leaves_nothing() {
    let mut service = Service::start().await;
    let old = service.sandbox("busybox").await;
    sh(&old, "touch old ~/old").await;
    let mounts = inspect(&container_of(&old))["Mounts"].take();
    old.destroy().await.unwrap();
    let new = service.sandbox("busybox").await;
    assert_eq!(sh(&new, "ls -A; ls -A ~").await, "");
    assert_fails(old.ls("").await, ErrorKind::SandboxNotFound, "destroyed");
    old.destroy().await.unwrap();
    sh(&new, "true").await;

    new.destroy().await.unwrap();
    service.assert_leaves_nothing().await;
    // The image's own VOLUME has no label.
    let all = docker(&["volume", "ls", "--quiet"]);
    assert!(
        mounts
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|mount| mount["Name"].as_str())
            .all(|name| name.starts_with("berth-guest-") || !all.contains(name))
    );
}

#[tokio::test]
async fn a_create_that_fails_at_any_step_leaves_nothing_and_a_retry_works() {
    let service = Service::behind_proxy().await;
    let client = service.client();
    for step in ["/archive", "/containers/create", "/start ", "/exec "] {
        service.engine().cut_at(step);
        assert!(client.sandbox("ada").await.is_err(), "{step}");
        assert!(service.engine().has_cut());
        until("it is undone", async || client.list().await.unwrap().is_empty()).await;
        assert_eq!(
            docker(&["ps", "-aq", "--filter", &service.made.0, "--filter", "label=berth.unit"]),
            "",
            "{step}"
        );
        assert_eq!(service.made.sandbox_volumes(), [""; 0], "{step}");
    }
    // A link that is lost while its guest runs is opened again.
    service.engine().cut_at("PRI * HTTP/2");
    assert_eq!(sh(&client.sandbox("ada").await.unwrap(), "echo ok").await, "ok\n");
    assert!(service.engine().has_cut());
    assert_eq!(service.made.containers().len(), 1);
}

#[tokio::test]
async fn a_caller_who_hangs_up_leaves_nothing_half_made() {
    let service = Service::start().await;
    let client = service.client();
    tokio::select! {
        _ = client.sandbox("ada") => {}
        () = until("it has begun", async || !client.list().await.unwrap().is_empty()) => {}
    }
    until("it runs", async || client.list().await.unwrap()[0].state == SandboxState::Running).await;
}

#[tokio::test]
async fn keys_are_any_text_and_list_in_pages() {
    let service = Service::start().await;
    let client = service.client();
    let mut keys =
        vec!["Ada@example.com".to_owned(), "ada@example.com".into(), "../../x y;'\n".into(), "李".repeat(85)];
    let acquire = async |key: &String| client.acquire(Acquire::new(key).template("busybox")).await;
    try_join_all(keys.iter().map(acquire)).await.unwrap();
    keys.sort();
    let first = client.list_page(3, None).await.unwrap();
    let second = client.list_page(1, first.next.as_deref()).await.unwrap();
    assert_eq!(
        first.sandboxes.into_iter().chain(second.sandboxes).map(|sandbox| sandbox.key).collect::<Vec<_>>(),
        keys
    );
    assert_eq!(second.next, None);
    assert_eq!(service.made.containers().len(), 4);

    assert_eq!(client.sandbox(&keys[0]).await.unwrap().info().await.unwrap().template, "busybox");
    assert_fails(
        client.acquire(Acquire::new(&keys[0]).template("small")).await,
        ErrorKind::TemplateMismatch,
        "busybox",
    );
}

#[tokio::test]
async fn an_abandoned_sandbox_is_destroyed_but_not_during_a_call() {
    let service = Service::start().await;
    let client = service.client();
    let sandbox = client.acquire(Acquire::new("brief").abandon_after(Duration::from_secs(4))).await.unwrap();
    assert_eq!(sh(&sandbox, "sleep 6; echo kept").await, "kept\n");
    until("it is gone", async || client.list().await.unwrap().is_empty()).await;
    assert_eq!((service.made.containers(), service.made.sandbox_volumes()), (vec![], vec![]));
}

#[tokio::test]
async fn sigterm_lets_open_calls_finish_and_refuses_new_ones() {
    let mut service = Service::with("drain_timeout = \"100s\"").await;
    let sandbox = service.sandbox("default").await;
    let exec = service
        .command(&[
            "exec",
            "default",
            "-c",
            "touch begun; until [ -e go ]; do sleep 0.02; done; seq 1000000 | tail -c 5M",
        ])
        .spawn()
        .unwrap();
    until_exists(&sandbox, "begun").await;
    let open = sandbox.download_tree("/usr").await.unwrap();
    let impatient = berth_client::Client::builder()
        .url(&service.url)
        .token(&service.token)
        .retry_for(Duration::ZERO)
        .build()
        .unwrap();
    let (status, finished) = tokio::join!(service.terminate(), async {
        until("it drains", async || impatient.list().await.is_err()).await;
        docker(&["exec", &container_of(&sandbox), "touch", "/workspace/go"]);
        let finished = cli::wait(exec).await;
        drop(open);
        finished
    });
    assert!(status.success());
    assert_eq!(finished.ok().len(), 5 << 20);
    assert_eq!(inspect(&container_of(&sandbox))["State"]["Running"], true);
}
