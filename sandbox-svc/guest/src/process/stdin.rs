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
}

impl Stdin {
    /// Also returns the command's end, which is at end of file unless `open`.
    pub(super) fn new(open: bool) -> io::Result<(Self, OwnedFd)> {
        if !open {
            return Ok((Self::default(), std::fs::File::open("/dev/null")?.into()));
        }
        let (read, write) = shared_pipe()?;
        Ok((Self { pipe: Some(pipe::Sender::from_owned_fd(write)?), taken: 0 }, read))
    }

    /// Cancel safe: `taken` is exact at every await.
    pub(super) async fn write(&mut self, offset: u64, data: &[u8], close: bool) -> Result<u64, Status> {
        let Some(repeated) = self.taken.checked_sub(offset) else {
            let message = format!("input offset {offset} leaves a hole; continue from offset {}", self.taken);
            return Err(error(Reason::OffsetPastEnd, message));
        };
        let mut rest = data.get(repeated as usize..).unwrap_or_default();
        while !rest.is_empty() {
            let written = self.pipe.as_mut().ok_or_else(closed)?.write(rest).await.map_err(|_| closed())?;
            self.taken += written as u64;
            rest = &rest[written..];
        }
        if close {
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
