//! The one place that calls a model, for any purpose, and decides whether the call ended normally.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tracing::Instrument;

use super::{
    metering::{input_tokens, metered_reply},
    slips, trace,
};
use crate::{
    Block, Context, Error, ErrorKind, Event, Message, Model, ModelInfo, ModelRequest, Reply, Result, Retry,
    Slot, StopReason, error::Refusal,
};

/// After a model has failed, its fallbacks are asked first for this long, so that not every step waits for it.
const REST: Duration = Duration::from_mins(5);

/// When the thread's own model last failed.
#[derive(Default, Serialize, Deserialize)]
struct LastFailure(Option<SystemTime>);

impl Slot for LastFailure {
    const KEY: &'static str = "berth.fallback";
}

/// Returns a reply that ended normally, from `model` or from one of its fallbacks.
pub(super) async fn ask(model: &dyn Model, request: &ModelRequest, context: &Context) -> Result<Reply> {
    if model.fallbacks().is_empty() {
        return ask_one(model, request, context).await;
    }
    let mut models: Vec<_> =
        [model].into_iter().chain(model.fallbacks().iter().map(|each| &**each)).enumerate().collect();
    if context.slot::<LastFailure>()?.0.is_some_and(|at| at.elapsed().is_ok_and(|time| time < REST)) {
        models.rotate_left(1);
    }
    let mut failure: Option<Error> = None;
    for (position, model) in models {
        let ModelInfo { provider, name, .. } = model.info();
        if let Some(failure) = &failure {
            context.emit(Event::Retry(Retry::new(
                Duration::ZERO,
                format!("{failure}; asking {provider}:{name}"),
            )));
        }
        let error = match ask_one(model, request, context).await {
            // A summary lets this model go on, and a budget binds every model.
            Err(error) if !matches!(error.kind(), ErrorKind::ContextOverflow | ErrorKind::OverBudget) => {
                error
            }
            result => return result,
        };
        if position == 0 {
            context.set_slot(&LastFailure(Some(SystemTime::now())))?;
        }
        failure = Some(match failure {
            Some(earlier) => {
                earlier.reworded(|words| format!("{words}. Then {provider}:{name} failed too: {error}"))
            }
            None => error,
        });
    }
    Err(failure.unwrap_or_else(|| Error::config("there is no model")))
}

async fn ask_one(model: &dyn Model, request: &ModelRequest, context: &Context) -> Result<Reply> {
    model.learn_limits().await;
    let info = model.info();
    check_fit(request, &info)?;
    let mut reminded = None;
    let mut retries = 0;
    loop {
        let span = trace::model(&info, context);
        let reply = metered_reply(model, reminded.as_ref().unwrap_or(request), context)
            .instrument(span.clone())
            .await;
        trace::end_model(&span, &reply);
        let mut reply = reply?;
        context.count(reply.usage);
        let Some(fault) = fault_of(&reply, request, &info) else {
            for block in &mut reply.message.blocks {
                if let Block::ToolCall(call) = block {
                    slips::mend(call, request.tools());
                }
            }
            return Ok(reply);
        };
        if retries >= fault.retries {
            return Err(fault.error);
        }
        retries += 1;
        context.emit(Event::Retry(Retry::new(Duration::ZERO, fault.error.to_string())));
        // A model that is asked the same thing again often fails in the same way.
        let mut again = request.clone();
        again.messages_mut().push(Message::user(fault.reminder));
        reminded = Some(again);
    }
}

/// Other servers refuse a request that is too large, but Ollama cuts it without a word.
fn check_fit(request: &ModelRequest, model: &ModelInfo) -> Result<()> {
    match model.context_window {
        Some(window) if model.provider == "ollama" && input_tokens(request) > window => {
            let message = format!(
                "the request does not fit the {window} tokens of the model ollama:{}; raise OLLAMA_CONTEXT_LENGTH on its server",
                model.name
            );
            Err(Error::new(ErrorKind::ContextOverflow, message))
        }
        _ => Ok(()),
    }
}

/// Why a reply is no result.
struct Fault {
    error: Error,
    retries: u32,
    /// What the model is told on a retry. It does not stay in the conversation.
    reminder: &'static str,
}

fn fault_of(reply: &Reply, request: &ModelRequest, model: &ModelInfo) -> Option<Fault> {
    let fault = |kind, what: &str, retries, reminder| {
        let error = Error::new(kind, format!("the model {}:{} {what}", model.provider, model.name));
        Some(Fault { error, retries, reminder })
    };
    let invalid = |what: &str, retries, reminder| fault(ErrorKind::InvalidResponse, what, retries, reminder);
    let has_calls = reply.message.tool_calls().next().is_some();
    let text = reply.message.text();
    let has_filled_window =
        model.context_window.is_some_and(|window| reply.usage.total() >= window / 100 * 98);
    match &reply.stop {
        StopReason::Filtered => {
            let what = "had its reply stopped by its provider's content filter; give another prompt, or use another model";
            invalid(what, 0, "")
                .map(|fault| Fault { error: fault.error.refused(Refusal::OfContent), ..fault })
        }
        // The model is told of each call that was cut off or refused, and no such call is run.
        StopReason::Length if has_calls => None,
        StopReason::Other(_)
            if has_calls && reply.message.tool_calls().all(|call| call.malformed.is_some()) =>
        {
            None
        }
        StopReason::Length if has_filled_window && reply.usage.input_tokens > reply.usage.output_tokens => {
            fault(ErrorKind::ContextOverflow, "filled its context window before its reply ended", 0, "")
        }
        StopReason::Length => invalid(
            "was cut off at its limit on output, so its reply is incomplete; raise `max_output_tokens`, or ask for less",
            1,
            "Your reply was cut off at its length limit, and has been discarded. Give a shorter one.",
        ),
        StopReason::Other(reason) => invalid(
            &format!(
                "ended its reply abnormally, with the reason {:?}; try again, or use another model",
                format!("{reason:.100}")
            ),
            2,
            "Your reply ended abnormally, and has been discarded. Give it again, with valid arguments in any tool call.",
        ),
        StopReason::Complete if !has_calls && text.trim().is_empty() => invalid(
            "gave an empty reply; try again, or use another model",
            2,
            "Your reply was empty. Go on with the task, or give your answer.",
        ),
        StopReason::Complete if !has_calls && is_call_as_text(text.trim(), request) => invalid(
            "wrote a tool call as text; turn on its server's parser for tool calls, such as vLLM's --tool-call-parser",
            1,
            "Your tool call came as text, so it was not run. Make it as a tool call.",
        ),
        StopReason::Complete | StopReason::Unfinished => None,
    }
}

/// Whether a reply is a call in the words that some family of models is trained on, which its server has not parsed.
fn is_call_as_text(text: &str, request: &ModelRequest) -> bool {
    let is_offered = |name: &Value| request.tools().iter().any(|tool| *name == tool.name);
    let is_call = |call: &Value| {
        is_offered(&call["name"]) && (call["arguments"].is_object() || call["parameters"].is_object())
    };
    let has_tags =
        ["</tool_call>", "</function>", "<｜tool▁calls▁end｜>"].iter().any(|tag| text.ends_with(tag))
            || ["[TOOL_CALLS]", "<|python_tag|>"].iter().any(|tag| text.starts_with(tag));
    let is_json_call = request.response_schema().is_none()
        && serde_json::from_str::<Value>(text).is_ok_and(|json| is_call(&json) || is_call(&json[0]));
    !request.tools().is_empty() && (has_tags || is_json_call)
}
