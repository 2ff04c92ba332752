//! `berth backup`.

use std::{fs, path::PathBuf};

use berth_client::{
    Acquire, AuditQuery, Command, Decision, End, ErrorKind, EventQuery, NewSecret, NewToken, QuotaChange,
    QuotaField, SandboxState, ThreadStatus,
};
use rustix::process::Signal;
use serde_json::json;

use crate::support::{
    agents::{Listening, new_thread, turn},
    cli::{Finished, finish},
    disks::bytes_below,
    model::ScriptedModel,
    pty::Terminal,
    *,
};

const TEMPLATES: &str = "[templates.default]\nimage = 'berth-test-busybox'\ndisk = '64MiB'\n\
    [templates.admin]\nimage = 'berth-test-busybox'\ndisk = '64MiB'\nsudo = true\n\
    [templates.idle]\nimage = 'berth-test-busybox'\npause_after = '200ms'\n";
const AGENT: &str = "interrupt_on = { delete = true }";

async fn count_events(service: &Service) -> usize {
    let mut events = service.client().events(EventQuery::new().all_tenants().stored_only()).await.unwrap();
    let mut count = 0;
    while events.next().await.unwrap().is_some() {
        count += 1;
    }
    count
}

async fn restore(service: &Service, args: &[&str]) -> Finished {
    service.berth(&[&["backup", "restore", "backups"], args].concat()).await
}

#[tokio::test]
async fn two_tenants_come_back_whole_on_an_empty_host() {
    let model = ScriptedModel::start("127.0.0.1").await;
    for (policy, keys) in [("auto", &["--with-keys", "--data-dir=data"][..]), ("watched", &[])] {
        let mut service =
            Service::on_sqlite(&format!("disk_limit = '{policy}'\n{TEMPLATES}")).started().await;
        let admin = service.client();
        let token = async |tenant| admin.create_token(NewToken::new().tenant(tenant)).await.unwrap().1;
        let (acme_token, other_token) = (token("acme").await, token("other").await);
        let (acme, other) = (service.client_with(&acme_token), service.client_with(&other_token));
        admin.set_quota("acme", QuotaChange::new().limit(QuotaField::Sandboxes, 7.0)).await.unwrap();
        acme.set_secret(NewSecret::new("API_KEY", "quince-and-fig", "api.test")).await.unwrap();

        let running =
            acme.acquire(Acquire::new("李").env("OWN", "kept").label("plan", "paid")).await.unwrap();
        let once = Command::shell("echo ran >> tally").id("once");
        running.run(once.clone()).await.unwrap();
        sh(&running, "head -c 12m /dev/urandom > big; md5sum big > sum; echo before > state").await;
        let snapshot = running.snapshot("saved").await.unwrap();
        sh(&running, "echo after > state").await;
        let stopped = other.acquire(Acquire::new("李").template("admin")).await.unwrap();
        sh(&stopped, "sudo sh -c 'mkdir /app; echo plum > /app/file; chown 7 /app/file; rm /bin/vi'").await;
        stopped.stop().await.unwrap();
        let paused = other.acquire(Acquire::new("paused").template("idle")).await.unwrap();
        paused.write("f", "pear").await.unwrap();
        until_state(&paused, SandboxState::Paused).await;

        let agents = Listening::agents(&service, &model, "agents", AGENT).await;
        let thread = new_thread(&agents.client(&acme_token), "李").await;
        let script =
            json!([["delete", {"file_path": "/workspace/sum"}], ["execute", {"command": "cat state"}]]);
        assert_eq!(turn(&agents.client(&acme_token), &thread, script).await.status, ThreadStatus::Waiting);

        let events = count_events(&service).await;
        let create = async || {
            let mut command = service.command(&[&["backup", "create", "backups", "--json"], keys].concat());
            serde_json::from_str::<serde_json::Value>(
                &finish(command.env("BERTH_AGENT_URL", &agents.url)).await.ok(),
            )
            .unwrap()
        };
        let (first, second) = (create().await, create().await);
        assert!(
            first["added_bytes"].as_u64() > Some(12 << 20) && second["added_bytes"].as_u64() < Some(1 << 20),
            "{second}"
        );
        assert_eq!((count_events(&service).await, state(&paused).await), (events, SandboxState::Paused));
        until("only two containers run", async || service.made.running().len() == 2).await;
        assert_eq!(service.json(&["backup", "verify", "backups"]).await[1]["workspaces"], 3);
        assert!(bytes_below(&service.path("backups")) < 20 << 20);

        drop(agents);
        service.lose_host();
        let old_keys = fs::read(service.path("data/keys.json")).unwrap();
        fs::remove_dir_all(service.path("data")).unwrap();
        let restored = restore(&service, &["--data-dir=data"]).await;
        restored.assert_fails(0, &["3 workspaces", "(berth-test-busybox), which is in no backup"]);
        assert_eq!(restored.stderr.contains("copy the old keys.json"), keys.is_empty());
        assert_eq!(service.path("data/keys.json").exists(), !keys.is_empty());
        if keys.is_empty() {
            fs::write(service.path("data/keys.json"), old_keys).unwrap();
        }
        service.launch().await;

        // Every client has the token that it had before.
        assert_eq!(admin.tenants().await.unwrap().len(), 3);
        assert_eq!(
            (
                acme.usage().await.unwrap().tenant.quota.sandboxes,
                acme.secrets().await.unwrap()[0].problem.clone()
            ),
            (Some(7), None)
        );
        assert_eq!(
            acme.audit(&AuditQuery::new().contains("echo before"), 9, None).await.unwrap().records.len(),
            1
        );
        assert_eq!(acme.list_labelled([("plan", "paid")]).await.unwrap()[0].state, SandboxState::Stopped);
        assert_eq!(running.run(once).await.unwrap().outcome.end, End::Lost);
        assert_eq!(
            sh(&running, "md5sum -c sum; cat tally state; echo $OWN").await,
            "big: OK\nran\nafter\nkept\n"
        );
        let survey = "cat /app/file; stat -c %u /app/file; [ ! -e /bin/vi ]";
        assert_eq!(sh(&stopped.fork("fork").await.unwrap(), survey).await, "plum\n7\n");
        assert_eq!(sh(&stopped, survey).await, "plum\n7\n");
        assert_eq!(other.snapshots(None).await.unwrap(), []);

        let agents = Listening::agents(&service, &model, "data", AGENT).await;
        let threads = agents.client(&acme_token);
        let waiting = threads.thread(&thread).await.unwrap();
        threads.resume(&thread, [Decision::reject(&waiting.approvals[0].id, "No.")]).await.unwrap();
        assert_has(&threads.wait(&thread).await.unwrap().answer.unwrap(), "after");
        running.restore(&snapshot.id).await.unwrap();
        assert_eq!(sh(&running, "md5sum -c sum; cat state").await, "big: OK\nbefore\n");

        // The files of the sandbox that has not run yet go with it.
        paused.destroy().await.unwrap();
        admin.force_delete_tenant("acme").await.unwrap();
        assert_eq!((service.snapshot_files(), service.chunk_files()), (0, 0));
    }
}

