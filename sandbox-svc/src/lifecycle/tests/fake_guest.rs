//! A guest that answers only what the lifecycle asks, over a real HTTP/2 connection in memory.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::SystemTime,
};

use berth_proto::{
    guest::{HelloRequest, HelloResponse, LookResponse, Owner},
    sandbox::capability,
};
use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::io::DuplexStream;
use tokio_util::sync::CancellationToken;

use crate::{budget::PREFIX_BYTES, clock, lock};

/// What a guest keeps on its disk, and what it is doing.
pub(super) struct Guest {
    pub(super) owner: Option<Owner>,
    /// When its last command ended, or will end.
    pub(super) busy_until: SystemTime,
    /// The methods that have been called, in order.
    pub(super) calls: Vec<String>,
}

impl Guest {
    pub(super) fn new() -> Self {
        Self { owner: None, busy_until: clock::now(), calls: Vec::new() }
    }

    fn answer(&mut self, method: &str, request: &[u8]) -> Vec<u8> {
        self.calls.push(method.into());
        match method {
            "Hello" => {
                let hello = HelloRequest::decode(&request[PREFIX_BYTES..]).unwrap();
                self.owner = hello.owner.or(self.owner.take());
                let capabilities = [capability::PROCESSES, capability::WATCH, capability::SNAPSHOTS];
                let capabilities = capabilities.map(String::from).into();
                HelloResponse {
                    capabilities,
                    owner: self.owner.clone(),
                    pristine: self.owner.is_none(),
                    ..Default::default()
                }
                .encode_to_vec()
            }
            "Look" => {
                let idle_for = clock::now().duration_since(self.busy_until).unwrap_or_default();
                LookResponse { idle_for: idle_for.try_into().ok(), ..Default::default() }.encode_to_vec()
            }
            "Seal" | "Inherit" | "Recall" | "Fill" => Vec::new(),
            other => panic!("the fake guest has no method {other}"),
        }
    }
}

/// Opens a connection to the guest, which lasts until `stopped` is cancelled.
pub(super) fn connect(guest: Arc<Mutex<Guest>>, stopped: CancellationToken) -> DuplexStream {
    let (service_end, guest_end) = tokio::io::duplex(1 << 16);
    let handler = service_fn(move |request: Request<Incoming>| {
        let guest = guest.clone();
        async move {
            let method = request.uri().path().rsplit('/').next().unwrap().to_owned();
            let body = request.into_body().collect().await?.to_bytes();
            let reply = lock(&guest).answer(&method, &body);
            Ok::<_, hyper::Error>(Response::new(StreamBody::new(stream::iter(grpc_frames(&reply)))))
        }
    });
    let connection =
        http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(guest_end), handler);
    tokio::spawn(stopped.run_until_cancelled_owned(connection));
    service_end
}

fn grpc_frames(message: &[u8]) -> [Result<Frame<Bytes>, Infallible>; 2] {
    let length = u32::try_from(message.len()).unwrap();
    let data = [&[0][..], &length.to_be_bytes(), message].concat();
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", HeaderValue::from(0));
    [Ok(Frame::data(data.into())), Ok(Frame::trailers(trailers))]
}
