//! Sandboxes that can be root, and that keep their changes anywhere in the file system.

use axum::{Router, routing::get};
use berth_client::{Acquire, Command, DiskLimit, End, ErrorKind, NoticeKind, OutputMode, Sandbox};
use futures_util::future::join_all;

use crate::support::{
    engine::*,
    site::{Site, allow},
    *,
};

/// One of each kind of change.
const CHANGE: &str = "set -e; mkdir -p /app/deep /var/tmp; echo plum > /app/deep/file; ln /app/deep/file /app/link
    chown 7:8 /app/deep/file; chmod 4750 /app/deep/file; ln -s /app /bin/shortcut; rm /bin/vi
    mv /open /moved; mkdir /open; echo fig > /var/tmp/note; echo pear > /workspace/roots; chown 9 /workspace/roots";
const LOOK: &str =
    "cat /bin/shortcut/link /var/tmp/note; stat -c '%u:%g %a %h' /app/link; stat -c %u /workspace/roots
    ls /open /moved; [ -e /bin/vi ] || echo deleted";
const CHANGED: &str = "plum\nfig\n7:8 4750 2\n9\n/moved:\nkept\n\n/open:\ndeleted\n";

async fn service_for(policy: &str, image: &str, keys: &str) -> Service {
    Service::with(&format!(
        "disk_limit = '{policy}'\n[templates.default]\nimage = '{image}'\nsudo = true\n{keys}"
    ))
    .await
}

async fn remove_container(sandbox: &Sandbox) {
    docker(&["rm", "--force", "--volumes", &format!("berth-{}", sandbox.info().await.unwrap().unit)]);
}

#[tokio::test]
async fn a_task_is_patched_once_and_graded_in_ten_forks() {
    let repository = "RUN mkdir /testbed && cd /testbed && echo 'def add(a, b): return a - b' > sums.py && \
        echo 'import sums, os; assert sums.add(2, 3) == 5; os.execvp(\"plum\", [\"plum\"])' > check.py && \
        git init -q && git add . && git -c user.name=Test -c user.email=test@berth.test commit -qm Add\nWORKDIR /testbed";
    let image = OwnImage::from("berth-sandbox", repository);
    let mirrored = tempfile::tempdir().unwrap();
    let folder = mirrored.path().to_owned();
    let file = async move |uri: axum::http::Uri| {
        std::fs::read(folder.join(uri.path().rsplit('/').next().unwrap()))
            .map_err(|_| axum::http::StatusCode::NOT_FOUND)
    };
    let mirror = Site::start(Router::new().fallback(get(file)), None).await;
    let service = Service::with(&format!(
        "[templates.task]\nimages = ['berth-test-*']\nsudo = true\nmemory = '256MiB'\n{}",
        allow(&[mirror.port])
    ))
    .await;
    let sandbox =
        service.client().acquire(Acquire::new("task-7").template("task").image(&image.name)).await.unwrap();

    let package = r#"set -e; mkdir -p /tmp/made/DEBIAN /tmp/made/usr/bin /tmp/mirror; cd /tmp/made
        printf 'Package: plum\nVersion: 1\nArchitecture: all\nMaintainer: Test <test@berth.test>\nDescription: Plum\n' > DEBIAN/control
        printf '#!/bin/sh\necho passed' > usr/bin/plum; printf '#!/bin/sh\nuseradd --system plum' > DEBIAN/postinst
        chmod 755 usr/bin/plum DEBIAN/postinst; dpkg-deb --root-owner-group -b . ../mirror/plum.deb; cd ../mirror
        { cat ../made/DEBIAN/control; echo Filename: plum.deb; echo Size: $(stat -c %s plum.deb)
          echo SHA256: $(sha256sum < plum.deb | cut -c-64); } > Packages"#;
    sh(&sandbox, package).await;
    service.berth(&["cp", "task-7:/tmp/mirror/.", mirrored.path().to_str().unwrap()]).await.ok();
    let root = sandbox.as_user("root");
    root.write("/etc/apt/sources.list", format!("deb [trusted=yes] {} ./\n", mirror.url)).await.unwrap();
    sh(
        &sandbox,
        "sudo rm -f /etc/apt/sources.list.d/* && sudo apt-get update && sudo apt-get install -y plum",
    )
    .await;
    let unpatched = sandbox.snapshot("").await.unwrap();
    assert_fails(sandbox.edit("sums.py", "-", "+", false).await, ErrorKind::FilePermissionDenied, "sudo");
    root.edit("sums.py", "-", "+", false).await.unwrap();

    let grade = async |sandbox: &Sandbox| {
        assert_eq!(
            sh(sandbox, "python -B check.py; id -un plum; git status --short; whoami").await,
            "passed\nplum\n M sums.py\nsandbox\n"
        );
    };
    join_all((0..10).map(async |index| grade(&sandbox.fork(format!("fork-{index}")).await.unwrap()).await))
        .await;
    let patched = sandbox.snapshot("").await.unwrap();
    assert!(patched.size < 8 << 20, "it holds more than the changes: {}", patched.size);
    sandbox.restore(&unpatched.id).await.unwrap();
    assert_has(&run(&sandbox, "python -B check.py").await.text(), "AssertionError");
    sandbox.restore(&patched.id).await.unwrap();
    grade(&sandbox).await;
    remove_container(&sandbox).await;
    grade(&sandbox).await;
}

