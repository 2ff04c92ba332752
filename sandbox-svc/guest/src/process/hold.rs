//! Holds the commands still, for example while the files are read for a copy, so that the copy shows one instant.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use tokio::sync::oneshot;
use tonic::Status;

use super::Processes;
use crate::{lock, supervisor::descendants::Table, user};

/// A copy's reader sets its pace, and a slow one must not stall the user's work for longer than this.
const LONGEST_HOLD: Duration = Duration::from_mins(1);
/// A process stops only once its system call has returned, and one that waits for a child may never do so.
const STOP_WAIT: Duration = Duration::from_millis(250);

/// Copies can overlap, so the processes go on only when the last hold ends.
static HELD: Mutex<Held> = Mutex::new(Held { holds: 0, stopped: Vec::new() });

struct Held {
    holds: usize,
    /// The processes that a hold has stopped, parents first. Jobs that the user had stopped are not among them.
    stopped: Vec<Pid>,
}

pub(super) struct Hold;

impl Hold {
    fn begin(supervisors: &[Pid]) -> Self {
        lock(&HELD).holds += 1;
        let began = Instant::now();
        while began.elapsed() < STOP_WAIT && stop_below(supervisors) {
            std::thread::sleep(Duration::from_millis(1));
        }
        Self
    }
}

/// Stops the supervisors' descendants, and returns whether any was still running.
fn stop_below(supervisors: &[Pid]) -> bool {
    let mut table = Table::read();
    let members = supervisors.iter().flat_map(|&supervisor| table.below(supervisor));
    let running: Vec<Pid> =
        members.filter(|member| member.alive && !member.stopped).map(|member| member.pid).collect();
    let mut held = lock(&HELD);
    for &pid in &running {
        if kill_process(pid, Signal::STOP).is_ok() && !held.stopped.contains(&pid) {
            held.stopped.push(pid);
        }
    }
    !running.is_empty()
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut held = lock(&HELD);
        held.holds -= 1;
        if held.holds == 0 {
            // Children go first, so that no shell ever sees a stopped job.
            for pid in held.stopped.drain(..).rev() {
                let _ = kill_process(pid, Signal::CONT);
            }
        }
    }
}

impl Processes {
    /// Holds every command that has been started, until the result is dropped.
    pub(crate) async fn hold(&self) -> Result<oneshot::Sender<()>, Status> {
        let (release, released) = oneshot::channel();
        if let Some(hold) = self.begin_hold().await? {
            tokio::spawn(async move {
                let _ = tokio::time::timeout(LONGEST_HOLD, released).await;
                drop(hold);
            });
        }
        Ok(release)
    }

    /// Works like [`Self::hold`], with no time limit. It returns `None` if no command has a process left.
    pub(super) async fn begin_hold(&self) -> Result<Option<Hold>, Status> {
        let supervisors: Vec<Pid> =
            self.list().iter().filter_map(|process| process.state().supervisor).collect();
        if supervisors.is_empty() {
            return Ok(None);
        }
        self.threads.run_as(&user::root(), move || Ok(Some(Hold::begin(&supervisors)))).await
    }
}
