//! A command's input, written by offset so that a retry adds nothing twice.

use std::{io, os::fd::OwnedFd};

use berth_proto::{error, v1::Reason};
use tokio::{io::AsyncWriteExt, net::unix::pipe};
use tonic::Status;

use super::pipes::shared_pipe;

#[derive(Default)]
pub(super) struct Stdin {
    pipe: Option<pipe::Sender>,
    taken: u64,
    is_terminal: bool,
}

impl Stdin {
    /// Returns the guest's end and the command's end. Unless `open` is set, the command reads an empty input.
    pub(super) fn new(open: bool, uid: u32) -> io::Result<(Self, OwnedFd)> {
        if !open {
            return Ok((Self::default(), std::fs::File::open("/dev/null")?.into()));
        }
        let (read, write) = shared_pipe(uid)?;
        Ok((Self { pipe: Some(pipe::Sender::from_owned_fd(write)?), ..Self::default() }, read))
    }

    pub(super) fn of_terminal(master: OwnedFd) -> io::Result<Self> {
        Ok(Self { pipe: Some(pipe::Sender::from_owned_fd_unchecked(master)?), taken: 0, is_terminal: true })
    }

    /// Writes `data` at `offset`, or appends it if there is none. It is cancel safe, since `taken` is exact
    /// at every await.
    pub(super) async fn write(
        &mut self,
        offset: Option<u64>,
        data: &[u8],
        close: bool,
    ) -> Result<u64, Status> {
        let offset = offset.unwrap_or(self.taken);
        let Some(repeated) = self.taken.checked_sub(offset) else {
            let message = format!("input offset {offset} leaves a hole; continue from offset {}", self.taken);
            return Err(error(Reason::OffsetPastEnd, message));
        };
        let mut rest = data.get(repeated as usize..).unwrap_or_default();
        while !rest.is_empty() {
            let pipe = self.pipe.as_mut().ok_or_else(closed)?;
            let written = pipe.write(rest).await.map_err(|_| closed())?;
            self.taken += written as u64;
            rest = &rest[written..];
        }
        if close {
            if let Some(terminal) = self.pipe.as_mut().filter(|_| self.is_terminal) {
                // The first Ctrl-D only ends a line that has been begun.
                let ends_line = data.last().is_none_or(|last| b"\r\n".contains(last));
                let _ = terminal.write_all(if ends_line { b"\x04" } else { b"\x04\x04" }).await;
            }
            self.close();
        }
        Ok(self.taken)
    }

    pub(super) fn close(&mut self) {
        self.pipe = None;
    }
}

pub(super) fn closed() -> Status {
    error(
        Reason::StdinClosed,
        "the process takes no more input: it has ended, closed its stdin, or was started without `open_stdin`",
    )
}
