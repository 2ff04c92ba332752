//! What is particular to Kubernetes. These need `scripts/cluster run`, and run one at a time.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering},
};

use berth_client::{
    Acquire, Cause, Client, Command, DiskLimit, End, ErrorKind, Event, NewThread, NoticeKind, Output,
    OutputMode, ProcessLimit, QuotaChange, QuotaField, Sandbox, SandboxState, ThreadStatus,
};
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::{
    cluster::{self, SANDBOXES, kubectl},
    model::ScriptedModel,
    stores::Stores,
    *,
};

async fn pod_name(sandbox: &Sandbox) -> String {
    format!("berth-{}", sandbox.info().await.unwrap().unit)
}

async fn pod_of(sandbox: &Sandbox) -> Value {
    serde_json::from_str(&kubectl(&["get", "pod", SANDBOXES, &pod_name(sandbox).await, "--output=json"]))
        .unwrap()
}

async fn both_replicas() -> [(String, String); 2] {
    until("two replicas are ready", async || cluster::replicas().len() == 2).await;
    cluster::replicas().try_into().unwrap()
}

/// Without holding up the test's other tasks.
async fn slow_kubectl(args: &'static [&'static str]) {
    tokio::task::spawn_blocking(|| kubectl(args)).await.unwrap();
}

#[tokio::test]
async fn a_pod_is_confined_and_the_api_says_what_differs() {
    let service = Service::deployed().await;
    let sandbox = service.sandbox("default").await;
    let survey = "id -u; grep -E 'CapEff|NoNewPrivs|^Seccomp:' /proc/self/status | cut -f2; env | grep -c KUBERNETES; \
        ls /var/run/secrets /.berth/run /.berth/private 2>&1 | grep -cE 'No such|denied'; \
        find / -xdev -writable -not -type l 2>/dev/null | sort | xargs; touch /.berth/trust/x /.berth/bin/x 2>&1 | wc -l";
    assert_eq!(
        sh(&sandbox, survey).await,
        "1000\n0000000000000000\n1\n2\n0\n3\n/conversation_history /home/sandbox /large_tool_results /tmp /var/tmp /workspace\n2\n"
    );
    let template = service.client().templates().await.unwrap().remove(0);
    assert_eq!(
        (template.pauses, template.process_limit, template.disk_limit),
        (false, ProcessLimit::Node, DiskLimit::Watched)
    );
    assert_eq!(
        kubectl(&["get", "networkpolicy", SANDBOXES, "--output=jsonpath={..policyTypes}"]),
        r#"["Ingress","Egress"]"#
    );
    for (verb, what, namespace) in [("get", "secrets", SANDBOXES), ("create", "pods", "--namespace=berth")] {
        let asked = cluster::command(&[
            "auth",
            "can-i",
            verb,
            what,
            namespace,
            "--as=system:serviceaccount:berth:berth",
        ])
        .output();
        assert_eq!(asked.unwrap().stdout, b"no\n");
    }
}

#[tokio::test]
async fn a_hundred_acquires_make_one_pod_a_quota_holds_and_both_nodes_are_used() {
    let (service, replicas) = (Service::deployed().await, both_replicas().await);
    let admin = Client::builder().url(&service.url).token(cluster::token()).build().unwrap();
    admin.set_quota(service.instance(), QuotaChange::new().limit(QuotaField::Sandboxes, 6.0)).await.unwrap();
    let claims = || cluster::list(&["pvc", SANDBOXES]).len();
    until("the pools are full", async || claims() == 2).await;
    let clients = replicas.map(|(_, url)| service.client_at(&url));
    let same = join_all((0..100).map(|n| clients[n % 2].sandbox("one"))).await;
    let ids: BTreeSet<_> = same.iter().map(|sandbox| sandbox.as_ref().unwrap().id()).collect();
    assert_eq!((ids.len(), claims(), cluster::list(&["pods", SANDBOXES]).len()), (1, 3, 3));

    let made = admitted(
        join_all((0..40).map(|n| clients[n % 2].sandbox(format!("k{n}")))).await,
        ErrorKind::QuotaExceeded,
    );
    assert_eq!((made.len(), claims()), (5, 8));
    let pods = join_all(made.iter().map(pod_of)).await;
    assert_eq!(
        BTreeSet::from_iter(pods.iter().map(|pod| pod["spec"]["nodeName"].as_str().unwrap())),
        ["n1", "n2"].into()
    );
}

