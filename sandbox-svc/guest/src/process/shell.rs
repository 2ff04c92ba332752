//! The shell in which scripts run.

use std::{
    env,
    fs::File,
    io,
    num::NonZero,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use rustix::fs::{Advice, fadvise};
use tokio::{io::AsyncReadExt, net::unix::pipe};

use crate::api::paths::is_writable;

/// An image may have a static build of its bash at this path, which starts in half the time.
const STATIC_BASH: &str = "/usr/libexec/berth/bash";
/// The kernel reads no further ahead than this for one piece of advice.
const READ_AHEAD_BYTES: u64 = 128 << 10;
/// Only this much of a file is read ahead, since an archive of every locale has hundreds of megabytes.
const MAX_READ_AHEAD_BYTES: u64 = 4 << 20;

pub(super) struct Shell {
    /// The shell's path, which a script sees as `$0`.
    pub(super) name: String,
    pub(super) is_systems_bash: bool,
    pub(super) static_build: Option<&'static str>,
}

impl Shell {
    /// Looks only where commands cannot write, so that the choice is the same after every restart.
    pub(super) fn find() -> Self {
        let path = env::var_os("PATH").unwrap_or_default();
        let folders: Vec<PathBuf> = env::split_paths(&path)
            .filter(|folder| folder.is_absolute() && !is_writable(folder))
            .chain(["/bin".into(), "/usr/bin".into()])
            .collect();
        let candidates =
            ["bash", "sh"].into_iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name)));
        let found = candidates
            .filter(|path| path.is_file())
            .find_map(|path| path.into_os_string().into_string().ok());
        let name = found.unwrap_or_else(|| "/bin/sh".into());
        // A derived image may have put another bash in front of the system's.
        let is_systems_bash = matches!(&*name, "/bin/bash" | "/usr/bin/bash");
        Self {
            name,
            is_systems_bash,
            static_build: Some(STATIC_BASH)
                .filter(|static_build| is_systems_bash && Path::new(static_build).is_file()),
        }
    }

    /// Brings the shell's files into memory, so that the first command starts sooner.
    pub(super) async fn warm_up(&self) -> io::Result<()> {
        if let Some(static_build) = self.static_build {
            // glibc opens these two as it sets up UTF-8.
            let charsets = format!("/usr/lib/{}-linux-gnu/gconv/gconv-modules.cache", env::consts::ARCH);
            return [static_build, "/usr/lib/locale/locale-archive", &charsets]
                .into_iter()
                .try_for_each(read_ahead);
        }
        // Running a dynamic shell is the only way to load the libraries that it needs.
        let mut shell = Command::new(&self.name);
        let user = crate::user::own();
        shell
            .args(["-c", ":"])
            .uid(user.uid)
            .gid(user.gid)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        // PID 1's loop reaps the shell, so the end of its output is the only sign that it has exited.
        let output = shell.spawn()?.stdout.ok_or(io::ErrorKind::BrokenPipe)?;
        pipe::Receiver::from_owned_fd(output.into())?.read(&mut [0]).await.map(drop)
    }
}

fn read_ahead(path: &str) -> io::Result<()> {
    let file = File::open(path)?;
    for offset in (0..file.metadata()?.len().min(MAX_READ_AHEAD_BYTES)).step_by(READ_AHEAD_BYTES as usize) {
        fadvise(&file, offset, NonZero::new(READ_AHEAD_BYTES), Advice::WillNeed)?;
    }
    Ok(())
}
