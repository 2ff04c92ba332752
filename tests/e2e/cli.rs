//! The client commands, against a service at `BERTH_URL`.

use std::{fs, os::unix::fs::PermissionsExt, process::Stdio};

use rustix::process::Signal;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{cli::*, *};

#[tokio::test]
async fn exec_passes_exact_bytes_and_exit_codes() {
    let service = Service::start().await;
    let finished = service.berth(&["exec", "ada", "-c", r"printf 'p\000\377'; printf err >&2; exit 7"]).await;
    assert_eq!((&finished.bytes[..], finished.stderr.as_str(), finished.code), (&b"p\0\xff"[..], "err", 7));
    assert_eq!(
        service
            .berth(&[
                "exec",
                "ada",
                "-e",
                "A=b",
                "-w",
                "/tmp",
                "--",
                "sh",
                "-c",
                "echo $A $PWD \"$0\"",
                "x; y"
            ])
            .await
            .ok(),
        "b /tmp x; y\n"
    );

    let timed = service.berth(&["exec", "ada", "--timeout", "1s", "-c", "echo go; sleep 500"]).await;
    timed.assert_fails(124, &["timed out"]);
    assert_eq!(timed.stdout, "go\n");
    service.berth(&["exec", "ada", "-c", "kill -TERM $$"]).await.assert_fails(143, &["signal 15"]);
    service.berth(&["exec", "ada", "--", "nosuch"]).await.assert_fails(127, &["nosuch"]);

    for _ in 0..2 {
        assert_eq!(
            service.berth(&["exec", "ada", "--id", "once", "-c", "echo t >> tally; cat tally"]).await.ok(),
            "t\n"
        );
    }
    service
        .berth(&["exec", "ada", "--id", "once", "-c", "true"])
        .await
        .assert_fails(125, &["different command"]);
}

#[tokio::test]
async fn exec_works_in_the_middle_of_a_pipe() {
    let service = Service::start().await;
    let data = Seeded(3).bytes(20 << 20);
    let mut cat = service.command(&["exec", "ada", "--", "cat"]).stdin(Stdio::piped()).spawn().unwrap();
    let mut stdin = cat.stdin.take().unwrap();
    let (finished, ()) = tokio::join!(wait(cat), async {
        stdin.write_all(&data).await.unwrap();
        drop(stdin);
    });
    assert!(finished.code == 0 && finished.bytes == data);

    // Its input never ends, and its reader leaves early.
    let mut yes = service.command(&["exec", "ada", "--", "yes"]).stdin(Stdio::piped()).spawn().unwrap();
    let _open = yes.stdin.take();
    yes.stdout.take().unwrap().read_exact(&mut [0; 10]).await.unwrap();
    let finished = wait(yes).await;
    assert_eq!((finished.code, finished.stderr.as_str()), (141, ""));
    assert_eq!(count_processes(&service.client().get("ada").await.unwrap(), "yes").await, 0);
}

#[tokio::test]
async fn ctrl_c_stops_the_remote_command() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    let exec = service
        .command(&["exec", "default", "-c", "setsid sleep 500 & touch begun; sleep 500"])
        .spawn()
        .unwrap();
    until_exists(&sandbox, "begun").await;
    signal(exec.id().unwrap(), Signal::INT);
    assert_eq!(wait(exec).await.code, 130);
    assert_eq!(count_processes(&sandbox, "sleep").await, 0);
}

#[tokio::test]
async fn cp_copies_files_and_folders_every_way() {
    let service = Service::start().await;
    let cp = async |from: &str, to: &str| service.berth(&["cp", from, to]).await;
    let data = Seeded(4).bytes(3_000_001);
    fs::create_dir_all(service.path("project/sub dir")).unwrap();
    fs::write(service.path("project/sub dir/data.bin"), &data).unwrap();
    fs::write(service.path("tool"), "echo ran").unwrap();
    fs::set_permissions(service.path("tool"), fs::Permissions::from_mode(0o755)).unwrap();

    let quiet = cp("tool", "ada@example.com:/workspace").await;
    assert_eq!((quiet.code, quiet.stderr.as_str()), (0, ""));
    cp("project", "ada@example.com:/workspace/").await.ok();
    cp("project/.", "ada@example.com:flat").await.ok();
    let listed =
        service.berth(&["exec", "ada@example.com", "-c", "./tool; find . -type f | sort"]).await.ok();
    assert_eq!(listed, "ran\n./flat/sub dir/data.bin\n./project/sub dir/data.bin\n./tool\n");

    cp("ada@example.com:/workspace/project", "bob:/workspace/copy").await.ok();
    cp("bob:copy", "back").await.ok();
    assert!(fs::read(service.path("back/sub dir/data.bin")).unwrap() == data);
    assert!(cp("bob:copy/sub dir/data.bin", "-").await.bytes == data);
    cp("ada@example.com:tool", "back").await.ok();
    assert_eq!(service.path("back/tool").metadata().unwrap().permissions().mode() & 0o777, 0o755);

    cp("bob:/workspace/nothing", "tool").await.assert_fails(1, &["nothing", "not found"]);
    cp("tool", "bob:/etc/tool").await.assert_fails(1, &["/workspace"]);
    cp("nothing", "carol:/workspace").await.assert_fails(1, &["nothing"]);
    cp("carol:/workspace", ".").await.assert_fails(1, &["carol"]);
    cp("tool", "other").await.assert_fails(1, &["KEY:/path"]);
    assert_eq!(fs::read_to_string(service.path("tool")).unwrap(), "echo ran");
}

#[tokio::test]
async fn a_link_from_a_sandbox_cannot_redirect_a_later_copy() {
    let service = Service::start().await;
    let (sandbox, precious) = (service.sandbox("default").await, service.path("precious"));
    fs::write(&precious, "mine").unwrap();
    sh(&sandbox, &format!("ln -s {} chart.png", precious.display())).await;
    service.berth(&["cp", "default:/workspace/.", "out"]).await.ok();
    sh(&sandbox, "rm chart.png; echo theirs > chart.png").await;
    service.berth(&["cp", "default:chart.png", "out"]).await.assert_fails(1, &["symbolic link"]);
    service.berth(&["cp", "default:/workspace/.", "out"]).await.ok();
    assert_eq!(fs::read_to_string(precious).unwrap(), "mine");
}

#[tokio::test]
async fn ls_stop_and_rm() {
    let service = Service::start().await;
    let odd = "b\u{1b}[2Job";
    for key in ["ada", odd] {
        service.berth(&["exec", key, "--template", "busybox", "--", "true"]).await.ok();
    }
    service.berth(&["stop", "ada"]).await.ok();
    let listed: Value = serde_json::from_str(&service.berth(&["ls", "--json"]).await.ok()).unwrap();
    let pairs: Vec<_> = listed
        .as_array()
        .unwrap()
        .iter()
        .map(|row| [&row["key"], &row["state"]].map(|cell| cell.as_str().unwrap()))
        .collect();
    assert_eq!(pairs, [["ada", "stopped"], [odd, "running"]]);
    assert_has(&service.berth(&["ls"]).await.ok(), r"b\u{1b}[2Job  running");

    service.berth(&["rm", "ada", odd]).await.ok();
    assert_eq!(
        service.berth(&["run", "--image", engine::BUSYBOX, "-c", "echo $FLAVOUR"]).await.ok(),
        "mint\n"
    );
    service
        .berth(&["run", "--image", "other", "--", "true"])
        .await
        .assert_fails(125, &["no template", "unset BERTH_URL"]);
    assert_eq!((service.made.containers(), service.made.sandbox_volumes()), (vec![], vec![]));
}