#[tokio::test]
async fn files_outlive_a_deleted_pod_an_eviction_a_stop_and_a_restore() {
    let service = Service::deployed().await;
    let warm = cluster::list(&["pods", SANDBOXES]);
    let sandbox = service.sandbox("pooled").await;
    let name = pod_name(&sandbox).await;
    assert!(warm.iter().any(|pod| pod["metadata"]["name"] == name));
    sh(&sandbox, "echo kept > note; echo home > ~/note").await;
    let last_stop = async || {
        let info = sandbox.info().await.unwrap();
        (info.last_stop.unwrap().1, info.stop_detail.unwrap_or_default())
    };

    let cut = sandbox.start(Command::shell("sleep 500"), OutputMode::Detached).await.unwrap();
    kubectl(&["delete", "pod", SANDBOXES, &name]);
    assert_eq!(sh(&sandbox, "cat note ~/note").await, "kept\nhome\n");
    assert_eq!(last_stop().await, (Cause::Died, "its pod was deleted".into()));
    assert_eq!(cut.wait().await.unwrap().end, End::Lost);

    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
    std::fs::write(service.path("eviction.json"), eviction.to_string()).unwrap();
    let url = format!("/api/v1/namespaces/berth-sandboxes/pods/{name}/eviction");
    kubectl(&["create", "--raw", &url, "--filename", service.path("eviction.json").to_str().unwrap()]);
    until_state(&sandbox, SandboxState::Stopped).await;
    assert_has(&last_stop().await.1, "EvictionByEvictionAPI");

    let snapshot = sandbox.snapshot("").await.unwrap();
    sh(&sandbox, "echo changed > note").await;
    sandbox.stop().await.unwrap();
    assert_eq!(last_stop().await, (Cause::Requested, String::new()));
    assert!(cluster::list(&["pods", SANDBOXES]).iter().all(|pod| pod["metadata"]["name"] != name));
    assert_eq!(sh(&sandbox, "cat note").await, "changed\n");
    sandbox.restore(&snapshot.id).await.unwrap();
    assert_eq!(sh(&sandbox, "cat note").await, "kept\n");
    service.client().delete_snapshot(&snapshot.id).await.unwrap();

    sandbox.stop().await.unwrap();
    kubectl(&["delete", "pvc", SANDBOXES, &pod_name(&sandbox).await]);
    assert_fails(sandbox.ls("").await, ErrorKind::StorageLost, "claim");
    assert!(sandbox.reset().await.unwrap());
    assert_eq!(sh(&sandbox, "ls -A").await, "");
}

#[tokio::test]
async fn a_fork_bomb_is_killed_at_the_templates_limit() {
    let service = Service::deployed().await;
    // With memory for all that the node allows: at the memory limit the guest cannot promise to be quick.
    let sandbox = service.client().acquire(Acquire::new("bomb").pids(64)).await.unwrap();
    sh(&sandbox, "tail -f /dev/null &").await;
    let bomb = "python -c 'import os\nwhile True:\n try: os.fork() or os.setsid()\n except OSError: pass'";
    let outcome = run(&sandbox, bomb).await.outcome;
    assert_eq!(outcome.end, End::Signalled(9));
    assert!(
        outcome.notices.iter().any(|notice| notice.message.contains("limit of 64 processes")),
        "{outcome:?}"
    );

    sh(&sandbox, &format!("(until [ -e go ]; do sleep .02; done; {bomb}) &")).await;
    sandbox.write("go", "").await.unwrap();
    until("a later command is told", async || match sandbox.run(Command::shell("true")).await {
        Ok(later) => {
            later.outcome.notices.iter().any(|notice| {
                notice.kind == NoticeKind::ProcessLimit && notice.message.contains("were killed")
            })
        }
        // Until it is killed, the bomb may hold every process that the node allows.
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::SandboxBusy, "{error}");
            false
        }
    })
    .await;
    until("they are gone", async || count_processes(&sandbox, "python").await == 0).await;
    assert_eq!((count_processes(&sandbox, "tail").await, sandbox.info().await.unwrap().starts), (1, 1));
}

