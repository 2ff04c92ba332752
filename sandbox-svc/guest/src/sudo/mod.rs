//! Berth's `sudo`, which works in any image and asks for no password. [`crate::supervisor::Role`] explains how.

mod options;
mod terminal;

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    io::{self, IsTerminal, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::{ffi::OsStringExt, net::UnixStream, process::ExitStatusExt},
    },
    process::{ExitCode, ExitStatus},
};

use berth_proto::{
    guest::{Order, Report, Spawn, order, report},
    sandbox::HOME,
};
use berth_system::accounts::{Account, Accounts};
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Resource, getpid, getrlimit, getuid},
};

use self::{
    options::{Options, USAGE},
    terminal::Relay,
};
use crate::{
    frames,
    supervisor::{self, descendants::parent_of, sudo_address},
};

const PASSED_SIGNALS: [i32; 7] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2, libc::SIGWINCH];

pub(crate) fn main() -> ExitCode {
    let options = Options::parse(lexopt::Parser::from_env());
    match options.map_err(|mistake| io::Error::other(format!("{mistake}\n{USAGE}"))).and_then(run) {
        Ok(code) => ExitCode::from(code),
        Err(cause) => {
            eprintln!("sudo: {cause}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: Options) -> io::Result<u8> {
    let mut socket = connect().ok_or_else(|| {
        io::Error::other("this sandbox has no root to offer; use a template with `sudo = true`")
    })?;
    if let Some(answer) = options.answer {
        return if answer.is_empty() { Ok(0) } else { writeln!(io::stdout(), "{answer}").map(|()| 0) };
    }
    let mut spawn = describe(&options)?;
    // SAFETY: this process has one thread so far.
    if options.background && unsafe { libc::fork() } > 0 {
        return Ok(0);
    }
    let signals = supervisor::catch_signals(&PASSED_SIGNALS)?;
    let relay = if options.background { None } else { Relay::open()? };
    spawn.terminal = relay.is_some();
    let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
    let inner = relay.as_ref().map(|(_, slave)| slave.as_fd());
    let stdio = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()]
        .map(|fd| inner.filter(|_| fd.is_terminal()).unwrap_or(fd));
    let program = String::from_utf8_lossy(&spawn.argv[0]).into_owned();
    send(&mut socket, order::Order::Spawn(spawn), &stdio)?;
    follow(socket, signals.as_fd(), relay.as_ref().map(|(relay, _)| relay), &program)
}

/// Connects to the supervisor of the command that this process belongs to.
fn connect() -> Option<UnixStream> {
    let mut ancestors = std::iter::successors(parent_of(getpid()), |&pid| parent_of(pid));
    ancestors.find_map(|pid| UnixStream::connect_addr(&sudo_address(pid).ok()?).ok())
}

fn send(socket: &mut UnixStream, order: order::Order, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let frame = frames::encode(&Order { order: Some(order) });
    let sent = frames::send_with_fds(socket.as_fd(), &frame, fds).map_err(|_| no_supervisor())?;
    socket.write_all(&frame[sent..])
}

fn no_supervisor() -> io::Error {
    io::Error::other("cannot start a process; the sandbox may be at its limit on processes")
}

/// Passes signals and terminal output on until the program ends, and returns the code to exit with.
fn follow(
    mut socket: UnixStream,
    signals: BorrowedFd<'_>,
    relay: Option<&Relay>,
    program: &str,
) -> io::Result<u8> {
    loop {
        let sources = [socket.as_fd(), signals].into_iter().chain(relay.map(|relay| relay.master().as_fd()));
        let mut watched: Vec<_> = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        let [reported, signalled] = [0, 1].map(|index| !watched[index].revents().is_empty());
        relay.inspect(|relay| relay.copy_output());
        if signalled {
            match (supervisor::next_signal(signals)?, relay) {
                (libc::SIGWINCH, Some(relay)) => relay.resize(),
                (signal, _) => send(&mut socket, order::Order::Signal(signal), &[])?,
            }
        }
        if !reported {
            continue;
        }
        let failure = match frames::read::<Report>(&mut socket).map_err(|_| no_supervisor())?.report {
            Some(report::Report::Ended(status)) => {
                let status = ExitStatus::from_raw(status);
                return Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8);
            }
            Some(report::Report::NotStarted(libc::ENOENT)) => format!("{program}: command not found"),
            Some(report::Report::NotStarted(errno)) => {
                format!("{program}: {}", io::Error::from_raw_os_error(errno))
            }
            Some(report::Report::BadDirectory(errno)) => {
                format!("cannot enter the working folder: {}", io::Error::from_raw_os_error(errno))
            }
            _ => continue,
        };
        return Err(io::Error::other(failure));
    }
}

fn describe(options: &Options) -> io::Result<Spawn> {
    let accounts = Accounts::read();
    let caller = accounts.find(&getuid().as_raw().to_string());
    // With only a group, `sudo` keeps the user.
    let usual = caller.as_ref().filter(|_| options.group.is_some()).map_or("root", |caller| &caller.name);
    let user = options.user.as_deref().unwrap_or(usual);
    let wanted = options.group.as_ref().map_or_else(|| user.into(), |group| format!("{user}:{group}"));
    let account =
        accounts.find(&wanted).ok_or_else(|| io::Error::other(format!("unknown user or group {wanted}")))?;
    let working_dir = match &options.folder {
        Some(folder) => std::path::absolute(folder)?,
        None if options.login && std::path::Path::new(&account.home).is_dir() => account.home.clone().into(),
        None => env::current_dir().unwrap_or_else(|_| "/".into()),
    };
    Ok(Spawn {
        argv: command_line(options, &account).into_iter().map(OsString::into_vec).collect(),
        env: environment(options, &account, caller),
        working_dir: working_dir.into_os_string().into_vec(),
        max_file_bytes: getrlimit(Resource::Fsize).current.unwrap_or(libc::RLIM_INFINITY),
        max_processes: getrlimit(Resource::Nproc).current,
        user: account.uid,
        group: account.gid,
        groups: account.groups,
        ..Default::default()
    })
}

fn command_line(options: &Options, account: &Account) -> Vec<OsString> {
    if !options.shell && !options.login {
        return options.command.clone();
    }
    let shell =
        env::var_os("SHELL").filter(|_| !options.login).unwrap_or_else(|| account.shell.clone().into());
    let mut words = vec![shell.clone()];
    words.extend(options.login.then(|| "-l".into()));
    if !options.command.is_empty() {
        words.extend(["-c".into(), "\"$@\"".into(), shell]);
        words.extend(options.command.clone());
    }
    words
}

/// The caller's variables are kept, since they hold the sandbox's proxy and certificates.
fn environment(options: &Options, account: &Account, caller: Option<Account>) -> Vec<Vec<u8>> {
    let mut variables: BTreeMap<OsString, OsString> = env::vars_os().collect();
    // That prefix is in the caller's home, which is no place for root's installs.
    variables.retain(|name, value| name != "NPM_CONFIG_PREFIX" || *value != *format!("{HOME}/.local"));
    let mut set = |name: &str, value: String| variables.insert(name.into(), value.into());
    set("USER", account.name.clone());
    set("LOGNAME", account.name.clone());
    if !options.keeps_home {
        set("HOME", account.home.clone());
    }
    if let Some(caller) = caller {
        set("SUDO_UID", caller.uid.to_string());
        set("SUDO_GID", caller.gid.to_string());
        set("SUDO_USER", caller.name);
    }
    let path = env::var("PATH").unwrap_or_default();
    let missing =
        ["/usr/sbin", "/sbin"].into_iter().filter(|folder| !path.split(':').any(|known| known == *folder));
    set("PATH", [path.as_str()].into_iter().chain(missing).collect::<Vec<_>>().join(":"));
    for assignment in &options.variables {
        let bytes = assignment.clone().into_vec();
        let (name, value) = bytes.split_at(bytes.iter().position(|&byte| byte == b'=').unwrap_or(0));
        variables.insert(OsString::from_vec(name.into()), OsString::from_vec(value[1..].into()));
    }
    variables.into_iter().map(|(name, value)| [name.into_vec(), value.into_vec()].join(&b'=')).collect()
}
