//! Running an agent inside a tool call, with its state kept in the caller's.

use std::sync::Arc;

use futures_util::future::join_all;

use crate::{
    Agent, Context, Error, ErrorKind, State, Status, ToolError,
    middleware::{memory, skills},
    run::StateLocation,
    shared::Handle,
    state::Children,
};

impl Agent {
    /// Runs this agent on `prompt` as a subagent, from inside a tool, and returns its finished state.
    ///
    /// It shares the caller's state files, checkpoints, guards, limit on tokens and events. If it pauses,
    /// return the error from the tool: the call is made again after the decision, and `delegate`
    /// with the same `name` then goes on where it was, or returns at once if it had finished. So
    /// give each use within one call a name of its own.
    pub async fn delegate(
        &self,
        name: &str,
        prompt: impl Into<String>,
        context: &Context,
    ) -> Result<State, ToolError> {
        let prompt = prompt.into();
        self.delegate_state(name, || Ok(State::new(prompt)), context).await
    }

    pub(crate) async fn delegate_state(
        &self,
        name: &str,
        first_state: impl FnOnce() -> crate::Result<State>,
        context: &Context,
    ) -> Result<State, ToolError> {
        let id = context
            .execution_id()
            .ok_or_else(|| Error::config("`delegate` needs the context of a tool call; use `ask`"))?;
        let key = format!("{id}/{name}");
        let children = context.scope.children.clone();
        let saved = children.lock().remove(&key);
        let mut state = match saved {
            Some(state) => state,
            None => {
                let state = first_state()?;
                inherit_loaded(&state, context);
                state
            }
        };
        state.runner = Some(Arc::new(self.clone()));
        let mut inner = context.of_subagent(name);
        let subagent_path = [&context.scope.location.subagent_path[..], std::slice::from_ref(&key)].concat();
        inner.location = Some(StateLocation { subagent_path, ..context.scope.location.clone() });
        let mut child = ChildLease { children, key, state };
        let failed = |why: &dyn std::fmt::Display| {
            Err(ToolError::new(format!("the subagent {name} gave no answer: {why}")))
        };
        match Box::pin(self.run(&mut child.state, &inner)).await {
            Ok(Status::Finished) => Ok(child.state.clone()),
            Ok(Status::Paused) => Err(ToolError::Paused),
            Ok(status) => failed(&format_args!("it {status}, and may have done part of the work")),
            // Running it again would end the same way, so the parent must find another.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::ContextOverflow | ErrorKind::InvalidResponse | ErrorKind::Blocked
                ) =>
            {
                failed(&error)
            }
            Err(error) => Err(error.into()),
        }
    }
}

/// A subagent with the same skills or memory need not load them again.
fn inherit_loaded(state: &State, context: &Context) {
    let mut slots = state.slots.lock();
    let parent = context.scope.slots.lock();
    slots.copy::<skills::Index>(&parent);
    slots.copy::<memory::Loaded>(&parent);
}

/// Gives the state back even if the future is dropped.
struct ChildLease {
    children: Handle<Children>,
    key: String,
    state: State,
}

impl Drop for ChildLease {
    fn drop(&mut self) {
        self.children.lock().insert(std::mem::take(&mut self.key), std::mem::take(&mut self.state));
    }
}

/// Has the subagents of a cancelled call stop their commands.
pub(super) async fn stop_children(context: &Context) {
    let prefix = format!("{}/", context.execution_id().unwrap_or_default());
    let mut running = Vec::new();
    for (key, child) in context.scope.children.lock().iter() {
        if let Some(name) = key.strip_prefix(&prefix)
            && let Some(agent) = child.runner.as_ref().and_then(|runner| runner.downcast_ref::<Agent>())
            && child.pending_calls().next().is_some()
        {
            running.push((name.to_owned(), agent.clone()));
        }
    }
    let mut stopping = Vec::new();
    for (name, agent) in &running {
        stopping.push(agent.delegate(name, "", context));
    }
    join_all(stopping).await;
}
