//! The order of hooks, and what they can change.

use std::sync::{Arc, Mutex};

use agent_core::{
    Block, Context, Error, ErrorKind, Invocation, Message, Middleware, ModelRequest, NextModel, NextTool,
    Reply, Result, Role, State, Status, ToolError, ToolResult, async_trait,
};
use serde_json::json;

use crate::server::*;

fn write_a() -> Scripted {
    calls(&[("write_file", json!({"file_path": "/a", "content": "1"}))])
}

struct Trace(&'static str, Arc<Mutex<Vec<String>>>);

impl Trace {
    fn note(&self, hook: &str) -> Result<()> {
        self.1.lock().unwrap().push(format!("{}.{hook}", self.0));
        Ok(())
    }
}

#[async_trait]
impl Middleware for Trace {
    async fn before_agent(&self, _: &mut State, _: &Context) -> Result<()> {
        self.note("start")
    }

    async fn before_model(&self, _: &mut State, _: &Context) -> Result<()> {
        self.note("before")
    }

    async fn wrap_model_call(
        &self,
        mut request: ModelRequest,
        context: &Context,
        next: NextModel<'_>,
    ) -> Result<Reply> {
        self.note("model(")?;
        request.system_mut().push(self.0.into());
        request.messages_mut().push(Message::user("for this request only"));
        let reply = next.run(request, context).await;
        self.note("model)").and(reply)
    }

    async fn after_model(&self, _: &mut State, _: &Context) -> Result<()> {
        self.note("after")
    }

    async fn wrap_tool_call(
        &self,
        invocation: Invocation,
        context: &Context,
        next: NextTool<'_>,
    ) -> Result<Vec<Block>, ToolError> {
        self.note("tool(")?;
        let output = next.run(invocation, context).await;
        self.note("tool)")?;
        output
    }

    async fn after_agent(&self, _: &mut State, _: &Context) -> Result<()> {
        self.note("end")
    }
}

#[tokio::test]
async fn hooks_nest_in_the_order_of_their_middleware() {
    let server = Server::start([write_a(), says("done")]).await;
    let log = Arc::default();
    let agent = server
        .agent()
        .system("S")
        .middleware(Trace("a", Arc::clone(&log)))
        .middleware(Trace("b", Arc::clone(&log)));
    let state = run_to_end(agent, State::new("go")).await;
    let model = "a.before b.before a.model( b.model( b.model) a.model) b.after a.after";
    let expected = format!("a.start b.start {model} a.tool( b.tool( b.tool) a.tool) {model} b.end a.end");
    assert_eq!(log.lock().unwrap().join(" "), expected);
    assert_eq!(server.messages(1)[0]["content"], "S\n\na\n\nb");
    assert_eq!((server.messages(1).len(), state.messages().len()), (6, 4));
}

enum Guard {
    Fail,
    Answer,
    Hang,
}

#[async_trait]
impl Middleware for Guard {
    async fn after_model(&self, state: &mut State, context: &Context) -> Result<()> {
        let Some(call) = state.messages().last().unwrap().tool_calls().next().cloned() else { return Ok(()) };
        match self {
            Self::Fail => Err(Error::new(ErrorKind::Other, "refused")),
            Self::Answer => {
                let result = Block::ToolResult(ToolResult::error(&call, "denied"));
                state.messages_mut().push(Message::new(Role::Tool, vec![result]));
                Ok(())
            }
            Self::Hang => {
                context.cancel();
                std::future::pending().await
            }
        }
    }
}

#[tokio::test]
async fn a_resumed_run_does_not_slip_past_a_failed_hook() {
    let server = Server::start([write_a()]).await;
    let agent = server.agent().middleware(Guard::Fail).build().unwrap();
    let mut state = State::new("go");
    for _ in 0..2 {
        assert_eq!(agent.run(&mut state, &Context::new()).await.unwrap_err().to_string(), "refused");
        state = through_json(&state);
    }
    assert_eq!((state.file("/a"), server.requests().len()), (None, 1));
}

#[tokio::test]
async fn a_call_that_a_hook_answers_is_not_run() {
    let server = Server::start([write_a(), says("done")]).await;
    let state = run_to_end(server.agent().middleware(Guard::Answer), State::new("go")).await;
    assert_eq!((state.file("/a"), result_texts(&state)), (None, vec!["Error: denied".to_owned()]));
    assert_eq!(state.answer().unwrap(), "done");
}

#[tokio::test]
async fn a_cancel_during_a_hook_still_answers_the_calls() {
    let server = Server::start([write_a()]).await;
    let mut state = State::new("go");
    let status =
        server.agent().middleware(Guard::Hang).build().unwrap().run(&mut state, &Context::new()).await;
    assert_eq!((status.unwrap(), state.file("/a")), (Status::Cancelled, None));
    assert_has(&result_texts(&state)[0], "cancelled before this call began");
}
