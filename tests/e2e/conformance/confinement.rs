//! What a sandbox is promised, seen from inside it and from the engine.

use berth_client::{Command, ErrorKind, OutputMode};
use serde_json::json;

use crate::support::{engine::*, *};

#[tokio::test]
async fn the_defaults_are_hardened_in_any_image() {
    let service = Service::start().await;
    for template in ["default", "busybox"] {
        let sandbox = service.sandbox(template).await;
        assert_eq!(
            sh(&sandbox, &format!("id -u; id -G; ls -A /workspace; {NETWORK_DEVICES}; pwd -P")).await,
            "1000\n1000\nlo\n/workspace\n"
        );
        let status = sh(&sandbox, "cat /proc/self/status").await;
        assert_has(&status, "CapEff:\t0000000000000000");
        assert_has(&status, "CapPrm:\t0000000000000000");
        // gVisor is itself the filter of system calls, and ignores set-user-ID bits.
        if !host::is_gvisor() {
            assert_has(&status, "NoNewPrivs:\t1");
            assert_has(&status, "Seccomp:\t2");
        }
        sh(
            &sandbox,
            "for d in . $HOME /tmp /large_tool_results /conversation_history; do touch $d/x || exit; done",
        )
        .await;
        assert_eq!(
            sh(&sandbox, "printf '#!/bin/sh\\necho ran' > /tmp/s; chmod +x /tmp/s; /tmp/s").await,
            "ran\n"
        );
        for forbidden in [
            "touch /x",
            "touch /bin/x",
            "ls /.berth/private",
            "ls /.berth/run",
            "rm /.berth/bin/berth-guest",
            "exec 3< /proc/1/mem",
        ] {
            assert_ne!(run(&sandbox, forbidden).await.exit_code(), Some(0), "{forbidden}");
        }

        let container = inspect(&container_of(&sandbox));
        let host = &container["HostConfig"];
        let limits = ["ReadonlyRootfs", "NetworkMode", "Memory", "MemorySwap", "NanoCpus", "PidsLimit"]
            .map(|name| host[name].clone());
        let [memory, pids] = host::engine_limits(1 << 30, 256);
        assert_eq!(json!(limits), json!([true, "none", memory, memory, 1_000_000_000, pids]));
        let is_own = |mount: &serde_json::Value| {
            let source = mount["Source"].as_str().unwrap();
            let is_system_file = source.contains("/volumes/berth-guest-") && mount["RW"] == false;
            is_system_file || source.contains(&format!("/volumes/berth-{}-", sandbox.id()))
        };
        assert!(
            container["Mounts"]
                .as_array()
                .unwrap()
                .iter()
                .all(|mount| mount["Type"] != "bind" || is_own(mount))
        );
    }
}

#[tokio::test]
async fn file_calls_have_only_the_users_rights() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    sh(&sandbox, "ln -s /.berth/private/ledger ledger; echo secret > locked; chmod 000 locked; echo kept > fixed; chmod 444 fixed").await;
    for path in ["ledger", "locked", "/etc/shadow", "/proc/1/mem", "/proc/self/mem", "/proc/thread-self/mem"]
    {
        assert_fails(sandbox.read(path, 0, 1).await, ErrorKind::FilePermissionDenied, "");
        assert_fails(sandbox.download(path).await, ErrorKind::FilePermissionDenied, "");
    }
    assert_fails(sandbox.write("ledger", "x").await, ErrorKind::FilePermissionDenied, "");
    assert_fails(sandbox.write("fixed", "x").await, ErrorKind::FilePermissionDenied, "fixed");
    assert_fails(sandbox.download_tree("/.berth/private").await, ErrorKind::FilePermissionDenied, "");
    // The guest's own descriptors, the ledger's among them, are no way in either.
    for descriptor in 0..32 {
        assert!(
            sandbox.download(&format!("/proc/self/fd/{descriptor}")).await.err().is_some()
                || is_public(&sandbox, descriptor).await
        );
    }
    sandbox.write("made/by/api", "x").await.unwrap();
    assert_eq!(sh(&sandbox, "stat -c '%u:%g %a' made made/by/api").await, "1000:1000 755\n1000:1000 644\n");
}

/// The cgroup's counters are open in the guest, and anyone may read those.
async fn is_public(sandbox: &berth_client::Sandbox, descriptor: u32) -> bool {
    sandbox.stat(&format!("/proc/self/fd/{descriptor}")).await.unwrap().mode & 0o004 != 0
}

#[tokio::test]
async fn one_user_cannot_reach_anothers_port_or_files() {
    let service = Service::start().await;
    let client = service.client();
    let (ada, bob) = tokio::try_join!(client.sandbox("ada"), client.sandbox("bob")).unwrap();
    ada.write("secret", "ada's").await.unwrap();
    ada.start(Command::shell("python -m http.server 8000"), OutputMode::Detached).await.unwrap();
    until("the server listens", async || run(&ada, "curl -s 127.0.0.1:8000/secret").await.text() == "ada's")
        .await;
    // 7 is curl's "could not connect".
    assert_eq!(run(&bob, "curl -s 127.0.0.1:8000/secret").await.exit_code(), Some(7));
    assert_eq!(sh(&bob, "ls -A").await, "");
}
