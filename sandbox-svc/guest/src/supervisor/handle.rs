//! The guest's side of its supervisors.

use std::{
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net,
    },
    sync::Mutex,
};

use berth_proto::guest::{Order, Report, order};
use rustix::process::Pid;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::UnixStream,
};

use super::Role;
use crate::{frames, lock};

/// Idle supervisors spare a command the cost of starting one, but each takes a pid and some memory.
const IDLE_KEPT: usize = 2;

/// A handle to a supervisor process. Dropping it kills all of that supervisor's descendants.
pub(crate) struct Supervisor {
    pid: Option<Pid>,
    socket: UnixStream,
    received: Vec<u8>,
    pooled: bool,
}

impl Supervisor {
    fn start(role: Role) -> io::Result<Self> {
        let (ours, theirs) = net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        // Nothing here waits for the supervisor, since PID 1's loop reaps it.
        let pid = Pid::from_raw(role.start(theirs)?.id() as i32);
        Ok(Self { pid, socket: UnixStream::from_std(ours)?, received: Vec::new(), pooled: false })
    }

    pub(crate) fn pid(&self) -> Option<Pid> {
        self.pid
    }

    pub(crate) fn was_pooled(&self) -> bool {
        self.pooled
    }

    pub(crate) async fn order(&mut self, order: order::Order, fds: &[OwnedFd]) -> io::Result<()> {
        let frame = frames::encode(&Order { order: Some(order) });
        let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
        let send = || frames::send_with_fds(self.socket.as_fd(), &frame, &fds);
        let sent = self.socket.async_io(Interest::WRITABLE, send).await?;
        self.socket.write_all(&frame[sent..]).await
    }

    /// Reads the next report, and is cancel safe. An error means that the supervisor has died.
    pub(crate) async fn report(&mut self) -> io::Result<Report> {
        loop {
            if let Some(report) = frames::take(&mut self.received)? {
                return Ok(report);
            }
            if self.socket.read_buf(&mut self.received).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }
}

pub(crate) struct Pool {
    idle: Mutex<Vec<Supervisor>>,
    role: Role,
}

impl Pool {
    pub(crate) fn new(offers_sudo: bool) -> Self {
        Self { idle: Mutex::default(), role: if offers_sudo { Role::OffersSudo } else { Role::Plain } }
    }

    pub(crate) fn take(&self) -> io::Result<Supervisor> {
        let idle = lock(&self.idle).pop();
        idle.map_or_else(|| Supervisor::start(self.role), Ok)
    }

    /// Takes back a supervisor that has reported itself idle.
    pub(crate) fn give_back(&self, supervisor: Supervisor) {
        let mut idle = lock(&self.idle);
        if idle.len() < IDLE_KEPT {
            idle.push(Supervisor { pooled: true, ..supervisor });
        }
    }
}
