//! OpenAI Responses, Anthropic Messages, and what differs among the Chat Completions providers.

use agent_core::{
    Agent, ApiModel, Block, Context, ErrorKind, Event, InMemory, Message, ModelRequest, ResponseFormat, Role,
    State, StopReason, Thread, ToolCall, ToolResult,
};
use serde_json::{Value, json};

use crate::server::*;

const PNG: &[u8] = b"\x89PNG\r\n\x1a\n";

fn typed(events: impl IntoIterator<Item = Value>) -> Scripted {
    Scripted::pieces(
        events
            .into_iter()
            .map(|data| format!("event: {}\r\ndata: {data}\r\n\r\n", data["type"].as_str().unwrap())),
    )
}

fn response(items: &[Value], end: Value) -> Scripted {
    let done = items.iter().map(|item| json!({"type": "response.output_item.done", "item": item}));
    let piece = json!({"type": "response.output_text.delta", "delta": "Look"});
    typed([json!({"type": "response.novel"}), piece].into_iter().chain(done).chain([end]))
}

fn completed() -> Value {
    let usage = json!({"input_tokens": 50, "input_tokens_details": {"cached_tokens": 40}, "output_tokens": 9, "output_tokens_details": {"reasoning_tokens": 4}});
    json!({"type": "response.completed", "response": {"status": "completed", "usage": usage}})
}

fn output_text(text: &str) -> Value {
    let content = json!([{"type": "output_text", "text": text, "annotations": []}]);
    json!({"type": "message", "id": "msg_1", "role": "assistant", "phase": "commentary", "status": "completed", "content": content})
}

/// Each block is its start, then its deltas.
fn message(blocks: &[&[Value]], stop: &str) -> Scripted {
    let usage = json!({"input_tokens": 5, "cache_read_input_tokens": 40, "cache_creation_input_tokens": 7, "output_tokens": 1});
    let mut events =
        vec![json!({"type": "message_start", "message": {"usage": usage}}), json!({"type": "ping"})];
    for (index, block) in blocks.iter().enumerate() {
        events.push(json!({"type": "content_block_start", "index": index, "content_block": block[0]}));
        events.extend(
            block[1..]
                .iter()
                .map(|delta| json!({"type": "content_block_delta", "index": index, "delta": delta})),
        );
    }
    events.push(
        json!({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 9}}),
    );
    typed(events.into_iter().chain([json!({"type": "message_stop"})]))
}

fn text_message(text: &str, stop: &str) -> Scripted {
    message(&[&[json!({"type": "text", "text": ""}), json!({"type": "text_delta", "text": text})]], stop)
}

fn thinking_call(signature: &str) -> Scripted {
    let thinking = [
        json!({"type": "thinking", "thinking": ""}),
        json!({"type": "signature_delta", "signature": signature}),
    ];
    message(&[&thinking, &[json!({"type": "tool_use", "id": signature, "name": "ls"})]], "tool_use")
}

fn with_chart() -> State {
    let mut state = State::new("look");
    state.write_file("/chart.png", PNG).unwrap();
    state
}

