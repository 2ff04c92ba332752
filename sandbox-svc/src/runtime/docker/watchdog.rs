//! Thaws a frozen disk if the service dies. The kernel does not, and the sandbox's writes would wait until a restart.

use std::{
    fs::File,
    io::{self, PipeWriter},
    os::fd::AsRawFd,
};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

pub(super) const FITHAW: u32 = 0xC004_5878;

/// A child process that thaws a file system once its parent is gone. Dropping this ends it with nothing done.
pub(super) struct Watchdog {
    child: Pid,
    /// The child waits for the end of this pipe, which the death of the service brings.
    _lifeline: PipeWriter,
}

impl Watchdog {
    pub(super) fn start(root: &File) -> io::Result<Self> {
        let (reader, lifeline) = io::pipe()?;
        // SAFETY: the child makes only system calls, which is all that the fork of a threaded process may do.
        match unsafe { libc::fork() } {
            0 => {
                drop(lifeline);
                watch(reader.as_raw_fd(), root.as_raw_fd())
            }
            pid => {
                let child = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
                Ok(Self { child, _lifeline: lifeline })
            }
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = kill_process(self.child, Signal::KILL);
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(self.child), WaitOptions::empty()));
    }
}

fn watch(pipe: i32, root: i32) -> ! {
    let mut byte = 0u8;
    // SAFETY: these calls get only this process's own descriptors, and one byte of its stack.
    unsafe {
        // A signal for the service's process group must not end the watchdog too.
        libc::setsid();
        libc::dup2(pipe, 0);
        libc::dup2(root, 1);
        // It must hold none of the service's locks and sockets.
        libc::syscall(libc::SYS_close_range, 2, u32::MAX, 0);
        while libc::read(0, (&raw mut byte).cast(), 1) < 0 {}
        libc::ioctl(1, FITHAW as _, 0);
        libc::_exit(0)
    }
}
