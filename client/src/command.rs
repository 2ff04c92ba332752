//! Builds the description of a command.

use std::time::Duration;

use berth_proto::v1::{self, command::Program};
use bytes::Bytes;

use crate::wire::wire_duration;

/// A command for [`Sandbox::run`](crate::Sandbox::run) or [`Sandbox::start`](crate::Sandbox::start).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Command {
    pub(crate) wire: v1::Command,
    pub(crate) id: Option<String>,
    pub(crate) input: Bytes,
    pub(crate) open_stdin: bool,
    pub(crate) max_output_bytes: u32,
    pub(crate) capture: Option<v1::Capture>,
}

impl Command {
    /// Runs shell text in a fresh `bash`, or in `sh` where the image has no `bash`.
    pub fn shell(script: impl Into<String>) -> Self {
        Self::of(Program::Script(script.into()))
    }

    /// Runs a program with its arguments, with no shell in between.
    pub fn argv(args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::of(Program::Argv(v1::Argv { args: args.into_iter().map(Into::into).collect() }))
    }

    /// Runs Python in the sandbox's interpreter, with the variables of earlier cells.
    pub fn python(code: impl Into<String>) -> Self {
        Self::python_in("", code)
    }

    /// Works like [`Self::python`] with the variables of another context, which is made if it is new.
    pub fn python_in(context: impl Into<String>, code: impl Into<String>) -> Self {
        Self::of(Program::Cell(v1::Cell { code: code.into(), context: context.into() }))
    }

    fn of(program: Program) -> Self {
        Self { wire: v1::Command { program: Some(program), ..Default::default() }, ..Self::default() }
    }

    /// Chooses the process id. An id runs at most once: using it again attaches to the first run.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.id = Some(id.into()).filter(|id| !id.is_empty());
        self
    }

    /// Sets where it starts. The default is the sandbox's working folder.
    pub fn working_dir(mut self, path: impl Into<String>) -> Self {
        self.wire.working_dir = path.into();
        self
    }

    /// Runs it as this user, which is a name or a uid. See [`Sandbox::as_user`](crate::Sandbox::as_user).
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.wire.user = user.into();
        self
    }

    /// Returns the command with `user` as its user, unless it names one itself.
    pub(crate) fn or_user(self, user: &str) -> Self {
        if self.wire.user.is_empty() { self.user(user) } else { self }
    }

    /// Sets a variable, over the image's and the sandbox's.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.wire.env.insert(name.into(), value.into());
        self
    }

    /// Kills it and its descendants after this long, or interrupts it if it is a cell. The default is no limit.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.wire.timeout = Some(wire_duration(timeout));
        self
    }

    /// Gives stdout and stderr one pipe, which keeps their exact order.
    pub fn merge_stderr(mut self) -> Self {
        self.wire.merge_stderr = true;
        self
    }

    /// Gives it a terminal of this size as its stdio. All its output then counts as stdout.
    pub fn terminal(mut self, rows: u16, columns: u16) -> Self {
        self.wire.terminal = Some(v1::TerminalSize { rows: rows.into(), columns: columns.into() });
        self
    }

    /// Sets all of its input, up to 4 MiB, for `run`.
    pub fn input(mut self, input: impl Into<Bytes>) -> Self {
        self.input = input.into();
        self
    }

    /// Keeps its input open for [`Process::stdin`](crate::Process::stdin), for `start`.
    pub fn open_stdin(mut self) -> Self {
        self.open_stdin = true;
        self
    }

    /// Sets the room for its output. The default is 1 MiB, and the most 8 MiB.
    pub fn max_output_bytes(mut self, bytes: u32) -> Self {
        self.max_output_bytes = bytes;
        self
    }

    /// Also writes its output to a file in the sandbox.
    pub fn capture(mut self, capture: Capture) -> Self {
        self.capture = Some(capture.0);
        self
    }
}

/// A file in the sandbox that gets a command's output.
#[derive(Clone, Debug)]
#[must_use]
pub struct Capture(v1::Capture);

impl Capture {
    /// Captures to `path`, making its parents.
    pub fn to(path: impl Into<String>) -> Self {
        Self(v1::Capture { path: path.into(), ..Default::default() })
    }

    /// Makes the file only if the output is longer than `bytes`.
    pub fn above(mut self, bytes: u32) -> Self {
        self.0.threshold_bytes = bytes;
        self
    }

    /// Stops writing the file at `bytes`. The command runs on.
    pub fn at_most(mut self, bytes: u64) -> Self {
        self.0.max_bytes = bytes;
        self
    }
}

/// What happens when a started command has more output than room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OutputMode {
    /// Keeps the head and the tail.
    Buffered,
    /// Makes the command wait until [`Process::events`](crate::Process::events) has read its output.
    /// Nothing is lost.
    Streamed,
    /// Keeps the newest output.
    Detached,
}

impl OutputMode {
    pub(crate) fn to_wire(self) -> v1::OutputMode {
        match self {
            Self::Buffered => v1::OutputMode::Buffered,
            Self::Streamed => v1::OutputMode::Streamed,
            Self::Detached => v1::OutputMode::Detached,
        }
    }
}
