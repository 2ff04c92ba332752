//! The `execute` tool's gate, and its side of the `Sandbox` trait. Real sandboxes are tested end to end.

use std::sync::{Arc, Mutex};

use agent_core::{Context, ErrorKind, State, Status, async_trait, backend::*};
use serde_json::{Value, json};

use crate::server::*;

type Result<T> = std::result::Result<T, BackendError>;

/// Records what it is asked, and answers as `behaviour` says. `None` is a command that never ends.
#[derive(Clone)]
pub(crate) struct Recorder {
    behaviour: fn(&Command, &Context) -> Option<Result<Execution>>,
    commands: Arc<Mutex<Vec<Command>>>,
    pub(crate) cancelled: Arc<Mutex<Vec<String>>>,
}

impl Recorder {
    pub(crate) fn new(behaviour: fn(&Command, &Context) -> Option<Result<Execution>>) -> Self {
        Self { behaviour, commands: Arc::default(), cancelled: Arc::default() }
    }

    pub(crate) fn succeeding() -> Self {
        Self::new(|_, _| Some(Ok(Execution::new("", End::Exited(0)))))
    }

    pub(crate) fn commands(&self) -> Vec<Command> {
        self.commands.lock().unwrap().clone()
    }
}

#[async_trait]
impl Sandbox for Recorder {
    async fn execute(&self, command: &Command, context: &Context) -> Result<Execution> {
        self.commands.lock().unwrap().push(command.clone());
        match (self.behaviour)(command, context) {
            Some(result) => result,
            None => std::future::pending().await,
        }
    }

    async fn cancel(&self, id: &str, _: &Context) -> Result<Execution> {
        self.cancelled.lock().unwrap().push(id.into());
        Ok(Execution::new("so far", End::Cancelled))
    }
}

#[async_trait]
impl Files for Recorder {
    async fn ls(&self, path: &str, context: &Context) -> Result<Listing> {
        StateFiles.ls(path, context).await
    }

    async fn read(&self, path: &str, offset: u64, limit: u64, context: &Context) -> Result<Content> {
        StateFiles.read(path, offset, limit, context).await
    }

    async fn download(&self, path: &str, context: &Context) -> Result<Bytes> {
        StateFiles.download(path, context).await
    }

    async fn write(&self, path: &str, _: Bytes, _: &Context) -> Result<()> {
        Err(BackendError::new(BackendErrorKind::Other, format!("{path} is read-only; write in /workspace")))
    }

    async fn edit(&self, path: &str, edit: &Edit, context: &Context) -> Result<u64> {
        StateFiles.edit(path, edit, context).await
    }

    async fn delete(&self, path: &str, context: &Context) -> Result<()> {
        StateFiles.delete(path, context).await
    }

    async fn glob(&self, pattern: &str, path: Option<&str>, context: &Context) -> Result<Found<Entry>> {
        StateFiles.glob(pattern, path, context).await
    }

    async fn grep(&self, search: &Search, context: &Context) -> Result<Found<Match>> {
        StateFiles.grep(search, context).await
    }
}

fn execute(script: &str) -> (&'static str, Value) {
    ("execute", json!({"command": script}))
}

/// A state that is about to dispatch two commands, and their ids.
async fn before_dispatch(server: &Server) -> (State, Vec<String>) {
    let (sandbox, mut state) = (Recorder::succeeding(), State::new("go"));
    let agent = server.agent().sandbox(sandbox.clone()).build().unwrap();
    assert_eq!(agent.step(&mut state, &Context::new()).await.unwrap(), Status::Running);
    assert_eq!(sandbox.commands(), []);
    let ids = state.pending_calls().map(|pending| pending.execution_id.clone()).collect();
    (through_json(&state), ids)
}

#[tokio::test]
async fn without_a_sandbox_execute_is_unmentioned_and_a_forced_call_fails() {
    let server = Server::start([calls(&[execute("id")]), says("then no")]).await;
    // Even a backend that could run commands does not, if it is given as files.
    let sandbox = Recorder::succeeding();
    let state =
        run_to_end(server.agent().sandbox(sandbox.clone()).files(sandbox.clone()), State::new("go")).await;
    assert!(!server.requests()[0].to_string().to_lowercase().contains("execut"));
    assert!(results(&state)[0].is_error && sandbox.commands().is_empty());
    assert_has(&server.messages(1)[2]["content"], "Execution not available");
    assert_eq!(state.answer().unwrap(), "then no");
}