fn files_in(service: &Service, folder: &str) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(service.path("backups").join(folder))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    files.sort();
    files
}

#[tokio::test]
async fn a_cut_or_damaged_backup_is_reported_and_a_failed_restore_changes_nothing() {
    let service = Service::on_sqlite(TEMPLATES).started().await;
    let sandbox = service.sandbox("default").await;
    sandbox.write("f", Seeded(1).bytes(2 << 20)).await.unwrap();
    service.berth(&["backup", "verify", "backups"]).await.assert_fails(1, &["holds no backups"]);
    service.berth(&["backup", "create", "data"]).await.assert_fails(1, &["holds other data"]);
    service.berth(&["backup", "create", "backups", "--with-keys"]).await.assert_fails(1, &["--identity-dir"]);
    let mut as_tenant = service.command(&["backup", "create", "backups"]);
    let token = service.client().create_token(NewToken::new().tenant("acme")).await.unwrap().1;
    finish(as_tenant.env("BERTH_TOKEN", token)).await.assert_fails(1, &["an admin's token"]);
    let id = service.berth(&["backup", "create", "backups"]).await.ok();
    restore(&service, &["--data-dir=data"]).await.assert_fails(1, &["is not empty"]);

    fs::create_dir(service.path("empty")).unwrap();
    let largest =
        files_in(&service, "chunks").into_iter().max_by_key(|file| file.metadata().unwrap().len()).unwrap();
    let index = files_in(&service, "backups").pop().unwrap();
    for file in [&largest, &files_in(&service, "manifests")[0], &index] {
        let whole = fs::read(file).unwrap();
        let mut changed = whole.clone();
        changed[whole.len() / 2] ^= 1;
        for content in [Some(&changed[..]), Some(&whole[..whole.len() - 1]), None] {
            content.map_or_else(|| fs::remove_file(file), |content| fs::write(file, content)).unwrap();
            let cause = if content.is_none() && *file == index { "unfinished" } else { "damaged" };
            service.berth(&["backup", "verify", "backups"]).await.assert_fails(1, &[id.trim(), cause]);
            for folder in ["--data-dir=empty", "--data-dir=new"] {
                restore(&service, &[folder]).await.assert_fails(1, &[id.trim(), cause]);
            }
            assert!(
                fs::read_dir(service.path("empty")).unwrap().count() == 0 && !service.path("new").exists()
            );
        }
        fs::write(file, whole).unwrap();
    }

    // The next backup does not rely on a chunk that has gone.
    fs::remove_file(&largest).unwrap();
    service.berth(&["backup", "create", "backups", "--keep=1"]).await.ok();
    service.berth(&["backup", "verify", "backups"]).await.ok();
    fs::write(service.path("backups/backups/99990101.v2.zst"), "").unwrap();
    service.berth(&["backup", "prune", "backups", "--keep=1"]).await.assert_fails(1, &["upgrade Berth"]);
}

