//! The `task` tool, and agents as steps of a workflow.

use std::sync::Arc;

use agent_core::{
    Agent, Context, Decision, Event, InMemory, Message, Permission, ResponseFormat, State, Status, Subagent,
    Thread, tool,
};
use serde_json::json;
use tokio::sync::Barrier;

use crate::{execute::Recorder, server::*};

fn echo(name: &str) -> agent_core::FunctionTool {
    tool(name, "", async |Text { text }, _| Ok(text))
}

#[tokio::test]
async fn subagents_run_together_with_their_own_context_and_the_same_files() {
    let server = Server::answering(|request| match (prompt_of(request), turns(request)) {
        ("go", 0) => {
            calls(&[task("general-purpose", "/a"), task("general-purpose", "/b"), task("nobody", "")])
        }
        ("go", _) => says("done"),
        (path, 0) => calls(&[
            ("meet", json!({"text": ""})),
            write(path),
            ("delete", json!({"file_path": format!("{path}.old")})),
        ]),
        (path, _) => costing(10, &format!("wrote {path}\n")),
    })
    .await;
    let both = Arc::new(Barrier::new(2));
    let meet = tool("meet", "", move |_: Text, _| {
        let both = both.clone();
        async move { Ok(both.wait().await.is_leader()) }
    });
    let (mut state, (context, events)) = (State::new("go"), recording());
    state.write_file("/a.old", "").unwrap();
    let _ = server
        .agent()
        .system("PARENT")
        .todos()
        .tool(meet)
        .build()
        .unwrap()
        .run(&mut state, &context)
        .await
        .unwrap();

    let texts = result_texts(&state);
    assert_eq!(
        (&texts[..2], state.file_paths(), state.usage().total()),
        (&["wrote /a".to_owned(), "wrote /b".into()][..], vec!["/a".to_owned(), "/b".into()], 20)
    );
    assert_has(&texts[2], "does not exist; choose from: general-purpose");
    let child = server.requests().remove(1);
    assert!(!child.to_string().contains("PARENT") && child["messages"].as_array().unwrap().len() == 2);
    assert_eq!(tool_names(&child)[7..], ["meet"]);
    let events = events.lock().unwrap();
    let ids = events
        .iter()
        .filter_map(|event| if let Event::Subagent(inner) = event { Some(&inner.id) } else { None });
    assert_eq!(ids.collect::<std::collections::HashSet<_>>().len(), 2);
}

