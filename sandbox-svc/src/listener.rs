//! Where the service listens, and with what protection.

use std::{net::SocketAddr, path::Path, sync::Arc};

use berth_common::{Pems, listen};
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::{Config, DataDir, Error};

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
    let provider = crate::crypto();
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
    tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(tls).into())
}

/// With no address in the config, it keeps to the port that it had, which the URLs given out contain.
pub(crate) async fn listen_for_previews(
    config: &Config,
    data: Option<&DataDir>,
) -> Result<(TcpListener, SocketAddr), Error> {
    let setting = "`preview.listen`";
    if let Some(address) = &config.preview.listen {
        return Ok(listen(&[address], config.allow_plaintext, setting).await?);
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
