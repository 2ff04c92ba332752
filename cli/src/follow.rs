//! Runs a command as if it were local: its stdio is ours, and its end is our exit code.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::{Context, Result};
use berth_client::{Command, End, ErrorKind, Event, Outcome, Output, OutputMode, Process, Sandbox};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{OWN_ERROR, interrupt::Interrupts, terminal, values};

const WINDOW_BYTES: u32 = 2 << 20;
const INPUT_CHUNK_BYTES: usize = 256 << 10;
const BROKEN_PIPE: u8 = 128 + 13;

/// The command, as `exec` and `run` both take it.
#[derive(clap::Args)]
pub(crate) struct CommandArgs {
    /// Kill the command and its descendants after this long, such as 30s or 5m
    #[arg(long, value_name = "DURATION", value_parser = values::period)]
    timeout: Option<Duration>,
    /// Set a variable; NAME alone passes on yours
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = values::variable)]
    env: Vec<(String, String)>,
    /// Start in this folder [default: the sandbox's working folder]
    #[arg(short, long, value_name = "PATH")]
    workdir: Option<String>,
    /// Run as this user, in a sandbox whose template has `sudo` or `root`
    #[arg(short, long, value_name = "NAME")]
    user: Option<String>,
    /// Give the command no input. Otherwise it reads ours, unless that is a terminal
    #[arg(short, long)]
    no_stdin: bool,
    /// Shell text to run, instead of CMD
    #[arg(short = 'c', value_name = "SCRIPT", allow_hyphen_values = true, conflicts_with = "argv")]
    script: Option<String>,
    /// The program and its arguments
    #[arg(last = true, value_name = "CMD", required_unless_present = "script")]
    argv: Vec<String>,
}

/// Runs the command with this program's stdio, and returns the exit code that stands for its end.
pub(crate) async fn follow(
    sandbox: &Sandbox,
    args: CommandArgs,
    id: Option<String>,
    interrupts: &mut Interrupts,
) -> Result<u8> {
    let with_input = !args.no_stdin && !io::stdin().is_terminal();
    let command = build(args, with_input);
    follow_command(sandbox, command, id, with_input, interrupts, |_| Ok(())).await
}

/// Works like [`follow`] for any command, and gives a cell's results and its error to `show`.
pub(crate) async fn follow_command(
    sandbox: &Sandbox,
    command: Command,
    id: Option<String>,
    with_input: bool,
    interrupts: &mut Interrupts,
    show: impl FnMut(Event) -> io::Result<()>,
) -> Result<u8> {
    let process = sandbox.process(id.unwrap_or_else(|| uuid::Uuid::new_v4().simple().to_string()));
    let command = command.max_output_bytes(WINDOW_BYTES).id(process.id());
    let running = async {
        if let Err(error) = sandbox.start(command, OutputMode::Streamed).await {
            return not_started(error, &process);
        }
        tokio::select! {
            Err(error) = pass_input(&process), if with_input => Ok(Ending::Abandoned(Err(error))),
            ending = pass_output(&process, show) => ending,
        }
    };
    let result = tokio::select! {
        biased;
        code = interrupts.next() => Ok(code),
        ending = running => match ending? {
            Ending::Ended(code) => return Ok(code),
            Ending::Abandoned(result) => result,
        },
    };
    tokio::select! {
        cancelled = process.cancel() => drop(cancelled.context("the command may still be running")?),
        _ = interrupts.next() => terminal::say("the command may still be running"),
    }
    result
}

enum Ending {
    Ended(u8),
    /// Our side gave up, so the command must be cancelled.
    Abandoned(Result<u8>),
}

fn build(args: CommandArgs, with_input: bool) -> Command {
    let mut command = args.script.map_or_else(|| Command::argv(args.argv), Command::shell);
    command = command.working_dir(args.workdir.unwrap_or_default());
    command = command.user(args.user.unwrap_or_default());
    for (name, value) in args.env {
        command = command.env(name, value);
    }
    if let Some(timeout) = args.timeout {
        command = command.timeout(timeout);
    }
    if with_input { command.open_stdin() } else { command }
}

/// Handles a command that did not start. A shell, `env` and `timeout` use the codes 126 and 127 in the same
/// way.
fn not_started(error: berth_client::Error, process: &Process) -> Result<Ending> {
    let code = match error.kind() {
        ErrorKind::ProgramNotExecutable => 126,
        ErrorKind::ProgramNotFound => 127,
        _ if error.may_have_run() => {
            let id = terminal::shell_word(process.id());
            let advice =
                format!("the command may have run; repeat it with `--id {id}`, which never runs it twice");
            return Err(error).context(advice);
        }
        _ => return Err(error.into()),
    };
    terminal::say(error);
    Ok(Ending::Ended(code))
}

async fn pass_input(process: &Process) -> Result<()> {
    let mut ours = tokio::io::stdin();
    let mut theirs = process.stdin();
    let written = loop {
        let mut chunk = Vec::with_capacity(INPUT_CHUNK_BYTES);
        if ours.read_buf(&mut chunk).await.context("cannot read stdin")? == 0 {
            break theirs.close().await;
        }
        if let Err(error) = theirs.write(chunk).await {
            break Err(error);
        }
    };
    // A command may stop reading, as `head` does, which is no error. `pass_output` reports a stopped sandbox.
    match written {
        Err(error) if !matches!(error.kind(), ErrorKind::StdinClosed | ErrorKind::SandboxStopped) => {
            Err(error.into())
        }
        _ => Ok(()),
    }
}

async fn pass_output(process: &Process, mut show: impl FnMut(Event) -> io::Result<()>) -> Result<Ending> {
    let mut stdout = tokio::io::stdout();
    let mut stderr = tokio::io::stderr();
    let mut events = process.events(0);
    loop {
        let resumable = || {
            format!("lost touch with process {}; the same command with `--id` attaches to it", process.id())
        };
        let event = match events.next().await {
            Err(error) if matches!(error.kind(), ErrorKind::SandboxNotFound | ErrorKind::StorageLost) => {
                Err(error).context("the command had started, and may have done any part of its work")?
            }
            event => event.with_context(resumable)?,
        };
        let written = match event {
            Event::Output(Output::Stdout(data)) => write(&mut stdout, &data).await,
            Event::Output(Output::Stderr(data)) => write(&mut stderr, &data).await,
            Event::Output(Output::Gap(size)) => {
                terminal::say(format!("{size} bytes of output are no longer kept"));
                Ok(())
            }
            Event::Ended(outcome) => return Ok(Ending::Ended(report(&outcome))),
            other => show(other),
        };
        match written {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Ok(Ending::Abandoned(Ok(BROKEN_PIPE)));
            }
            Err(error) => {
                return Ok(Ending::Abandoned(Err(error).context("cannot write the command's output")));
            }
        }
    }
}

async fn write(out: &mut (impl AsyncWrite + Unpin), data: &[u8]) -> io::Result<()> {
    out.write_all(data).await?;
    out.flush().await
}

pub(crate) fn report(outcome: &Outcome) -> u8 {
    if !matches!(outcome.end, End::Exited(_)) {
        terminal::say(format!("the command {}", outcome.end));
    }
    outcome.notices.iter().for_each(|notice| terminal::say(&notice.message));
    match outcome.end {
        End::Exited(code) => code as u8,
        End::Signalled(signal) => 128 | signal as u8,
        End::TimedOut => 124,
        End::OutOfMemory | End::Cancelled => 128 + 9,
        _ => OWN_ERROR,
    }
}
