//! The `task` tool.

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::json;

use super::Workflow;
use crate::{
    Agent, Context, Invocation, Message, Role, State, Tool, ToolCall, ToolError, ToolSpec,
    middleware::summarization::View,
    run::{Output, object_schema, text_output},
};

pub(crate) const NAME: &str = "task";

#[derive(Clone)]
pub(crate) enum Runner {
    Isolated(Agent),
    Fork(Agent),
    Workflow { run: Workflow, repeatable: bool },
}

pub(crate) struct Task {
    /// The name and description of each subagent.
    pub(crate) offered: Vec<(String, String)>,
    /// The runners are in the order of `offered`. A fork has none: it is offered the tool only so that its
    /// requests begin as its parent's do.
    pub(crate) runners: Vec<Runner>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Arguments {
    description: String,
    subagent_type: String,
}

impl Task {
    fn runner(&self, name: &str) -> Result<&Runner, ToolError> {
        let Some(index) = self.offered.iter().position(|(known, _)| known == name) else {
            let names: Vec<_> = self.offered.iter().map(|(name, _)| name.as_str()).collect();
            return Err(ToolError::new(format!(
                "the subagent {name:?} does not exist; choose from: {}",
                names.join(", ")
            )));
        };
        self.runners.get(index).ok_or_else(|| {
            ToolError::new("you are a subagent, and cannot start another; do the work yourself")
        })
    }
}

#[async_trait]
impl Tool for Task {
    fn spec(&self) -> ToolSpec {
        let mut description = "Hand a self-contained piece of work to a subagent, to keep its details out of your context. \
            It shares your files. Unless its entry says otherwise, it sees only the description: give the goal, all that it \
            needs and what to report. Only its final answer comes back, and the user does not see that. Calls in one reply \
            run at the same time. Subagents:"
            .to_owned();
        description.extend(self.offered.iter().map(|(name, about)| format!("\n- {name}: {about}")));
        let names: Vec<_> = self.offered.iter().map(|(name, _)| name).collect();
        let properties =
            json!({"description": {"type": "string"}, "subagent_type": {"type": "string", "enum": names}});
        ToolSpec::new(NAME, description, object_schema(properties, &["description", "subagent_type"]))
    }

    /// An agent goes on from its own checkpoints. What a workflow does between its agents is unknown.
    fn is_repeatable(&self, call: &ToolCall) -> bool {
        let runner = call.parse().and_then(|arguments: Arguments| self.runner(&arguments.subagent_type));
        !matches!(runner, Ok(Runner::Workflow { repeatable: false, .. }))
    }

    async fn call(&self, invocation: &Invocation, context: &Context) -> Output {
        let Arguments { description, subagent_type: name } = invocation.call.parse()?;
        let finished = match self.runner(&name)? {
            Runner::Isolated(agent) => agent.delegate(&name, description, context).await?,
            Runner::Fork(agent) => {
                agent.delegate_state(&name, || forked(&description, context), context).await?
            }
            Runner::Workflow { run, .. } => return text_output(run(description, context.clone()).await?),
        };
        match finished.answer().unwrap_or_default().trim_end() {
            "" => text_output("The subagent finished without an answer."),
            answer => text_output(answer),
        }
    }

    /// Running a subagent with a cancelled context stops its commands, even those of an earlier process.
    async fn cancel(&self, invocation: &Invocation, context: &Context) -> Output {
        let Arguments { subagent_type: name, .. } = invocation.call.parse()?;
        match self.runner(&name)? {
            Runner::Workflow { .. } => Err(ToolError::cancelled()),
            _ => self.call(invocation, context).await,
        }
    }
}

/// The conversation as the parent's model saw it, without the reply that asked for the fork.
pub(super) fn seen_so_far(context: &Context) -> crate::Result<Vec<Message>> {
    let mut messages = context.slot::<View>()?.apply(context.history.as_deref().map_or(&[], Vec::as_slice));
    messages.truncate(messages.iter().rposition(|message| message.role == Role::Assistant).unwrap_or(0));
    Ok(messages)
}

fn forked(description: &str, context: &Context) -> crate::Result<State> {
    let mut messages = seen_so_far(context)?;
    messages.push(Message::user(format!(
        "You are now a subagent, with this one task. Do it, and report:\n\n{description}"
    )));
    Ok(State::from_messages(messages))
}
