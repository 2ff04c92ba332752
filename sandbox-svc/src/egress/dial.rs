//! Opens a connection to the outside, directly or through the operator's proxy.

use std::{
    io,
    net::{IpAddr, ToSocketAddrs},
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures_util::future::select_ok;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::Semaphore,
    time::timeout,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::Policy;
use crate::{
    Error,
    config::{EgressConfig, UpstreamProxy},
    domain::{Destination, Host},
    runtime::Stream,
};

const TIMEOUT: Duration = Duration::from_secs(20);
/// If an address has not answered after this long, the next one is tried alongside it, so that broken
/// IPv6 costs little.
const HEAD_START: Duration = Duration::from_millis(250);
const MOST_ADDRESSES: usize = 8;
const PROXY_REPLY_BYTES: usize = 16 << 10;

pub(super) enum DialError {
    /// None of the destination's addresses is allowed.
    Private,
    Failed(io::Error),
}

impl From<io::Error> for DialError {
    fn from(cause: io::Error) -> Self {
        Self::Failed(cause)
    }
}

type Lazy<T> = LazyLock<T, Box<dyn FnOnce() -> T + Send>>;

pub(super) struct Dialler {
    config: EgressConfig,
    /// Loading the system's certificates is slow, and most services never need them.
    tls: Lazy<TlsConnector>,
    pub(super) extra_ca_pem: String,
}

impl Dialler {
    pub(super) fn new(config: &EgressConfig) -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        let mut extra_ca_pem = String::new();
        for path in &config.ca_files {
            let unusable = |cause: &dyn std::fmt::Display| {
                Error(format!("cannot use {} in `egress.ca_files`: {cause}", path.display()))
            };
            let file = std::fs::read(path).map_err(|cause| unusable(&cause))?;
            let file = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&file);
            let found: Vec<_> = CertificateDer::pem_slice_iter(file)
                .collect::<Result<_, _>>()
                .map_err(|cause| unusable(&cause))?;
            if found.is_empty() {
                return Err(unusable(&"it has no certificate; give a PEM file"));
            }
            for certificate in found {
                // The certificate is encoded anew, so that a private key in the same file stays out of
                // the sandboxes.
                extra_ca_pem += &pem::encode(&pem::Pem::new("CERTIFICATE", &*certificate));
                roots.add(certificate).map_err(|cause| unusable(&cause))?;
            }
        }
        let builder = ClientConfig::builder_with_provider(crate::crypto())
            .with_safe_default_protocol_versions()
            .map_err(|cause| Error(format!("cannot set up TLS: {cause}")))?;
        let connector = move || {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            let mut tls = builder.with_root_certificates(roots).with_no_client_auth();
            tls.alpn_protocols = vec![b"http/1.1".into()];
            TlsConnector::from(Arc::new(tls))
        };
        Ok(Self { config: config.clone(), tls: LazyLock::new(Box::new(connector)), extra_ca_pem })
    }

    /// The name is looked up once, and only an address that was checked is connected to.
    pub(super) async fn dial(
        &self,
        destination: &Destination,
        policy: &Policy,
        lookups: &Arc<Semaphore>,
    ) -> Result<TcpStream, DialError> {
        let is_direct = self.config.direct.iter().any(|rule| rule.matches(destination));
        let proxy = self.config.proxy.as_ref().filter(|_| !is_direct);
        let dialling = async {
            let mut addresses: Vec<IpAddr> = match (&destination.host, proxy) {
                (Host::Address(address), _) => vec![*address],
                (Host::Name(_), Some(proxy)) if self.config.proxy_resolves && !destination.is_loopback() => {
                    return Ok(connect_through(proxy, destination).await?);
                }
                (Host::Name(name), _) => look_up(name.clone(), lookups.clone()).await?,
            };
            addresses.retain(|address| policy.admits_address(*address, destination.port));
            if addresses.is_empty() {
                return Err(DialError::Private);
            }
            let mut attempts = Vec::new();
            for (index, address) in (0..).zip(addresses).take(MOST_ADDRESSES) {
                attempts.push(Box::pin(async move {
                    if index > 0 {
                        tokio::time::sleep(HEAD_START * index).await;
                    }
                    match proxy {
                        Some(proxy) => {
                            let resolved =
                                Destination { host: Host::Address(address), port: destination.port };
                            connect_through(proxy, &resolved).await
                        }
                        None => TcpStream::connect((address, destination.port)).await,
                    }
                }));
            }
            Ok(select_ok(attempts).await?.0)
        };
        let socket = timeout(TIMEOUT, dialling).await.map_err(io::Error::from)??;
        socket.set_nodelay(true)?;
        Ok(socket)
    }

    pub(super) async fn secure<S: Stream>(&self, host: &Host, stream: S) -> io::Result<TlsStream<S>> {
        let name = ServerName::try_from(host.bare()).map_err(io::Error::other)?;
        timeout(TIMEOUT, self.tls.connect(name, stream)).await?
    }
}

/// A lookup holds a shared thread and cannot be cancelled, so it keeps a permit of `lookups` until it
/// ends.
async fn look_up(name: String, lookups: Arc<Semaphore>) -> io::Result<Vec<IpAddr>> {
    let permit = lookups.acquire_owned().await.map_err(io::Error::other)?;
    let lookup = move || {
        let _permit = permit;
        Ok((name, 0).to_socket_addrs()?.map(|found| found.ip().to_canonical()).collect())
    };
    tokio::task::spawn_blocking(lookup).await?
}

async fn connect_through(proxy: &UpstreamProxy, destination: &Destination) -> io::Result<TcpStream> {
    let failed =
        |cause: &dyn std::fmt::Display| io::Error::other(format!("the service's own proxy failed: {cause}"));
    let mut socket = TcpStream::connect((proxy.address.host.bare(), proxy.address.port))
        .await
        .map_err(|cause| failed(&cause))?;
    let credentials: String =
        proxy.authorization.iter().map(|value| format!("Proxy-Authorization: {value}\r\n")).collect();
    let request = format!("CONNECT {destination} HTTP/1.1\r\nHost: {destination}\r\n{credentials}\r\n");
    socket.write_all(request.as_bytes()).await?;
    // The reply is read one byte at a time, since what follows the headers is the destination's.
    let mut reply = Vec::new();
    while !reply.ends_with(b"\r\n\r\n") && reply.len() < PROXY_REPLY_BYTES {
        reply.push(socket.read_u8().await.map_err(|cause| failed(&cause))?);
    }
    let text = String::from_utf8_lossy(&reply);
    let status = text.split_whitespace().nth(1).and_then(|status| status.parse::<u16>().ok());
    match status {
        Some(200..300) if reply.ends_with(b"\r\n\r\n") => Ok(socket),
        status => Err(failed(&format_args!("it answered {}", status.unwrap_or(0)))),
    }
}
