//! Commands are admitted here, at most once for each id. Each is then run by a driver task of its own.

mod background;
mod blocked;
mod capture;
mod driver;
mod filters;
mod handle;
mod hold;
mod host_disk;
mod interpreter;
mod launch;
mod notices;
mod output;
mod overruns;
mod pending;
mod pipes;
mod plain;
mod shell;
mod start_command;
mod stdin;
mod table;
pub(crate) mod terminal;
mod unread;

use std::{
    collections::BTreeMap,
    io,
    os::fd::OwnedFd,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use berth_proto::{
    error, limits,
    sandbox::GuestSettings,
    v1::{self, End, EndKind, Notice, NoticeKind, OutputMode, Reason},
};
use bytes::Bytes;
use prost::Message;
use tokio::sync::{Notify, mpsc, watch};
use tonic::Status;

pub(crate) use handle::{Process, State};
pub(crate) use pending::PendingNotices;

use self::{
    background::Background,
    blocked::Blocked,
    capture::Capture,
    driver::Job,
    handle::{Cause, Phase},
    host_disk::HostDiskGuard,
    interpreter::{CellJob, Contexts},
    launch::Launcher,
    output::OutputLog,
    pipes::Pipes,
    stdin::Stdin,
    table::Table,
};
use crate::{
    counters::Counters,
    disk::DiskWatch,
    idle::IdleClock,
    ledger::{self, Ledger, digest},
    lock,
    root::Saver,
    supervisor::Pool,
    user::{self, UserThreads},
};

/// Who has asked for a command.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Caller,
    /// It is the template's start command, which keeps no sandbox awake and reports no notices.
    Template,
    /// It is a kernel of the interpreter, which does neither of those things either.
    Interpreter,
}

pub(crate) struct Processes {
    settings: GuestSettings,
    table: Mutex<Table>,
    launcher: Launcher,
    supervisors: Pool,
    pub(crate) counters: Counters,
    pub(crate) clock: IdleClock,
    pub(crate) blocked: Blocked,
    pub(crate) host_disk: HostDiskGuard,
    background: Background,
    contexts: Contexts,
    launched: Notify,
    pending: PendingNotices,
    saver: Option<Arc<Saver>>,
    /// How often the process limit had been met when a command last started with pids to spare.
    times_at_limit_when_calm: AtomicU64,
    /// Whether the host ended the sandbox's previous run for lack of memory, as the service has said.
    pub(crate) ran_out_of_memory: AtomicBool,
    ledger: Arc<Ledger>,
    threads: UserThreads,
    disk: DiskWatch,
    stopping: AtomicBool,
}

impl Processes {
    pub(crate) fn start(
        settings: &GuestSettings,
        ledger: Arc<Ledger>,
        threads: UserThreads,
        disk: DiskWatch,
        counters: Counters,
        pending: PendingNotices,
        saver: Option<Arc<Saver>>,
    ) -> Arc<Self> {
        let processes = Arc::new(Self {
            settings: settings.clone(),
            table: Mutex::new(Table::new(settings.memory_bytes)),
            launcher: Launcher::new(settings),
            supervisors: Pool::new(settings.can_be_root()),
            counters,
            clock: IdleClock::new(),
            blocked: Blocked::default(),
            host_disk: HostDiskGuard::default(),
            background: Background::new(),
            contexts: Contexts::load(),
            launched: Notify::new(),
            pending,
            saver,
            times_at_limit_when_calm: AtomicU64::new(0),
            ran_out_of_memory: AtomicBool::new(false),
            ledger,
            threads,
            disk,
            stopping: AtomicBool::new(false),
        });
        processes.load_unread_output();
        if let Ok(first) = processes.supervisors.take() {
            processes.supervisors.give_back(first);
        }
        tokio::spawn(processes.clone().stop_disk_overruns());
        if settings.in_pod {
            tokio::spawn(processes.clone().stop_process_overruns());
        }
        processes
    }

