//! A client's settings, and their defaults from the environment.

use std::{sync::Arc, time::Duration};

use tonic::{
    metadata::AsciiMetadataValue,
    transport::{Certificate, ClientTlsConfig, Identity},
};

use crate::{
    AgentClient, Client, Error, ErrorKind, Result,
    connection::{Connection, Headers, TraceSource},
};

const DEFAULT_URL: &str = "http://127.0.0.1:7420";
const DEFAULT_AGENT_URL: &str = "http://127.0.0.1:7422";
const DEFAULT_RETRY: Duration = Duration::from_secs(30);

/// Settings for a [`Client`].
#[derive(Clone, Default)]
#[must_use]
pub struct ClientBuilder {
    url: Option<String>,
    token: Option<String>,
    tenant: Option<String>,
    ca: Option<String>,
    identity: Option<(String, String)>,
    traceparent: Option<TraceSource>,
    retry_for: Option<Duration>,
}

impl ClientBuilder {
    /// Sets the service's address. The default is `BERTH_URL`, then `http://127.0.0.1:7420`.
    pub fn url(mut self, url: impl Into<String>) -> Self {
        self.url = Some(url.into());
        self
    }

    /// Sets the bearer token. The default is `BERTH_TOKEN`, then the file that `BERTH_TOKEN_FILE` names.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(token.into());
        self
    }

    /// Sets the tenant in which an admin acts. The default is `BERTH_TENANT`, then the token's own.
    pub fn tenant(mut self, name: impl Into<String>) -> Self {
        self.tenant = Some(name.into());
        self
    }

    /// Sets the only CAs to trust, as PEM. The default is the file that `BERTH_CA_FILE` names, then the
    /// system's.
    pub fn ca(mut self, pem: impl Into<String>) -> Self {
        self.ca = Some(pem.into());
        self
    }

    /// Sets a certificate and its key, as PEM, for mutual TLS. The default is the files that
    /// `BERTH_CLIENT_CERT_FILE` and `BERTH_CLIENT_KEY_FILE` name.
    pub fn identity(mut self, cert: impl Into<String>, key: impl Into<String>) -> Self {
        self.identity = Some((cert.into(), key.into()));
        self
    }

    /// Sets a function that is asked at each call for a W3C `traceparent`, so that the service's spans
    /// continue the caller's trace. The default is `TRACEPARENT`.
    pub fn traceparent(mut self, source: impl Fn() -> Option<String> + Send + Sync + 'static) -> Self {
        self.traceparent = Some(Arc::new(source));
        self
    }

    /// Sets how long one outage or rate limit is waited out. The default is 30 seconds; zero turns retries
    /// off.
    pub fn retry_for(mut self, duration: Duration) -> Self {
        self.retry_for = Some(duration);
        self
    }

    /// Makes the client, inside a Tokio runtime. It connects on its first call.
    pub fn build(self) -> Result<Client> {
        Ok(Client { connection: self.connection("BERTH_URL", DEFAULT_URL)? })
    }

    /// Makes a client of an agent service. Its address defaults to `BERTH_AGENT_URL`, then
    /// `http://127.0.0.1:7422`.
    pub fn build_agents(self) -> Result<AgentClient> {
        Ok(AgentClient { connection: self.connection("BERTH_AGENT_URL", DEFAULT_AGENT_URL)? })
    }

    fn connection(self, url_variable: &str, default_url: &str) -> Result<Arc<Connection>> {
        let url = self.url.or_else(|| variable(url_variable)).unwrap_or_else(|| default_url.into());
        let token = or_file(self.token.or_else(|| variable("BERTH_TOKEN")), "BERTH_TOKEN_FILE")?;
        let token = token.ok_or_else(|| {
            config_error("no token was given; set BERTH_TOKEN to the content of the `token` file in the service's data folder")
        })?;
        let bearer = bearer(&token)?;
        let tenant = self.tenant.or_else(|| variable("BERTH_TENANT"));
        let tenant = tenant.map(|name| header(name.trim(), "the tenant's name")).transpose()?;
        let inherited =
            || variable("TRACEPARENT").map(|parent| Arc::new(move || Some(parent.clone())) as TraceSource);
        let headers =
            Headers { bearer, tenant, tenant_id: None, traceparent: self.traceparent.or_else(inherited) };
        let tls = tls(self.ca, self.identity)?;
        let connection = Connection::new(url.trim(), headers, tls, self.retry_for.unwrap_or(DEFAULT_RETRY))?;
        Ok(Arc::new(connection))
    }
}

