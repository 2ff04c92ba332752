//! Every route, with the credential that it needs. No handler can be reached except through this table.

use berth_proto::v1::Reason;
use futures_util::{FutureExt, future::BoxFuture};
use http::Method;

use super::{
    Result,
    access::Credential,
    errors::Surface,
    exchange::{Exchange, Reply},
    files, filesystem, interpreter, listing, network, processes, sandboxes, snapshots,
};
use crate::{RequestBody, domain::CallError};

pub(super) struct Route {
    /// The method, or `*` for any.
    method: &'static str,
    /// The path, in which `{id}` stands for one part and a final `*` for any further ones.
    path: &'static str,
    /// The name of the route in the metrics.
    pub(super) name: &'static str,
    pub(super) credential: Credential,
    pub(super) surface: Surface,
    pub(super) handler: fn(Exchange, RequestBody) -> BoxFuture<'static, Result<Reply>>,
}

macro_rules! routes {
    ($($method:literal $path:literal, $credential:ident, $surface:ident, $handler:path;)*) => {
        &[$(Route {
            method: $method,
            path: $path,
            name: concat!("e2b ", $method, " ", $path),
            credential: Credential::$credential,
            surface: Surface::$surface,
            handler: |exchange, body| $handler(exchange, body).boxed(),
        }),*]
    };
}

static ROUTES: &[Route] = routes! {
    "POST" "/sandboxes", ApiKey, Control, sandboxes::create;
    "POST" "/v2/sandboxes", ApiKey, Control, sandboxes::create;
    "POST" "/sandboxes/{id}/connect", ApiKey, Control, sandboxes::connect;
    "POST" "/v2/sandboxes/{id}/connect", ApiKey, Control, sandboxes::connect;
    "GET" "/v2/sandboxes", ApiKey, Control, listing::list;
    "GET" "/sandboxes/{id}", ApiKey, Control, listing::get;
    "GET" "/sandboxes/{id}/metrics", ApiKey, Control, listing::metrics;
    "POST" "/sandboxes/{id}/timeout", ApiKey, Control, sandboxes::set_timeout;
    "PUT" "/sandboxes/{id}/paused-retention", ApiKey, Control, sandboxes::set_retention;
    "PUT" "/sandboxes/{id}/network", ApiKey, Control, network::update;
    "POST" "/sandboxes/{id}/fork", ApiKey, Control, sandboxes::fork;
    "POST" "/sandboxes/{id}/snapshots", ApiKey, Control, snapshots::create;
    "GET" "/snapshots", ApiKey, Control, snapshots::list;
    "DELETE" "/templates/{id}", ApiKey, Control, snapshots::delete;
    "POST" "/sandboxes/{id}/pause", ApiKey, Control, sandboxes::pause;
    "DELETE" "/sandboxes/{id}", ApiKey, Control, sandboxes::kill;
    "*" "/templates/*", ApiKey, Control, refuse_template_builds;
    "*" "/v2/templates/*", ApiKey, Control, refuse_template_builds;
    "*" "/v3/templates/*", ApiKey, Control, refuse_template_builds;
    "*" "/volumes/*", ApiKey, Control, refuse_volumes;
    "*" "/secrets/*", ApiKey, Control, refuse_secrets;

    "GET" "/health", AccessToken, Envd, files::health;
    "GET" "/files", AccessTokenOrSignature, Envd, files::download;
    "POST" "/files", AccessTokenOrSignature, Envd, files::upload;
    "POST" "/process.Process/Start", AccessToken, Stream, processes::start;
    "POST" "/process.Process/Connect", AccessToken, Stream, processes::connect;
    "POST" "/process.Process/List", AccessToken, Rpc, processes::list;
    "POST" "/process.Process/SendInput", AccessToken, Rpc, processes::send_input;
    "POST" "/process.Process/StreamInput", AccessToken, Stream, processes::stream_input;
    "POST" "/process.Process/CloseStdin", AccessToken, Rpc, processes::close_stdin;
    "POST" "/process.Process/Update", AccessToken, Rpc, processes::update;
    "POST" "/process.Process/SendSignal", AccessToken, Rpc, processes::send_signal;
    "POST" "/filesystem.Filesystem/Stat", AccessToken, Rpc, filesystem::stat;
    "POST" "/filesystem.Filesystem/ListDir", AccessToken, Rpc, filesystem::list;
    "POST" "/filesystem.Filesystem/MakeDir", AccessToken, Rpc, filesystem::make_directory;
    "POST" "/filesystem.Filesystem/Move", AccessToken, Rpc, filesystem::move_entry;
    "POST" "/filesystem.Filesystem/Remove", AccessToken, Rpc, filesystem::remove;
    "POST" "/filesystem.Filesystem/WatchDir", AccessToken, Stream, filesystem::watch;
    "POST" "/filesystem.Filesystem/CreateWatcher", AccessToken, Rpc, filesystem::create_watcher;
    "POST" "/filesystem.Filesystem/GetWatcherEvents", AccessToken, Rpc, filesystem::watcher_events;
    "POST" "/filesystem.Filesystem/RemoveWatcher", AccessToken, Rpc, filesystem::remove_watcher;

    "POST" "/execute", AccessToken, Envd, interpreter::execute;
    "POST" "/contexts", EitherToken, Envd, interpreter::create_context;
    "GET" "/contexts", EitherToken, Envd, interpreter::list_contexts;
    "POST" "/contexts/{id}/restart", EitherToken, Envd, interpreter::restart_context;
    "DELETE" "/contexts/{id}", EitherToken, Envd, interpreter::delete_context;
};

/// Lists the method and the path of each route that E2B's SDKs can call.
pub fn e2b_routes() -> Vec<(&'static str, &'static str)> {
    ROUTES.iter().map(|route| (route.method, route.path)).collect()
}

/// Returns the first route that matches, and the part of the path that stands where it has `{id}`.
pub(super) fn find(method: &Method, path: &str) -> Option<(&'static Route, String)> {
    let mut of_method = ROUTES.iter().filter(|route| route.method == "*" || route.method == method.as_str());
    of_method.find_map(|route| Some((route, parameter_of(route.path, path)?)))
}

fn parameter_of(pattern: &str, path: &str) -> Option<String> {
    let mut parts = path.split('/');
    let mut parameter = "";
    for wanted in pattern.split('/') {
        match (wanted, parts.next()) {
            ("*", _) => return Some(String::new()),
            ("{id}", Some(part)) if !part.is_empty() => parameter = part,
            (_, part) if part == Some(wanted) => {}
            _ => return None,
        }
    }
    parts.next().is_none().then(|| percent_encoding::percent_decode_str(parameter).decode_utf8_lossy().into())
}

pub(super) const VOLUMES: &str =
    "Berth has no E2B volumes; give the template `mounts`, or pause a sandbox to keep its files";

pub(super) fn unsupported(message: impl Into<String>) -> CallError {
    CallError::new(Reason::Unsupported, message)
}

async fn refuse_template_builds(_: Exchange, _: RequestBody) -> Result<Reply> {
    Err(unsupported(
        "Berth does not build templates; build an image with Docker, and name it in `[templates.NAME]` of the service's config",
    ))
}

async fn refuse_volumes(_: Exchange, _: RequestBody) -> Result<Reply> {
    Err(unsupported(VOLUMES))
}

async fn refuse_secrets(_: Exchange, _: RequestBody) -> Result<Reply> {
    Err(unsupported("Berth has secrets of its own; use `berth secret set`"))
}