#[tokio::test]
async fn every_kind_of_change_lasts_and_travels_between_both_kinds_of_storage() {
    let mut image = OwnImage::new(&[]);
    let mut services =
        [service_for("auto", &image.name, "").await, service_for("watched", &image.name, "").await];
    for (index, service) in services.iter().enumerate() {
        let sandbox = service.sandbox("default").await;
        sh(&sandbox.as_user("0"), CHANGE).await;
        let snapshot = sandbox.snapshot("").await.unwrap();
        assert_eq!(snapshot.image.as_ref(), Some(&image.name));
        let tar = service.path("export.tar");
        service.berth(&["snapshot", "export", &snapshot.id, tar.to_str().unwrap()]).await.ok();
        let other = &services[1 - index];
        let imported = other.json(&["snapshot", "import", tar.to_str().unwrap()]).await;
        let copy = other
            .client()
            .acquire(Acquire::new("copy").snapshot(imported["id"].as_str().unwrap()))
            .await
            .unwrap();
        assert_eq!(sh(&copy.as_user("root"), LOOK).await, CHANGED);
    }

    // The name now stands for another image, and nothing but Berth's tag keeps the old one.
    image.rebuild(&["ENV NEWER=yes"]);
    for service in &mut services {
        let sandbox = service.sandbox("default").await.as_user("root");
        sandbox.stop().await.unwrap();
        assert_eq!(sh(&sandbox, LOOK).await, CHANGED);
        sandbox.stop().await.unwrap();
        remove_container(&sandbox).await;
        service.lose_database();
        service.launch().await;
        service.client().recover(false).await.unwrap();
        let sandbox = service.client().get("default").await.unwrap().as_user("root");
        for sandbox in [sandbox.fork("fork").await.unwrap().as_user("root"), sandbox] {
            let result = run(&sandbox, &format!("{LOOK}; printf \"$NEWER\"")).await;
            assert_eq!((result.text().as_str(), &result.outcome.notices[..]), (CHANGED, &[][..]));
        }
        assert_eq!(sh(&service.client().sandbox("new").await.unwrap(), "echo $NEWER").await, "yes\n");
        let snapshots = service.client().snapshots(None).await.unwrap();
        let imported = snapshots.iter().find(|snapshot| snapshot.key.is_empty()).unwrap();
        let refused = service.client().acquire(Acquire::new("late").snapshot(&imported.id)).await;
        assert_fails(refused, ErrorKind::ImageNotFound, "now names another");
    }
}

#[tokio::test]
async fn a_crash_loses_no_change_or_says_so() {
    for policy in ["auto", "watched"] {
        let service = service_for(policy, BUSYBOX, "").await;
        let sandbox = service.sandbox("default").await.as_user("root");
        sh(&sandbox, "echo early > /early").await;
        sandbox.stop().await.unwrap();
        sandbox
            .start(Command::shell("echo late > /late; sync; touch written; sleep 4000"), OutputMode::Detached)
            .await
            .unwrap();
        until_exists(&sandbox, "written").await;
        // Podman's removal would give the guest time to save.
        docker(&["kill", &container_of(&sandbox)]);
        remove_container(&sandbox).await;
        let after = run(&sandbox, "cat /early /late").await;
        if sandbox.info().await.unwrap().disk_limit == DiskLimit::Hard {
            assert_eq!(after.text(), "early\nlate\n");
        } else {
            assert_has(&after.text(), "early\n");
            assert_told(&after, NoticeKind::UnsavedChanges, "before its latest changes were saved");
        }
    }
}

