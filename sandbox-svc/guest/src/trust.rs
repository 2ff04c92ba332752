//! Makes the sandbox's tools trust further certificate authorities, besides the image's own.

use std::{fs, io, path::Path};

use berth_proto::sandbox::TRUST_FOLDER;

const IMAGE_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const BUNDLE_VARIABLES: [&str; 7] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
];

/// Writes one bundle of the image's CAs and `certificates`, and returns the variables that point to it.
pub(crate) fn install(certificates: &str) -> io::Result<Vec<(String, String)>> {
    if certificates.is_empty() {
        return Ok(Vec::new());
    }
    // The guest reads as root, so it must not read from a place where a command could put a symbolic link.
    let named =
        std::env::var("SSL_CERT_FILE").ok().filter(|path| !crate::api::paths::is_writable(Path::new(path)));
    let image = named.iter().map(String::as_str).chain(IMAGE_BUNDLES).find_map(|path| fs::read(path).ok());
    // If the image has no bundle, tools use built-in CAs. Only Node's variable adds to those without
    // replacing them.
    let names = if image.is_some() { &BUNDLE_VARIABLES[..] } else { &[] };
    let draft = format!("{TRUST_FOLDER}/draft");
    let bundle = format!("{TRUST_FOLDER}/ca-bundle.pem");
    fs::write(&draft, [&image.unwrap_or_default(), &b"\n"[..], certificates.as_bytes()].concat())?;
    fs::rename(draft, &bundle)?;
    Ok(names.iter().chain(&["NODE_EXTRA_CA_CERTS"]).map(|name| (name.to_string(), bundle.clone())).collect())
}
