//! Typed tools, the plan, tools on demand, profiles and structured responses.

use std::{sync::Arc, time::Duration};

use agent_core::{
    Agent, Context, Decision, ErrorKind, Event, Profile, ResponseFormat, State, Status, Subagent, Todos,
    ToolError, tool,
};
use futures_util::StreamExt;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use crate::server::*;

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
struct Order {
    /// How many.
    count: u8,
    size: Size,
}

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
enum Size {
    Small,
    Large,
}

#[tokio::test]
async fn a_plain_agent_has_only_its_typed_tools() {
    let made = [
        json!({"count": 2, "size": "Large"}),
        json!({"count": 0, "size": "Small"}),
        json!({"count": 1, "size": "Huge"}),
    ];
    let server = Server::start([calls(&made.map(|arguments| ("order", arguments))), says("done")]).await;
    let order = tool("order", "Orders.", async |order: Order, context: Context| match order.count {
        0 => Err(ToolError::new("order at least one")),
        count => Ok(json!({"for": context.get::<&str>(), "count": count})),
    });
    let agent = Agent::plain(server.model().build().unwrap())
        .system(" Mine\n")
        .tool(order.instructions("Order well."))
        .build()
        .unwrap();
    let (context, events) = Context::new().with("ada").with_stream();
    let texts = result_texts(&agent.ask("go", &context).await.unwrap());
    assert_eq!(texts[..2], [r#"{"for":"ada","count":2}"#, "Error: order at least one"]);
    assert_has(&texts[2], "size: unknown variant `Huge`, expected `Small` or `Large`");
    let properties = json!({"count": {"description": "How many.", "type": "integer", "minimum": 0, "maximum": 255}, "size": {"type": "string", "enum": ["Small", "Large"]}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["count", "size"]});
    assert_eq!(
        server.requests()[0]["tools"],
        json!([{"type": "function", "function": {"name": "order", "description": "Orders.", "parameters": parameters}}])
    );
    assert_eq!(server.messages(0)[0]["content"], " Mine\n\n\nOrder well.");
    drop(context);
    assert_eq!(events.count().await, 9);
}

#[tokio::test]
async fn the_plan_is_replaced_once_in_a_reply() {
    let plan = |content| ("write_todos", json!({"todos": [{"content": content, "status": "pending"}]}));
    let server = Server::start([calls(&[plan("a")]), calls(&[plan("b"), plan("c")]), says("done")]).await;
    let (context, events) = recording();
    let state = server.agent().todos().build().unwrap().ask("go", &context).await.unwrap();
    let Todos(todos) = state.slot().unwrap();
    assert_eq!(
        (todos[0].content.as_str(), results(&state).iter().filter(|result| result.is_error).count()),
        ("a", 2)
    );
    assert!(events.lock().unwrap().contains(&Event::Todos(todos)));
}

#[tokio::test]
async fn a_tool_on_demand_costs_only_its_name_and_is_still_guarded() {
    let wrapped = |name| ("call_tool", json!({"name": name, "arguments": {"text": "hi", "path": "/"}}));
    let server = Server::start([
        calls(&[("describe_tools", json!({"names": ["send"]}))]),
        calls(&[wrapped("send"), wrapped("ls")]),
        says("done"),
    ])
    .await;
    let send = Arc::new(tool("send", "SENDS MAIL", async |Text { text }, _| Ok(text)));
    let (agent, mut state) =
        (server.agent().tools_on_demand([send as _]).interrupt_on("send").build().unwrap(), State::new("go"));
    assert_eq!(agent.run(&mut state, &Context::new()).await.unwrap(), Status::Paused);
    state.decide_all([Decision::Approve]).unwrap();
    assert_eq!(agent.run(&mut state, &Context::new()).await.unwrap(), Status::Finished);
    let (texts, requests) = (result_texts(&state), server.requests());
    assert!(
        texts[0].contains("SENDS MAIL") && texts[1] == "hi" && texts[2].starts_with("Error"),
        "{texts:?}"
    );
    assert!(!requests[0].to_string().contains("SENDS MAIL") && requests[2]["tools"] == requests[0]["tools"]);
}

#[tokio::test]
async fn each_model_gets_its_own_profile() {
    let server = Server::start([
        calls(&[("delete", json!({"file_path": "/"})), task("other", "x")]),
        says("a"),
        says("b"),
    ])
    .await;
    let agent = server
        .agent()
        .system("S")
        .todos()
        .subagent(Subagent::new("other", "").model(server.of("vllm").build().unwrap()))
        .profile(
            "openai-chat:scripted",
            Profile::new().prompt_suffix("MODEL").without_tool("write_todos").general_purpose(false),
        )
        .profile(
            "openai-chat",
            Profile::new()
                .base_prompt("BASE")
                .prompt_suffix("PROVIDER")
                .without_tool("delete")
                .tool_description("ls", "LS"),
        )
        .profile("vllm", Profile::new().prompt_suffix("VLLM"));
    let state = run_to_end(agent, State::new("go")).await;
    let request = server.requests().remove(0);
    assert_eq!(
        [&server.messages(0)[0]["content"], &server.messages(1)[0]["content"]],
        ["S\n\nBASE\n\nMODEL", "VLLM"]
    );
    assert_eq!(tool_names(&request), ["ls", "read_file", "write_file", "edit_file", "glob", "grep", "task"]);
    assert!(
        request["tools"][0]["function"]["description"] == "LS"
            && !request.to_string().contains("general-purpose")
    );
    assert_has(&result_texts(&state)[0], "not a valid tool");
    assert_has(
        server
            .agent()
            .profile("openai-chat", Profile::new().without_middleware("memroy"))
            .build()
            .unwrap_err(),
        "memory",
    );
}

#[tokio::test]
async fn a_response_is_sent_back_until_it_fits() {
    let (wrong, right) = (json!({"count": 300, "size": "Small"}), json!({"count": 3, "size": "Small"}));
    let by_tool = [says("three"), calls(&[("Order", wrong.clone())]), calls(&[("Order", right.clone())])];
    for (native, script) in
        [(false, by_tool), (true, [says("three"), says(&wrong.to_string()), says(&right.to_string())])]
    {
        let server = Server::start(script).await;
        let state = run_to_end(
            server.agent().response_format(ResponseFormat::of::<Order>().native(native)),
            State::new("go"),
        )
        .await;
        assert_eq!(
            (state.response::<Order>().unwrap(), state.answer().unwrap()),
            (Order { count: 3, size: Size::Small }, right.to_string())
        );
        assert_has(server.messages(2).last().unwrap(), "at `/count`");
        assert_eq!(tool_names(&server.requests()[0]).contains(&"Order"), !native);
    }
    let server = Server::answering(|_| says("no")).await;
    let error = server
        .agent()
        .response_format(ResponseFormat::of::<Order>())
        .build()
        .unwrap()
        .ask("go", &Context::new())
        .await
        .unwrap_err();
    assert_eq!((error.kind(), server.requests().len()), (ErrorKind::InvalidResponse, 4));
}

#[tokio::test]
async fn a_run_that_is_out_of_time_stops() {
    let server = Server::start([Scripted::pieces([": wait\n"]).then(Ending::Stall)]).await;
    let (agent, context) =
        (server.agent().max_time(Duration::from_millis(20)).build().unwrap(), Context::new());
    assert_eq!(
        (agent.run(&mut State::new("go"), &context).await.unwrap(), context.is_cancelled()),
        (Status::TimeLimit, false)
    );
}
