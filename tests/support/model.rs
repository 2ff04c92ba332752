//! A scripted Chat Completions server. No real model takes part in these tests.

use std::sync::{Arc, Mutex};

use axum::{Json, Router, routing::post};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

pub(crate) struct ScriptedModel {
    pub(crate) port: u16,
    requests: Arc<Mutex<Vec<Value>>>,
    _serving: AbortOnDropHandle<()>,
}

impl ScriptedModel {
    /// The prompt is the script: a JSON list of `[tool, arguments]`. The server makes those calls
    /// one a turn, and then answers with a JSON list of their results.
    pub(crate) async fn start(host: &str) -> Self {
        let requests = Arc::<Mutex<Vec<Value>>>::default();
        let recorded = requests.clone();
        let complete = async move |Json(request): Json<Value>| {
            let chunk = json!({ "choices": [reply(&request)] });
            recorded.lock().unwrap().push(request);
            ([("content-type", "text/event-stream")], format!("data: {chunk}\n\ndata: [DONE]\n\n"))
        };
        let listener = tokio::net::TcpListener::bind((host, 0)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let router = Router::new().route("/v1/chat/completions", post(complete));
        let serving = tokio::spawn(async { axum::serve(listener, router).await.unwrap() });
        Self { port, requests, _serving: AbortOnDropHandle::new(serving) }
    }

    pub(crate) fn requests(&self) -> Vec<Value> {
        self.requests.lock().unwrap().clone()
    }
}

fn reply(request: &Value) -> Value {
    let messages = request["messages"].as_array().unwrap();
    let contents = |role| {
        messages.iter().filter(move |message| message["role"] == role).map(|message| &message["content"])
    };
    let script: Value =
        serde_json::from_str(contents("user").next().unwrap().as_str().unwrap()).unwrap_or_default();
    let results: Vec<&Value> = contents("tool").collect();
    match script.get(results.len()) {
        Some(step) => {
            let function = json!({ "name": step[0], "arguments": step[1].to_string() });
            let call = json!({ "index": 0, "id": format!("call_{}", results.len()), "type": "function", "function": function });
            json!({ "index": 0, "delta": { "tool_calls": [call] }, "finish_reason": "tool_calls" })
        }
        None => {
            json!({ "index": 0, "delta": { "content": json!(results).to_string() }, "finish_reason": "stop" })
        }
    }
}

/// The tool results in an answer of the scripted model.
pub(crate) fn results(answer: &str) -> Vec<String> {
    serde_json::from_str(answer).unwrap_or_else(|_| panic!("stdout is not the answer alone: {answer}"))
}

pub(crate) fn tool_names(request: &Value) -> Vec<&str> {
    request["tools"]
        .as_array()
        .unwrap()
        .iter()
        .map(|tool| tool["function"]["name"].as_str().unwrap())
        .collect()
}
