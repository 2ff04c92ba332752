//! Personal data is taken out before anything is stored, shown or sent.

use std::{fs, path::Path};

use agent_core::{
    AgentBuilder, Context, Database, Decision, Error, ErrorKind, Event, InMemory, InterruptOn, Message, Pii,
    PiiStrategy, State, Status, Subagent, Summarization, Thread, tool,
};
use serde_json::json;

use crate::server::*;

const ADDRESS: &str = "ada@example.com";
const REDACTED: &str = "[REDACTED_EMAIL]";

fn redacting(server: &Server) -> AgentBuilder {
    server.agent().middleware(Pii::new("email").unwrap())
}

/// Every byte of the database, with its write-ahead log.
fn bytes_in(folder: &Path) -> String {
    let files = fs::read_dir(folder).unwrap().map(|entry| fs::read(entry.unwrap().path()).unwrap());
    files.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).collect()
}

#[tokio::test]
async fn nothing_that_enters_a_thread_is_stored_shown_or_sent_as_it_came() {
    let gated = [write("/edited"), write("/rejected"), write("/answered")];
    let script = [
        calls(&gated),
        calls(&[("dump", json!({"text": ""})), task("prebuilt", &format!("Ask {ADDRESS}"))]),
        calls(&[("fail", json!({"text": ""}))]),
        says(&format!("{ADDRESS} is away")),
        calls(&[("write_todos", json!({"todos": [{"content": ADDRESS, "status": "pending"}]}))]),
        says(&format!("Write to {ADDRESS}")),
    ];
    let (server, folder) = (Server::start(script).await, tempfile::tempdir().unwrap());
    let dump = tool("dump", "", async |_: Text, _| Ok(format!("{ADDRESS}\n").repeat(10_000)));
    let fail = tool("fail", "", async |_: Text, context: Context| {
        context.emit(Event::Warning(format!("cannot reach {ADDRESS}")));
        Err::<(), _>(agent_core::ToolError::new(format!("no such user: {ADDRESS}")))
    });
    let agent = redacting(&server)
        .todos()
        .tool(dump)
        .interrupt_on(InterruptOn::new("write_file").describe(|_, _| format!("For {ADDRESS}")))
        .subagent(Subagent::prebuilt("prebuilt", "", server.agent().tool(fail).build().unwrap()))
        .build()
        .unwrap();
    let (store, (context, events)) = (Database::open(folder.path().join("db")).await.unwrap(), recording());
    let mut thread = Thread::open(store, "t").await.unwrap();
    thread.state_mut().prompt(Message::user(format!("I am {ADDRESS}")));
    assert_eq!(thread.run(&agent, &context).await.unwrap(), Status::Paused);
    let edit = Decision::edit(json!({"file_path": "/edited", "content": format!("to\n{ADDRESS}")}));
    thread.state_mut().decide_all([edit, Decision::reject(ADDRESS), Decision::respond(ADDRESS)]).unwrap();
    thread.save().await.unwrap();
    assert_eq!(thread.run(&agent, &context).await.unwrap(), Status::Finished);

    let state = thread.state();
    assert_eq!(state.answer().unwrap(), format!("Write to {REDACTED}"));
    assert_eq!(state.file("/edited").unwrap(), format!("to\n{REDACTED}"));
    assert_has(state.file_paths().concat(), "large_tool_results");
    let seen = [
        bytes_in(folder.path()),
        format!("{:?}", events.lock().unwrap()),
        json!(server.requests()).to_string(),
    ];
    for (place, text) in ["database", "events", "requests"].iter().zip(seen) {
        assert!(text.contains(REDACTED) && !text.contains(ADDRESS), "in the {place}");
    }
}

#[tokio::test]
async fn memory_summaries_and_supplied_history_are_cleaned() {
    let server = Server::answering(|_| says(&format!("It was {ADDRESS}"))).await;
    let call = agent_core::ToolCall::new("c", "send", &json!({"to": ADDRESS}).to_string());
    let earlier = Message::new(agent_core::Role::Assistant, vec![agent_core::Block::ToolCall(call)]);
    let mut state = State::from_messages(vec![
        Message::user(format!("{ADDRESS} ").repeat(100)),
        earlier,
        Message::user("go"),
    ]);
    state.write_file("/AGENTS.md", format!("The user is {ADDRESS}")).unwrap();
    let summarization = Summarization::new().trigger_tokens(400).keep_tokens(1);
    let state = run_to_end(redacting(&server).memory("/AGENTS.md").middleware(summarization), state).await;
    let sent = json!(server.requests()).to_string();
    assert!(!sent.contains(ADDRESS) && !json!(state)["slots"].to_string().contains(ADDRESS), "{sent}");
    assert_has(&sent, &format!("It was {REDACTED}"));
    assert_has(&sent, &format!("The user is {REDACTED}"));
}

