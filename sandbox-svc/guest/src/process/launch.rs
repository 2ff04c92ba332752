//! Turns a request into what a supervisor spawns, and its refusals into errors.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsStr,
    fs::File,
    io::{self, Seek, Write},
    os::{
        fd::OwnedFd,
        unix::ffi::{OsStrExt, OsStringExt},
    },
    path::Path,
    sync::Mutex,
};

use berth_proto::{
    error,
    guest::Spawn,
    limits,
    sandbox::{GuestSettings, HOME, HOST_NAME},
    v1::{Command, Reason, command::Program},
};
use berth_system::accounts::Account;
use rustix::fs::{MemfdFlags, memfd_create};
use tonic::Status;

use super::{plain, shell::Shell};
use crate::{api::paths::resolve, lock, supervisor::SCRIPT_FD, system::SUDO_FOLDER, user, workdir};

const SUMMARY_BYTES: usize = 200;
/// Git refuses a repository that another user owns, as an image's usually is. A sandbox has one tenant only.
const TRUST_ALL_REPOSITORIES: [(&str, &str); 3] =
    [("GIT_CONFIG_COUNT", "1"), ("GIT_CONFIG_KEY_0", "safe.directory"), ("GIT_CONFIG_VALUE_0", "*")];

/// Returns the variables that a command gets unless the image, the template or the caller sets them.
fn defaults(settings: &GuestSettings, shell: &Shell) -> Vec<(&'static str, String)> {
    let cores = std::thread::available_parallelism().map_or(u64::MAX, |cores| cores.get() as u64);
    let cores = settings.cores.clamp(1, cores).to_string();
    vec![
        // Without this, bash looks its user up each time that it starts.
        ("SHELL", shell.name.clone()),
        ("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin".into()),
        // Otherwise a script that is killed takes what it has printed with it.
        ("PYTHONUNBUFFERED", "1".into()),
        // Git commits under this address until it is given another.
        ("EMAIL", format!("{}@{HOST_NAME}.invalid", user::own().name)),
        // `nproc` and numerical libraries would otherwise count the host's cores.
        ("OMP_NUM_THREADS", cores.clone()),
        ("PYTHON_CPU_COUNT", cores),
    ]
}

fn append_folder(path: &mut Vec<u8>, folder: &str) {
    if !path.split(|&byte| byte == b':').any(|listed| listed == folder.as_bytes()) {
        path.extend_from_slice(format!(":{folder}").as_bytes());
    }
}

pub(super) struct Launcher {
    pub(super) shell: Shell,
    image_env: BTreeMap<Vec<u8>, Vec<u8>>,
    sandbox_env: Mutex<BTreeMap<String, String>>,
}

impl Launcher {
    pub(super) fn new(settings: &GuestSettings) -> Self {
        let mut image_env: BTreeMap<_, _> =
            env::vars_os().map(|(name, value)| (name.into_vec(), value.into_vec())).collect();
        // The kubelet gives every container the API server's address.
        image_env.retain(|name, _| {
            !name.starts_with(b"KUBERNETES_SERVICE_") && !name.starts_with(b"KUBERNETES_PORT")
        });
        let shell = Shell::find();
        for (name, value) in defaults(settings, &shell) {
            image_env.entry(name.into()).or_insert_with(|| value.into());
        }
        if settings.image_user.is_some() && !image_env.contains_key(&b"GIT_CONFIG_COUNT"[..]) {
            image_env.extend(TRUST_ALL_REPOSITORIES.map(|(name, value)| (name.into(), value.into())));
        }
        // The user cannot write the folders that npm and pip install into by default. nvm refuses a prefix.
        let installs_at_home =
            settings.image_user.is_none() && !settings.root && !image_env.contains_key(&b"NVM_DIR"[..]);
        let path = image_env.entry("PATH".into()).or_default();
        if installs_at_home {
            append_folder(path, &format!("{HOME}/.local/bin"));
        }
        if settings.can_be_root() {
            append_folder(path, SUDO_FOLDER);
        }
        if installs_at_home {
            image_env.entry("NPM_CONFIG_PREFIX".into()).or_insert_with(|| format!("{HOME}/.local").into());
        }
        Self { shell, image_env, sandbox_env: Mutex::default() }
    }

    pub(super) fn set_sandbox_env(&self, env: BTreeMap<String, String>) {
        *lock(&self.sandbox_env) = env;
    }

    /// Returns what to spawn, and also the script as a file if it is too long to be an argument.
    pub(super) fn prepare(
        &self,
        command: Command,
        account: &Account,
    ) -> Result<(Spawn, Option<OwnedFd>), Status> {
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
            _ => return Err(error(Reason::InvalidArgument, "the command needs a `script` or an `argv`")),
        };
        // If this fails, entering the folder gives the error.
        let _ = workdir::make();
        let working_dir = resolve(&command.working_dir, account)?.into_os_string().into_vec();

        let sandbox_env = lock(&self.sandbox_env);
        let mut env: BTreeMap<&[u8], &[u8]> =
            self.image_env.iter().map(|(name, value)| (&name[..], &value[..])).collect();
        let terminal = command.terminal.is_some();
        env.extend(terminal.then_some((&b"TERM"[..], &b"xterm-256color"[..])));
        env.insert(b"PWD", &working_dir);
        // Any values that the image or the engine gave these variables may describe another user.
        for (name, value) in [("HOME", &account.home), ("USER", &account.name), ("LOGNAME", &account.name)] {
            env.insert(name.as_bytes(), value.as_bytes());
        }
        env.extend(
            sandbox_env.iter().chain(&command.env).map(|(name, value)| (name.as_bytes(), value.as_bytes())),
        );
        // The static shell is not used with `LD_PRELOAD`, which has no effect on a static program.
        let static_shell =
            self.shell.static_build.filter(|_| is_script && !env.contains_key(&b"LD_PRELOAD"[..]));
        let plain = match &argv[..] {
            [.., script] if is_script && self.shell.is_systems_bash => {
                plain::command(script, &env, &working_dir)
            }
            _ => None,
        };
        let env = env.into_iter().map(|(name, value)| [name, b"=", value].concat()).collect();
        let spawn = Spawn {
            argv: argv.into_iter().map(String::into_bytes).collect(),
            env,
            working_dir,
            max_file_bytes: 0,
            max_processes: None,
            user: account.uid,
            group: account.gid,
            groups: account.groups.clone(),
            terminal,
            no_own_group: command.no_own_group && !terminal,
            file: static_shell.map(Into::into),
            plain: plain.map(Box::new),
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
        Some(Program::Cell(cell)) => cut(&cell.code),
        None => String::new(),
    }
}

pub(super) fn bad_directory(spawn: &Spawn, errno: i32) -> Status {
    let folder = Path::new(OsStr::from_bytes(&spawn.working_dir));
    let cause = berth_files::Error::io(io::Error::from_raw_os_error(errno), folder);
    let status = crate::api::paths::failed(cause);
    let reason = berth_proto::reason_of(&status).unwrap_or(Reason::FileIo);
    error(reason, format!("cannot start in the working directory: {}", status.message()))
}

pub(super) fn not_started(spawn: &Spawn, errno: i32) -> Status {
    let program = spawn.argv.first().map(|name| String::from_utf8_lossy(name)).unwrap_or_default();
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
