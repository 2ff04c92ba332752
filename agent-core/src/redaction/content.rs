//! Cleaning messages, results, decisions and whole states.

use serde_json::{Map, Value};

use super::{Pass, Redactor};
use crate::{
    Block, Decision, Message, Native, Result, Role, State, ToolCall, ToolError,
    state::{PendingCall, Phase},
};

/// The fields in which providers repeat a reply's words. Their other fields are ids and ciphertext.
const WORDED_FIELDS: [&str; 5] = ["text", "summary", "reasoning", "thinking", "refusal"];

impl Redactor {
    /// Cleans a user's prompt. Like the methods below, it fails if it finds data of a blocked kind,
    /// and has then still cleaned everything.
    pub(crate) fn prompt(&self, text: &mut String) -> Result<()> {
        let mut pass = self.pass();
        pass.text(text);
        pass.verdict("the prompt")
    }

    pub(crate) fn decision(&self, decision: &mut Decision) -> Result<()> {
        let mut pass = self.pass();
        match decision {
            Decision::Approve => {}
            Decision::Edit { arguments, .. } => pass.json(arguments),
            Decision::Reject { message } | Decision::Respond { message } => pass.text(message),
        }
        pass.verdict("the decision")
    }

    /// Cleans a conversation that was held elsewhere, where its model may have seen anything.
    pub(crate) fn history(&self, messages: &mut [Message]) -> Result<()> {
        let mut pass = self.pass();
        messages.iter_mut().for_each(|message| pass.message(message, true));
        pass.verdict("the history")
    }

    /// Cleans the model's reply, with the arguments of its calls to `prose_tools`. Other calls must
    /// run as the model wrote them.
    pub(crate) fn reply(&self, message: &mut Message, prose_tools: &[String]) -> Result<()> {
        let redactor = self.for_replies();
        let mut pass = redactor.pass();
        pass.reply(message, |call| prose_tools.contains(&call.name));
        pass.blocked.retain(|kind| kind.checks_whole_replies());
        pass.verdict("the model's reply")
    }

    /// Cleans what a tool returned. Blocked data turns it into an error.
    pub(crate) fn output(&self, output: Result<Vec<Block>, ToolError>) -> Result<Vec<Block>, ToolError> {
        match output {
            Ok(mut blocks) => {
                let mut pass = self.pass();
                pass.blocks(&mut blocks);
                let verdict = pass.verdict("the call ran, but its result");
                verdict.map(|()| blocks).map_err(|error| ToolError::new(error.to_string()))
            }
            Err(ToolError::Correctable(message)) => Err(ToolError::new(self.text(message))),
            other => other,
        }
    }

    /// Cleans all of a state, with those of its subagents.
    pub(crate) fn state(&self, state: &mut State) -> Result<()> {
        self.state_from(0, state)
    }

    /// Cleans what a step may have added to a state that was clean before it.
    pub(crate) fn latest(&self, state: &mut State) -> Result<()> {
        let reply = state.messages().iter().rposition(|message| message.role == Role::Assistant);
        self.state_from(reply.filter(|_| state.phase != Phase::Start).unwrap_or(0), state)
    }

    fn state_from(&self, first: usize, state: &mut State) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let mut pass = self.pass();
        pass.state(first, state);
        pass.verdict("the message")
    }
}

impl Pass<'_> {
    fn state(&mut self, first: usize, state: &mut State) {
        let is_supplied = state.phase == Phase::Start && state.usage().total() == 0;
        for index in first..state.messages().len() {
            let mut message = state.messages()[index].clone();
            if self.changes_in(|pass| pass.message(&mut message, is_supplied)) {
                state.messages_mut()[index] = message;
            }
        }
        for PendingCall { invocation, progress } in state.phase.calls_mut() {
            if progress.edited {
                self.arguments(&mut invocation.call);
            }
            if let Some(result) = &mut progress.result {
                self.blocks(&mut result.blocks);
            }
        }
        for child in state.children.lock().values_mut() {
            self.state(0, child);
        }
    }

    /// The replies of this run's own model were cleaned as they came.
    fn message(&mut self, message: &mut Message, is_supplied: bool) {
        if message.role != Role::Assistant {
            self.blocks(&mut message.blocks);
        } else if is_supplied {
            let redactor = self.redactor.for_replies();
            let mut pass = redactor.pass();
            pass.reply(message, |_| true);
            self.changes += pass.changes;
        }
    }

    fn blocks(&mut self, blocks: &mut [Block]) {
        for block in blocks {
            match block {
                Block::Text { text } => self.text(text),
                Block::ToolResult(result) => self.blocks(&mut result.blocks),
                _ => {}
            }
        }
    }

    /// A provider refuses signed reasoning that was changed, so such reasoning is not sent back.
    fn reply(&mut self, message: &mut Message, covers: impl Fn(&ToolCall) -> bool) {
        self.blocks(&mut message.blocks);
        message.blocks.retain_mut(|block| match block {
            Block::ToolCall(call) if covers(call) => {
                self.arguments(call);
                true
            }
            Block::Reasoning { text, native } => {
                let changed = self.changes_in(|pass| {
                    pass.text(text);
                    native.iter_mut().for_each(|native| pass.worded_fields(&mut native.fields));
                });
                native.take_if(|native| changed && is_signed(native));
                true
            }
            Block::Native(native) => {
                !(self.changes_in(|pass| pass.worded_fields(&mut native.fields)) && is_signed(native))
            }
            _ => true,
        });
    }

    fn worded_fields(&mut self, fields: &mut Map<String, Value>) {
        for (name, value) in fields {
            match value {
                Value::String(text) if WORDED_FIELDS.contains(&name.as_str()) => self.text(text),
                Value::Object(inner) => self.worded_fields(inner),
                Value::Array(items) => items
                    .iter_mut()
                    .filter_map(Value::as_object_mut)
                    .for_each(|item| self.worded_fields(item)),
                _ => {}
            }
        }
    }

    fn arguments(&mut self, call: &mut ToolCall) {
        let mut arguments = serde_json::from_str(&call.arguments).unwrap_or_default();
        if self.changes_in(|pass| pass.json(&mut arguments)) {
            call.arguments = arguments.to_string();
        }
    }

    fn json(&mut self, value: &mut Value) {
        match value {
            Value::String(text) => self.text(text),
            Value::Number(number) => {
                let mut text = number.to_string();
                if self.changes_in(|pass| pass.text(&mut text)) {
                    *value = text.into();
                }
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.json(item)),
            Value::Object(fields) => {
                for (mut name, mut field) in std::mem::take(fields) {
                    self.text(&mut name);
                    self.json(&mut field);
                    fields.insert(name, field);
                }
            }
            Value::Null | Value::Bool(_) => {}
        }
    }

    /// Whether `clean` changed anything.
    fn changes_in(&mut self, clean: impl FnOnce(&mut Self)) -> bool {
        let before = self.changes;
        clean(self);
        self.changes > before
    }
}

fn is_signed(native: &Native) -> bool {
    serde_json::to_string(&native.fields).is_ok_and(|json| json.contains("\"signature\":"))
}
