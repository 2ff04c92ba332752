//! The conversation as the model sees it. The stored messages are never rewritten.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Message, Role, Slot, model::strip_thinking};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct View {
    /// The summary stands for the messages before this one.
    pub(crate) cutoff: usize,
    pub(crate) summary: String,
    /// How many messages there were at the last change, whose signed thinking no longer fits.
    pub(super) changed_at: usize,
    /// Short forms of messages, by index.
    pub(super) clipped: BTreeMap<usize, Message>,
    /// Where the history goes: one file for each summary, since no backend can append.
    pub(super) folder: String,
    pub(super) files: u32,
}

impl Slot for View {
    const KEY: &'static str = "berth.view";
}

impl View {
    /// Whether these can be the messages that it was made for. Middleware may have removed some.
    pub(super) fn fits(&self, messages: &[Message]) -> bool {
        let has_role = |index: usize, wanted: &dyn Fn(Role) -> bool| {
            messages.get(index).is_some_and(|found| wanted(found.role))
        };
        self.changed_at <= messages.len()
            && (self.cutoff == 0 || has_role(self.cutoff, &|role| role != Role::Tool))
            && self.clipped.iter().all(|(index, short)| has_role(*index, &|role| role == short.role))
    }

    /// Shows everything again. The history's files stay, and none is written over.
    pub(super) fn emptied(self) -> Self {
        Self { folder: self.folder, files: self.files, ..Self::default() }
    }

    pub(super) fn message<'a>(&'a self, messages: &'a [Message], index: usize) -> &'a Message {
        self.clipped.get(&index).unwrap_or(&messages[index])
    }

    pub(crate) fn apply(&self, messages: &[Message]) -> Vec<Message> {
        let mut shown = Vec::from_iter((self.cutoff > 0).then(|| Message::user(&self.summary)));
        for index in self.cutoff..messages.len() {
            let mut message = self.message(messages, index).clone();
            if index < self.changed_at {
                strip_thinking(&mut message);
            }
            shown.push(message);
        }
        shown
    }
}
