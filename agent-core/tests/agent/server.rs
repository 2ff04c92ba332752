//! A scripted model server that records what it is sent.

use std::{
    collections::{HashMap, VecDeque},
    io,
    sync::{Arc, Mutex},
};

use agent_core::{
    Agent, AgentBuilder, ApiModel, ApiModelBuilder, Context, Event, Message, Model, ModelRequest, Reply,
    State, Status, ToolResult,
};
use axum::{
    Router,
    body::Body,
    extract::DefaultBodyLimit,
    http::{HeaderMap, Uri},
    response::Response,
    routing::post,
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinHandle};

/// Tells the server whose rules to apply, since several providers share a dialect.
const PROVIDER_HEADER: &str = "x-scripted-provider";

/// One response of a script.
#[derive(Clone)]
pub(crate) struct Scripted {
    status: u16,
    headers: Vec<(&'static str, String)>,
    pieces: Vec<Bytes>,
    ending: Ending,
}

#[derive(Clone, Copy)]
pub(crate) enum Ending {
    Clean,
    Cut,
    Stall,
    /// Repeats the last piece for ever.
    Flood,
}

impl Scripted {
    /// An event stream, written in these pieces.
    pub(crate) fn pieces(pieces: impl IntoIterator<Item = impl Into<Bytes>>) -> Self {
        let headers = vec![("content-type", "text/event-stream".into())];
        Self {
            status: 200,
            headers,
            pieces: pieces.into_iter().map(Into::into).collect(),
            ending: Ending::Clean,
        }
    }

    /// An event stream of these chunks, then `[DONE]`.
    pub(crate) fn chunks(chunks: impl IntoIterator<Item = Value>) -> Self {
        Self::pieces(chunks.into_iter().map(|chunk| event(&chunk)).chain(["data: [DONE]\n\n".into()]))
    }

    pub(crate) fn body(status: u16, content_type: &str, body: impl ToString) -> Self {
        Self {
            status,
            headers: vec![("content-type", content_type.into())],
            ..Self::pieces([body.to_string()])
        }
    }

    pub(crate) fn json(status: u16, body: Value) -> Self {
        Self::body(status, "application/json", body)
    }

    pub(crate) fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub(crate) fn then(self, ending: Ending) -> Self {
        Self { ending, ..self }
    }

    fn into_response(self) -> Response {
        let ending = match self.ending {
            Ending::Clean => stream::empty().boxed(),
            Ending::Cut => stream::iter([Err(io::Error::other("cut"))]).boxed(),
            Ending::Stall => stream::pending().boxed(),
            Ending::Flood => stream::repeat(self.pieces.last().unwrap().clone()).map(Ok).boxed(),
        };
        // Yielding makes the server flush, so each piece travels alone.
        let body = stream::iter(self.pieces).map(Ok).chain(ending).then(|piece| async {
            tokio::task::yield_now().await;
            piece
        });
        let response = Response::builder().status(self.status);
        let response =
            self.headers.into_iter().fold(response, |response, (name, value)| response.header(name, value));
        response.body(Body::from_stream(body)).unwrap()
    }
}

pub(crate) fn event(chunk: &Value) -> String {
    format!("data: {chunk}\n\n")
}

pub(crate) fn delta(delta: Value) -> Value {
    json!({"choices": [{"index": 0, "delta": delta, "finish_reason": null}]})
}

pub(crate) fn fragment(call: Value) -> Value {
    delta(json!({"tool_calls": [call]}))
}

pub(crate) fn finish(reason: &str) -> Value {
    json!({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]})
}

pub(crate) fn says(text: &str) -> Scripted {
    Scripted::chunks([delta(json!({"content": text})), finish("stop")])
}

/// A reply that makes these calls, with the ids `c0`, `c1` and so on.
pub(crate) fn calls(calls: &[(&str, Value)]) -> Scripted {
    let fragments = calls.iter().enumerate().map(|(index, (name, arguments))| {
        let function = json!({"name": name, "arguments": arguments.to_string()});
        fragment(json!({"index": index, "id": format!("c{index}"), "type": "function", "function": function}))
    });
    Scripted::chunks(fragments.chain([finish("tool_calls")]))
}

pub(crate) struct Server {
    pub(crate) url: String,
    received: Arc<Mutex<Vec<(HeaderMap, Value)>>>,
    /// The rules of its provider that requests have broken.
    broken_rules: Arc<Mutex<Vec<String>>>,
    pages: Arc<Mutex<HashMap<&'static str, Value>>>,
    task: JoinHandle<()>,
}

impl Server {
    pub(crate) async fn start(script: impl IntoIterator<Item = Scripted>) -> Self {
        let script = Mutex::new(script.into_iter().collect::<VecDeque<_>>());
        let ended = || Scripted::body(418, "text/plain", "the script has ended");
        Self::answering(move |_| script.lock().unwrap().pop_front().unwrap_or_else(ended)).await
    }

