//! Limits on how often the model or a tool is called.

mod counts;

pub(crate) use self::counts::Counts;
use crate::Invocation;

const PER_THREAD: &str = "thread";

/// A limit on calls for each prompt, or for a whole thread. The calls of subagents and background
/// tasks count too.
///
/// Add it to the agent itself. If other middleware calls one of its hooks, the run fails.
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

    /// Names its count in a saved state.
    pub(crate) fn key(&self) -> String {
        let scope = if self.per_thread { PER_THREAD } else { "prompt" };
        match &self.subject {
            Subject::Model => format!("{scope} {} model", self.most),
            Subject::Tools => format!("{scope} {} tools", self.most),
            Subject::Tool(name) => format!("{scope} {} tool {name}", self.most),
        }
    }

    pub(crate) fn is_per_thread(key: &str) -> bool {
        key.starts_with(PER_THREAD)
    }

    pub(crate) fn most(&self) -> usize {
        self.most as usize
    }

    /// The one tool that it limits, if it names one.
    pub(crate) fn tool_name(&self) -> Option<&str> {
        match &self.subject {
            Subject::Tool(name) => Some(name),
            Subject::Model | Subject::Tools => None,
        }
    }

    pub(crate) fn covers(&self, call: &Call) -> bool {
        match (&self.subject, call) {
            (Subject::Model, Call::Model) | (Subject::Tools, Call::Tool { .. }) => true,
            (Subject::Tool(limited), Call::Tool { name, .. }) => limited == name,
            _ => false,
        }
    }
}

/// A call that is about to be made.
#[derive(Clone)]
pub(crate) enum Call {
    Model,
    Tool { name: String, id: String },
}

impl Call {
    pub(crate) fn tool(invocation: &Invocation) -> Self {
        Self::Tool { name: invocation.call.name.clone(), id: format!("{:.8}", invocation.execution_id) }
    }
}
