//! Each process has a driver, which is the one task that changes its state.
//!
//! ```text
//! Starting ──▶ Running ──▶ Ended, with background children ──▶ Ended
//!     └──▶ Refused
//! ```

use std::{
    io,
    os::{fd::OwnedFd, unix::process::ExitStatusExt},
    process::ExitStatus,
    sync::{Arc, atomic::Ordering},
    time::{Duration, SystemTime},
};

use berth_proto::{
    guest::{Report, Spawn, order::Order, report},
    v1::{End, EndKind, Notice},
};
use berth_system::accounts::Account;
use rustix::process::{Pid, Signal};
use tokio::{sync::mpsc, time::Instant};
use tonic::Status;

use super::{
    Origin, Process, Processes,
    capture::Capture,
    filters,
    handle::{Cause, Control, Phase, to_ledger},
    launch, notices,
    output::Stream,
    pipes::Pipes,
};
use crate::{
    idle::Busy,
    ledger, lock,
    supervisor::{
        Freeze, Supervisor,
        descendants::{self, Table},
    },
};

/// A process stuck in the kernel cannot be killed, and its caller must still get an answer.
const KILL_WAIT: Duration = Duration::from_secs(20);
/// A supervisor that takes longer than this to kill may be starved by its processes, so the guest helps.
const HELP_AFTER: Duration = Duration::from_millis(500);
/// After a command has ended, its filters are first looked at after this long.
const FILTER_PAUSE: Duration = Duration::from_millis(2);

pub(super) struct Job {
    pub(super) origin: Origin,
    pub(super) account: Arc<Account>,
    pub(super) busy: Option<Busy>,
    pub(super) spawn: Spawn,
    pub(super) fds: Vec<OwnedFd>,
    pub(super) pipes: Pipes,
    pub(super) controls: mpsc::UnboundedReceiver<Control>,
    pub(super) capture: Option<Capture>,
    pub(super) timeout: Option<Duration>,
    pub(super) record: ledger::Open,
    /// The memory that the table has set aside for the command.
    pub(super) reserved: usize,
}

struct Driver {
    shared: Arc<Processes>,
    process: Arc<Process>,
    supervisor: Supervisor,
    pipes: Pipes,
    controls: mpsc::UnboundedReceiver<Control>,
    capture: Option<Capture>,
    /// This is when to kill the command. After a kill is ordered, it is when to help next.
    deadline: Option<Instant>,
    killed: Option<Cause>,
    /// When the guest first helped to kill.
    helping_since: Option<Instant>,
    descendants: Descendants,
}

/// What is known of the command's descendants.
#[derive(PartialEq)]
enum Descendants {
    Alive,
    Gone,
    /// Their supervisor has died or could not kill them, so they can no longer be followed.
    Unreachable,
}