    pub(crate) fn set_sandbox_env(&self, env: BTreeMap<String, String>) {
        self.launcher.set_sandbox_env(env);
    }

    /// Prepares the shell of a sandbox that waits in the warm pool. It only saves time, so failure is
    /// ignored.
    pub(crate) async fn warm_up(&self) {
        let _ = tokio::time::timeout(Duration::from_secs(2), self.launcher.shell.warm_up()).await;
    }

    /// Starts the command, or finds the run that its id already has, and says whether it found one.
    /// It never waits, so two requests for one id cannot interleave, and a caller who hangs up
    /// leaves nothing half begun.
    pub(crate) fn admit(
        self: &Arc<Self>,
        request: v1::StartRequest,
        input: Bytes,
    ) -> Result<(Arc<Process>, bool), Status> {
        self.admit_from(Origin::Caller, request, input, None)
    }

    /// `own_streams` take the place of the command's stdout and stderr, and the third is passed as a script would be.
    fn admit_from(
        self: &Arc<Self>,
        origin: Origin,
        request: v1::StartRequest,
        input: Bytes,
        own_streams: Option<[OwnedFd; 3]>,
    ) -> Result<(Arc<Process>, bool), Status> {
        let mode = match request.output_mode() {
            OutputMode::Unspecified => OutputMode::Detached,
            mode => mode,
        };
        let id = request.process_id;
        let mut command = request.command.unwrap_or_default();
        // A retry may come with less time left or another size of terminal, and is still the same command.
        let timeout = command.timeout.take().and_then(|timeout| Duration::try_from(timeout).ok());
        let merged = std::mem::take(&mut command.merge_stderr);
        let terminal = command.terminal;
        command.terminal = terminal.map(|_| Default::default());
        let request_digest = digest(&[&command.encode_to_vec(), &input]);
        if let Some(first) = self.find(&id)? {
            if first.request == request_digest || first.request == ledger::ANY_REQUEST {
                return Ok((first, true));
            }
            return Err(error(
                Reason::IdReused,
                format!("process id {id:?} was used for a different command; choose a new id"),
            ));
        }
        if self.stopping.load(Ordering::Relaxed) {
            return Err(error(Reason::Unavailable, "the sandbox is stopping; try again"));
        }

        let room = match request.max_output_bytes {
            0 => limits::DEFAULT_OUTPUT_BYTES,
            room => room as usize,
        };
        let held_back = request.capture.as_ref().map_or(0, |capture| capture.threshold_bytes as usize);
        let cell = CellJob::of(self, &command)?;
        let reserved = room + input.len() + held_back + cell.as_ref().map_or(0, CellJob::bytes);
        lock(&self.table).make_room(reserved)?;

        let (controls, controls_received) = mpsc::unbounded_channel();
        let mut process = Process {
            id,
            request: request_digest,
            summary: launch::summary(&command),
            note: request.note,
            started_at: SystemTime::now(),
            mode,
            room,
            state: watch::Sender::new(State::new(OutputLog::new(mode, room), Phase::Starting)),
            controls,
            stdin: Default::default(),
        };
        if let Some(cell) = cell {
            let record = self.ledger.begin(ledger::of_process(&process.id), request_digest)?;
            let process = Arc::new(process);
            lock(&self.table).add(process.clone(), reserved);
            let held = (self.clock.command(), record, reserved);
            tokio::spawn(interpreter::drive(
                self.clone(),
                process.clone(),
                cell,
                controls_received,
                timeout,
                held,
            ));
            return Ok((process, false));
        }

        let account = user::named(&command.user)?;
        let capture = request.capture.as_ref().map(|capture| Capture::new(capture, &account)).transpose()?;
        let (spawn, script) = self.launcher.prepare(command, &account)?;
        let stdio = open_stdio(terminal, request.open_stdin || !input.is_empty(), merged, account.uid);
        let (stdin, pipes, ends) = stdio.map_err(launch::no_resources)?;
        let mut fds: Vec<_> = ends.into_iter().chain(script).collect();
        if let Some(streams) = own_streams {
            fds.splice(1.., streams);
        }
        let record = self.ledger.begin(ledger::of_process(&process.id), request_digest)?;

        process.stdin = stdin.into();
        let process = Arc::new(process);
        lock(&self.table).add(process.clone(), reserved);
        if !input.is_empty() {
            let process = process.clone();
            tokio::spawn(async move { process.write_stdin(Some(0), &input, true).await });
        }
        let busy = (origin == Origin::Caller).then(|| self.clock.command());
        let job = Job {
            origin,
            account,
            busy,
            spawn,
            fds,
            pipes,
            controls: controls_received,
            capture,
            timeout,
            record,
            reserved,
        };
        tokio::spawn(driver::drive(self.clone(), process.clone(), job));
        Ok((process, false))
    }

