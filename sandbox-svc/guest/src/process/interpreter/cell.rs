//! Takes one cell from its admission to its end.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use berth_proto::{
    error,
    limits::{CELL_RESULT_BYTES, CELL_RESULTS},
    v1::{CellError, Command, End, EndKind, Notice, NoticeKind, Reason, cell_output::Kind, command::Program},
};
use tokio::{sync::mpsc, time::Instant};
use tonic::Status;

use super::{
    contexts::Context,
    kernel::{Done, Kernel},
};
use crate::{
    idle::Busy,
    ledger, lock,
    process::{
        Process, Processes,
        driver::{Counts, sleep_until},
        handle::{Cause, Control, Phase, to_ledger},
        notice,
    },
};

/// Code may catch an interrupt, or be about to begin when it arrives, so the interrupt is repeated.
const INTERRUPT_EVERY: Duration = Duration::from_secs(1);
/// A cell that has ignored this many interrupts is ended together with its kernel.
const INTERRUPTS: u32 = 5;
/// A kernel closes its socket a moment before its supervisor reports how it ended.
const END_WAIT: Duration = Duration::from_secs(25);

pub(in crate::process) struct CellJob {
    context: Arc<Context>,
    /// The code and then each variable as NAME=VALUE, with a NUL between them.
    request: Vec<u8>,
}

impl CellJob {
    /// Returns the job, if the command is a cell.
    pub(in crate::process) fn of(processes: &Processes, command: &Command) -> Result<Option<Self>, Status> {
        let Some(Program::Cell(cell)) = &command.program else { return Ok(None) };
        let context = processes.contexts.find_or_make(&cell.context, &command.working_dir, &command.user)?;
        let variables = command.env.iter().map(|(name, value)| format!("\0{name}={value}"));
        let request = std::iter::once(cell.code.clone()).chain(variables).collect::<String>().into_bytes();
        Ok(Some(Self { context, request }))
    }

    pub(in crate::process) fn bytes(&self) -> usize {
        self.request.len()
    }
}

struct Driver {
    shared: Arc<Processes>,
    process: Arc<Process>,
    context: Arc<Context>,
    controls: mpsc::UnboundedReceiver<Control>,
    deadline: Option<Instant>,
    /// Why the cell is being ended, once it is.
    killed: Option<Cause>,
    notices: Vec<Notice>,
}

/// How a cell ended by itself, if it did.
type Ending = Result<Done, EndKind>;

pub(in crate::process) async fn drive(
    shared: Arc<Processes>,
    process: Arc<Process>,
    job: CellJob,
    controls: mpsc::UnboundedReceiver<Control>,
    timeout: Option<Duration>,
    (busy, record, reserved): (Busy, ledger::Open, usize),
) {
    let CellJob { context, request } = job;
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let before = Counts::read(&shared);
    let mut driver =
        Driver { shared, process, context, controls, deadline, killed: None, notices: Vec::new() };
    let ending = driver.run(request).await;
    let Driver { shared, process, killed, mut notices, .. } = driver;
    let ending = match ending {
        Err(refusal) if matches!(process.state().phase, Phase::Starting) => {
            shared.ledger.forget(record);
            process.state.send_modify(|state| state.phase = Phase::Refused(refusal));
            return lock(&shared.table).settle(&process, reserved);
        }
        Err(refusal) => {
            Ok(Done { error: Some(own_error("InterpreterError", refusal.message())), ..Done::default() })
        }
        Ok(ending) => ending,
    };
    if ending.as_ref().is_ok_and(|done| done.has_dropped_results) {
        let most = crate::size(CELL_RESULT_BYTES as u64);
        let message = format!(
            "Some results were dropped, since a cell keeps {CELL_RESULTS} with {most} in all; save them as files."
        );
        notices.push(notice(NoticeKind::ResultsDropped, message));
    }
    let (mut end, error) = conclude(ending, killed);
    end.notices = notices;
    before.add_notices(&Counts::read(&shared), &shared, killed, &mut end);
    if end.kind() != EndKind::Lost {
        end.notices.extend(shared.background.take_notice());
        end.notices.extend(shared.pending.take());
    }
    shared.ledger.finish(record, to_ledger(&end, process.state().log.length()));
    drop(busy);
    process.state.send_modify(|state| {
        if let Some(error) = error {
            state.add_cell_output(Kind::Error(error));
        }
        state.phase = Phase::Ended(end, std::time::Instant::now());
    });
    lock(&shared.table).settle(&process, reserved);
}

