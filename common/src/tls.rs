//! The files of a `[tls]` table.

use std::{
    fs,
    path::{Path, PathBuf},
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
