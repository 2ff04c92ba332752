//! Where the service listens, and with what protection.

use std::{
    fs,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::Path,
    sync::Arc,
};

use rustls::{
    RootCertStore, ServerConfig,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::{Config, DataDir, Error, Tls};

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

/// The config's TLS, if it has any.
pub(crate) fn tls(config: &Config) -> Result<Option<TlsAcceptor>, Error> {
    let Some(files) = &config.tls else { return Ok(None) };
    let acceptor = acceptor(&files.read(Path::new(""))?).map_err(|cause| {
        Error(format!(
            "cannot set up TLS ({cause}); check that `tls.key` is the unencrypted key of `tls.cert`"
        ))
    })?;
    Ok(Some(acceptor))
}

fn acceptor(Pems { cert, key, client_ca }: &Pems) -> Result<TlsAcceptor, tower::BoxError> {
    let certificates = |pem| CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    let provider = Arc::new(aws_lc_rs::default_provider());
    let verifier = match client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(pem) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(pem)?);
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?
        }
    };
    let mut tls = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(certificates(cert)?, PrivateKeyDer::from_pem_slice(key)?)?;
    tls.alpn_protocols = vec![b"h2".into()];
    Ok(Arc::new(tls).into())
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

/// With no address in the config, it keeps to the port that it had, which the URLs given out contain.
pub(crate) async fn listen_for_previews(
    config: &Config,
    data: Option<&DataDir>,
) -> Result<(TcpListener, SocketAddr), Error> {
    let setting = "`preview.listen`";
    if let Some(address) = &config.preview.listen {
        return listen(&[address], config.allow_plaintext, setting).await;
    }
    if let Some(last) = data.and_then(DataDir::preview_address) {
        match listen(&[&last], false, setting).await {
            Ok(listening) => return Ok(listening),
            Err(cause) => tracing::warn!("earlier preview URLs no longer work: {cause}"),
        }
    }
    let (listener, address) = listen(&["127.0.0.1:0"], false, setting).await?;
    if let Some(data) = data {
        data.remember_preview_address(&address.to_string());
    }
    Ok((listener, address))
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
