//! The chunks of snapshots, when files or the database are not as the service left them.

use std::fs;

use berth_client::{Acquire, Client, ErrorKind, Snapshot};
use futures_util::future::join_all;

use crate::support::*;

const BUSYBOX: &str = "[templates.default]\nimage = 'berth-test-busybox'\n";

fn tar_with(content: &[u8]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut header = tar::Header::new_gnu();
    header.set_size(content.len() as u64);
    header.set_mode(0o644);
    archive.append_data(&mut header, "file", content).unwrap();
    archive.into_inner().unwrap()
}

async fn import(client: &Client, tar: &[u8]) -> Snapshot {
    client.import_snapshot("", "", tar).await.unwrap()
}

async fn export(client: &Client, id: &str) -> berth_client::Result<Vec<u8>> {
    let (mut export, mut tar) = (client.export_snapshot(id).await?, Vec::new());
    while let Some(data) = export.chunk().await? {
        tar.extend(data);
    }
    Ok(tar)
}

#[tokio::test]
async fn chunks_are_compressed_and_a_damaged_one_is_reported_and_not_shared_again() {
    let service = Service::on_sqlite(BUSYBOX).started().await;
    let client = service.client();
    let text = import(&client, &tar_with("a line of text\n".repeat(400_000).as_bytes())).await;
    assert!(text.stored_bytes < text.size / 100);
    client.delete_snapshot(&text.id).await.unwrap();

    let tar = tar_with(&Seeded(1).bytes(3 << 20));
    let first = import(&client, &tar).await;
    let mut chunks =
        fs::read_dir(service.path("data/snapshots/chunks")).unwrap().map(|entry| entry.unwrap().path());
    let (changed, missing) = (chunks.next().unwrap(), chunks.next().unwrap());
    let mut content = fs::read(&changed).unwrap();
    content[1000] ^= 1;
    fs::write(changed, content).unwrap();
    assert_fails(export(&client, &first.id).await, ErrorKind::SnapshotDamaged, "checksum");
    assert_fails(
        client.acquire(Acquire::new("ada").snapshot(&first.id)).await,
        ErrorKind::SnapshotDamaged,
        "checksum",
    );

    fs::remove_file(missing).unwrap();
    assert!(export(&client, &import(&client, &tar).await.id).await.unwrap() == tar);
}

#[tokio::test]
async fn an_old_copy_of_the_database_collects_no_chunk_of_a_snapshot_that_it_does_not_know() {
    let mut service = Service::on_sqlite(BUSYBOX).started().await;
    let client = service.client();
    let tar = tar_with(&Seeded(1).bytes(3 << 20));
    let known = import(&client, &tar).await;
    assert!(service.terminate().await.success());
    let files = ["berth.db", "berth.db-wal"].map(|name| service.path("data").join(name));
    let old = files.each_ref().map(|file| fs::read(file).unwrap_or_default());
    service.launch().await;
    let unknown = import(&client, &tar).await;
    service.lose_database();
    files.iter().zip(old).for_each(|(file, content)| fs::write(file, content).unwrap());
    service.launch().await;

    client.delete_snapshot(&known.id).await.unwrap();
    assert_eq!(client.recover(false).await.unwrap().found.len(), 1);
    assert!(export(&client, &unknown.id).await.unwrap() == tar);
    assert!(client.usage().await.unwrap().snapshot_bytes > 3 << 20);
    client.delete_snapshot(&unknown.id).await.unwrap();
    assert_eq!((service.snapshot_files(), service.chunk_files()), (0, 0));
}

#[tokio::test]
async fn replicas_that_store_and_delete_the_same_content_at_once_lose_and_leave_nothing() {
    let first = Service::on_sqlite(BUSYBOX).on_postgres().started().await;
    let second = first.replica().started().await;
    let tar = tar_with(&Seeded(1).bytes(2 << 20));
    let workers = [&first, &second, &first, &second].map(async |service| {
        let client = service.client();
        for _ in 0..5 {
            let snapshot = import(&client, &tar).await;
            assert!(export(&client, &snapshot.id).await.unwrap() == tar);
            client.delete_snapshot(&snapshot.id).await.unwrap();
        }
    });
    join_all(workers).await;
    assert_eq!((first.snapshot_files(), first.chunk_files()), (0, 0));
    assert_eq!(first.stores().query("SELECT count(*) FROM berth.chunks"), "0");
}
