//! Random sequences of transitions, compared with a model that is written as a table.

use std::time::Duration;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::domain::Owner;

/// Each legal step: its name, the states that it may begin in, and the state that it leads to.
const LEGAL: [(&str, &str, &str); 12] = [
    ("Start", "stopped", "starting"),
    ("Started", "creating starting", "running"),
    ("Pause", "running", "paused"),
    ("Resume", "paused", "running"),
    ("Use", "running", "running"),
    ("Stop", "running paused starting restoring", "stopping"),
    ("Die", "running paused", "stopping"),
    ("Stopped", "stopping", "stopped"),
    ("Restore", "running paused stopped", "restoring"),
    ("Restored", "restoring", "running"),
    ("LoseStorage", "stopped", "stopped"),
    ("Destroy", "creating running paused stopping stopped starting restoring destroying", "destroying"),
];

/// What a user or a quota can observe of a sandbox.
#[derive(Debug, PartialEq)]
struct Model {
    state: &'static str,
    holds_room: bool,
    starts: u64,
    storage_lost: bool,
    unit: String,
}

impl Model {
    fn of(record: &Record) -> Self {
        Self {
            state: record.state.name(),
            holds_room: record.awake,
            starts: record.details.starts,
            storage_lost: record.details.storage_lost,
            unit: record.unit.clone(),
        }
    }

    /// Takes the step if it is legal, and says whether it was.
    fn step(&mut self, transition: &Transition) -> bool {
        let text = format!("{transition:?}");
        let name = text.split(['(', ' ']).next().unwrap();
        let (_, sources, target) = LEGAL.into_iter().find(|(step, ..)| *step == name).unwrap();
        if !sources.split(' ').any(|source| source == self.state) {
            return false;
        }
        self.state = target;
        if target != "destroying" {
            self.holds_room = target != "stopped";
        }
        if name == "Started" || name == "Restored" {
            self.starts += 1;
            self.storage_lost = false;
        }
        self.storage_lost |= name == "LoseStorage";
        if let Transition::Restored { unit, .. } = transition {
            self.unit.clone_from(unit);
        }
        true
    }
}

fn new_record() -> Record {
    Record {
        id: "id".into(),
        version: 0,
        unit: "first".into(),
        owner: Owner { tenant: "tenant".into(), key: "key".into() },
        state: State::Creating,
        cause: Cause::Requested,
        awake: true,
        labels: Default::default(),
        details: Details::default(),
    }
}

fn any_transition() -> impl Strategy<Value = Transition> {
    let limits = Limits::default();
    let ordinary = prop::sample::select(vec![
        Transition::Started,
        Transition::Pause,
        Transition::Resume(Wake::ForUse),
        Transition::Resume(Wake::ForCopy),
        Transition::Use,
        Transition::Stop(Cause::Idle),
        Transition::Stop(Cause::Failed),
        Transition::Die { detail: "killed".into() },
        Transition::Stopped,
        Transition::Start { limits, wake: Wake::ForUse },
        Transition::Start { limits, wake: Wake::ForCopy },
        Transition::Restore { cause: Cause::Restored, limits },
        Transition::LoseStorage { detail: "gone".into() },
    ]);
    let restored = |number: u8| Transition::Restored { unit: number.to_string(), request_id: String::new() };
    // A destroy ends all that is of interest, so it is rare.
    prop_oneof![
        200 => ordinary,
        20 => any::<u8>().prop_map(restored),
        1 => Just(Transition::Destroy(Cause::Requested)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_sandbox_follows_the_model(transitions in prop::collection::vec(any_transition(), 0..200)) {
        let mut record = new_record();
        let mut model = Model::of(&record);
        for transition in transitions {
            let is_legal = model.step(&transition);
            let next = record.after(transition, SystemTime::UNIX_EPOCH);
            prop_assert_eq!(next.is_ok(), is_legal);
            record = next.unwrap_or(record);
            prop_assert_eq!(&Model::of(&record), &model);

            if record.details.storage_lost {
                prop_assert_eq!(&record.details.stop_detail, "gone");
                prop_assert_eq!(record.details.stop_cause, i32::from(Cause::StorageLost));
            }
            if record.state == State::Stopped {
                prop_assert!(record.details.idle_since.is_some() && !record.details.stop_after_copy);
            }
        }
    }
}

#[test]
fn a_start_for_a_copy_leaves_no_trace_but_the_count_of_starts() {
    let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
    let take = |record: Record, steps: Vec<Transition>, time| {
        steps.into_iter().fold(record, |record, step| record.after(step, time).unwrap())
    };
    let died = Transition::Die { detail: "killed".into() };
    let stopped = take(new_record(), vec![Transition::Started, died, Transition::Stopped], at(1));

    let start = Transition::Start { limits: Limits::default(), wake: Wake::ForCopy };
    let copying = take(stopped.clone(), vec![start, Transition::Started], at(2));
    assert!(copying.is_awake_only_for_copy());
    let after = take(copying, vec![Transition::Stop(Cause::Idle), Transition::Stopped], at(3));
    assert_eq!(after.details, Details { starts: 2, ..stopped.details });
}
