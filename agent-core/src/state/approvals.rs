//! Listing and deciding the calls that wait for a person. The wait is part of the state, so any process
//! can end it.

use super::PendingCall;
use crate::{Approval, Block, Decision, Error, ErrorKind, Result, State, ToolCall, ToolResult};

impl Approval {
    fn check(&self, decision: &Decision) -> Result<()> {
        let name = &self.call.name;
        let kind = decision.kind();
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
        let mut approvals = Vec::new();
        let children = self.children.lock();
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
        let approvals = self.approvals();
        let decisions = Vec::from_iter(decisions);
        if approvals.len() != decisions.len() {
            let waiting = approvals.len();
            let given = decisions.len();
            return Err(invalid(format!(
                "{waiting} call(s) wait and {given} decision(s) were given; give one for each"
            )));
        }
        for (approval, decision) in approvals.iter().zip(&decisions) {
            approval.check(decision)?;
        }
        for (approval, decision) in approvals.iter().zip(&decisions) {
            self.apply_decision(&approval.id, decision);
        }
        Ok(())
    }

    fn apply_decision(&mut self, id: &str, decision: &Decision) {
        let own = self.phase.calls_mut().iter_mut().find(|call| call.invocation.execution_id == id);
        let Some(PendingCall { invocation, progress }) = own else {
            for child in self.children.lock().values_mut() {
                child.apply_decision(id, decision);
            }
            return;
        };
        let call = &mut invocation.call;
        let gate = progress.gate.take();
        let is_reviewed = gate.as_ref().is_some_and(|gate| gate.needs_reviewer);
        progress.reviewed_files = gate.and_then(|gate| gate.files);
        match decision {
            Decision::Approve => progress.approved = true,
            Decision::Edit { name, arguments } => {
                *call = ToolCall::new(&call.id, name.as_ref().unwrap_or(&call.name), &arguments.to_string());
                progress.edited = true;
                progress.approved = is_reviewed;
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
