//! Random sequences of transitions, applied to a [`Lifecycle`] and to a model of it.
//!
//! The model has no flags: each of its states holds only the data that is valid in it. So a flag that is
//! left set, or cleared too early, shows as a difference between the two.

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::json;

use super::{Lifecycle, Outcome, RunCause, RunEnd, ThreadStatus, Transition};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Activity {
    Running { has_news: bool },
    Stopping,
    Waiting,
    Finished { has_remote_tasks: bool },
    Stopped(ThreadStatus),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Visibility {
    Visible,
    Hidden,
    Erased,
}

#[derive(Clone, Copy, Debug)]
struct Model {
    activity: Activity,
    visibility: Visibility,
    owes_parent: bool,
}

struct Refused;

impl Model {
    fn status(&self) -> ThreadStatus {
        match self.activity {
            Activity::Running { .. } | Activity::Stopping => ThreadStatus::Running,
            Activity::Waiting => ThreadStatus::Waiting,
            Activity::Finished { .. } => ThreadStatus::Finished,
            Activity::Stopped(status) => status,
        }
    }

    /// Returns the run that starts, if one does. A refused transition changes nothing.
    fn apply(&mut self, transition: Transition) -> Result<Option<RunCause>, Refused> {
        use Activity::{Finished, Running, Stopped, Stopping, Waiting};
        use Visibility::{Erased, Hidden, Visible};

        match (self.visibility, self.activity, transition) {
            (_, _, Transition::ParentNotified) => self.owes_parent = false,
            (Visible, _, Transition::Erase) => self.visibility = Erased,

            (Visible, Running { .. } | Stopping, Transition::Restart) => return Ok(Some(RunCause::Restart)),
            (Visible, Running { .. } | Stopping, Transition::Cancel) => self.activity = Stopping,
            (Visible, Running { .. }, Transition::TaskEnded) => self.activity = Running { has_news: true },
            (Visible, Finished { .. }, Transition::TaskEnded) => return Ok(self.start(RunCause::Task)),
            (_, _, Transition::TaskEnded) => {}
            (Visible, Running { .. } | Stopping, Transition::End(end)) => return Ok(self.end(end)),
            (_, Running { .. } | Stopping, Transition::End(_)) => {
                self.activity = Stopped(ThreadStatus::Cancelled);
            }
            (_, Running { .. } | Stopping, _) => return Err(Refused),

            (Visible, _, Transition::Prompt) => return Ok(self.start(RunCause::Prompt)),
            (Visible, _, Transition::Resume) => return Ok(self.start(RunCause::Resume)),
            (Visible, Waiting, Transition::Cancel) => {
                self.activity = Stopping;
                return Ok(Some(RunCause::Resume));
            }
            (_, _, Transition::ReplaceState { has_approvals: true }) => self.activity = Waiting,
            (_, _, Transition::ReplaceState { .. }) => self.activity = Stopped(ThreadStatus::Idle),
            (Visible, _, Transition::Delete) => self.visibility = Hidden,
            (Hidden, _, Transition::Publish) => self.visibility = Visible,
            _ => return Err(Refused),
        }
        Ok(None)
    }

    fn start(&mut self, cause: RunCause) -> Option<RunCause> {
        self.activity = Activity::Running { has_news: false };
        Some(cause)
    }

    fn end(&mut self, end: RunEnd) -> Option<RunCause> {
        if self.activity == Activity::Stopping && end.outcome == Outcome::Paused {
            return Some(RunCause::Resume);
        }
        if end.has_queued_prompt && !matches!(end.outcome, Outcome::Paused | Outcome::Failed) {
            return self.start(RunCause::Prompt);
        }
        if self.activity == (Activity::Running { has_news: true }) && end.outcome == Outcome::Finished {
            return self.start(RunCause::Task);
        }
        self.owes_parent = end.wakes_parent;
        self.activity = match end.outcome {
            Outcome::Finished => Activity::Finished { has_remote_tasks: end.has_remote_tasks },
            Outcome::Paused => Activity::Waiting,
            Outcome::Cancelled => Activity::Stopped(ThreadStatus::Cancelled),
            Outcome::TimedOut => Activity::Stopped(ThreadStatus::TimedOut),
            Outcome::ReachedLimit | Outcome::Failed => Activity::Stopped(ThreadStatus::Failed),
        };
        None
    }
}

fn run_ends() -> impl Strategy<Value = RunEnd> {
    let outcomes = prop::sample::select(vec![
        Outcome::Finished,
        Outcome::Paused,
        Outcome::Cancelled,
        Outcome::TimedOut,
        Outcome::ReachedLimit,
        Outcome::Failed,
    ]);
    (outcomes, any::<[bool; 3]>()).prop_map(
        |(outcome, [has_queued_prompt, has_remote_tasks, wakes_parent])| RunEnd {
            outcome,
            has_queued_prompt,
            has_remote_tasks,
            wakes_parent,
        },
    )
}

/// Little can happen after an erasure, so erasures are rare.
fn transitions() -> impl Strategy<Value = Transition> {
    prop_oneof![
        6 => Just(Transition::Prompt),
        3 => Just(Transition::Resume),
        3 => Just(Transition::Restart),
        6 => Just(Transition::Cancel),
        6 => Just(Transition::TaskEnded),
        16 => run_ends().prop_map(Transition::End),
        3 => Just(Transition::ParentNotified),
        3 => any::<bool>().prop_map(|has_approvals| Transition::ReplaceState { has_approvals }),
        4 => Just(Transition::Publish),
        1 => prop_oneof![Just(Transition::Delete), Just(Transition::Erase)],
    ]
}

fn check_same(thread: Lifecycle, model: &Model) -> Result<(), TestCaseError> {
    let is_cancelling = model.activity == Activity::Stopping || model.visibility == Visibility::Erased;
    let is_hidden = model.visibility != Visibility::Visible;
    let watches = model.activity == Activity::Finished { has_remote_tasks: true };
    let is_running = model.status() == ThreadStatus::Running;
    prop_assert_eq!(thread.status(), model.status());
    prop_assert_eq!(thread.is_cancelling(), is_cancelling);
    prop_assert_eq!(thread.is_hidden(), is_hidden);
    prop_assert_eq!(thread.owes_parent(), model.owes_parent);
    prop_assert_eq!(thread.watches_remote_tasks(), watches);
    prop_assert_eq!(thread.has_work(), is_running || is_hidden || watches || model.owes_parent);
    Ok(())
}

proptest! {
    #![proptest_config(Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_thread_follows_its_model(
        starts_hidden in any::<bool>(),
        transitions in prop::collection::vec(transitions(), 0..40),
    ) {
        let mut thread = if starts_hidden { Lifecycle::unpublished() } else { Lifecycle::default() };
        let mut model = Model {
            activity: Activity::Stopped(ThreadStatus::Idle),
            visibility: if starts_hidden { Visibility::Hidden } else { Visibility::Visible },
            owes_parent: false,
        };
        for transition in transitions {
            let step = thread.apply(transition).ok();
            prop_assert_eq!(step.map(|step| step.run), model.apply(transition).ok(), "at {:?}", transition);
            if let Some(step) = step {
                prop_assert!(step.run.is_none() || (step.next.is_running() && !step.next.is_hidden()));
                // The service reads the record from the database again before each transition.
                thread = serde_json::from_value(json!(step.next)).unwrap();
            }
            check_same(thread, &model)?;
        }
    }
}

#[test]
fn the_state_keeps_its_place_and_its_names_in_a_stored_record() {
    for flag in ["cancelling", "has_news", "has_remote_tasks", "owes_parent", "removing"] {
        let stored = json!({"status": "timed_out", flag: true});
        let record: crate::service::Record = serde_json::from_value(stored).unwrap();
        assert_eq!(record.lifecycle.status(), ThreadStatus::TimedOut);
        let stored_again = json!(record);
        assert_eq!(stored_again["status"], "timed_out");
        assert_eq!(stored_again[flag], true, "{flag}");
    }
}
