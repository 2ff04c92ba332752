//! What every HTTP handler takes from a request, and the form of its errors.

use std::sync::Arc;

use axum::{
    Json,
    extract::{FromRequest, FromRequestParts, Request},
    http::{StatusCode, request::Parts},
    response::{IntoResponse, Response},
};
use berth_proto::{
    reason_of,
    v1::{self, Reason},
};
use futures_util::{StreamExt, stream::BoxStream};
use serde::de::DeserializeOwned;
use serde_json::json;
use tonic::{Code, Status, metadata::MetadataMap};

use crate::service::{
    Caller, Core, ServiceError, ServiceResult, admission::Reservation, inputs::INPUT_BYTES,
};

/// This holds the largest attachments in Base64.
const BODY_BYTES: usize = INPUT_BYTES / 2 * 3;

pub(super) type HttpResult<T> = Result<T, HttpError>;

#[derive(Debug)]
pub(super) struct HttpError {
    pub(super) status: StatusCode,
    pub(super) message: String,
}

impl HttpError {
    pub(super) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub(super) fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, message)
    }

    pub(super) fn conflict(message: impl Into<String>) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }
}

impl From<Status> for HttpError {
    fn from(error: Status) -> Self {
        let status = match error.code() {
            _ if reason_of(&error) == Some(Reason::TooLarge) => StatusCode::PAYLOAD_TOO_LARGE,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::InvalidArgument | Code::OutOfRange => StatusCode::UNPROCESSABLE_ENTITY,
            Code::FailedPrecondition | Code::AlreadyExists | Code::Aborted => StatusCode::CONFLICT,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error.message())
    }
}

impl From<ServiceError> for HttpError {
    fn from(error: ServiceError) -> Self {
        error.0.into()
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.status, Json(json!({"detail": self.message}))).into_response()
    }
}

/// A request that has been admitted.
#[derive(Clone)]
pub(super) struct Call {
    pub(super) core: Arc<Core>,
    pub(super) caller: Caller,
    pub(super) headers: MetadataMap,
    reservation: Option<Arc<Reservation>>,
}

impl FromRequestParts<Arc<Core>> for Call {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, core: &Arc<Core>) -> HttpResult<Self> {
        let caller =
            parts.extensions.remove().ok_or_else(|| Status::internal("the call has not been admitted"))?;
        let headers = MetadataMap::from_headers(parts.headers.clone());
        Ok(Self { core: core.clone(), caller, headers, reservation: parts.extensions.remove() })
    }
}

impl Call {
    /// Makes a change in a task of its own, so that a caller who hangs up leaves nothing half done.
    pub(super) async fn change<T: Send + 'static, F>(
        &self,
        work: impl FnOnce(Arc<Core>, Caller) -> F,
    ) -> HttpResult<T>
    where
        F: Future<Output = ServiceResult<T>> + Send + 'static,
    {
        let work = Box::pin(work(self.core.clone(), self.caller.clone()));
        let reservation = self.reservation.clone();
        let work = async move {
            let _reservation = reservation;
            work.await
        };
        Ok(self.core.detached(work).await?)
    }

    /// This call, for a stream that outlasts its request's share of memory.
    pub(super) fn for_stream(self) -> Self {
        Self { reservation: None, ..self }
    }

    pub(super) async fn thread(&self, id: &str) -> HttpResult<v1::Thread> {
        Ok(self.core.find(&self.caller, id).await?.describe())
    }

    pub(super) async fn run(&self, thread_id: &str, run_id: &str) -> HttpResult<v1::AgentRun> {
        let request = v1::GetRunRequest { thread_id: thread_id.into(), run_id: run_id.into() };
        Ok(self.core.get_run(&self.caller, request).await?)
    }

    pub(super) async fn events(
        &self,
        run: &v1::AgentRun,
    ) -> HttpResult<BoxStream<'static, Result<v1::WatchThreadResponse, Status>>> {
        let request = v1::WatchThreadRequest {
            thread_id: run.thread_id.clone(),
            run_id: run.id.clone(),
            ..Default::default()
        };
        Ok(self.core.watch((self.caller.clone(), self.headers.clone()), request).await?)
    }
}

/// A request's JSON. An empty body is an empty object.
pub(super) struct JsonBody<T>(pub(super) T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = HttpError;

    async fn from_request(request: Request, _: &S) -> HttpResult<Self> {
        let mut chunks = request.into_body().into_data_stream();
        let mut body = Vec::new();
        while let Some(chunk) = chunks.next().await {
            body.extend(chunk.map_err(|cause| Status::from_error(cause.into_inner()))?);
            if body.len() > BODY_BYTES {
                let message = format!(
                    "a request has at most {} MiB; upload large files to the sandbox",
                    BODY_BYTES >> 20
                );
                return Err(HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
        }
        let invalid = |cause: &dyn std::fmt::Display| {
            HttpError::invalid(format!(
                "the body is not the JSON that this route takes: {:.500}",
                cause.to_string()
            ))
        };
        // A struct could also be read from a list, which no client means.
        let body = match body.trim_ascii() {
            [] | b"null" => b"{}",
            object @ [b'{', ..] => object,
            _ => return Err(invalid(&"it must be an object")),
        };
        crate::service::json::check_values([body])?;
        let mut reader = serde_json::Deserializer::from_slice(body);
        let value = serde_path_to_error::deserialize(&mut reader).map_err(|cause| invalid(&cause))?;
        reader.end().map_err(|cause| invalid(&cause))?;
        Ok(Self(value))
    }
}

/// A request's query.
pub(super) struct Query<T>(pub(super) T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> HttpResult<Self> {
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        Ok(Self(query.map_err(|cause| HttpError::invalid(cause.body_text()))?.0))
    }
}

/// Whether a flag in a query is set. The SDKs write it in several ways.
pub(super) fn is_true(flag: Option<&str>) -> bool {
    matches!(flag, Some("1" | "true" | "True"))
}

/// Returns how many items to skip, and how many to give.
pub(super) fn window(offset: Option<u32>, limit: Option<u32>) -> (usize, usize) {
    (offset.unwrap_or(0) as usize, limit.unwrap_or(10).min(1000) as usize)
}