#[tokio::test]
async fn pruning_keeps_an_older_backup_while_the_newest_is_damaged() {
    let service = Service::on_sqlite(TEMPLATES).started().await;
    let whole = service.berth(&["backup", "create", "backups"]).await.ok();
    let earlier = files_in(&service, "chunks");
    service.berth(&["backup", "create", "backups", "--full"]).await.ok();
    fs::remove_file(files_in(&service, "chunks").iter().find(|file| !earlier.contains(file)).unwrap())
        .unwrap();
    service.berth(&["backup", "prune", "backups", "--keep=1"]).await.ok();
    restore(&service, &["--data-dir=new", "--backup", whole.trim()]).await.ok();
}

#[tokio::test]
async fn a_terminal_shows_the_progress() {
    let service = Service::on_sqlite(TEMPLATES).started().await;
    service.sandbox("default").await.write("f", Seeded(1).bytes(4 << 20)).await.unwrap();
    for (args, verb) in [
        (&["create", "backups"][..], "saving"),
        (&["verify", "backups"], "checking"),
        (&["restore", "backups", "--data-dir=new"], "restoring"),
    ] {
        let mut terminal = Terminal::spawn(service.command(&[&["backup"], args].concat()));
        terminal.expect(&format!("{verb}, 0 of ")).await;
        terminal.expect(" done, ").await;
        terminal.expect("B/s").await;
        assert_eq!(terminal.wait().await, 0);
    }
}

#[tokio::test]
async fn a_cut_backup_gives_its_room_back() {
    let service = Service::on_sqlite(TEMPLATES).started().await;
    service.sandbox("default").await.write("f", Seeded(1).bytes(4 << 20)).await.unwrap();
    for _ in 0..2 {
        service.berth(&["backup", "create", "backups"]).await.ok();
        assert!((4 << 20..6 << 20).contains(&bytes_below(&service.path("backups"))));
        fs::remove_file(files_in(&service, "backups").pop().unwrap()).unwrap();
    }
    service.berth(&["backup", "prune", "backups", "--keep=1"]).await.ok();
    assert!(bytes_below(&service.path("backups")) < 1 << 20);
}

#[tokio::test]
async fn a_restore_onto_the_surviving_place_of_the_snapshots_leaves_no_chunk_behind() {
    let mut service = Service::on_sqlite(TEMPLATES);
    service.env.push(("BERTH_SNAPSHOTS", "elsewhere".into()));
    service.launch().await;
    let sandbox = service.sandbox("default").await;
    sandbox.write("f", Seeded(1).bytes(4 << 20)).await.unwrap();
    let snapshot = sandbox.snapshot("").await.unwrap();
    service.berth(&["backup", "create", "backups", "--with-keys", "--data-dir=data"]).await.ok();
    service.lose_host();
    fs::remove_dir_all(service.path("data")).unwrap();
    restore(&service, &["--data-dir=data"]).await.ok();
    service.launch().await;
    sandbox.restore(&snapshot.id).await.unwrap();
    sandbox.destroy().await.unwrap();
    service.client().delete_snapshot(&snapshot.id).await.unwrap();
    until("the chunks have gone", async || bytes_below(&service.path("elsewhere")) < 1 << 20).await;
}

#[tokio::test]
async fn a_fork_that_replaces_its_parent_during_a_backup_is_restored_to_the_configs_place() {
    let service = Service::on_sqlite(TEMPLATES).started().await;
    let (first, parent) =
        (service.client().sandbox("first").await.unwrap(), service.client().sandbox("parent").await.unwrap());
    // The backup is busy with this one for long enough to be stopped before it gets to the parent.
    first.write("f", Seeded(1).bytes(16 << 20)).await.unwrap();
    parent.write("f", "plum").await.unwrap();
    let mut backup = service.command(&["backup", "create", "backups"]).spawn().unwrap();
    let manifests = service.path("backups/manifests");
    until("the database is saved", async || {
        manifests.read_dir().is_ok_and(|mut files| files.next().is_some())
    })
    .await;
    cli::signal(backup.id().unwrap(), Signal::STOP);
    service.berth(&["backup", "create", "backups"]).await.assert_fails(1, &["another `berth backup`"]);
    parent.fork("best").await.unwrap();
    parent.destroy().await.unwrap();
    cli::signal(backup.id().unwrap(), Signal::CONT);
    assert!(backup.wait().await.unwrap().success());

    let mut other = Service::on_sqlite(TEMPLATES);
    other.env.push(("BERTH_SNAPSHOTS", "elsewhere".into()));
    let data = format!("--data-dir={}", other.path("data").display());
    restore(&service, &[&data]).await.ok();
    let other = other.started().await;
    let client = other.client();
    let kept = match client.get("best").await {
        Ok(fork) => fork,
        Err(_) => client.get("parent").await.unwrap(),
    };
    assert_eq!(sh(&kept, "cat f").await, "plum");
    assert!(bytes_below(&other.path("data/snapshots")) < 1 << 20);
}

