//! Running the built `berth` as a user would.

use std::{
    path::Path,
    process::{Output, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};

use super::{PATIENCE, assert_has};

pub(crate) const BERTH: &str = env!("CARGO_BIN_EXE_berth");

/// `berth` in `folder`, which is also its home, so that it sees none of this machine's settings.
pub(crate) fn berth_in(folder: &Path, args: &[&str]) -> Command {
    program_in(BERTH.as_ref(), folder, args)
}

pub(crate) fn program_in(program: &Path, folder: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(program);
    let foreign = |name: &str| ["BERTH_", "XDG_", "OPENAI_"].iter().any(|prefix| name.starts_with(prefix));
    command.env_clear().envs(std::env::vars().filter(|(name, _)| !foreign(name))).env("HOME", folder);
    command.args(args).current_dir(folder).kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[derive(Debug)]
pub(crate) struct Finished {
    pub(crate) code: i32,
    pub(crate) bytes: Vec<u8>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

pub(crate) async fn finish(command: &mut Command) -> Finished {
    wait(command.spawn().unwrap()).await
}

pub(crate) async fn wait(child: Child) -> Finished {
    let Output { status, stdout, stderr } =
        tokio::time::timeout(PATIENCE, child.wait_with_output()).await.unwrap().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Finished {
        code: status.code().unwrap_or(-1),
        stdout: text(&stdout),
        stderr: text(&stderr),
        bytes: stdout,
    }
}

impl Finished {
    /// Its stdout, if it succeeded.
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub(crate) fn assert_fails(&self, code: i32, words: &[&str]) {
        assert_eq!(self.code, code, "{}{}", self.stdout, self.stderr);
        words.iter().for_each(|words| assert_has(&self.stderr, words));
    }
}

pub(crate) fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}