#[tokio::test]
async fn sudo_runs_as_any_user_and_ends_with_its_command() {
    let service = service_for("auto", BUSYBOX, "").await;
    let sandbox = service.sandbox("default").await;
    let script = "id -u; sudo -n id -u; sudo -u '#77' id -u; echo in | sudo A=b sh -c 'cat; echo $A $SUDO_USER; pwd; exit 5'; echo $?
        sudo sudo -u sandbox id -u; sudo absent 2>&1; echo x | sudo tee /made > /dev/null; stat -c %u /made";
    assert_eq!(
        sh(&sandbox, script).await,
        "1000\n0\n77\nin\nb sandbox\n/workspace\n5\n1000\nsudo: absent: command not found\n0\n"
    );
    let in_terminal =
        sandbox.run(Command::shell("sudo sh -c '[ -t 0 ] && id -u'").terminal(24, 80)).await.unwrap();
    assert_eq!(in_terminal.text(), "0\r\n");

    let process = sandbox
        .start(
            Command::shell("sudo sh -c 'setsid sleep 4000 & touch begun; sleep 4000'"),
            OutputMode::Detached,
        )
        .await
        .unwrap();
    until_exists(&sandbox, "begun").await;
    assert_eq!(process.cancel().await.unwrap().end, End::Cancelled);
    assert_eq!(run(&sandbox, "pidof sleep").await.text(), "");
    sh(&sandbox, "sudo sh -c 'sleep 4000 > /dev/null 2>&1 &'").await;
    until("the daemon runs on", async || run(&sandbox, "pidof sleep").await.exit_code() == Some(0)).await;

    sandbox.as_user("77").write("/tmp/theirs", "x").await.unwrap();
    sandbox.as_user("root").upload("/etc/uploaded", Some(0o600), &b"x"[..]).await.unwrap();
    assert_eq!(sh(&sandbox, "stat -c %u /tmp/theirs /etc/uploaded").await, "77\n0\n");
    assert_fails(sandbox.download("/etc/uploaded").await, ErrorKind::FilePermissionDenied, "");
    assert_has(&service.berth(&["audit", "--action", "file.upload"]).await.ok(), "(as root) /etc/uploaded");
}

#[tokio::test]
async fn root_stays_within_its_sandbox() {
    let (allowed, blocked) = (Site::start(Router::new(), None).await, Site::start(Router::new(), None).await);
    let service = service_for("auto", BUSYBOX, &format!("disk = '64MiB'\n{}", allow(&[allowed.port]))).await;
    let root = service.sandbox("default").await.as_user("root");
    let neighbour = service.client().sandbox("neighbour").await.unwrap();

    let filled =
        run(&root, "mkdir /fill; for n in $(seq 500); do head -c 1m /dev/zero > /fill/$n || exit; done")
            .await;
    assert_told(&filled, NoticeKind::DiskLimit, "64 MiB");
    if host::disk_limit() == DiskLimit::Hard {
        assert_has(&run(&root, "dd if=/dev/zero of=/bin/large bs=1M count=8").await.text(), "No space left");
        let files: u32 = sh(&root, "ls /fill | wc -l").await.trim().parse().unwrap();
        assert!((60..=65).contains(&files), "{files}");
        root.stop().await.unwrap();
    }
    sh(&root, "rm -r /fill /bin/vi").await;

    let request = format!("printf 'GET / HTTP/1.0\\r\\n\\r\\n' | nc -w 5 127.0.0.1 {}", blocked.port);
    for forbidden in
        [&request, "mount -t tmpfs none /open", "ip link add x type dummy", "rm /.berth/bin/berth-guest"]
    {
        assert_ne!(run(&root, forbidden).await.exit_code(), Some(0), "{forbidden}");
    }
    assert_eq!(blocked.take_requests(), "");
    assert_eq!(sh(&neighbour, "ls /bin/vi; echo plum > /workspace/own").await, "/bin/vi\n");

    // Root can reach the folders that the engine mounts. A link there must not lead the engine to the host.
    let bait = tempfile::tempdir().unwrap();
    std::fs::write(bait.path().join("of-the-host"), "").unwrap();
    let swap =
        "cd /.berth/private; for name in history tmp root.v1; do mv $name $name.old; ln -s BAIT $name; done";
    run(&root, &swap.replace("BAIT", bait.path().to_str().unwrap())).await;
    root.stop().await.unwrap();
    assert_eq!(
        sh(
            &root,
            "touch /top /tmp/x /conversation_history/x; ls /tmp /conversation_history | grep -c host; true"
        )
        .await,
        "0\n"
    );
    assert_eq!(std::fs::read_dir(&bait).unwrap().count(), 1);
}
