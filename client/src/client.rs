//! The service as a whole: finding it, and acquiring and listing sandboxes.

use std::{sync::Arc, time::Duration};

use berth_proto::v1;

use crate::{
    Error, ErrorKind, Result, Sandbox, SandboxInfo,
    connection::{Connection, call, wire_duration},
};

const DEFAULT_URL: &str = "http://127.0.0.1:7420";
const DEFAULT_RETRY: Duration = Duration::from_secs(30);

/// A connection to a Berth service. Clones share it.
#[derive(Clone, Debug)]
pub struct Client {
    connection: Arc<Connection>,
}

/// Settings for a [`Client`].
#[derive(Clone, Default)]
#[must_use]
pub struct ClientBuilder {
    url: Option<String>,
    token: Option<String>,
    retry_for: Option<Duration>,
}

impl ClientBuilder {
    /// The service's address. The default is `BERTH_URL`, then `http://127.0.0.1:7420`.
    pub fn url(mut self, url: impl Into<String>) -> Self {
        self.url = Some(url.into());
        self
    }

    /// The bearer token. The default is `BERTH_TOKEN`, then the file that `BERTH_TOKEN_FILE` names.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(token.into());
        self
    }

    /// How long one outage is waited out. The default is 30 seconds; zero turns retries off.
    pub fn retry_for(mut self, duration: Duration) -> Self {
        self.retry_for = Some(duration);
        self
    }

    /// Makes the client, inside a Tokio runtime. It connects on its first call.
    pub fn build(self) -> Result<Client> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let url = self.url.or_else(|| variable("BERTH_URL"));
        let token = match (self.token.or_else(|| variable("BERTH_TOKEN")), variable("BERTH_TOKEN_FILE")) {
            (None, Some(file)) => Some(std::fs::read_to_string(&file).map_err(|cause| {
                Error::new(
                    ErrorKind::Config,
                    format!("cannot read the token from {file}: {cause}; check BERTH_TOKEN_FILE"),
                )
            })?),
            (token, _) => token,
        };
        let token = token.ok_or_else(|| {
            Error::new(ErrorKind::Config, "no token was given; set BERTH_TOKEN to the content of the `token` file in the service's data folder")
        })?;
        let url = url.as_deref().unwrap_or(DEFAULT_URL);
        let connection = Connection::new(url, &token, self.retry_for.unwrap_or(DEFAULT_RETRY))?;
        Ok(Client { connection: Arc::new(connection) })
    }
}

impl Client {
    /// Starts from the defaults.
    pub fn builder() -> ClientBuilder {
        ClientBuilder::default()
    }

    /// A client for `BERTH_URL` and `BERTH_TOKEN`.
    pub fn from_env() -> Result<Self> {
        Self::builder().build()
    }

    /// The key's sandbox, running. It is made from the default template if there is none.
    pub async fn sandbox(&self, key: impl Into<String>) -> Result<Sandbox> {
        self.acquire(Acquire::new(key)).await
    }

    /// Like [`Self::sandbox`], with options.
    pub async fn acquire(&self, options: Acquire) -> Result<Sandbox> {
        let reply = call!(self.connection, sandboxes.acquire(options.0))?;
        Sandbox::new(self.connection.clone(), reply.sandbox)
    }

    /// The key's sandbox, neither made nor woken.
    pub async fn get(&self, key: impl Into<String>) -> Result<Sandbox> {
        let sandbox = Some(v1::SandboxRef { key: key.into(), id: String::new() });
        let reply = call!(self.connection, sandboxes.get(v1::GetRequest { sandbox }))?;
        Sandbox::new(self.connection.clone(), reply.sandbox)
    }

    /// Every sandbox, in the order of their keys.
    pub async fn list(&self) -> Result<Vec<SandboxInfo>> {
        let (mut all, mut token) = (Vec::new(), None);
        loop {
            let page = self.list_page(1000, token.as_deref()).await?;
            all.extend(page.sandboxes);
            token = page.next;
            if token.is_none() {
                return Ok(all);
            }
        }
    }

    /// Up to `size` sandboxes, following the page whose [`SandboxPage::next`] is `token`.
    pub async fn list_page(&self, size: u32, token: Option<&str>) -> Result<SandboxPage> {
        let request = v1::ListRequest { page_size: size, page_token: token.unwrap_or_default().into() };
        let reply = call!(self.connection, sandboxes.list(request))?;
        Ok(SandboxPage {
            sandboxes: reply.sandboxes.into_iter().map(SandboxInfo::from_wire).collect(),
            next: Some(reply.next_page_token).filter(|token| !token.is_empty()),
        })
    }

    /// The templates that the operator offers.
    pub async fn templates(&self) -> Result<Vec<Template>> {
        let reply = call!(self.connection, sandboxes.list_templates(v1::ListTemplatesRequest {}))?;
        Ok(reply.templates.into_iter().map(Template::from_wire).collect())
    }
}

/// Which sandbox to acquire, and how to make it if there is none.
#[derive(Clone)]
#[must_use]
pub struct Acquire(v1::AcquireRequest);

impl Acquire {
    /// For `key`: any text of up to 256 bytes.
    pub fn new(key: impl Into<String>) -> Self {
        Self(v1::AcquireRequest { key: key.into(), ..Default::default() })
    }

    /// Names the template. It is an error if the sandbox exists with another.
    pub fn template(mut self, name: impl Into<String>) -> Self {
        self.0.template = name.into();
        self
    }

    /// Sets a variable for every command of a new sandbox.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.env.insert(name.into(), value.into());
        self
    }

    /// Has the service destroy a new sandbox once no call to it has been open for this long.
    pub fn abandon_after(mut self, duration: Duration) -> Self {
        self.0.abandon_after = Some(wire_duration(duration));
        self
    }
}

/// One page of a listing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SandboxPage {
    /// In the order of their keys.
    pub sandboxes: Vec<SandboxInfo>,
    /// The token for the next page, if there is one.
    pub next: Option<String>,
}

/// A kind of sandbox that the operator offers.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Template {
    /// What [`Acquire::template`] takes.
    pub name: String,
    /// The container image.
    pub image: String,
    /// The memory limit.
    pub memory_bytes: u64,
    /// The processor limit, in cores.
    pub cpus: f64,
    /// The limit on processes and threads.
    pub pids: u32,
    /// The limit on the durable folders together.
    pub disk_bytes: u64,
    /// Why no sandbox can be made from it now, if none can.
    pub problem: Option<String>,
}

impl Template {
    fn from_wire(template: v1::Template) -> Self {
        let v1::Limits { memory_bytes, cpus, pids, disk_bytes } = template.limits.unwrap_or_default();
        let problem = Some(template.problem).filter(|problem| !problem.is_empty());
        Self { name: template.name, image: template.image, memory_bytes, cpus, pids, disk_bytes, problem }
    }
}