#[tokio::test]
async fn a_custom_subagent_has_its_own_model_and_tools_and_its_parents_rules() {
    let parent = Server::start([calls(&[task("judge", "judge it")]), says("done")]).await;
    let own = Server::start([calls(&[write("/locked")]), calls(&[("verdict", json!({"score": 3}))])]).await;
    let format = ResponseFormat::schema("verdict", json!({"type": "object", "required": ["score"]}));
    let judge = Subagent::new("judge", "Scores.")
        .system("JUDGE")
        .model(own.model().build().unwrap())
        .tool(echo("gavel"))
        .without_tool("delete");
    let agent =
        parent.agent().general_purpose(false).tool(echo("mine")).permission(Permission::deny(["/locked"]));
    let state = run_to_end(agent.subagent(judge.response_format(format)), State::new("go")).await;
    assert_eq!(result_texts(&state), [r#"{"score":3}"#]);
    assert_eq!(tool_names(&own.requests()[0])[4..], ["glob", "grep", "gavel", "verdict"]);
    assert_has(&own.messages(0)[0]["content"], "JUDGE");
    assert_has(results_in(&own.requests()[1])[0], "permission denied");
    assert_has(&parent.requests()[0]["tools"][7], "Subagents:\\n- judge: Scores.");
}

#[tokio::test]
async fn a_fork_begins_as_its_parents_request_did() {
    let script = [
        calls(&[write("/a")]),
        calls(&[task("twin", "check")]),
        calls(&[task("twin", "deeper")]),
        says("checked"),
        says("done"),
    ];
    let server = Server::start(script).await;
    let state =
        run_to_end(server.agent().system("S").subagent(Subagent::new("twin", "").fork()), State::new("go"))
            .await;
    assert_eq!(
        (&server.messages(2)[..4], &server.requests()[2]["tools"]),
        (&server.messages(1)[..], &server.requests()[1]["tools"])
    );
    assert_has(&server.messages(2)[4]["content"], "check");
    assert_has(results_in(&server.requests()[3])[1], "cannot start another");
    assert_eq!(result_texts(&state)[1], "checked");
}

#[tokio::test]
async fn a_workflows_approval_surfaces_and_its_finished_steps_are_kept() {
    let script = [
        calls(&[task("press", "topic")]),
        says("draft"),
        calls(&[write("/out")]),
        says("printed"),
        says("done"),
    ];
    let (server, store) = (Server::start(script).await, InMemory::new());
    let writer = Agent::plain(server.model().build().unwrap()).build().unwrap();
    let printer = server.agent().interrupt_on("write_file").build().unwrap();
    let press = Subagent::workflow("press", "", move |topic, context| {
        let (writer, printer) = (writer.clone(), printer.clone());
        async move {
            let draft = writer.delegate("write", topic, &context).await?.answer().unwrap();
            Ok(printer.delegate("print", draft, &context).await?.answer().unwrap())
        }
    });
    let agent = server.agent().subagent(press).build().unwrap();
    let mut thread = Thread::open(store.clone(), "t").await.unwrap();
    thread.state_mut().prompt(Message::user("go"));
    assert_eq!(thread.run(&agent, &Context::new()).await.unwrap(), Status::Paused);
    assert_eq!(through_json(thread.state()).approvals()[0].subagents, ["print"]);

    let mut thread = Thread::open(store.clone(), "t").await.unwrap();
    thread.state_mut().decide_all([Decision::Approve]).unwrap();
    thread.save().await.unwrap();
    let mut thread = Thread::open(store, "t").await.unwrap();
    assert_eq!(thread.run(&agent, &Context::new()).await.unwrap(), Status::Finished);
    assert_eq!(
        (result_texts(thread.state()), thread.state().file_paths()),
        (vec!["printed".into()], vec!["/out".into()])
    );
    assert_eq!((prompt_of(&server.requests()[2]), server.requests()[1].get("tools")), ("draft", None));
}

#[tokio::test]
async fn a_cancel_stops_a_subagents_command() {
    for kind in ["general-purpose", "prebuilt", "workflow"] {
        let server =
            Server::start([calls(&[task(kind, "x")]), calls(&[("execute", json!({"command": "sleep"}))])])
                .await;
        let sandbox = Recorder::new(|_, context| {
            context.cancel();
            None
        });
        let inner = server.agent().sandbox(sandbox.clone()).build().unwrap();
        let prebuilt = Subagent::prebuilt("prebuilt", "", inner.clone());
        let workflow = Subagent::workflow("workflow", "", move |task, context| {
            let inner = inner.clone();
            async move { inner.delegate("only", task, &context).await.map(|_| String::new()) }
        });
        let agent =
            server.agent().sandbox(sandbox.clone()).subagent(prebuilt).subagent(workflow).build().unwrap();
        let mut state = State::new("go");
        assert_eq!(agent.run(&mut state, &Context::new()).await.unwrap(), Status::Cancelled);
        assert_eq!(sandbox.cancelled.lock().unwrap().last(), Some(&sandbox.commands()[0].id), "{kind}");
        assert_has(&result_texts(&state)[0], "cancelled");
    }
}

#[tokio::test]
async fn limits_hold_subagents_too() {
    let usage = json!({"choices": [], "usage": {"prompt_tokens": 40}});
    let server = Server::answering(move |request| match prompt_of(request) {
        "go" => calls(&[task("general-purpose", "spin")]),
        _ => Scripted::chunks([
            fragment(json!({"id": "a", "function": {"name": "ls"}})),
            finish("stop"),
            usage.clone(),
        ]),
    })
    .await;
    for (agent, end, spent) in [
        (server.agent().max_tokens(100), Status::TokenLimit, 120),
        (server.agent().max_steps(2), Status::StepLimit, 160),
    ] {
        let mut state = State::new("go");
        assert_eq!(
            (agent.build().unwrap().run(&mut state, &Context::new()).await.unwrap(), state.usage().total()),
            (end, spent)
        );
        assert_has(&result_texts(&state)[0], &end.to_string());
    }
}

#[tokio::test]
async fn wrong_subagents_are_refused() {
    let server = Server::start([]).await;
    let (twin, built) = (Subagent::new("twin", ""), server.agent().build().unwrap());
    assert_has(server.agent().subagent(twin.clone()).subagent(twin).build().unwrap_err(), "two subagents");
    assert_has(
        server.agent().subagent(Subagent::prebuilt("a", "", built).system("S")).build().unwrap_err(),
        "no other settings",
    );
    assert!(
        server.agent().general_purpose(false).build().unwrap().tools().iter().all(|tool| tool.name != "task")
    );
}
