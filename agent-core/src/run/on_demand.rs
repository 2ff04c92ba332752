//! Tools that are listed by name, and described only when the model asks.
//!
//! They are reached through two fixed tools, so the list that is sent never changes and caches hit.

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Output, object_schema, text_output};
use crate::{Context, Invocation, Tool, ToolCall, ToolError, ToolSpec, conversation::arguments_text};

const CALL: &str = "call_tool";

pub(super) struct DescribeTools(pub(super) Vec<ToolSpec>);

#[async_trait]
impl Tool for DescribeTools {
    fn spec(&self) -> ToolSpec {
        let names: Vec<_> = self.0.iter().map(|spec| spec.name.as_str()).collect();
        let description = format!(
            "Learn what these further tools do and take, before you use them with {CALL}: {}",
            names.join(", ")
        );
        let properties = json!({"names": {"type": "array", "items": {"type": "string"}}});
        ToolSpec::new("describe_tools", description, object_schema(properties, &["names"]))
    }

    fn is_repeatable(&self, _: &ToolCall) -> bool {
        true
    }

    async fn call(&self, invocation: &Invocation, _: &Context) -> Output {
        #[derive(Deserialize)]
        struct Arguments {
            names: Vec<String>,
        }
        let describe = |name: &String| match self.0.iter().find(|spec| spec.name == *name) {
            Some(spec) => {
                let instructions =
                    spec.instructions.iter().map(|text| format!("\n{text}")).collect::<String>();
                format!("{name}: {}{instructions}\nArguments: {}", spec.description, spec.parameters)
            }
            None => format!("{name}: not one of the tools that describe_tools lists"),
        };
        text_output(
            invocation.call.parse::<Arguments>()?.names.iter().map(describe).collect::<Vec<_>>().join("\n\n"),
        )
    }
}

/// Only a call that [`unwrapped`] could not read gets here.
pub(super) struct CallTool;

#[async_trait]
impl Tool for CallTool {
    fn spec(&self) -> ToolSpec {
        let properties = json!({"name": {"type": "string"}, "arguments": {"type": "object"}});
        ToolSpec::new(
            CALL,
            "Call one of the tools that describe_tools lists.",
            object_schema(properties, &["name", "arguments"]),
        )
    }

    async fn call(&self, _: &Invocation, _: &Context) -> Output {
        Err(ToolError::new("name must be one of the tools that describe_tools lists"))
    }
}

/// The call inside a `call_tool`, so that approvals, limits and events see the real tool.
pub(super) fn unwrapped(call: &ToolCall) -> Option<ToolCall> {
    let outer: Value = (call.name == CALL).then(|| serde_json::from_str(&call.arguments))?.ok()?;
    let arguments = arguments_text(&outer["arguments"]);
    Some(ToolCall::new(&call.id, outer["name"].as_str()?, &arguments))
}
