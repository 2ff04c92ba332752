//! A command's stdout and stderr, read in the order in which they became readable.

use std::{io, os::fd::OwnedFd};

use rustix::{
    buffer::spare_capacity,
    event::{Timespec, epoll},
    fs::{Mode, Uid},
    io::Errno,
    pipe::{PipeFlags, pipe_with},
};
use tokio::io::{Interest, unix::AsyncFd};

use super::output::Stream;

const READ_BYTES: usize = 64 << 10;

/// Tokio does not say which of two descriptors was ready first. An epoll set of their own does.
pub(super) struct Pipes {
    ready: AsyncFd<OwnedFd>,
    ends: [Option<OwnedFd>; 2],
    /// The terminal stays open until all the command's descendants are gone, since closing it sends them
    /// SIGHUP.
    terminal: Option<OwnedFd>,
}

/// Makes a pipe that the user `uid` may reopen, as a command does when it uses `/dev/stdout`.
pub(super) fn shared_pipe(uid: u32) -> io::Result<(OwnedFd, OwnedFd)> {
    let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
    if crate::gvisor::is_kernel() {
        // gVisor lets a pipe's owner be changed, and not its mode.
        rustix::fs::fchown(&read, Some(Uid::from_raw(uid)), None)?;
    } else {
        rustix::fs::fchmod(&read, Mode::from_raw_mode(0o666))?;
    }
    Ok((read, write))
}

impl Pipes {
    /// Returns the pipes, and the command's ends of them: its stdout and its stderr.
    pub(super) fn open(merged: bool, uid: u32) -> io::Result<(Self, [OwnedFd; 2])> {
        let (stdout_reader, stdout) = shared_pipe(uid)?;
        let (stderr_reader, stderr) = if merged {
            (None, stdout.try_clone()?)
        } else {
            let (reader, writer) = shared_pipe(uid)?;
            (Some(reader), writer)
        };
        let pipes = Self::watch([Some(stdout_reader), stderr_reader], None)?;
        Ok((pipes, [stdout, stderr]))
    }

    pub(super) fn of_terminal(master: OwnedFd) -> io::Result<Self> {
        Self::watch([Some(master.try_clone()?), None], Some(master))
    }

    fn watch(ends: [Option<OwnedFd>; 2], terminal: Option<OwnedFd>) -> io::Result<Self> {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for (index, end) in (0..).zip(ends.iter().flatten()) {
            rustix::io::ioctl_fionbio(end, true)?;
            epoll::add(&set, end, epoll::EventData::new_u64(index), epoll::EventFlags::IN)?;
        }
        // SAFETY: an `OwnedFd` stays open and the same for as long as it is owned.
        let ready = unsafe { AsyncFd::register_with_interest(set, Interest::READABLE) }?;
        Ok(Self { ready, ends, terminal })
    }

    pub(super) fn terminal(&self) -> Option<&OwnedFd> {
        self.terminal.as_ref()
    }

    /// Reads up to `max_bytes` of the oldest output. It is cancel safe, and never returns once both pipes are
    /// closed.
    pub(super) async fn read(&mut self, max_bytes: usize) -> (Stream, Vec<u8>) {
        loop {
            let Ok(mut guard) = self.ready.readable().await else { return std::future::pending().await };
            match ready_in_order(guard.get_inner()).first() {
                None => guard.clear_ready(),
                Some(&index) => {
                    if let Some(chunk) = self.take(index, max_bytes.min(READ_BYTES)) {
                        return chunk;
                    }
                }
            }
        }
    }

    /// Returns whether some process may still write to the pipes. A terminal never says.
    pub(super) fn have_writers(&self) -> bool {
        self.ends.iter().any(Option::is_some)
    }

    /// Reads what the pipes hold at this moment, and nothing that a background child adds later.
    pub(super) fn drain(&mut self) -> Vec<(Stream, Vec<u8>)> {
        if self.terminal.is_some() {
            // A terminal does not say how much it holds, and gives a few kilobytes at a time.
            return std::iter::from_fn(|| self.take(0, 4096)).take(64).collect();
        }
        let mut chunks = Vec::new();
        for index in ready_in_order(self.ready.get_ref()) {
            let held = self.ends[index].as_ref().and_then(|end| rustix::io::ioctl_fionread(end).ok());
            chunks.extend(held.filter(|&held| held > 0).and_then(|held| self.take(index, held as usize)));
        }
        chunks
    }

    fn take(&mut self, index: usize, max_bytes: usize) -> Option<(Stream, Vec<u8>)> {
        let mut data = Vec::with_capacity(max_bytes);
        let end = self.ends[index].as_ref()?;
        match rustix::io::read(end, spare_capacity(&mut data)) {
            Ok(1..) => return Some(([Stream::Stdout, Stream::Stderr][index], data)),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(0) | Err(_) => {
                let _ = epoll::delete(self.ready.get_ref(), end);
                self.ends[index] = None;
            }
        }
        None
    }
}

fn ready_in_order(set: &OwnedFd) -> Vec<usize> {
    let mut events = Vec::with_capacity(2);
    let _ = epoll::wait(set, spare_capacity(&mut events), Some(&Timespec::default()));
    events.iter().map(|event| { event.data }.u64() as usize).collect()
}
