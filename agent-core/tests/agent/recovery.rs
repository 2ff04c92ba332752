//! No abnormal reply is a result, and no refusal is the end of a thread.

use agent_core::{
    Agent, ApiModel, Block, Context, ErrorKind, Event, Message, Model, ModelRequest, ResponseFormat, Role,
    State, Status, Summarization, ToolCall, ToolResult,
};
use serde_json::{Value, json};

use crate::{replies::*, server::*};

fn agent(server: &Server, provider: &str) -> Agent {
    Agent::builder(server.of(provider).build().unwrap()).build().unwrap()
}

fn image(mark: u8, bytes: usize) -> Block {
    Block::image("image/png", &[&b"\x89PNG\r\n\x1a\n"[..], &vec![mark; bytes]].concat())
}

/// A conversation in which a tool has returned each of these in turn.
fn with_results(results: impl IntoIterator<Item = Block>) -> State {
    let mut state = State::new("go");
    for (index, block) in results.into_iter().enumerate() {
        let call = ToolCall::new(format!("c{index}"), "ls", "{}");
        state.push(Message::new(Role::Assistant, vec![Block::ToolCall(call.clone())]));
        state
            .push(Message::new(Role::Tool, vec![Block::ToolResult(ToolResult::success(&call, vec![block]))]));
    }
    state
}

async fn finishes(agent: &Agent, state: &mut State) {
    assert_eq!(agent.run(state, &Context::new()).await.unwrap(), Status::Finished);
}

/// Runs a second prompt, and returns how many requests that took.
async fn requests_for_another_prompt(server: &Server, agent: &Agent, state: &State) -> usize {
    let (mut state, before) = (through_json(state), server.requests().len());
    state.prompt(Message::user("again"));
    finishes(agent, &mut state).await;
    server.requests().len() - before
}

#[tokio::test]
async fn an_abnormal_reply_is_retried_and_then_reported() {
    for provider in PROVIDERS {
        let cases = [
            ("", Stop::Normal, 3, "empty"),
            ("half", Stop::Unknown, 3, "MALFORMED_FUNCTION_CALL"),
            ("half", Stop::Length, 2, "max_output_tokens"),
            ("half", Stop::Filtered, 1, "content filter"),
        ];
        for (text, stop, attempts, cause) in cases {
            let abnormal = vec![reply(provider, text, None, stop); attempts];
            let server = Server::start(abnormal.into_iter().chain([answer(provider, "whole")])).await;
            let (agent, mut state) = (agent(&server, provider), State::new("go"));
            let error = agent.run(&mut state, &Context::new()).await.unwrap_err();
            assert_eq!(
                (error.kind(), state.answer(), state.messages().len()),
                (ErrorKind::InvalidResponse, None, 1)
            );
            assert_has(error, cause);
            finishes(&agent, &mut state).await;
            assert_eq!(state.answer().unwrap(), "whole");
        }
    }
}

#[tokio::test]
async fn a_summary_that_was_cut_off_replaces_nothing() {
    let server = Server::answering(|_| reply("openai-chat", "The user wants", None, Stop::Length)).await;
    let agent = server.agent().middleware(Summarization::new().trigger_tokens(1000)).build().unwrap();
    let mut state = with_results(vec![Block::text("word ".repeat(500)); 4]);
    let (context, events) = recording();
    assert_has(agent.run(&mut state, &context).await.unwrap_err(), "cut off");
    assert!(!events.lock().unwrap().iter().any(|event| matches!(event, Event::Compacted(_))));
}

#[tokio::test]
async fn a_thread_goes_on_although_no_summary_can_be_had() {
    let server = Server::answering(|request| match request.to_string().contains("<transcript>") {
        true => reply("openai-chat", "", None, Stop::Filtered),
        false => says("done"),
    })
    .await;
    let agent = server.agent().middleware(Summarization::new().trigger_tokens(2000)).build().unwrap();
    let mut state = with_results(vec![Block::text("word ".repeat(500)); 4]);
    assert_has(agent.run(&mut state, &Context::new()).await.unwrap_err(), "content filter");
    finishes(&agent, &mut state).await;
    let last = server.requests().pop().unwrap();
    ["No summary could be made", "## User\ngo", "Its full text is in"]
        .iter()
        .for_each(|part| assert_has(prompt_of(&last), part));
}

