//! One process as the API sees it: its state, and the requests that reach its driver.

use std::{
    sync::Arc,
    time::{Instant, SystemTime},
};

use berth_proto::{
    error,
    v1::{self, CellOutput, End, EndKind, OutputMode, Reason, cell_output},
};
use rustix::process::Pid;
use tokio::sync::{Mutex, mpsc, oneshot, watch};
use tonic::Status;

use super::{
    output::OutputLog,
    stdin::{self, Stdin},
};
use crate::ledger::{Digest, Finished, Record};

pub(crate) struct Process {
    pub(super) id: String,
    /// The digest of the request that was made under this id.
    pub(super) request: Digest,
    pub(super) summary: String,
    pub(super) note: String,
    pub(super) started_at: SystemTime,
    pub(super) mode: OutputMode,
    pub(super) room: usize,
    pub(super) state: watch::Sender<State>,
    pub(super) controls: mpsc::UnboundedSender<Control>,
    pub(super) stdin: Mutex<Stdin>,
}

pub(crate) struct State {
    pub(crate) log: OutputLog,
    pub(super) phase: Phase,
    /// This is set while the command or any of its descendants lives.
    pub(super) supervisor: Option<Pid>,
    pub(super) pid: Option<Pid>,
    /// Whether it is an interpreter that waits for a cell.
    pub(super) is_idle: bool,
    pub(crate) cell: CellState,
}

/// What a cell has besides its output.
#[derive(Default)]
pub(crate) struct CellState {
    pub(crate) outputs: Vec<CellOutput>,
    bytes: usize,
    pub(super) execution_count: u64,
}

impl CellState {
    /// Returns the number of outputs, and their size.
    pub(super) fn size(&self) -> (usize, usize) {
        (self.outputs.len(), self.bytes)
    }
}

pub(super) enum Phase {
    Starting,
    /// The command could not be started, and never ran.
    Refused(Status),
    Running,
    Ended(End, Instant),
}

pub(super) enum Control {
    Signal(i32),
    Resize(v1::TerminalSize, oneshot::Sender<()>),
    Kill(Cause),
}

/// Why the guest kills a command.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    Timeout,
    Cancel,
    Shutdown,
    DiskLimit,
    ProcessLimit,
}

impl State {
    pub(super) fn new(log: OutputLog, phase: Phase) -> Self {
        Self { log, phase, supervisor: None, pid: None, is_idle: false, cell: CellState::default() }
    }

    pub(crate) fn memory(&self) -> usize {
        self.log.memory() + self.cell.bytes
    }

    pub(super) fn add_cell_output(&mut self, kind: cell_output::Kind) {
        self.cell.bytes += kind.encoded_len();
        self.cell.outputs.push(CellOutput { offset: self.log.length(), kind: Some(kind) });
    }

    pub(crate) fn end(&self) -> Option<&End> {
        match &self.phase {
            Phase::Ended(end, _) => Some(end),
            _ => None,
        }
    }

    fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Ended(..) | Phase::Refused(_))
    }
}

impl Process {
    /// Adds a notice to the end of a process that has ended.
    pub(super) fn add_notice(&self, notice: v1::Notice) {
        self.state.send_modify(|state| {
            if let Phase::Ended(end, _) = &mut state.phase {
                end.notices.push(notice);
            }
        });
    }

    /// Rebuilds a process of which only the ledger's record is left. One that never finished ends as lost.
    pub(super) fn from_record(id: &str, record: Record) -> Arc<Self> {
        let Finished { kind, code, count } = record.result.unwrap_or_default();
        let kind = EndKind::try_from(i32::from(kind)).ok().filter(|&kind| kind != EndKind::Unspecified);
        let end = End {
            kind: kind.unwrap_or(EndKind::Lost).into(),
            exit_code: (kind == Some(EndKind::Exited)).then_some(code.into()),
            signal: (kind == Some(EndKind::Signalled)).then_some(code.into()),
            ..End::default()
        };
        let state = State::new(OutputLog::forgotten(count), Phase::Ended(end, Instant::now()));
        Arc::new(Self {
            id: id.into(),
            request: record.request,
            summary: String::new(),
            note: String::new(),
            started_at: record.began,
            mode: OutputMode::Unspecified,
            room: 0,
            state: watch::Sender::new(state),
            controls: mpsc::unbounded_channel().0,
            stdin: Mutex::default(),
        })
    }

