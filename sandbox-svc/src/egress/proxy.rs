//! The HTTP proxy, for one connection from a sandbox.
//!
//! A `CONNECT` is joined to its destination unread, unless a secret is bound to that destination: then
//! the proxy ends the TLS itself, and passes each request on over TLS that it has verified. A `CONNECT`
//! to port 80 is read too, so that its `Host` cannot name another site on the same server.
//!
//! A connection of a program that knows no proxy is treated as a `CONNECT` to the destination that the guest names.

use std::{sync::Arc, time::Duration};

use berth_proto::guest;
use futures_util::{FutureExt, future::BoxFuture};
use http::{
    HeaderValue, Method, Request, Response, StatusCode,
    header::{CONNECTION, HOST},
};
use hyper_util::rt::TokioIo;
use rustls::server::Acceptor;
use tokio::{
    io::AsyncWriteExt,
    sync::{Mutex, OwnedSemaphorePermit},
    time::timeout,
};
use tokio_rustls::LazyConfigAcceptor;
use tokio_util::sync::CancellationToken;

use super::{
    gateway::{Gateway, ProxyError},
    inject::inject,
    relay::{self, Body, Peer, spawn_in},
    splice::{DENIED_ALERT, SpliceError, check_name, splice},
};
use crate::{RequestBody, domain::Destination, link::Tunnel, runtime::Stream};

const HANDSHAKE_WAIT: Duration = Duration::from_secs(30);

/// Counts one open connection of a sandbox until it is dropped.
pub(super) enum ConnectionPermit {
    /// The connection is within the sandbox's cap, and is served.
    UnderCap { _permit: OwnedSemaphorePermit },
    /// The connection was accepted only so that its request can be refused with a reason.
    OverCap { _permit: OwnedSemaphorePermit },
}

/// One connection from a sandbox. Each of its tasks holds this, so the permit is returned only when all
/// have ended.
struct ProxyConnection {
    gateway: Arc<Gateway>,
    /// Whether the program knows nothing of the proxy.
    is_direct: bool,
    permit: Arc<ConnectionPermit>,
    scope: CancellationToken,
    /// The connection to a server that the last request used.
    peer: Mutex<Option<(Route, Peer)>>,
}

#[derive(Clone, PartialEq)]
struct Route {
    destination: Destination,
    tls: bool,
}

/// A destination that has been reached for a `CONNECT`.
struct Reached {
    route: Route,
    /// The connection to the server, unless the proxy is to read the requests and pass them on.
    server: Option<Box<dyn Stream>>,
}

pub(super) fn spawn(
    gateway: Arc<Gateway>,
    tunnel: Tunnel,
    destination: Option<guest::Destination>,
    permit: ConnectionPermit,
    scope: CancellationToken,
) {
    let is_direct = destination.is_some();
    let connection = Arc::new(ProxyConnection {
        gateway,
        is_direct,
        permit: Arc::new(permit),
        scope: scope.clone(),
        peer: Mutex::default(),
    });
    match destination {
        Some(destination) => spawn_in(&scope, connection.serve_direct(tunnel, destination)),
        None => {
            let stream = tunnel.into_stream(scope.clone(), connection.permit.clone());
            spawn_in(&scope, relay::serve(stream, move |request| connection.clone().answer(request, None)));
        }
    }
}

impl ProxyConnection {
    async fn serve_direct(self: Arc<Self>, mut tunnel: Tunnel, named: guest::Destination) -> Option<()> {
        if named.port == 0 {
            self.gateway.answer_lookup(&named.host, tunnel).await;
            return None;
        }
        let destination = Destination::new(&named.host, named.port.try_into().ok()?)?;
        let reached = match *self.permit {
            ConnectionPermit::UnderCap { .. } => self.reach(destination).await,
            ConnectionPermit::OverCap { .. } => Err(self.refuse_over_cap(&destination).await),
        };
        match reached {
            Ok(reached) => {
                tunnel.admit().await;
                self.carry(tunnel.into_stream(self.scope.clone(), self.permit.clone()), reached).await;
            }
            Err(error) if error.status == StatusCode::BAD_GATEWAY => self.gateway.tell_guest(&error).await,
            Err(_) => {}
        }
        None
    }

    async fn refuse_over_cap(&self, destination: &Destination) -> ProxyError {
        let why = format!("this sandbox has {} connections open already", self.gateway.connections);
        self.gateway.block(StatusCode::TOO_MANY_REQUESTS, &destination.to_string(), &why).await
    }

