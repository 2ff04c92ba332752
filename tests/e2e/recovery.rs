//! Crashes, a lost database, and an engine that goes away.

use std::{fs, time::Duration};

use berth_client::{Acquire, Cause, Command, End, ErrorKind, OutputMode, SandboxState};

use crate::support::{engine::*, *};

const BUSY: &str = "reconcile_every = \"300ms\"\n[templates.default]\nimage = \"berth-test-busybox\"\n";

#[tokio::test]
async fn a_lost_database_deletes_no_workspace_and_recover_finds_the_owners() {
    for policy in ["auto", "watched"] {
        let mut service = Service::with(&format!("disk_limit = \"{policy}\"\n{BUSY}warm = 1")).await;
        let (client, acme) = (service.client(), service.tenant("acme").await);
        let running =
            acme.acquire(Acquire::new("李 running").env("OWN", "kept").label("plan", "paid")).await.unwrap();
        let (removed, retaken) =
            (client.sandbox("removed").await.unwrap(), client.sandbox("retaken").await.unwrap());
        for sandbox in [&running, &removed, &retaken] {
            sandbox.write("f", sandbox.key().to_owned()).await.unwrap();
        }
        let snapshot = removed.snapshot("saved").await.unwrap();
        retaken.stop().await.unwrap();
        until("the pool is full", async || client.templates().await.unwrap()[0].warm_ready == 1).await;
        service.lose_database();
        docker(&["rm", "--force", &container_of(&removed)]);
        service.configure(BUSY);
        service.launch().await;

        until("it has reconciled", async || service.log().contains("has 3 workspaces")).await;
        assert_eq!((service.made.running().len(), service.made.containers().len()), (0, 2));
        client.sandbox("retaken").await.unwrap().write("f", "newer").await.unwrap();
        assert_eq!(service.json(&["recover", "--dry-run"]).await.as_array().unwrap().len(), 4);
        assert_eq!(client.list().await.unwrap().len(), 1);
        service.berth(&["recover"]).await.ok();

        let found = service.tenant("acme").await.list_labelled([("plan", "paid")]).await.unwrap();
        assert_eq!((&*found[0].id, found[0].state), (running.id(), SandboxState::Stopped));
        assert_eq!(
            sh(&service.tenant("acme").await.sandbox("李 running").await.unwrap(), "cat f; echo $OWN").await,
            "李 runningkept\n"
        );
        let renamed = format!("retaken.recovered-{:.8}", retaken.id());
        for (key, content) in [("removed", "removed"), ("retaken", "newer"), (&renamed, "retaken")] {
            assert_eq!(sh(&client.get(key).await.unwrap(), "cat f").await, content);
        }
        assert_eq!(client.snapshots(None).await.unwrap()[0].sha256, snapshot.sha256);
        assert_eq!(service.json(&["recover"]).await, serde_json::json!([]));
    }
}

#[tokio::test]
async fn the_default_instance_outlives_the_database() {
    let mut service = Service::on_sqlite("");
    fs::write(service.path("berth.toml"), BUSY).unwrap();
    service.launch().await;
    service.made = Labelled::instance(fs::read_to_string(service.path("data/instance")).unwrap().trim());
    let sandbox = service.sandbox("default").await;
    sandbox.write("f", "kept").await.unwrap();
    service.lose_database();
    fs::write(service.path("data/berth.db"), "").unwrap();
    service.launch().await;
    service.berth(&["recover"]).await.ok();
    assert_eq!(sh(&sandbox, "cat f").await, "kept");
}

#[tokio::test]
async fn orphans_go_and_other_containers_are_never_touched() {
    let (service, neighbour) = (Service::with(BUSY).await, Service::with(BUSY).await);
    let theirs = neighbour.sandbox("default").await;
    sh(&theirs, "sleep 600 &").await;
    let mut throwaway = cli::berth_in(service.folder(), &["run", "-c", "cat; echo unharmed"]);
    let mut throwaway =
        throwaway.env("BERTH_CONFIG", "berth.toml").stdin(std::process::Stdio::piped()).spawn().unwrap();
    until("it runs", async || service.made.running().len() == 1).await;

    let instance = format!("berth.instance={}", service.instance());
    let [unit, misnamed, foreign] = [(); 3].map(|()| uuid::Uuid::new_v4().simple().to_string());
    for (name, label) in [
        (&unit, format!("berth.unit={unit}")),
        (&misnamed, format!("berth.unit={foreign}")),
        (&foreign, "a=b".into()),
    ] {
        docker(&[
            "create",
            "--name",
            &format!("berth-{name}"),
            "--label",
            &instance,
            "--label",
            &label,
            BUSYBOX,
        ]);
    }
    until("the orphans are gone", async || service.made.containers().len() == 1).await;
    drop(throwaway.stdin.take());
    assert_eq!(cli::wait(throwaway).await.ok(), "unharmed\n");
    assert_has(&sh(&theirs, "ps").await, "sleep 600");
}

