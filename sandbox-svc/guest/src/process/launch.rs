//! Turns a request into what a supervisor spawns, and its refusals into errors.

use std::{
    collections::BTreeMap,
    env,
    fs::File,
    io::{self, Seek, Write},
    os::{fd::OwnedFd, unix::ffi::OsStringExt},
    path::Path,
    sync::Mutex,
};

use berth_proto::{
    error,
    guest::Spawn,
    limits,
    sandbox::HOME,
    v1::{Command, Reason, command::Program},
};
use rustix::fs::{MemfdFlags, memfd_create};
use tonic::Status;

use super::shell::Shell;
use crate::{api::paths::resolve, lock, supervisor::SCRIPT_FD};

const SUMMARY_BYTES: usize = 200;

pub(super) struct Launcher {
    pub(super) shell: Shell,
    image_env: BTreeMap<Vec<u8>, Vec<u8>>,
    sandbox_env: Mutex<BTreeMap<String, String>>,
}

impl Launcher {
    pub(super) fn new() -> Self {
        let mut image_env: BTreeMap<_, _> =
            env::vars_os().map(|(name, value)| (name.into_vec(), value.into_vec())).collect();
        // The kubelet gives every container the API server's address.
        image_env.retain(|name, _| {
            !name.starts_with(b"KUBERNETES_SERVICE_") && !name.starts_with(b"KUBERNETES_PORT")
        });
        // Any values that the image or the engine gave these variables describe another user.
        let user = if crate::user::id() == 0 { "root" } else { "sandbox" };
        for (name, value) in [("HOME", HOME), ("USER", user), ("LOGNAME", user)] {
            image_env.insert(name.into(), value.into());
        }
        let shell = Shell::find();
        // Without `SHELL`, bash looks its user up each time that it starts.
        image_env.entry("SHELL".into()).or_insert_with(|| shell.name.clone().into());
        Self { shell, image_env, sandbox_env: Mutex::default() }
    }

    pub(super) fn set_sandbox_env(&self, env: BTreeMap<String, String>) {
        *lock(&self.sandbox_env) = env;
    }

    /// Returns what to spawn, and also the script as a file if it is too long to be an argument.
    pub(super) fn prepare(&self, command: Command) -> Result<(Spawn, Option<OwnedFd>), Status> {
        let mut file = None;
        let is_script = matches!(command.program, Some(Program::Script(_)));
        let argv = match command.program {
            Some(Program::Argv(argv)) => argv.args,
            Some(Program::Script(mut script)) => {
                if script.len() > limits::ARGUMENT_BYTES {
                    file = Some(script_file(&script).map_err(no_resources)?);
                    script = format!(". /proc/self/fd/{SCRIPT_FD}");
                }
                // The space keeps a script that starts with `-` or `+` from being read as an option.
                let guard = if script.starts_with(['-', '+']) { " " } else { "" };
                vec![self.shell.name.clone(), "-c".into(), format!("{guard}{script}")]
            }
            None => return Err(error(Reason::InvalidArgument, "the command needs a `script` or an `argv`")),
        };
        let working_dir = resolve(&command.working_dir)?.to_string_lossy().into_owned();

        let sandbox_env = lock(&self.sandbox_env);
        let mut env: BTreeMap<&[u8], &[u8]> =
            self.image_env.iter().map(|(name, value)| (&name[..], &value[..])).collect();
        let terminal = command.terminal.is_some();
        env.extend(terminal.then_some((&b"TERM"[..], &b"xterm-256color"[..])));
        env.insert(b"PWD", working_dir.as_bytes());
        env.extend(
            sandbox_env.iter().chain(&command.env).map(|(name, value)| (name.as_bytes(), value.as_bytes())),
        );
        // The static shell is not used with `LD_PRELOAD`, which has no effect on a static program.
        let static_shell =
            self.shell.static_build.filter(|_| is_script && !env.contains_key(&b"LD_PRELOAD"[..]));
        let env = env.into_iter().map(|(name, value)| [name, b"=", value].concat()).collect();
        let user = crate::user::id();
        let spawn = Spawn {
            argv,
            env,
            working_dir,
            max_file_bytes: 0,
            max_processes: None,
            user,
            terminal,
            file: static_shell.map(Into::into),
        };
        Ok((spawn, file))
    }
}

fn script_file(script: &str) -> io::Result<OwnedFd> {
    let mut file = File::from(memfd_create("script", MemfdFlags::CLOEXEC)?);
    // This shares the script's first line, so that line numbers in errors stay right.
    write!(file, "exec {SCRIPT_FD}<&-; ")?;
    file.write_all(script.as_bytes())?;
    file.rewind()?;
    Ok(file.into())
}

pub(super) fn summary(command: &Command) -> String {
    let cut = |text: &str| text[..text.floor_char_boundary(SUMMARY_BYTES)].to_owned();
    match &command.program {
        Some(Program::Script(script)) => cut(script),
        Some(Program::Argv(argv)) => cut(&argv.args.join(" ")),
        None => String::new(),
    }
}

pub(super) fn bad_directory(spawn: &Spawn, errno: i32) -> Status {
    let cause = berth_files::Error::io(io::Error::from_raw_os_error(errno), Path::new(&spawn.working_dir));
    let status = crate::api::paths::failed(cause);
    let reason = berth_proto::reason_of(&status).unwrap_or(Reason::FileIo);
    error(reason, format!("cannot start in the working directory: {}", status.message()))
}

pub(super) fn not_started(spawn: &Spawn, errno: i32) -> Status {
    let program = spawn.argv.first().map_or("", String::as_str);
    let cause = io::Error::from_raw_os_error(errno);
    match errno {
        libc::ENOENT | libc::ENOTDIR => error(
            Reason::ProgramNotFound,
            format!(
                "program {program:?} was not found in the sandbox; check its name, or use an image that has it"
            ),
        ),
        libc::E2BIG => error(
            Reason::TooLarge,
            "the arguments and variables are more than Linux passes to a program; put the data in a file",
        ),
        libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE => no_resources(cause),
        _ => error(
            Reason::ProgramNotExecutable,
            format!("program {program:?} cannot be run ({cause}); check that it is an executable file"),
        ),
    }
}

pub(super) fn no_resources(cause: io::Error) -> Status {
    let remedy = "wait for a command to end, cancel one, or stop the sandbox";
    error(Reason::SandboxBusy, format!("the sandbox is at its process or memory limit ({cause}); {remedy}"))
}
