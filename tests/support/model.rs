//! A scripted Chat Completions server. No real model takes part in these tests.

use std::sync::{Arc, Mutex};

use axum::{Json, Router, routing::post};
use serde_json::{Value, json};
use tokio::process::Command;
use tokio_util::task::AbortOnDropHandle;

use super::Service;

#[path = "../../agent-core/tests/agent/rules.rs"]
mod rules;

pub(crate) struct ScriptedModel {
    pub(crate) port: u16,
    requests: Arc<Mutex<Vec<Value>>>,
    _serving: AbortOnDropHandle<()>,
}

impl ScriptedModel {
    /// The prompt is the script: a JSON list of turns, each `[tool, arguments]` or a list of those.
    /// After the last turn it answers with a JSON list of the results.
    pub(crate) async fn start(host: &str) -> Self {
        Self::at(host, 0).await
    }

    pub(crate) async fn at(host: &str, port: u16) -> Self {
        Self::serve((host, port), |_| None).await
    }

    /// `turn` gives a turn of calls, or a string for an answer. With `None`, the prompt is the script.
    pub(crate) async fn answering(turn: impl Fn(&Value) -> Option<Value> + Send + Sync + 'static) -> Self {
        Self::serve(("127.0.0.1", 0), turn).await
    }

    async fn serve(
        address: (&str, u16),
        turn: impl Fn(&Value) -> Option<Value> + Send + Sync + 'static,
    ) -> Self {
        let (requests, turn) = (Arc::<Mutex<Vec<Value>>>::default(), Arc::new(turn));
        let recorded = requests.clone();
        let complete = async move |Json(request): Json<Value>| {
            if let Err(rule) = rules::check("openai-chat", &request) {
                let error = json!({ "error": { "code": 402, "message": format!("a real server would refuse this: {rule}") } });
                return ([("content-type", "application/json")], error.to_string());
            }
            let choice =
                choice(turn(&request).unwrap_or_else(|| from_prompt(&request)), results_in(&request).len());
            let chunk =
                json!({ "choices": [choice], "usage": { "prompt_tokens": 10, "completion_tokens": 1 } });
            recorded.lock().unwrap().push(request);
            ([("content-type", "text/event-stream")], format!("data: {chunk}\n\ndata: [DONE]\n\n"))
        };
        let listener = tokio::net::TcpListener::bind(address).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let router = Router::new().route("/v1/chat/completions", post(complete));
        let serving = tokio::spawn(async { axum::serve(listener, router).await.unwrap() });
        Self { port, requests, _serving: AbortOnDropHandle::new(serving) }
    }

    pub(crate) fn url(&self) -> String {
        format!("http://127.0.0.1:{}/v1", self.port)
    }

    /// `berth agent ARGS`, with this model and that service.
    pub(crate) fn agent(&self, service: &Service, args: &[&str]) -> Command {
        let mut command = service.command(&[&["agent"], args].concat());
        command.env("OPENAI_BASE_URL", self.url());
        command
    }

    pub(crate) fn requests(&self) -> Vec<Value> {
        self.requests.lock().unwrap().clone()
    }
}

/// The script is in the last prompt that is one.
fn from_prompt(request: &Value) -> Value {
    let messages = request["messages"].as_array().unwrap();
    let script_in = |message: &Value| {
        serde_json::from_str::<Vec<Value>>(message["content"].as_str()?)
            .ok()
            .filter(|_| message["role"] == "user")
    };
    let since = &messages[messages.iter().rposition(|message| script_in(message).is_some()).unwrap_or(0)..];
    let turns = since.iter().filter(|message| message["role"] == "assistant").count();
    let answer = || json!(results_in(&json!({ "messages": since }))).to_string().into();
    script_in(&since[0]).and_then(|script| script.get(turns).cloned()).unwrap_or_else(answer)
}

fn choice(turn: Value, earlier_calls: usize) -> Value {
    if turn.is_string() {
        return json!({ "index": 0, "delta": { "content": turn }, "finish_reason": "stop" });
    }
    let calls = if turn[0].is_string() { json!([turn]) } else { turn };
    let calls = calls.as_array().unwrap().iter().enumerate().map(|(index, call)| {
        let function = json!({ "name": call[0], "arguments": call[1].to_string() });
        json!({ "index": index, "id": format!("call_{}", earlier_calls + index), "type": "function", "function": function })
    });
    json!({ "index": 0, "delta": { "tool_calls": calls.collect::<Value>() }, "finish_reason": "tool_calls" })
}

pub(crate) fn results_in(request: &Value) -> Vec<&str> {
    let results = request["messages"].as_array().unwrap().iter().filter(|message| message["role"] == "tool");
    results.map(|message| message["content"].as_str().unwrap()).collect()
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
