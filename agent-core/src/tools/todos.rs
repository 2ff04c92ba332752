//! The `write_todos` tool.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    Context, Event, Invocation, Slot, Todo, Tool, ToolCall, ToolError, ToolSpec,
    run::{Output, object_schema, text_output},
};

pub(crate) const NAME: &str = "write_todos";

/// The model's plan, as [`State::slot`](crate::State::slot) gives it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Todos(pub Vec<Todo>);

impl Slot for Todos {
    const KEY: &'static str = "berth.todos";
}

pub(crate) struct WriteTodos;

#[async_trait]
impl Tool for WriteTodos {
    fn spec(&self) -> ToolSpec {
        let status = json!({"type": "string", "enum": ["pending", "in_progress", "completed"]});
        let item =
            object_schema(json!({"content": {"type": "string"}, "status": status}), &["content", "status"]);
        let parameters = object_schema(json!({"todos": {"type": "array", "items": item}}), &["todos"]);
        ToolSpec::new(NAME, "Replace your plan, which the user sees. Send the whole list, at most once in a reply.", parameters)
            .with_instructions(
                "For work of three or more steps, keep a plan with write_todos. Mark an item in_progress when you begin it \
                 and completed when it is really done, and revise the plan as you learn. Skip it for simple requests.",
            )
    }

    fn is_repeatable(&self, _: &ToolCall) -> bool {
        true
    }

    async fn call(&self, invocation: &Invocation, context: &Context) -> Output {
        #[derive(Deserialize)]
        struct Arguments {
            todos: Vec<Todo>,
        }
        let reply = context
            .history
            .iter()
            .flat_map(|history| history.iter())
            .rfind(|message| message.tool_calls().next().is_some());
        if reply.is_some_and(|reply| reply.tool_calls().filter(|call| call.name == NAME).count() > 1) {
            return Err(ToolError::new(
                "the plan is unchanged: call write_todos once in a reply, with the whole list",
            ));
        }
        let Arguments { todos } = invocation.call.parse()?;
        let shown: String = todos.iter().map(|todo| format!("\n{todo}")).collect();
        context.set_slot(&Todos(todos.clone()))?;
        context.emit(Event::Todos(todos));
        text_output(format!("Updated todo list to:{shown}"))
    }
}
