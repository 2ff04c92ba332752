//! Turns errors into the JSON responses that the pages get.

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use berth_proto::{reason_of, v1::Reason};
use serde_json::{Value, json};
use tonic::{Code, Status};

pub(crate) struct Failure(Status);

impl Failure {
    pub(crate) fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self(berth_proto::error(reason, message))
    }

    pub(crate) fn json(&self) -> Value {
        let reason = reason_of(&self.0).unwrap_or_default().as_str_name().trim_start_matches("REASON_");
        json!({"error": {"reason": reason.to_lowercase(), "message": self.0.message()}})
    }
}

impl From<berth_client::Error> for Failure {
    fn from(error: berth_client::Error) -> Self {
        Self(error.to_status())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = match self.0.code() {
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::InvalidArgument | Code::OutOfRange => StatusCode::BAD_REQUEST,
            Code::FailedPrecondition | Code::AlreadyExists | Code::Aborted => StatusCode::CONFLICT,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_GATEWAY,
        };
        (status, Json(self.json())).into_response()
    }
}