    pub(crate) async fn answering(script: impl Fn(&Value) -> Scripted + Send + Sync + 'static) -> Self {
        let script = Arc::new(script);
        let received = Arc::new(Mutex::new(Vec::new()));
        let record = received.clone();
        let broken_rules = Arc::<Mutex<Vec<String>>>::default();
        let broken = broken_rules.clone();
        let answer = move |uri: Uri, headers: HeaderMap, axum::Json(body): axum::Json<Value>| async move {
            let provider = match uri.path() {
                "/v1/responses" => "openai",
                "/v1/messages" => "anthropic",
                _ => headers.get(PROVIDER_HEADER).map_or("openai-chat", |name| name.to_str().unwrap()),
            };
            broken.lock().unwrap().extend(crate::rules::check(provider, &body).err());
            let response = script(&body).into_response();
            record.lock().unwrap().push((headers, body));
            response
        };
        let paths = ["/v1/chat/completions", "/v1/responses", "/v1/messages"];
        let router =
            paths.into_iter().fold(Router::new(), |router, path| router.route(path, post(answer.clone())));
        let pages = Arc::<Mutex<HashMap<&str, Value>>>::default();
        let known = pages.clone();
        let page = move |uri: Uri| async move {
            let page = known.lock().unwrap().get(uri.path()).cloned();
            page.map_or(Scripted::json(404, json!({})), |page| Scripted::json(200, page)).into_response()
        };
        let router = router.fallback(page).layer(DefaultBodyLimit::disable());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/v1", listener.local_addr().unwrap());
        Self {
            url,
            received,
            broken_rules,
            pages,
            task: tokio::spawn(async { axum::serve(listener, router).await.unwrap() }),
        }
    }

    /// Has it answer with `page` at `path`.
    pub(crate) fn tell(&self, path: &'static str, page: Value) {
        self.pages.lock().unwrap().insert(path, page);
    }

    pub(crate) fn model(&self) -> ApiModelBuilder {
        self.of("openai-chat")
    }

    pub(crate) fn of(&self, provider: &str) -> ApiModelBuilder {
        ApiModel::builder(format!("{provider}:scripted"))
            .base_url(&self.url)
            .header(PROVIDER_HEADER, provider)
    }

    pub(crate) fn agent(&self) -> AgentBuilder {
        Agent::builder(self.model().build().unwrap())
    }

    pub(crate) fn requests(&self) -> Vec<Value> {
        self.received.lock().unwrap().iter().map(|(_, body)| body.clone()).collect()
    }

    pub(crate) fn headers(&self, request: usize) -> HeaderMap {
        self.received.lock().unwrap()[request].0.clone()
    }

    pub(crate) fn messages(&self, request: usize) -> Vec<Value> {
        self.requests()[request]["messages"].as_array().unwrap().clone()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
        let broken = self.broken_rules.lock().unwrap();
        assert!(
            broken.is_empty() || std::thread::panicking(),
            "a real server would have refused: {broken:?}"
        );
    }
}

/// One model request, with the events that it gave.
pub(crate) async fn ask(model: ApiModelBuilder) -> (agent_core::Result<Reply>, Vec<Event>) {
    let (context, events) = recording();
    let reply = model.build().unwrap().reply(&ModelRequest::new(vec![Message::user("hi")]), &context).await;
    (reply, events.lock().unwrap().clone())
}

/// A context that cancels itself on the first event that `wanted` accepts.
pub(crate) fn cancel_on(wanted: impl Fn(&Event) -> bool + Send + Sync + 'static) -> Context {
    let context = Context::new();
    context.clone().on_event(move |event| {
        if wanted(&event) {
            context.cancel();
        }
    })
}

pub(crate) async fn run_to_end(agent: AgentBuilder, mut state: State) -> State {
    assert_eq!(agent.build().unwrap().run(&mut state, &Context::new()).await.unwrap(), Status::Finished);
    state
}

pub(crate) fn results(state: &State) -> Vec<ToolResult> {
    state.messages().iter().flat_map(Message::tool_results).cloned().collect()
}

pub(crate) fn result_texts(state: &State) -> Vec<String> {
    results(state).iter().map(ToolResult::text).collect()
}

pub(crate) fn through_json(state: &State) -> State {
    serde_json::from_str(&serde_json::to_string(state).unwrap()).unwrap()
}

#[track_caller]
pub(crate) fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

pub(crate) fn recording() -> (Context, Arc<Mutex<Vec<Event>>>) {
    let events = Arc::new(Mutex::new(Vec::new()));
    let record = events.clone();
    (Context::new().on_event(move |event| record.lock().unwrap().push(event)), events)
}

pub(crate) fn costing(tokens: u64, text: &str) -> Scripted {
    let usage = json!({"choices": [], "usage": {"prompt_tokens": tokens}});
    Scripted::chunks([delta(json!({"content": text})), finish("stop"), usage])
}

pub(crate) fn write(path: &str) -> (&'static str, Value) {
    ("write_file", json!({"file_path": path, "content": "x"}))
}

pub(crate) fn task(subagent: &str, description: &str) -> (&'static str, Value) {
    ("task", json!({"subagent_type": subagent, "description": description}))
}

/// The arguments of a test's tool.
#[derive(serde::Deserialize, schemars::JsonSchema)]
pub(crate) struct Text {
    pub(crate) text: String,
}

fn contents<'a>(request: &'a Value, role: &str) -> Vec<&'a str> {
    let messages = request["messages"].as_array().unwrap().iter().filter(|message| message["role"] == role);
    messages.map(|message| message["content"].as_str().unwrap_or_default()).collect()
}

pub(crate) fn prompt_of(request: &Value) -> &str {
    contents(request, "user")[0]
}

pub(crate) fn results_in(request: &Value) -> Vec<&str> {
    contents(request, "tool")
}

pub(crate) fn turns(request: &Value) -> usize {
    contents(request, "assistant").len()
}

pub(crate) fn tool_names(request: &Value) -> Vec<&str> {
    request["tools"]
        .as_array()
        .unwrap()
        .iter()
        .map(|tool| tool["function"]["name"].as_str().unwrap())
        .collect()
}
