//! The key that seals secrets, and the CA whose certificates sandboxes trust. They are kept apart from
//! the database, so that a copy of the database alone reveals nothing.

use std::{fs, io, path::Path, sync::Arc};

use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey},
    hmac,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use rustls::{ServerConfig, pki_types::PrivateKeyDer};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Error, domain::Host, host::replace_file};

const VERSION: u32 = 1;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Serialize, Deserialize)]
struct KeyFile {
    version: u32,
    #[serde(default)]
    sealing_key: String,
    #[serde(default)]
    ca_key: String,
}

pub(crate) struct Keys {
    sealing: RandomizedNonceKey,
    signing: hmac::Key,
    issuer: Issuer<'static, KeyPair>,
    pub(crate) ca_pem: String,
    /// A digest that tells two sets of keys apart, and reveals neither.
    pub(crate) digest: String,
}

impl Keys {
    /// Reads the keys, and first makes their file if there is none. With no path, the keys last as long
    /// as the process.
    pub(crate) fn load(path: Option<&Path>) -> Result<Self, Error> {
        let loaded = || {
            let file = match path.map(fs::read) {
                Some(Ok(json)) => serde_json::from_slice(&json)?,
                Some(Err(cause)) if cause.kind() != io::ErrorKind::NotFound => return Err(cause.into()),
                _ => {
                    let file = KeyFile::new()?;
                    if let Some(path) = path {
                        let json = serde_json::to_string(&file).map_err(io::Error::from)?;
                        replace_file(path, &json, 0o600)?;
                    }
                    file
                }
            };
            Self::of(file)
        };
        let name = path.unwrap_or(Path::new("memory")).display();
        loaded().map_err(|cause: BoxError| {
            Error(format!("cannot use the keys in {name}: {cause}; mend the file's rights, or restore it"))
        })
    }

    fn of(file: KeyFile) -> Result<Self, BoxError> {
        if file.version > VERSION {
            return Err(format!("they have format {}, so upgrade Berth", file.version).into());
        }
        let mut params = CertificateParams::default();
        params.distinguished_name = common_name("Berth sandbox proxy");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        // The CA's certificate is signed anew at each start. Its name and key stay the same, so earlier
        // copies stay valid.
        let key = KeyPair::from_pem(&file.ca_key)?;
        Ok(Self {
            digest: hex::encode(Sha256::digest(format!("{} {}", file.sealing_key, file.ca_key))),
            signing: hmac::Key::new(
                hmac::HMAC_SHA256,
                &Sha256::digest(format!("signing {}", file.sealing_key)),
            ),
            sealing: RandomizedNonceKey::new(&AES_256_GCM, &BASE64_STANDARD.decode(file.sealing_key)?)?,
            ca_pem: params.self_signed(&key)?.pem(),
            issuer: Issuer::new(params, key),
        })
    }

    /// Encrypts a value, which [`Self::open`] will decrypt only if it is given the same `binding`.
    pub(crate) fn seal(&self, value: &str, binding: &str) -> Option<Vec<u8>> {
        let mut sealed = value.as_bytes().to_vec();
        let nonce = self.sealing.seal_in_place_append_tag(Aad::from(binding), &mut sealed).ok()?;
        Some([nonce.as_ref(), &sealed[..]].concat())
    }

    pub(crate) fn open(&self, sealed: &[u8], binding: &str) -> Option<String> {
        let (nonce, sealed) = sealed.split_first_chunk::<NONCE_LEN>()?;
        let mut sealed = sealed.to_vec();
        let value = self.sealing.open_in_place(Nonce::from(nonce), Aad::from(binding), &mut sealed).ok()?;
        String::from_utf8(value.into()).ok()
    }

    pub(crate) fn sign(&self, statement: &str) -> String {
        hex::encode(hmac::sign(&self.signing, statement.as_bytes()))
    }

    /// The TLS settings, with a new certificate, that let the proxy answer as `host`.
    pub(crate) fn impersonate(&self, host: &Host) -> Result<Arc<ServerConfig>, BoxError> {
        let key = KeyPair::generate()?;
        let mut params = CertificateParams::new([host.bare()])?;
        params.distinguished_name = common_name("A host behind the Berth sandbox proxy");
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![params.signed_by(&key, &self.issuer)?.into()];
        let mut config = ServerConfig::builder_with_provider(crate::crypto())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(Arc::new(config))
    }
}

impl KeyFile {
    fn new() -> Result<Self, BoxError> {
        let mut key = [0; 32];
        aws_lc_rs::rand::fill(&mut key)?;
        Ok(Self {
            version: VERSION,
            sealing_key: BASE64_STANDARD.encode(key),
            ca_key: KeyPair::generate()?.serialize_pem(),
        })
    }
}

fn common_name(name: &str) -> DistinguishedName {
    let mut distinguished = DistinguishedName::new();
    distinguished.push(DnType::CommonName, name);
    distinguished
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_with_its_keys_and_its_binding() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("keys.json");
        let sealed = Keys::load(Some(&path)).unwrap().seal("quince", "a.test").unwrap();
        let again = Keys::load(Some(&path)).unwrap();
        assert_eq!(again.open(&sealed, "a.test").as_deref(), Some("quince"));
        assert_eq!(
            (again.open(&sealed, "b.test"), Keys::load(None).unwrap().open(&sealed, "a.test")),
            (None, None)
        );
        fs::write(&path, r#"{"version": 2}"#).unwrap();
        assert!(Keys::load(Some(&path)).err().unwrap().to_string().contains("upgrade"));
    }
}
