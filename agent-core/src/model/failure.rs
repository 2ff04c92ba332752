//! Why one attempt at a model request failed, and whether another could succeed.

use std::{sync::LazyLock, time::Duration};

use regex::Regex;
use serde_json::Value;

use crate::ErrorKind;

/// Providers share no code for an overflow. These words make one certain, and for any other refusal the request's size
/// decides.
const OVERFLOW_WORDS: &[&str] = &[
    "context length",
    "context window",
    "context_length_exceeded",
    "exceed_context_size_error",
    "exceeds the available context size",
    "input token count",
    "max_seq_len",
    "prompt is too long",
    "prompt too long",
    "range of input length",
    "request_too_large",
];
const QUOTA_WORDS: &[&str] =
    &["insufficient_quota", "insufficient balance", "credit balance", "billing_hard_limit"];
/// These also appear in ordinary rate limits, which say when to come back.
const SPENDING_CAP_WORDS: &[&str] = &["monthly", "spend limit", "spending limit"];
const RATE_LIMIT_WORDS: &[&str] = &["rate limit", "rate_limit", "too many requests", "throttl"];
/// Qwen gives its limit on tokens for each minute the code `insufficient_quota`.
const THROTTLE_WORDS: &[&str] = &["allocated quota exceeded", "aliyun", "alibabacloud", "throttl"];
/// An error code with one of these in it is about the request, so a repeat would fail too.
const LASTING_CODES: &[&str] =
    &["policy", "invalid", "image", "content_filter", "moderation", "safety", "inspection"];
const PASSING_CODES: &[&str] =
    &["server", "timeout", "overload", "unavailable", "internal", "rate", "slow_down"];

/// Matches the wait that an error's text asks for.
static WAIT: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r#"(?:retrydelay\\?"\s*:\s*\\?"|(?:try again|retry) (?:in|after) )((?:[0-9.]+ ?(?:ms|seconds?|minutes?|h|m|s))+)"#).ok()
});

#[derive(Debug)]
pub(super) struct Failure {
    pub(super) kind: ErrorKind,
    /// A phrase that follows "the model server at URL". It may hold the API key.
    pub(super) what: String,
    pub(super) remedy: Option<&'static str>,
    pub(super) retryable: bool,
    pub(super) retry_after: Option<Duration>,
    /// Whether the server is there and busy, so that a long wait may help.
    pub(super) is_worth_waiting: bool,
    /// The HTTP status that it had, or stands for. It is 0 if the server gave no error.
    pub(super) status: u16,
    /// All of the server's error, in lower case.
    pub(super) body: String,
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
            is_worth_waiting: false,
            status: 0,
            body: String::new(),
        }
    }

    pub(super) fn overflow(what: impl Into<String>) -> Self {
        Self { kind: ErrorKind::ContextOverflow, ..Self::unusable(what) }
    }

    pub(super) fn says(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.body.contains(word))
    }

    pub(super) fn numbers(&self) -> impl Iterator<Item = u64> {
        self.body.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').filter_map(|word| word.parse().ok())
    }

    /// Whether the server objected to something in the request.
    pub(super) fn is_refusal(&self) -> bool {
        self.kind == ErrorKind::ModelRejected && matches!(self.status, 400 | 403 | 422 | 451)
    }

    /// Whether the server says that the request breaks a policy, so that a smaller or plainer one is no remedy.
    pub(super) fn is_about_policy(&self) -> bool {
        self.says(&["_policy", "policy_violation", "content_filter", "moderation", "data_residency"])
    }

    /// OpenAI's newer models take tools together with reasoning only in the Responses dialect.
    pub(super) fn needs_responses_dialect(&self) -> bool {
        self.says(&["/v1/responses"]) && self.says(&["tools"])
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
            _ => [&body["error"]["code"], &body["code"], &body["error"]["type"]]
                .into_iter()
                .find_map(status_of_word)
                .unwrap_or(500),
        };
        Self::classify(status, &body.to_string(), None, "failed during its reply".into())
    }

    /// The error of a failed response. Few of its codes are passing faults, so one that is not known is final.
    pub(super) fn of_failed_response(error: &Value) -> Self {
        match error["code"].as_str().filter(|code| {
            !PASSING_CODES
                .iter()
                .any(|word| code.split('_').any(|part| part.starts_with(word)) || code == word)
        }) {
            Some(code) => {
                Self::classify(400, &error.to_string(), None, format!("failed with the code {code}"))
            }
            None => Self::after_success(error),
        }
    }

    fn classify(status: u16, body: &str, retry_after: Option<Duration>, what: String) -> Self {
        let lowercase = body.to_lowercase();
        let says = |words: &[&str]| words.iter().any(|word| lowercase.contains(word));
        let asked_wait =
            || humantime::parse_duration(WAIT.as_ref()?.captures(&lowercase)?.get(1)?.as_str()).ok();
        let retry_after = retry_after.or_else(asked_wait);
        let is_throttle = says(THROTTLE_WORDS) && !says(&["arrearage", "free tier", "free allocated"]);
        let capped = status == 429 && retry_after.is_none() && says(SPENDING_CAP_WORDS);
        let too_large = (
            ErrorKind::ContextOverflow,
            Some("shorten the conversation, or use a model with a larger context window"),
        );
        let (kind, remedy) = match status {
            _ if status == 402 || capped || (says(QUOTA_WORDS) && !is_throttle) => {
                (ErrorKind::Quota, Some("add credit to the account, or raise its limit"))
            }
            // A request that is larger than a whole minute's allowance never gets through by waiting.
            _ if status == 413 || says(&["request too large"]) => too_large,
            429 => (ErrorKind::RateLimited, Some("try again later")),
            400 | 500.. if says(RATE_LIMIT_WORDS) || (is_throttle && says(QUOTA_WORDS)) => {
                (ErrorKind::RateLimited, Some("try again later"))
            }
            _ if says(OVERFLOW_WORDS) => too_large,
            400 if says(&["/v1/responses"]) => {
                (ErrorKind::ModelRejected, Some("name the model as openai:NAME, which uses that endpoint"))
            }
            403 if says(&["moderation", "flagged"]) => (ErrorKind::ModelRejected, None),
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
        Self {
            kind,
            what,
            remedy,
            retryable,
            retry_after,
            is_worth_waiting: retryable && status != 500,
            status,
            body: lowercase,
        }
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
        "request_too_large" => Some(413),
        "not_found_error" => Some(404),
        "overloaded_error" | "server_is_overloaded" | "slow_down" => Some(503),
        "authentication_error" | "permission_error" | "invalid_api_key" => Some(401),
        "billing_error" => Some(402),
        "rate_limit_error" | "rate_limit_exceeded" => Some(429),
        code => LASTING_CODES.iter().any(|word| code.contains(word)).then_some(400),
    }
}