#[tokio::test]
async fn a_full_resource_quota_is_named() {
    let service = Service::with("[templates.default]\nimage = 'berth-test-busybox'").await;
    kubectl(&["create", "quota", "full", SANDBOXES, "--hard=pods=0"]);
    kubectl(&["wait", "quota/full", SANDBOXES, "--for=jsonpath={.status.used.pods}"]);
    let refused = service.client().sandbox("ada").await;
    kubectl(&["delete", "quota", "full", SANDBOXES]);
    assert_fails(refused, ErrorKind::HostFull, "ResourceQuota");
    until("there is room", async || service.client().sandbox("ada").await.is_ok()).await;
}

#[tokio::test]
async fn a_workspace_moves_from_docker_as_a_snapshot() {
    let template = "[templates.default]\nimage = 'berth-test-busybox'";
    let mut service = Service::on_sqlite(template);
    std::fs::write(service.path("berth.toml"), format!("instance = '{}'\n{template}", service.instance()))
        .unwrap();
    service.launch().await;
    let sandbox = service.client().acquire(Acquire::new("Zoë").label("plan", "pro")).await.unwrap();
    sh(&sandbox, "echo kept > note; echo home > ~/note").await;
    assert_eq!(service.made.running().len(), 1);
    let snapshot = sandbox.snapshot("moving").await.unwrap();
    assert!(service.terminate().await.success());

    let stores = Stores::new();
    let config = format!("instance = '{}'\nidentity_dir = 'identity'", service.instance());
    std::fs::write(service.path("new.toml"), config).unwrap();
    cli::finish(service.command(&["migrate", "--config=new.toml", "--data-dir=data"]).envs(stores.env()))
        .await
        .ok();
    std::fs::remove_dir_all(service.path("data")).unwrap();
    service.env = stores.env();
    service.configure(template);
    service.use_identity(&service.path("identity"));
    service.launch().await;
    sandbox.restore(&snapshot.id).await.unwrap();
    assert_eq!(sh(&sandbox, "cat note ~/note").await, "kept\nhome\n");
    assert_eq!(pod_of(&sandbox).await["status"]["phase"], "Running");
    assert_eq!(service.client().list_labelled([("plan", "pro")]).await.unwrap()[0].id, sandbox.id());
}

#[tokio::test]
async fn roots_changes_outlive_the_pod_and_a_program_needs_no_proxy() {
    let site = site::Site::start(axum::Router::new().fallback(async || "fig"), None).await;
    let mut service = Service::with(&format!(
        "[templates.default]\nimages = ['berth-test-*']\nsudo = true\ndisk = '1GiB'\nallow = ['127.0.0.1:{}']\n\
         [templates.data]\nmounts = {{ '/rows' = 'rows' }}\n[volumes.rows]\nclaim = 'no-such-claim'",
        site.port
    ))
    .await;
    let sandbox = service.client().acquire(Acquire::new("ada").image("berth-test-busybox")).await.unwrap();
    sh(&sandbox, "sudo sh -c 'mkdir /app; echo plum > /app/file; chown 7 /app/file; rm /bin/vi'").await;
    let fork = sandbox.fork("fork").await.unwrap();
    kubectl(&["delete", "pod", SANDBOXES, &pod_name(&sandbox).await]);
    for sandbox in [&sandbox, &fork] {
        let seen = sh(sandbox, "cat /app/file; stat -c %u /app/file; id -u; [ ! -e /bin/vi ]").await;
        assert_eq!(seen, "plum\n7\n4321\n");
    }

    let request = format!("wget -q -Y off -O - http://127.0.0.1:{}/", site.port);
    assert_has(&sh(&fork, &request).await, "fig");
    let missing = service.client().acquire(Acquire::new("bob").template("data")).await;
    assert_fails(missing, ErrorKind::SandboxFailed, "no-such-claim");

    // The fork's own claim stands in for one that the operator has filled.
    fork.write("/workspace/row", "quince").await.unwrap();
    let claim = pod_name(&fork).await;
    let template = "[templates.data]\nimage = 'berth-test-busybox'\nsudo = true\ndisk = '1GiB'\nmounts = { '/rows' = 'rows' }";
    service.configure(&format!("[templates.default]\n{template}\n[volumes.rows]\nclaim = '{claim}'"));
    service.restart().await;
    let reader = service.sandbox("data").await;
    assert_has(&run(&reader, "sudo touch /rows/new").await.text(), "Read-only file system");
    let seen =
        sh(&reader, "cat /rows/workspace/row; grep -c ^processor /proc/cpuinfo; head -1 /proc/meminfo").await;
    let memory = (reader.info().await.unwrap().limits.memory_bytes >> 10).to_string();
    assert_eq!(Vec::from_iter(seen.split_whitespace()), ["quince1", "MemTotal:", &memory, "kB"]);
}

