//! Offloading, summaries, overflow and repair.

use agent_core::{
    Agent, Block, Context, ErrorKind, Event, Message, Role, State, Status, Summarization, ToolCall,
    ToolResult, backend::DiskFiles, tool,
};
use serde_json::{Value, json};

use crate::server::*;

fn lines(count: usize) -> agent_core::FunctionTool {
    tool("lines", "", move |Text { text }, _| async move {
        Ok((1..=count).map(|line| format!("{text} {line} 界界界界\n")).collect::<String>())
    })
}

fn call_lines(text: &str) -> Scripted {
    calls(&[("lines", json!({"text": text}))])
}

fn overflow() -> Scripted {
    Scripted::json(400, json!({"error": {"message": "prompt is too long"}}))
}

fn is_summary(request: &Value) -> bool {
    request["tools"].is_null()
}

#[tokio::test]
async fn a_large_result_goes_to_a_file_of_its_own() {
    let server = Server::start([call_lines("a"), call_lines("b"), says("done")]).await;
    let state =
        run_to_end(server.agent().tool(lines(10_000)).artifacts_root("/kept"), State::new("go")).await;
    for (stub, name) in result_texts(&state).iter().zip(["a", "b"]) {
        let path = state.file_paths().into_iter().find(|path| stub.contains(path)).unwrap();
        assert!(
            path.starts_with("/kept/large_tool_results/c0")
                && stub.starts_with("Tool result too large")
                && stub.len() < 1000
        );
        assert_has(stub, &format!("5: {name} 5 界界界界\n... [9990 lines truncated] ...\n9996: {name} 9996"));
        assert_eq!(str::from_utf8(&state.file(&path).unwrap()).unwrap().lines().count(), 10_000);
    }
}

#[tokio::test]
async fn a_result_that_cannot_be_written_is_cut_instead() {
    let (server, folder) =
        (Server::start([call_lines("a"), says("done")]).await, tempfile::tempdir().unwrap());
    let agent = server.agent().tool(lines(10_000)).files(DiskFiles::new(folder.path()).unwrap().read_only());
    assert_has(&result_texts(&run_to_end(agent, State::new("go")).await)[0], "characters left out");
}

#[tokio::test]
async fn a_summary_replaces_old_messages_in_requests_only() {
    let step = std::sync::atomic::AtomicUsize::new(0);
    let server = Server::answering(move |request| match is_summary(request) {
        true => costing(7, "THE GIST"),
        false => match step.fetch_add(1, std::sync::atomic::Ordering::SeqCst) {
            0 => calls(&[("write_todos", json!({"todos": [{"content": "count", "status": "in_progress"}]}))]),
            30 => says("done"),
            step => call_lines(&format!("step{step}")),
        },
    })
    .await;
    let agent = Agent::builder(server.model().context_window(6000).build().unwrap())
        .todos()
        .tool(lines(100))
        .build()
        .unwrap();
    let (mut state, (context, events)) = (State::new("go"), recording());
    while agent.step(&mut state, &context).await.unwrap() == Status::Running {
        state = through_json(&state);
    }
    let requests = server.requests();
    let summaries = requests.iter().filter(|request| is_summary(request)).count();
    assert!((2..10).contains(&summaries) && state.usage().total() == 7 * summaries as u64, "{summaries}");
    assert_eq!((state.messages().len(), state.file_paths().len()), (62, summaries));
    for (index, pair) in requests.windows(2).enumerate().filter(|(_, pair)| !is_summary(&pair[1])) {
        let (before, after) = (server.messages(index), server.messages(index + 1));
        if is_summary(&pair[0]) {
            ["THE GIST", "/conversation_history/session_", "[>] count"]
                .iter()
                .for_each(|part| assert_has(&after[1]["content"], part));
            assert_eq!(after[2]["role"], "assistant");
        } else {
            assert_eq!((&after[..before.len()], &pair[0]["tools"]), (&before[..], &pair[1]["tools"]));
        }
    }
    assert_has(str::from_utf8(&state.file(&state.file_paths()[0]).unwrap()).unwrap(), "step1 77 界");
    let events = events.lock().unwrap();
    assert_eq!(events.iter().filter(|event| matches!(event, Event::Compacted(_))).count(), summaries);
    assert!(!events.contains(&Event::TextDelta("THE GIST".into())));
}

