//! Calls that wait for a person. The wait is part of the state, so any process can end it.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Block, Error, ErrorKind, Result, State, ToolCall, ToolResult, state::PendingCall};

/// What a person is asked about a call, as [`Middleware::gate`](crate::Middleware::gate) returns it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Gate {
    /// Why the call needs a decision.
    pub description: String,
    /// The decisions that may be made.
    pub allowed: Vec<DecisionKind>,
}

impl Gate {
    /// A gate that allows all four decisions.
    pub fn new(description: impl Into<String>) -> Self {
        use DecisionKind::*;
        Self { description: description.into(), allowed: vec![Approve, Edit, Reject, Respond] }
    }
}

/// A call that waits for a [`Decision`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Approval {
    /// Names it in [`State::decide`].
    pub id: String,
    /// The subagents that it comes through, outermost first. Empty for the agent's own call.
    pub subagents: Vec<String>,
    /// What the model asked for.
    pub call: ToolCall,
    /// What the person is asked.
    #[serde(flatten)]
    pub gate: Gate,
}

/// A person's answer to an [`Approval`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Decision {
    /// Run the call.
    Approve,
    /// Run another call instead. The model is told which.
    #[non_exhaustive]
    Edit {
        /// The tool, if not the same.
        #[serde(default)]
        name: Option<String>,
        /// All of its arguments, as an object.
        arguments: Value,
    },
    /// Do not run it. The model gets an error.
    #[non_exhaustive]
    Reject {
        /// The reason, which may be empty.
        #[serde(default)]
        message: String,
    },
    /// Do not run it, and answer in the tool's place.
    #[non_exhaustive]
    Respond {
        /// The result that the model gets.
        message: String,
    },
}

impl Decision {
    /// Run the same tool with these arguments.
    pub fn edit(arguments: Value) -> Self {
        Self::Edit { name: None, arguments }
    }

    /// Run another tool.
    pub fn edit_as(name: impl Into<String>, arguments: Value) -> Self {
        Self::Edit { name: Some(name.into()), arguments }
    }

    /// Do not run it, for this reason.
    pub fn reject(message: impl Into<String>) -> Self {
        Self::Reject { message: message.into() }
    }

    /// Give the model this in place of the tool's result.
    pub fn respond(message: impl Into<String>) -> Self {
        Self::Respond { message: message.into() }
    }

    /// Its kind.
    pub fn kind(&self) -> DecisionKind {
        match self {
            Self::Approve => DecisionKind::Approve,
            Self::Edit { .. } => DecisionKind::Edit,
            Self::Reject { .. } => DecisionKind::Reject,
            Self::Respond { .. } => DecisionKind::Respond,
        }
    }
}

/// The kinds of [`Decision`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DecisionKind {
    Approve,
    Edit,
    Reject,
    Respond,
}

impl std::fmt::Display for DecisionKind {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Approval {
    fn check(&self, decision: &Decision) -> Result<()> {
        let (name, kind) = (&self.call.name, decision.kind());
        if !self.gate.allowed.contains(&kind) {
            let allowed: Vec<_> = self.gate.allowed.iter().map(ToString::to_string).collect();
            return Err(invalid(format!(
                "{kind} is not allowed for {name}; choose from: {}",
                allowed.join(", ")
            )));
        }
        match decision {
            Decision::Edit { arguments, .. } if !arguments.is_object() => {
                Err(invalid(format!("the edited arguments of {name} must be a JSON object")))
            }
            _ => Ok(()),
        }
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidDecision, message)
}

impl State {
    /// The calls that wait for a decision, with those of subagents. While there is one, no call runs.
    pub fn approvals(&self) -> Vec<Approval> {
        let (mut approvals, children) = (Vec::new(), self.children.lock());
        for (_, PendingCall { invocation, progress }) in self.phase.unfinished() {
            let id = &invocation.execution_id;
            approvals.extend(progress.gate.clone().map(|gate| Approval {
                id: id.clone(),
                subagents: Vec::new(),
                call: invocation.call.clone(),
                gate,
            }));
            for (key, child) in children.iter() {
                let Some(name) = key.strip_prefix(id).and_then(|rest| rest.strip_prefix('/')) else {
                    continue;
                };
                for mut approval in child.approvals() {
                    approval.subagents.insert(0, name.into());
                    approvals.push(approval);
                }
            }
        }
        approvals
    }

    /// Answers the approval with this id.
    pub fn decide(&mut self, id: &str, decision: Decision) -> Result<()> {
        let approval = self.approvals().into_iter().find(|approval| approval.id == id);
        let missing =
            || invalid(format!("no call waits under the id {id:?}; it may have been decided already"));
        approval.ok_or_else(missing)?.check(&decision)?;
        self.apply_decision(id, &decision);
        Ok(())
    }

    /// Answers every approval, in the order of [`Self::approvals`]. If one answer is wrong, none counts.
    pub fn decide_all(&mut self, decisions: impl IntoIterator<Item = Decision>) -> Result<()> {
        let (approvals, decisions) = (self.approvals(), Vec::from_iter(decisions));
        if approvals.len() != decisions.len() {
            let (waiting, given) = (approvals.len(), decisions.len());
            return Err(invalid(format!(
                "{waiting} call(s) wait and {given} decision(s) were given; give one for each"
            )));
        }
        let pairs = || approvals.iter().zip(&decisions);
        pairs().try_for_each(|(approval, decision)| approval.check(decision))?;
        pairs().for_each(|(approval, decision)| self.apply_decision(&approval.id, decision));
        Ok(())
    }

    fn apply_decision(&mut self, id: &str, decision: &Decision) {
        let own = self.phase.calls_mut().iter_mut().find(|call| call.invocation.execution_id == id);
        let Some(PendingCall { invocation, progress }) = own else {
            return self.children.lock().values_mut().for_each(|child| child.apply_decision(id, decision));
        };
        let call = &mut invocation.call;
        progress.gate = None;
        match decision {
            Decision::Approve => progress.approved = true,
            Decision::Edit { name, arguments } => {
                *call = ToolCall::new(&call.id, name.as_ref().unwrap_or(&call.name), &arguments.to_string());
                progress.edited = true;
            }
            Decision::Reject { message } => {
                let text = format!("User rejected the tool call, so it was not run. {message}");
                progress.result = Some(ToolResult::error(call, text.trim_end()));
            }
            Decision::Respond { message } => {
                progress.result = Some(ToolResult::success(call, vec![Block::text(message)]));
            }
        }
    }
}
