//! The kinds of supervisor, and how `sudo` reaches one.
//!
//! No program in a sandbox can gain rights, and gVisor has no setuid programs at all. So `sudo` connects to
//! its own command's supervisor, which is root. That starts a further supervisor, which takes its orders from
//! `sudo`. What runs as root thus stays among the command's descendants, and a timeout ends it too.

use std::{
    io,
    os::{
        fd::OwnedFd,
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixStream},
    },
    process::{Child, Command, Stdio},
};

use berth_proto::sandbox::GUEST_PROGRAM;
use rustix::process::Pid;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// It runs the guest's commands.
    Plain,
    /// It runs the guest's commands, and lets them use `sudo`.
    OffersSudo,
    /// It runs one program for `sudo`, and leaves that program's daemons running.
    ServesSudo,
}

impl Role {
    pub(crate) fn named(name: Option<&str>) -> Self {
        [Self::OffersSudo, Self::ServesSudo]
            .into_iter()
            .find(|role| role.name() == name)
            .unwrap_or(Self::Plain)
    }

    fn name(self) -> Option<&'static str> {
        match self {
            Self::Plain => None,
            Self::OffersSudo => Some("offer-sudo"),
            Self::ServesSudo => Some("serve-sudo"),
        }
    }

    /// Starts a supervisor that takes its orders from `socket`.
    pub(super) fn start(self, socket: UnixStream) -> io::Result<Child> {
        let mut command = Command::new(GUEST_PROGRAM);
        command.arg("supervise").args(self.name()).env_clear();
        command.stdin(OwnedFd::from(socket)).stdout(Stdio::null()).spawn()
    }
}

/// Returns the address at which the supervisor with this pid offers `sudo`.
pub(crate) fn sudo_address(supervisor: Pid) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("berth-sudo-{}", supervisor.as_raw_pid()))
}
