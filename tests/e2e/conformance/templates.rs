//! What templates and clients may set: limits, root, a runtime and labels.

use berth_client::{Acquire, ErrorKind};
use serde_json::json;

use crate::support::{engine::*, *};

#[tokio::test]
async fn a_client_can_lower_a_limit_and_never_raise_one() {
    let service = Service::start().await;
    let (client, small) = (service.client(), || Acquire::new("ada").template("small"));
    let raised = [
        small().memory_bytes(129 << 20),
        small().cpus(1.5),
        small().cpus(f64::NAN),
        small().pids(65),
        small().disk_bytes(1 << 30),
        small().memory_bytes(1),
    ];
    for acquire in raised {
        assert_fails(client.acquire(acquire).await, ErrorKind::InvalidArgument, "the template's");
    }
    let made = service
        .json(&["create", "ada", "--memory", "64MiB", "--cpus", "0.5", "--pids", "32", "--disk", "16MiB"])
        .await;
    assert_eq!(
        made["limits"],
        json!({ "memory_bytes": 64 << 20, "cpus": 0.5, "pids": 32, "disk_bytes": 16 << 20 })
    );
    let sandbox = client.sandbox("ada").await.unwrap();
    docker(&["rm", "--force", &container_of(&sandbox)]);
    assert_ne!(run(&sandbox, "head -c 20M /dev/zero > f").await.exit_code(), Some(0));
    let host = inspect(&container_of(&sandbox))["HostConfig"].take();
    let [memory, pids] = host::engine_limits(64 << 20, 32);
    assert_eq!([&host["Memory"], &host["NanoCpus"], &host["PidsLimit"]], [memory, 500_000_000, pids]);
    service.berth(&["create", "ada", "--pids", "16"]).await.assert_fails(1, &["already"]);
}

#[tokio::test]
async fn a_template_can_give_root_or_name_a_runtime() {
    let config = "[templates.root]\nroot = true\n[templates.named]\nruntime = \"io.containerd.runc.v2\"\n[templates.absent]\nruntime = \"absent\"";
    let service = Service::with(config).await;
    let root = service.sandbox("root").await;
    root.write("/etc/motd", "written\n").await.unwrap();
    assert_eq!(
        sh(&root, "id -u; cat /etc/motd; touch /usr/bin/x; chown 5 /usr/bin/x; chmod 700 /usr/bin/x").await,
        "0\nwritten\n"
    );
    // gVisor lets root make a device file, but has no device of the host's behind it.
    assert_ne!(
        run(&root, "mount -t tmpfs none /mnt || { mknod /dev/x b 7 0 && : < /dev/x; }").await.exit_code(),
        Some(0)
    );
    root.stop().await.unwrap();
    assert_eq!(sh(&root, &format!("cat /etc/motd; {NETWORK_DEVICES}")).await, "written\nlo\n");

    if host::is_podman() {
        let named = service.client().acquire(Acquire::new("k").template("named")).await;
        return assert_fails(named, ErrorKind::SandboxFailed, "containers.conf");
    }
    assert_eq!(
        inspect(&container_of(&service.sandbox("named").await))["HostConfig"]["Runtime"],
        "io.containerd.runc.v2"
    );
    assert_fails(
        service.client().acquire(Acquire::new("k").template("absent")).await,
        ErrorKind::SandboxFailed,
        "daemon.json",
    );
}

#[tokio::test]
async fn labels_select_sandboxes() {
    let service = Service::start().await;
    let odd = "a'\"$.[0] 李";
    for (key, plan) in [("a", "plan=free"), ("b", "plan=paid"), ("c", "plan=paid")] {
        service
            .berth(&["create", key, "--template", "busybox", "-l", plan, "-l", &format!("{odd}={key}=")])
            .await
            .ok();
    }
    let keys = async |labels: &[(&str, &str)]| {
        service
            .client()
            .list_labelled(labels.iter().copied())
            .await
            .unwrap()
            .into_iter()
            .map(|info| info.key)
            .collect::<String>()
    };
    assert_eq!(
        [
            keys(&[]).await,
            keys(&[("plan", "paid")]).await,
            keys(&[("plan", "paid"), (odd, "c=")]).await,
            keys(&[("plan", "")]).await
        ],
        ["abc", "bc", "c", ""]
    );
    assert_eq!(
        service.json(&["label", "a", "plan=paid", "--remove", odd]).await["labels"],
        json!({ "plan": "paid" })
    );
    assert_eq!(service.json(&["ls", "-l", "plan=paid"]).await.as_array().unwrap().len(), 3);
    let many = (0..32).map(|n| (n.to_string(), Some(String::new())));
    assert_fails(service.client().get("a").await.unwrap().set_labels(many).await, ErrorKind::TooLarge, "32");
}
