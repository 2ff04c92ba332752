//! The stored form of a checkpoint: only what changed since the one before, so a thread's size on
//! disk grows with its content and not with the square of its length.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    Message, State, Usage,
    state::{FileTable, Phase, Progress, Revision, SavedFile, Slots, Version},
};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct CheckpointRecord<'a> {
    version: Version,
    pub(super) at_millis: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    states: Vec<Change<'a>>,
    /// `None` is a deleted file.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    files: BTreeMap<String, Option<SavedFile>>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Change<'a> {
    /// The keys that lead from the thread's state to the subagent's. It is empty for the thread's own.
    #[serde(rename = "lane", skip_serializing_if = "Vec::is_empty")]
    subagent_path: Vec<String>,
    /// How many of the old messages stay, if not all.
    #[serde(skip_serializing_if = "Option::is_none")]
    keep: Option<usize>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    append: Cow<'a, [Message]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    phase: Option<Phase>,
    /// The calls whose progress has changed, by index. It is used when nothing else in the phase has.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    progress: Vec<(usize, Progress)>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    slots: BTreeMap<String, Option<Arc<Value>>>,
    /// The new number of model calls, the usage, and the tokens used before the prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    counts: Option<(u32, Usage, u64)>,
}

impl<'a> CheckpointRecord<'a> {
    /// Makes the record that turns `saved`, a whole thread, into one with `live` at `subagent_path` and with
    /// these files. `saved` is brought up to date. It also returns about how many bytes that removed from it.
    pub(super) fn between(
        saved: &mut State,
        subagent_path: &[String],
        live: &'a State,
        files: &FileTable,
    ) -> (Self, usize) {
        let mut record = Self::default();
        let mut removed_bytes = 0;
        let mut old = saved.files.lock();
        let same = |a: &bytes::Bytes, b: &bytes::Bytes| std::ptr::eq(&a[..], &b[..]) || a == b;
        for (path, content) in differences(&old.0, &files.0, same) {
            record.files.insert(path.clone(), content.clone().map(SavedFile));
            removed_bytes += set(&mut old.0, path, content).map_or(0, |old| old.len());
        }
        drop(old);
        with_subagent(saved, subagent_path, &mut |saved| {
            removed_bytes += compare(saved, subagent_path, live, &mut record.states)
        });
        (record, removed_bytes)
    }

    /// Makes the record that gives the state at `subagent_path` these slots, if `saved` has such a state.
    /// `saved` is brought up to date.
    pub(super) fn of_slots(saved: &mut State, subagent_path: &[String], live: &Slots) -> Self {
        let mut record = Self::default();
        if has_subagent(saved, subagent_path) {
            with_subagent(saved, subagent_path, &mut |saved| {
                let slots = differences(&saved.slots.lock().0, &live.0, |a, b| Arc::ptr_eq(a, b) || a == b);
                if !slots.is_empty() {
                    let change = Change { subagent_path: subagent_path.to_vec(), slots, ..Change::default() };
                    change.apply(saved);
                    record.states.push(change);
                }
            });
        }
        record
    }

    pub(super) fn is_empty(&self) -> bool {
        self.states.is_empty() && self.files.is_empty()
    }

    /// Applies the record, and returns about how many bytes that removed from `state`.
    pub(super) fn apply(self, state: &mut State) -> usize {
        let mut removed_bytes = 0;
        for (path, content) in self.files {
            let old = set(&mut state.files.lock().0, path, content.map(|content| content.0));
            removed_bytes += old.map_or(0, |old| old.len());
        }
        for change in self.states {
            with_subagent(state, &change.subagent_path, &mut |state| removed_bytes += change.apply(state));
        }
        removed_bytes
    }
}

fn has_subagent(state: &State, subagent_path: &[String]) -> bool {
    let [key, rest @ ..] = subagent_path else { return true };
    state.children.lock().get(key).is_some_and(|child| has_subagent(child, rest))
}

fn with_subagent(state: &mut State, subagent_path: &[String], visit: &mut dyn FnMut(&mut State)) {
    match subagent_path {
        [] => visit(state),
        [key, rest @ ..] => with_subagent(state.children.lock().entry(key.clone()).or_default(), rest, visit),
    }
}

