//! The sandbox's name server. It asks the service only whether a name is allowed, and nothing reaches a resolver.

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4},
    sync::Arc,
};

use berth_proto::sandbox::NAME_SERVER;
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind as bind_socket, socket_with, sockopt};
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE, rdata::RData};
use tokio::{net::UdpSocket, sync::Semaphore};

use super::outward::Outward;

const PORT: u16 = 53;
const TTL_SECONDS: u32 = 30;
const QUERY_BYTES: usize = 1232;
const QUERIES_AT_ONCE: usize = 64;

pub(super) fn bind() -> io::Result<std::net::UdpSocket> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, flags, None)?;
    // This lets a user's own name server listen on every other address.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    let address: Ipv4Addr = NAME_SERVER.parse().map_err(io::Error::other)?;
    bind_socket(&socket, &SocketAddrV4::new(address, PORT))?;
    Ok(socket.into())
}

pub(super) async fn serve(socket: std::net::UdpSocket, outward: Arc<Outward>) -> io::Result<()> {
    let socket = Arc::new(UdpSocket::from_std(socket)?);
    let room = Arc::new(Semaphore::new(QUERIES_AT_ONCE));
    while let Ok(permit) = room.clone().acquire_owned().await {
        let mut query = Vec::with_capacity(QUERY_BYTES);
        let Ok((_, client)) = socket.recv_buf_from(&mut query).await else { continue };
        let (socket, outward) = (socket.clone(), outward.clone());
        tokio::spawn(async move {
            if let Some(reply) = answer(&query, async |name| outward.look_up(name).await).await {
                let _ = socket.send_to(&reply, client).await;
            }
            drop(permit);
        });
    }
    Ok(())
}

/// Only a question for an IPv4 address is looked into. Any other gets an answer with no records.
async fn answer(
    query: &[u8],
    look_up: impl AsyncFnOnce(String) -> io::Result<Option<Ipv4Addr>>,
) -> Option<Vec<u8>> {
    let query = Packet::parse(query).ok().filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
    let question = query.questions.first()?.clone();
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    if question.qtype == QTYPE::TYPE(TYPE::A) {
        match look_up(question.qname.to_string().to_ascii_lowercase()).await {
            Ok(Some(address)) => {
                let data = RData::A(address.into());
                reply.answers.push(ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL_SECONDS, data));
            }
            Ok(None) => *reply.rcode_mut() = RCODE::NameError,
            Err(_) => *reply.rcode_mut() = RCODE::ServerFailure,
        }
    }
    reply.questions.push(question);
    reply.build_bytes_vec_compressed().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn ask(query: &[u8]) -> Option<Vec<u8>> {
        answer(query, async |name| Ok((name == "db.test").then_some(Ipv4Addr::new(198, 18, 1, 1)))).await
    }

    #[tokio::test]
    async fn an_allowed_name_gets_an_address_and_another_does_not_exist() {
        let query =
            |name: &[u8], kind| [&[0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0], name, &[0, 0, kind, 0, 1]].concat();
        let allowed = query(b"\x02DB\x04test", 1);
        assert!(ask(&allowed).await.unwrap().ends_with(&[0, 4, 198, 18, 1, 1]));
        // The fourth byte holds the result, and the eighth the number of answers.
        for (query, result) in [(query(b"\x01x\x04test", 1), 3), (query(b"\x02db\x04test", 28), 0)] {
            let reply = ask(&query).await.unwrap();
            assert_eq!((reply[1], reply[3] & 15, reply[7]), (7, result, 0));
        }
        for length in 0..allowed.len() {
            assert_eq!(ask(&allowed[..length]).await, None);
        }
    }
}
