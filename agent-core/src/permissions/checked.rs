//! The verdict of every agent's rules on one path, which goes to the backend with the operation.

use std::sync::Arc;

use super::{Mode, Operation, Rules, rebase};

/// A path as it was asked for, and where its links led. Both must pass the rules of every agent.
#[derive(Clone)]
pub(crate) struct CheckedPath {
    pub(crate) asked: String,
    pub(crate) real: String,
    pub(crate) rules: Vec<Arc<Rules>>,
    /// The mildest verdict that refuses. A path that needs approval is refused to a call that has
    /// none, since its links or its kind can change after the call's review.
    pub(crate) refuses_from: Mode,
}

impl CheckedPath {
    fn verdict_at(&self, operation: Operation, name: &str) -> Mode {
        self.rules.iter().map(|rules| rules.at(operation, name)).max().unwrap_or_default()
    }

    pub(crate) fn verdict(&self, operation: Operation) -> Mode {
        self.verdict_at(operation, &self.asked).max(self.verdict_at(operation, &self.real))
    }

    /// Whether `mode` may be the verdict for this path or for anything below it.
    pub(crate) fn may_give(&self, mode: Mode, operation: Operation) -> bool {
        let may_give = |rules: &Rules, name: &str| rules.may_give(mode, operation, name);
        self.rules.iter().any(|rules| may_give(rules, &self.asked) || may_give(rules, &self.real))
    }

    pub(crate) fn may_hold_refused(&self, operation: Operation) -> bool {
        self.may_give(Mode::Deny, operation) || self.may_give(self.refuses_from, operation)
    }

    /// Whether something that was found at or below this path must be left out.
    pub(crate) fn hides(&self, found: &str) -> bool {
        let names = [found, &rebase(found, &self.asked, &self.real)];
        names.iter().any(|name| self.verdict_at(Operation::Read, name) >= self.refuses_from)
    }
}
