//! Whatever was acknowledged as saved can be restored, and forked.

use berth_client::{Command, DiskLimit, ErrorKind, OutputMode, Sandbox};

use crate::support::*;

async fn sandbox_with(policy: &str, disk: &str) -> (Service, Sandbox) {
    let service =
        Service::with(&format!("disk_limit = '{policy}'\n[templates.default]\ndisk = '{disk}'")).await;
    let sandbox = service.sandbox("default").await;
    (service, sandbox)
}

async fn python(sandbox: &Sandbox, code: &str) {
    let result = sandbox.run(Command::argv(["python", "-c", code])).await.unwrap();
    assert_eq!(result.exit_code(), Some(0), "{}", result.text());
}

/// Checks that `survey` prints the same in a fork, and after a restore from an export. Returns that export's size.
async fn assert_comes_back(service: &Service, sandbox: &Sandbox, survey: &str) -> u64 {
    let original = sh(sandbox, survey).await;
    let snapshot = sandbox.snapshot("").await.unwrap();
    let copy = sandbox.fork("copy").await.unwrap();
    assert_eq!(sh(&copy, survey).await, original);
    copy.destroy().await.unwrap();
    service.berth(&["snapshot", "export", &snapshot.id, "export.tar"]).await.ok();
    let imported = service.json(&["snapshot", "import", "export.tar"]).await;
    sandbox.restore(imported["id"].as_str().unwrap()).await.unwrap();
    assert_eq!(sh(sandbox, survey).await, original);
    imported["size_bytes"].as_u64().unwrap()
}

#[tokio::test]
async fn sparse_files_larger_than_the_disk_come_back_and_cost_only_their_data() {
    // Under a watched limit, no file can be longer than the disk.
    let disk = if host::disk_limit() == DiskLimit::Hard { "64MiB" } else { "3GiB" };
    let (service, sandbox) = sandbox_with("auto", disk).await;
    let scatter = "import os\nfile = os.open('scattered', os.O_CREAT | os.O_WRONLY)\n\
        for offset in range(0, 100 << 20, 56 << 10): os.pwrite(file, os.urandom(4096), offset)";
    python(&sandbox, scatter).await;
    sh(&sandbox, "truncate -s 2G hole").await;
    let size = assert_comes_back(&service, &sandbox, "cksum scattered; stat -c '%s %b' hole").await;
    assert!(size < 8 << 20, "{size}");
}

#[tokio::test]
async fn a_disk_with_no_block_and_no_inode_left_comes_back() {
    let (service, sandbox) = sandbox_with("auto", "16MiB").await;
    assert_eq!(sandbox.info().await.unwrap().disk_limit, host::disk_limit());
    if host::disk_limit() == DiskLimit::Watched {
        // Such a disk has no last block. The next test covers one that is full.
        return;
    }
    // The same names fill a different number of blocks in each file system's directories.
    let fill = "import contextlib, itertools, os\nfull = contextlib.suppress(OSError)\n\
        for folder in range(40): os.mkdir(str(folder))\nbig = os.open('big', os.O_CREAT | os.O_WRONLY)\n\
        with full:\n for n in itertools.count(): open(f'{n % 40}/{n:0200}', 'w').close()\n\
        for attempt in range(3):\n os.sync()\n with full:\n  while True: os.write(big, b'x' * 4096)";
    python(&sandbox, fill).await;
    for _ in 0..2 {
        assert_comes_back(&service, &sandbox, "find . | wc -l; cksum big").await;
    }
    // The room that a restore has besides is not the user's.
    assert_has(&run(&sandbox, "head -c 200K /dev/urandom >> big").await.text(), "No space left");
}

#[tokio::test]
async fn a_sandbox_over_its_watched_limit_comes_back_so() {
    let (service, sandbox) = sandbox_with("watched", "16MiB").await;
    // The watch never kills at its first sight of an overrun, but it may at its second.
    run(&sandbox, "head -c 15M /dev/urandom > a; head -c 3M /dev/urandom > b").await;
    assert!(sandbox.usage().await.unwrap().disk_bytes > 16 << 20);
    assert_comes_back(&service, &sandbox, "cksum a b").await;
    assert_fails(sandbox.write("more", "x").await, ErrorKind::DiskFull, "16 MiB");
}

#[tokio::test]
async fn long_paths_and_links_into_locked_folders_come_back() {
    let (service, sandbox) = sandbox_with("auto", "256MiB").await;
    // A restore cannot keep so many folders with such long paths unlocked until its end.
    let tree = "import os\nos.mkdir('a'); open('a/f', 'w').write('linked'); os.link('a/f', 'z'); os.chmod('a', 0)\n\
        for level in range(30): os.mkdir('n' * 250); os.chdir('n' * 250)\n\
        for folder in range(COUNT): os.mkdir(str(folder))\nopen('deep', 'w').write('deep')";
    python(&sandbox, &tree.replace("COUNT", &host::bulk(1500).to_string())).await;
    let survey = "stat -c '%a %h' a z; find n* | sort | cksum; find n* -name deep -execdir cat {} +";
    assert_comes_back(&service, &sandbox, survey).await;
}

#[tokio::test]
async fn a_snapshot_succeeds_while_folders_become_files_and_links() {
    let (_service, sandbox) = sandbox_with("watched", "64MiB").await;
    let churn = "import os, shutil\nos.mkdir('churn'); os.chdir('churn'); names = [str(n) for n in range(200)]\n\
        while True:\n \
        for name in names: os.makedirs(name + '/inner')\n \
        for name in names: shutil.rmtree(name); open(name, 'w').write('x' * 9000)\n \
        for name in names: os.remove(name); os.symlink('/etc', name)\n \
        for name in names: os.remove(name)";
    sandbox.write("kept", "kept").await.unwrap();
    sandbox.start(Command::argv(["python", "-c", churn]), OutputMode::Detached).await.unwrap();
    until_exists(&sandbox, "churn").await;
    let mut last = String::new();
    for _ in 0..30 {
        last = sandbox.snapshot("").await.unwrap().id;
    }
    sandbox.restore(&last).await.unwrap();
    assert_eq!(sh(&sandbox, "cat kept").await, "kept");
}

#[tokio::test]
async fn the_fixture_of_format_2_opens() {
    let (service, sandbox) = sandbox_with("auto", "16MiB").await;
    let tar =
        std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/0.2.0/snapshot.tar")).unwrap();
    let snapshot = service.client().import_snapshot("", "", &tar[..]).await.unwrap();
    sandbox.restore(&snapshot.id).await.unwrap();
    assert_eq!(sh(&sandbox, "stat -c '%s %h' link; tail -c 4 sparse").await, "1073741828 2\nplum");
}
