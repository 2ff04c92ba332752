//! The guest is the program inside each Berth sandbox. It is one static executable with these subcommands:
//!
//! - `init` is PID 1. It owns the processes, and serves the API on each link (a connection from the service).
//! - `supervise` is the parent of one command at a time, so that all the command's descendants can be found.
//! - `link` hands its stdio to `init`, which then uses that exec stream as a link.
//! - `prepare-pod` runs in a pod's init containers, and reads what `init` cannot see of the image.
//!
//! These run as uid 0, so commands that run as another user cannot interfere with them. Under the name `sudo`,
//! the same executable asks a supervisor to run a program as root.

mod api;
mod budget;
mod counters;
mod disk;
mod frames;
mod gvisor;
mod idle;
mod init;
mod ledger;
mod link;
mod meminfo;
mod network;
mod pod;
mod process;
mod root;
mod seed;
mod sudo;
mod supervisor;
mod system;
mod trust;
mod user;
mod watch;
mod workdir;

use std::{io, path::Path, process::ExitCode};

use berth_proto::sandbox::GuestSettings;

/// Runs the subcommand that the first argument names.
pub fn main() -> ExitCode {
    if std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with("sudo")) {
        return sudo::main();
    }
    let mut args = std::env::args().skip(1);
    let result = match args.next().as_deref() {
        Some("init") => GuestSettings::parse(args).map_err(io::Error::other).and_then(init::main),
        Some("supervise") => supervisor::main(supervisor::Role::named(args.next().as_deref())),
        Some("prepare-pod") => pod::prepare(args),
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

/// Locks `mutex` even if it is poisoned. No critical section in this crate leaves its data half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Formats a size for a message, in the units that the config uses.
fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string().replace(".0 ", " ")
}
