//! What the model is sent.

use agent_core::{Agent, Block, Message, Native, Role, State};
use serde_json::json;

use crate::server::*;

const PNG: &[u8] = b"\x89PNG\r\n\x1a\n";

#[tokio::test]
async fn a_request_holds_only_what_was_asked_for() {
    let server = Server::start([says("a"), says("b")]).await;
    run_to_end(server.agent(), State::new("hi")).await;
    let mut request = server.requests().remove(0);
    request.as_object_mut().unwrap().remove("tools").unwrap();
    let messages = json!([{"role": "user", "content": "hi"}]);
    assert_eq!(
        request,
        json!({"model": "scripted", "stream": true, "stream_options": {"include_usage": true}, "messages": messages})
    );
    assert!(!server.headers(0).contains_key("authorization"));

    let model = server.model().base_url(format!("{}/", server.url)).parameter("temperature", 0.5);
    run_to_end(Agent::builder(model.build().unwrap()).system(" Be brief.\n"), State::new("hi")).await;
    assert_eq!(server.messages(1)[0], json!({"role": "system", "content": " Be brief.\n"}));
    assert_eq!(server.requests()[1]["temperature"], 0.5);
}

#[tokio::test]
async fn each_request_extends_the_last() {
    let write = ("write_file", json!({"file_path": "/a", "content": "1"}));
    let list = ("ls", json!({"path": "/"}));
    let server =
        Server::start([calls(&[write, list.clone()]), says("one"), calls(&[list]), says("two")]).await;
    let mut state = through_json(&run_to_end(server.agent().system("S"), State::new("first")).await);
    state.prompt(Message::user("second"));
    assert_eq!(run_to_end(server.agent().system("S"), state).await.answer().unwrap(), "two");
    for later in 1..4 {
        let (before, after) = (server.messages(later - 1), server.messages(later));
        assert!(after.len() > before.len());
        assert_eq!(json!(after[..before.len()]).to_string(), json!(before).to_string());
        assert_eq!(server.requests()[later]["tools"].to_string(), server.requests()[0]["tools"].to_string());
    }
}

#[tokio::test]
async fn reasoning_and_unknown_fields_go_back_even_after_a_save() {
    let signature = json!({"google": {"thought_signature": "c2ln"}});
    let function = json!({"name": "ls", "arguments": "{ \"path\": \"/\" }", "novel": [1]});
    let call = json!({"id": "a", "type": "function", "function": function, "extra_content": signature});
    let encrypted = json!({"type": "reasoning.encrypted", "index": 0, "data": "xyz"});
    let reply = Scripted::chunks([
        delta(
            json!({"reasoning": "Let ", "reasoning_details": [{"type": "reasoning.text", "index": 0, "text": "Let "}]}),
        ),
        delta(
            json!({"reasoning": "me", "reasoning_details": [{"type": "reasoning.text", "index": 0, "text": "me", "signature": "s"}]}),
        ),
        delta(json!({"reasoning": null, "reasoning_details": [encrypted], "content": "Looking."})),
        fragment(call.clone()),
        finish("stop"),
    ]);
    let server = Server::start([reply, says("done")]).await;
    let mut state = State::new("hi");
    let _ = server.agent().build().unwrap().step(&mut state, &Default::default()).await.unwrap();
    run_to_end(server.agent(), through_json(&state)).await;
    let details =
        json!([{"type": "reasoning.text", "index": 0, "text": "Let me", "signature": "s"}, encrypted]);
    let expected = json!({"role": "assistant", "content": "Looking.", "reasoning": "Let me", "reasoning_details": details, "tool_calls": [call]});
    assert_eq!(server.messages(1)[1], expected);
}