#[tokio::test]
async fn the_built_in_tools_fit_their_budget() {
    let server = Server::start([says("done")]).await;
    run_to_end(server.agent().sandbox(Recorder::succeeding()).todos(), State::new("go")).await;
    let tools = server.requests()[0]["tools"].clone();
    let functions = || tools.as_array().unwrap().iter().map(|tool| &tool["function"]);
    let names: Vec<_> = functions().map(|function| &function["name"]).collect();
    assert_eq!(
        names,
        [
            "ls",
            "read_file",
            "write_file",
            "edit_file",
            "delete",
            "glob",
            "grep",
            "execute",
            "task",
            "write_todos"
        ]
    );
    let size = |function: &Value| {
        function["description"].as_str().unwrap().len() + function["parameters"].to_string().len()
    };
    let total =
        functions().map(size).sum::<usize>() + server.messages(0)[0]["content"].as_str().unwrap().len();
    assert!(total <= 6000, "{total} characters");
    assert_has(&tools[3], r#""old_string":{"type":"string"},"new_string""#);
}

#[tokio::test]
async fn every_end_is_told_as_it_was() {
    let sandbox = Recorder::new(|command, _| {
        let mut execution = Execution::new("out", End::Exited(0));
        match command.script.as_str() {
            "fail" => execution = Execution::new("", End::Exited(3)),
            "signal" => execution.end = End::Signalled(11),
            "slow" => execution.end = End::TimedOut,
            "greedy" => execution.end = End::OutOfMemory,
            "lost" => execution.end = End::Lost,
            "noisy" => (execution.dropped_bytes, execution.notices) = (42, vec!["The disk is full.".into()]),
            _ => {}
        }
        Some(Ok(execution))
    });
    let scripts = ["ok", "fail", "signal", "slow", "greedy", "lost", "noisy"];
    let server = Server::start([calls(&scripts.map(execute)), says("done")]).await;
    let state = run_to_end(server.agent().sandbox(sandbox), State::new("go")).await;
    let expected = [
        "out\n[Command succeeded with exit code 0]",
        "[Command failed with exit code 3]",
        "out\n[Command was killed by signal 11]",
        "out\n[Command timed out after 120 s and was killed]",
        "out\n[Command ran out of memory and was killed]",
        "out\n[Command was lost when the sandbox stopped; it may have done any part of its work]",
        "out\n[Command succeeded with exit code 0]\n\
         [Output truncated: 42 bytes were dropped. To see all of it, send it to a file.]\n[Notice: The disk is full.]",
    ];
    assert_eq!(result_texts(&state), expected);
    assert!(results(&state).iter().all(|result| !result.is_error));
}

#[tokio::test]
async fn timeouts_are_checked() {
    let timeouts = [json!(null), json!(5), json!(0), json!(3601), json!(-1)];
    let made = timeouts.map(|timeout| ("execute", json!({"command": "true", "timeout": timeout})));
    let (server, sandbox) = (Server::start([calls(&made), says("done")]).await, Recorder::succeeding());
    let texts = result_texts(&run_to_end(server.agent().sandbox(sandbox.clone()), State::new("go")).await);
    assert_eq!(
        sandbox.commands().iter().map(|command| command.timeout.as_secs()).collect::<Vec<_>>(),
        [120, 5, 3600]
    );
    assert_has(&texts[3], "exceeds maximum allowed");
    assert_has(&texts[4], "must be non-negative");
}

#[tokio::test]
async fn the_model_reads_the_backends_own_words_on_its_own_path() {
    let write = ("write_file", json!({"file_path": "../etc/x", "content": ""}));
    let server = Server::start([calls(&[write]), says("done")]).await;
    run_to_end(server.agent().sandbox(Recorder::succeeding()), State::new("go")).await;
    assert_eq!(server.messages(1)[2]["content"], "Error: ../etc/x is read-only; write in /workspace");
}

#[tokio::test]
async fn a_resumed_state_repeats_the_ids_that_it_saved() {
    let server = Server::start([calls(&[execute("a"), execute("a")]), says("done")]).await;
    let (mut state, ids) = before_dispatch(&server).await;
    assert_ne!(ids[0], ids[1]);

    let down =
        Recorder::new(|_, _| Some(Err(BackendError::new(BackendErrorKind::Unavailable, "no service"))));
    let error = server
        .agent()
        .sandbox(down.clone())
        .build()
        .unwrap()
        .run(&mut state, &Context::new())
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BackendUnavailable);

    let up = Recorder::succeeding();
    run_to_end(server.agent().sandbox(up.clone()), through_json(&state)).await;
    assert_eq!(up.commands(), down.commands());
    assert_eq!(up.commands().into_iter().map(|command| command.id).collect::<Vec<_>>(), ids);
}

#[tokio::test]
async fn a_cancel_reaches_running_commands_and_those_of_an_earlier_process() {
    let server = Server::start([calls(&[execute("a"), execute("b")])]).await;
    let (saved, ids) = before_dispatch(&server).await;
    let cancelled_already = Context::new();
    cancelled_already.cancel();
    for (context, dispatched) in [(Context::new(), 1), (cancelled_already, 0)] {
        let sandbox = Recorder::new(|_, context| {
            context.cancel();
            None
        });
        let mut state = saved.clone();
        let status = server.agent().sandbox(sandbox.clone()).build().unwrap().run(&mut state, &context).await;
        assert_eq!((status.unwrap(), sandbox.commands().len()), (Status::Cancelled, dispatched));
        assert_eq!(*sandbox.cancelled.lock().unwrap(), ids);
        assert_eq!(result_texts(&state), ["so far\n[Command was cancelled]"; 2]);
    }
}

#[tokio::test]
async fn python_is_no_way_around_the_limits_on_execute() {
    let task = ("task", json!({"subagent_type": "reader", "description": "look"}));
    let server = Server::start([calls(&[task]), says("seen"), says("done"), says("alone")]).await;
    let with_python = || server.agent().sandbox(Recorder::succeeding()).python();
    let error = with_python().interrupt_on("execute").build().err().unwrap();
    assert!(error.to_string().contains("interrupt on python too"), "{error}");

    let reader = agent_core::Subagent::new("reader", "reads").without_tool("execute");
    run_to_end(with_python().subagent(reader), State::new("go")).await;
    run_to_end(server.agent().python(), State::new("go")).await;
    let offers_python = |request: &Value| request["tools"].to_string().contains(r#""name":"python""#);
    assert_eq!(Vec::from_iter(server.requests().iter().map(offers_python)), [true, false, true, false]);
}