#[tokio::test]
async fn old_backups_go_with_their_room_and_a_lost_workspace_spoils_no_other() {
    let mut service = Service::on_sqlite(TEMPLATES).started().await;
    let (ada, bob) =
        (service.client().sandbox("ada").await.unwrap(), service.client().sandbox("bob").await.unwrap());
    let mut ids = Vec::new();
    for seed in 0..4 {
        ada.write("f", Seeded(seed).bytes(4 << 20)).await.unwrap();
        ids.push(service.berth(&["backup", "create", "backups", "--keep=2"]).await.ok().trim().to_owned());
    }
    let listed = async |service: &Service| {
        let backups = service.json(&["backup", "ls", "backups"]).await;
        Vec::from_iter(
            backups.as_array().unwrap().iter().map(|backup| backup["id"].as_str().unwrap().to_owned()),
        )
    };
    assert_eq!(listed(&service).await, ids[2..]);
    assert!((8 << 20..10 << 20).contains(&bytes_below(&service.path("backups"))));

    service.remove_storage(&bob).await;
    let partial = service.berth(&["backup", "create", "backups", "--keep=1"]).await;
    partial.assert_fails(1, &["lacks the workspace of \"bob\"", "lost its storage"]);
    assert_eq!(listed(&service).await, [&ids[3], partial.stdout.trim()]);

    // The containers and disks stay, as when a backup is restored by mistake. They are left as they are.
    ada.write("newer", "newer").await.unwrap();
    service.kill();
    fs::remove_dir_all(service.path("data")).unwrap();
    restore(&service, &["--data-dir=data"]).await.assert_fails(1, &["1 workspaces", "\"bob\""]);
    service.launch().await;
    assert!(ada.download("f").await.unwrap().bytes().await.unwrap() == Seeded(3).bytes(4 << 20));
    assert_fails(bob.ls("").await, ErrorKind::StorageLost, "berth reset");
    let found = service.client().recover(false).await.unwrap().found;
    assert_eq!(
        sh(&service.client().get(found[0].recovered_key.clone()).await.unwrap(), "cat newer").await,
        "newer"
    );
}

#[tokio::test]
async fn postgres_is_backed_up_to_a_bucket() {
    let model = ScriptedModel::start("127.0.0.1").await;
    let mut service = Service::on_sqlite(TEMPLATES).on_postgres().started().await;
    let sandbox = service.client().sandbox("ada").await.unwrap();
    sandbox.write("f", "plum").await.unwrap();
    let snapshot = sandbox.snapshot("").await.unwrap();
    let agents = Listening::agents(
        &service,
        &model,
        "agents",
        &format!("serve.database = '{}'", service.stores().url()),
    )
    .await;
    let thread = new_thread(&agents.client(&service.token), "ada").await;
    turn(&agents.client(&service.token), &thread, json!([["execute", {"command": "printf 'a\\0b\\1'"}]]))
        .await;
    let messages = agents.client(&service.token).messages(&thread).await.unwrap();

    let (env, place) = (service.stores().env(), format!("s3://berth/backups-of-{}", service.instance()));
    let mut create = service.command(&["backup", "create", &place]);
    finish(create.envs(env.clone()).env("BERTH_AGENT_URL", &agents.url)).await.ok();
    drop(agents);
    service.lose_host();
    let mut restored = Service::on_sqlite(TEMPLATES);
    finish(restored.command(&["backup", "restore", &place, "--data-dir=data"]).envs(env)).await.ok();
    restored.launch().await;

    let client = restored.client_with(&service.token);
    assert_eq!(client.snapshot(&snapshot.id).await.unwrap().sha256, snapshot.sha256);
    assert_eq!(sh(&client.get("ada").await.unwrap(), "cat f").await, "plum");
    let agents = Listening::agents(&restored, &model, "data", "").await;
    assert_eq!(agents.client(&service.token).messages(&thread).await.unwrap(), messages);
}