pub(super) async fn drive(shared: Arc<Processes>, process: Arc<Process>, job: Job) {
    let Job { origin, account, busy, mut spawn, fds, pipes, controls, capture, timeout, record, reserved } =
        job;
    let _active = shared.disk.activity();
    let _writer = shared.saver.as_ref().map(|saver| saver.writer());
    let _watched = shared.counters.watch().map(|watch| watch.activity());
    let freed = shared.free_pids().await;
    spawn.max_processes = shared.counters.watch().map(|watch| watch.max_processes());
    spawn.max_file_bytes = shared.disk.max_file_bytes().await;
    let before = Counts::read(&shared);
    let (supervisor, group) = match start(&shared, spawn, fds).await {
        Ok(started) => started,
        Err(refusal) => {
            shared.ledger.forget(record);
            process.state.send_modify(|state| state.phase = Phase::Refused(refusal));
            lock(&shared.table).settle(&process, reserved);
            return;
        }
    };
    process.state.send_modify(|state| {
        state.phase = Phase::Running;
        state.supervisor = supervisor.pid();
        state.pid = group;
    });
    shared.launched.notify_one();

    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let mut driver = Driver {
        shared,
        process,
        supervisor,
        pipes,
        controls,
        capture,
        deadline,
        killed: None,
        helping_since: None,
        descendants: Descendants::Alive,
    };
    let status = driver.follow_command().await;
    if let (Descendants::Unreachable, Some(group)) = (&driver.descendants, group) {
        let _ = rustix::process::kill_process_group(group, Signal::KILL);
    }
    driver.follow_filters(&account).await;
    let mut end = driver.build_end(status, &before, freed).await;
    if origin == Origin::Caller && end.kind() != EndKind::Lost {
        end.notices.extend(driver.shared.background.take_notice());
        end.notices.extend(driver.shared.pending.take());
    }
    let shared = driver.shared.clone();
    let process = driver.process.clone();
    shared.ledger.finish(record, to_ledger(&end, process.state().log.length()));
    let leaves_children =
        driver.descendants == Descendants::Alive && driver.killed.is_none() && origin == Origin::Caller;
    if leaves_children {
        shared.background.began();
    }
    drop(busy);
    process.state.send_modify(|state| state.phase = Phase::Ended(end, std::time::Instant::now()));
    lock(&shared.table).settle(&process, reserved);
    process.stdin.lock().await.close();

    driver.follow_background().await;
    if leaves_children && !shared.stopping.load(Ordering::Relaxed) {
        shared.background.ended();
    }
    if driver.descendants == Descendants::Gone {
        shared.supervisors.give_back(driver.supervisor);
    }
    process.state.send_modify(|state| state.supervisor = None);
}

/// Returns the supervisor and the command's process group. An error means that nothing ran.
async fn start(
    shared: &Processes,
    spawn: Spawn,
    fds: Vec<OwnedFd>,
) -> Result<(Supervisor, Option<Pid>), Status> {
    // The limit that gVisor keeps for the user does not hold back a supervisor, which is root.
    if spawn.max_processes.is_some() && shared.counters.pids() >= shared.settings.pids {
        return Err(launch::no_resources(io::Error::from_raw_os_error(libc::EAGAIN)));
    }
    let mut supervisor = loop {
        let mut supervisor = shared.supervisors.take().map_err(launch::no_resources)?;
        match supervisor.order(Order::Spawn(spawn.clone()), &fds).await {
            Ok(()) => break supervisor,
            // The pooled supervisor died while it was idle, so the loop tries another.
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe && supervisor.was_pooled() => {}
            Err(cause) => return Err(launch::no_resources(cause)),
        }
    };
    drop(fds);
    let refusal = match supervisor.report().await.map(|report| report.report) {
        Ok(Some(report::Report::BadDirectory(errno))) => launch::bad_directory(&spawn, errno),
        Ok(Some(report::Report::NotStarted(errno))) => launch::not_started(&spawn, errno),
        Ok(Some(report::Report::Started(pid))) => return Ok((supervisor, Pid::from_raw(pid))),
        // The command may have begun, so it must end as lost and not be offered a second run.
        _ => return Ok((supervisor, None)),
    };
    shared.supervisors.give_back(supervisor);
    Err(refusal)
}

impl Driver {
    /// Runs until the command itself exits, whoever still holds its pipes.
    async fn follow_command(&mut self) -> Option<ExitStatus> {
        let process = self.process.clone();
        let mut changes = process.state.subscribe();
        while self.descendants == Descendants::Alive {
            let free = changes.borrow_and_update().log.free();
            tokio::select! {
                biased;
                report = self.supervisor.report() => if let Some(status) = self.record_report(report) {
                    // If the guest sent the SIGKILL itself, the message that gives its cause may still be
                    // queued.
                    while status.signal() == Some(libc::SIGKILL) && let Ok(control) = self.controls.try_recv() {
                        self.handle_control(control).await;
                    }
                    return Some(status);
                },
                Some(control) = self.controls.recv() => self.handle_control(control).await,
                () = sleep_until(self.deadline) => self.expire().await,
                (stream, data) = self.pipes.read(free), if free > 0 => {
                    self.store_output(stream, &data).await;
                    // A flood of output must not starve the other calls.
                    tokio::task::yield_now().await;
                }
                _ = changes.changed(), if free == 0 => {}
            }
        }
        None
    }

