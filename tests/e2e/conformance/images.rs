//! Images that a caller chooses, start commands, and the operator's volumes.

use std::{fs, os::unix::fs::PermissionsExt};

use berth_client::{Acquire, ErrorKind, Grep, NoticeKind};

use crate::support::{engine::*, *};

const TASK: &str = "USER 0\n\
    RUN mkdir -p /etc /srv/app /home/app && echo 'app:x:1500:1501::/home/app:/bin/sh' > /etc/passwd && \
        echo plum > /srv/app/main.txt && echo pear > /home/app/note && chown -R 1500:1501 /srv/app /home/app\n\
    USER app\nWORKDIR /srv/app\nENV FLAVOUR=task";

#[tokio::test]
async fn a_chosen_image_keeps_its_user_folders_and_variables() {
    let image = OwnImage::from(BUSYBOX, TASK);
    for policy in ["auto", "watched"] {
        let templates = "[templates.task]\nimages = ['berth-test-*']\n[templates.elsewhere]\nimages = ['berth-test-*']\nworkdir = '/workspace/a/b'";
        let service = Service::with(&format!("disk_limit = '{policy}'\n{templates}")).await;
        let made = service.json(&["create", "ada", "--template", "task", "--image", &image.name]).await;
        assert_eq!([&made["image"], &made["workdir"]], [&image.name, "/srv/app"]);
        let sandbox = service.client().get("ada").await.unwrap();
        let look = "pwd; whoami; id -g; echo $FLAVOUR; cat main.txt ~/note; ls /workspace";
        assert_eq!(sh(&sandbox, look).await, "/srv/app\napp\n1501\ntask\nplum\npear\nfrom-the-image\n");
        sandbox.write("new.txt", "plum").await.unwrap();
        let found = sandbox.grep(Grep::new("plum")).await.unwrap().items;
        assert_eq!(
            Vec::from_iter(found.iter().map(|found| &found.path)),
            ["/srv/app/main.txt", "/srv/app/new.txt"]
        );
        assert_has(&run(&sandbox, "touch /etc/x").await.text(), "Permission denied");
        assert_fails(sandbox.as_user("root").write("x", "").await, ErrorKind::UserNotAllowed, "sudo = true");

        // What the image put in the workspace is the user's to delete, and does not come back.
        sh(&sandbox, "rm /workspace/from-the-image; echo fig > ~/note").await;
        let fork = sandbox.fork("fork").await.unwrap();
        sandbox.stop().await.unwrap();
        docker(&["rm", "--volumes", &container_of(&sandbox)]);
        for copy in [&sandbox, &fork] {
            assert_eq!(
                sh(copy, &format!("cat new.txt; {look}")).await,
                "plum/srv/app\napp\n1501\ntask\nplum\nfig\n"
            );
        }

        let other = service
            .client()
            .acquire(Acquire::new("bob").template("elsewhere").image(&image.name))
            .await
            .unwrap();
        assert_eq!(sh(&other, "touch x; pwd; rm -r /workspace/a").await, "/workspace/a/b\n");
        assert_eq!(sh(&other, "pwd").await, "/workspace/a/b\n");
    }
}