    pub(crate) fn get(&self, id: &str) -> Result<Arc<Process>, Status> {
        self.find(id)?.ok_or_else(|| {
            error(
                Reason::ProcessNotFound,
                format!(
                    "this sandbox remembers no process with id {id:?}; list its processes to see their ids"
                ),
            )
        })
    }

    /// Makes sure that an id which has not been started never will be.
    pub(crate) fn forestall(&self, id: &str) -> Result<(), Status> {
        if self.find(id)?.is_none() {
            let cancelled = End { kind: EndKind::Cancelled.into(), ..End::default() };
            let record = self.ledger.begin(ledger::of_process(id), ledger::ANY_REQUEST)?;
            self.ledger.finish(record, handle::to_ledger(&cancelled, 0));
        }
        Ok(())
    }

    /// Returns the processes that are in memory, oldest first.
    pub(crate) fn list(&self) -> Vec<Arc<Process>> {
        let mut all = lock(&self.table).all();
        all.sort_by_key(|process| process.started_at);
        all
    }

    /// Ends every running command as lost.
    pub(crate) async fn shut_down(&self) {
        self.stopping.store(true, Ordering::Relaxed);
        let all = self.list();
        all.iter().for_each(|process| process.kill(Cause::Shutdown));
        for process in all {
            let _ = process.ended().await;
        }
    }

    /// Waits until the descendants of every command have gone too.
    pub(crate) async fn all_gone(&self) {
        for process in self.list() {
            let _ = process.gone().await;
        }
    }

    fn find(&self, id: &str) -> Result<Option<Arc<Process>>, Status> {
        if let Some(process) = lock(&self.table).get(id) {
            return Ok(Some(process));
        }
        let Some(record) = self.ledger.find(&ledger::of_process(id))? else { return Ok(None) };
        let was_cut_short = record.result.is_none();
        let process = Process::from_record(id, record);
        if was_cut_short && self.ran_out_of_memory.load(Ordering::Relaxed) {
            process.add_notice(notices::ended_by_host(&self.settings));
        }
        Ok(Some(process))
    }
}

/// Returns the guest's ends of the streams, and then the command's stdin, stdout and stderr.
fn open_stdio(
    terminal: Option<v1::TerminalSize>,
    has_input: bool,
    merged: bool,
    uid: u32,
) -> io::Result<(Stdin, Pipes, [OwnedFd; 3])> {
    if let Some(size) = terminal {
        let (master, slave) = terminal::open(size, uid)?;
        return Ok((
            Stdin::of_terminal(master.try_clone()?)?,
            Pipes::of_terminal(master)?,
            [slave.try_clone()?, slave.try_clone()?, slave],
        ));
    }
    let (stdin, input) = Stdin::new(has_input, uid)?;
    let (pipes, [output, errors]) = Pipes::open(merged, uid)?;
    Ok((stdin, pipes, [input, output, errors]))
}

fn notice(kind: NoticeKind, message: String) -> Notice {
    Notice { kind: kind.into(), message }
}
