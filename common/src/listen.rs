//! Where a service listens.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use tokio::net::TcpListener;

use crate::Error;

/// Listens on the first of `addresses` that is free. It refuses an address off loopback unless
/// `may_be_public` is set. An error names `setting` as the way to choose another address.
pub async fn listen(
    addresses: &[&str],
    may_be_public: bool,
    setting: &str,
) -> Result<(TcpListener, SocketAddr), Error> {
    let mut failure = Error("no address to listen on".into());
    for address in addresses {
        let failed =
            |cause| Error(format!("cannot listen on {address}: {cause}; choose another with {setting}"));
        let resolved: Vec<SocketAddr> = tokio::net::lookup_host(address).await.map_err(failed)?.collect();
        if !may_be_public && !resolved.iter().all(is_loopback) {
            return Err(Error(format!(
                "{address} would carry plain text off this machine; listen on 127.0.0.1, set up `[tls]` (for the API), or accept it with `allow_plaintext = true` or --allow-plaintext"
            )));
        }
        match TcpListener::bind(&resolved[..])
            .await
            .and_then(|listener| Ok((listener.local_addr()?, listener)))
        {
            Ok((bound, listener)) => return Ok((listener, bound)),
            Err(cause) => failure = failed(cause),
        }
    }
    Err(failure)
}

fn is_loopback(address: &SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// Where a client on this machine reaches `address`.
pub fn local_url(mut address: SocketAddr, has_tls: bool) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    format!("{}://{address}", if has_tls { "https" } else { "http" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_is_private() {
        let private = |address: &str| is_loopback(&address.parse().unwrap());
        assert!(["127.0.0.1:1", "127.8.9.1:1", "[::1]:1", "[::ffff:127.0.0.1]:1"].into_iter().all(private));
        assert!(!["0.0.0.0:1", "[::]:1", "10.0.0.1:1", "[::ffff:10.0.0.1]:1"].into_iter().any(private));
    }
}
