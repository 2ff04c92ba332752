//! A terminal can control only one session, and the program that `sudo` runs has a session of its own. So that
//! program gets a new terminal, and `sudo` copies between the two.

use std::{
    fs::File,
    io::{self, IsTerminal, Read, Write},
    os::fd::OwnedFd,
    thread,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    process::getpgrp,
    termios::{self, OptionalActions, Termios},
};

pub(super) struct Relay {
    master: File,
    /// The settings that the outer terminal gets back at the end.
    before: Termios,
}

impl Relay {
    /// Returns the relay and the program's end of the new terminal, if `sudo` has a terminal to itself.
    pub(super) fn open() -> io::Result<Option<(Self, OwnedFd)>> {
        let outer = io::stdin();
        let is_in_front = termios::tcgetpgrp(&outer) == Ok(getpgrp());
        if !is_in_front || !io::stdout().is_terminal() {
            return Ok(None);
        }
        let (master, slave) =
            crate::process::terminal::open(Default::default(), rustix::process::getuid().as_raw())?;
        let before = termios::tcgetattr(&outer)?;
        termios::tcsetattr(&slave, OptionalActions::Now, &before)?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(&outer, OptionalActions::Now, &raw)?;
        let relay = Self { master: master.into(), before };
        relay.resize();
        let master = relay.master.try_clone()?;
        thread::Builder::new().spawn(move || copy_input(master))?;
        Ok(Some((relay, slave)))
    }

    pub(super) fn master(&self) -> &File {
        &self.master
    }

    pub(super) fn resize(&self) {
        let _ = termios::tcgetwinsize(io::stdin()).and_then(|size| termios::tcsetwinsize(&self.master, size));
    }

    /// Shows what the program has written so far.
    pub(super) fn copy_output(&self) {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = (&self.master).read(&mut buffer) {
            let _ = io::stdout().write_all(&buffer[..length]).and_then(|()| io::stdout().flush());
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.copy_output();
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.before);
    }
}

fn copy_input(mut master: File) -> io::Result<()> {
    let mut buffer = [0; 256];
    loop {
        let length = rustix::io::read(io::stdin(), &mut buffer)?;
        let mut rest = &buffer[..length];
        if rest.is_empty() {
            return Ok(());
        }
        while !rest.is_empty() {
            poll(&mut [PollFd::new(&master, PollFlags::OUT)], None)?;
            rest = &rest[master.write(rest).unwrap_or(0)..];
        }
    }
}
