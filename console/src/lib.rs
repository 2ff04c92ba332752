//! Berth's web console: static pages, and a gateway from JSON to the public APIs.
//!
//! It has no rights of its own. Each call carries the token that its session signed in with, so
//! the services decide all that a person may see and do. This crate is internal to `berth`.

mod assets;
mod failure;
mod files;
mod gateway;
mod render;
mod session;
mod terminal;

use std::{io, sync::Arc};

use axum::{
    Router,
    body::Body,
    extract::{DefaultBodyLimit, Request},
    middleware::{map_request, map_response},
    routing::{get, post},
    serve::ListenerExt,
};
use berth_client::Client;
use berth_common::drain_on_drop;
use tokio::net::TcpListener;

/// This holds a prompt's largest attachments in Base64.
const REQUEST_BYTES: usize = 48 << 20;

/// The console's server.
pub struct Console {
    sandboxes: Client,
    agents: Client,
    sessions: session::Sessions,
    terminals: terminal::Terminals,
}

impl Console {
    /// Makes a console. The clients give only the addresses of the two services, and their tokens are never
    /// used.
    pub fn new(sandboxes: Client, agents: Client) -> Self {
        Self {
            sandboxes,
            agents,
            sessions: session::Sessions::default(),
            terminals: terminal::Terminals::default(),
        }
    }

    /// Serves until it is dropped.
    pub async fn serve(self, listener: TcpListener) -> io::Result<()> {
        let routes = Router::new()
            .route("/session", post(session::sign_in).delete(session::sign_out))
            .route("/api/{method}", post(gateway::call).layer(DefaultBodyLimit::max(REQUEST_BYTES)))
            .route("/markdown", post(render::markdown))
            .route("/diff", post(render::diff))
            .route("/terminal", post(terminal::open))
            .route("/terminal/size", post(terminal::resize))
            .route("/file", get(files::download).put(files::upload))
            .fallback(get(assets::asset))
            .layer(map_response(assets::protect))
            .layer(map_request(async |request: Request| drain_on_drop(request).map(Body::new)))
            .with_state(Arc::new(self));
        axum::serve(listener.tap_io(|socket| drop(socket.set_nodelay(true))), routes).await
    }
}
