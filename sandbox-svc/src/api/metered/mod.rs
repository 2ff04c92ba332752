//! Charges each call to the [budget](crate::budget), before any of its messages is buffered.

mod entries;
mod reply;
mod request;

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use berth_proto::limits::CHUNK_BYTES;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use tonic::{Status, body::Body, codegen::Service, server::NamedService};
use tower::ServiceExt;

use self::request::Incoming;
use crate::{
    budget::{
        Account, Budget, LimitReached, Meter, PREFIX_BYTES, Pool, SMALL_BYTES, WINDOW_BYTES, WORK_TIMEOUT,
    },
    service::Caller,
    snapshots::BUFFER_BYTES,
    storage::BATCH_BYTES,
    transport::{self, Connection},
};

/// A download holds the window of the guest's stream, and a chunk at each step on its way out.
const DOWNLOAD_BYTES: usize = WINDOW_BYTES + 4 * CHUNK_BYTES;
/// An upload holds the window of the caller's stream, and a message at each step on its way in.
const UPLOAD_BYTES: usize = WINDOW_BYTES + request::MESSAGES_UNDER_WAY * request::USUAL_MESSAGE_BYTES;

/// How data flows in a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flow {
    /// One request and one reply.
    Unary,
    /// One request and one reply, with files passing through the service in between.
    Copy,
    Upload,
    Download,
    /// A stream of replies that may be idle for long.
    Watch,
    /// A stream in each direction, either of which may be idle for long.
    Duplex,
}

impl Flow {
    fn of(method: &str) -> Self {
        match method {
            "CreateSnapshot" | "Restore" | "Fork" => Self::Copy,
            "Upload" | "UploadTree" | "ImportSnapshot" => Self::Upload,
            "Download" | "DownloadTree" | "ExportSnapshot" | "ExportDatabase" | "ExportFiles" => {
                Self::Download
            }
            "Attach" | "PullImage" | "WatchEvents" | "Watch" => Self::Watch,
            "Forward" | "ServerReflectionInfo" => Self::Duplex,
            _ => Self::Unary,
        }
    }

    fn streams_in(self) -> bool {
        matches!(self, Self::Upload | Self::Duplex)
    }

    fn streams_out(self) -> bool {
        matches!(self, Self::Download | Self::Watch | Self::Duplex)
    }
}

#[derive(Clone)]
pub(super) struct Budgeted<S> {
    pub(super) service: S,
    pub(super) budget: Arc<Budget>,
    /// The size limit of one message. The service refuses a larger one by its announced length alone.
    pub(super) message_bytes: usize,
}

impl<S: NamedService> NamedService for Budgeted<S> {
    const NAME: &'static str = S::NAME;
}

impl<S> Service<Request<Body>> for Budgeted<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send>,
    S: Clone + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let this = self.clone();
        Box::pin(async move { Ok(this.answer(request).await.unwrap_or_else(Status::into_http)) })
    }
}

impl<S> Budgeted<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send> + Send,
{
    async fn answer(self, request: Request<Body>) -> Result<Response<Body>, Status> {
        let (head, body) = request.into_parts();
        let method = head.uri.path().rsplit('/').next().unwrap_or_default();
        let flow = Flow::of(method);
        let mut account = Arc::new(account_of(&head.extensions));
        let call = self.budget.open_call(&account).map_err(LimitReached::into_rate_limited)?;

        let incoming = Incoming::peek(body, flow, self.message_bytes).await?;
        // A tenant's token serves many users, and one user's transfers must not hold up the others'.
        if account.key.is_empty()
            && let Some(key) = incoming.key(method)
        {
            account = Arc::new(Account { tenant: account.tenant.clone(), key });
        }
        let meter = Meter::new(call, account, transport::call_canceller());

        let message = incoming.first_message_bytes();
        let request_bytes = match method {
            _ if flow.streams_in() || message <= SMALL_BYTES => 0,
            // The content is shared between the decoded request and its copy for a retry.
            "Write" | "WriteStdin" => 2 * message,
            _ => 3 * message,
        };
        let stream_bytes = match flow {
            Flow::Upload | Flow::Copy => UPLOAD_BYTES,
            Flow::Download => DOWNLOAD_BYTES,
            Flow::Unary | Flow::Watch | Flow::Duplex => 0,
        };
        let writes_snapshot = matches!(method, "CreateSnapshot" | "ImportSnapshot");
        let reads_snapshot = matches!(method, "Restore" | "ExportSnapshot" | "ExportFiles");
        let snapshot_bytes =
            usize::from(writes_snapshot) * BUFFER_BYTES + usize::from(reads_snapshot) * BATCH_BYTES;
        let bytes = request_bytes + stream_bytes + snapshot_bytes;
        if bytes > 0 {
            let is_transfer = stream_bytes > 0 || message > WINDOW_BYTES;
            let pool = if is_transfer { Pool::Transfers } else { Pool::Messages };
            meter
                .hold(pool, bytes, incoming.buffered_bytes())
                .await
                .map_err(LimitReached::into_rate_limited)?;
            // A copy's progress does not show here, and depends on no caller, so it never stalls.
            if flow != Flow::Copy {
                meter.renew(WORK_TIMEOUT);
            }
        }

        let mut body = incoming.into_body(&meter);
        if request_bytes > 0 && entries::may_have_entries(method) {
            let whole = body.collect().await?.to_bytes();
            entries::check(method, &whole[PREFIX_BYTES..])?;
            body = Body::new(Full::new(whole));
        }
        let request = Request::from_parts(head, body);
        let Ok(response) = meter.scope(self.service.oneshot(request)).await;
        if response.headers().contains_key(Status::GRPC_STATUS) {
            return Ok(response);
        }
        Ok(response.map(|body| reply::paced(body, meter, flow)))
    }
}

/// Returns the account that a call is charged to. Callers with no token, who reach only health checks and
/// reflection, count as one tenant with a key for each address.
fn account_of(extensions: &http::Extensions) -> Account {
    let connection = extensions.get::<Arc<Connection>>();
    let Some(Caller { grant, tenant }) = extensions.get::<Caller>() else {
        let address = connection.map(|connection| connection.peer.ip().to_string());
        return Account { tenant: String::new(), key: address.unwrap_or_default() };
    };
    if let Some(connection) = connection {
        connection.note_authenticated();
    }
    Account { tenant: tenant.id.clone(), key: grant.token().key.clone() }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn every_streaming_method_is_known_as_one() {
        let files = prost_types::FileDescriptorSet::decode(berth_proto::DESCRIPTOR_SET).unwrap().file;
        let services =
            files.iter().filter(|file| file.package() == "berth.v1").flat_map(|file| &file.service);
        for method in services.flat_map(|service| &service.method) {
            let flow = Flow::of(method.name());
            let declared = (method.client_streaming(), method.server_streaming());
            assert_eq!((flow.streams_in(), flow.streams_out()), declared, "{}", method.name());
        }
    }
}