fn compare<'a>(
    saved: &mut State,
    subagent_path: &[String],
    live: &'a State,
    changes: &mut Vec<Change<'a>>,
) -> usize {
    let change = Change::between(saved, live);
    let mut removed_bytes = 0;
    if change != Change::default() {
        removed_bytes += change.apply(saved);
        changes.push(Change { subagent_path: subagent_path.to_vec(), ..change });
    }
    saved.revision = Revision(live.revision.0);
    for (key, child) in live.children.lock().iter() {
        let subagent_path = [subagent_path, std::slice::from_ref(key)].concat();
        let mut own = Vec::new();
        removed_bytes +=
            compare(saved.children.lock().entry(key.clone()).or_default(), &subagent_path, child, &mut own);
        own.into_iter().for_each(|change| changes.push(change.into_owned()));
    }
    removed_bytes
}

impl<'a> Change<'a> {
    fn between(saved: &State, live: &'a State) -> Self {
        let old = saved.messages();
        let new = live.messages();
        let keep = if saved.revision == live.revision {
            old.len()
        } else {
            old.iter().zip(new).take_while(|(old, new)| old == new).count()
        };
        let counts = |state: &State| (state.model_calls, *state.usage.lock(), state.tokens_before_prompt);
        let mut change = Self {
            keep: (keep < old.len()).then_some(keep),
            append: Cow::Borrowed(&new[keep..]),
            slots: differences(&saved.slots.lock().0, &live.slots.lock().0, |a, b| {
                Arc::ptr_eq(a, b) || a == b
            }),
            counts: Some(counts(live)).filter(|new| *new != counts(saved)),
            ..Self::default()
        };
        let old = saved.phase.calls();
        let new = live.phase.calls();
        if !new.is_empty()
            && old.iter().map(|call| &call.invocation).eq(new.iter().map(|call| &call.invocation))
        {
            let changed = (0..new.len()).filter(|&index| old[index].progress != new[index].progress);
            change.progress = changed.map(|index| (index, new[index].progress.clone())).collect();
        } else if saved.phase != live.phase {
            change.phase = Some(live.phase.clone());
        }
        change
    }

    fn apply(&self, state: &mut State) -> usize {
        let messages = Arc::make_mut(&mut state.messages);
        let keep = self.keep.unwrap_or(usize::MAX).min(messages.len());
        let removed_messages: usize = messages.drain(keep..).map(|message| json_bytes(&message)).sum();
        messages.extend_from_slice(&self.append);
        if let Some(phase) = &self.phase {
            state.phase = phase.clone();
        }
        for (index, progress) in &self.progress {
            if let Some(call) = state.phase.calls_mut().get_mut(*index) {
                call.progress = progress.clone();
            }
        }
        for (key, value) in &self.slots {
            set(&mut state.slots.lock().0, key.clone(), value.clone());
        }
        if let Some((model_calls, usage, before)) = self.counts {
            state.model_calls = model_calls;
            *state.usage.lock() = usage;
            state.tokens_before_prompt = before;
        }
        let removed_children: usize = state.take_ended_children().iter().map(json_bytes).sum();
        removed_messages + removed_children
    }

    fn into_owned(self) -> Change<'static> {
        let Self { subagent_path, keep, append, phase, progress, slots, counts } = self;
        Change { subagent_path, keep, append: append.into_owned().into(), phase, progress, slots, counts }
    }
}

fn differences<V: Clone>(
    old: &BTreeMap<String, V>,
    new: &BTreeMap<String, V>,
    same: impl Fn(&V, &V) -> bool,
) -> BTreeMap<String, Option<V>> {
    let removed = old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), None));
    let changed = new.iter().filter(|(key, value)| old.get(*key).is_none_or(|old| !same(old, value)));
    removed.chain(changed.map(|(key, value)| (key.clone(), Some(value.clone())))).collect()
}

/// Inserts or removes a value, and returns the old one.
fn set<V>(map: &mut BTreeMap<String, V>, key: String, value: Option<V>) -> Option<V> {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    }
}

fn json_bytes(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}
