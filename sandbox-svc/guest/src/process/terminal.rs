//! A pseudo-terminal as a command's stdio.

use std::{io, os::fd::OwnedFd};

use berth_proto::v1::TerminalSize;
use rustix::{
    fs::{Mode, OFlags, Uid},
    pty::{self, OpenptFlags},
    termios::{self, InputModes, OptionalActions, Winsize},
};

/// Returns the guest's end, which does not block, and the command's.
pub(crate) fn open(size: TerminalSize, uid: u32) -> io::Result<(OwnedFd, OwnedFd)> {
    let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    pty::unlockpt(&master)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let slave = rustix::fs::open(pty::ptsname(&master, Vec::new())?, flags, Mode::empty())?;
    // The user owns the terminal so that the command can reopen it, as it does when it uses /dev/stdout.
    rustix::fs::fchown(&slave, Some(Uid::from_raw(uid)), None)?;
    let mut settings = termios::tcgetattr(&slave)?;
    settings.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&slave, OptionalActions::Now, &settings)?;
    rustix::io::ioctl_fionbio(&master, true)?;
    resize(&master, size);
    Ok((master, slave))
}

pub(super) fn resize(master: &OwnedFd, TerminalSize { rows, columns }: TerminalSize) {
    let size = Winsize { ws_row: rows as u16, ws_col: columns as u16, ws_xpixel: 0, ws_ypixel: 0 };
    // This fails only once the terminal has closed, when its size no longer matters.
    let _ = termios::tcsetwinsize(master, size);
}
