//! The `python` tool.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{execute, images};
use crate::{
    Block, Context, Invocation, Slot, Tool, ToolCall, ToolError, ToolSpec,
    backend::{End, Execution, Sandbox},
    run::{Output, PYTHON, object_schema},
};

const MOST_IMAGES: usize = 10;

pub(super) struct Python {
    pub(super) sandbox: Arc<dyn Sandbox>,
    pub(super) output_bytes: u32,
    /// The interpreter's context for every call. Without one, each thread and each subagent has its own.
    pub(super) variables: Option<&'static str>,
}

#[derive(Deserialize)]
struct Arguments {
    code: String,
    timeout: Option<i64>,
}

/// The name of the interpreter's context that holds a conversation's variables.
#[derive(Default, Serialize, Deserialize)]
struct Variables(Option<String>);

impl Slot for Variables {
    const KEY: &'static str = "berth.python";
}

#[async_trait]
impl Tool for Python {
    fn spec(&self) -> ToolSpec {
        let description = "Run Python in the sandbox that holds your files, as a notebook cell: variables and imports \
            last between calls. Returns what it prints, the value of its last expression, and its plots as images. \
            To keep a plot, save it to a file.";
        let properties = json!({
            "code": {"type": "string"},
            "timeout": {"type": "integer", "description": "Seconds until it is interrupted. Default 120, at most 3600."},
        });
        ToolSpec::new(PYTHON, description, object_schema(properties, &["code"]))
    }

    /// A later cell of a reply may use the variables of an earlier one.
    fn runs_alone(&self) -> bool {
        true
    }

    /// A repeated call has the same execution id, so it attaches to the first cell and starts no second.
    fn is_repeatable(&self, _: &ToolCall) -> bool {
        true
    }

    async fn call(&self, invocation: &Invocation, context: &Context) -> Output {
        let Arguments { code, timeout } = invocation.call.parse()?;
        let id = &invocation.execution_id;
        let cell = execute::command(id, code, timeout, self.output_bytes)?;
        let variables = match self.variables {
            Some(name) => name.into(),
            // It is named after the first call, so that this call names the same context if it is repeated.
            None => context
                .update_slot(|Variables(name)| name.get_or_insert_with(|| format!("agent-{id}")).clone())?,
        };
        Ok(report(self.sandbox.run_python(&variables, &cell, context).await?, Some(cell.timeout)).await)
    }

    async fn cancel(&self, invocation: &Invocation, context: &Context) -> Output {
        match self.sandbox.cancel(&invocation.execution_id, context).await {
            Ok(execution) => Ok(report(execution, None).await),
            Err(error) => Err(ToolError::new(format!(
                "the run was cancelled, but this cell may still be running: {error}"
            ))),
        }
    }
}

async fn report(mut execution: Execution, timeout: Option<Duration>) -> Vec<Block> {
    let all = std::mem::take(&mut execution.images);
    let (count, mut shown) = (all.len(), Vec::new());
    for image in all.into_iter().take(MOST_IMAGES) {
        shown.extend(images::fit(image).await.and_then(Result::ok).map(|(block, _)| block));
    }
    if shown.len() < count {
        let shown = shown.len();
        execution
            .notices
            .push(format!("Only {shown} of its {count} images are shown. A cell can show {MOST_IMAGES}."));
    }
    let status = match (execution.end, timeout) {
        (End::Exited(0), _) => "Cell succeeded".into(),
        (End::Exited(_), _) => "Cell failed".into(),
        (End::TimedOut, Some(timeout)) => {
            format!("Cell timed out after {} s and was interrupted", timeout.as_secs())
        }
        (end, _) => format!("Cell {}", execute::ending(end, timeout)),
    };
    [Block::text(execute::with_status(execution, &status))].into_iter().chain(shown).collect()
}
