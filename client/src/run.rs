//! Runs and starts commands.

use berth_proto::v1;

use crate::{
    Command, Error, ErrorKind, OutputMode, Process, ProcessInfo, Result, RunResult, Sandbox,
    connection::{call, new_id},
};

impl Sandbox {
    /// Runs a command to its end, in one round trip, and returns the head and tail of its output.
    ///
    /// Dropping the future cancels the command, unless it has an id of the caller's: then it runs
    /// on, and running the same command again attaches to it.
    pub async fn run(&self, command: Command) -> Result<RunResult> {
        let command = command.or_user(&self.user);
        if command.open_stdin {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                "`run` cannot keep stdin open; use `Command::input`, or `start`",
            ));
        }
        let chosen = command.id.is_some();
        let process_id = command.id.unwrap_or_else(new_id);
        let mut guard = CancelOnDrop((!chosen).then(|| self.process(&process_id)));
        let request = v1::RunRequest {
            sandbox: self.reference(),
            process_id,
            command: Some(command.wire),
            stdin: command.input,
            max_output_bytes: command.max_output_bytes,
            capture: command.capture,
        };
        let reply = call!(self.connection, processes.run(request));
        guard.0 = None;
        RunResult::from_wire(reply?)
    }

    /// Starts a command and returns at once. It runs on if the handle is dropped.
    pub async fn start(&self, command: Command, mode: OutputMode) -> Result<Process> {
        let command = command.or_user(&self.user);
        if !command.input.is_empty() {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                "`start` takes no fixed input; use `Command::open_stdin`, or `run`",
            ));
        }
        let process = self.process(command.id.unwrap_or_else(new_id));
        let request = v1::StartRequest {
            sandbox: self.reference(),
            process_id: process.id().into(),
            command: Some(command.wire),
            open_stdin: command.open_stdin,
            max_output_bytes: command.max_output_bytes,
            capture: command.capture,
            output_mode: mode.to_wire().into(),
            note: String::new(),
        };
        call!(self.connection, processes.start(request))?;
        Ok(process)
    }

    /// Returns a handle to the process with this id. No call is made.
    pub fn process(&self, id: impl Into<String>) -> Process {
        Process::new(self.clone(), id.into())
    }

    /// Returns running and recently ended processes, oldest first.
    pub async fn processes(&self) -> Result<Vec<ProcessInfo>> {
        let request = v1::ListProcessesRequest { sandbox: self.reference() };
        let reply = call!(self.connection, processes.list_processes(request))?;
        Ok(reply.processes.into_iter().map(ProcessInfo::from_wire).collect())
    }
}

struct CancelOnDrop(Option<Process>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if let (Some(process), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move { process.cancel().await });
        }
    }
}
