//! The loop: saving, limits, concurrency and cancellation.

use std::sync::Arc;

use agent_core::{
    Block, Context, Error, ErrorKind, Event, Invocation, Message, State, Status, Tool, ToolError, ToolSpec,
    async_trait,
};
use futures_util::future::BoxFuture;
use serde_json::json;
use tokio::sync::Barrier;

use crate::server::*;

type Body = dyn Fn(Context) -> BoxFuture<'static, Result<String, ToolError>> + Send + Sync;

struct Custom(&'static str, Box<Body>);

fn tool<F>(name: &'static str, body: impl Fn(Context) -> F + Send + Sync + 'static) -> Custom
where
    F: Future<Output = Result<String, ToolError>> + Send + 'static,
{
    Custom(name, Box::new(move |context| Box::pin(body(context))))
}

#[async_trait]
impl Tool for Custom {
    fn spec(&self) -> ToolSpec {
        ToolSpec::new(self.0, "For a test.", json!({"type": "object"}))
    }

    fn is_repeatable(&self, _: &agent_core::ToolCall) -> bool {
        true
    }

    async fn call(&self, _: &Invocation, context: &Context) -> Result<Vec<Block>, ToolError> {
        Ok(vec![Block::text(self.1(context.clone()).await?)])
    }
}

fn append_x() -> (&'static str, serde_json::Value) {
    ("edit_file", json!({"file_path": "/log", "old_string": ".", "new_string": "x."}))
}

fn state_with_log() -> State {
    let mut state = State::new("go");
    state.write_file("/log", ".").unwrap();
    state
}

#[tokio::test]
async fn a_run_can_move_through_json_after_every_step() {
    let usage = json!({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2}});
    let last = Scripted::chunks([delta(json!({"content": "done"})), finish("stop"), usage]);
    let server = Server::start([calls(&[append_x()]), calls(&[append_x()]), last]).await;
    let (mut state, mut statuses) = (state_with_log(), Vec::new());
    for _ in 0..6 {
        statuses.push(server.agent().build().unwrap().step(&mut state, &Context::new()).await.unwrap());
        state = through_json(&state);
    }
    assert_eq!(statuses[..4], [Status::Running; 4]);
    assert_eq!(statuses[4..], [Status::Finished; 2]);
    assert_eq!((state.file("/log").unwrap(), state.answer().unwrap()), ("xx.".into(), "done".into()));
    assert_eq!((state.usage().input_tokens, server.requests().len()), (9, 3));
}

#[test]
fn the_saved_format_of_version_2_stays_readable() {
    let call = json!({"id": "c0", "name": "ls", "arguments": "{}"});
    let mut saved = json!({
        "version": 2,
        "messages": [
            {"role": "user", "blocks": [{"type": "text", "text": "go"}]},
            {"role": "assistant", "blocks": [{"type": "tool_call", "id": "c0", "name": "ls", "arguments": "{}"}]},
        ],
        "files": {"/a": {"text": "é"}, "/b": {"base64": "/w=="}},
        "phase": {"name": "tools", "calls": [{"invocation": {"call": call, "execution_id": "e"}, "result": null}]},
        "model_calls": 1,
        "usage": {"input_tokens": 1, "cache_read_tokens": 0, "cache_write_tokens": 0, "output_tokens": 2, "reasoning_tokens": 0},
        "tokens_before_prompt": 0,
        "slots": {},
        "children": {},
    });
    let state: State = serde_json::from_value(saved.clone()).unwrap();
    assert_eq!(
        state.messages()[1].tool_calls().next(),
        state.pending_calls().next().map(|pending| &pending.call)
    );
    assert_eq!(state.file("/b").unwrap(), &b"\xff"[..]);
    for field in ["messages", "files", "phase", "model_calls", "usage"] {
        assert_eq!(json!(state)[field], saved[field]);
    }

    for version in [1, 3] {
        saved["version"] = version.into();
        assert_has(
            serde_json::from_value::<State>(saved.clone()).unwrap_err(),
            &format!("version {version}"),
        );
    }
}

