//! Saving, restoring, forking, exporting and importing.

use std::fs;

use berth_client::{Acquire, Command, DiskLimit, ErrorKind, Sandbox};
use tokio::io::AsyncWriteExt;

use crate::support::{engine::*, *};

const ODD_FILES: &str = r#"set -e
printf a > "$(printf 'line\nbreak \377 -*')"; printf b > 李; mkdir -p empty "$(seq -s/ 60)"; printf c > "$(seq -s/ 60)/deep"
printf d > hard1; ln hard1 hard2; ln -s /etc/passwd absolute; ln -s nowhere dangling; ln -s "$(seq -s/ 60)" long
printf e > suid; chmod 4755 suid; mkdir shared; chmod 3775 shared; touch -d 2001-02-03 hard1; truncate -s 40M sparse1 sparse2
mkdir locked; printf f > locked/f; chmod 0 locked/f locked
for d in ~ /large_tool_results /conversation_history; do echo $d > $d/.mark; done"#;

/// Everything that a snapshot promises to keep. It unlocks what is locked, after noting its mode.
async fn survey(sandbox: &Sandbox) -> Vec<u8> {
    let script = r#"stat -c %a locked; chmod 700 locked; stat -c %a locked/f; chmod 600 locked/f
        find /workspace ~ /large_tool_results /conversation_history -mindepth 1 -printf '%p %y %m %n %u %l %Ts' \
            \( -type f -exec cksum {} \; -o -printf '\n' \) | LC_ALL=C sort; chmod 0 locked/f locked"#;
    sh(sandbox, &format!("({script}) | base64")).await.into()
}

#[tokio::test]
async fn modes_links_and_odd_names_survive_every_way_of_copying() {
    for policy in ["auto", "watched"] {
        let service =
            Service::with(&format!("disk_limit = \"{policy}\"\n[templates.default]\ndisk = \"64MiB\"")).await;
        let client = service.client();
        let ada =
            client.acquire(Acquire::new("ada").env("OWN", "ada's").label("plan", "paid")).await.unwrap();
        // Under gVisor, a watched limit counts a sparse file by its length.
        let counts_holes = host::is_gvisor() && ada.info().await.unwrap().disk_limit == DiskLimit::Watched;
        sh(&ada, &ODD_FILES.replace("40M", if counts_holes { "10M" } else { "40M" })).await;
        let original = survey(&ada).await;
        let id = service.berth(&["snapshot", "create", "ada"]).await.ok().trim().to_owned();

        service.berth(&["fork", "ada", "copy"]).await.ok();
        let copy = client.get("copy").await.unwrap();
        assert_eq!(survey(&copy).await, original);
        assert_eq!(sh(&copy, "rm hard1; echo $OWN").await, "ada's\n");
        assert_eq!(survey(&ada).await, original);
        assert_fails(ada.fork("copy").await, ErrorKind::SandboxExists, "another key");

        sh(&ada, "rm hard* ~/.mark; touch newer; sleep 600 &").await;
        service.berth(&["snapshot", "restore", "ada", &id]).await.ok();
        assert_eq!((survey(&ada).await, count_processes(&ada, "sleep").await), (original.clone(), 0));

        service.berth(&["snapshot", "export", &id, "ada.tar"]).await.ok();
        let listed =
            std::process::Command::new("tar").arg("-tf").arg(service.path("ada.tar")).output().unwrap();
        assert_has(&String::from_utf8_lossy(&listed.stdout), "home/.mark");
        ada.destroy().await.and(copy.destroy().await).unwrap();
        let imported = service.json(&["snapshot", "import", "ada.tar"]).await;
        assert_eq!(imported["sha256"], client.snapshot(&id).await.unwrap().sha256);
        let third =
            client.acquire(Acquire::new("third").snapshot(imported["id"].as_str().unwrap())).await.unwrap();
        assert_eq!(survey(&third).await, original);
        third.destroy().await.unwrap();
        service.until_nothing_is_left().await;
    }
}

