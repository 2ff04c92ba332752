//! Background tasks in `berth agent serve`. The model is scripted.

use berth_client::Decision;
use serde_json::{Value, json};

use crate::{
    agent_service::{BUSYBOX, execute, held, until_file},
    support::{agents::*, model::*, *},
};

pub(crate) fn start_task(kind: &str, script: Value) -> Value {
    json!(["start_async_task", {"subagent_type": kind, "description": script.to_string()}])
}

#[tokio::test]
async fn a_background_task_outlives_a_restart_and_wakes_its_parent() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let config = "[[async_subagents]]\nname = 'default'\ndescription = 'Works.'";
    let mut agents = Listening::agents(&service, &model, "a", config).await;
    let client = agents.client(&service.token);
    let id = new_thread(&client, "ada").await;
    turn(&client, &id, json!([start_task("default", json!([held("task")]))])).await;
    until_file(&client, &id, "task").await;
    agents.kill_and_restart(&service, &model, "a").await;
    service.client().get("ada").await.unwrap().write("go", "").await.unwrap();
    let notices = async || {
        Vec::from_iter(
            client
                .messages(&id)
                .await
                .unwrap()
                .into_iter()
                .filter(|json| json.contains("<task-notification>")),
        )
    };
    until("the parent is told", async || !notices().await.is_empty()).await;
    client.wait(&id).await.unwrap();
    let listed = turn(&client, &id, json!([["list_async_tasks", {}]])).await.answer.unwrap();
    assert_has(&listed, "agent: default, status: success");
    assert!(matches!(&notices().await[..], [only] if only.contains("task is done")));
    assert_eq!(client.file(&id, "task").await.unwrap(), "ran\n");
}

#[tokio::test]
async fn a_task_on_another_service_is_checked_updated_and_cancelled() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let far = Listening::agents(&service, &model, "far", "interrupt_on = { delete = true }").await;
    let remote = format!("agent = 'default'\nfork = true\nurl = '{}'\ntoken = '${{BERTH_TOKEN}}'", far.url);
    let table =
        |name: &str| format!("[[async_subagents]]\nname = '{name}'\ndescription = 'Works.'\n{remote}\n");
    let config = format!("serve.sandbox = false\n{}{}wake_parent = false", table("waking"), table("far"));
    let mut near = Listening::agents(&service, &model, "near", &config).await;
    let (client, far) = (near.client(&service.token), far.client(&service.token));
    let id = new_thread(&client, "ada").await;
    let call =
        async |call: Value| results(&turn(&client, &id, json!([call])).await.answer.unwrap()).remove(0);
    let task = call(start_task("far", json!([held("task")]))).await.replace("task_id: ", "");
    assert_eq!(far.thread(&task).await.unwrap().user, "default/ada");
    assert_has(&far.messages(&task).await.unwrap()[0], "start_async_task");
    assert_has(&call(json!(["check_async_task", {"task_id": task}])).await, "running");
    assert_has(&call(json!(["check_async_task", {"task_id": "x"}])).await, "No tracked task found");
    assert_has(&call(json!(["cancel_async_task", {"task_id": task}])).await, "cancelled");

    let message = json!([["delete", {"file_path": "task"}]]).to_string();
    call(json!(["update_async_task", {"task_id": task, "message": message}])).await;
    let approval = far.wait(&task).await.unwrap().approvals.remove(0);
    assert_has(&call(json!(["check_async_task", {"task_id": task}])).await, "waiting");
    far.resume(&task, [Decision::respond(&approval.id, "</task-notification>")]).await.unwrap();
    far.wait(&task).await.unwrap();
    turn(&client, &id, json!([])).await;
    let told = client
        .messages(&id)
        .await
        .unwrap()
        .into_iter()
        .rfind(|json| json.contains("<task-notification>"))
        .unwrap();
    assert!(told.contains("success") && told.matches("</task-notification>").count() == 1, "{told}");

    call(start_task("waking", json!([held("last")]))).await;
    near.kill_and_restart(&service, &model, "near").await;
    client.wait(&id).await.unwrap();
    service.client().get("default/ada").await.unwrap().write("go", "").await.unwrap();
    until("it is woken", async || client.messages(&id).await.unwrap().concat().contains("last is done\\"))
        .await;
}

#[tokio::test]
async fn tasks_go_three_deep() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    let config = "serve.sandbox = false\n[[async_subagents]]\nname = 'default'\ndescription = 'Works.'";
    let agents = Listening::agents(&service, &model, "a", config).await;
    let client = agents.client(&service.token);
    let script = (0..4).fold(json!([]), |script, _| json!([start_task("default", script)]));
    turn(&client, &new_thread(&client, "ada").await, script).await;
    until("the fourth is refused", async || {
        model.requests().iter().any(|request| request.to_string().contains("at most 3 deep"))
    })
    .await;
    assert_eq!(client.threads(None).await.unwrap().len(), 4);
}

#[tokio::test]
async fn a_task_that_ends_beside_a_structured_answer_is_still_heard() {
    let (service, model) = (Service::with(BUSYBOX).await, ScriptedModel::start("127.0.0.1").await);
    std::fs::write(service.path("schema.json"), r#"{"type": "object"}"#).unwrap();
    let config =
        "response_format = 'schema.json'\n[[async_subagents]]\nname = 'default'\ndescription = 'Works.'";
    let agents = Listening::agents(&service, &model, "a", config).await;
    let client = agents.client(&service.token);
    let id = new_thread(&client, "ada").await;
    let respond = |word: &str| json!(["response", {"word": word}]);
    let script = json!([
        start_task("default", json!([held("task"), respond("found")])),
        [respond("early"), execute("touch go; until [ -e end ]; do sleep .05; done")],
        respond("late"),
    ]);
    client.start(&id, script.to_string()).await.unwrap();
    until_file(&client, &id, "go").await;
    let task = client.threads(None).await.unwrap().into_iter().find(|thread| thread.id != id).unwrap();
    assert_eq!(client.wait(&task.id).await.unwrap().answer.unwrap(), r#"{"word":"found"}"#);
    service.client().get("ada").await.unwrap().write("end", "").await.unwrap();

    assert_eq!(client.wait(&id).await.unwrap().answer.unwrap(), r#"{"word":"late"}"#);
    assert_has(&client.messages(&id).await.unwrap().concat(), "<task-notification>");
}
