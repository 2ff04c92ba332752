//! A guard inside other middleware protects nothing, so it must fail the run.

use agent_core::{
    Block, CallLimit, Context, ErrorKind, Gate, Invocation, Middleware, ModelRequest, NextModel, NextTool,
    Pii, Reply, Result, State, ToolCall, ToolError, async_trait,
};

use crate::server::*;

const HOOKS: [&str; 8] = [
    "before_agent",
    "before_model",
    "instructions",
    "wrap_model_call",
    "after_model",
    "gate",
    "wrap_tool_call",
    "after_agent",
];

/// Middleware that passes one hook on to `inner`.
struct Wrapper<M> {
    inner: M,
    hook: &'static str,
}

struct Idle;

impl Middleware for Idle {}

impl<M: Middleware> Wrapper<M> {
    fn target(&self, hook: &str) -> &dyn Middleware {
        if hook == self.hook { &self.inner } else { &Idle }
    }
}

#[async_trait]
impl<M: Middleware> Middleware for Wrapper<M> {
    async fn before_agent(&self, state: &mut State, context: &Context) -> Result<()> {
        self.target("before_agent").before_agent(state, context).await
    }

    async fn before_model(&self, state: &mut State, context: &Context) -> Result<()> {
        self.target("before_model").before_model(state, context).await
    }

    fn instructions(&self, context: &Context) -> Result<Option<String>> {
        self.target("instructions").instructions(context)
    }

    async fn wrap_model_call(
        &self,
        request: ModelRequest,
        context: &Context,
        next: NextModel<'_>,
    ) -> Result<Reply> {
        self.target("wrap_model_call").wrap_model_call(request, context, next).await
    }

    async fn after_model(&self, state: &mut State, context: &Context) -> Result<()> {
        self.target("after_model").after_model(state, context).await
    }

    async fn gate(&self, call: &ToolCall, context: &Context) -> Result<Option<Gate>> {
        self.target("gate").gate(call, context).await
    }

    async fn wrap_tool_call(
        &self,
        invocation: Invocation,
        context: &Context,
        next: NextTool<'_>,
    ) -> Result<Vec<Block>, ToolError> {
        self.target("wrap_tool_call").wrap_tool_call(invocation, context, next).await
    }

    async fn after_agent(&self, state: &mut State, context: &Context) -> Result<()> {
        self.target("after_agent").after_agent(state, context).await
    }
}

/// Runs one tool call and an answer, which reaches every hook.
async fn run_with(middleware: impl Middleware + 'static) -> Result<State> {
    let server = Server::start([calls(&[write("/file")]), says("done")]).await;
    server.agent().middleware(middleware).build()?.ask("go", &Context::new()).await
}

async fn check_fails_only_when_wrapped(guard: impl Middleware + Clone + 'static, name: &str) {
    for hook in HOOKS {
        let error = run_with(Wrapper { inner: guard.clone(), hook }).await.expect_err(hook);
        assert_eq!(error.kind(), ErrorKind::Config, "{hook}");
        assert_has(error, &format!("{name} has no effect inside other middleware"));
    }
    assert_eq!(run_with(guard).await.unwrap().answer().unwrap(), "done");
}

#[tokio::test]
async fn a_wrapped_call_limit_fails_the_run() {
    check_fails_only_when_wrapped(CallLimit::tools(5), "CallLimit").await;
}

#[tokio::test]
async fn wrapped_redaction_fails_the_run() {
    check_fails_only_when_wrapped(Pii::new("email").unwrap(), "Pii").await;
}
