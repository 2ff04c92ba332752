//! `berth completions`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

#[derive(clap::Args)]
#[command(after_help = "For example, in ~/.bashrc:\n  source <(berth completions bash)")]
pub(crate) struct Args {
    /// The shell that is to read it
    shell: Shell,
}

pub(crate) fn main(args: &Args) -> Result<ExitCode> {
    // The script goes to a buffer first, since the generator would panic if stdout were a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::Cli::command(), "berth", &mut script);
    match io::stdout().write_all(&script) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => {}
        written => written.context("cannot write the script; check where stdout leads")?,
    }
    Ok(ExitCode::SUCCESS)
}
