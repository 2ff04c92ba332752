//! The far end of a tunnel: a TCP connection on loopback, carried as messages.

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
use futures_util::{StreamExt, stream};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream, tcp::OwnedReadHalf},
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinSet,
};
use tonic::{Status, Streaming};

use super::Replies;

const CONNECT_WAIT: Duration = Duration::from_secs(10);

pub(crate) struct Tunnels {
    proxy: TcpListener,
    inward: Arc<Semaphore>,
}

impl Tunnels {
    /// Takes the proxy's port before any command can.
    pub(crate) async fn listen() -> io::Result<Self> {
        let proxy = TcpListener::bind((Ipv4Addr::LOCALHOST, PROXY_PORT)).await?;
        Ok(Self { proxy, inward: Arc::new(Semaphore::new(limits::INWARD_CONNECTIONS)) })
    }

    /// Waits for a program to connect to the proxy. Until a service asks, the kernel queues them.
    pub(super) async fn accept(
        &self,
        requests: Streaming<ForwardRequest>,
    ) -> Result<Replies<ForwardResponse>, Status> {
        let (socket, _) =
            self.proxy.accept().await.map_err(|cause| error(Reason::SandboxBusy, cause.to_string()))?;
        Ok(carry(socket, requests, None))
    }

    pub(super) async fn connect(
        &self,
        mut requests: Streaming<ForwardRequest>,
    ) -> Result<Replies<ForwardResponse>, Status> {
        let port = requests.message().await?.map_or(0, |first| first.port as u16);
        let place = self.inward.clone().try_acquire_owned().map_err(|_| {
            let most = limits::INWARD_CONNECTIONS;
            error(
                Reason::SandboxBusy,
                format!("the sandbox has {most} forwarded connections already; close some"),
            )
        })?;
        // From outside, the proxy would lend the sandbox's secrets to whoever has a preview URL.
        let addresses = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()]
            .into_iter()
            .filter(|_| port != PROXY_PORT);
        for address in addresses {
            if let Ok(Ok(socket)) =
                tokio::time::timeout(CONNECT_WAIT, TcpStream::connect((address, port))).await
            {
                return Ok(carry(socket, requests, Some(place)));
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
    mut requests: Streaming<ForwardRequest>,
    place: Option<OwnedSemaphorePermit>,
) -> Replies<ForwardResponse> {
    let _ = socket.set_nodelay(true);
    let (reader, mut writer) = socket.into_split();
    // A task, so that it goes on while the replies wait for their reader. It ends with them.
    let mut writing = JoinSet::new();
    writing.spawn(async move {
        while let Ok(Some(request)) = requests.message().await
            && writer.write_all(&request.data).await.is_ok()
        {}
    });
    let pieces = stream::try_unfold(Some(reader), async |reader| {
        let Some(reader) = reader else { return Ok(None) };
        let data =
            read(&reader).await.map_err(|_| error(Reason::PortClosed, "the sandbox reset the connection"))?;
        let end = data.is_empty();
        Ok(Some((ForwardResponse { data: data.into(), end }, (!end).then_some(reader))))
    });
    // This empty message says that ending the call would lose nothing that was sent.
    let written = stream::once(async move {
        writing.join_next().await;
        Ok(ForwardResponse::default())
    });
    let replies = stream::select(pieces, written).inspect(move |_| {
        let _held = &place;
    });
    stream::iter([Ok(ForwardResponse::default())]).chain(replies).boxed()
}

/// An idle connection holds no buffer.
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