#[tokio::test]
async fn a_refusal_or_a_call_in_text_is_no_answer() {
    let refusing = json!({"type": "message", "content": [{"type": "refusal", "refusal": "No."}]});
    for (provider, refusal) in [
        ("openai-chat", json!({"choices": [{"message": {"refusal": "No."}, "finish_reason": "stop"}]})),
        ("openai", json!({"status": "completed", "output": [refusing]})),
    ] {
        let server = Server::start([Scripted::json(200, refusal)]).await;
        let error = agent(&server, provider).run(&mut State::new("go"), &Context::new()).await.unwrap_err();
        assert_has(error, "content filter");
    }
    for (text, is_call) in [
        (r#"<tool_call>{"name": "ls"}</tool_call>"#, true),
        (r#"[TOOL_CALLS]ls{"path": "/"}"#, true),
        (r#"{"name": "ls", "parameters": {"path": "/"}}"#, true),
        (r#"{"name": "Ada", "parameters": {}}"#, false),
    ] {
        let server = Server::start([says(text), says("whole")]).await;
        let state = run_to_end(server.agent(), State::new("go")).await;
        assert_eq!(state.answer().unwrap(), if is_call { "whole" } else { text });
    }
}

#[tokio::test]
async fn a_call_of_an_invented_name_can_be_sent_back() {
    for provider in PROVIDERS {
        let call = reply(provider, "", Some(("c", "multi_tool_use.parallel", json!({}))), Stop::Normal);
        let server = Server::start([call, answer(provider, "done")]).await;
        finishes(&agent(&server, provider), &mut State::new("go")).await;
        assert_has(&server.requests()[1], "\"multi_tool_use_parallel\"");
    }
}

#[tokio::test]
async fn images_that_overflow_the_window_by_themselves_are_left_out_on_a_resume() {
    let server = Server::answering(|request| match request.to_string().contains("image_url") {
        true => refusal(400, "it exceeds the context length"),
        false => says("done"),
    })
    .await;
    let (agent, mut state) = (agent(&server, "openai-chat"), with_results([image(1, 30)]));
    assert_eq!(agent.run(&mut state, &Context::new()).await.unwrap_err().kind(), ErrorKind::ContextOverflow);
    finishes(&agent, &mut state).await;
}

#[tokio::test]
async fn ollama_is_sent_nothing_that_it_would_cut_even_as_a_fallback() {
    let first = Server::answering(|_| refusal(401, "no key")).await;
    let ollama = Server::answering(|_| says("fine")).await;
    ollama.tell("/api/ps", json!({"models": [{"name": "scripted", "context_length": 4096}]}));
    let model = first.model().fallback(ollama.of("ollama").build().unwrap()).build().unwrap();
    run_to_end(Agent::builder(model), with_results(vec![Block::text("word ".repeat(1000)); 8])).await;
    let sizes = Vec::from_iter(ollama.requests().iter().map(|request| request["messages"].to_string().len()));
    assert!(sizes.len() == 2 && sizes.iter().all(|&size| size < 4 * 4096), "{sizes:?}");
}

#[tokio::test]
async fn a_413_sheds_the_oldest_images_for_good() {
    for provider in PROVIDERS {
        let too_large = move |request: &Value| match request.to_string().len() {
            ..50_000 => answer(provider, "seen"),
            _ => Scripted::body(413, "text/html", "<h1>nginx</h1>"),
        };
        let server = Server::answering(too_large).await;
        let (agent, mut state) =
            (agent(&server, provider), with_results((0..5).map(|mark| image(mark, 20_000))));
        finishes(&agent, &mut state).await;
        let last = server.requests().pop().unwrap().to_string();
        assert_eq!((last.matches("image is left out").count(), last.contains("BAQEBAQE")), (4, true));
        assert_eq!(requests_for_another_prompt(&server, &agent, &state).await, 1);

        // An image that was left out is shown when it is read again.
        state.prompt(Message::user("look at the first again"));
        with_results((0..6).map(|_| image(0, 20_000))).messages()[11..]
            .iter()
            .for_each(|each| state.push(each.clone()));
        finishes(&agent, &mut state).await;
        assert_has(server.requests().pop().unwrap(), "AAAAAAAAAAAA");
    }
}

#[tokio::test]
async fn a_large_request_is_summarized_whatever_the_servers_words() {
    for (status, words) in [
        (400, "The input (9500 tokens) is longer than the model's context length"),
        (400, "输入过长"),
        (422, "no"),
        (413, ""),
    ] {
        let server = Server::answering(move |request| match request.to_string().len() {
            ..30_000 => says("fine"),
            _ => refusal(status, words),
        })
        .await;
        let (agent, mut state) =
            (agent(&server, "openai-chat"), with_results(vec![Block::text("word ".repeat(1000)); 8]));
        finishes(&agent, &mut state).await;
        assert_has(server.requests().pop().unwrap(), "replaced by this summary");

        // The thread now summarizes before it reaches that size again.
        state.prompt(Message::user("more"));
        with_results(vec![Block::text("word ".repeat(1000)); 6]).messages()[1..]
            .iter()
            .for_each(|message| state.push(message.clone()));
        let before = server.requests().len();
        finishes(&agent, &mut state).await;
        assert!(server.requests()[before].to_string().contains("<transcript>"), "{words}");
    }
}

#[tokio::test]
async fn one_stray_refusal_does_not_keep_a_thread_small() {
    let script = [refusal(400, "no"), says("a summary")].into_iter().chain(vec![says("fine"); 22]);
    let server = Server::start(script).await;
    let large = || with_results(vec![Block::text("word ".repeat(1000)); 8]);
    let (agent, mut state) = (agent(&server, "openai-chat"), large());
    for _ in 0..21 {
        finishes(&agent, &mut state).await;
        state.prompt(Message::user("more"));
    }
    large().messages()[1..].iter().for_each(|message| state.push(message.clone()));
    finishes(&agent, &mut state).await;
    assert_eq!(results_in(&server.requests()[23]).len(), results_in(&server.requests()[22]).len() + 8);
}

#[tokio::test]
async fn a_reply_whose_calls_were_lost_is_no_answer() {
    let text = "I will update the file now.";
    for (provider, lost) in [
        ("openai-chat", json!({"choices": [{"message": {"content": text}, "finish_reason": "tool_calls"}]})),
        ("anthropic", json!({"content": [{"type": "text", "text": text}], "stop_reason": "tool_use"})),
    ] {
        let lost = Scripted::body(200, "application/json", lost.to_string());
        let server = Server::start([lost, answer(provider, "whole")]).await;
        let mut state = State::new("go");
        finishes(&agent(&server, provider), &mut state).await;
        assert_eq!(state.answer().unwrap(), "whole");
    }
}

#[tokio::test]
async fn a_refusal_that_was_not_about_size_loses_nothing() {
    let server =
        Server::start([refusal(400, "no"), says("a summary"), refusal(400, "no"), says("done")]).await;
    let (agent, mut state) =
        (agent(&server, "openai-chat"), with_results(vec![Block::text("word ".repeat(1000)); 8]));
    assert_eq!(agent.run(&mut state, &Context::new()).await.unwrap_err().kind(), ErrorKind::ModelRejected);
    finishes(&agent, &mut state).await;
    assert_eq!(server.messages(3), server.messages(0));
}

#[tokio::test]
async fn a_result_that_a_filter_objects_to_is_left_out_on_a_resume() {
    for (status, words) in [(400, "DataInspectionFailed"), (403, "Your input was flagged"), (451, "Blocked")]
    {
        let filter = move |request: &Value| {
            if request.to_string().contains("forbidden") { refusal(status, words) } else { says("done") }
        };
        let server = Server::answering(filter).await;
        let (agent, mut state) =
            (agent(&server, "qwen"), with_results([Block::text("fine"), Block::text("forbidden")]));
        assert_has(agent.run(&mut state, &Context::new()).await.unwrap_err(), words);
        finishes(&agent, &mut state).await;
        let last = server.requests().pop().unwrap();
        assert!(matches!(results_in(&last)[..], ["fine", note] if note.contains("left out")));
    }
}

#[tokio::test]
async fn leaving_out_an_image_and_leaving_out_thinking_combine() {
    let server = Server::answering(|request| {
        let text = request.to_string();
        if text.contains("BwcHBwcH") {
            refusal(400, "Could not process image")
        } else if text.contains("\"signature\"") && text.contains("is left out") {
            refusal(400, "messages.3.content.0: block is bound to a different conversation")
        } else {
            answer("anthropic", "done")
        }
    })
    .await;
    let mut state = with_results([image(4, 30), image(7, 30)]);
    let signed = agent_core::Native::new(
        "anthropic",
        json!({"type": "thinking", "signature": "s"}).as_object().unwrap().clone(),
    );
    state.messages_mut()[3].blocks.insert(0, Block::reasoning("hm", Some(signed)));
    let agent = agent(&server, "anthropic");
    finishes(&agent, &mut state).await;
    assert_eq!(requests_for_another_prompt(&server, &agent, &state).await, 1);
    assert_has(server.requests().pop().unwrap(), "BAQEBAQE");
}

#[tokio::test]
async fn a_field_that_a_model_refuses_is_adapted_for_good() {
    let cases = [
        (
            "openai",
            "/include",
            "Encrypted content is not supported with this model.",
            "/include",
            Value::Null,
        ),
        (
            "openai",
            "/reasoning",
            "Unsupported parameter: 'reasoning.effort' is not supported with this model.",
            "/reasoning",
            Value::Null,
        ),
        (
            "openai-chat",
            "/reasoning_effort",
            "Unrecognized request argument supplied: reasoning_effort",
            "/reasoning_effort",
            Value::Null,
        ),
        (
            "openai-chat",
            "/max_tokens",
            "'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
            "/max_completion_tokens",
            json!(20_000),
        ),
        ("vllm", "/stream_options", "extra_forbidden: body.stream_options", "/stream_options", Value::Null),
        (
            "anthropic",
            "/output_config/effort",
            "adaptive thinking is not supported on this model",
            "/thinking/budget_tokens",
            json!(2048),
        ),
    ];
    for (provider, refused, words, place, expected) in cases {
        let picky = move |request: &Value| {
            if request.pointer(refused).is_some() { refusal(400, words) } else { answer(provider, "done") }
        };
        let server = Server::answering(picky).await;
        let model = server.of(provider).reasoning_effort("low").max_output_tokens(20_000).build().unwrap();
        let (agent, mut state) = (Agent::plain(model).build().unwrap(), State::new("go"));
        finishes(&agent, &mut state).await;
        assert_eq!(requests_for_another_prompt(&server, &agent, &state).await, 1, "{words}");
        assert_eq!(server.requests()[2].pointer(place).unwrap_or(&Value::Null), &expected, "{words}");
    }

    let server = Server::start([
        refusal(400, "max_tokens: 32000 > 8192, the most for claude-3-5-haiku-20241022"),
        answer("anthropic", "ok"),
    ])
    .await;
    ask(server.of("anthropic")).await.0.unwrap();
    assert_eq!(server.requests()[1]["max_tokens"], 8192);

    let server = Server::start([answer("openai", "ok")]).await;
    ask(ApiModel::builder("openai:gpt-4.1").base_url(&server.url)).await.0.unwrap();

    let words = "Function tools with reasoning_effort are not supported in /v1/chat/completions. Please use /v1/responses instead.";
    let server = Server::start([refusal(400, words)]).await;
    assert_has(ask(server.model().reasoning_effort("low")).await.0.unwrap_err(), "openai:NAME");
}

#[tokio::test]
async fn a_wait_in_an_errors_text_is_obeyed() {
    let gemini = json!([{"error": {"code": 429, "message": "You exceeded your current quota", "details": [{"retryDelay": "37s"}]}}]);
    let openai = json!({"type": "response.failed", "response": {"error": {"code": "rate_limit_exceeded", "message": "Please try again in 11.5s."}}});
    let qwen = json!({"error": {"code": "insufficient_quota", "message": "Allocated quota exceeded, please increase your quota limit."}});
    let cases = [
        ("gemini", Scripted::json(429, gemini), 37.0..=37.0),
        ("openai", Scripted::pieces([event(&openai)]), 11.5..=11.5),
        ("qwen", Scripted::json(429, qwen), 0.3..=0.5),
    ];
    for (provider, response, seconds) in cases {
        let server = Server::start([response]).await;
        let context = cancel_on(
            move |event| matches!(event, Event::Retry(retry) if seconds.contains(&retry.delay.as_secs_f64())),
        );
        assert_eq!(
            agent(&server, provider).run(&mut State::new("hi"), &context).await.unwrap(),
            Status::Cancelled
        );
    }
}

#[tokio::test]
async fn a_failed_response_about_its_request_is_final() {
    for code in ["bio_policy", "data_residency_mismatch", "a_code_of_next_year"] {
        let failed =
            json!({"type": "response.failed", "response": {"error": {"code": code, "message": "no"}}});
        let server = Server::start([Scripted::pieces([event(&failed)])]).await;
        assert_has(ask(server.of("openai")).await.0.unwrap_err(), code);
        assert_eq!(server.requests().len(), 1);
    }

    // Neither leaving out images nor a summary can satisfy a policy.
    let failed = json!({"type": "response.failed", "response": {"error": {"code": "bio_policy"}}});
    let server = Server::start([Scripted::pieces([event(&failed)])]).await;
    let mut state = with_results([Block::text("word ".repeat(5000)), image(1, 30)]);
    assert_has(agent(&server, "openai").run(&mut state, &Context::new()).await.unwrap_err(), "bio_policy");
    assert_eq!(server.requests().len(), 1);
}

#[tokio::test]
async fn a_fallback_answers_and_is_asked_first_for_a_while() {
    for failure in [refusal(503, "down").header("retry-after", "0"), says("")] {
        let first = Server::answering(move |_| failure.clone()).await;
        let second =
            Server::start([answer("anthropic", "one"), answer("anthropic", "two"), refusal(401, "no key")])
                .await;
        let model = first.model().fallback(second.of("anthropic").build().unwrap()).build().unwrap();
        let (agent, mut state) = (Agent::builder(model).build().unwrap(), State::new("go"));
        finishes(&agent, &mut state).await;
        assert_eq!((state.answer().unwrap().as_str(), first.requests().len()), ("one", 3));
        assert_eq!(requests_for_another_prompt(&first, &agent, &state).await, 0);
        state.prompt(Message::user("once more"));
        let error = agent.run(&mut state, &Context::new()).await.unwrap_err().to_string();
        assert!(error.contains("no key") && error.contains("openai-chat:scripted failed too"), "{error}");
    }
}

#[tokio::test]
async fn the_window_is_asked_of_the_server() {
    let listed =
        |model: Value| ("/v1/models", json!({"data": [{"id": "other", "max_model_len": 9999}, model]}));
    let cases = [
        (
            "ollama",
            vec![("/api/ps", json!({"models": [{"name": "scripted:latest", "context_length": 4096}]}))],
        ),
        ("vllm", vec![listed(json!({"id": "scripted", "max_model_len": 4096}))]),
        (
            "openai",
            vec![
                listed(json!({"id": "scripted", "owned_by": "llamacpp"})),
                ("/props", json!({"default_generation_settings": {"n_ctx": 4096}})),
            ],
        ),
        ("anthropic", vec![("/v1/models/scripted", json!({"max_input_tokens": 4096, "max_tokens": 2048}))]),
    ];
    for (provider, pages) in cases {
        let server = Server::answering(move |_| answer(provider, "fine")).await;
        pages.into_iter().for_each(|(path, page)| server.tell(path, page));
        let model = server.of(provider).build().unwrap();
        run_to_end(Agent::builder(model.clone()), with_results(vec![Block::text("word ".repeat(1000)); 4]))
            .await;
        assert_eq!(model.info().context_window, Some(4096), "{provider}");
        assert_has(&server.requests()[0], "<transcript>");
    }
}

#[tokio::test]
async fn thinking_tokens_are_counted() {
    let gemini =
        json!({"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115}});
    let usage = json!({"output_tokens": 105, "output_tokens_details": {"thinking_tokens": 100}});
    let anthropic =
        json!({"content": [{"type": "text", "text": "ok"}], "stop_reason": "end_turn", "usage": usage});
    let server =
        Server::start([Scripted::chunks([finish("stop"), gemini]), Scripted::json(200, anthropic)]).await;
    for provider in ["gemini", "anthropic"] {
        let usage = ask(server.of(provider)).await.0.unwrap().usage;
        assert_eq!((usage.output_tokens, usage.reasoning_tokens), (105, 100), "{provider}");
    }
}

#[test]
fn openrouter_gets_cache_marks_for_the_models_that_need_them() {
    let mut request = ModelRequest::new(
        with_results([Block::text("a"), Block::text("b"), Block::text("c")]).messages().to_vec(),
    );
    request.system_mut().push("S".into());
    for (name, marked) in
        [("anthropic/claude", vec![0, 5, 7]), ("qwen/max", vec![0, 5, 7]), ("openai/gpt", vec![])]
    {
        let body = ApiModel::builder(format!("openrouter:{name}"))
            .api_key("key")
            .build()
            .unwrap()
            .body(&request, &Context::new());
        let has_mark =
            |index: &usize| body["messages"][index]["content"][0]["cache_control"]["type"] == "ephemeral";
        assert_eq!(Vec::from_iter((0..8).filter(has_mark)), marked);
    }
}

#[tokio::test]
async fn a_response_format_that_a_server_cannot_enforce_is_still_kept_to() {
    let with =
        |field: Value| ResponseFormat::schema("r", json!({"type": "object", "properties": {"field": field}}));
    let cases = [
        (json!({"type": "string"}), true),
        (json!({"type": "object", "additionalProperties": {"type": "integer"}}), false),
        (json!({"type": "array", "prefixItems": [{"type": "integer"}]}), false),
        (json!({"type": ["string", "null"], "enum": ["a", null]}), false),
    ];
    for (field, is_native) in cases {
        let official = ApiModel::builder("anthropic:m").base_url("https://api.anthropic.com").api_key("key");
        let agent = Agent::plain(official.build().unwrap()).response_format(with(field)).build().unwrap();
        assert_eq!(agent.tools().is_empty(), is_native);
    }
    let server = Server::start([
        refusal(400, "This response_format type is unavailable now"),
        says(r#"{"field": "a"}"#),
    ])
    .await;
    let agent = Agent::plain(server.of("deepseek").build().unwrap())
        .response_format(with(json!({"type": "string"})).native(true));
    assert_eq!(run_to_end(agent, State::new("go")).await.answer().unwrap(), r#"{"field":"a"}"#);
    assert_has(&server.messages(1)[0]["content"], "JSON Schema");
}
