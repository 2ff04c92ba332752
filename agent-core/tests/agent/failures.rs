//! Retries, and the errors that end a run.

use std::time::{Duration, SystemTime};

use agent_core::{Agent, ApiModel, Context, ErrorKind, Event, State, Status};
use serde_json::json;

use crate::server::*;

const KEY: &str = "sk-very-secret";

fn error(status: u16, message: &str) -> Scripted {
    Scripted::json(status, json!({"error": {"message": message}}))
}

fn at_once(response: Scripted) -> Scripted {
    response.header("retry-after", "0")
}

#[tokio::test]
async fn passing_statuses_are_retried_with_the_same_request() {
    let mut responses = [408, 409, 429, 500, 503, 529].map(|status| error(status, "busy")).to_vec();
    responses.push(error(400, "odd").header("x-should-retry", "true"));
    responses.push(error(429, "rate limit: input token count per minute"));
    for response in responses {
        let server = Server::start([at_once(response), says("ok")]).await;
        assert_eq!(ask(server.model()).await.0.unwrap().message.text(), "ok");
        assert_eq!(server.requests()[0], server.requests()[1]);
    }
}

#[tokio::test]
async fn retries_run_out() {
    let server = Server::start(vec![at_once(error(429, "slow down")); 10]).await;
    let error = ask(server.model()).await.0.unwrap_err();
    assert_eq!((error.kind(), server.requests().len()), (ErrorKind::RateLimited, 9));
    assert_has(error, "slow down");
}

#[tokio::test]
async fn the_server_sets_the_wait_and_a_cancel_ends_it() {
    let in_100_s = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(100));
    let cases = [
        (error(429, "").header("retry-after", "90.5"), 90.5..=90.5),
        (error(429, "").header("retry-after", "5").header("retry-after-ms", "80000"), 80.0..=80.0),
        (error(503, "").header("retry-after", in_100_s), 60.0..=100.0),
    ];
    for (response, seconds) in cases {
        let server = Server::start([response]).await;
        let context = cancel_on(move |event| match event {
            Event::Retry(retry) if seconds.contains(&retry.delay.as_secs_f64()) => true,
            other => panic!("unexpected {other:?}"),
        });
        let status = server.agent().build().unwrap().run(&mut State::new("hi"), &context).await;
        assert_eq!((status.unwrap(), server.requests().len()), (Status::Cancelled, 1));
    }
}

#[tokio::test]
async fn a_reply_that_fails_midway_is_discarded_and_asked_for_again() {
    let partial =
        event(&delta(json!({"content": "par", "tool_calls": [{"id": "a", "function": {"name": "ls"}}]})));
    let then = |rest: &str| Scripted::pieces([partial.clone(), rest.to_owned()]);
    let failures = [
        (then(""), "without a finish reason"),
        (then("data: [DONE]\n\n"), "without a finish reason"),
        (then("").then(Ending::Cut), "dropped the connection"),
        (then("data: {\"choi"), "broken JSON"),
        (then(&event(&json!({"error": {"code": 502, "message": "upstream died"}}))), "upstream died"),
        (then("event: error\ndata: overloaded\n\n"), "overloaded"),
        (then(&event(&finish("error"))), "\"error\""),
        (then(&event(&finish("insufficient_system_resource"))), "insufficient_system_resource"),
    ];
    let check = |(failure, reason)| async move {
        let server = Server::start([failure, says("whole")]).await;
        let (reply, events) = ask(server.model()).await;
        assert_eq!(reply.unwrap().message.blocks, [agent_core::Block::text("whole")]);
        let [Event::TextDelta(first), Event::Retry(retry), Event::TextDelta(second)] = &events[..] else {
            panic!("unexpected {events:?}");
        };
        assert_eq!([first, second], ["par", "whole"]);
        assert_has(&retry.reason, reason);
    };
    futures_util::future::join_all(failures.map(check)).await;
}

#[tokio::test]
async fn lasting_errors_are_classified_and_not_retried() {
    use ErrorKind::*;
    let cases = [
        (error(400, "bad field"), ModelRejected, "bad field"),
        (error(401, "no"), Unauthenticated, "OPENAI_API_KEY"),
        (error(402, "pay"), Quota, "credit"),
        (error(404, "no such model"), ModelRejected, "/v1"),
        (error(307, "").header("location", "/v1/chat/completions"), ModelRejected, "base URL"),
        (Scripted::json(429, json!({"error": {"code": "insufficient_quota"}})), Quota, "credit"),
        (error(429, "You reached your monthly limit"), Quota, "monthly"),
        (error(429, "later").header("retry-after", "3600"), RateLimited, "3600 s"),
        (error(500, "fatal").header("x-should-retry", "false"), ModelUnavailable, "fatal"),
        (error(400, "Maximum Context Length is 8192"), ContextOverflow, "8192"),
        (error(500, "exceeds the available context size"), ContextOverflow, "shorten"),
        (
            Scripted::json(400, json!([{"error": {"message": "The input token count is over"}}])),
            ContextOverflow,
            "is over;",
        ),
        (
            Scripted::json(400, json!({"code": 20015, "message": "over max_seq_len"})),
            ContextOverflow,
            "max_seq_len;",
        ),
        (Scripted::json(200, json!({"error": {"code": 402, "message": "empty"}})), Quota, "empty"),
        (
            Scripted::chunks([
                json!({"error": {"message": "no", "metadata": {"raw": "prompt is too long"}}}),
            ]),
            ContextOverflow,
            "too long",
        ),
        (Scripted::body(200, "text/html", "<html>"), ModelRejected, "web page"),
    ];
    for (response, kind, words) in cases {
        let server = Server::start([response]).await;
        let error = ask(server.model()).await.0.unwrap_err();
        assert_eq!((error.kind(), server.requests().len()), (kind, 1), "{error}");
        assert_has(error, words);
    }
}