    pub(crate) fn state(&self) -> watch::Ref<'_, State> {
        self.state.borrow()
    }

    pub(crate) fn describe(&self) -> v1::Process {
        let state = self.state();
        v1::Process {
            id: self.id.clone(),
            summary: self.summary.clone(),
            started_at: Some(self.started_at.into()),
            output_mode: self.mode.into(),
            max_output_bytes: self.room as u32,
            output_bytes: state.log.length(),
            end: state.end().cloned(),
            pid: state.pid.map_or(0, |pid| pid.as_raw_pid() as u32),
            note: self.note.clone(),
            execution_count: state.cell.execution_count,
        }
    }

    /// Waits for `condition`, and fails if the command turns out never to have run.
    pub(crate) async fn until(&self, mut condition: impl FnMut(&State) -> bool) -> Result<(), Status> {
        let mut changes = self.state.subscribe();
        let _ = changes.wait_for(|state| matches!(state.phase, Phase::Refused(_)) || condition(state)).await;
        match &self.state().phase {
            Phase::Refused(status) => Err(status.clone()),
            _ => Ok(()),
        }
    }

    pub(crate) async fn started(&self) -> Result<(), Status> {
        self.until(|state| !matches!(state.phase, Phase::Starting)).await
    }

    pub(crate) async fn ended(&self) -> Result<(), Status> {
        self.until(State::is_over).await
    }

    /// Waits until the command has ended and all its descendants are gone too.
    pub(super) async fn gone(&self) -> Result<(), Status> {
        self.until(|state| state.is_over() && state.supervisor.is_none()).await
    }

    pub(super) fn kill(&self, cause: Cause) {
        // No receiver means that nothing is left to kill.
        let _ = self.controls.send(Control::Kill(cause));
    }

    pub(crate) async fn cancel(&self) -> Result<(), Status> {
        self.kill(Cause::Cancel);
        self.gone().await
    }

    pub(crate) fn signal(&self, signal: i32) -> Result<(), Status> {
        self.control(Control::Signal(signal))
    }

    /// Returns once the terminal is resized, so that input sent afterwards sees the new size.
    pub(crate) async fn resize(&self, size: v1::TerminalSize) -> Result<(), Status> {
        let (done, is_done) = oneshot::channel();
        self.control(Control::Resize(size, done))?;
        let _ = is_done.await;
        Ok(())
    }

    fn control(&self, control: Control) -> Result<(), Status> {
        if self.state().is_over() || self.controls.send(control).is_err() {
            let message =
                format!("process {:?} has ended; cancel it to kill what it left in the background", self.id);
            return Err(error(Reason::ProcessEnded, message));
        }
        Ok(())
    }

    pub(crate) fn acknowledge(&self, offset: u64) {
        self.state.send_modify(|state| state.log.acknowledge(offset));
    }

    /// Has a streamed process keep only its newest output from now on.
    pub(crate) fn detach(&self) {
        self.state.send_modify(|state| state.log.detach());
    }

    pub(crate) async fn write_stdin(
        &self,
        offset: Option<u64>,
        data: &[u8],
        close: bool,
    ) -> Result<u64, Status> {
        let mut stdin = self.stdin.lock().await;
        tokio::select! {
            biased;
            written = stdin.write(offset, data, close) => written,
            // A background child may hold the pipe and never read it.
            _ = self.ended() => Err(stdin::closed()),
        }
    }
}

/// Reduces an end to the part that the ledger keeps.
pub(super) fn to_ledger(end: &End, output_bytes: u64) -> Finished {
    let code = end.exit_code.or(end.signal).unwrap_or(0);
    Finished { kind: end.kind as u8, code: code as u8, count: output_bytes }
}
