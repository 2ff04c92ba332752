//! Decides which addresses are on the public internet.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::LazyLock,
};

use ipnet::IpNet;

/// IANA's special-purpose blocks, and the one cloud metadata address that is outside them.
static SPECIAL: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let ipv4 = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 \
        192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3";
    // Only 2000::/3 is global. Inside it, Teredo and 6to4 lead to IPv4 addresses.
    let ipv6 = "::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 2002::/16 3fff::/20";
    ipv4.split_whitespace()
        .chain(ipv6.split_whitespace())
        .map(|block| block.parse().expect("a test parses them"))
        .collect()
});

pub(crate) fn is_public(address: IpAddr) -> bool {
    let is_special = |address: IpAddr| SPECIAL.iter().any(|block| block.contains(&address));
    match address.to_canonical() {
        IpAddr::V6(address) => match address.segments() {
            // A NAT64 address, by which a host with only IPv6 reaches IPv4, is judged by the IPv4 address
            // in it.
            [0x64, 0xff9b, 0, 0, 0, 0, ..] => !is_special(last_32_bits(address).into()),
            // An ISATAP address also ends in an IPv4 address, which must not be a special one.
            [.., 0 | 0x200, 0x5efe, _, _] if is_special(last_32_bits(address).into()) => false,
            _ => !is_special(address.into()),
        },
        address => !is_special(address),
    }
}

fn last_32_bits(address: Ipv6Addr) -> Ipv4Addr {
    Ipv4Addr::from_bits(address.to_bits() as u32)
}

/// Whether `range` lies wholly within a special block, so that listing it allows such addresses on purpose.
/// `0.0.0.0/0` does not.
pub(super) fn is_special_range(range: &IpNet) -> bool {
    SPECIAL.iter().any(|block| block.contains(range))
}
