//! Reading replies, as different servers frame them.

use agent_core::{Event, Reply, StopReason};
use serde_json::{Value, json};

use crate::server::*;

async fn reply_to(response: Scripted) -> Reply {
    let server = Server::start([response]).await;
    ask(server.model()).await.0.unwrap()
}

/// The id, name and arguments of each call that these fragments make.
async fn assemble(fragments: Value) -> Vec<[String; 3]> {
    let fragments = fragments.as_array().unwrap().iter().cloned().map(fragment);
    // Calls count by being there, whatever the finish reason.
    let reply = reply_to(Scripted::chunks(fragments.chain([finish("stop")]))).await;
    reply
        .message
        .tool_calls()
        .map(|call| [call.id.clone(), call.name.clone(), call.arguments.clone()])
        .collect()
}

#[tokio::test]
async fn a_stream_may_be_split_at_any_byte() {
    let stream = format!(
        ": comment\r\n\r\nevent: ping\r\ndata: not json\r\n\r\ndata: {}\r\n\r\ndata:{}\n\ndata: {{}}\n\ndata: {}",
        delta(json!({"role": "assistant", "content": "销售 ", "tool_calls": null})),
        delta(json!({"content": "🦀", "novel": 1})),
        finish("stop"),
    );
    let server = Server::start([Scripted::pieces(stream.bytes().map(|byte| vec![byte]))]).await;
    let (reply, events) = ask(server.model()).await;
    assert_eq!(reply.unwrap().message.text(), "销售 🦀");
    assert_eq!(events, [Event::TextDelta("销售 ".into()), Event::TextDelta("🦀".into())]);
}

#[tokio::test]
async fn interleaved_fragments_join_by_index() {
    let calls = assemble(json!([
        {"index": 0, "id": "a", "function": {"name": "ls", "arguments": ""}},
        {"index": 1, "id": "b", "function": {"name": "grep", "arguments": "{\"pat"}},
        {"index": 0, "id": "", "function": {"name": "", "arguments": "{\"path\":"}},
        {"index": 1, "id": null, "function": {"arguments": "tern\":\"x\"}"}},
        {"index": 0, "id": "a", "function": {"name": "ls", "arguments": "\"/\"}"}},
        {"index": 2, "id": "", "function": {"arguments": ""}},
    ]));
    assert_eq!(calls.await, [["a", "ls", r#"{"path":"/"}"#], ["b", "grep", r#"{"pattern":"x"}"#]]);
}

#[tokio::test]
async fn a_new_id_starts_a_call_at_a_used_or_missing_index() {
    let calls = assemble(json!([
        {"index": 0, "id": "a", "function": {"name": "ls", "arguments": "{}"}},
        {"index": 0, "id": "b", "function": {"name": "ls", "arguments": "{"}},
        {"index": 0, "function": {"arguments": "}"}},
        {"id": "c", "function": {"name": "glob", "arguments": "{\"n\":"}},
        {"function": {"arguments": "1}"}},
        {"id": "d", "function": {"name": "ls"}},
        {"id": "e", "function": {"name": "ls", "arguments": {"path": "/"}}},
    ]));
    let expected = [
        ["a", "ls", "{}"],
        ["b", "ls", "{}"],
        ["c", "glob", r#"{"n":1}"#],
        ["d", "ls", "{}"],
        ["e", "ls", r#"{"path":"/"}"#],
    ];
    assert_eq!(calls.await, expected);
}

#[tokio::test]
async fn calls_with_missing_or_repeated_ids_get_their_own() {
    let calls = assemble(json!([
        {"index": 0, "function": {"name": "ls", "arguments": "{\"n\":0}"}},
        {"index": 0, "function": {"name": "ls", "arguments": "{\"n\":1}"}},
        {"function": {"name": "glob", "arguments": "{\"n\":2}"}},
        {"index": 1, "id": "same", "function": {"name": "ls", "arguments": "{\"n\":3}"}},
        {"index": 2, "id": "same", "function": {"name": "ls", "arguments": "{\"n\":4}"}},
    ]))
    .await;
    assert_eq!(calls.len(), 5);
    for (n, [id, _, arguments]) in calls.iter().enumerate() {
        assert_eq!(*arguments, format!("{{\"n\":{n}}}"));
        assert!(!id.is_empty() && calls[..n].iter().all(|[earlier, ..]| earlier != id), "{calls:?}");
    }
}

#[tokio::test]
async fn the_latest_usage_counts() {
    let last = json!({
        "prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 7},
        "completion_tokens": 20, "completion_tokens_details": {"reasoning_tokens": 5},
    });
    let chunks = [
        json!({"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 1}}),
        finish("stop"),
        json!({"choices": [], "usage": last}),
        json!({"choices": null, "usage": null}),
    ];
    let usage = reply_to(Scripted::chunks(chunks)).await.usage;
    assert_eq!((usage.input_tokens, usage.cache_read_tokens, usage.cache_write_tokens), (100, 60, 7));
    assert_eq!((usage.output_tokens, usage.reasoning_tokens), (20, 5));
}

#[tokio::test]
async fn finish_reasons_are_typed_and_may_be_new() {
    let reasons = [
        ("length", StopReason::Length),
        ("content_filter", StopReason::Filtered),
        ("eos", StopReason::Complete),
        ("Novel", StopReason::Other("Novel".into())),
    ];
    for (reason, stop) in reasons {
        assert_eq!(reply_to(Scripted::chunks([finish(reason)])).await.stop, stop);
    }
}

#[tokio::test]
async fn a_cut_after_the_finish_reason_loses_nothing() {
    let pieces = [event(&delta(json!({"content": "whole"}))), event(&finish("stop"))];
    assert_eq!(reply_to(Scripted::pieces(pieces).then(Ending::Cut)).await.message.text(), "whole");
}

#[tokio::test]
async fn a_server_may_ignore_the_request_to_stream() {
    let message = json!({"content": "hello", "tool_calls": [{"id": "a", "function": {"name": "ls", "arguments": "{}"}}]});
    let reply = reply_to(Scripted::json(
        200,
        json!({"choices": [{"message": message, "finish_reason": "tool_calls"}]}),
    ))
    .await;
    assert_eq!((reply.message.text().as_str(), reply.message.tool_calls().count()), ("hello", 1));
}