#[tokio::test]
async fn deleting_a_thread_removes_its_offloaded_text_and_no_others() {
    let server = Server::start([call_lines("a"), says("done"), call_lines("b"), says("done")]).await;
    let (folder, store, context) =
        (tempfile::tempdir().unwrap(), agent_core::InMemory::new(), Context::new());
    let files = DiskFiles::new(folder.path()).unwrap();
    let agent = server.agent().tool(lines(10_000)).files(files).artifacts_root("/kept").build().unwrap();
    for id in ["first", "second"] {
        let mut thread = agent_core::Thread::open(store.clone(), id).await.unwrap();
        thread.state_mut().prompt(Message::user("go\n".repeat(100_000)));
        assert_eq!(thread.run(&agent, &context).await.unwrap(), Status::Finished);
    }
    let count = || {
        ["large_tool_results", "conversation_history"]
            .map(|name| std::fs::read_dir(folder.path().join("kept").join(name)).unwrap().count())
    };
    assert_eq!(count(), [2, 2]);
    assert!(agent.delete_thread(&store, "first", &context).await.unwrap());
    assert!(!agent.delete_thread(&store, "first", &context).await.unwrap());
    assert_eq!(count(), [1, 1]);
}

#[tokio::test]
async fn an_overflow_is_met_once_with_less() {
    let server =
        Server::start([call_lines("a"), call_lines("b"), overflow(), overflow(), says("GIST"), says("done")])
            .await;
    let state = run_to_end(server.agent().tool(lines(1000)), State::new("go")).await;
    let size = |request: usize| json!(server.messages(request)).to_string().len();
    assert!(size(4) < size(3) * 6 / 10 && size(5) < 3000, "{:?}", [3, 4, 5].map(size));
    assert_has(results_in(&server.requests()[5])[0], "/large_tool_results/");
    assert_eq!(result_texts(&state)[1].lines().count(), 1000);

    let server = Server::start([overflow()]).await;
    let error = server.agent().build().unwrap().ask("go", &Context::new()).await.unwrap_err();
    assert_eq!((error.kind(), server.requests().len()), (ErrorKind::ContextOverflow, 1));
}

#[tokio::test]
async fn the_servers_count_or_the_model_can_bring_a_summary() {
    let compact = || calls(&[("compact_conversation", json!({}))]);
    let server = Server::start([
        compact(),
        call_lines("a"),
        compact(),
        says("GIST"),
        costing(20_000, "one"),
        says("GIST 2"),
        says("two"),
    ])
    .await;
    let agent = || {
        server
            .agent()
            .tool(lines(1000))
            .middleware(Summarization::new().trigger_tokens(10_000).keep_tokens(10).with_tool())
    };
    let mut state = run_to_end(agent(), State::new("go")).await;
    assert_has(&result_texts(&state)[0], "still short");
    state.prompt(Message::user("more"));
    assert_eq!(run_to_end(agent(), state).await.answer().unwrap(), "two");
    assert_has(&server.messages(4)[0]["content"], "GIST");
    assert_has(&server.messages(6)[0]["content"], "GIST 2");
}

#[tokio::test]
async fn a_huge_prompt_is_kept_whole_and_sent_as_a_file() {
    let (server, prompt) = (Server::start([says("done")]).await, "a line\n".repeat(40_000));
    let state = run_to_end(server.agent(), State::new(&prompt)).await;
    let path = state.file_paths().remove(0);
    assert_has(prompt_of(&server.requests()[0]), &path);
    assert!(state.messages()[0].text() == prompt && state.file(&path).unwrap() == prompt);
}

#[tokio::test]
async fn dangling_calls_and_stray_results_are_repaired() {
    let (open, broken, stray) =
        (ToolCall::new("a", "ls", "{}"), ToolCall::new("b", "ls", "{"), ToolCall::new("z", "ls", "{}"));
    let history = vec![
        Message::user("one"),
        Message::new(Role::Tool, vec![Block::ToolResult(ToolResult::success(&stray, vec![]))]),
        Message::new(Role::Assistant, vec![Block::ToolCall(open), Block::ToolCall(broken)]),
        Message::user("two"),
    ];
    let server = Server::start([says("done")]).await;
    let texts = result_texts(&run_to_end(server.agent(), State::from_messages(history)).await);
    assert!(texts[0].contains("did not complete") && texts[1].contains("malformed or truncated"));
    assert_eq!(
        server.messages(0).iter().map(|message| &message["role"]).collect::<Vec<_>>(),
        ["user", "assistant", "tool", "tool", "user"]
    );
}

#[tokio::test]
async fn a_summary_of_messages_that_were_removed_never_comes_back() {
    let server = Server::answering(|request| says(if is_summary(request) { "THE GIST" } else { "ok" })).await;
    let agent = Agent::builder(server.model().context_window(6000).build().unwrap()).build().unwrap();
    let mut state = State::default();
    let turn = async |state: &mut State, text: &str| {
        state.prompt(Message::user(text));
        assert_eq!(agent.run(state, &Context::new()).await.unwrap(), Status::Finished);
        server.requests().last().unwrap().to_string().contains("THE GIST")
    };
    while !turn(&mut state, &"long ".repeat(500)).await {}
    let length = state.messages().len();
    state.messages_mut().truncate(2);
    while state.messages().len() < length + 4 {
        assert!(!turn(&mut state, "short").await);
    }
}
