//! The `execute` tool.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::json;

use crate::{
    Context, Invocation, Tool, ToolCall, ToolError, ToolSpec,
    backend::{Command, End, Execution, Sandbox},
    run::{EXECUTE, Output, object_schema, text_output},
};

const LONGEST_SECONDS: u64 = 3600;

pub(super) struct Execute {
    sandbox: Arc<dyn Sandbox>,
    output_bytes: u32,
}

#[derive(Deserialize)]
struct Arguments {
    command: String,
    timeout: Option<i64>,
}

impl Execute {
    /// Taking a [`Sandbox`] is the whole gate: without one there is no tool to offer or to call.
    pub(super) fn new(sandbox: Arc<dyn Sandbox>, output_bytes: u32) -> Self {
        Self { sandbox, output_bytes }
    }
}

#[async_trait]
impl Tool for Execute {
    fn spec(&self) -> ToolSpec {
        let home = self.sandbox.working_directory();
        let description = format!(
            "Run a shell command in the sandbox that holds your files. Returns stdout and stderr together, \
            and how the command ended. Each call is a new shell in {home} with no stdin: files last, cd and variables \
            do not. Relative paths start at {home} in the file tools too. Calls in one reply run at the same time, so \
            join dependent commands with &&. Start a server with & and send its output to a file. There \
            may be no network, or only some hosts."
        );
        let properties = json!({
            "command": {"type": "string"},
            "timeout": {"type": "integer", "description": "Seconds until it is killed. Default 120, at most 3600."},
        });
        let mut spec = ToolSpec::new(EXECUTE, description, object_schema(properties, &["command"]));
        let hidden = self.sandbox.outside_shell().join(", ");
        spec.instructions =
            (!hidden.is_empty()).then(|| format!("Only the file tools see {hidden}; commands do not."));
        spec
    }

    /// A repeated call has the same execution id, so it attaches to the first command and starts no second.
    fn is_repeatable(&self, _: &ToolCall) -> bool {
        true
    }

    async fn call(&self, invocation: &Invocation, context: &Context) -> Output {
        let Arguments { command: script, timeout } = invocation.call.parse()?;
        let command = command(&invocation.execution_id, script, timeout, self.output_bytes)?;
        text_output(report(self.sandbox.execute(&command, context).await?, Some(command.timeout)))
    }

    async fn cancel(&self, invocation: &Invocation, context: &Context) -> Output {
        match self.sandbox.cancel(&invocation.execution_id, context).await {
            Ok(execution) => text_output(report(execution, None)),
            Err(error) => Err(ToolError::new(format!(
                "the run was cancelled, but this command may still be running: {error}"
            ))),
        }
    }
}

/// Makes the command for a call, whose `timeout` is the model's argument.
pub(super) fn command(
    id: &str,
    script: String,
    timeout: Option<i64>,
    max_output_bytes: u32,
) -> Result<Command, ToolError> {
    // The sandbox does the cutting, so the count of what it dropped is the only one.
    let mut command = Command { max_output_bytes, ..Command::new(id, script) };
    command.timeout = match timeout.map(u64::try_from) {
        None => command.timeout,
        // By 0 a model means "no limit", and this is the nearest to it.
        Some(Ok(0)) => Duration::from_secs(LONGEST_SECONDS),
        Some(Ok(seconds @ ..=LONGEST_SECONDS)) => Duration::from_secs(seconds),
        Some(Ok(_)) => {
            return Err(ToolError::new(format!(
                "timeout exceeds maximum allowed ({LONGEST_SECONDS} seconds)"
            )));
        }
        Some(Err(_)) => return Err(ToolError::new("timeout must be non-negative")),
    };
    Ok(command)
}

fn report(execution: Execution, timeout: Option<Duration>) -> String {
    let status = format!("Command {}", ending(execution.end, timeout));
    with_status(execution, &status)
}

/// Returns the output, and then a line each for `status` and for all else that the model should know.
pub(super) fn with_status(execution: Execution, status: &str) -> String {
    let Execution { output: mut report, dropped_bytes, notices, .. } = execution;
    if !report.is_empty() && !report.ends_with('\n') {
        report.push('\n');
    }
    report += &format!("[{status}]");
    if dropped_bytes > 0 {
        report += &format!(
            "\n[Output truncated: {dropped_bytes} bytes were dropped. To see all of it, send it to a file.]"
        );
    }
    report.extend(notices.iter().map(|notice| format!("\n[Notice: {notice}]")));
    report
}

pub(super) fn ending(end: End, timeout: Option<Duration>) -> String {
    match (end, timeout) {
        (End::Exited(0), _) => "succeeded with exit code 0".into(),
        (End::Exited(code), _) => format!("failed with exit code {code}"),
        (End::Signalled(signal), _) => format!("was killed by signal {signal}"),
        (End::TimedOut, Some(timeout)) => format!("timed out after {} s and was killed", timeout.as_secs()),
        (End::OutOfMemory, _) => "ran out of memory and was killed".into(),
        (End::Lost, _) => "was lost when the sandbox stopped; it may have done any part of its work".into(),
        (other, _) => other.to_string(),
    }
}
