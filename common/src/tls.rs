//! The files of a `[tls]` table.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use serde::Deserialize;

use crate::Error;

const CERTIFICATE_MARK: &str = "CERTIFICATE-----";
const KEY_MARK: &str = "PRIVATE KEY-----";

/// The paths of PEM files.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The server's certificate chain.
    pub cert: PathBuf,
    /// The certificate's unencrypted key.
    pub key: PathBuf,
    /// The CA that must have signed each client's certificate.
    pub client_ca: Option<PathBuf>,
}

/// The content of the files that a [`Tls`] names.
pub struct Pems {
    /// The server's certificate chain.
    pub cert: Vec<u8>,
    /// The certificate's key.
    pub key: Vec<u8>,
    /// The CA for clients' certificates.
    pub client_ca: Option<Vec<u8>>,
}

impl Tls {
    /// Reads the files. Relative paths start at `folder`.
    pub fn read(&self, folder: &Path) -> Result<Pems, Error> {
        let cert = read_pem("cert", &folder.join(&self.cert), CERTIFICATE_MARK)?;
        let key = read_pem("key", &folder.join(&self.key), KEY_MARK)?;
        let client_ca = match &self.client_ca {
            Some(path) => Some(read_pem("client_ca", &folder.join(path), CERTIFICATE_MARK)?),
            None => None,
        };
        Ok(Pems { cert, key, client_ca })
    }
}

impl Pems {
    /// Returns the settings of a server that speaks both HTTP/2 and HTTP/1.1.
    pub fn server_config(&self) -> Result<ServerConfig, Error> {
        self.try_server_config().map_err(|cause| {
            Error(format!(
                "cannot set up TLS ({cause}); check that `tls.key` is the unencrypted key of `tls.cert`"
            ))
        })
    }

    fn try_server_config(&self) -> Result<ServerConfig, Box<dyn std::error::Error>> {
        let certificates = |pem| CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier = match &self.client_ca {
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
            .with_single_cert(certificates(&self.cert)?, PrivateKeyDer::from_pem_slice(&self.key)?)?;
        tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(tls)
    }
}

fn read_pem(key: &str, path: &Path, mark: &str) -> Result<Vec<u8>, Error> {
    let fault = match fs::read(path) {
        Ok(pem) if String::from_utf8_lossy(&pem).contains(mark) => {
            // Windows tools add a byte order mark.
            return Ok(pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem).to_vec());
        }
        Ok(_) => format!("it has no line that ends in \"{mark}\"; give a PEM file"),
        Err(cause) => format!("{cause}; check the path, which starts from the config's folder"),
    };
    Err(Error(format!("cannot use {} as `tls.{key}`: {fault}", path.display())))
}
