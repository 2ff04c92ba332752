//! A link is a connection from the service to the guest, through either a Unix socket or an exec stream.
//!
//! For an exec stream, the service runs a relay process. The relay passes its stdio to PID 1 instead of
//! copying bytes. After that it only stays alive, because the engine closes the stream when it exits.

use std::{
    io::{self, Read},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net,
    },
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use berth_proto::{
    limits,
    sandbox::{DIRECT_SOCKET, PRIVATE_FOLDER, RUN_FOLDER},
};
use hyper::{server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest},
    net::{UnixListener, UnixStream, unix::pipe},
    sync::watch,
};

use crate::{api::Api, frames};

/// The relay waits this long for PID 1 to listen, since it can be started first.
const BOOT_WAIT: Duration = Duration::from_secs(10);
const MAX_CALLS: u32 = 4096;
/// A stream queues its next piece of data only once less than this remains to be sent.
const SEND_BUFFER_BYTES: usize = 64 << 10;

fn socket_path() -> PathBuf {
    Path::new(RUN_FOLDER).join("link")
}

pub(crate) fn relay() -> io::Result<()> {
    let began = Instant::now();
    let mut socket = loop {
        match net::UnixStream::connect(socket_path()) {
            Ok(socket) => break socket,
            Err(error) if began.elapsed() > BOOT_WAIT => return Err(error),
            Err(_) => std::thread::sleep(Duration::from_millis(2)),
        }
    };
    frames::send_with_fds(socket.as_fd(), &[0], &[io::stdin().as_fd(), io::stdout().as_fd()])?;
    // Unlike a single read, this goes on after the interruption that a freeze causes under gVisor.
    socket.read_to_end(&mut Vec::new()).map(drop)
}

pub(crate) fn listen() -> io::Result<UnixListener> {
    bind(&socket_path())
}

/// Returns `None` if the socket cannot be made, as on a full disk. The service then uses a relay.
pub(crate) fn listen_directly() -> Option<UnixListener> {
    bind(&Path::new(PRIVATE_FOLDER).join(DIRECT_SOCKET)).ok()
}

fn bind(path: &Path) -> io::Result<UnixListener> {
    let _ = std::fs::remove_file(path);
    UnixListener::bind(path)
}

pub(crate) async fn serve_relay(
    relay: UnixStream,
    api: Api,
    closing: watch::Receiver<bool>,
) -> io::Result<()> {
    let receive = || frames::receive_with_fds(relay.as_fd(), &mut [0]);
    let (_, fds) = relay.async_io(Interest::READABLE, receive).await?;
    let [input, output] = <[OwnedFd; 2]>::try_from(fds).map_err(|_| io::ErrorKind::InvalidData)?;
    rustix::io::ioctl_fionbio(&input, true)?;
    rustix::io::ioctl_fionbio(&output, true)?;
    // The check for a pipe is skipped because some runtimes pass sockets, which work just as well.
    let stream = tokio::io::join(
        pipe::Receiver::from_owned_fd_unchecked(input)?,
        pipe::Sender::from_owned_fd_unchecked(output)?,
    );
    tokio::select! {
        served = serve(stream, api, closing) => served,
        _ended = relay.async_io(Interest::READABLE, || Ok(rustix::io::read(&relay, &mut [0])?)) => Ok(()),
    }
}

/// Serves the API on one link until either side ends it.
pub(crate) async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    api: Api,
    mut closing: watch::Receiver<bool>,
) -> io::Result<()> {
    let connection = http2::Builder::new(TokioExecutor::new())
        .initial_stream_window_size(limits::STREAM_WINDOW)
        .initial_connection_window_size(limits::CONNECTION_WINDOW)
        .max_frame_size(limits::FRAME_BYTES)
        .max_send_buf_size(SEND_BUFFER_BYTES)
        .max_concurrent_streams(MAX_CALLS)
        .max_pending_accept_reset_streams(MAX_CALLS as usize)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(stream), service_fn(move |request| api.clone().route(request)));
    tokio::pin!(connection);
    tokio::select! {
        served = connection.as_mut() => served.map_err(io::Error::other),

        _ = closing.changed() => {
            connection.as_mut().graceful_shutdown();
            connection.await.map_err(io::Error::other)
        }
    }
}