impl Driver {
    async fn run(&mut self, request: Vec<u8>) -> Result<Ending, Status> {
        let context = self.context.clone();
        let _turn = match context.turn.try_lock() {
            Ok(turn) => turn,
            Err(_) => {
                // Its caller is not kept waiting for the cells before it.
                self.process.state.send_modify(|state| state.phase = Phase::Running);
                let Some(turn) = self.unless_killed(context.turn.lock()).await else {
                    return Ok(Ok(Done::default()));
                };
                turn
            }
        };
        let kernel = self.kernel().await?;
        let Some(ready) = self.unless_killed(kernel.ready()).await else { return Ok(Ok(Done::default())) };
        ready?;
        if !std::mem::replace(&mut lock(&context.state).has_variables, true) {
            self.shared.contexts.save();
        }
        let pid = kernel.process.state().pid;
        self.process.state.send_modify(|state| (state.phase, state.pid) = (Phase::Running, pid));
        let ending = self.follow(&kernel, request).await;
        lock(&context.state).used_at = std::time::Instant::now();
        Ok(ending)
    }

    /// Returns the context's kernel, and first starts one if need be.
    async fn kernel(&mut self) -> Result<Arc<Kernel>, Status> {
        if let Some(kernel) = self.context.live_kernel() {
            return Ok(kernel);
        }
        if !self.shared.has_context(&self.context) {
            return Err(error(
                Reason::InvalidArgument,
                "the context was deleted while the cell waited; run it again",
            ));
        }
        self.shared.contexts.make_room_for_kernel(self.shared.settings.memory_bytes);
        let kernel = Kernel::start(&self.shared, &self.context).await?;
        let mut state = lock(&self.context.state);
        let old = state.kernel.replace(kernel.clone());
        let was_evicted = std::mem::take(&mut state.was_evicted);
        if state.has_variables {
            let cause = match old {
                Some(old) => cause_of_end(&old),
                None if was_evicted => "its interpreter was ended to make room for other contexts",
                None => "the sandbox was stopped or restored",
            };
            let message =
                format!("The variables of earlier cells are gone, because {cause}; define them again.");
            self.notices.push(notice(NoticeKind::VariablesLost, message));
        }
        Ok(kernel)
    }

