//! Spans that follow OpenTelemetry's GenAI conventions. They hold no prompts, arguments or results.

use tracing::{Span, field::Empty, info_span};

use crate::{Context, Error, ModelInfo, Reply, Result, ToolCall, ToolError, Usage};

pub(crate) fn agent(name: &str, context: &Context) -> Span {
    let journal = context.location.as_ref().and_then(|location| location.journal.as_ref());
    info_span!(
        "invoke_agent",
        otel.name = format!("invoke_agent {name}"),
        otel.status_code = Empty,
        gen_ai.operation.name = "invoke_agent",
        gen_ai.agent.name = name,
        gen_ai.conversation.id = journal.map(|journal| journal.thread_id()),
        gen_ai.usage.input_tokens = Empty,
        gen_ai.usage.output_tokens = Empty,
        "error.type" = Empty,
    )
}

pub(crate) fn end_agent(span: &Span, before: Usage, after: Usage, error: Option<&Error>) {
    count(span, "gen_ai.usage.input_tokens", after.input_tokens.saturating_sub(before.input_tokens));
    count(span, "gen_ai.usage.output_tokens", after.output_tokens.saturating_sub(before.output_tokens));
    if let Some(error) = error {
        fail(span, &format!("{:?}", error.kind()));
    }
}

pub(crate) fn model(info: &ModelInfo, context: &Context) -> Span {
    let provider = match info.provider.as_str() {
        "openai-chat" => "openai",
        "gemini" => "gcp.gemini",
        other => other,
    };
    info_span!(
        "chat",
        otel.name = format!("chat {}", info.name),
        otel.kind = "client",
        otel.status_code = Empty,
        gen_ai.operation.name = "chat",
        gen_ai.provider.name = provider,
        gen_ai.request.model = info.name,
        gen_ai.conversation.id = context.thread_id(),
        gen_ai.usage.input_tokens = Empty,
        gen_ai.usage.output_tokens = Empty,
        gen_ai.usage.cache_read.input_tokens = Empty,
        gen_ai.usage.cache_creation.input_tokens = Empty,
        "error.type" = Empty,
    )
}

pub(crate) fn end_model(span: &Span, reply: &Result<Reply>) {
    match reply {
        Ok(Reply { usage, .. }) => {
            count(span, "gen_ai.usage.input_tokens", usage.input_tokens);
            count(span, "gen_ai.usage.output_tokens", usage.output_tokens);
            count(span, "gen_ai.usage.cache_read.input_tokens", usage.cache_read_tokens);
            count(span, "gen_ai.usage.cache_creation.input_tokens", usage.cache_write_tokens);
        }
        Err(error) => fail(span, &format!("{:?}", error.kind())),
    }
}

pub(crate) fn tool(call: &ToolCall) -> Span {
    info_span!(
        "execute_tool",
        otel.name = format!("execute_tool {}", call.name),
        otel.status_code = Empty,
        gen_ai.operation.name = "execute_tool",
        "gen_ai.tool.name" = call.name,
        "gen_ai.tool.call.id" = call.id,
        "error.type" = Empty,
    )
}

pub(crate) fn end_tool(span: &Span, error: Option<&ToolError>) {
    match error {
        Some(ToolError::Correctable(_)) => fail(span, "tool_error"),
        Some(ToolError::Fatal(error)) => fail(span, &format!("{:?}", error.kind())),
        Some(ToolError::Paused) | None => {}
    }
}

/// Exporters turn an unsigned number into a string.
fn count(span: &Span, field: &str, tokens: u64) {
    span.record(field, i64::try_from(tokens).unwrap_or(i64::MAX));
}

fn fail(span: &Span, kind: &str) {
    span.record("error.type", kind).record("otel.status_code", "error");
}