#[tokio::test]
async fn a_killed_replica_and_a_rolling_restart_lose_no_output_and_repeat_nothing() {
    let (service, replicas) = (Service::deployed().await, both_replicas().await);
    let client = service.client();
    let sandboxes = join_all(["a", "b", "c"].map(|key| client.sandbox(key))).await;
    let (sandboxes, is_over) =
        (sandboxes.into_iter().map(Result::unwrap).collect::<Vec<_>>(), AtomicBool::new(false));
    let counting = sandboxes[1..].iter().map(async |sandbox| {
        let mut count = 0;
        while !is_over.load(Ordering::Relaxed) {
            count += 1;
            assert_eq!(sh(sandbox, "echo >> tally; sleep 0.05; wc -l < tally").await, format!("{count}\n"));
        }
    });
    let streaming = async {
        let script =
            "n=0; until [ -e over ]; do seq $((n + 1)) $((n += 1000)); sleep 0.02; done; echo $n > last";
        let process = sandboxes[0]
            .start(Command::shell(script).max_output_bytes(64 << 10), OutputMode::Streamed)
            .await
            .unwrap();
        let (mut events, mut output) = (process.events(0), Vec::new());
        while let Event::Output(piece) = events.next().await.unwrap() {
            let Output::Stdout(data) = piece else { panic!("{piece:?}") };
            output.extend(data);
        }
        let last: u32 = sh(&sandboxes[0], "cat last").await.trim().parse().unwrap();
        assert!(output == (1..=last).map(|number| format!("{number}\n")).collect::<String>().as_bytes());
    };
    let disrupting = async {
        until_exists(&sandboxes[1], "tally").await;
        // Each in turn, so that whichever has the client's connection dies under it.
        for (name, _) in &replicas {
            cluster::kill_replica(name);
            until("it has ended", async || cluster::restarts(name) > 0).await;
            both_replicas().await;
        }
        slow_kubectl(&["rollout", "restart", "deployment/berth", "--namespace=berth"]).await;
        slow_kubectl(&["rollout", "status", "deployment/berth", "--namespace=berth", "--timeout=2m"]).await;
        let is_left =
            |(name, _): &(String, String)| kubectl(&["get", "pods", "--namespace=berth"]).contains(name);
        until("the old replicas have gone", async || !replicas.iter().any(is_left)).await;
        is_over.store(true, Ordering::Relaxed);
        sandboxes[0].write("over", "").await.unwrap();
    };
    tokio::join!(join_all(counting), streaming, disrupting);
    for sandbox in &sandboxes {
        assert_eq!(sandbox.info().await.unwrap().starts, 1);
    }
}

#[tokio::test]
async fn a_template_places_its_pods_and_one_that_cannot_start_says_why() {
    assert_fails(
        Service::deployed().await.client().acquire(Acquire::new("a").template("missing")).await,
        ErrorKind::ImageNotFound,
        "berth-test-no-such-image",
    );
    let templates = r#"
        [templates.default]
        kubernetes.node_selector = { "kubernetes.io/hostname" = "n2" }
        kubernetes.tolerations = [{ key = "spot", operator = "Exists", effect = "NoExecute", seconds = 9 }]
        [templates.nowhere]
        kubernetes.node_selector = { zone = "moon" }
        [templates.classless]
        runtime = "kata"
        [templates.diskless]
        kubernetes.storage_class = "granite"
    "#;
    let mut service = Service::with(templates).await;
    let pod = pod_of(&service.sandbox("default").await).await;
    assert_eq!(
        (&pod["spec"]["nodeName"], &pod["spec"]["tolerations"][0]["tolerationSeconds"]),
        (&json!("n2"), &json!(9))
    );

    service.kubernetes += "start_timeout = '3s'\n";
    service.configure(templates);
    service.restart().await;
    let acquire = async |template| service.client().acquire(Acquire::new(template).template(template)).await;
    assert_fails(acquire("nowhere").await, ErrorKind::HostFull, "didn't match Pod's node affinity/selector");
    assert_fails(acquire("classless").await, ErrorKind::SandboxFailed, "RuntimeClass \"kata\" not found");
    assert_fails(acquire("diskless").await, ErrorKind::HostFull, "unbound immediate PersistentVolumeClaims");
    assert_eq!(
        cluster::list(&["pods,pvc", SANDBOXES, &format!("--selector=berth.instance={}", service.instance())])
            .len(),
        2
    );
}

