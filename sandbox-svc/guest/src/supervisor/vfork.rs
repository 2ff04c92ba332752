//! Starts a child without copying this process's memory, as `posix_spawn` does. That function
//! cannot change the user or set limits.

use std::{
    ffi::{c_int, c_void},
    fs::File,
    io,
    os::unix::fs::FileExt,
    ptr::null_mut,
    sync::atomic::{AtomicI32, Ordering},
};

/// Only the pages that are used take memory. `execvp` may put a pointer for each argument here.
const STACK_BYTES: usize = 8 << 20;

pub(super) struct Forker {
    stack: *mut c_void,
    /// The child stores its error here. This page is shared with it even if no other memory is.
    failure: &'static AtomicI32,
    suid_dumpable: Option<File>,
}

impl Forker {
    pub(super) fn new() -> io::Result<Self> {
        let stack = map(STACK_BYTES, libc::MAP_PRIVATE | libc::MAP_STACK | libc::MAP_NORESERVE)?;
        // SAFETY: the page is aligned, zeroed and never unmapped.
        let failure = unsafe { AtomicI32::from_ptr(map(size_of::<AtomicI32>(), libc::MAP_SHARED)?.cast()) };
        Ok(Self { stack, failure, suid_dumpable: File::open("/proc/sys/fs/suid_dumpable").ok() })
    }

    /// Runs `exec` in a child, and waits until that has become another program. `exec` returns only
    /// if it fails, with a number other than 0, which is then the error.
    ///
    /// # Safety
    /// This process must have one thread, and `exec` must make only system calls.
    pub(super) unsafe fn start(&mut self, exec: &dyn Fn() -> i32) -> Result<i32, i32> {
        type Job<'a> = (&'a dyn Fn() -> i32, &'a AtomicI32);
        extern "C" fn child(job: *mut c_void) -> c_int {
            // SAFETY: the parent, whose `Job` this is, is suspended.
            let (exec, failure) = unsafe { *job.cast::<Job>() };
            failure.store(exec(), Ordering::SeqCst);
            127
        }
        self.failure.store(0, Ordering::SeqCst);
        let mut job: Job = (exec, self.failure);
        let flags = libc::CLONE_VFORK | libc::SIGCHLD | if self.may_share() { libc::CLONE_VM } else { 0 };
        // SAFETY: the stack grows down from its end, and nothing else uses it.
        let pid =
            unsafe { libc::clone(child, self.stack.byte_add(STACK_BYTES), flags, (&raw mut job).cast()) };
        match (pid, self.failure.load(Ordering::SeqCst)) {
            (-1, _) => Err(io::Error::last_os_error().raw_os_error().unwrap_or(libc::EAGAIN)),
            (pid, 0) => Ok(pid),
            (pid, failure) => {
                // SAFETY: this takes plain integers, and a null pointer for the status that is not wanted.
                unsafe { libc::waitpid(pid, null_mut(), 0) };
                Err(failure)
            }
        }
    }

    /// Returns whether the child may share this process's memory. The child runs as the sandbox user for a
    /// moment before it starts its program. The kernel keeps that user's debuggers away from it, and so from
    /// this root process's memory, unless the host has set `suid_dumpable` to 1. gVisor has no such setting.
    fn may_share(&self) -> bool {
        if crate::gvisor::is_kernel() {
            return true;
        }
        let mut setting = [b'1'];
        self.suid_dumpable.as_ref().inspect(|file| drop(file.read_at(&mut setting, 0)));
        matches!(setting, [b'0' | b'2'])
    }
}

fn map(bytes: usize, flags: c_int) -> io::Result<*mut c_void> {
    let rights = libc::PROT_READ | libc::PROT_WRITE;
    let flags = flags | libc::MAP_ANONYMOUS;
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    match unsafe { libc::mmap(null_mut(), bytes, rights, flags, -1, 0) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        address => Ok(address),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_comes_back_and_memory_is_shared_only_where_that_is_safe() {
        for (setting, is_shared) in [("0\n", true), ("2\n", true), ("1\n", false), ("", false)] {
            let file = tempfile::tempfile().unwrap();
            file.write_all_at(setting.as_bytes(), 0).unwrap();
            let mut forker = Forker { suid_dumpable: Some(file), ..Forker::new().unwrap() };
            let seen = AtomicI32::new(0);
            // SAFETY: the child touches nothing that the test's other threads use.
            let started = unsafe { forker.start(&|| seen.swap(1, Ordering::SeqCst) + libc::ENOENT) };
            assert_eq!((started, seen.into_inner() == 1), (Err(libc::ENOENT), is_shared), "{setting:?}");
        }
    }
}