impl Client {
    /// Returns the service's URL and the token. It is only for Berth's own crates, which pass them on.
    #[doc(hidden)]
    pub fn address_and_token(&self) -> (&str, &str) {
        let bearer = self.connection.headers.bearer.to_str().unwrap_or_default();
        (&self.connection.url, bearer.trim_start_matches("Bearer "))
    }

    /// Returns a client that shares this connection but has another token, and acts in that token's tenant.
    pub fn with_token(&self, token: &str) -> Result<Self> {
        let headers = Headers {
            bearer: bearer(token)?,
            tenant: None,
            tenant_id: None,
            ..self.connection.headers.clone()
        };
        Ok(Self { connection: Arc::new(self.connection.with_headers(headers)) })
    }

    /// Returns a client that shares this connection and acts in this tenant. It needs an admin's token.
    pub fn in_tenant(&self, name: &str) -> Result<Self> {
        let tenant = Some(header(name, "the tenant's name")?);
        let headers = Headers { tenant, tenant_id: None, ..self.connection.headers.clone() };
        Ok(Self { connection: Arc::new(self.connection.with_headers(headers)) })
    }

    /// Works like [`Self::in_tenant`], but takes the tenant's id. Once that tenant is removed, the client's
    /// calls fail, and never reach a later tenant of the same name.
    pub fn in_tenant_with_id(&self, id: &str) -> Result<Self> {
        let tenant_id = Some(header(id, "the tenant's id")?);
        let headers = Headers { tenant: None, tenant_id, ..self.connection.headers.clone() };
        Ok(Self { connection: Arc::new(self.connection.with_headers(headers)) })
    }
}

fn bearer(token: &str) -> Result<AsciiMetadataValue> {
    let mut bearer = header(&format!("Bearer {}", token.trim()), "the token")?;
    bearer.set_sensitive(true);
    Ok(bearer)
}

fn tls(ca: Option<String>, identity: Option<(String, String)>) -> Result<ClientTlsConfig> {
    let tls = match or_file(ca, "BERTH_CA_FILE")? {
        Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    let (cert, key) = identity.unzip();
    match (or_file(cert, "BERTH_CLIENT_CERT_FILE")?, or_file(key, "BERTH_CLIENT_KEY_FILE")?) {
        (Some(cert), Some(key)) => Ok(tls.identity(Identity::from_pem(cert, key))),
        (None, None) => Ok(tls),
        _ => Err(config_error(
            "a client certificate needs its key; set both BERTH_CLIENT_CERT_FILE and BERTH_CLIENT_KEY_FILE",
        )),
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Returns `given`, or else the content of the file that the variable names.
fn or_file(given: Option<String>, name: &str) -> Result<Option<String>> {
    let (None, Some(file)) = (&given, variable(name)) else { return Ok(given) };
    let text = std::fs::read_to_string(&file)
        .map_err(|cause| config_error(format!("cannot read {file}: {cause}; check {name}")))?;
    Ok(Some(text.trim_start_matches('\u{feff}').into()))
}

fn header(text: &str, what: &str) -> Result<AsciiMetadataValue> {
    text.parse()
        .map_err(|_| config_error(format!("{what} holds characters that it cannot have; copy it again")))
}

fn config_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}
