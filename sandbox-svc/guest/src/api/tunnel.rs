//! The guest's end of a tunnel is a TCP connection on loopback, whose data travels as gRPC messages.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};

use berth_proto::{
    error, limits,
    sandbox::PROXY_PORT,
    tunnel::PIECE_BYTES,
    v1::{ForwardRequest, ForwardResponse, Reason},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use prost::Message;
use tokio::{
    io::AsyncWriteExt,
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc},
    task::JoinSet,
};
use tonic::{Status, Streaming};

use super::Replies;
use crate::{
    budget::Pool,
    network::{Network, Opening},
};

const CONNECT_WAIT: Duration = Duration::from_secs(10);
/// A program that takes longer to read a piece of data counts as having stalled.
const STALL_AFTER: Duration = Duration::from_millis(100);

pub(crate) struct Tunnels {
    proxy: TcpListener,
    pub(super) network: Network,
    /// The connections and lookups of programs that know no proxy.
    openings: Mutex<mpsc::Receiver<Opening>>,
    inward: Arc<Semaphore>,
    /// This pool pays for the data of connections that have stalled.
    unread: Arc<Pool>,
}

impl Tunnels {
    /// Takes the proxy's port before any command can.
    pub(crate) async fn listen(
        unread: Arc<Pool>,
        mut network: Network,
        openings: mpsc::Receiver<Opening>,
    ) -> io::Result<Self> {
        network.answer_lookups();
        let proxy = TcpListener::bind((Ipv4Addr::LOCALHOST, PROXY_PORT)).await?;
        let inward = Arc::new(Semaphore::new(limits::INWARD_CONNECTIONS));
        Ok(Self { proxy, network, openings: Mutex::new(openings), inward, unread })
    }

    /// Waits for a program to make a connection. Connections are queued until a service asks for one.
    pub(super) async fn accept(
        &self,
        requests: Streaming<ForwardRequest>,
    ) -> Result<Replies<ForwardResponse>, Status> {
        tokio::select! {
            accepted = self.proxy.accept() => {
                let (socket, _) = accepted.map_err(|cause| error(Reason::SandboxBusy, cause.to_string()))?;
                Ok(begin(carry(socket, requests, self.unread.clone(), None)))
            }
            Some(opening) = self.next_opening() => Ok(self.offer(opening, requests)),
        }
    }

    async fn next_opening(&self) -> Option<Opening> {
        let mut openings = self.openings.lock().await;
        loop {
            // Its program may have given up while no service was linked.
            match openings.recv().await {
                Some(opening) if opening.admitted.is_closed() => {}
                next => return next,
            }
        }
    }

    /// Names the destination to the service, and carries the connection if the service admits it.
    fn offer(&self, opening: Opening, mut requests: Streaming<ForwardRequest>) -> Replies<ForwardResponse> {
        let Opening { destination, admitted, socket } = opening;
        let unread = self.unread.clone();
        let carried = async move {
            let is_admitted = matches!(requests.message().await, Ok(Some(_)));
            let _ = admitted.send(is_admitted);
            let socket = if is_admitted { socket.await.ok() } else { None };
            Ok::<_, Status>(match socket.and_then(|socket| TcpStream::from_std(socket).ok()) {
                Some(socket) => carry(socket, requests, unread, None),
                None => stream::empty().boxed(),
            })
        };
        let first = ForwardResponse { data: destination.encode_to_vec().into(), end: false };
        stream::iter([Ok(first)]).chain(stream::once(carried).try_flatten()).boxed()
    }

    pub(super) async fn connect(
        &self,
        mut requests: Streaming<ForwardRequest>,
    ) -> Result<Replies<ForwardResponse>, Status> {
        let port = requests.message().await?.map_or(0, |first| first.port as u16);
        let permit = self.inward.clone().try_acquire_owned().map_err(|_| {
            let limit = limits::INWARD_CONNECTIONS;
            error(
                Reason::SandboxBusy,
                format!("the sandbox has {limit} forwarded connections already; close some"),
            )
        })?;
        // The proxy's port is refused, or whoever has a preview URL could use the sandbox's secrets.
        let addresses = [IpAddr::from(self.network.own_address(port)), Ipv6Addr::LOCALHOST.into()]
            .into_iter()
            .filter(|_| port != PROXY_PORT);
        for address in addresses {
            if let Ok(Ok(socket)) =
                tokio::time::timeout(CONNECT_WAIT, TcpStream::connect((address, port))).await
            {
                return Ok(begin(carry(socket, requests, self.unread.clone(), Some(permit))));
            }
        }
        Err(error(
            Reason::PortClosed,
            format!("nothing in the sandbox listens on port {port}; start the server first"),
        ))
    }
}

fn carry(
    socket: TcpStream,
    requests: Streaming<ForwardRequest>,
    unread: Arc<Pool>,
    permit: Option<OwnedSemaphorePermit>,
) -> Replies<ForwardResponse> {
    let _ = socket.set_nodelay(true);
    let (reader, writer) = socket.into_split();
    // Writing is a task, so that it goes on while the replies wait for their reader. Dropping them aborts it.
    let mut writing = JoinSet::new();
    writing.spawn(write(writer, requests, unread));
    let pieces = stream::try_unfold(Some(reader), async |reader| {
        let Some(reader) = reader else { return Ok(None) };
        let data =
            read(&reader).await.map_err(|_| error(Reason::PortClosed, "the sandbox reset the connection"))?;
        let end = data.is_empty();
        Ok(Some((ForwardResponse { data: data.into(), end }, (!end).then_some(reader))))
    });
    // This empty message says that ending the call would lose nothing that was sent.
    let written = stream::once(async move {
        if let Some(Ok(Err(refusal))) = writing.join_next().await {
            return Err(refusal);
        }
        Ok(ForwardResponse::default())
    });
    let replies = stream::select(pieces, written).inspect(move |_| {
        let _held = &permit;
    });
    replies.boxed()
}

/// Puts the empty message in front that tells the service of the connection.
fn begin(replies: Replies<ForwardResponse>) -> Replies<ForwardResponse> {
    stream::iter([Ok(ForwardResponse::default())]).chain(replies).boxed()
}

/// Writes the requests' data to the socket. While the program does not read, a window of data piles up in
/// the guest. HTTP/2 cannot hold that back, so a connection for which there is no room is reset.
async fn write(
    mut writer: OwnedWriteHalf,
    mut requests: Streaming<ForwardRequest>,
    unread: Arc<Pool>,
) -> Result<(), Status> {
    while let Ok(Some(request)) = requests.message().await {
        let stall = async {
            tokio::time::sleep(STALL_AFTER).await;
            let _share = unread.try_take(limits::STREAM_WINDOW as usize)?;
            std::future::pending::<Result<(), Status>>().await
        };
        let refusal = tokio::select! {
            biased;
            written = writer.write_all(&request.data) => if written.is_ok() { continue } else { break },
            Err(refusal) = stall => refusal,
        };
        // The connection is reset, since an orderly close would tell the program that it had all the data.
        let _ = rustix::net::sockopt::set_socket_linger(writer.as_ref(), Some(Duration::ZERO));
        writer.forget();
        return Err(refusal);
    }
    Ok(())
}

/// Reads the next piece of data. It allocates only once there is some, so an idle connection has no buffer.
async fn read(reader: &OwnedReadHalf) -> io::Result<Vec<u8>> {
    loop {
        reader.readable().await?;
        let mut data = Vec::with_capacity(PIECE_BYTES);
        match reader.try_read_buf(&mut data) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            read => return read.map(|_| data),
        }
    }
}
