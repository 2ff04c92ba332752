//! Translates between the service's errors and gRPC's.

use berth_proto::{reason_of, retry_hint, v1::Reason};
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use tonic::{Code, Response, Status, Streaming};

use crate::{
    domain::{CallError, Detail},
    link::Replies,
};

pub(super) type GrpcResult<T> = Result<Response<T>, Status>;
pub(super) type ReplyStream<T> = BoxStream<'static, Result<T, Status>>;

impl From<CallError> for Status {
    fn from(error: CallError) -> Self {
        let message = error.message();
        match error.detail() {
            Detail::None => berth_proto::error(error.reason(), message),
            Detail::RetryAfter(wait) => berth_proto::error_with_hint(error.reason(), message, Some(*wait)),
            Detail::Destroyed => berth_proto::destroyed(message),
            Detail::TenantRemoved(tenant_id) => berth_proto::tenant_removed(tenant_id, message),
        }
    }
}

pub(super) fn reply<T>(result: Result<T, CallError>) -> GrpcResult<T> {
    Ok(Response::new(result?))
}

pub(super) fn reply_stream<T: 'static>(result: Result<Replies<T>, CallError>) -> GrpcResult<ReplyStream<T>> {
    Ok(Response::new(result?.map_err(Status::from).boxed()))
}

/// The messages that a client streams to the service.
pub(super) fn from_client<T: Send + 'static>(messages: Streaming<T>) -> Replies<T> {
    messages.map_err(|status| reading_error(&status)).boxed()
}

fn reading_error(status: &Status) -> CallError {
    // A status with a reason comes from the service's own metering of the request. Others are tonic's.
    let reason = reason_of(status).unwrap_or(match status.code() {
        Code::OutOfRange => Reason::TooLarge,
        Code::Internal => Reason::Internal,
        _ => Reason::Unavailable,
    });
    CallError::with_retry(reason, status.message(), retry_hint(status))
}

/// The word for a status in the metrics and in traces. Operators' queries depend on these.
pub(super) fn code_label(code: Code) -> &'static str {
    match code {
        Code::Ok => "ok",
        Code::Cancelled => "cancelled",
        Code::Unknown => "unknown",
        Code::InvalidArgument => "invalid argument",
        Code::DeadlineExceeded => "deadline exceeded",
        Code::NotFound => "not found",
        Code::AlreadyExists => "already exists",
        Code::PermissionDenied => "permission denied",
        Code::ResourceExhausted => "resource exhausted",
        Code::FailedPrecondition => "failed precondition",
        Code::Aborted => "aborted",
        Code::OutOfRange => "out of range",
        Code::Unimplemented => "unimplemented",
        Code::Internal => "internal",
        Code::Unavailable => "unavailable",
        Code::DataLoss => "data loss",
        Code::Unauthenticated => "unauthenticated",
    }
}