#[tokio::test]
async fn the_step_limit_counts_model_calls_for_one_prompt() {
    let server = Server::start([calls(&[append_x()]), calls(&[append_x()]), says("done")]).await;
    let agent = server.agent().max_steps(2).build().unwrap();
    let mut state = state_with_log();
    assert_eq!(agent.run(&mut state, &Context::new()).await.unwrap(), Status::StepLimit);
    assert_eq!((server.requests().len(), results(&state).len(), state.answer()), (2, 2, None));
    state.prompt(Message::user("go on"));
    assert_eq!(agent.run(&mut state, &Context::new()).await.unwrap(), Status::Finished);
}

#[tokio::test]
async fn events_tell_the_run_in_order() {
    let server = Server::start([calls(&[append_x()]), says("done")]).await;
    let (context, events) = recording();
    let agent = server.agent().build().unwrap();
    // Spawning shows that a run can move between threads.
    let status = tokio::spawn(async move { agent.run(&mut state_with_log(), &context).await }).await;
    assert_eq!(status.unwrap().unwrap(), Status::Finished);
    let events = events.lock().unwrap();
    use Event::*;
    assert!(
        matches!(events[..], [Reply(_), ToolStarted(_), ToolFinished(_), TextDelta(_), Reply(_)]),
        "{events:?}"
    );
}

#[tokio::test]
async fn calls_run_together_and_results_keep_their_order() {
    let server = Server::start([calls(&vec![("meet", json!({})); 5]), says("done")]).await;
    let all_five = Arc::new(Barrier::new(5));
    let meet = tool("meet", move |_| {
        let all_five = all_five.clone();
        async move { Ok(all_five.wait().await.is_leader().to_string()) }
    });
    let state = run_to_end(server.agent().tool(meet), State::new("go")).await;
    assert_eq!(
        results(&state).iter().map(|result| &result.call_id).collect::<Vec<_>>(),
        ["c0", "c1", "c2", "c3", "c4"]
    );
}

#[tokio::test]
async fn a_cancel_answers_every_call_and_runs_no_more() {
    let server = Server::start([calls(&[append_x(), ("hang", json!({})), append_x()]), says("done")]).await;
    let hang = tool("hang", |context| {
        context.cancel();
        std::future::pending()
    });
    let agent = server.agent().tool(hang).build().unwrap();
    let mut state = state_with_log();
    assert_eq!(agent.run(&mut state, &Context::new()).await.unwrap(), Status::Cancelled);
    assert_eq!(results(&state).iter().map(|result| result.is_error).collect::<Vec<_>>(), [false, true, true]);
    assert_has(&result_texts(&state)[1], "cancelled");

    assert_eq!(agent.run(&mut state, &Context::new()).await.unwrap(), Status::Finished);
    assert_eq!(state.file("/log").unwrap(), "x.");
}

#[tokio::test]
async fn a_cancel_between_calls_that_never_wait_is_obeyed() {
    let server = Server::start([calls(&[append_x(), append_x()])]).await;
    let mut state = state_with_log();
    let context = cancel_on(|event| matches!(event, Event::ToolFinished(_)));
    assert_eq!(server.agent().build().unwrap().run(&mut state, &context).await.unwrap(), Status::Cancelled);
    assert_eq!((state.file("/log").unwrap(), results(&state).len()), ("x.".into(), 2));
}

#[tokio::test]
async fn a_cancel_during_a_reply_keeps_none_of_it() {
    let server =
        Server::start([Scripted::pieces([event(&delta(json!({"content": "par"})))]).then(Ending::Stall)])
            .await;
    let mut state = State::new("go");
    let status = server.agent().build().unwrap().run(&mut state, &cancel_on(|_| true)).await;
    assert_eq!((status.unwrap(), state.messages().len()), (Status::Cancelled, 1));
}

