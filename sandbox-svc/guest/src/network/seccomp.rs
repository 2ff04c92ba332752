//! A seccomp filter that makes each `connect` wait for the guest's answer. It needs no capability.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};
use tokio::io::{Interest, unix::AsyncFd};

#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: u32 = 0xc000_00b7;

/// Filters the calling thread and all that it starts from now on. Returns the descriptor that gets their calls.
pub(super) fn install() -> io::Result<OwnedFd> {
    let step = |code: u32, k: u32, skip_unless_equal: u8| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_unless_equal,
        k,
    };
    let load = |offset: usize| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0);
    let mut steps = [
        load(std::mem::offset_of!(libc::seccomp_data, arch)),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, ARCHITECTURE, 3),
        load(std::mem::offset_of!(libc::seccomp_data, nr)),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, libc::SYS_connect as u32, 1),
        step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_USER_NOTIF, 0),
        step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    let attempt = |flags: libc::c_ulong| {
        let flags = flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        // SAFETY: the kernel only reads the program.
        match unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
        } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: the new descriptor has no other owner.
            fd => Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) }),
        }
    };
    // From Linux 5.19 on, this flag keeps a signal from cutting a call short that the guest is working on.
    attempt(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV).or_else(|_| attempt(0))
}

/// A `connect` that waits for its answer.
#[derive(Clone, Copy)]
pub(super) struct Call {
    id: u64,
    pub(super) thread: u32,
    pub(super) fd: RawFd,
    /// Where the address is in the caller's memory, and its length.
    pub(super) address: (u64, usize),
}

pub(super) struct Listener(AsyncFd<OwnedFd>);

impl Listener {
    pub(super) fn new(descriptor: OwnedFd) -> io::Result<Self> {
        // SAFETY: an `OwnedFd` stays open and the same for as long as it is owned.
        Ok(Self(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?))
    }

    pub(super) async fn next(&self) -> io::Result<Call> {
        loop {
            let mut ready = self.0.readable().await?;
            // Receiving would block, whatever the descriptor's flags say.
            let mut watched = [PollFd::new(self.0.get_ref(), PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut watched, Some(&Timespec::default())))?;
            if !watched[0].revents().contains(PollFlags::IN) {
                ready.clear_ready();
                continue;
            }
            // SAFETY: the structure is plain integers, and the kernel wants it zeroed.
            let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
            // This fails if the caller has been killed meanwhile.
            if self.request(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) {
                let [fd, pointer, length, ..] = call.data.args;
                return Ok(Call {
                    id: call.id,
                    thread: call.pid,
                    fd: fd as RawFd,
                    address: (pointer, length as u32 as usize),
                });
            }
        }
    }

    /// Returns whether the call still waits, and so whether its thread's id still names its thread.
    pub(super) fn is_waiting(&self, mut call: Call) -> bool {
        self.request(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut call.id)
    }

    /// Lets the kernel carry the call out as usual.
    pub(super) fn pass(&self, call: Call) {
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        self.request(
            libc::SECCOMP_IOCTL_NOTIF_SEND,
            &mut libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags },
        );
    }

    pub(super) fn answer(&self, call: Call, result: Result<(), Errno>) {
        let error = result.err().map_or(0, |errno| -errno.raw_os_error());
        self.request(
            libc::SECCOMP_IOCTL_NOTIF_SEND,
            &mut libc::seccomp_notif_resp { id: call.id, val: 0, error, flags: 0 },
        );
    }

    /// Puts `socket` in the place of the caller's own.
    pub(super) fn replace_socket(&self, call: Call, socket: BorrowedFd<'_>, close_on_exec: bool) -> bool {
        let mut request = libc::seccomp_notif_addfd {
            id: call.id,
            flags: libc::SECCOMP_ADDFD_FLAG_SETFD as u32,
            srcfd: socket.as_raw_fd() as u32,
            newfd: call.fd as u32,
            newfd_flags: if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        self.request(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request)
    }

    fn request<T>(&self, request: libc::Ioctl, argument: &mut T) -> bool {
        loop {
            // SAFETY: each caller passes the structure that its request takes.
            if unsafe { libc::ioctl(self.0.as_fd().as_raw_fd(), request, std::ptr::from_mut(argument)) } >= 0
            {
                return true;
            }
            if io::Error::last_os_error().kind() != io::ErrorKind::Interrupted {
                return false;
            }
        }
    }
}
