//! The `[egress]` and `[preview]` tables.

use std::path::PathBuf;

use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use url::Url;

use super::values;
use crate::domain::{Destination, Rule};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct EgressConfig {
    pub(crate) proxy: Option<UpstreamProxy>,
    /// Whether the proxy is given names and not addresses. If so, checking the addresses is its job.
    pub(crate) proxy_resolves: bool,
    /// The destinations that are reached without the proxy.
    pub(crate) direct: Vec<Rule>,
    pub(crate) ca_files: Vec<PathBuf>,
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct UpstreamProxy {
    pub(crate) address: Destination,
    pub(crate) authorization: Option<String>,
}

impl TryFrom<String> for UpstreamProxy {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        // The error does not quote the text, since it may hold a password.
        let mistake = "this is not a proxy's address; write it as \"http://HOST:PORT\" or \"http://USER:PASSWORD@HOST:PORT\"";
        let url = Url::parse(text.trim()).ok().filter(|url| url.scheme() == "http").ok_or(mistake)?;
        let host = url.host_str().ok_or(mistake)?;
        let port = url.port_or_known_default().ok_or(mistake)?;
        let address = Destination::new(host, port).ok_or(mistake)?;
        let credentials = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let encoded = BASE64_STANDARD.encode(percent_decode_str(&credentials).collect::<Vec<_>>());
        Ok(Self { address, authorization: (credentials != ":").then(|| format!("Basic {encoded}")) })
    }
}

impl std::fmt::Debug for UpstreamProxy {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.address.fmt(formatter)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Preview {
    #[serde(deserialize_with = "values::address")]
    pub(crate) listen: Option<String>,
    pub(crate) url: Option<PreviewUrl>,
}

/// The pattern of preview URLs, such as `https://*.example.net`, where the star is each preview's own
/// name.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct PreviewUrl {
    pub(crate) scheme: String,
    /// The domain, followed by its port if that is not the scheme's default.
    pub(crate) domain: String,
}

impl PreviewUrl {
    pub(crate) fn origin(&self, label: &str) -> String {
        format!("{}://{label}.{}", self.scheme, self.domain)
    }
}

impl TryFrom<String> for PreviewUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let url = text
            .trim()
            .split_once("://*.")
            .and_then(|(scheme, rest)| Url::parse(&format!("{scheme}://{rest}")).ok());
        let url = url.filter(|url| {
            matches!(url.scheme(), "http" | "https") && url.domain().is_some() && url.path() == "/"
        });
        let url = url.ok_or_else(|| {
            format!("{text:?} is not a pattern for previews; write it as \"https://*.example.net\"")
        })?;
        Ok(Self {
            scheme: url.scheme().into(),
            domain: url[url::Position::BeforeHost..url::Position::AfterPort].into(),
        })
    }
}
