//! The audit log, events, usage and metrics.

use std::time::{Duration, SystemTime};

use berth_client::{Acquire, AuditQuery, Command, EventQuery, NewToken, OutputMode};

use crate::support::*;

#[tokio::test]
async fn the_audit_log_says_who_ran_what_and_how_it_ended_and_holds_no_secret() {
    let mut service = Service::with("[templates.default]\nenv = { T = \"template-secret\" }").await;
    let (token, secret) =
        service.client().create_token(NewToken::new().tenant("acme").key("ada")).await.unwrap();
    let sandbox = service
        .client_with(&secret)
        .acquire(Acquire::new("ada").env("API_KEY", "sandbox-value"))
        .await
        .unwrap();
    let leaky = Command::shell(format!(": template-secret sandbox-value call-secret {secret}; cat; exit 3"));
    let leaky = leaky.env("C", "call-secret").input("stdin-secret").id("first");
    for _ in 0..2 {
        sandbox.run(leaky.clone()).await.unwrap();
    }
    sandbox.run(Command::shell("sleep 600").timeout(Duration::from_millis(50))).await.unwrap();
    sandbox.run(Command::argv(["absent", "a b"])).await.unwrap_err();
    sandbox.write("f", "file-secret").await.unwrap();
    sandbox
        .start(Command::shell("until [ -e go ]; do sleep 0.02; done; exit 7"), OutputMode::Detached)
        .await
        .unwrap();
    // The last records have had no time to reach the database.
    service.restart().await;
    sandbox.write("go", "").await.unwrap();

    let query = AuditQuery::new().all_tenants().key("ada").token_id(&token.id);
    let records = async || service.client().audit(&query, 100, None).await.unwrap().records;
    until("all have ended", async || records().await.iter().all(|record| record.outcome.is_some())).await;
    let lines = records()
        .await
        .into_iter()
        .rev()
        .map(|record| format!("{} | {} | {}", record.action, record.detail, record.outcome.unwrap()));
    assert_eq!(
        lines.collect::<Vec<_>>(),
        [
            "sandbox.create | default | ok",
            "command | : *** *** *** ***; cat; exit 3 | exited 3",
            "command | : *** *** *** ***; cat; exit 3 | repeat",
            "command | sleep 600 | timed out",
            "command | absent 'a b' | failed: program not found",
            "file.write | f | ok",
            "command | until [ -e go ]; do sleep 0.02; done; exit 7 | exited 7",
            "file.write | go | ok",
        ]
    );
    for text in ["template-secret", "call-secret", "stdin-secret", "file-secret", &secret] {
        assert!(!service.holds(text), "{text}");
    }
    assert_eq!(sandbox.usage().await.unwrap().totals.commands, 3);

    let shown = service.json(&["audit", "--action", "file", "--since", "1h", "-n", "1"]).await;
    assert_eq!([&shown[0]["detail"], &shown[0]["tenant"], &shown[0]["token"]], ["go", "acme", &token.id]);
    let first = service.client().audit(&query, 5, None).await.unwrap();
    let rest = service.client().audit(&query, 5, first.next.as_deref()).await.unwrap();
    assert_eq!(([first.records, rest.records].concat(), rest.next), (records().await, None));
}

#[tokio::test]
async fn old_records_go_but_not_that_of_a_running_command() {
    let service =
        Service::with("reconcile_every = \"200ms\"\n[audit]\ndelete_after = \"1s\"\ncommand_text = false")
            .await;
    let (client, sandbox) = (service.client(), service.sandbox("default").await);
    sandbox.start(Command::shell("sleep 600"), OutputMode::Detached).await.unwrap();
    sh(&sandbox, "true").await;
    let records = async || client.audit(&AuditQuery::new(), 10, None).await.unwrap().records;
    until("one is left", async || records().await.len() == 1).await;
    assert!(
        matches!(&records().await[0], record if record.outcome.is_none() && record.detail.starts_with("sha256:"))
    );
    let stored = async || client.events(EventQuery::new().stored_only()).await.unwrap().next().await.unwrap();
    until("the events are gone", async || stored().await.is_none()).await;
}

#[tokio::test]
async fn usage_adds_up_over_starts_and_outlives_the_sandbox() {
    let service = Service::with("metrics_listen = \"127.0.0.1:0\"").await;
    let (began, client, sandbox) = (SystemTime::now(), service.client(), service.sandbox("default").await);
    for _ in 0..2 {
        sh(&sandbox, "python -c 'import time\nwhile time.process_time() < 0.5: pass'").await;
        sandbox.stop().await.unwrap();
    }
    sh(&sandbox, "head -c 10M /dev/urandom > f; head -c 50M /dev/zero > /dev/shm/f").await;
    let usage = sandbox.usage().await.unwrap();
    assert!(
        (10 << 20..11 << 20).contains(&usage.disk_bytes) && usage.memory_bytes >= 50 << 20 && usage.pids > 1,
        "{usage:?}"
    );
    assert!(usage.totals.cpu_time >= Duration::from_secs(1) && usage.totals.commands == 3, "{usage:?}");
    assert!((Duration::from_secs(1)..began.elapsed().unwrap()).contains(&usage.totals.running_time));
    assert!(
        sandbox.usage().await.unwrap().totals.cpu_time < usage.totals.cpu_time + Duration::from_millis(400)
    );
    assert_eq!(service.json(&["usage"]).await["used"]["memory_bytes"], 1 << 30);

    let log = service.log();
    let address = log.split("serving metrics address=").nth(1).unwrap().lines().next().unwrap();
    let scraper = reqwest::Client::builder().no_proxy().build().unwrap();
    let metrics =
        scraper.get(format!("http://{address}/metrics")).send().await.unwrap().text().await.unwrap();
    for line in [
        "berth_sandboxes{state=\"running\"} 1",
        "berth_calls_total{method=\"Run\",result=\"ok\"} 3",
        "berth_commands_total{end=\"exited\"} 3",
    ] {
        assert_has(&metrics, line);
    }
    assert_eq!(service.json(&["metrics"]).await["berth_held_cpus"], 1.0);

    sandbox.destroy().await.unwrap();
    let tenant = client.usage().await.unwrap();
    assert!(
        tenant.sandboxes == 0
            && tenant.totals.commands == 3
            && tenant.totals.cpu_time >= usage.totals.cpu_time
    );
    let events = service.berth(&["events", "--no-follow", "--json"]).await.ok();
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(events.lines().last().unwrap()).unwrap()["state"],
        "destroyed"
    );
}
