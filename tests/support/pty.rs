//! Driving a program through a pseudo-terminal, as a person would.

use std::{
    fs::File,
    io::{Read, Write},
    sync::{Arc, Mutex},
};

use rustix::{
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{Winsize, tcsetwinsize},
};
use tokio::process::{Child, Command};

use super::{PATIENCE, until};

pub(crate) struct Terminal {
    master: File,
    child: Child,
    /// What no `expect` has passed yet.
    unread: Arc<Mutex<Vec<u8>>>,
}

impl Terminal {
    pub(crate) fn spawn(mut command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        let slave = File::from(ioctl_tiocgptpeer(&master, flags).unwrap());
        command
            .env("TERM", "xterm")
            .stdin(slave.try_clone().unwrap())
            .stdout(slave.try_clone().unwrap())
            .stderr(slave);
        // SAFETY: both are plain system calls, which are safe between fork and exec.
        unsafe {
            command.pre_exec(|| {
                Ok(rustix::process::setsid()
                    .and_then(|_| rustix::process::ioctl_tiocsctty(rustix::stdio::stdin()))?)
            })
        };
        resize(&master, 24, 200);
        let (mut reader, unread) = (master.try_clone().unwrap(), Arc::<Mutex<Vec<u8>>>::default());
        let (output, child) = (unread.clone(), command.spawn().unwrap());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = reader.read(&mut buffer) {
                output.lock().unwrap().extend_from_slice(&buffer[..count]);
            }
        });
        Self { master, child, unread }
    }

    pub(crate) async fn send(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    pub(crate) fn resize(&self, rows: u16, columns: u16) {
        resize(&self.master, rows, columns);
    }

    pub(crate) async fn expect(&mut self, text: &str) {
        until(&format!("the terminal shows {text:?}"), async || {
            let mut unread = self.unread.lock().unwrap();
            let found = unread.windows(text.len()).position(|window| window == text.as_bytes());
            found.map(|start| unread.drain(..start + text.len()).count()).is_some()
        })
        .await;
    }

    pub(crate) async fn wait(mut self) -> i32 {
        tokio::time::timeout(PATIENCE, self.child.wait()).await.unwrap().unwrap().code().unwrap_or(-1)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "the terminal showed: {:?}",
                self.unread.lock().map(|unread| String::from_utf8_lossy(&unread).into_owned())
            );
        }
    }
}

fn resize(master: &File, rows: u16, columns: u16) {
    tcsetwinsize(master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}