#[tokio::test]
async fn a_match_that_is_split_over_deltas_is_never_shown() {
    let pieces =
        |field: &str| ["Try ada", "@exam", "ple.com or", " call."].map(|piece| delta(json!({field: piece})));
    let reply = || {
        Scripted::chunks(
            [pieces("reasoning_content"), pieces("content")].concat().into_iter().chain([finish("stop")]),
        )
    };
    let broken = Scripted::pieces([event(&delta(json!({"content": "bob@exam"})))]).then(Ending::Cut);
    let (server, (context, events)) = (Server::start([broken, reply(), reply()]).await, recording());
    let state = redacting(&server).build().unwrap().ask("go", &context).await.unwrap();
    let (mut text, mut reasoning) = (Vec::new(), String::new());
    for event in events.lock().unwrap().iter() {
        match event {
            Event::TextDelta(piece) => text.push(piece.clone()),
            Event::ReasoningDelta(piece) => reasoning += piece,
            _ => {}
        }
    }
    let whole = format!("Try {REDACTED} or call.");
    assert_eq!((text[0].as_str(), text.concat(), reasoning), ("Try ", whole.clone(), whole));
    assert!(!json!(state).to_string().contains(ADDRESS));

    let open = server.agent().middleware(Pii::new("email").unwrap().not_in_replies());
    assert_has(run_to_end(open, State::new("go")).await.answer().unwrap(), ADDRESS);
}

#[tokio::test]
async fn a_blocked_prompt_and_a_failure_keep_nothing() {
    let server = Server::start([calls(&[("crash", json!({"text": ""}))])]).await;
    let crash =
        tool("crash", "", async |_: Text, _| Err::<(), _>(Error::new(ErrorKind::Other, ADDRESS).into()));
    let blocking = Pii::new("email").unwrap().strategy(PiiStrategy::Block);
    let (agent, store) = (server.agent().tool(crash).middleware(blocking).build().unwrap(), InMemory::new());
    let mut thread = Thread::open(store.clone(), "t").await.unwrap();
    thread.state_mut().prompt(Message::user(ADDRESS));
    assert_eq!(thread.run(&agent, &Context::new()).await.unwrap_err().kind(), ErrorKind::Blocked);
    assert_eq!(thread.run(&agent, &Context::new()).await.unwrap_err().to_string(), REDACTED);
    assert!(!agent_core::Checkpoints::records(&store, "t").await.unwrap().concat().contains(ADDRESS));
}

#[tokio::test]
async fn what_stands_for_the_data_is_not_cleaned_again() {
    let server = Server::start([calls(&[("card", json!({"text": ""}))]), says("done")]).await;
    let card = tool("card", "", async |_: Text, _| Ok(json!({"rows": "card\n4111111111111111"})));
    let agent = server
        .agent()
        .tool(card)
        .middleware(Pii::new("credit_card").unwrap())
        .middleware(Pii::custom("code", "[A-Z]{4,}|[0-9a-f]{8}>").unwrap().strategy(PiiStrategy::Hash));
    let state = run_to_end(agent, State::new("ABCD")).await;
    assert_eq!(state.messages()[0].text(), "<code:e12e115a>");
    assert_eq!(result_texts(&state), [r#"{"rows":"card\n[REDACTED_CREDIT_CARD]"}"#]);
}

#[tokio::test]
async fn signed_reasoning_is_sent_back_only_if_nothing_in_it_was_replaced() {
    let thinking = |text: &str| {
        let blocks = [
            json!({"type": "thinking", "thinking": text, "signature": "SIGNED"}),
            json!({"type": "tool_use", "id": "c", "name": "ls", "input": {}}),
        ];
        Scripted::json(200, json!({"type": "message", "content": blocks, "stop_reason": "tool_use"}))
    };
    let answer =
        json!({"type": "message", "content": [{"type": "text", "text": "done"}], "stop_reason": "end_turn"});
    let server = Server::start([thinking("Harmless"), thinking(ADDRESS), Scripted::json(200, answer)]).await;
    let agent = agent_core::Agent::builder(server.of("anthropic").api_key("key").build().unwrap());
    let state = run_to_end(agent.middleware(Pii::new("email").unwrap()), State::new("go")).await;
    let sent = server.requests()[2]["messages"].to_string();
    assert!(sent.contains("Harmless") && sent.matches("SIGNED").count() == 1, "{sent}");
    assert!(!json!(state).to_string().contains(ADDRESS));
}

#[tokio::test]
async fn a_thread_that_is_opened_for_an_agent_is_cleaned_before_its_first_run() {
    let server = Server::start([calls(&[write("/gated")]), says("done")]).await;
    let agent = redacting(&server).interrupt_on("write_file").build().unwrap();
    let store = InMemory::new();
    let stored = async || agent_core::Checkpoints::records(&store, "t").await.unwrap().concat();

    let mut thread = Thread::open_for(&agent, store.clone(), "t").await.unwrap();
    thread.state_mut().prompt(Message::user(format!("I am {ADDRESS}")));
    thread.save().await.unwrap();
    assert_has(stored().await, &format!("I am {REDACTED}"));
    assert_eq!(thread.run(&agent, &Context::new()).await.unwrap(), Status::Paused);

    // Another process takes the decision, and saves it without running the thread.
    let mut thread = Thread::open_for(&agent, store.clone(), "t").await.unwrap();
    thread.state_mut().decide_all([Decision::reject(format!("Ask {ADDRESS}"))]).unwrap();
    thread.save().await.unwrap();
    assert_has(stored().await, &format!("Ask {REDACTED}"));
    assert_eq!(thread.run(&agent, &Context::new()).await.unwrap(), Status::Finished);

    assert!(!stored().await.contains(ADDRESS));
    assert!(!store_titles(&store).await.contains(ADDRESS));
}

async fn store_titles(store: &InMemory) -> String {
    let threads = agent_core::Checkpoints::threads(store).await.unwrap();
    threads.into_iter().map(|thread| thread.title).collect()
}