#[tokio::test]
async fn after_a_fatal_error_only_unfinished_calls_run_again() {
    let server = Server::start([calls(&[append_x(), ("flaky", json!({})), append_x()]), says("done")]).await;
    let broken = tool("flaky", |_| async { Err(Error::new(ErrorKind::Other, "down").into()) });
    let mut state = state_with_log();
    let error =
        server.agent().tool(broken).build().unwrap().run(&mut state, &Context::new()).await.unwrap_err();
    assert_eq!((error.to_string().as_str(), state.pending_calls().count()), ("down", 2));

    let mended = tool("flaky", |_| async { Ok("up".into()) });
    let state = run_to_end(server.agent().tool(mended), through_json(&state)).await;
    assert_eq!((state.file("/log").unwrap(), result_texts(&state)[1].as_str()), ("xx.".into(), "up"));
}

#[tokio::test]
async fn a_new_prompt_closes_open_calls() {
    let server = Server::start([calls(&[append_x()]), says("done")]).await;
    let mut state = state_with_log();
    assert_eq!(
        server.agent().build().unwrap().step(&mut state, &Context::new()).await.unwrap(),
        Status::Running
    );
    state.prompt(Message::user("never mind"));
    assert_eq!(run_to_end(server.agent(), state).await.file("/log").unwrap(), ".");
    assert_has(&server.messages(1)[2]["content"], "did not complete");
    assert_eq!(server.messages(1)[3]["content"], "never mind");
}

#[tokio::test]
async fn a_long_result_keeps_its_head_and_tail() {
    let server = Server::start([calls(&[("long", json!({}))]), says("done")]).await;
    let long = tool("long", |_| async { Ok(format!("head{}tail", "界".repeat(200_000))) });
    let text = result_texts(
        &run_to_end(server.agent().without_middleware("offload").tool(long), State::new("go")).await,
    )
    .remove(0);
    assert!(text.starts_with("head界") && text.ends_with("界tail") && text.chars().count() <= 80_000);
    assert_has(&text, &format!("{} characters left out", 200_000 - text.matches('界').count()));
}

#[tokio::test]
async fn tool_names_are_checked() {
    let server = Server::start([calls(&[("nope", json!({}))]), says("done")]).await;
    for name in ["ls", "", "two words"] {
        let agent = server.agent().tool(tool(name, |_| async { Ok(String::new()) })).build();
        assert_eq!(agent.unwrap_err().kind(), ErrorKind::Config);
    }
    let state = run_to_end(server.agent(), State::new("go")).await;
    assert_has(&result_texts(&state)[0], "\"nope\" is not a valid tool. The tools are: ls, read_file");
}

#[tokio::test]
async fn sixteen_calls_run_at_a_time() {
    let server = Server::start([calls(&vec![("meet", json!({})); 32]), says("done")]).await;
    let room = Arc::new((Barrier::new(16), tokio::sync::Semaphore::new(16)));
    let meet = tool("meet", move |_| {
        let room = room.clone();
        async move {
            let place = room.1.try_acquire();
            room.0.wait().await;
            tokio::task::yield_now().await;
            Ok(place.is_ok().to_string())
        }
    });
    let state = run_to_end(server.agent().tool(meet), State::new("go")).await;
    assert_eq!(result_texts(&state), ["true"; 32]);
}

#[tokio::test]
async fn a_pending_command_is_resumed_only_in_its_own_sandbox() {
    let server = Server::start([calls(&[("execute", json!({"command": "make"}))])]).await;
    let mut state = State::new("go");
    assert!(state.enter_sandbox(None, Some("first")));

    let agent = server.agent().build().unwrap();
    assert_eq!(agent.step(&mut state, &Context::new()).await.unwrap(), Status::Running);
    assert!(state.enter_sandbox(Some("first"), Some("first")));
    assert!(!state.enter_sandbox(Some("first"), Some("second")));
    assert!(!state.enter_sandbox(Some("first"), None));
}
