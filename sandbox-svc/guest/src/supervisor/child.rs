//! Starts a command as its user.

use std::{
    convert::Infallible,
    ffi::{CStr, CString, c_char},
    io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    ptr::null,
};

use berth_proto::{
    guest::{Spawn, report::Report},
    sandbox::WORKSPACE,
};
use rustix::{
    fs::{Mode, OFlags},
    process::{self, Gid, Resource, Rlimit, Uid},
    thread,
};

use super::vfork::Forker;

/// A script too long for an argument is passed on this descriptor. dash cannot name a higher one.
pub(crate) const SCRIPT_FD: RawFd = 9;

/// Commands run below the guest's priority, so that it still answers when they use all the processor.
const NICENESS: i32 = 10;

/// This is added to an errno to say that it came from entering the working directory.
const FROM_CHDIR: i32 = 1 << 16;

unsafe extern "C" {
    static mut environ: *const *const c_char;
}

/// `fds` are stdin, stdout, stderr and perhaps a script.
pub(super) fn spawn(forker: &mut Forker, spawn: &Spawn, fds: &[OwnedFd]) -> Report {
    match start(forker, spawn, fds) {
        Ok(pid) => Report::Started(pid),
        Err(errno) if errno >= FROM_CHDIR => Report::BadDirectory(errno - FROM_CHDIR),
        Err(errno) => Report::NotStarted(errno),
    }
}

fn start(forker: &mut Forker, spawn: &Spawn, fds: &[OwnedFd]) -> Result<i32, i32> {
    let file = spawn.file.as_ref().map(String::as_bytes).or(spawn.argv.first().map(Vec::as_slice));
    let file = c_string(file.filter(|_| fds.len() >= 3).ok_or(libc::EINVAL)?)?;
    let groups: Vec<Gid> = spawn.groups.iter().map(|&id| Gid::from_raw(id)).collect();
    let working_dir = c_string(&spawn.working_dir)?;
    let argv = spawn.argv.iter().map(c_string).collect::<Result<Vec<_>, _>>()?;
    let env = spawn.env.iter().map(c_string).collect::<Result<Vec<_>, _>>()?;
    let plain = spawn.plain.clone().unwrap_or_default();
    let plain_file = c_string(&plain.file)?;
    let plain_argv = plain.argv.iter().map(c_string).collect::<Result<Vec<_>, _>>()?;
    let added_env = plain.env.iter().map(c_string).collect::<Result<Vec<_>, _>>()?;
    let plain_argv = null_terminated(&plain_argv);
    let plain_env = null_terminated(env.iter().chain(&added_env));
    let argv = null_terminated(&argv);
    let env = null_terminated(&env);
    let exec = || {
        let Err(cause) = prepare(spawn, &working_dir, &groups, fds).and_then(|()| {
            if spawn.plain.is_some() {
                // If this fails, the shell meets the same failure and reports it in its own way.
                // SAFETY: the lists end in null pointers, and their strings outlive the call.
                unsafe { libc::execve(plain_file.as_ptr(), plain_argv.as_ptr(), plain_env.as_ptr()) };
            }
            // SAFETY: the list ends in a null pointer, and its strings outlive the call.
            unsafe { libc::execvp(file.as_ptr(), argv.as_ptr()) };
            Err::<Infallible, _>(io::Error::last_os_error())
        });
        cause.raw_os_error().unwrap_or(libc::EINVAL)
    };
    // SAFETY: this process has one thread, and `exec` makes only system calls. `execvp` takes both
    // `PATH` and the program's variables from `environ`, which is put back before `env` is freed.
    unsafe {
        let own = (&raw mut environ).replace(env.as_ptr());
        let started = forker.start(&exec);
        environ = own;
        started
    }
}

/// Returns the list as C expects it. The pointers are valid for as long as `strings` is.
fn null_terminated<'a>(strings: impl IntoIterator<Item = &'a CString>) -> Vec<*const c_char> {
    strings.into_iter().map(|text| text.as_ptr()).chain([null()]).collect()
}

fn c_string(text: impl AsRef<[u8]>) -> Result<CString, i32> {
    CString::new(text.as_ref()).map_err(|_| libc::EINVAL)
}

fn prepare(spawn: &Spawn, working_dir: &CStr, groups: &[Gid], fds: &[OwnedFd]) -> io::Result<()> {
    for (fd, number) in fds.iter().zip([0, 1, 2, SCRIPT_FD]) {
        // SAFETY: the descriptors that are replaced are the child's own copies, which it does not use.
        if unsafe { libc::dup2(fd.as_raw_fd(), number) } < 0 {
            return Err(io::Error::last_os_error());
        }
    }
    limit(spawn)?;
    if spawn.terminal {
        process::ioctl_tiocsctty(rustix::stdio::stdin())?;
    }
    // The workspace is entered with root's rights, so that a user who has locked it can still run
    // the command that unlocks it. It is a mount point, so it cannot be a link to somewhere else.
    let is_in_workspace = spawn.working_dir == WORKSPACE.as_bytes() && process::chdir(working_dir).is_ok();
    become_user(spawn, groups)?;
    if !is_in_workspace {
        process::chdir(working_dir)
            .map_err(|errno| io::Error::from_raw_os_error(errno.raw_os_error() + FROM_CHDIR))?;
    }
    // SAFETY: the set is initialised before use. Rust's runtime ignores SIGPIPE, and programs would inherit
    // that.
    unsafe {
        let mut none = std::mem::zeroed();
        libc::sigemptyset(&mut none);
        libc::sigprocmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
    }
    Ok(())
}

fn limit(spawn: &Spawn) -> io::Result<()> {
    if !spawn.no_own_group {
        process::setsid()?;
    }
    // At the memory limit the kernel must pick a command, never the guest. Some runtimes lack the file.
    if let Ok(score) = rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY, Mode::empty()) {
        rustix::io::write(score, b"1000")?;
    }
    process::nice(NICENESS)?;
    let fixed = |most| Rlimit { current: Some(most), maximum: Some(most) };
    process::setrlimit(Resource::Fsize, fixed(spawn.max_file_bytes))?;
    if let Some(most) = spawn.max_processes {
        process::setrlimit(Resource::Nproc, fixed(most))?;
    }
    process::setrlimit(Resource::Core, Rlimit { current: Some(0), ..process::getrlimit(Resource::Core) })?;
    Ok(())
}

/// Switches to the command's user. Leaving uid 0 drops every capability.
fn become_user(spawn: &Spawn, groups: &[Gid]) -> io::Result<()> {
    let uid = Uid::from_raw(spawn.user);
    let gid = Gid::from_raw(spawn.group);
    thread::set_thread_groups(groups)?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    Ok(thread::set_no_new_privs(true)?)
}
