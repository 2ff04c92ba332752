//! A sandbox cannot fill its reader's disk or memory.

use berth_client::ErrorKind;

use crate::support::*;

#[tokio::test]
async fn a_sparse_file_does_not_fill_the_disk_or_the_memory_of_its_reader() {
    let service = Service::start().await;
    let sandbox = service.sandbox("small").await;
    sh(&sandbox, "truncate -s 3G hole; mkdir tree; truncate -s 9M tree/a tree/b").await;

    service.berth(&["cp", "small:hole", "."]).await.assert_fails(1, &["1.4 GiB", "--max-size"]);
    assert!(!service.path("hole").exists());
    service.berth(&["cp", "small:tree", ".", "--max-size=10MiB"]).await.assert_fails(1, &["10.0 MiB"]);
    assert!(!service.path("tree/a").exists() || !service.path("tree/b").exists());
    service.berth(&["cp", "small:tree", ".", "--max-size=20MiB"]).await.ok();
    let in_memory = sandbox.download("hole").await.unwrap().bytes().await;
    assert_fails(in_memory.map(|bytes| bytes.len()), ErrorKind::TooLarge, "1 GiB");
}
