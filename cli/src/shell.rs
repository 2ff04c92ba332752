//! `berth shell`: a terminal in a sandbox, which outlives this program.

use std::{
    io::{self, IsTerminal},
    pin::pin,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Result, bail};
use berth_client::{Acquire, Command, End, ErrorKind, Event, Outcome, Output, OutputMode, Process, Sandbox};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use crate::{
    connect, follow,
    interrupt::Interrupts,
    terminal::{say, with_spinner},
    values,
};

/// This is Ctrl-], as in telnet.
const DETACH_KEY: u8 = 0x1d;
/// How much of the earlier output is shown again on attaching.
const REPLAY_BYTES: u64 = 16 << 10;
const LAST_KEYS_WAIT: Duration = Duration::from_secs(1);
/// Shows the cursor and the main screen, and turns off colours, mouse reports and bracketed paste, which a
/// program that is left running may have changed.
const RESET_TERMINAL: &[u8] =
    b"\x1b7\x1b[?1047l\x1b8\x1b[0m\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\r\n";

#[derive(clap::Args)]
#[command(after_help = "Ctrl-] leaves the shell running, and the same command attaches to it again.")]
pub(crate) struct Args {
    /// Whose sandbox; it is made if there is none
    key: String,
    /// The template for a new sandbox [default: default]
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    /// Which of the sandbox's shells
    #[arg(long, default_value = "main")]
    name: String,
    /// End a new shell after this long, since it keeps its sandbox awake
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = values::period)]
    timeout: Duration,
    /// A program to run instead of a new shell
    #[arg(last = true, value_name = "CMD")]
    argv: Vec<String>,
}

pub(crate) async fn main(args: Args) -> Result<ExitCode> {
    if !io::stdin().is_terminal() {
        bail!("a shell needs a terminal; for scripts, use `berth exec`");
    }
    let acquire = Acquire::new(&args.key).template(args.template.as_deref().unwrap_or_default());
    let sandbox = with_spinner("starting the sandbox", connect::client().await?.acquire(acquire)).await?;
    let (process, shown) = find_or_start(&sandbox, args).await?;
    let is_old = shown.is_some();
    let offset = shown.unwrap_or(0).saturating_sub(REPLAY_BYTES);
    let mut interrupts = Interrupts::new()?;
    let raw = RawMode::enter()?;
    let (typed, to_send) = mpsc::unbounded_channel();
    // Keys typed before Ctrl-] are still sent, unless the shell takes none.
    let typing = async {
        let mut sending = pin!(send_keys(&process, to_send));
        tokio::select! {
            biased;
            left = read_keys(typed) => left?,
            sent = &mut sending => return sent,
        }
        tokio::time::timeout(LAST_KEYS_WAIT, sending).await.unwrap_or(Ok(()))
    };
    let ended = tokio::select! {
        outcome = show_output(&process, offset) => outcome.map(SessionEnd::Ended),
        left = typing => left.map(|()| SessionEnd::Detached),
        Err(error) = follow_size(&process, is_old) => Err(error),
        code = interrupts.next() => Ok(SessionEnd::Signalled(code)),
    };
    if !matches!(ended, Ok(SessionEnd::Ended(Outcome { end: End::Exited(_), .. }))) {
        let _ = io::Write::write_all(&mut io::stdout(), RESET_TERMINAL);
    }
    drop(raw);
    Ok(match ended? {
        SessionEnd::Ended(outcome) => follow::report(&outcome).into(),
        SessionEnd::Signalled(code) => code.into(),
        SessionEnd::Detached => {
            say("detached; the shell runs on");
            ExitCode::SUCCESS
        }
    })
}

enum SessionEnd {
    Ended(Outcome),
    Detached,
    Signalled(u8),
}