#[tokio::test]
async fn responses_gives_back_reasoning_phases_and_images() {
    let reasoning = json!({"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "hm"}], "encrypted_content": "xyz"});
    let call = |id, name, arguments: &str| json!({"type": "function_call", "call_id": id, "name": name, "arguments": arguments, "id": "fc"});
    let items = [
        reasoning,
        output_text("Looking."),
        call("a", "read_file", r#"{"file_path":"/chart.png"}"#),
        call("b", "ls", "{}"),
        json!({"type": "novel"}),
    ];
    let server =
        Server::start([response(&items, completed()), response(&[output_text("done")], completed())]).await;
    let model = server
        .of("openai")
        .api_key("sk-test")
        .reasoning_effort("low")
        .parameter("reasoning", json!({"summary": "auto"}));
    let mut thread = Thread::open(InMemory::new(), "private-id").await.unwrap();
    *thread.state_mut() = with_chart();
    let (context, events) = recording();
    let _ = thread
        .run(&Agent::builder(model.build().unwrap()).system("S").build().unwrap(), &context)
        .await
        .unwrap();

    let (request, usage) = (server.requests().remove(1), thread.state().usage());
    assert_eq!(request["input"].as_array().unwrap()[1..6], items);
    assert_eq!(request["input"][6]["output"][1]["image_url"], "data:image/png;base64,iVBORw0KGgo=");
    assert_eq!(
        request["input"][7],
        json!({"type": "function_call_output", "call_id": "b", "output": "/chart.png"})
    );
    assert_eq!(
        [&request["instructions"], &request["store"], &request["tools"][0]["strict"]],
        [&json!("S"), &json!(false), &json!(false)]
    );
    assert_eq!(request["reasoning"], json!({"effort": "low", "summary": "auto"}));
    assert!(request["prompt_cache_key"].is_string() && !request.to_string().contains("private-id"));
    assert_eq!(server.headers(0)["authorization"], "Bearer sk-test");
    assert_eq!((usage.input_tokens, usage.cache_read_tokens, usage.reasoning_tokens), (100, 80, 8));
    assert_eq!(
        (thread.state().answer().unwrap(), &events.lock().unwrap()[0]),
        ("done".into(), &Event::TextDelta("Look".into()))
    );
}

#[tokio::test]
async fn responses_that_fail_or_are_cut_off() {
    let failed =
        |code| json!({"type": "response.failed", "response": {"error": {"code": code, "message": "no"}}});
    let cut = json!({"type": "function_call", "call_id": "a", "name": "ls", "arguments": "{\"pa"});
    let incomplete = json!({"type": "response.incomplete", "response": {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}, "output": [cut]}});
    let script = [
        response(&[], failed("server_error")),
        response(&[], json!({"type": "ping"})),
        response(&[], incomplete),
        response(&[], failed("context_length_exceeded")),
    ];
    let server = Server::start(script).await;
    let reply = ask(server.of("openai")).await.0.unwrap();
    assert_eq!((&reply.stop, server.requests().len()), (&StopReason::Length, 3));
    assert_has(reply.message.tool_calls().next().unwrap().malformed.as_ref().unwrap(), "cut off");
    assert_eq!(ask(server.of("openai")).await.0.unwrap_err().kind(), ErrorKind::ContextOverflow);
}

#[tokio::test]
async fn messages_gives_back_thinking_and_marks_the_cache() {
    let piece = |json: &str| json!({"type": "input_json_delta", "partial_json": json});
    let blocks: [&[Value]; 4] = [
        &[
            json!({"type": "thinking", "thinking": ""}),
            json!({"thinking": "h"}),
            json!({"thinking": "m"}),
            json!({"signature": "sig"}),
        ],
        &[json!({"type": "redacted_thinking", "data": "xyz"})],
        &[
            json!({"type": "tool_use", "id": "a", "name": "read_file", "input": {}}),
            piece("{\"file_path\":"),
            piece("\"/chart.png\"}"),
        ],
        &[json!({"type": "tool_use", "id": "b", "name": "nope"}), piece("")],
    ];
    let server = Server::start([
        message(&blocks, "tool_use"),
        text_message("wait", "pause_turn"),
        text_message("done", "end_turn"),
    ])
    .await;
    let model = server.of("anthropic").api_key("sk-test").reasoning_effort("high").build().unwrap();
    let state = run_to_end(Agent::builder(model).system("S"), through_json(&with_chart())).await;

    let (request, messages) = (server.requests().remove(1), server.messages(1));
    let expected = json!([
        {"type": "thinking", "thinking": "hm", "signature": "sig"},
        {"type": "redacted_thinking", "data": "xyz"},
        {"type": "tool_use", "id": "a", "name": "read_file", "input": {"file_path": "/chart.png"}},
        {"type": "tool_use", "id": "b", "name": "nope", "input": {}},
    ]);
    assert_eq!((&messages[1]["content"], messages.len()), (&expected, 3));
    assert_eq!(messages[2]["content"][0]["content"][1]["source"]["media_type"], "image/png");
    assert_eq!(messages[2]["content"][1]["is_error"], true);
    let marked =
        [&request["tools"][7], &request["system"][0], &messages[0]["content"][0], &messages[2]["content"][1]];
    assert!(marked.iter().all(|block| block["cache_control"]["type"] == "ephemeral"));
    assert_eq!(request.to_string().matches("cache_control").count(), 4);
    assert_eq!(
        (&request["max_tokens"], &request["output_config"]["effort"]),
        (&json!(32_000), &json!("high"))
    );
    assert_eq!(
        [&server.headers(0)["x-api-key"], &server.headers(0)["anthropic-version"]],
        ["sk-test", "2023-06-01"]
    );
    assert_eq!(server.messages(2)[3]["content"][0]["text"], "wait");
    assert_eq!(
        (state.answer().unwrap(), state.usage().input_tokens, state.usage().output_tokens),
        ("done".into(), 3 * 52, 27)
    );
}

#[tokio::test]
async fn stale_thinking_is_left_out_from_then_on() {
    let stale = Scripted::json(
        400,
        json!({"error": {"type": "invalid_request_error", "message": "block is bound to a different conversation"}}),
    );
    let server =
        Server::start([thinking_call("old"), stale, thinking_call("new"), text_message("done", "end_turn")])
            .await;
    run_to_end(Agent::builder(server.of("anthropic").build().unwrap()), State::new("go")).await;
    let signed = |request: usize| {
        ["old", "new"]
            .map(|name| server.requests()[request].to_string().contains(&format!(r#""signature":"{name}""#)))
    };
    assert_eq!([signed(1), signed(2), signed(3)], [[true, false], [false, false], [false, true]]);
}

#[tokio::test]
async fn messages_that_fail_or_must_not_run() {
    let error = |kind| typed([json!({"type": "error", "error": {"type": kind, "message": "no"}})]);
    let call: &[Value] = &[json!({"type": "tool_use", "id": "a", "name": "ls", "input": {}})];
    let script = [
        error("overloaded_error"),
        message(&[call], "schema_enforcement_failed"),
        message(&[call], "max_tokens"),
        error("authentication_error"),
    ];
    let server = Server::start(script).await;
    for complaint in ["schema", "cut off"] {
        let reply = ask(server.of("anthropic")).await.0.unwrap();
        assert_has(reply.message.tool_calls().next().unwrap().malformed.as_ref().unwrap(), complaint);
    }
    assert_has(ask(server.of("anthropic")).await.0.unwrap_err(), "ANTHROPIC_API_KEY");
}

#[test]
fn another_providers_history_is_made_acceptable() {
    let call = ToolCall::new("functions.ls:0", "ls", "{}");
    let result = Block::ToolResult(ToolResult::success(&call, vec![Block::text("")]));
    let turn = [
        Message::new(Role::Assistant, vec![Block::text(" "), Block::ToolCall(call)]),
        Message::new(Role::Tool, vec![result]),
    ];
    let request =
        ModelRequest::new([&[Message::user("a")][..], &turn, &turn, &[Message::user("b")]].concat());
    let body = |provider| {
        let model = ApiModel::builder(format!("{provider}:m"))
            .api_key("key")
            .max_output_tokens(7)
            .reasoning_effort("low");
        model.build().unwrap().body(&request, &Context::new())
    };
    let anthropic = body("anthropic")["messages"].take();
    assert_eq!(
        [&anthropic[1]["content"][0]["id"], &anthropic[3]["content"][0]["id"]],
        ["functions_ls_0", "functions_ls_0--2"]
    );
    assert_eq!(
        [&anthropic[4]["content"][0]["tool_use_id"], &anthropic[4]["content"][1]["text"]],
        ["functions_ls_0--2", "b"]
    );
    assert_eq!(body("deepseek")["messages"][1]["reasoning_content"], "");
    assert_has(
        &body("gemini")["messages"][1]["tool_calls"][0]["extra_content"],
        "skip_thought_signature_validator",
    );
    assert_eq!(body("openrouter")["reasoning"]["effort"], "low");
    for provider in ["qwen", "siliconflow", "ollama", "vllm"] {
        assert_eq!(
            (&body(provider)["max_tokens"], &body(provider)["reasoning_effort"]),
            (&json!(7), &json!("low"))
        );
    }
    let official = ApiModel::builder("openai-chat:m")
        .base_url("https://api.openai.com/v1")
        .api_key("key")
        .max_output_tokens(7);
    assert_eq!(official.build().unwrap().body(&request, &Context::new())["max_completion_tokens"], 7);
}

#[tokio::test]
async fn each_dialect_is_told_the_response_schema() {
    let schema = json!({"type": "object", "properties": {"minimum": {"type": "integer", "minimum": 0}}});
    let reduced = json!({"type": "object", "properties": {"minimum": {"type": "integer"}}, "additionalProperties": false});
    let places = [
        ("openai-chat", "/response_format/json_schema/schema", &schema),
        ("openai", "/text/format/schema", &schema),
        ("anthropic", "/output_config/format/schema", &reduced),
    ];
    for (provider, place, expected) in places {
        let model = ApiModel::builder(format!("{provider}:m")).api_key("key").build().unwrap();
        let agent = Agent::plain(model.clone())
            .response_format(ResponseFormat::schema("r", schema.clone()).native(true));
        let request = agent.build().unwrap().preview("go", &Context::new()).await.unwrap();
        assert_eq!(model.body(&request, &Context::new()).pointer(place), Some(expected));
    }
}
