//! Seeded mutation, for the tests of Berth's parsers. `scripts/fuzz` runs each test whose name starts with `fuzz_`.

mod rng;

use std::{
    env,
    io::{self, Write},
    panic::{self, AssertUnwindSafe},
    process,
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

pub use rng::Rng;

/// A case takes milliseconds, so this is a hang even on a busy machine.
const CASE_TIME: Duration = Duration::from_secs(30);

/// Runs `cases` cases, or as many more as fit in `BERTH_FUZZ_SECONDS`. Their seeds count up from `BERTH_FUZZ_SEED`.
///
/// `case` says whether the parser accepted its input. Both answers must occur, or the inputs miss their mark.
pub fn run(cases: u64, mut case: impl FnMut(&mut Rng) -> bool) {
    let (first, time) = (setting("BERTH_FUZZ_SEED"), Duration::from_secs(setting("BERTH_FUZZ_SECONDS")));
    let name = thread::current().name().unwrap_or("fuzz_").to_owned();
    let (seeds, watched) = mpsc::channel();
    let test = name.clone();
    thread::spawn(move || watch(&test, &watched));
    let (began, mut done, mut accepted) = (Instant::now(), 0, 0);
    while done < cases || began.elapsed() < time {
        let seed = first.wrapping_add(done);
        seeds.send(seed).unwrap();
        match panic::catch_unwind(AssertUnwindSafe(|| case(&mut Rng::new(seed)))) {
            Ok(was_accepted) => accepted += u64::from(was_accepted),
            Err(_) => panic!("{}", advice(&name, seed, "failed")),
        }
        done += 1;
    }
    println!("{name}: {done} cases, {accepted} accepted");
    assert!(0 < accepted && accepted < done, "{accepted} of {done} inputs were accepted; change the samples");
}

/// A thread that hangs cannot be stopped, so the whole program is.
fn watch(name: &str, seeds: &Receiver<u64>) {
    let Ok(mut seed) = seeds.recv() else { return };
    loop {
        match seeds.recv_timeout(CASE_TIME) {
            Ok(next) => seed = next,
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {
                // The test harness would swallow `eprintln!`.
                let _ = writeln!(io::stderr(), "{}", advice(name, seed, "hangs"));
                process::exit(1);
            }
        }
    }
}

fn advice(name: &str, seed: u64, fault: &str) -> String {
    format!("seed {seed} {fault}; repeat it with: BERTH_FUZZ_SEED={seed} cargo test --workspace {name}")
}

fn setting(name: &str) -> u64 {
    env::var(name).map_or(0, |text| text.parse().unwrap_or_else(|_| panic!("set {name} to a whole number")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "seed 7 failed; repeat it with: BERTH_FUZZ_SEED=7")]
    fn a_failure_names_the_seed_that_repeats_it() {
        let unlucky = Rng::new(7).below(usize::MAX);
        run(10, |rng| {
            assert_ne!(rng.below(usize::MAX), unlucky);
            true
        });
    }

    #[test]
    #[should_panic(expected = "0 of 10 inputs were accepted")]
    fn inputs_that_are_all_refused_prove_nothing() {
        run(10, |_| false);
    }
}
