//! Rewrites TCP packets, so that a connection to any address arrives at the guest's one listener.
//!
//! ```text
//! LOCAL:sport ──▶ HOST:port    becomes    HOST:sport ──▶ LISTENER
//! LISTENER ──▶ HOST:sport      becomes    HOST:port ──▶ LOCAL:sport
//! ```
//!
//! The sandbox's own kernel thus does all the work of TCP, at both ends.

use std::{
    collections::HashMap,
    net::{Ipv4Addr, SocketAddrV4},
    time::{Duration, Instant},
};

use berth_proto::sandbox::PROXY_PORT;

/// The sandbox's address on the device.
pub(super) const LOCAL: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub(super) const LISTENER: SocketAddrV4 = SocketAddrV4::new(LOCAL, PROXY_PORT);
/// The length of an IPv4 header or a TCP header that has no options.
const HEADER: usize = 20;
const TCP: u8 = 6;
const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;
/// A connection that has begun to close is forgotten after this long with no packet.
const FORGET_AFTER: Duration = Duration::from_mins(3);
const MOST_CONNECTIONS: usize = 32_768;

/// An IPv4 packet that holds a whole TCP segment.
pub(super) struct Segment<'a>(&'a mut [u8]);

impl<'a> Segment<'a> {
    pub(super) fn new(packet: &'a mut [u8]) -> Option<Self> {
        let is_whole = |packet: &[u8]| packet[6] & 0x3f == 0 && packet[7] == 0;
        (packet.len() >= 2 * HEADER && packet[0] == 0x45 && packet[9] == TCP && is_whole(packet))
            .then_some(Self(packet))
    }

    fn word(&self, at: usize) -> u32 {
        u32::from_be_bytes([self.0[at], self.0[at + 1], self.0[at + 2], self.0[at + 3]])
    }

    pub(super) fn source(&self) -> SocketAddrV4 {
        SocketAddrV4::new(self.word(12).into(), (self.word(HEADER) >> 16) as u16)
    }

    pub(super) fn destination(&self) -> SocketAddrV4 {
        SocketAddrV4::new(self.word(16).into(), self.word(HEADER) as u16)
    }

    fn sequence(&self) -> u32 {
        self.word(HEADER + 4)
    }

    fn flags(&self) -> u8 {
        self.0[HEADER + 13]
    }

    fn readdress(&mut self, source: SocketAddrV4, destination: SocketAddrV4) {
        self.0[12..16].copy_from_slice(&source.ip().octets());
        self.0[16..20].copy_from_slice(&destination.ip().octets());
        self.0[HEADER..HEADER + 2].copy_from_slice(&source.port().to_be_bytes());
        self.0[HEADER + 2..HEADER + 4].copy_from_slice(&destination.port().to_be_bytes());
        self.0[10..12].fill(0);
        self.0[HEADER + 16..HEADER + 18].fill(0);
        let of_ip = checksum(sum(&self.0[..HEADER]));
        let of_tcp = checksum(sum(&self.0[12..]) + u64::from(TCP) + (self.0.len() - HEADER) as u64);
        self.0[10..12].copy_from_slice(&of_ip);
        self.0[HEADER + 16..HEADER + 18].copy_from_slice(&of_tcp);
    }

    /// Returns the packet that refuses this first segment of a connection.
    pub(super) fn refusal(&self) -> Vec<u8> {
        let mut packet = self.0[..2 * HEADER].to_vec();
        packet[2..4].copy_from_slice(&(2 * HEADER as u16).to_be_bytes());
        packet[HEADER + 4..].fill(0);
        packet[HEADER + 8..HEADER + 12].copy_from_slice(&self.sequence().wrapping_add(1).to_be_bytes());
        packet[HEADER + 12] = (HEADER as u8 / 4) << 4;
        packet[HEADER + 13] = RST | ACK;
        Segment(&mut packet).readdress(self.destination(), self.source());
        packet
    }

    /// Returns the address that the listener will see this connection come from.
    pub(super) fn alias(&self) -> SocketAddrV4 {
        SocketAddrV4::new(*self.destination().ip(), self.source().port())
    }
}

fn sum(bytes: &[u8]) -> u64 {
    let (pairs, odd) = bytes.as_chunks();
    let last = odd.first().map_or(0, |&byte| u64::from(byte) << 8);
    pairs.iter().map(|&pair| u64::from(u16::from_be_bytes(pair))).sum::<u64>() + last
}