#[tokio::test]
async fn it_serves_only_where_its_test_pods_are_kept_apart() {
    let mut service = Service::prepare("");
    service.kubernetes.clear();
    service.configure("");
    service.env.push(("BERTH_POD_IP", "10.77.0.1".into()));
    cli::finish(&mut service.serve_command())
        .await
        .assert_fails(1, &["reached another", "allow_open_network"]);

    let _inward = cluster::Firewall::against("-p tcp --dport 7421");
    cli::finish(&mut service.serve_command()).await.assert_fails(1, &["reached this service"]);
    // Kept short, since it also keeps the deployed service from opening connections to its database.
    let outward = cluster::Firewall::against("-p tcp --syn -d 10.77.0.1");
    service.launch().await;
    drop(outward);
    assert_has(&service.log(), "the NetworkPolicy is enforced");
    assert_eq!(
        cluster::list(&["pods", SANDBOXES, &format!("--selector=berth.instance={}", service.instance())])
            .len(),
        0
    );

    // With no room for the test, the last verdict stands.
    service.kubernetes += "start_timeout = '1s'\n";
    service.configure("[templates.default]\nkubernetes.node_selector = { zone = 'moon' }");
    service.restart().await;
    assert_has(&service.log(), "passed its last test");
}

#[tokio::test]
async fn the_deployed_agent_service_runs_a_command_in_a_pod() {
    let (service, _model) = (Service::deployed().await, ScriptedModel::at("10.77.0.1", 7480).await);
    let agents = Client::builder().url(cluster::AGENTS_URL).token(&service.token).build_agents().unwrap();
    let thread = agents.create_thread(NewThread::new().user("ada")).await.unwrap();
    agents.start(&thread.id, json!([["execute", {"command": "echo $((6 * 7))"}]]).to_string()).await.unwrap();
    let ended = agents.wait(&thread.id).await.unwrap();
    assert_eq!(ended.status, ThreadStatus::Finished, "{ended:?}");
    assert_has(&ended.answer.unwrap(), "42");
    agents.delete_thread(&thread.id).await.unwrap();
}

#[tokio::test]
async fn a_backup_from_docker_is_restored_onto_the_cluster() {
    let templates = "[templates.default]\nimage = 'berth-test-busybox'\nsudo = true\ndisk = '1GiB'";
    let mut service = Service::on_sqlite(templates);
    std::fs::write(service.path("berth.toml"), format!("instance = '{}'\n{templates}", service.instance()))
        .unwrap();
    service.launch().await;
    let sandbox = service.tenant("acme").await.sandbox("ada").await.unwrap();
    sh(&sandbox, "echo before > state; sudo sh -c 'mkdir /app; echo plum > /app/file; rm /bin/vi'").await;
    let snapshot = sandbox.snapshot("").await.unwrap();
    sh(&sandbox, "echo after > state").await;
    assert_eq!(service.made.running().len(), 1);
    service.berth(&["backup", "create", "backups"]).await.ok();

    service.lose_host();
    std::fs::remove_dir_all(service.path("data")).unwrap();
    service.berth(&["backup", "restore", "backups", "--data-dir=data"]).await.ok();
    service.configure(templates);
    service.launch().await;
    let survey = "cat state /app/file; [ ! -e /bin/vi ]";
    assert_eq!(sh(&sandbox, survey).await, "after\nplum\n");
    assert_eq!(pod_of(&sandbox).await["status"]["phase"], "Running");
    sandbox.restore(&snapshot.id).await.unwrap();
    assert_eq!(sh(&sandbox, survey).await, "before\nplum\n");
}
