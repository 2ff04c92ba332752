//! The result of a check that `berth doctor` shows, and that the service logs when it starts.

/// The result of one check.
#[derive(Clone, Debug)]
pub struct Finding {
    /// How the check went.
    pub verdict: Verdict,
    /// What was found and, unless it is fine, the remedy.
    pub text: String,
}

/// How a check went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The check passed, and nothing needs to be done.
    Fine,
    /// Sandboxes run, with less protection or less room than they should have.
    Warning,
    /// Sandboxes cannot run.
    Broken,
}

impl Finding {
    /// Makes a finding from its verdict and its text.
    pub fn new(verdict: Verdict, text: impl ToString) -> Self {
        Self { verdict, text: text.to_string() }
    }
}