/// Returns the shell's process and, if it was running already, how much output it has written.
async fn find_or_start(sandbox: &Sandbox, args: Args) -> Result<(Process, Option<u64>)> {
    let prefix = format!("shell/{}/", args.name);
    let is_named = |id: &str| id.strip_prefix(&prefix).is_some_and(|rest| !rest.contains('/'));
    let running = sandbox
        .processes()
        .await?
        .into_iter()
        .find(|process| process.outcome.is_none() && is_named(&process.id));
    if let Some(running) = running {
        if !args.argv.is_empty() {
            bail!(
                "the shell {:?} is running already; attach to it without a command, or choose another --name",
                args.name
            );
        }
        say("attached to the running shell; Ctrl-] leaves it");
        return Ok((sandbox.process(running.id), Some(running.output_bytes)));
    }
    let mut command =
        if args.argv.is_empty() { Command::shell("exec \"$SHELL\" -i") } else { Command::argv(args.argv) };
    // Images seldom know rarer kinds of terminal, and nearly all can pass for this one.
    if std::env::var("TERM").is_ok_and(|kind| kind == "dumb") {
        command = command.env("TERM", "dumb");
    }
    let (rows, columns) = size();
    let id = format!("{prefix}{}", uuid::Uuid::new_v4().simple());
    let command = command.id(id).terminal(rows, columns).timeout(args.timeout);
    let process = sandbox.start(command, OutputMode::Detached).await?;
    Ok((process, None))
}

fn size() -> (u16, u16) {
    let size = termios::tcgetwinsize(io::stdin()).ok().map(|size| (size.ws_row, size.ws_col));
    size.filter(|(rows, columns)| *rows > 0 && *columns > 0).unwrap_or((24, 80))
}

async fn show_output(process: &Process, offset: u64) -> Result<Outcome> {
    let mut events = process.events(offset);
    let mut stdout = tokio::io::stdout();
    loop {
        match events.next().await? {
            Event::Output(Output::Stdout(data)) => {
                stdout.write_all(&data).await?;
                stdout.flush().await?;
            }
            Event::Ended(outcome) => return Ok(outcome),
            _ => {}
        }
    }
}

/// Reads keys until Ctrl-]. This is separate from sending them, so that the user can leave a shell that
/// takes no input.
async fn read_keys(typed: mpsc::UnboundedSender<Vec<u8>>) -> Result<()> {
    let mut stdin = tokio::io::stdin();
    loop {
        let mut keys = Vec::with_capacity(4096);
        let count = stdin.read_buf(&mut keys).await?;
        let detach = keys.iter().position(|key| *key == DETACH_KEY);
        keys.truncate(detach.unwrap_or(count));
        let _ = typed.send(keys);
        if count == 0 || detach.is_some() {
            return Ok(());
        }
    }
}

async fn send_keys(process: &Process, mut typed: mpsc::UnboundedReceiver<Vec<u8>>) -> Result<()> {
    let mut was_in_doubt = false;
    while let Some(keys) = typed.recv().await {
        let sent = process.send_keys(keys).await;
        let is_in_doubt = sent.as_ref().is_err_and(berth_client::Error::may_have_run);
        if is_in_doubt && !was_in_doubt {
            // The terminal is raw, so each line end needs its carriage return.
            eprint!("\r\nberth: some keys may not have arrived; check the line before you go on\r\n");
        }
        was_in_doubt = is_in_doubt;
        ignore_if_reported(sent)?;
    }
    Ok(())
}

async fn follow_size(process: &Process, redraw: bool) -> Result<()> {
    let mut changes = signal(SignalKind::window_change())?;
    if redraw {
        // Full-screen programs draw anew only when the size changes.
        ignore_if_reported(process.resize(size().0.saturating_add(1), size().1).await)?;
    }
    loop {
        let (rows, columns) = size();
        ignore_if_reported(process.resize(rows, columns).await)?;
        changes.recv().await;
    }
}

/// Ignores the errors that mean that the shell has ended or the service is down, since `show_output`
/// reports those.
fn ignore_if_reported(result: berth_client::Result<()>) -> Result<()> {
    use ErrorKind::*;
    match result {
        Err(error)
            if !matches!(
                error.kind(),
                StdinClosed | ProcessEnded | SandboxStopped | Unavailable | Unreachable
            ) =>
        {
            Err(error.into())
        }
        _ => Ok(()),
    }
}

/// Every key goes to the sandbox, Ctrl-C too, until this is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
