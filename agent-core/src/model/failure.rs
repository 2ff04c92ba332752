//! Why one attempt at a model request failed, and whether another could succeed.

use std::time::Duration;

use serde_json::Value;

use crate::ErrorKind;

/// Providers share no code for an overflow, so it is known by its wording.
const OVERFLOW_WORDS: &[&str] = &[
    "context_length_exceeded",
    "exceed_context_size_error",
    "exceeds the available context size",
    "exceeds the context window",
    "input token count",
    "max_seq_len",
    "maximum context length",
    "prompt is too long",
    "prompt too long",
    "range of input length",
];
const QUOTA_WORDS: &[&str] =
    &["insufficient_quota", "insufficient balance", "credit balance", "billing_hard_limit"];
/// These also appear in ordinary rate limits, which say when to come back.
const SPENDING_CAP_WORDS: &[&str] = &["monthly", "spend limit", "spending limit"];
const RATE_LIMIT_WORDS: &[&str] = &["rate limit", "rate_limit", "too many requests"];

#[derive(Debug)]
pub(super) struct Failure {
    pub(super) kind: ErrorKind,
    /// A phrase that follows "the model server at URL". It may hold the API key.
    pub(super) what: String,
    pub(super) remedy: Option<&'static str>,
    pub(super) retryable: bool,
    pub(super) retry_after: Option<Duration>,
}

impl Failure {
    /// A fault that the next attempt may not meet.
    pub(super) fn transient(what: impl Into<String>) -> Self {
        Self {
            kind: ErrorKind::ModelUnavailable,
            what: what.into(),
            remedy: None,
            retryable: true,
            retry_after: None,
        }
    }

    /// A reply that no model should give.
    pub(super) fn unusable(what: impl Into<String>) -> Self {
        Self { kind: ErrorKind::ModelRejected, retryable: false, ..Self::transient(what) }
    }

    pub(super) fn remedy(self, remedy: &'static str) -> Self {
        Self { remedy: Some(remedy), ..self }
    }

    /// An error status. `should_retry` is the server's own verdict, if it gave one.
    pub(super) fn of_status(
        status: u16,
        body: &str,
        retry_after: Option<Duration>,
        should_retry: Option<bool>,
    ) -> Self {
        let mut failure = Self::classify(status, body, retry_after, format!("answered {status}"));
        if !matches!(failure.kind, ErrorKind::ContextOverflow | ErrorKind::Quota) {
            failure.retryable = should_retry.unwrap_or(failure.retryable);
        }
        failure
    }

    /// An error in the body of a 200. Some gateways give the status that it would have had as its code.
    pub(super) fn after_success(body: &Value) -> Self {
        let code = body["error"]["code"].as_u64().or(body["code"].as_u64());
        let status = match code {
            Some(code @ 400..600) => code as u16,
            _ => [&body["error"]["type"], &body["error"]["code"], &body["code"]]
                .into_iter()
                .find_map(status_of_word)
                .unwrap_or(500),
        };
        Self::classify(status, &body.to_string(), None, "failed during its reply".into())
    }

    fn classify(status: u16, body: &str, retry_after: Option<Duration>, what: String) -> Self {
        let lowercase = body.to_lowercase();
        let says = |words: &[&str]| words.iter().any(|word| lowercase.contains(word));
        let capped = status == 429 && retry_after.is_none() && says(SPENDING_CAP_WORDS);
        let (kind, remedy) = match status {
            _ if status == 402 || capped || says(QUOTA_WORDS) => {
                (ErrorKind::Quota, Some("add credit to the account, or raise its limit"))
            }
            429 => (ErrorKind::RateLimited, Some("try again later")),
            _ if says(OVERFLOW_WORDS) && !says(RATE_LIMIT_WORDS) => (
                ErrorKind::ContextOverflow,
                Some("shorten the conversation, or use a model with a larger context window"),
            ),
            401 | 403 => (ErrorKind::Unauthenticated, None),
            300..=399 | 404 | 405 => (
                ErrorKind::ModelRejected,
                Some("check the model's name, and the base URL, which usually ends in /v1"),
            ),
            408 | 409 | 500.. => (ErrorKind::ModelUnavailable, None),
            _ => (ErrorKind::ModelRejected, None),
        };
        let what = match explanation(body) {
            explanation if explanation.is_empty() => what,
            explanation => format!("{what}: {explanation}"),
        };
        let retryable = matches!(kind, ErrorKind::RateLimited | ErrorKind::ModelUnavailable);
        Self { kind, what, remedy, retryable, retry_after }
    }
}

/// The sentence for people in an error body, in any of the shapes that providers use.
fn explanation(body: &str) -> String {
    let json: Value = serde_json::from_str(body).unwrap_or_default();
    let json = json.get(0).unwrap_or(&json);
    let places = [&json["error"]["message"], &json["error"], &json["message"], &json["detail"]];
    let message = places.into_iter().find_map(Value::as_str).unwrap_or(body).trim();
    match json["error"]["metadata"]["raw"].as_str() {
        Some(upstream) => format!("{message} ({upstream})"),
        None => message.to_owned(),
    }
}

fn status_of_word(word: &Value) -> Option<u16> {
    match word.as_str()? {
        "invalid_request_error" | "invalid_prompt" | "request_too_large" | "not_found_error" => Some(400),
        "authentication_error" | "permission_error" => Some(401),
        "billing_error" => Some(402),
        "rate_limit_error" | "rate_limit_exceeded" => Some(429),
        _ => None,
    }
}
