//! A supervisor is a process that is the parent of one command at a time.
//!
//! As a subreaper it inherits every orphan below it, `setsid` or not, so its descendants are
//! exactly the command's. It is single-threaded, so it may fork, and is reused once they are gone.

mod child;
pub(crate) mod descendants;
mod freeze;
mod handle;
mod role;
mod vfork;

use std::{
    io::{self, Read, Write},
    os::{
        fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::net::{UnixListener, UnixStream},
    },
    time::Duration,
};

use berth_proto::guest::{Order, Report, order, report};
use prost::Message;
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
    process::{self, Pid, WaitOptions},
};

pub(crate) use child::SCRIPT_FD;
pub(crate) use freeze::Freeze;
pub(crate) use handle::{Pool, Supervisor};
pub(crate) use role::{Role, sudo_address};

use self::vfork::Forker;
use crate::frames;

struct Parent {
    guest: UnixStream,
    forker: Forker,
    /// The command itself, until it is reaped. Its pid is also its process group's, if it has one.
    command: Option<Pid>,
    has_children: bool,
}

pub(crate) fn main(role: Role) -> io::Result<()> {
    process::set_child_subreaper(Some(process::getpid()))?;
    let guest = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // This reserves the script's number, so that no descriptor that a spawn needs can have it.
    let _reserved = rustix::io::fcntl_dupfd_cloexec(&guest, SCRIPT_FD)?;
    restore_default_signals();
    if role != Role::ServesSudo {
        // A command may stay in this process group, and its `kill 0` must end neither the guest nor its supervisor.
        let _ = process::setsid();
        catch_signals(&[libc::SIGHUP, libc::SIGINT, libc::SIGTERM])?;
    }
    let child_ended = catch_signals(&[libc::SIGCHLD])?;
    let mut parent = Parent { guest, forker: Forker::new()?, command: None, has_children: false };
    let listen = || UnixListener::bind_addr(&sudo_address(process::getpid())?);
    let sudo = (role == Role::OffersSudo).then(listen).transpose()?;
    loop {
        let sources =
            [child_ended.as_fd(), parent.guest.as_fd()].into_iter().chain(sudo.as_ref().map(AsFd::as_fd));
        let mut watched: Vec<_> = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        let [ended, ordered, asked] =
            [0, 1, 2].map(|index| watched.get(index).is_some_and(|fd| !fd.revents().is_empty()));
        if let Some(listener) = sudo.as_ref().filter(|_| asked) {
            // If this fails, as at the process limit, `sudo` sees its connection close and says so.
            let _ = listener.accept().and_then(|(socket, _)| Role::ServesSudo.start(socket));
        }
        if ended {
            next_signal(child_ended.as_fd())?;
            let status = parent.reap();
            parent.report_end(status)?;
        }
        if ordered && !parent.handle_order()? {
            if role == Role::ServesSudo {
                // The program ends with `sudo`. Its orphans pass to the supervisor above.
                parent.signal(libc::SIGKILL);
            } else {
                parent.kill_all();
            }
            return Ok(());
        }
    }
}

impl Parent {
    /// Carries out the next order. It returns false once the guest has closed the socket.
    fn handle_order(&mut self) -> io::Result<bool> {
        let mut header = [0; frames::HEADER_BYTES];
        let Ok((length @ 1.., fds)) = frames::receive_with_fds(self.guest.as_fd(), &mut header) else {
            return Ok(false);
        };
        self.guest.read_exact(&mut header[length..])?;
        let mut body = vec![0; u32::from_le_bytes(header) as usize];
        self.guest.read_exact(&mut body)?;
        match Order::decode(body.as_slice())?.order {
            Some(order::Order::Spawn(spawn)) => {
                let report = child::spawn(&mut self.forker, &spawn, &fds);
                drop(fds);
                if let report::Report::Started(pid) = report {
                    self.command = Pid::from_raw(pid);
                    self.has_children = true;
                }
                self.send(Some(report), !self.has_children)?;
            }
            Some(order::Order::Signal(signal)) => self.signal(signal),
            Some(order::Order::Kill(_)) => {
                let status = self.kill_all();
                self.report_end(status)?;
            }
            None => {}
        }
        Ok(true)
    }

    fn signal(&self, signal: i32) {
        let Some(command) = self.command.map(Pid::as_raw_pid) else { return };
        // SAFETY: these take plain integers. rustix has no safe form for real-time signals.
        unsafe {
            if libc::killpg(command, signal) != 0 {
                libc::kill(command, signal);
            }
        }
    }

    /// Kills every descendant, and returns the command's wait status if it was still running.
    fn kill_all(&mut self) -> Option<i32> {
        self.signal(libc::SIGKILL);
        let mut status = None;
        while has_children() {
            let tree = descendants::Table::read().below(process::getpid());
            descendants::kill(&tree);
            // Reaping frees pids for a fork loop to refill, so it waits until none is alive.
            if tree.iter().any(|member| member.alive) {
                std::thread::sleep(Duration::from_millis(1));
            } else {
                status = status.or(self.reap());
            }
        }
        status
    }

    /// Reaps every dead child, and returns the command's wait status if it was among them.
    fn reap(&mut self) -> Option<i32> {
        let mut ended = None;
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            if self.command.take_if(|command| *command == pid).is_some() {
                ended = Some(status.as_raw());
            }
        }
        ended
    }

    fn report_end(&mut self, status: Option<i32>) -> io::Result<()> {
        let became_idle = self.has_children && !has_children();
        self.has_children &= !became_idle;
        if status.is_none() && !became_idle {
            return Ok(());
        }
        self.send(status.map(report::Report::Ended), became_idle)
    }

    fn send(&mut self, report: Option<report::Report>, idle: bool) -> io::Result<()> {
        self.guest.write_all(&frames::encode(&Report { report, idle }))
    }
}

fn has_children() -> bool {
    use process::{WaitId, WaitIdOptions};
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(process::waitid(WaitId::All, peek), Err(Errno::CHILD))
}

/// glibc's posix_spawn leaves its two reserved signals ignored, and commands would inherit that.
/// Rust's two handlers must not run in a child that shares this process's memory.
fn restore_default_signals() {
    let default_action = [0u64; 4];
    for signal in [32, 33, libc::SIGSEGV, libc::SIGBUS] {
        // SAFETY: zeros are a valid kernel sigaction, meaning SIG_DFL. glibc's wrapper refuses its own
        // signals.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &default_action, 0usize, size_of::<u64>()) };
    }
}

/// Blocks the signals, and returns a descriptor that is readable while one is pending.
pub(crate) fn catch_signals(signals: &[i32]) -> io::Result<OwnedFd> {
    // SAFETY: the set is initialised before it is used, and the new descriptor has no other owner.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        for &signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
        match libc::signalfd(-1, &set, libc::SFD_CLOEXEC) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd)),
        }
    }
}

/// Takes a pending signal from the descriptor that [`catch_signals`] made, and returns its number.
pub(crate) fn next_signal(signals: BorrowedFd<'_>) -> io::Result<i32> {
    let mut info = [0; size_of::<libc::signalfd_siginfo>()];
    rustix::io::read(signals, &mut info)?;
    Ok(i32::from_ne_bytes([info[0], info[1], info[2], info[3]]))
}
