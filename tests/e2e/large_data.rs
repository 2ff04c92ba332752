//! Whatever is stored can be read, and a sandbox cannot fill its reader's disk.

use berth_client::ErrorKind;
use serde_json::{Value, json};

use crate::support::{agents::*, cli::*, model::*, *};

#[tokio::test]
async fn a_reply_of_40_mib_can_be_read_through_the_client_and_the_command_line() {
    let reply = "plum ".repeat(8 << 20);
    let answer = json!(reply);
    let (service, model) =
        (Service::start().await, ScriptedModel::answering(move |_| Some(answer.clone())).await);
    let agents = Listening::agents(&service, &model, "agents", "serve.sandbox = false").await;
    let client = agents.client(&service.token);
    let id = new_thread(&client, "ada").await;
    client.start(&id, "go").await.unwrap();
    let thread = client.wait(&id).await.unwrap();
    assert!(thread.answer.as_ref() == Some(&reply), "{:?}", thread.error);

    let mut show = service.command(&["thread", "show", &id, "--json"]);
    let shown: Value =
        serde_json::from_str(&finish(show.env("BERTH_AGENT_URL", &agents.url)).await.ok()).unwrap();
    assert!(shown["messages"][1]["blocks"][0]["text"] == reply);
}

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
