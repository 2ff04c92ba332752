//! Starts a kernel, and passes what it prints and reports to the cell that it is running.

use std::{
    os::unix::net,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::UNIX_EPOCH,
};

use berth_proto::{
    error,
    guest::{KernelReport, kernel_report::Report},
    limits::{CELL_ERROR_BYTES, CELL_RESULT_BYTES, CELL_RESULTS},
    reason_of,
    v1::{Argv, CellError, Command, OutputMode, Reason, StartRequest, cell_output::Kind, command::Program},
};
use bytes::Bytes;
use prost::Message;
use rustix::process::{Signal, kill_process_group};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    sync::{mpsc, oneshot, watch},
};
use tonic::Status;

use super::contexts::Context;
use crate::{
    frames,
    process::{Origin, Process, Processes, handle::Cause, launch, pipes::Pipes},
    user,
};

const SOURCE: &str = include_str!("kernel.py");
/// A cell's code can write to the kernel's socket too, so a report may claim any length.
const LONGEST_REPORT: usize = CELL_RESULT_BYTES + CELL_ERROR_BYTES;
/// This much of what a kernel prints before it is ready is kept, to explain a failure to start.
const FIRST_WORDS_BYTES: usize = 2000;
const EXIT_WAIT: std::time::Duration = std::time::Duration::from_secs(2);

pub(super) struct Kernel {
    pub(super) process: Arc<Process>,
    work: mpsc::UnboundedSender<Work>,
    /// This is set once the kernel is ready, or with what it printed if it ended before that.
    start: watch::Receiver<Option<Result<(), String>>>,
}

struct Work {
    request: Vec<u8>,
    cell: Arc<Process>,
    done: oneshot::Sender<Done>,
}

/// What a kernel says of a cell that has ended.
#[derive(Default)]
pub(super) struct Done {
    pub(super) error: Option<CellError>,
    pub(super) has_dropped_results: bool,
}

impl Kernel {
    pub(super) async fn start(processes: &Arc<Processes>, context: &Context) -> Result<Arc<Self>, Status> {
        for program in ["python3", "python"] {
            match Self::start_program(processes, context, program).await {
                Err(refusal) if reason_of(&refusal) == Some(Reason::ProgramNotFound) => {}
                started => return started,
            }
        }
        let message = "the sandbox has neither `python3` nor `python` on its PATH; use an image with Python 3.7 or later";
        Err(error(Reason::ProgramNotFound, message))
    }

    async fn start_program(
        processes: &Arc<Processes>,
        context: &Context,
        program: &str,
    ) -> Result<Arc<Self>, Status> {
        static STARTED: AtomicU64 = AtomicU64::new(0);
        let (number, now) =
            (STARTED.fetch_add(1, Ordering::Relaxed), UNIX_EPOCH.elapsed().unwrap_or_default());
        let uid = user::named(&context.user)?.uid;
        let (pipes, [stdout, stderr]) = Pipes::open(false, uid).map_err(launch::no_resources)?;
        let (ours, theirs) = net::UnixStream::pair().map_err(launch::no_resources)?;
        let socket = ours.set_nonblocking(true).and_then(|()| UnixStream::from_std(ours));
        let socket = socket.map_err(launch::no_resources)?;
        let command = Command {
            program: Some(Program::Argv(Argv { args: vec![program.into(), "-".into()] })),
            working_dir: context.working_dir.clone(),
            user: context.user.clone(),
            ..Default::default()
        };
        let request = StartRequest {
            process_id: format!("kernel-{}-{number}", now.as_millis()),
            command: Some(command),
            max_output_bytes: 1,
            output_mode: OutputMode::Detached.into(),
            ..Default::default()
        };
        let streams = [stdout, stderr, theirs.into()];
        let (process, _) =
            processes.admit_from(Origin::Interpreter, request, Bytes::from(SOURCE), Some(streams))?;
        let (work, queue) = mpsc::unbounded_channel();
        let (started, start) = watch::channel(None);
        let relay = Relay { process: process.clone(), pipes, socket, received: Vec::new() };
        tokio::spawn(relay.run(started, queue));
        let kernel = Arc::new(Self { process, work, start });
        kernel.process.started().await.map(|()| kernel)
    }

    pub(super) fn is_alive(&self) -> bool {
        self.process.state().end().is_none()
    }

    pub(super) async fn ready(&self) -> Result<(), Status> {
        let start = self.start.clone().wait_for(Option::is_some).await.ok().and_then(|start| start.clone());
        start.unwrap_or(Err(String::new())).map_err(|words| {
            let message = format!(
                "the interpreter did not start ({}); it needs Python 3.7 or later, and about 60 MiB of memory",
                words.trim()
            );
            error(Reason::ProgramNotExecutable, message)
        })
    }

    /// Has the kernel run a cell. The result is an error if the kernel ends first.
    pub(super) fn run(&self, cell: Arc<Process>, request: Vec<u8>) -> oneshot::Receiver<Done> {
        let (done, result) = oneshot::channel();
        let _ = self.work.send(Work { request, cell, done });
        result
    }

    /// The signal is sent from here, since by way of the supervisor it could arrive during the next cell.
    pub(super) fn signal(&self, signal: i32) {
        if let (Some(group), Some(signal)) = (self.process.state().pid, Signal::from_named_raw(signal)) {
            let _ = kill_process_group(group, signal);
        }
    }
}