#[tokio::test]
async fn what_is_not_allowed_or_missing_is_refused_with_the_remedy() {
    let config = format!(
        "[templates.default]\nimage = '{BUSYBOX}'\n[templates.task]\nimages = ['swe-*', '{BUSYBOX}']\nsudo = true\n\
         [templates.data]\nimage = '{BUSYBOX}'\nmounts = {{ '/rows' = 'rows' }}\n[volumes.rows]\npath = '/no/such/folder'"
    );
    let service = Service::with(&config).await;
    let client = service.client();
    let ask = async |template: &str, image: &str| {
        client.acquire(Acquire::new("ada").template(template).image(image)).await
    };
    assert_fails(ask("task", "debian").await, ErrorKind::ImageNotAllowed, "swe-*");
    assert_fails(ask("task", "swe-x.berth.test/a").await, ErrorKind::ImageNotAllowed, "swe-*");
    assert_fails(ask("default", "swe-1").await, ErrorKind::ImageNotAllowed, "`images`");
    assert_fails(ask("task", "swe-1/../x").await, ErrorKind::InvalidArgument, "NAME:TAG");
    assert_fails(ask("data", "").await, ErrorKind::SandboxFailed, "volumes.rows.path");
    assert_eq!(client.list().await.unwrap(), []);

    let sandbox = ask("task", BUSYBOX).await.unwrap();
    assert_eq!(ask("", &format!("{BUSYBOX}:latest")).await.unwrap().id(), sandbox.id());
    assert_fails(ask("task", "swe-1").await, ErrorKind::TemplateMismatch, BUSYBOX);
    assert_fails(sandbox.as_user("nobody-here").ls("").await, ErrorKind::UserNotAllowed, "useradd");
    service.berth(&["exec", "bob", "--user", "root", "-c", "id"]).await.assert_fails(125, &["sudo = true"]);
    assert_eq!(run(&client.sandbox("bob").await.unwrap(), "sudo id").await.exit_code(), Some(127));
}

#[tokio::test]
async fn the_start_command_runs_at_each_start_and_its_failure_is_told() {
    let start = "id -u >> /workspace/starts; echo $OWN > /workspace/index.html; httpd -p 80 -h /workspace";
    let config = format!(
        "[templates.default]\nimage = '{BUSYBOX}'\nsudo = true\nwarm = 1\nstart = '{start}'\n\
         [templates.broken]\nimage = '{BUSYBOX}'\nstart = 'echo no database; exit 3'"
    );
    let service = Service::with(&config).await;
    let client = service.client();
    until("the pool is full", async || {
        client.templates().await.unwrap().iter().any(|template| template.warm_ready == 1)
    })
    .await;
    let sandbox = client.acquire(Acquire::new("ada").env("OWN", "plum")).await.unwrap();
    let look = "cat starts; printf 'GET / HTTP/1.0\\r\\n\\r\\n' | nc 127.0.0.1 80 | tail -1";
    assert_eq!(sh(&sandbox, look).await, "0\nplum\n");
    sandbox.stop().await.unwrap();
    let woken = run(&sandbox, look).await;
    assert_eq!((woken.text().as_str(), &woken.outcome.notices[..]), ("0\n0\nplum\n", &[][..]));

    let broken = service.sandbox("broken").await;
    assert_told(&run(&broken, "true").await, NoticeKind::StartFailed, "code 3. Its output ends: no database");
    assert_eq!(run(&broken, "true").await.outcome.notices, []);
}

#[tokio::test]
async fn a_shared_volume_is_read_by_all_and_changed_by_none() {
    let data = tempfile::tempdir().unwrap();
    fs::set_permissions(&data, fs::Permissions::from_mode(0o777)).unwrap();
    fs::write(data.path().join("rows.csv"), "plum,3\n").unwrap();
    let template = format!("image = '{BUSYBOX}'\nmounts = {{ '/srv/rows/' = 'rows' }}");
    for policy in ["auto", "watched"] {
        let volume = format!("[volumes.rows]\npath = {:?}", data.path());
        let config = format!(
            "disk_limit = '{policy}'\n[templates.default]\n{template}\n[templates.root]\nroot = true\n{template}\n{volume}"
        );
        let service = Service::with(&config).await;
        for sandbox in [service.sandbox("default").await, service.sandbox("root").await] {
            let change = "cd /srv/rows; mount -o remount,rw /srv/rows; umount /srv/rows; touch new || echo x >> rows.csv || rm rows.csv";
            assert_has(&run(&sandbox, change).await.text(), "Read-only");
            assert_eq!(sh(&sandbox, "cat /srv/rows/*").await, "plum,3\n");
            let snapshot = sandbox.snapshot("").await.unwrap();
            assert!(!service.berth(&["snapshot", "export", &snapshot.id, "-"]).await.ok().contains("plum,3"));
        }
    }
    assert_eq!(fs::read_dir(&data).unwrap().count(), 1);
}