#[tokio::test]
async fn what_is_changed_behind_its_back_is_noticed_and_mended() {
    let service = Service::with(BUSY).await;
    let sandbox = service.sandbox("default").await;
    sh(&sandbox, "echo kept > f; sleep 600 &").await;
    docker(&["pause", &container_of(&sandbox)]);
    assert_has(&sh(&sandbox, "ps").await, "sleep 600");
    docker(&["kill", &container_of(&sandbox)]);
    until_state(&sandbox, SandboxState::Stopped).await;
    assert_eq!(sandbox.info().await.unwrap().last_stop.unwrap().1, Cause::Died);
    let next = run(&sandbox, "cat f").await;
    assert_eq!(next.text(), "kept\n");
    assert_has(&next.outcome.notices[0].message, "background processes");
}

#[tokio::test]
async fn calls_fail_while_the_engine_is_away_and_work_when_it_returns() {
    let service = Service::prepare(&format!("{BUSY}pause_after = \"1s\"\nstop_after = \"2s\""))
        .proxied()
        .started()
        .await;
    let (client, sandbox) = (service.client(), service.sandbox("default").await);
    let command = Command::shell("until [ -e go ]; do sleep 0.05; done");
    let process = sandbox.start(command, OutputMode::Detached).await.unwrap();
    let gauge = async |line: &str| until(line, async || client.metrics().await.unwrap().contains(line)).await;

    for silent in [false, true] {
        if silent {
            service.engine().set_silent(true);
            service.engine().cut();
        } else {
            service.engine().set_down(true);
        }
        assert_fails(sandbox.ls("").await, ErrorKind::RuntimeUnavailable, "cannot reach Docker");
        assert_fails(client.sandbox("new").await, ErrorKind::RuntimeUnavailable, "cannot reach Docker");
        gauge("berth_engine_up 0").await;
        assert_eq!(client.list().await.unwrap().len(), 1);
        service.engine().set_silent(false);
        service.engine().set_down(false);
        gauge("berth_engine_up 1").await;
        until("it answers", async || sandbox.ls("").await.is_ok()).await;
    }
    sandbox.write("go", "").await.unwrap();
    assert_eq!(process.wait().await.unwrap().end, End::Exited(0));
    client.sandbox("new").await.unwrap();
}

#[tokio::test]
async fn an_old_backup_of_the_database_deletes_no_workspace() {
    let mut service = Service::on_sqlite(&format!("{BUSY}warm = 1")).started().await;
    let client = service.client();
    let renewed = client.acquire(Acquire::new("renewed").lifetime(Duration::from_hours(1))).await.unwrap();
    until("the pool is full", async || client.templates().await.unwrap()[0].warm_ready == 1).await;
    let open = async |name| sqlx::SqlitePool::connect(service.path(name).to_str().unwrap()).await.unwrap();
    let live = open("data/berth.db").await;
    sqlx::query("VACUUM INTO ?").bind(service.path("backup.db").to_str()).execute(&live).await.unwrap();
    live.close().await;
    // As the copy would look two days later.
    let backup = open("backup.db").await;
    let age = "UPDATE heartbeat SET at = at - 172800000; \
               UPDATE sandboxes SET details = json_set(details, '$.expires_at.secs_since_epoch', unixepoch() - 169200)";
    sqlx::raw_sql(age).execute(&backup).await.unwrap();
    backup.close().await;

    let from_the_pool = client.sandbox("later").await.unwrap();
    for sandbox in [&renewed, &from_the_pool] {
        sandbox.write("f", "kept").await.unwrap();
    }
    service.lose_database();
    fs::rename(service.path("backup.db"), service.path("data/berth.db")).unwrap();
    service.launch().await;
    until("it is recovered", async || {
        client.recover(false).await.is_ok() && client.get("later").await.is_ok()
    })
    .await;
    for sandbox in [&renewed, &from_the_pool] {
        assert_eq!(sh(sandbox, "cat f").await, "kept");
    }
    renewed.renew(Some(Duration::from_hours(1))).await.unwrap();
}