fn tar_of(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in members {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_cksum();
        archive.append(&header, *content).unwrap();
    }
    archive.into_inner().unwrap()
}

#[tokio::test]
async fn a_failed_restore_leaves_the_workspace_as_it_was() {
    let mut service = Service::on_sqlite(TEMPLATES).proxied().started().await;
    let (client, sandbox) = (service.client(), service.sandbox("small").await);
    let import = async |tar: Vec<u8>| client.import_snapshot("", "", &tar[..]).await.unwrap().id;
    let good = import(tar_of(&[("new", b"new")])).await;
    sandbox.run(Command::shell("echo once >> f; head -c 50M /dev/urandom > big").id("once")).await.unwrap();
    let before = sh(&sandbox, "cksum *").await;

    let damaged = import(tar_of(&[("new", b"NEW")])).await;
    fs::write(service.path(&format!("data/snapshots/{damaged}.chunks.v1.zst")), "").unwrap();
    let bad = [
        (damaged, ErrorKind::SnapshotDamaged, "cut short"),
        (import(tar_of(&[("new", b"new"), ("../out", b"")])).await, ErrorKind::InvalidArchive, "outside"),
        (
            import(tar_of(&[(".berth-snapshot", b"1\n"), ("etc/passwd", b"")])).await,
            ErrorKind::InvalidArchive,
            "outside",
        ),
        (import(tar_of(&[("new", &vec![1; 80 << 20])])).await, ErrorKind::DiskFull, ""),
    ];
    for (id, kind, words) in bad {
        assert_fails(sandbox.restore(&id).await, kind, words);
        assert_eq!(sh(&sandbox, "cksum *").await, before);
    }
    service.engine().hold_at("new\0\0\0\0");
    tokio::select! {
        _ = sandbox.restore(&good) => panic!("it was restored"),
        () = until("the files are on their way", async || service.engine().has_cut()) => {}
    }
    service.restart().await;
    assert_eq!(sh(&sandbox, "cksum *").await, before);

    // The old and the new would not fit in the limit together.
    sandbox.restore(&import(tar_of(&[("new", &vec![1; 50 << 20])])).await).await.unwrap();
    sandbox.run(Command::shell("echo once >> f; head -c 50M /dev/urandom > big").id("once")).await.unwrap();
    assert_eq!(sh(&sandbox, "ls").await, "new\n");
    let unit = sandbox.info().await.unwrap().unit;
    until("only its own volumes are left", async || {
        service.made.sandbox_volumes().iter().all(|name| name.contains(&unit))
    })
    .await;
    assert_eq!((service.made.containers().len(), loop_devices(sandbox.id())), (1, 0));
}

#[tokio::test]
async fn a_bad_import_is_refused_with_its_remedy_and_stores_nothing() {
    let service = Service::on_sqlite(TEMPLATES).started().await;
    let whole = tar_of(&[("f", &[1; 2000])]);
    let bad: [(&[u8], &str); 6] = [
        (&[0x1f, 0x8b, 8, 0], "decompress"),
        (b"", "end marker"),
        (&whole[..1500], "end marker"),
        (&whole[..whole.len() - 1024], "end marker"),
        (&[b'x'; 4096], "not a tar"),
        (&tar_of(&[("./.berth-snapshot", b"4\n")]), "upgrade Berth"),
    ];
    for (tar, remedy) in bad {
        assert_fails(service.client().import_snapshot("", "", tar).await, ErrorKind::InvalidArchive, remedy);
    }
    let client = service.client();
    let (mut held_open, source) = tokio::io::duplex(16 << 20);
    held_open.write_all(&tar_of(&[("f", &Seeded(1).bytes(9 << 20))])[..8 << 20]).await.unwrap();
    tokio::select! {
        _ = client.import_snapshot("", "", source) => panic!("it ended"),
        () = until("it has begun", async || service.chunk_files() > 0) => {}
    }
    until("it is undone", async || service.chunk_files() + service.snapshot_files() == 0).await;
    assert_eq!(client.snapshots(None).await.unwrap(), []);
}
