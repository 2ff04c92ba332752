//! Asks the service about lookups and connections, and hands it the connections that it admits.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4, TcpStream},
    sync::{Arc, Mutex},
    time::Duration,
};

use berth_proto::guest::Destination;
use tokio::{
    net::TcpSocket,
    sync::{mpsc, oneshot},
    time::timeout,
};

use super::names::Names;
use crate::lock;

/// The service gives up on a host after 20 seconds.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(10);

/// A lookup or a connection that waits for the service.
pub(crate) struct Opening {
    pub(crate) destination: Destination,
    pub(crate) admitted: oneshot::Sender<bool>,
    /// The program's connection, which comes once the service has reached its destination.
    pub(crate) socket: oneshot::Receiver<TcpStream>,
}

/// Takes the program's end of a connection that the service has admitted.
pub(super) type Admitted = oneshot::Sender<TcpStream>;

pub(super) struct Outward {
    openings: mpsc::Sender<Opening>,
    names: Mutex<Names>,
    /// The connections that are on their way to the listener, by the address that they will come from.
    expected: Mutex<HashMap<SocketAddr, oneshot::Sender<TcpStream>>>,
}

impl Outward {
    pub(super) fn new(openings: mpsc::Sender<Opening>) -> Self {
        Self { openings, names: Mutex::default(), expected: Mutex::default() }
    }

    /// Returns the address that stands for a name, or `None` if the name is not allowed.
    pub(super) async fn look_up(&self, name: String) -> io::Result<Option<Ipv4Addr>> {
        let admitted = self.ask(Destination { host: name.clone(), port: 0 }).await?;
        Ok(admitted.map(|_| lock(&self.names).address_for(&name)))
    }

    /// Has the service connect to the host that `address` is or stands for.
    pub(super) async fn open(&self, address: SocketAddr) -> Option<Admitted> {
        let host = match address.ip() {
            IpAddr::V4(ip) => lock(&self.names).name_of(ip).map_or_else(|| ip.to_string(), Into::into),
            IpAddr::V6(ip) => format!("[{ip}]"),
        };
        let destination = Destination { host, port: address.port().into() };
        if destination.port == 0 { None } else { self.ask(destination).await.ok()? }
    }

    async fn ask(&self, destination: Destination) -> io::Result<Option<Admitted>> {
        let (admitted, answer) = oneshot::channel();
        let (sender, socket) = oneshot::channel();
        self.openings
            .try_send(Opening { destination, admitted, socket })
            .map_err(|_| io::ErrorKind::WouldBlock)?;
        let is_admitted =
            timeout(ANSWER_TIMEOUT, answer).await?.map_err(|_| io::ErrorKind::ConnectionAborted)?;
        Ok(is_admitted.then_some(sender))
    }

    /// Returns the connection that is about to reach the listener from `source`. It is expected from the moment
    /// of this call, and not only once the future is awaited.
    pub(super) fn expect(&self, source: SocketAddr) -> impl Future<Output = Option<TcpStream>> + use<> {
        let (sender, arrival) = oneshot::channel();
        let mut expected = lock(&self.expected);
        expected.retain(|_, waiting| !waiting.is_closed());
        expected.insert(SocketAddr::new(source.ip().to_canonical(), source.port()), sender);
        async { timeout(ARRIVAL_TIMEOUT, arrival).await.ok()?.ok() }
    }

    /// Takes the expected connections at `address`, and closes any other.
    pub(super) fn listen(self: &Arc<Self>, address: SocketAddrV4) -> io::Result<()> {
        let socket = TcpSocket::new_v4()?;
        socket.bind(address.into())?;
        let listener = socket.listen(1024)?;
        let outward = self.clone();
        tokio::spawn(async move {
            loop {
                let Ok((socket, source)) = listener.accept().await else {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                    continue;
                };
                if let Some((waiting, socket)) =
                    lock(&outward.expected).remove(&source).zip(socket.into_std().ok())
                {
                    let _ = waiting.send(socket);
                }
            }
        });
        Ok(())
    }
}

/// Gives a connection to the service, or resets it if the service has refused it.
pub(super) fn hand_over(socket: TcpStream, admitted: Option<Admitted>) {
    let refused = match admitted {
        Some(admitted) => admitted.send(socket).err(),
        None => Some(socket),
    };
    if let Some(socket) = refused {
        let _ = rustix::net::sockopt::set_socket_linger(socket, Some(Duration::ZERO));
    }
}