#[tokio::test]
async fn reasoning_content_stays_on_every_turn() {
    let call = fragment(json!({"id": "a", "function": {"name": "ls", "arguments": "{\"path\":\"/\"}"}}));
    let thinks = Scripted::chunks([delta(json!({"reasoning_content": "hm"})), call, finish("tool_calls")]);
    let server = Server::start([thinks, calls(&[("ls", json!({"path": "/"}))]), says("done")]).await;
    run_to_end(server.agent(), State::new("hi")).await;
    let messages = server.messages(2);
    assert_eq!([&messages[1]["reasoning_content"], &messages[3]["reasoning_content"]], ["hm", ""]);
}

#[tokio::test]
async fn blocks_of_other_dialects_and_releases_are_kept_but_not_sent() {
    let future = json!({"type": "hologram", "depth": 3});
    let foreign = Native::new("other", json!({"signature": "s"}).as_object().unwrap().clone());
    let blocks =
        vec![serde_json::from_value(future.clone()).unwrap(), Block::Native(foreign), Block::text("hello")];
    let history = vec![Message::user("a"), Message::new(Role::Assistant, blocks), Message::user("b")];
    let server = Server::start([says("done")]).await;
    let state = run_to_end(server.agent(), through_json(&State::from_messages(history.clone()))).await;
    assert_eq!(server.messages(0)[1], json!({"role": "assistant", "content": "hello"}));
    assert_eq!(state.messages()[..3], history);
    assert_eq!(serde_json::to_value(&state).unwrap()["messages"][1]["blocks"][0], future);
}

#[tokio::test]
async fn broken_arguments_are_not_run_and_go_back_as_an_object() {
    let cases = [
        ("{\"file_path\":\"/a\",\"content\":\"ab", "length", "cut off"),
        ("", "length", "cut off"),
        ("{'file_path': '/a'}", "tool_calls", "not valid JSON"),
        ("[\"/a\", \"text\"]", "tool_calls", "not a JSON object"),
        ("", "tool_calls", "missing field `file_path`"),
    ];
    for (arguments, reason, complaint) in cases {
        let call = fragment(
            json!({"index": 0, "id": "a", "function": {"name": "write_file", "arguments": arguments}}),
        );
        let server = Server::start([Scripted::chunks([call, finish(reason)]), says("sorry")]).await;
        let state = run_to_end(server.agent(), State::new("hi")).await;
        assert!(state.file_paths().is_empty() && results(&state)[0].is_error);
        let messages = server.messages(1);
        assert_eq!(messages[1]["tool_calls"][0]["function"]["arguments"], "{}");
        assert_eq!(messages[2]["tool_call_id"], "a");
        assert_has(&messages[2]["content"], complaint);
    }
}

fn state_with_chart() -> State {
    let mut state = State::new("look");
    state.write_file("/chart.png", PNG).unwrap();
    state
}

#[tokio::test]
async fn an_image_follows_all_the_results() {
    let look = calls(&[("read_file", json!({"file_path": "/chart.png"})), ("ls", json!({"path": "/"}))]);
    let server = Server::start([look, says("nice")]).await;
    run_to_end(server.agent(), through_json(&state_with_chart())).await;
    let messages = server.messages(1);
    assert_eq!(
        messages.iter().map(|message| &message["role"]).collect::<Vec<_>>(),
        ["user", "assistant", "tool", "tool", "user"]
    );
    assert_has(&messages[2]["content"], "/chart.png");
    assert_eq!(messages[4]["content"][1]["image_url"]["url"], "data:image/png;base64,iVBORw0KGgo=");
}

#[tokio::test]
async fn a_model_that_refuses_images_is_told_so_and_goes_on() {
    let refusal = Scripted::json(400, json!({"error": {"message": "unknown variant `image_url`"}}));
    let server =
        Server::start([calls(&[("read_file", json!({"file_path": "/chart.png"}))]), refusal, says("blind")])
            .await;
    run_to_end(server.agent(), state_with_chart()).await;
    assert_has(server.messages(2)[2]["content"].as_str().unwrap(), "left out");
}