fn checksum(mut sum: u64) -> [u8; 2] {
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    (!(sum as u16)).to_be_bytes()
}

struct Connection {
    /// The port that the program connected to.
    port: u16,
    first_sequence: u32,
    is_admitted: bool,
    is_closing: bool,
    last_packet: Instant,
}

/// What is to be done with a segment.
#[derive(Debug, PartialEq)]
pub(super) enum Action {
    /// It has been rewritten, and goes back to the device.
    Send,
    /// It begins a connection, which the service must admit first.
    Ask,
    Refuse,
    Drop,
}

/// The connections, by the address that the listener sees each come from.
#[derive(Default)]
pub(super) struct Nat(HashMap<SocketAddrV4, Connection>);

impl Nat {
    pub(super) fn translate(&mut self, segment: &mut Segment<'_>) -> Action {
        let (source, destination) = (segment.source(), segment.destination());
        let is_reply = source == LISTENER;
        let alias = if is_reply { destination } else { segment.alias() };
        let is_repeat = self.0.get(&alias).is_some_and(|known| known.first_sequence == segment.sequence());
        if !is_reply && segment.flags() & (SYN | ACK) == SYN && !is_repeat {
            return self.begin(segment);
        }
        let Some(known) = self.0.get_mut(&alias).filter(|known| known.is_admitted) else {
            return Action::Drop;
        };
        known.is_closing |= segment.flags() & (FIN | RST) != 0;
        known.last_packet = Instant::now();
        if is_reply {
            segment.readdress(
                SocketAddrV4::new(*alias.ip(), known.port),
                SocketAddrV4::new(LOCAL, alias.port()),
            );
        } else if known.port == destination.port() {
            segment.readdress(alias, LISTENER);
        } else {
            return Action::Drop;
        }
        Action::Send
    }

    fn begin(&mut self, segment: &Segment<'_>) -> Action {
        self.0.retain(|_, known| !known.is_closing || known.last_packet.elapsed() < FORGET_AFTER);
        let port = segment.destination().port();
        let is_taken =
            self.0.get(&segment.alias()).is_some_and(|known| !known.is_closing && known.port != port);
        if is_taken || self.0.len() >= MOST_CONNECTIONS || *segment.source().ip() != LOCAL {
            return Action::Refuse;
        }
        let first_sequence = segment.sequence();
        let connection = Connection {
            port,
            first_sequence,
            is_admitted: false,
            is_closing: false,
            last_packet: Instant::now(),
        };
        self.0.insert(segment.alias(), connection);
        Action::Ask
    }

    pub(super) fn admit(&mut self, alias: SocketAddrV4) {
        self.0.entry(alias).and_modify(|known| known.is_admitted = true);
    }

    pub(super) fn forget(&mut self, alias: SocketAddrV4) {
        self.0.remove(&alias);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// gVisor sent this to connect from 198.18.0.1:63014 to 203.0.113.4:5432.
    const FIRST: &str = "4500003c1f42000040065962c6120001cb007104f6261538f8c19ec100000000a002ff8081360000\
                         0204fdc00402080a7544b4fc0000000001030307";

    fn first() -> Vec<u8> {
        FIRST
            .as_bytes()
            .chunks(2)
            .map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap())
            .collect()
    }

    #[test]
    fn a_connection_passes_only_once_admitted_and_its_replies_come_from_its_host() {
        let mut nat = Nat::default();
        let mut packet = first();
        let mut segment = Segment::new(&mut packet).unwrap();
        let (program, host, alias) = (segment.source(), segment.destination(), segment.alias());
        assert_eq!([(); 2].map(|()| nat.translate(&mut segment)), [Action::Ask, Action::Drop]);
        nat.admit(alias);
        assert_eq!(nat.translate(&mut segment), Action::Send);
        assert_eq!((segment.source(), segment.destination()), (alias, LISTENER));

        segment.readdress(LISTENER, alias);
        assert_eq!(nat.translate(&mut segment), Action::Send);
        assert_eq!((segment.source(), segment.destination()), (host, program));
        // With its first addresses, the packet has the checksums that gVisor gave it.
        segment.readdress(program, host);
        assert_eq!(packet, first());
    }
}
