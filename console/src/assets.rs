//! Serves the pages, which are embedded in the binary, with the headers that confine them.

use axum::{
    http::{HeaderValue, StatusCode, Uri, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};

macro_rules! embedded {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../web/", $name)))),*] };
}

const FILES: &[(&str, &str)] = embedded![
    "index.html",
    "style.css",
    "icon.svg",
    "api.js",
    "app.js",
    "approvals.js",
    "arguments.js",
    "audit.js",
    "composer.js",
    "conversation.js",
    "dom.js",
    "files.js",
    "format.js",
    "labels.js",
    "markdown.js",
    "named-files.js",
    "processes.js",
    "sandboxes.js",
    "snapshots.js",
    "spending.js",
    "terminal.js",
    "threads.js",
    "usage.js"
];

/// Trusted Types with no policy make every assignment of markup from a string fail.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(&str, &str); 6] = [
    ("content-security-policy", POLICY),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
];

pub(crate) async fn asset(uri: Uri) -> Response {
    let wanted = if uri.path() == "/" { "index.html" } else { uri.path().trim_start_matches('/') };
    let Some((name, content)) = FILES.iter().find(|(name, _)| *name == wanted) else {
        return (StatusCode::NOT_FOUND, "There is no such page.\n").into_response();
    };
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    ([(CONTENT_TYPE, kind)], *content).into_response()
}

pub(crate) async fn protect(mut response: Response) -> Response {
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