#[tokio::test]
async fn endless_bodies_are_cut_off() {
    let megabyte = "x".repeat(1 << 20);
    let floods = [
        (Scripted::pieces([format!(":{megabyte}\n")]), "more than 64 MiB"),
        (Scripted::body(200, "application/json", &megabyte), "more than 64 MiB"),
        (Scripted::body(400, "text/plain", &megabyte), "answered 400"),
        (
            Scripted::pieces([event(&fragment(json!({"function": {"name": "ls", "arguments": "{}"}})))]),
            "1000 tool calls",
        ),
    ];
    for (flood, words) in floods {
        let server = Server::start([flood.then(Ending::Flood)]).await;
        let message = ask(server.model()).await.0.unwrap_err().to_string();
        assert!(message.len() < 2000);
        assert_has(message, words);
    }
}

#[tokio::test]
async fn a_silent_server_and_a_dawdling_one_time_out() {
    let limit = Duration::from_millis(50);
    let silent = Server::start([Scripted::pieces([":\n"]).then(Ending::Stall)]).await;
    let dawdling = Server::start([Scripted::pieces([":\n"]).then(Ending::Flood)]).await;
    for model in [silent.model().idle_timeout(limit), dawdling.model().timeout(limit)] {
        let error = ask(model.max_retries(0)).await.0.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ModelUnavailable);
        assert_has(error, "timed out");
    }
}

#[tokio::test]
async fn an_unreachable_server_is_named_with_the_remedy() {
    // Bound but not listening: the port is this test's own, and refuses connections.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    let model =
        ApiModel::builder("openai-chat:m").base_url(format!("http://me:{KEY}@{address}/v1?key={KEY}"));
    let (reply, events) = ask(model.max_retries(1)).await;
    let message = reply.unwrap_err().to_string();
    assert_has(&message, &format!("http://{address}/v1/chat/completions cannot be reached"));
    assert_has(&message, "OPENAI_BASE_URL");
    assert!(!message.contains(KEY) && matches!(events[..], [Event::Retry(_)]));
}

#[tokio::test]
async fn a_server_that_never_accepts_is_given_up_on() {
    // With its queue full, a listener lets further attempts go unanswered, for two minutes.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let listener = socket.listen(0).unwrap();
    let address = listener.local_addr().unwrap();
    let _queued = tokio::net::TcpStream::connect(address).await.unwrap();
    let model = ApiModel::builder("openai-chat:m").base_url(format!("http://{address}")).max_retries(0);
    let (reply, _) = tokio::time::timeout(Duration::from_secs(90), ask(model)).await.unwrap();
    assert_has(reply.unwrap_err(), "cannot be reached");
}

#[tokio::test]
async fn the_key_goes_to_the_server_and_nowhere_else() {
    let quoted = format!("wrong key {KEY}");
    let server = Server::start([at_once(error(500, &quoted)), error(401, &quoted)]).await;
    let model = server.model().api_key(format!("{KEY}\r\n"));
    let (reply, events) = ask(model.clone()).await;
    assert_eq!(server.headers(0)["authorization"], format!("Bearer {KEY}"));
    let unusable = server.model().api_key(format!("{KEY}\nx")).build().unwrap_err();
    let shown = format!("{reply:?} {events:?} {:?} {unusable:?}", model.build().unwrap());
    assert!(shown.contains("wrong key") && !shown.contains(KEY), "{shown}");
}

#[test]
fn wrong_settings_name_their_remedy() {
    let local = || ApiModel::builder("openai-chat:m").base_url("http://127.0.0.1/v1");
    let cases = [
        (
            ApiModel::builder("openai-chat:m").base_url("https://api.openai.com/v1").build().err(),
            "OPENAI_API_KEY",
        ),
        (
            ApiModel::builder("qwen:m").base_url("https://dashscope.aliyuncs.com").api_key(" ").build().err(),
            "DASHSCOPE_API_KEY",
        ),
        (local().base_url("localhost:11434").build().err(), "OPENAI_BASE_URL"),
        (local().parameter("stream", false).build().err(), "\"stream\""),
        (ApiModel::new("gpt").err(), "openai-chat:NAME"),
        (ApiModel::new("other:gpt").err(), "openai-chat:NAME"),
        (ApiModel::new("openai-chat:").err(), "openai-chat:NAME"),
    ];
    for (error, remedy) in cases {
        let error = error.expect(remedy);
        assert_eq!(error.kind(), ErrorKind::Config);
        assert_has(error, remedy);
    }
}

#[tokio::test]
async fn a_failed_run_can_be_tried_again() {
    let server = Server::start([error(400, "no"), says("yes")]).await;
    let agent: Agent = server.agent().build().unwrap();
    let mut state = State::new("hi");
    assert!(agent.run(&mut state, &Context::new()).await.is_err());
    assert_eq!(state.answer(), None);
    assert_eq!(agent.run(&mut state, &Context::new()).await.unwrap(), Status::Finished);
    assert_eq!((state.answer().unwrap().as_str(), state.messages().len()), ("yes", 2));
}