    /// Waits for `work`, unless the cell is cancelled or times out first.
    async fn unless_killed<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = std::pin::pin!(work);
        while self.killed.is_none() {
            tokio::select! {
                biased;
                Some(control) = self.controls.recv() => if let Control::Kill(cause) = control {
                    self.killed = Some(cause);
                },
                () = sleep_until(self.deadline) => self.killed = Some(Cause::Timeout),
                result = &mut work => return Some(result),
            }
        }
        None
    }

    async fn follow(&mut self, kernel: &Kernel, request: Vec<u8>) -> Ending {
        let mut result = kernel.run(self.process.clone(), request);
        let mut interrupts = 0;
        loop {
            tokio::select! {
                biased;
                done = &mut result => match done {
                    Ok(done) => return Ok(done),
                    Err(_) => break,
                },
                Some(control) = self.controls.recv() => match control {
                    Control::Kill(cause) if self.killed.is_none() => {
                        (self.killed, self.deadline) = (Some(cause), Some(Instant::now()));
                    }
                    Control::Signal(signal) => kernel.signal(signal),
                    Control::Kill(_) | Control::Resize(..) => {}
                },
                () = sleep_until(self.deadline) => {
                    let cause = *self.killed.get_or_insert(Cause::Timeout);
                    // A kernel that waits for a stalled reader cannot finish, and would be killed with its variables.
                    if interrupts > 0 && self.process.state().log.free() == 0 {
                        self.process.detach();
                    }
                    if interrupts < INTERRUPTS && cause != Cause::Shutdown {
                        kernel.signal(libc::SIGINT);
                    } else {
                        kernel.process.kill(cause);
                    }
                    interrupts += 1;
                    self.deadline = Some(Instant::now() + INTERRUPT_EVERY);
                }
            }
        }
        let _ = tokio::time::timeout(END_WAIT, kernel.process.ended()).await;
        // A restart has asked for the variables to go.
        if !lock(&self.context.state).has_variables {
            return Err(EndKind::Cancelled);
        }
        let cause = if interrupts > INTERRUPTS {
            "the cell did not stop when it was interrupted"
        } else {
            cause_of_end(kernel)
        };
        let message = format!("The context's variables are gone, because {cause}; define them again.");
        self.notices.push(notice(NoticeKind::VariablesLost, message));
        let end = kernel.process.state().end().cloned().unwrap_or_default();
        // A limit on processes or disk is enforced on the kernel, and not on its cell.
        let is_of_limit =
            |notice: &&Notice| matches!(notice.kind(), NoticeKind::ProcessLimit | NoticeKind::DiskLimit);
        self.notices.extend(end.notices.iter().filter(is_of_limit).cloned());
        Err(end.kind())
    }
}

/// Completes "the variables are gone, because".
fn cause_of_end(kernel: &Kernel) -> &'static str {
    match kernel.process.state().end().map(End::kind) {
        Some(EndKind::OutOfMemory) => "the sandbox reached its memory limit",
        Some(EndKind::Lost) => "the sandbox was stopped",
        Some(EndKind::Exited) => "the interpreter exited",
        _ => "the interpreter was killed",
    }
}

/// Returns a cell's end, and its error. Every end but a success has an error, so that one test tells them apart.
fn conclude(ending: Ending, killed: Option<Cause>) -> (End, Option<CellError>) {
    let named = |kind, name, value| {
        let raised = ending.as_ref().ok().and_then(|done| done.error.as_ref());
        let traceback = raised.map(|error| error.traceback.clone()).unwrap_or_default();
        (kind, Some(CellError { traceback, ..own_error(name, value) }))
    };
    let (kind, error) = match (killed, &ending) {
        (Some(Cause::Timeout), _) => named(EndKind::TimedOut, "TimeoutError", "the cell passed its timeout"),
        (Some(Cause::Shutdown), _) | (_, Err(EndKind::Lost)) => {
            named(EndKind::Lost, "InterpreterError", "the sandbox stopped while the cell ran")
        }
        (Some(_), _) | (_, Err(EndKind::Cancelled)) => {
            named(EndKind::Cancelled, "KeyboardInterrupt", "the cell was cancelled")
        }
        (_, Err(EndKind::OutOfMemory)) => {
            named(EndKind::OutOfMemory, "MemoryError", "the sandbox reached its memory limit")
        }
        (_, Err(_)) => named(EndKind::Exited, "InterpreterError", "the interpreter ended while the cell ran"),
        (None, Ok(done)) => (EndKind::Exited, done.error.clone()),
    };
    let exit_code = (kind == EndKind::Exited).then_some(error.is_some().into());
    (End { kind: kind.into(), exit_code, ended_at: Some(SystemTime::now().into()), ..End::default() }, error)
}

fn own_error(name: &str, value: &str) -> CellError {
    CellError { name: name.into(), value: value.into(), traceback: String::new() }
}