    /// Answers one request. `inside` is the route of the `CONNECT` that the request came in, if it did.
    fn answer(
        self: Arc<Self>,
        request: Request<RequestBody>,
        inside: Option<Route>,
    ) -> BoxFuture<'static, Response<Body>> {
        async move {
            let answered = match (inside.or_else(|| route(&request)), &*self.permit) {
                (None, _) => Err(ProxyError {
                    status: StatusCode::BAD_REQUEST,
                    message: "This is Berth's proxy; it takes CONNECT and whole http or https URLs.".into(),
                }),
                (Some(route), ConnectionPermit::OverCap { .. }) => {
                    Err(self.refuse_over_cap(&route.destination).await)
                }
                (Some(route), ConnectionPermit::UnderCap { .. }) if request.method() == Method::CONNECT => {
                    self.clone().connect(request, route.destination).await
                }
                (Some(route), ConnectionPermit::UnderCap { .. }) => self.forward(request, route).await,
            };
            let error = match answered {
                Ok(response) => return response,
                Err(error) => error,
            };
            if error.status == StatusCode::BAD_GATEWAY {
                self.gateway.tell_guest(&error).await;
            }
            let mut response = relay::text(error.status, &error.message);
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            response
        }
        .boxed()
    }

    async fn connect(
        self: Arc<Self>,
        request: Request<RequestBody>,
        destination: Destination,
    ) -> Result<Response<Body>, ProxyError> {
        let reached = self.reach(destination).await?;
        spawn_in(&self.scope.clone(), async move {
            if let Ok(client) = hyper::upgrade::on(request).await {
                self.carry(TokioIo::new(client), reached).await;
            }
        });
        Ok(Response::new(Body::default()))
    }

    async fn reach(&self, destination: Destination) -> Result<Reached, ProxyError> {
        let Gateway { egress, owner, .. } = &*self.gateway;
        let has_secrets =
            !egress.secrets.bound_to(&destination, owner).is_empty() && self.gateway.admits(&destination);
        let route = Route { destination, tls: has_secrets };
        if has_secrets || route.destination.port == 80 {
            // The server is connected to before the answer, so that a bad certificate is reported as an
            // error of the CONNECT.
            *self.peer.lock().await = Some((route.clone(), self.new_peer(&route).await?));
            return Ok(Reached { route, server: None });
        }
        let server = self.gateway.open(&route.destination, !self.is_direct, &self.scope).await?;
        Ok(Reached { route, server: Some(server) })
    }

    async fn carry(self: &Arc<Self>, client: impl Stream + 'static, Reached { route, server }: Reached) {
        let destination = route.destination.clone();
        let carried = match server {
            Some(server) => splice(client, server, Some(&destination)).await,
            None if route.tls => self.intercept(client, route).await,
            None => return self.serve_inside(client, route).await,
        };
        if let Err(SpliceError::OtherName(name)) = carried {
            let why = name.map_or("its TLS handshake cannot be read".into(), |name| {
                format!("its TLS handshake asks for {name}")
            });
            self.gateway.block(StatusCode::FORBIDDEN, &destination.to_string(), &why).await;
        }
    }

    async fn intercept(
        self: &Arc<Self>,
        client: impl Stream + 'static,
        route: Route,
    ) -> Result<(), SpliceError> {
        let destination = &route.destination;
        let handshake = async {
            let mut start = LazyConfigAcceptor::new(Acceptor::default(), client)
                .await
                .map_err(|_| SpliceError::OtherName(None))?;
            if let Err(error) = check_name(start.client_hello().server_name(), &destination.host) {
                let _ = start.io.write_all(&DENIED_ALERT).await;
                return Err(error);
            }
            let config =
                self.gateway.egress.keys.impersonate(&destination.host).map_err(|_| SpliceError::Io)?;
            Ok(start.into_stream(config).await?)
        };
        let stream = timeout(HANDSHAKE_WAIT, handshake).await.map_err(|_| SpliceError::Io)??;
        self.serve_inside(stream, route).await;
        Ok(())
    }

    async fn serve_inside(self: &Arc<Self>, stream: impl Stream + 'static, route: Route) {
        let connection = self.clone();
        relay::serve(stream, move |request| connection.clone().answer(request, Some(route.clone()))).await;
    }

    async fn forward(
        &self,
        mut request: Request<RequestBody>,
        route: Route,
    ) -> Result<Response<Body>, ProxyError> {
        let mut last_peer = self.peer.lock().await;
        let destination = &route.destination;
        let mut peer = last_peer
            .take()
            .filter(|(last, _)| *last == route && self.gateway.admits(destination))
            .map(|(_, peer)| peer);
        if let Some(old) = &mut peer
            && !old.is_usable().await
        {
            peer = None;
        }
        let mut peer = match peer {
            Some(peer) => peer,
            None => self.new_peer(&route).await?,
        };
        // The sandbox's own `Host` header is never passed on: on a shared server it could name a site
        // that is not allowed.
        let authority = destination.to_string();
        let host = authority.strip_suffix(if route.tls { ":443" } else { ":80" }).unwrap_or(&authority);
        let host =
            host.parse::<HeaderValue>().map_err(|cause| ProxyError::unreachable(destination, cause))?;
        request.headers_mut().insert(HOST, host);
        let may_have_secrets = route.tls && self.gateway.admits(destination);
        let secrets = if may_have_secrets {
            self.gateway.egress.secrets.bound_to(destination, &self.gateway.owner)
        } else {
            Vec::new()
        };
        let redactor = inject(request.headers_mut(), &secrets);
        let response =
            peer.send(request).await.map_err(|cause| ProxyError::unreachable(destination, cause))?;
        let unsearchable = || {
            ProxyError::unreachable(
                destination,
                "it compressed its reply, which must be searched for secrets",
            )
        };
        let response = redactor.redact_response(response).ok_or_else(unsearchable)?;
        *last_peer = Some((route, peer));
        Ok(response)
    }

    async fn new_peer(&self, Route { destination, tls }: &Route) -> Result<Peer, ProxyError> {
        let mut stream = self.gateway.open(destination, !self.is_direct, &self.scope).await?;
        if *tls {
            let secured = self.gateway.egress.dialler.secure(&destination.host, stream).await;
            stream = Box::new(secured.map_err(|cause| ProxyError::unreachable(destination, cause))?);
        }
        Peer::new(stream, self.scope.clone())
            .await
            .map_err(|cause| ProxyError::unreachable(destination, cause))
    }
}

