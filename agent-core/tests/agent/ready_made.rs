//! Slots, replacement by name, and the ready-made middleware.

use std::time::Duration;

use agent_core::{
    CallLimit, Context, ErrorKind, Event, Message, Middleware, Pii, PiiStrategy, Result, Slot, State,
    ToolError, ToolRetry, async_trait, tool,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::server::*;

#[derive(Default, Serialize, Deserialize)]
struct Count(u32);

impl Slot for Count {
    const KEY: &'static str = "count";
}

struct Named(&'static str);

#[async_trait]
impl Middleware for Named {
    fn name(&self) -> Option<&str> {
        Some(self.0)
    }

    async fn before_agent(&self, _: &mut State, context: &Context) -> Result<()> {
        context.update_slot(|count: &mut Count| count.0 += 1)
    }

    fn instructions(&self, context: &Context) -> Result<Option<String>> {
        Ok(Some(format!("{}{}", self.0, context.slot::<Count>()?.0)))
    }
}

#[tokio::test]
async fn middleware_takes_a_built_ins_place_and_keeps_state_per_thread() {
    let server = Server::answering(|_| says("done")).await;
    let builder = server
        .agent()
        .memory_text("m", "BUILT IN")
        .middleware(Named("memory"))
        .middleware(Named("own"))
        .middleware(Named("offload"));
    let (agent, context) = (builder.clone().build().unwrap(), Context::new());
    let mut first = through_json(&agent.ask("a", &context).await.unwrap());
    agent.ask("b", &context).await.unwrap();
    first.prompt(Message::user("c"));
    run_to_end(builder.clone().without_middleware("own"), first).await;
    let prompts = [0, 1, 2]
        .map(|request| server.messages(request)[0]["content"].as_str().unwrap().replace("\n\n", " "));
    assert_eq!(prompts, ["offload3 own3 memory3", "offload3 own3 memory3", "offload5 memory5"]);
    assert_has(builder.middleware(Named("own")).build().unwrap_err(), "two middleware");
}

#[tokio::test]
async fn only_the_named_tools_are_retried() {
    let flaky = |name| {
        tool(name, "", async |_: Text, context: Context| {
            match context.update_slot(|count: &mut Count| {
                count.0 += 1;
                count.0
            })? {
                4 => Ok("up"),
                attempt => Err(ToolError::new(format!("down {attempt}"))),
            }
        })
    };
    let once = |name| calls(&[(name, json!({"text": ""}))]);
    let server = Server::start([once("other"), once("flaky"), once("flaky"), says("done")]).await;
    let agent = server
        .agent()
        .tool(flaky("flaky"))
        .tool(flaky("other"))
        .middleware(ToolRetry::new(["flaky"]).first_delay(Duration::ZERO));
    assert_eq!(
        result_texts(&run_to_end(agent, State::new("go")).await),
        ["Error: down 1", "up", "Error: down 7"]
    );
}

#[tokio::test]
async fn calls_are_limited_by_prompt_or_by_thread() {
    let server = Server::answering(|_| calls(&[write("/a"), ("ls", json!({"path": "/"}))])).await;
    let agent = || {
        server
            .agent()
            .middleware(CallLimit::model(2))
            .middleware(CallLimit::tool("write_file", 3).per_thread())
    };
    let mut state = run_to_end(agent(), State::new("go")).await;
    state.prompt(Message::user("more"));
    let state = run_to_end(agent(), through_json(&state)).await;
    let refused: Vec<_> = results(&state)
        .iter()
        .enumerate()
        .filter(|(_, result)| result.is_error)
        .map(|(index, _)| index)
        .collect();
    assert_eq!((refused, server.requests().len()), (vec![6], 4));
    assert_has(state.answer().unwrap(), "limit of 2 model calls");
}

#[tokio::test]
async fn a_state_that_lists_each_counted_call_keeps_its_count() {
    let server = Server::answering(|_| calls(&[write("/a")])).await;
    let mut saved = json!(State::new("go"));
    saved["slots"]["berth.calls"] = json!({"thread 4 model": ["", ""], "thread 3 tools": ["1", "2"]});
    let agent = server
        .agent()
        .middleware(CallLimit::model(4).per_thread())
        .middleware(CallLimit::tools(3).per_thread());
    let state = run_to_end(agent, serde_json::from_value(saved).unwrap()).await;
    assert_eq!(Vec::from_iter(results(&state).iter().map(|result| result.is_error)), [false, true]);
}

#[tokio::test]
async fn personal_data_is_found_in_its_usual_forms() {
    let cases = [
        ("email", PiiStrategy::Redact, "写给ada.l+x@mail.example.org。", "写给[REDACTED_EMAIL]。"),
        (
            "credit_card",
            PiiStrategy::Mask,
            "4111 1111 1111 1111 12/29, 4111111111111112",
            "***************1111 12/29, 4111111111111112",
        ),
        (
            "ip",
            PiiStrategy::Redact,
            "10.0.0.1:80 2001:db8::1 12:30:45 std::fs 1.2.3.400",
            "[REDACTED_IP]:80 [REDACTED_IP] 12:30:45 std::fs 1.2.3.400",
        ),
        (
            "credit_card",
            PiiStrategy::Redact,
            "2024 4111111111111111 5500000000000004",
            "2024 [REDACTED_CREDIT_CARD] [REDACTED_CREDIT_CARD]",
        ),
        ("mac_address", PiiStrategy::Redact, "00:1A:2b:3c:4d:5e", "[REDACTED_MAC_ADDRESS]"),
        ("url", PiiStrategy::Hash, "(https://a.example/b).", "(<url:"),
    ];
    for (kind, strategy, given, sent) in cases {
        let server = Server::start([says("done")]).await;
        run_to_end(server.agent().middleware(Pii::new(kind).unwrap().strategy(strategy)), State::new(given))
            .await;
        assert!(prompt_of(&server.requests()[0]).starts_with(sent), "{}", server.requests()[0]["messages"]);
    }
}

#[tokio::test]
async fn personal_data_reaches_no_subagent_and_no_listener() {
    let read = calls(&[("read_file", json!({"file_path": "/list"}))]);
    let server = Server::start([
        calls(&[task("general-purpose", "read")]),
        read,
        says("ok"),
        says("try bob@example.com"),
    ])
    .await;
    let (mut state, (context, events)) = (State::new("go"), recording());
    state.write_file("/list", "ada@example.com").unwrap();
    let _ = server
        .agent()
        .middleware(Pii::new("email").unwrap().in_replies())
        .build()
        .unwrap()
        .run(&mut state, &context)
        .await
        .unwrap();
    assert!(!format!("{:?}{:?}", server.requests(), events.lock().unwrap()).contains("@example"));
    assert!(events.lock().unwrap().contains(&Event::TextDelta("try [REDACTED_EMAIL]".into())));

    let blocking = server
        .agent()
        .middleware(Pii::custom("key", "sk-[a-z]+").unwrap().strategy(PiiStrategy::Block))
        .build()
        .unwrap();
    assert_eq!(
        (blocking.ask("use sk-abc", &context).await.unwrap_err().kind(), server.requests().len()),
        (ErrorKind::Blocked, 4)
    );
}
