//! Runs the slow programs of a build: shows progress, keeps their log, and stops them on a signal.

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{Instant, sleep};

const TICK: Duration = Duration::from_millis(100);
const TAIL_BYTES: u64 = 8192;
const TAIL_LINES: usize = 20;

/// The error of a step that a signal stopped.
#[derive(Debug)]
pub struct Interrupted(Signal);

impl Interrupted {
    /// The code that a shell reports for a program that the signal ended.
    pub fn exit_code(self) -> ExitCode {
        ExitCode::from(128 + self.0.as_raw() as u8)
    }
}

impl fmt::Display for Interrupted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

/// When a program is stopped before its end.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stop {
    /// The program is stopped when a signal arrives.
    OnSignal,
    /// The program is stopped on a signal, and also if it has printed nothing at all after this long.
    OnSignalOrSilence(Duration),
    /// The program is stopped on a signal, but not while the last line of its log holds this text.
    OnSignalOutside(&'static str),
    /// The program always runs to its end, because the engine would finish its work anyway and leave a
    /// result that nobody removes.
    Never,
}

/// While this exists, signals end a step instead of the process, so that there is time to clean up.
pub(crate) struct StepRunner {
    interrupt: unix::Signal,
    terminate: unix::Signal,
    hang_up: unix::Signal,
}

impl StepRunner {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            interrupt: unix::signal(SignalKind::interrupt())?,
            terminate: unix::signal(SignalKind::terminate())?,
            hang_up: unix::signal(SignalKind::hangup())?,
        })
    }

    /// Runs `command` to its end. If it fails, the error holds the tail of its log.
    pub(crate) async fn run(&mut self, title: &str, mut command: Command, stop: Stop) -> Result<()> {
        let log = tempfile::tempfile().context("cannot make a temporary file; check TMPDIR")?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?).process_group(0);
        let mut child = command.spawn().with_context(|| format!("{title} could not start"))?;
        let spinner = spinner(title);
        let started = Instant::now();

        let status = loop {
            tokio::select! {
                status = child.wait() => break status?,
                signal = self.signal(), if stop != Stop::Never => {
                    spinner.finish_and_clear();
                    say("Interrupted; cleaning up");
                    if let Stop::OnSignalOutside(text) = stop {
                        wait_while_showing(text, &mut child, &log).await?;
                    }
                    terminate(&mut child).await?; bail!(Interrupted(signal));
                }
                () = sleep(TICK) => {}
            }
            match (tail(&log)?.pop(), stop) {
                (Some(line), _) => spinner.set_message(line),
                (None, Stop::OnSignalOrSilence(limit)) if started.elapsed() > limit => {
                    terminate(&mut child).await?;
                    bail!("{title} got no answer in {} s", limit.as_secs());
                }
                (None, _) => spinner.tick(),
            }
        };
        if !status.success() {
            bail!("{title} failed ({status}). Its log ends:\n  {}", tail(&log)?.join("\n  "));
        }
        Ok(())
    }

    async fn signal(&mut self) -> Signal {
        tokio::select! {
            _ = self.interrupt.recv() => Signal::INT,
            _ = self.terminate.recv() => Signal::TERM,
            _ = self.hang_up.recv() => Signal::HUP,
        }
    }
}

/// Writes a line to stderr. Unlike `eprintln!`, it does not panic if the terminal has hung up.
pub(crate) fn say(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Shows a spinner if stderr is a terminal, and otherwise prints the title as one plain line.
fn spinner(title: &str) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {prefix} ({elapsed}) {wide_msg:.dim}")
        .expect("the template is valid");
    let spinner = ProgressBar::new_spinner()
        .with_style(style)
        .with_prefix(title.to_owned())
        .with_finish(ProgressFinish::AndClear);
    if spinner.is_hidden() {
        say(title);
    }
    spinner
}

async fn wait_while_showing(text: &str, child: &mut Child, log: &File) -> io::Result<()> {
    while child.try_wait()?.is_none() && tail(log)?.last().is_some_and(|line| line.contains(text)) {
        sleep(TICK).await;
    }
    Ok(())
}

/// Asks a program and its children to stop, and waits while they remove their own files.
async fn terminate(child: &mut Child) -> io::Result<()> {
    if let Some(group) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
        // This fails only if the program has just ended by itself.
        let _ = kill_process_group(group, Signal::TERM);
    }
    child.wait().await?;
    Ok(())
}

fn tail(log: &File) -> io::Result<Vec<String>> {
    let length = log.metadata()?.len();
    let start = length.saturating_sub(TAIL_BYTES);
    let mut bytes = vec![0; (length - start) as usize];
    log.read_exact_at(&mut bytes, start)?;

    // Docker paints whatever a build step writes to stderr red.
    let text = String::from_utf8_lossy(&bytes).replace("\x1b[91m", "").replace("\x1b[0m", "");
    let lines: Vec<_> = text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty()).collect();
    let first_kept = lines.len().saturating_sub(TAIL_LINES);
    Ok(lines[first_kept..].iter().map(|&line| line.to_owned()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn run(script: &str, stop: Stop) -> Result<()> {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        StepRunner::new()?.run("Testing", command, stop).await
    }

    #[tokio::test]
    async fn a_failure_shows_the_end_of_the_log() {
        let error = run("seq 10000; echo cause >&2; exit 3", Stop::OnSignal).await.unwrap_err().to_string();
        assert!(error.starts_with("Testing failed (exit status: 3)"), "{error}");
        assert!(error.ends_with("10000\n  cause"), "{error}");
        assert_eq!(error.lines().count(), 1 + TAIL_LINES);
    }

    #[tokio::test]
    async fn only_a_program_that_has_printed_nothing_is_given_up_on() {
        let stop = Stop::OnSignalOrSilence(Duration::from_secs(1));
        let (silent, slow) = tokio::join!(run("sleep 600", stop), run("echo working; sleep 1.5", stop));
        assert_eq!(silent.unwrap_err().to_string(), "Testing got no answer in 1 s");
        slow.unwrap();
    }
}