fn route(request: &Request<RequestBody>) -> Option<Route> {
    let uri = request.uri();
    let tls = match uri.scheme_str() {
        Some("https") => true,
        Some("http") => false,
        None if request.method() == Method::CONNECT => true,
        _ => return None,
    };
    let host_and_port = uri.authority()?.as_str().rsplit('@').next()?;
    let default_port = if tls { 443 } else { 80 };
    let destination = Destination::parse(host_and_port, default_port)?;
    Some(Route { destination, tls })
}

#[cfg(test)]
mod tests {
    use std::io;

    use bytes::Bytes;
    use http::Uri;
    use tokio_util::io::StreamReader;

    use super::*;

    /// The target of the first request in `pieces`, and where it would go. No connection is made.
    async fn first_route(pieces: Vec<&[u8]>) -> Option<(Uri, Route)> {
        let pieces: Vec<io::Result<_>> = pieces.into_iter().map(Bytes::copy_from_slice).map(Ok).collect();
        let stream =
            tokio::io::join(StreamReader::new(futures_util::stream::iter(pieces)), tokio::io::sink());
        let first = std::sync::OnceLock::new();
        relay::serve(stream, |request| {
            first.get_or_init(|| route(&request).map(|route| (request.uri().clone(), route)));
            async { relay::text(StatusCode::FORBIDDEN, "no") }
        })
        .await;
        first.into_inner().flatten()
    }

    #[test]
    fn fuzz_proxy_requests() {
        let targets = [
            ("CONNECT", "a.test:443"),
            ("CONNECT", "[2001:db8::1]:22"),
            ("GET", "http://a.test/path?b.test"),
            ("POST", "https://b.test:pass@A.test.:8443/"),
            ("GET", "http://0xc0.0.2.1:80"),
        ];
        let words = [
            "@",
            "b.test",
            ":",
            "/",
            "\\",
            "#",
            "?",
            "[",
            "]",
            "%",
            ".",
            "+",
            " ",
            "\r\n",
            "Host: b.test\r\n",
        ];
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        berth_fuzz::run(2000, |rng| {
            let (method, target) = rng.pick(&targets);
            let target = rng.mutate_text(target, &words);
            let mut bytes =
                format!("{method} {target} HTTP/1.1\r\nHost: b.test\r\nContent-Length: 2\r\n\r\nab")
                    .into_bytes();
            if rng.one_in(3) {
                bytes = rng.mutate(&bytes, &words);
            }
            let whole = runtime.block_on(first_route(vec![&bytes]));
            assert!(runtime.block_on(first_route(rng.pieces(&bytes))) == whole, "{}", bytes.escape_ascii());
            let Some((uri, Route { destination, tls })) = whole else { return false };
            HeaderValue::try_from(destination.to_string()).unwrap();
            // Whoever checked the URL with another parser must have seen the same destination.
            let text = if uri.scheme().is_some() { uri.to_string() } else { format!("https://{uri}") };
            if let Ok(url) = url::Url::parse(&text) {
                let expected =
                    Destination::new(url.host_str().unwrap(), url.port_or_known_default().unwrap());
                assert_eq!((Some(destination), tls), (expected, url.scheme() == "https"), "{text}");
            }
            true
        });
    }
}
