//! Calls that wait for a person.

use agent_core::{Context, Decision, DecisionKind, ErrorKind, InterruptOn, Message, State, Status};
use serde_json::{Value, json};

use crate::server::*;

#[tokio::test]
async fn nothing_runs_until_all_four_kinds_are_decided() {
    let made = [("ls", json!({"path": "/"})), write("/a"), write("/b"), write("/c"), write("/d")];
    let server = Server::start([calls(&made), says("done")]).await;
    let (agent, mut state) = (server.agent().interrupt_on("write_file").build().unwrap(), State::new("go"));
    let (context, events) = recording();
    assert_eq!(agent.run(&mut state, &context).await.unwrap(), Status::Paused);
    let first = state.approvals().remove(0);
    state.decide(&first.id, Decision::Approve).unwrap();
    assert_has(state.decide(&first.id, Decision::Approve).unwrap_err(), "decided already");
    assert_eq!(
        (agent.run(&mut state, &context).await.unwrap(), events.lock().unwrap().len()),
        (Status::Paused, 1)
    );

    let mut state = through_json(&state);
    let edit = Decision::edit(write("/edited").1);
    state.decide_all([edit, Decision::reject("Too soon."), Decision::respond("I did it.")]).unwrap();
    assert_eq!(agent.run(&mut state, &context).await.unwrap(), Status::Finished);
    assert_eq!(state.file_paths(), ["/a", "/edited"]);
    let texts = result_texts(&state);
    assert!(
        texts[2].starts_with("[The user edited") && texts[2].ends_with("Updated file /edited"),
        "{texts:?}"
    );
    assert_eq!(texts[3..], ["Error: User rejected the tool call, so it was not run. Too soon.", "I did it."]);
    assert_has(&server.messages(1)[1]["tool_calls"][2], "/b");
}

#[tokio::test]
async fn an_edit_into_a_call_for_reviewers_waits_for_one() {
    let server = Server::start([calls(&[write("/free")]), says("done")]).await;
    let guarded =
        InterruptOn::new("write_file").when(|call, _| call.arguments.contains("/etc")).by_reviewers();
    let agent = server.agent().interrupt_on(guarded).interrupt_on("write_file").build().unwrap();
    let mut state = State::new("go");
    for (needs_reviewer, path) in [(false, "/etc/a"), (true, "/etc/b")] {
        assert_eq!(agent.run(&mut state, &Context::new()).await.unwrap(), Status::Paused);
        assert_eq!(state.approvals()[0].gate.needs_reviewer, needs_reviewer);
        state.decide_all([Decision::edit(write(path).1)]).unwrap();
        state = through_json(&state);
    }
    assert_eq!(agent.run(&mut state, &Context::new()).await.unwrap(), Status::Finished);
    assert_eq!(state.file_paths(), ["/etc/b"]);
}

#[tokio::test]
async fn a_wrong_answer_changes_nothing() {
    let server = Server::start([calls(&[write("/free"), write("/etc/a"), write("/etc/b")])]).await;
    let rule = InterruptOn::new("write_file")
        .allow([DecisionKind::Approve, DecisionKind::Edit])
        .when(|call, _| call.arguments.contains("/etc"))
        .describe(|call, _| format!("Check {}", call.id));
    let mut state = State::new("go");
    let _ =
        server.agent().interrupt_on(rule).build().unwrap().run(&mut state, &Context::new()).await.unwrap();
    let not_object = Decision::edit(Value::Null);
    for (second, complaint) in [
        (None, "2 call(s) wait"),
        (Some(Decision::reject("")), "approve, edit"),
        (Some(not_object), "JSON object"),
    ] {
        let error = state.decide_all([Decision::Approve].into_iter().chain(second)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidDecision);
        assert_has(error, complaint);
    }
    assert_eq!(
        state.approvals().iter().map(|approval| &approval.gate.description).collect::<Vec<_>>(),
        ["Check c1", "Check c2"]
    );
    state.prompt(Message::user("never mind"));
    assert_has(&result_texts(&state)[1], "nobody approved");
}

#[tokio::test]
async fn a_misspelt_tool_is_refused() {
    let server = Server::start([]).await;
    assert_has(server.agent().interrupt_on("write_flie").build().unwrap_err(), "write_file");
    assert_has(
        server.agent().interrupt_on(InterruptOn::new("ls").allow([])).build().unwrap_err(),
        "at least one",
    );
}
