//! A name server on loopback, which a service can be given in place of the machine's. It needs root.

use std::{
    net::Ipv4Addr,
    sync::{Arc, Mutex},
};

use tokio::{net::UdpSocket, task::JoinSet};

/// Says that every name is 127.0.0.1, and remembers what it was asked.
pub(crate) struct Resolver {
    pub(crate) address: Ipv4Addr,
    queries: Arc<Mutex<Vec<u8>>>,
    _serving: JoinSet<()>,
}

impl Resolver {
    pub(crate) async fn start() -> Self {
        // A name server cannot be given a port, so each takes an address of its own.
        let mut bound = None;
        for address in (1..=250).map(|last| Ipv4Addr::new(127, 77, 53, last)) {
            if let Ok(socket) = UdpSocket::bind((address, 53)).await {
                bound = Some((address, socket));
                break;
            }
        }
        let (address, socket) = bound.expect("this test needs root, to serve on port 53 of loopback");
        let queries = Arc::<Mutex<Vec<u8>>>::default();
        let (log, mut serving) = (queries.clone(), JoinSet::new());
        serving.spawn(async move {
            let mut buffer = [0; 512];
            while let Ok((length, client)) = socket.recv_from(&mut buffer).await {
                log.lock().unwrap().extend(&buffer[..length]);
                socket.send_to(&answer(&buffer[..length]), client).await.unwrap();
            }
        });
        Self { address, queries, _serving: serving }
    }

    /// Whether some query held this label of a name.
    pub(crate) fn was_asked(&self, label: &str) -> bool {
        String::from_utf8_lossy(&self.queries.lock().unwrap()).contains(label)
    }
}

fn answer(query: &[u8]) -> Vec<u8> {
    let mut reply = query.to_vec();
    reply[2..4].copy_from_slice(&[0x81, 0x80]);
    let asks_for_ipv4 = query.ends_with(&[0, 1, 0, 1]);
    if asks_for_ipv4 {
        reply[7] = 1;
        reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 127, 0, 0, 1]);
    }
    reply
}
