//! Limits on how often the model or a tool is called.

use std::collections::BTreeMap;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{
    Block, Context, Invocation, Message, Middleware, ModelRequest, NextModel, NextTool, Reply, Result, Role,
    Slot, State, ToolError, tools::Output,
};

/// A limit on calls for each prompt, or for a whole thread. Subagents' calls do not count.
#[derive(Clone, Debug)]
#[must_use]
pub struct CallLimit {
    subject: Subject,
    most: u32,
    per_thread: bool,
}

#[derive(Clone, Debug, PartialEq)]
enum Subject {
    Model,
    Tools,
    Tool(String),
}

/// The ids of the tool calls that each limit has let through in this step, so that a resumed call counts once.
#[derive(Default, Serialize, Deserialize)]
struct Open(BTreeMap<String, Vec<String>>);

impl Slot for Open {
    const KEY: &'static str = "berth.calls";
}

/// How many earlier calls each has. A checkpoint holds a changed slot whole, so their ids are not kept.
#[derive(Default, Serialize, Deserialize)]
struct Settled(BTreeMap<String, usize>);

impl Slot for Settled {
    const KEY: &'static str = "berth.call_counts";
}

impl CallLimit {
    /// After this many model calls the run finishes, with an answer that says so.
    pub fn model(most: u32) -> Self {
        Self { subject: Subject::Model, most, per_thread: false }
    }

    /// After this many calls of any tool, each further one gets an error.
    pub fn tools(most: u32) -> Self {
        Self { subject: Subject::Tools, ..Self::model(most) }
    }

    /// After this many calls of one tool, each further one gets an error.
    pub fn tool(name: impl Into<String>, most: u32) -> Self {
        Self { subject: Subject::Tool(name.into()), ..Self::model(most) }
    }

    /// Counts over the whole thread.
    pub fn per_thread(self) -> Self {
        Self { per_thread: true, ..self }
    }

    fn key(&self) -> String {
        let scope = if self.per_thread { "thread" } else { "prompt" };
        match &self.subject {
            Subject::Model => format!("{scope} {} model", self.most),
            Subject::Tools => format!("{scope} {} tools", self.most),
            Subject::Tool(name) => format!("{scope} {} tool {name}", self.most),
        }
    }

    fn with_open<R>(&self, context: &Context, change: impl FnOnce(&mut Vec<String>) -> R) -> Result<R> {
        context.update_slot(|Open(all)| change(all.entry(self.key()).or_default()))
    }

    /// Counts `calls` more, and returns how many may still be made.
    fn settle(&self, context: &Context, calls: usize) -> Result<usize> {
        context.update_slot(|Settled(all)| {
            let count = all.entry(self.key()).or_default();
            *count += calls;
            (self.most as usize).saturating_sub(*count)
        })
    }
}

#[async_trait]
impl Middleware for CallLimit {
    fn concerns(&self) -> Vec<String> {
        if let Subject::Tool(name) = &self.subject { vec![name.clone()] } else { Vec::new() }
    }

    async fn before_agent(&self, _: &mut State, context: &Context) -> Result<()> {
        if !self.per_thread {
            self.with_open(context, Vec::clear)?;
            context.update_slot(|Settled(all)| all.remove(&self.key()))?;
        }
        Ok(())
    }

    async fn before_model(&self, state: &mut State, context: &Context) -> Result<()> {
        let left = self.settle(context, self.with_open(context, std::mem::take)?.len())?;
        if self.subject == Subject::Model && left == 0 {
            let text =
                format!("I stopped before the work was done, at the limit of {} model calls.", self.most);
            state.push(Message::new(Role::Assistant, vec![Block::text(text)]));
            state.finish();
        }
        Ok(())
    }

    async fn wrap_model_call(
        &self,
        request: ModelRequest,
        context: &Context,
        next: NextModel<'_>,
    ) -> Result<Reply> {
        let reply = next.run(request, context).await?;
        if self.subject == Subject::Model {
            self.settle(context, 1)?;
        }
        Ok(reply)
    }

    async fn wrap_tool_call(&self, invocation: Invocation, context: &Context, next: NextTool<'_>) -> Output {
        let (name, id) = (&invocation.call.name, format!("{:.8}", invocation.execution_id));
        let left = self.settle(context, 0)?;
        let admit = |calls: &mut Vec<String>| {
            if !calls.contains(&id) && calls.len() < left {
                calls.push(id.clone());
            }
            calls.contains(&id)
        };
        let applies = self.subject == Subject::Tools
            || matches!(&self.subject, Subject::Tool(limited) if limited == name);
        if applies && !self.with_open(context, admit)? {
            return Err(ToolError::new(format!(
                "the limit of {} calls is reached, so {name} was not run; go on without it",
                self.most
            )));
        }
        next.run(invocation, context).await
    }
}
