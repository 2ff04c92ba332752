//! Tells an MCP server who is calling. None of it comes from the model, which writes only a call's arguments.

use std::{
    collections::HashMap,
    fmt::Write,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use futures_util::stream::BoxStream;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use reqwest::header::{HeaderName, HeaderValue};
use rmcp::{
    model::{ClientJsonRpcMessage, ClientRequest, MetaObject, RequestMetaObject},
    transport::streamable_http_client::{
        SseError, StreamableHttpClient, StreamableHttpError, StreamableHttpPostResponse,
        StreamableHttpResponseLimits,
    },
};
use rmcp_sse_stream::Sse;
use serde_json::{Map, Value, json};

use super::McpServer;
use crate::{CallerContext, Context, Invocation, User, host::OpenCall};

const PREFIX: &str = "berth/";
/// A name keeps its ordinary characters in a header. Servers strip spaces from the ends of a value, so that two
/// users would otherwise look alike.
const ENCODED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

type Headers = HashMap<HeaderName, HeaderValue>;
type HttpResult<T> = Result<T, StreamableHttpError<reqwest::Error>>;

pub(super) fn meta(server: &McpServer, invocation: &Invocation, context: &Context) -> RequestMetaObject {
    let mut fields = Map::new();
    let mut add = |name: &str, value: Value| fields.insert(format!("{PREFIX}{name}"), value);
    add("call", json!(invocation.execution_id));
    if !server.is_anonymous {
        if let Some(user) = context.get::<User>() {
            add("tenant", json!(user.tenant));
            add("tenant-id", json!(user.tenant_id));
            add("user", json!(user.name));
        }
        if let Some(thread) = context.host().map(|host| host.public_thread_id()).or(context.thread_id()) {
            add("thread", json!(thread));
        }
        let given = context.get::<CallerContext>().cloned().unwrap_or_default();
        add("context", given.application.into());
        add("user-context", given.user.into());
    }
    if let Some(call) = context.get::<OpenCall>().filter(|_| server.may_fetch_files) {
        add("files", json!({"url": call.files_url, "token": call.files_token}));
    }
    RequestMetaObject(MetaObject(fields))
}

/// Gives `berth/user` as the header `berth-user`, and so on.
fn headers_of(meta: &Map<String, Value>) -> Headers {
    let header = |(name, value): (&String, &Value)| {
        let name = HeaderName::try_from(format!("berth-{}", name.strip_prefix(PREFIX)?)).ok()?;
        let text = match value {
            Value::String(text) => utf8_percent_encode(text, ENCODED).to_string(),
            object => ascii_json(object),
        };
        Some((name, HeaderValue::try_from(text).ok()?))
    };
    // Gateways log headers, so the token for files stays in the body.
    meta.iter().filter(|(name, _)| *name != "berth/files").filter_map(header).collect()
}

/// Writes JSON with an escape for each character that a header cannot hold.
fn ascii_json(value: &Value) -> String {
    let mut json = String::new();
    for unit in value.to_string().encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ b' '..=b'~') => json.push(byte.into()),
            _ => drop(write!(json, "\\u{unit:04x}")),
        }
    }
    json
}

/// The MCP library's own client has the same headers for a whole session, and these differ with each call.
#[derive(Clone)]
pub(super) struct HttpClient {
    pub(super) client: reqwest::Client,
    pub(super) has_identity_headers: bool,
    /// Counts the sessions that were begun. The library begins a new one by itself if the server has lost the last.
    pub(super) sessions: Arc<AtomicU32>,
}

impl HttpClient {
    fn prepare(&self, mut headers: Headers, message: &ClientJsonRpcMessage) -> Headers {
        if let ClientJsonRpcMessage::Request(sent) = message
            && matches!(sent.request, ClientRequest::InitializeRequest(_))
        {
            self.sessions.fetch_add(1, Ordering::Relaxed);
        }
        if self.has_identity_headers
            && let Some(meta) = json!(message)["params"]["_meta"].as_object()
        {
            headers.extend(headers_of(meta));
        }
        headers
    }
}

impl StreamableHttpClient for HttpClient {
    type Error = reqwest::Error;

    async fn post_message(
        &self,
        uri: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        auth: Option<String>,
        headers: Headers,
    ) -> HttpResult<StreamableHttpPostResponse> {
        let headers = self.prepare(headers, &message);
        self.client.post_message(uri, message, session, auth, headers).await
    }

    async fn post_message_with_response_limits(
        &self,
        uri: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        auth: Option<String>,
        headers: Headers,
        limits: StreamableHttpResponseLimits,
    ) -> HttpResult<StreamableHttpPostResponse> {
        let headers = self.prepare(headers, &message);
        self.client.post_message_with_response_limits(uri, message, session, auth, headers, limits).await
    }

    async fn delete_session(
        &self,
        uri: Arc<str>,
        session: Arc<str>,
        auth: Option<String>,
        headers: Headers,
    ) -> HttpResult<()> {
        self.client.delete_session(uri, session, auth, headers).await
    }

    async fn get_stream(
        &self,
        uri: Arc<str>,
        session: Option<Arc<str>>,
        last_event: Option<String>,
        auth: Option<String>,
        headers: Headers,
    ) -> HttpResult<BoxStream<'static, Result<Sse, SseError>>> {
        self.client.get_stream(uri, session, last_event, auth, headers).await
    }

    async fn get_stream_with_max_sse_event_size(
        &self,
        uri: Arc<str>,
        session: Option<Arc<str>>,
        last_event: Option<String>,
        auth: Option<String>,
        headers: Headers,
        most_bytes: usize,
    ) -> HttpResult<BoxStream<'static, Result<Sse, SseError>>> {
        self.client
            .get_stream_with_max_sse_event_size(uri, session, last_event, auth, headers, most_bytes)
            .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_and_any_context_survive_a_header() {
        let context = json!({"note": "é😀\r\nx: y\u{7f}"});
        let meta = json!({"berth/user": " a%é\r\n@b", "berth/context": context, "progressToken": 1});
        let headers = headers_of(meta.as_object().unwrap());
        let text = |name| headers[&HeaderName::from_static(name)].to_str().unwrap();
        assert_eq!(text("berth-user"), "%20a%25%C3%A9%0D%0A@b");
        assert_eq!(serde_json::from_str::<Value>(text("berth-context")).unwrap(), context);
        assert_eq!(headers.len(), 2);
    }
}
