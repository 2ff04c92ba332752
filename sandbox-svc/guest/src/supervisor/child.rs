//! Starts a command as the sandbox user.

use std::{
    ffi::{CString, OsStr},
    io,
    os::{
        fd::{AsRawFd, OwnedFd, RawFd},
        unix::{ffi::OsStrExt, process::CommandExt},
    },
    process::Command,
};

use berth_proto::guest::{Spawn, report::Report};
use rustix::{
    fs::{Mode, OFlags},
    process::{self, Gid, Resource, Rlimit, Uid},
    thread,
};

/// Where a shell finds a script too long for an argument. dash cannot name a higher descriptor.
pub(crate) const SCRIPT_FD: RawFd = 9;

/// Below the guest's priority, so that it still answers when commands use all the processor.
const NICENESS: i32 = 10;

/// Added to an errno to say that it came from entering the working directory.
const FROM_CHDIR: i32 = 1 << 16;

/// `fds` are stdin, stdout, stderr and perhaps a script.
pub(super) fn spawn(spawn: Spawn, fds: Vec<OwnedFd>) -> Report {
    match start(spawn, fds) {
        Ok(pid) => Report::Started(pid as i32),
        Err(error) => match error.raw_os_error().unwrap_or(libc::EINVAL) {
            errno if errno >= FROM_CHDIR => Report::BadDirectory(errno - FROM_CHDIR),
            errno => Report::NotStarted(errno),
        },
    }
}

fn start(spawn: Spawn, fds: Vec<OwnedFd>) -> io::Result<u32> {
    let (program, args) = spawn.argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut fds = fds.into_iter();
    let mut next = || fds.next().ok_or(io::ErrorKind::InvalidInput);
    let mut command = Command::new(program);
    command.args(args).env_clear().stdin(next()?).stdout(next()?).stderr(next()?);
    for pair in &spawn.env {
        let mut halves = pair.splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        command.env(halves.next().unwrap_or_default(), halves.next().unwrap_or_default());
    }
    let script = next().ok();
    let working_dir = CString::new(spawn.working_dir)?;
    let prepare = move || {
        limit(spawn.max_file_bytes)?;
        if spawn.terminal {
            process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        become_user(spawn.user)?;
        process::chdir(&working_dir)
            .map_err(|errno| io::Error::from_raw_os_error(errno.raw_os_error() + FROM_CHDIR))?;
        // SAFETY: the set is initialised before use, and the descriptor replaced is only a placeholder.
        unsafe {
            let mut none = std::mem::zeroed();
            libc::sigemptyset(&mut none);
            libc::sigprocmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
            if script.as_ref().is_some_and(|script| libc::dup2(script.as_raw_fd(), SCRIPT_FD) < 0) {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(())
    };
    // SAFETY: this process has one thread, and the closure makes only system calls.
    unsafe { command.pre_exec(prepare) };
    Ok(command.spawn()?.id())
}

fn limit(max_file_bytes: u64) -> io::Result<()> {
    process::setsid()?;
    // At the memory limit the kernel must pick a command, never the guest. Some runtimes lack the file.
    if let Ok(score) = rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY, Mode::empty()) {
        rustix::io::write(score, b"1000")?;
    }
    process::nice(NICENESS)?;
    process::setrlimit(
        Resource::Fsize,
        Rlimit { current: Some(max_file_bytes), maximum: Some(max_file_bytes) },
    )?;
    process::setrlimit(Resource::Core, Rlimit { current: Some(0), ..process::getrlimit(Resource::Core) })?;
    Ok(())
}

/// Leaving uid 0 drops every capability.
fn become_user(id: u32) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    Ok(thread::set_no_new_privs(true)?)
}
