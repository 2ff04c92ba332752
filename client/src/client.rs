//! The service as a whole: finding it, and acquiring and listing sandboxes.

use std::{sync::Arc, time::Duration};

use berth_proto::v1;

use crate::{
    ClientBuilder, Result, Sandbox, SandboxInfo, Template,
    connection::{Connection, call, list_all},
    wire::{unless_empty, wire_duration},
};

/// A connection to a Berth service. Clones share it.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) connection: Arc<Connection>,
}

impl Client {
    /// Returns a builder with the default settings.
    pub fn builder() -> ClientBuilder {
        ClientBuilder::default()
    }

    /// Makes a client for `BERTH_URL` and `BERTH_TOKEN`.
    pub fn from_env() -> Result<Self> {
        Self::builder().build()
    }

    /// Returns the key's sandbox, running. It is made from the default template if there is none.
    ///
    /// One that has lost its storage is returned stopped, and its calls fail with
    /// [`StorageLost`](crate::ErrorKind::StorageLost).
    pub async fn sandbox(&self, key: impl Into<String>) -> Result<Sandbox> {
        self.acquire(Acquire::new(key)).await
    }

    /// Works like [`Self::sandbox`], with options.
    pub async fn acquire(&self, options: Acquire) -> Result<Sandbox> {
        let reply = call!(self.connection, sandboxes.acquire(options.0))?;
        Sandbox::new(self.connection.clone(), reply.sandbox)
    }

    /// Returns the key's sandbox, neither made nor woken.
    pub async fn get(&self, key: impl Into<String>) -> Result<Sandbox> {
        let sandbox = Some(v1::SandboxRef { key: key.into(), id: String::new() });
        let reply = call!(self.connection, sandboxes.get(v1::GetRequest { sandbox }))?;
        Sandbox::new(self.connection.clone(), reply.sandbox)
    }

    /// Returns every sandbox, in the order of their keys.
    pub async fn list(&self) -> Result<Vec<SandboxInfo>> {
        self.list_labelled::<&str>([]).await
    }

    /// Returns every sandbox that has all of `labels`, in the order of their keys.
    pub async fn list_labelled<T: Into<String>>(
        &self,
        labels: impl IntoIterator<Item = (T, T)>,
    ) -> Result<Vec<SandboxInfo>> {
        let labels = labels.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        let request = v1::ListRequest { labels, ..Default::default() };
        let sandboxes = list_all!(self.connection, sandboxes.list(request).sandboxes);
        Ok(sandboxes.map(SandboxInfo::from_wire).collect())
    }

    /// Returns up to `size` sandboxes, following the page whose [`SandboxPage::next`] is `token`.
    pub async fn list_page(&self, size: u32, token: Option<&str>) -> Result<SandboxPage> {
        let request = v1::ListRequest {
            page_size: size,
            page_token: token.unwrap_or_default().into(),
            ..Default::default()
        };
        let reply = call!(self.connection, sandboxes.list(request))?;
        Ok(SandboxPage {
            sandboxes: reply.sandboxes.into_iter().map(SandboxInfo::from_wire).collect(),
            next: unless_empty(reply.next_page_token),
        })
    }

    /// Pulls an image that `template` allows, if the engine lacks it. `progress` gets the bytes that have come,
    /// and the size of the layers that are known so far. [`Self::acquire`] pulls too, but shows no progress.
    pub async fn pull_image(
        &self,
        template: &str,
        image: &str,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<()> {
        let request = v1::PullImageRequest { template: template.into(), image: image.into() };
        let connection = &self.connection;
        let open = || async { connection.once(connection.sandboxes().pull_image(request.clone())).await };
        let mut replies = crate::retry::Resuming::new();
        while let Some(reply) = replies.next(connection, true, open).await? {
            progress(reply.done_bytes, reply.total_bytes);
        }
        Ok(())
    }

    /// Returns the templates that the operator offers.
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
    /// Asks for the sandbox of `key`, which is any text of up to 256 bytes.
    pub fn new(key: impl Into<String>) -> Self {
        Self(v1::AcquireRequest { key: key.into(), ..Default::default() })
    }

    /// Names the template. It is an error if the sandbox exists with another.
    pub fn template(mut self, name: impl Into<String>) -> Self {
        self.0.template = name.into();
        self
    }

    /// Names an image that matches the template's `images`, in place of its own. It is pulled if the engine lacks
    /// it. It is an error if the sandbox exists with another.
    pub fn image(mut self, name: impl Into<String>) -> Self {
        self.0.image = name.into();
        self
    }

    /// Sets a variable for every command of a new sandbox.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.env.insert(name.into(), value.into());
        self
    }

    /// Gives a new sandbox a label.
    pub fn label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.labels.insert(name.into(), value.into());
        self
    }

    /// Lets a new sandbox reach only these of the hosts that its template allows.
    pub fn allow(mut self, hosts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.allow = Some(crate::network::allow_list(hosts));
        self
    }

    /// Gives a new sandbox less memory than its template does.
    pub fn memory_bytes(mut self, bytes: u64) -> Self {
        self.0.limits.get_or_insert_default().memory_bytes = bytes;
        self
    }

    /// Gives a new sandbox fewer cores than its template does.
    pub fn cpus(mut self, cores: f64) -> Self {
        self.0.limits.get_or_insert_default().cpus = cores;
        self
    }

    /// Gives a new sandbox fewer processes than its template does.
    pub fn pids(mut self, count: u32) -> Self {
        self.0.limits.get_or_insert_default().pids = count;
        self
    }

    /// Gives a new sandbox less disk than its template does.
    pub fn disk_bytes(mut self, bytes: u64) -> Self {
        self.0.limits.get_or_insert_default().disk_bytes = bytes;
        self
    }

    /// Has the service destroy a new sandbox after this long, unless [`Sandbox::renew`] is called.
    pub fn lifetime(mut self, duration: Duration) -> Self {
        self.0.lifetime = Some(wire_duration(duration));
        self
    }

    /// Has a new sandbox start with a snapshot's files.
    pub fn snapshot(mut self, id: impl Into<String>) -> Self {
        self.0.snapshot_id = id.into();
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
    /// The sandboxes, in the order of their keys.
    pub sandboxes: Vec<SandboxInfo>,
    /// The token for the next page, if there is one.
    pub next: Option<String>,
}
