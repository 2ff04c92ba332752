//! Length-prefixed messages, and file descriptors that go with them over a Unix socket.

use std::{
    io::{self, IoSlice, IoSliceMut, Read},
    mem::MaybeUninit,
    os::fd::{BorrowedFd, OwnedFd},
};

use prost::Message;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

pub(crate) const HEADER_BYTES: usize = 4;

/// A message carries at most four descriptors: stdin, stdout, stderr and a script.
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(4));

pub(crate) fn encode(message: &impl Message) -> Vec<u8> {
    [&(message.encoded_len() as u32).to_le_bytes(), message.encode_to_vec().as_slice()].concat()
}

/// Takes the first message out of `buffer`, if all of it is there.
pub(crate) fn take<M: Message + Default>(buffer: &mut Vec<u8>) -> io::Result<Option<M>> {
    let Some((header, rest)) = buffer.split_first_chunk::<HEADER_BYTES>() else { return Ok(None) };
    let Some(body) = rest.get(..u32::from_le_bytes(*header) as usize) else { return Ok(None) };
    let message = M::decode(body)?;
    let length = HEADER_BYTES + body.len();
    buffer.drain(..length);
    Ok(Some(message))
}

/// Reads the next message of a file.
pub(crate) fn read<M: Message + Default>(file: &mut impl Read) -> io::Result<M> {
    let mut header = [0; HEADER_BYTES];
    file.read_exact(&mut header)?;
    let length = u64::from(u32::from_le_bytes(header));
    let mut body = Vec::new();
    if (file.take(length).read_to_end(&mut body)? as u64) < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(M::decode(body.as_slice())?)
}

/// Sends all the descriptors with the start of `data`, and returns how many bytes were sent.
pub(crate) fn send_with_fds(socket: BorrowedFd, data: &[u8], fds: &[BorrowedFd]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(io::Error::other("too many descriptors for one message"));
    }
    Ok(sendmsg(socket, &[IoSlice::new(data)], &mut control, SendFlags::NOSIGNAL)?)
}

pub(crate) fn receive_with_fds(socket: BorrowedFd, data: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = recvmsg(socket, &mut [IoSliceMut::new(data)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    Ok((received.bytes, fds))
}
