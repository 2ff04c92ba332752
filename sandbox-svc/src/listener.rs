//! Where the service listens, and with what protection.

use std::{
    fs,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::Path,
};

use tokio::net::TcpListener;
use tonic::transport::{Certificate, Identity, Server, ServerTlsConfig};

use crate::{Config, Error, Tls};

/// The content of the files of a `[tls]` table.
#[allow(missing_docs)]
pub struct Pems {
    pub cert: Vec<u8>,
    pub key: Vec<u8>,
    pub client_ca: Option<Vec<u8>>,
}

impl Tls {
    /// Relative paths start at `folder`.
    pub fn read(&self, folder: &Path) -> Result<Pems, Error> {
        let read = |key: &str, path: &Path, begins: &str| {
            let path = folder.join(path);
            let fault = match fs::read(&path) {
                // Windows tools add a byte order mark.
                Ok(pem) if String::from_utf8_lossy(&pem).contains(begins) => {
                    return Ok(pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem).to_vec());
                }
                Ok(_) => format!("it has no line that ends in \"{begins}\"; give a PEM file"),
                Err(cause) => format!("{cause}; check the path, which starts from the config's folder"),
            };
            Err(Error(format!("cannot use {} as `tls.{key}`: {fault}", path.display())))
        };
        Ok(Pems {
            cert: read("cert", &self.cert, "CERTIFICATE-----")?,
            key: read("key", &self.key, "PRIVATE KEY-----")?,
            client_ca: self
                .client_ca
                .as_ref()
                .map(|path| read("client_ca", path, "CERTIFICATE-----"))
                .transpose()?,
        })
    }
}

/// A server with the config's TLS, if it has any.
pub(crate) fn tls(config: &Config) -> Result<Server, Error> {
    let Some(files) = &config.tls else { return Ok(Server::builder()) };
    let Pems { cert, key, client_ca } = files.read(Path::new(""))?;
    let mut tls = ServerTlsConfig::new()
        .identity(Identity::from_pem(cert, key))
        .timeout(std::time::Duration::from_secs(10));
    if let Some(pem) = client_ca {
        tls = tls.client_ca_root(Certificate::from_pem(pem));
    }
    Server::builder().tls_config(tls).map_err(|error| {
        let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
        Error(format!(
            "cannot set up TLS ({cause}); check that `tls.key` is the unencrypted key of `tls.cert`"
        ))
    })
}

/// Listens on the first of `addresses` that is free. Unless it `may_be_public`, only on loopback.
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