    /// Goes on reading output for as long as the command's filters are at work on it.
    async fn follow_filters(&mut self, account: &Arc<Account>) {
        let ended = Instant::now();
        let mut is_flowing = true;
        let mut looks = 0;
        let mut next_look = ended + FILTER_PAUSE;
        let Some(supervisor) = self.supervisor.pid().filter(|_| self.killed.is_none()) else { return };
        while self.descendants == Descendants::Alive && self.pipes.have_writers() {
            let free = self.process.state().log.free();
            tokio::select! {
                biased;
                report = self.supervisor.report() => drop(self.record_report(report)),
                () = tokio::time::sleep_until(next_look) => {
                    let waited = ended.elapsed();
                    let is_flowing = std::mem::take(&mut is_flowing);
                    looks += 1;
                    let look = move || Ok(filters::are_busy(supervisor, waited, looks, is_flowing));
                    if !self.shared.threads.run_as(account, look).await.unwrap_or(false) {
                        return;
                    }
                    next_look = Instant::now() + FILTER_PAUSE.max(waited / 8);
                }
                (stream, data) = self.pipes.read(free), if free > 0 => {
                    self.store_output(stream, &data).await;
                    is_flowing = true;
                }
            }
        }
    }

    /// Reads and discards what background children write, so that they neither block nor get SIGPIPE.
    async fn follow_background(&mut self) {
        if self.killed.is_none() {
            self.deadline = None;
        }
        while self.descendants == Descendants::Alive {
            tokio::select! {
                biased;
                report = self.supervisor.report() => drop(self.record_report(report)),
                Some(control) = self.controls.recv() => self.handle_control(control).await,
                () = sleep_until(self.deadline) => self.expire().await,
                _ = self.pipes.read(usize::MAX) => tokio::task::yield_now().await,
            }
        }
    }

    fn record_report(&mut self, report: io::Result<Report>) -> Option<ExitStatus> {
        self.descendants = match &report {
            Ok(report) if report.idle => Descendants::Gone,
            Ok(_) => Descendants::Alive,
            Err(_) => Descendants::Unreachable,
        };
        match report.ok()?.report? {
            report::Report::Ended(status) => Some(ExitStatus::from_raw(status)),
            _ => None,
        }
    }

    async fn handle_control(&mut self, control: Control) {
        let order = match control {
            Control::Signal(signal) => Order::Signal(signal),
            Control::Resize(size, _done) => {
                self.pipes.terminal().inspect(|master| super::terminal::resize(master, size));
                return;
            }
            Control::Kill(_) if self.killed.is_some() => return,
            Control::Kill(cause) => {
                self.killed = Some(cause);
                self.deadline = Some(Instant::now() + HELP_AFTER);
                Order::Kill(true)
            }
        };
        // An error is ignored here, since reading the next report also finds a dead supervisor.
        let _ = self.supervisor.order(order, &[]).await;
    }

    async fn expire(&mut self) {
        match self.killed {
            None => self.handle_control(Control::Kill(Cause::Timeout)).await,
            Some(_) if self.helping_since.is_some_and(|since| since.elapsed() > KILL_WAIT) => {
                self.descendants = Descendants::Unreachable;
            }
            // The help is repeated, since a fork bomb may not have crowded the sandbox yet.
            Some(_) => {
                self.helping_since.get_or_insert_with(Instant::now);
                self.help_to_kill();
                self.deadline = Some(Instant::now() + HELP_AFTER);
            }
        }
    }

    fn help_to_kill(&self) {
        if let Some(supervisor) = self.supervisor.pid()
            && let Some(freeze) = Freeze::if_crowded(self.shared.counters.pids())
        {
            descendants::kill(&Table::read_while(|| freeze.renew()).below(supervisor));
        }
    }