/// A kernel that nothing refers to any more can never get another cell.
impl Drop for Kernel {
    fn drop(&mut self) {
        self.process.kill(Cause::Cancel);
    }
}

/// The guest's ends of a kernel's streams.
struct Relay {
    process: Arc<Process>,
    pipes: Pipes,
    socket: UnixStream,
    received: Vec<u8>,
}

impl Relay {
    async fn run(
        mut self,
        started: watch::Sender<Option<Result<(), String>>>,
        mut queue: mpsc::UnboundedReceiver<Work>,
    ) {
        let start = self.wait_until_ready().await;
        let mut is_alive = start.is_ok();
        started.send_replace(Some(start));
        while is_alive {
            self.process.state.send_modify(|state| state.is_idle = true);
            // Whatever threads and subprocesses print between cells belongs to none, and must not block them.
            let work = loop {
                tokio::select! {
                    biased;
                    work = queue.recv() => break work,
                    _ = self.pipes.read(usize::MAX) => tokio::task::yield_now().await,
                    report = next_report(&mut self.socket, &mut self.received, &self.process) => if report.is_none() {
                        break None;
                    },
                }
            };
            let Some(Work { request, cell, done }) = work else { break };
            self.process.state.send_modify(|state| state.is_idle = false);
            self.pipes.drain();
            let result = self.run_cell(&request, &cell).await;
            self.pass_on_rest(&cell);
            is_alive = result.map(|result| done.send(result)).is_some();
        }
        // Its socket closes a moment before its end is known, and a kill in between would hide the cause of that end.
        let _ = tokio::time::timeout(EXIT_WAIT, self.process.ended()).await;
        // The kernel may only have closed its socket, and its subprocesses go with it in any case.
        self.process.kill(Cause::Cancel);
    }

    async fn wait_until_ready(&mut self) -> Result<(), String> {
        let mut words = Vec::new();
        loop {
            tokio::select! {
                report = next_report(&mut self.socket, &mut self.received, &self.process) => match report {
                    Some(_) => return Ok(()),
                    None => break,
                },
                (_, data) = self.pipes.read(usize::MAX) => {
                    words.extend(data);
                    words.drain(..words.len().saturating_sub(FIRST_WORDS_BYTES));
                }
            }
        }
        words.extend(self.pipes.drain().into_iter().flat_map(|(_, data)| data));
        Err(String::from_utf8_lossy(&words[words.len().saturating_sub(FIRST_WORDS_BYTES)..]).into())
    }

    /// Returns `None` if the kernel ends before the cell does.
    async fn run_cell(&mut self, request: &[u8], cell: &Process) -> Option<Done> {
        let frame = [&(request.len() as u32).to_le_bytes(), request].concat();
        tokio::select! {
            written = self.socket.write_all(&frame) => written.ok()?,
            _ = self.process.ended() => return None,
        }
        let mut done = Done::default();
        let mut changes = cell.state.subscribe();
        loop {
            let free = changes.borrow_and_update().log.free();
            let report = tokio::select! {
                biased;
                report = next_report(&mut self.socket, &mut self.received, &self.process) => report?,
                (stream, data) = self.pipes.read(free), if free > 0 => {
                    cell.state.send_modify(|state| state.log.append(stream, &data));
                    tokio::task::yield_now().await;
                    continue;
                }
                _ = changes.changed(), if free == 0 => continue,
            };
            match report {
                Report::Result(result) => {
                    let (count, bytes) = cell.state().cell.size();
                    if count < CELL_RESULTS && bytes + result.encoded_len() <= CELL_RESULT_BYTES {
                        // What was printed before a result is in the pipes by now, and so comes first.
                        self.pass_on_rest(cell);
                        cell.state.send_modify(|state| state.add_cell_output(Kind::Result(result)));
                    } else {
                        done.has_dropped_results = true;
                    }
                }
                Report::Dropped(_) => done.has_dropped_results = true,
                Report::Waiting(_) => tokio::select! {
                    written = self.socket.write_all(&[0]) => written.ok()?,
                    _ = self.process.ended() => return None,
                },
                Report::Error(error) => done.error = Some(error),
                Report::Done(count) => {
                    cell.state.send_modify(|state| state.cell.execution_count = count);
                    return Some(done);
                }
                Report::Ready(_) => {}
            }
        }
    }

    fn pass_on_rest(&mut self, cell: &Process) {
        for (stream, data) in self.pipes.drain() {
            cell.state.send_modify(|state| state.log.append(stream, &data));
        }
    }
}

/// Returns `None` once the kernel has ended, or has sent anything but a report. It is cancel safe.
async fn next_report(socket: &mut UnixStream, received: &mut Vec<u8>, kernel: &Process) -> Option<Report> {
    loop {
        if let Some(KernelReport { report }) = frames::take(received).ok()? {
            received.shrink_to(64 << 10);
            return report;
        }
        received.reserve(64 << 10);
        let read = tokio::select! {
            biased;
            read = socket.read_buf(received) => read.ok()?,
            // A child that the kernel has forked may hold the socket open.
            _ = kernel.ended() => 0,
        };
        if read == 0 || received.len() > LONGEST_REPORT {
            return None;
        }
    }
}
