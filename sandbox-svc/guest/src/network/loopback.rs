//! A loopback address that the template lists stands for that of the service's host.
//!
//! gVisor never sends such a connection to a device, so there the guest has to listen on the listed ports.

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4},
    sync::Arc,
};

use berth_proto::{guest::LoopbackRule, sandbox::PROXY_PORT};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};

use super::outward::{Outward, hand_over};

/// The guest never listens here, so this address reaches a server of the sandbox that listens on all addresses.
pub(super) const OWN_SERVERS: Ipv4Addr = Ipv4Addr::new(127, 255, 255, 254);
/// A rule with more addresses and ports than this gets no listeners.
const MOST_LISTENERS: usize = 16;

pub(super) fn is_listed(rules: &[LoopbackRule], address: SocketAddrV4) -> bool {
    let covers = |rule: &LoopbackRule| {
        (rule.first_address..=rule.last_address).contains(&address.ip().to_bits())
            && (rule.first_port..=rule.last_port).contains(&address.port().into())
    };
    address.port() != PROXY_PORT && rules.iter().any(covers)
}

/// Lists the addresses of the rules that are narrow enough to listen for.
pub(super) fn listeners(rules: &[LoopbackRule]) -> Vec<SocketAddrV4> {
    let of_rule = |rule: &LoopbackRule| {
        let with_ports =
            |ip| (rule.first_port..=rule.last_port).map(move |port| SocketAddrV4::new(ip, port as u16));
        let all = (rule.first_address..=rule.last_address).map(Ipv4Addr::from_bits).flat_map(with_ports);
        Some(all.take(MOST_LISTENERS + 1).collect::<Vec<_>>()).filter(|all| all.len() <= MOST_LISTENERS)
    };
    let all = rules.iter().filter_map(of_rule).flatten();
    all.filter(|address| address.port() != PROXY_PORT && *address.ip() != OWN_SERVERS).collect()
}

/// Keeps a listener for each of those addresses.
pub(super) async fn listen(outward: Arc<Outward>, mut rules: watch::Receiver<Vec<LoopbackRule>>) {
    let mut tasks = JoinSet::new();
    while rules.changed().await.is_ok() {
        tasks.shutdown().await;
        for address in listeners(&rules.borrow_and_update()) {
            tasks.spawn(accept(outward.clone(), address));
        }
    }
}

async fn accept(outward: Arc<Outward>, address: SocketAddrV4) -> io::Result<()> {
    let listener = TcpListener::bind(address).await?;
    loop {
        let (mut socket, _) = listener.accept().await?;
        let outward = outward.clone();
        tokio::spawn(async move {
            match TcpStream::connect((OWN_SERVERS, address.port())).await {
                Ok(mut own) => _ = tokio::io::copy_bidirectional(&mut socket, &mut own).await?,
                Err(_) => hand_over(socket.into_std()?, outward.open(address.into()).await),
            }
            io::Result::Ok(())
        });
    }
}
