//! Streaming files and trees.

use berth_client::{ErrorKind, Sandbox};
use tokio::io::AsyncWriteExt;

use crate::support::{proxy::Proxy, *};

async fn tar_of(sandbox: &Sandbox, path: &str) -> Vec<u8> {
    let (mut download, mut tar) = (sandbox.download_tree(path).await.unwrap(), Vec::new());
    while let Some(chunk) = download.chunk().await.unwrap() {
        tar.extend_from_slice(&chunk);
    }
    tar
}

#[tokio::test]
async fn a_large_file_goes_in_and_comes_out_exact_across_a_cut() {
    let service = Service::start().await;
    let proxy = Proxy::to_service(service.address());
    let sandbox = service.client_at(&proxy.url).sandbox("ada").await.unwrap();
    let data = Seeded(2).bytes(40_000_003);
    assert_eq!(sandbox.upload("big", Some(0o600), data.as_slice()).await.unwrap(), 40_000_003);

    let mut download = sandbox.download("big").await.unwrap();
    assert_eq!(download.entry().mode, 0o600);
    let first = download.chunk().await.unwrap().unwrap();
    proxy.cut();
    assert!([first.to_vec(), download.bytes().await.unwrap()].concat() == data);

    let download = sandbox.download("big").await.unwrap();
    sh(&sandbox, "echo more >> big").await;
    proxy.cut();
    assert_fails(download.bytes().await.map(drop), ErrorKind::FileChanged, "download it again");

    sandbox.upload("empty", None, &[][..]).await.unwrap();
    assert_eq!(sandbox.download("empty").await.unwrap().bytes().await.unwrap(), b"");
}

#[tokio::test]
async fn a_cut_upload_leaves_the_old_file_whole() {
    let service = Service::behind_proxy().await;
    let proxy = Proxy::to_service(service.address());
    let sandbox = service.client_at(&proxy.url).sandbox("ada").await.unwrap();
    sandbox.write("kept", "old").await.unwrap();
    for cut in [&proxy, service.engine()] {
        let (source, mut feed) = tokio::io::duplex(1 << 16);
        let (uploaded, ()) = tokio::join!(sandbox.upload("kept", None, source), async {
            // More than every buffer on the way holds, so some of it has reached the guest.
            feed.write_all(&vec![b'x'; 16 << 20]).await.unwrap();
            cut.cut();
        });
        assert_eq!(uploaded.unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(sh(&sandbox, "cat kept; ls -A").await, "oldkept\n");
    }
}

#[tokio::test]
async fn a_stalled_download_holds_up_no_other_call() {
    let service = Service::start().await;
    let sandbox = service.sandbox("default").await;
    sh(&sandbox, "head -c 30M /dev/urandom > big").await;
    let mut stalled = Vec::new();
    for _ in 0..6 {
        stalled.push((sandbox.download("big").await.unwrap(), sandbox.download_tree("").await.unwrap()));
    }
    sandbox.write("other", "x").await.unwrap();
    assert_eq!(sh(&sandbox, "cat other").await, "x");
}

#[tokio::test]
async fn a_tree_keeps_its_modes_links_and_odd_names() {
    let service = Service::start().await;
    let (from, to) = tokio::join!(service.sandbox("default"), service.sandbox("small"));
    let make = r"mkdir -p t/empty t/sub; cd t; echo 1 > sub/run; chmod 750 sub/run; ln -s /usr/bin/python3 link; \
                 echo 2 > $'caf\xe9\n'; echo 3 > $(printf 'n%.0s' {1..200}); head -c 3M /dev/urandom > big";
    sh(&from, make).await;
    let describe = r"cd t; find . -mindepth 1 -printf '%p %y %m %l\n' | LC_ALL=C sort | od -c; cat sub/run caf* nnn* big | md5sum";
    let expected = sh(&from, describe).await;
    sh(&from, "mkfifo t/pipe").await;
    let tar = tar_of(&from, "t").await;
    to.upload_tree("t", tar.as_slice()).await.unwrap();
    assert_eq!(sh(&to, describe).await, expected);

    sh(&to, "echo old > t/big").await;
    assert_fails(to.upload_tree("t", &tar[..1 << 20]).await, ErrorKind::InvalidArchive, "");
    assert_eq!(sh(&to, "cat t/big").await, "old\n");
    assert_has(&to.upload_tree("/opt/t", tar.as_slice()).await.unwrap_err().to_string(), "/workspace");
    assert_fails(from.download_tree("nowhere").await, ErrorKind::FileNotFound, "nowhere");
}
