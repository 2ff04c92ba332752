//! The `python` tool.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{execute, read::image_type};
use crate::{
    Block, Context, Invocation, Slot, Tool, ToolCall, ToolError, ToolSpec,
    backend::{End, Execution, Sandbox},
    run::{Output, PYTHON, object_schema},
};

const MOST_IMAGES: usize = 10;
/// In base64 this is just under 5 MB, which is the most that some providers take.
const IMAGE_BYTES: usize = 3_700_000;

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
        Ok(report(self.sandbox.run_python(&variables, &cell, context).await?, Some(cell.timeout)))
    }

    async fn cancel(&self, invocation: &Invocation, context: &Context) -> Output {
        match self.sandbox.cancel(&invocation.execution_id, context).await {
            Ok(execution) => Ok(report(execution, None)),
            Err(error) => Err(ToolError::new(format!(
                "the run was cancelled, but this cell may still be running: {error}"
            ))),
        }
    }
}

fn report(mut execution: Execution, timeout: Option<Duration>) -> Vec<Block> {
    let images = std::mem::take(&mut execution.images);
    let fitting = images.iter().filter(|image| image.len() <= IMAGE_BYTES);
    let shown: Vec<_> =
        fitting.filter_map(|image| Some(Block::image(image_type(image)?, image))).take(MOST_IMAGES).collect();
    if shown.len() < images.len() {
        execution.notices.push(format!(
            "Only {} of its {} images are shown. A cell can show {MOST_IMAGES} PNG or JPEG images of up to 3.7 MB each.",
            shown.len(),
            images.len()
        ));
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