    async fn store_output(&mut self, stream: Stream, data: &[u8]) {
        self.process.state.send_modify(|state| state.log.append(stream, data));
        if let Some(capture) = &mut self.capture {
            capture.write(data, &self.shared).await;
        }
    }

    async fn build_end(&mut self, status: Option<ExitStatus>, before: &Counts, freed: Option<Notice>) -> End {
        for (stream, data) in self.pipes.drain() {
            self.store_output(stream, &data).await;
        }
        let after = Counts::read(&self.shared);
        let mut end = classify(status, self.killed, after.oom_kills > before.oom_kills);
        end.ended_at = Some(SystemTime::now().into());
        end.notices.extend(freed);
        before.add_notices(&after, &self.shared, self.killed, &mut end);
        if let Some(capture) = self.capture.take() {
            let (captured, failure) = capture.finish(&self.shared).await;
            end.captured = captured;
            end.notices.extend(failure);
        }
        end
    }
}

/// These counts cover the whole container, so a rise may have been caused by another command.
pub(super) struct Counts {
    at: std::time::Instant,
    oom_kills: u64,
    times_at_process_limit: u64,
}

impl Counts {
    pub(super) fn read(shared: &Processes) -> Self {
        Self {
            at: std::time::Instant::now(),
            oom_kills: shared.counters.oom_kills(),
            times_at_process_limit: shared.counters.times_at_process_limit(),
        }
    }

    /// Tells of each limit that was met between these counts and those `after`.
    pub(super) fn add_notices(&self, after: &Self, shared: &Processes, killed: Option<Cause>, end: &mut End) {
        end.notices.extend(shared.blocked.since(self.at));
        let settings = &shared.settings;
        let oom_kills = after.oom_kills.saturating_sub(self.oom_kills);
        if oom_kills > 0 {
            end.notices.push(notices::killed_for_memory(settings, oom_kills));
        }
        if killed == Some(Cause::ProcessLimit) {
            end.notices.push(notices::killed_for_processes(settings));
        } else if after.times_at_process_limit > self.times_at_process_limit {
            end.notices.push(notices::at_process_limit(settings));
        }
        if shared.host_disk.has_paused_since(self.at) {
            end.notices.push(notices::paused_for_host());
        }
        // A shell reports a child's signal as 128 plus its number.
        let file_too_large = end.signal == Some(libc::SIGXFSZ) || end.exit_code == Some(128 + libc::SIGXFSZ);
        // Under a hard limit, the guest kills for the disk only when the host is full.
        let was_killed_for_host = settings.hard_disk && killed == Some(Cause::DiskLimit);
        if was_killed_for_host || shared.disk.is_held_back(end.exit_code != Some(0)) {
            end.notices.push(notices::host_is_full());
        } else if file_too_large || killed == Some(Cause::DiskLimit) || shared.disk.is_over() {
            end.notices.push(notices::at_disk_limit(settings));
        }
    }
}

fn classify(status: Option<ExitStatus>, killed: Option<Cause>, oom_seen: bool) -> End {
    let of = |kind: EndKind| End { kind: kind.into(), ..End::default() };
    let signalled = |signal| End { signal: Some(signal), ..of(EndKind::Signalled) };
    let exit_code = status.and_then(|status| status.code());
    let signal = status.and_then(|status| status.signal());
    // A command that ended by itself just before the kill keeps its own result.
    match (exit_code, signal, killed) {
        (Some(code), ..) => End { exit_code: Some(code), ..of(EndKind::Exited) },
        (_, Some(signal), _) if signal != libc::SIGKILL => signalled(signal),
        (.., Some(Cause::Timeout)) => of(EndKind::TimedOut),
        (.., Some(Cause::Cancel)) => of(EndKind::Cancelled),
        (.., Some(Cause::Shutdown)) | (_, None, _) => of(EndKind::Lost),
        (.., None) if oom_seen => of(EndKind::OutOfMemory),
        _ => signalled(libc::SIGKILL),
    }
}

pub(super) async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
