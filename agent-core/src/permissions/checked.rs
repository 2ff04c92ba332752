//! The verdict of every agent's rules on one path, which goes to the backend with the operation.

use std::sync::Arc;

use super::{Mode, Operation, Rules, rebase};
use crate::{
    Context,
    backend::{BackendError, BackendErrorKind, path},
};

/// A path as it was asked for, and where its links led. Both must pass the rules of every agent.
#[derive(Clone)]
pub(crate) struct CheckedPath {
    pub(super) asked: String,
    pub(super) real: String,
    pub(super) rules: Vec<Arc<Rules>>,
    /// The mildest verdict that refuses. A path that needs approval is refused to a call that has
    /// none, since its links or its kind can change after the call's review.
    pub(super) refuses_from: Mode,
}

impl CheckedPath {
    fn verdict_at(&self, operation: Operation, name: &str) -> Mode {
        self.rules.iter().map(|rules| rules.at(operation, name)).max().unwrap_or_default()
    }

    pub(super) fn verdict(&self, operation: Operation) -> Mode {
        self.verdict_at(operation, &self.asked).max(self.verdict_at(operation, &self.real))
    }

    /// Whether `mode` may be the verdict for this path or for anything below it.
    pub(super) fn may_give(&self, mode: Mode, operation: Operation) -> bool {
        let may_give = |rules: &Rules, name: &str| rules.may_give(mode, operation, name);
        self.rules.iter().any(|rules| may_give(rules, &self.asked) || may_give(rules, &self.real))
    }

    pub(super) fn may_hold_refused(&self, operation: Operation) -> bool {
        self.may_give(Mode::Deny, operation) || self.may_give(self.refuses_from, operation)
    }

    /// Whether something that was found at or below this path must be left out.
    pub(super) fn hides(&self, found: &str) -> bool {
        let names = [found, &rebase(found, &self.asked, &self.real)];
        names.iter().any(|name| self.verdict_at(Operation::Read, name) >= self.refuses_from)
    }

    /// `context`, for the backend's work on this path.
    pub(super) fn attached_to(&self, context: &Context) -> Context {
        let mut context = context.clone();
        context.checked = Some(Arc::new(self.clone()));
        context
    }
}

impl Context {
    /// For a backend: whether permissions hide this absolute path of its own from the listing or
    /// search that is running. Hidden results are removed afterwards in any case. A backend that limits
    /// its results should skip them first, so that they neither use up the limit nor show through it.
    pub fn hides(&self, path: &str) -> bool {
        self.checked.as_ref().is_some_and(|checked| checked.hides(&path::join(&self.mount, path)))
    }

    /// For a backend with links: fails unless its `path` still leads to the `real` one that the
    /// permissions let through.
    pub(crate) fn check_destination(&self, path: &str, real: &str) -> Result<(), BackendError> {
        match &self.checked {
            // A path with no links is the one that was asked for, which has passed too.
            Some(checked) if path != real && path::join(&self.mount, real) != checked.real => {
                let message = format!("the links of {} changed during the call; try again", checked.asked);
                Err(BackendError::new(BackendErrorKind::Other, message))
            }
            _ => Ok(()),
        }
    }
}
