//! The program inside each Berth sandbox. One static executable plays three parts:
//!
//! - `init` is PID 1. It owns the processes and serves the API on every link.
//! - `supervise` parents one command at a time, so that all its descendants can be found.
//! - `link` hands its stdio to `init`, which makes an exec stream into a link.
//!
//! All three are uid 0, out of reach of the commands, which are uid 1000.

mod api;
mod budget;
mod cgroup;
mod disk;
mod frames;
mod idle;
mod init;
mod ledger;
mod link;
mod process;
mod supervisor;
mod trust;
mod user;

use std::{io, process::ExitCode};

use berth_proto::sandbox::GuestSettings;

/// Plays the part that the first argument names.
pub fn main() -> ExitCode {
    let mut args = std::env::args().skip(1);
    let result = match args.next().as_deref() {
        Some("init") => GuestSettings::parse(args).map_err(io::Error::other).and_then(init::main),
        Some("supervise") => supervisor::main(),
        Some("link") => link::relay(),
        _ => Err(io::Error::other("this program is started by the Berth service")),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("berth-guest: {error}");
            ExitCode::FAILURE
        }
    }
}

/// No critical section here leaves its data half changed, so a panic elsewhere need not spread.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// A size as the config spells it, for messages.
fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string().replace(".0 ", " ")
}
