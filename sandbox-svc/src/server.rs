//! The server, which listens for calls, serves them, and drains them when it shuts down.

use std::{fs::File, path::Path, pin::pin, sync::Arc, time::Duration};

use berth_common::{listen, local_url};
use futures_util::FutureExt;
use tokio::{net::TcpListener, time::timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tracing::{info, warn};

use crate::{
    Config, DataDir, Error, api,
    e2b::Door,
    host, listener,
    service::{Persistent, Service, Startup},
    transport::{HttpHandler, Transport},
};

/// After the drain, the drivers get this long to finish their steps, and the warm pool to be removed.
const TIDY_TIMEOUT: Duration = Duration::from_secs(15);
/// At the very end of a shutdown, the last replies get this long to reach their clients.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

/// A service that is listening, and answers once [`Server::run`] is awaited.
pub struct Server {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    url: String,
    token: String,
    service: Arc<Service>,
    /// The data folder and its lock. A throwaway service has neither.
    data: Option<(DataDir, File)>,
}

impl Server {
    /// Opens the data folder and listens on the first of `addresses` that is free.
    pub async fn bind(config: Config, data: DataDir, addresses: &[&str]) -> Result<Self, Error> {
        config.check_sharing()?;
        let lock = data.hold().await?;
        let persistent = Persistent::open(&config, &data).await?;
        Self::start(config, persistent, addresses, Some((data, lock))).await
    }

    /// A service for one job, on loopback, that stores nothing. If this process dies, its
    /// sandboxes end and remove themselves.
    pub async fn throwaway(config: Config) -> Result<Self, Error> {
        let persistent = Persistent::throwaway(&config).await?;
        Self::start(config, persistent, &["127.0.0.1:0"], None).await
    }

    async fn start(
        config: Config,
        persistent: Persistent,
        addresses: &[&str],
        data: Option<(DataDir, File)>,
    ) -> Result<Self, Error> {
        let token = persistent.token.clone();
        let instance = persistent.instance.clone();
        let tls = listener::tls(&config)?;
        let startup = Startup::check(config, persistent).await?;

        // The ports are bound first, so that one which is in use stops the service before it changes
        // anything.
        let config = startup.config();
        let may_be_public = tls.is_some() || config.allow_plaintext;
        let (listener, address) = listen(addresses, may_be_public, "--listen HOST:PORT").await?;
        let metrics = match &config.metrics_listen {
            Some(address) => Some(listen(&[address], config.allow_plaintext, "`metrics_listen`").await?),
            None => None,
        };

        let service = startup.finish().await?;
        if let Some((listener, address)) = metrics {
            info!(%address, "serving metrics");
            service.tasks().spawn(api::serve_metrics(listener, service.clone()));
        }
        info!(%address, instance, "listening");
        let url = local_url(address, tls.is_some());
        Ok(Self { listener, tls, url, token, service, data })
    }

    /// The URL at which a client on this machine reaches the service.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The administrator's token.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Copies the token to a file that anyone who can reach `path` may read.
    pub fn share_token(&self, path: &Path) -> Result<(), Error> {
        host::replace_file(path, &format!("{}\n", self.token), 0o644).map_err(|cause| {
            let path = path.display();
            Error(format!(
                "cannot write the token to {path}: {cause}; check that its folder exists and is writable"
            ))
        })
    }

    /// Returns a function that gives the running service the templates and the volumes of another config.
    pub fn reloader(&self) -> impl AsyncFn(Config) + use<> {
        let service = self.service.clone();
        async move |config| {
            if let Err(error) = service.replace_templates(config).await {
                warn!("the timers of stopped sandboxes may still be the old ones: {}", error.message());
            }
            info!("reloaded the templates and the volumes; any other setting takes a restart");
        }
    }

    /// Serves until `shutdown` resolves. Then it refuses new work, lets open calls finish for up to
    /// the drain timeout, and returns. Sandboxes and their commands run on.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let service = self.service;
        let (routes, health) = api::routes(&service)?;
        health.set_serving(true).await;
        let go_away = CancellationToken::new();
        let door = Door::new(service.clone(), self.tls.is_some());
        let http: HttpHandler =
            Arc::new(move |request| door.clone().answer(request).map(|reply| reply.map(Body::new)).boxed());
        let transport = Transport {
            tls: self.tls,
            routes,
            http,
            budget: service.budget().clone(),
            go_away: go_away.clone(),
        };
        let mut serving = pin!(transport.serve(self.listener));
        if let Some((data, _)) = &self.data {
            data.publish_url(&self.url)?;
        }

        let mut draining = pin!(async {
            shutdown.await;
            info!("draining");
            if let Some((data, _)) = &self.data {
                data.withdraw_url();
            }
            health.set_serving(false).await;
            // Clients are told to reconnect at once, since another replica can take their next calls.
            if service.replicas().has_others() {
                go_away.cancel();
            }
            if timeout(service.config().drain_timeout, service.drain()).await.is_err() {
                warn!("some calls were still open; their commands run on, and clients can attach again");
            }
            if timeout(TIDY_TIMEOUT, service.shut_down()).await.is_err() {
                warn!("some work was left half done; the next start finishes it");
            }
            service.flush_audit().await;
        });
        let mut is_served = false;
        loop {
            tokio::select! {
                () = &mut serving, if !is_served => is_served = true,
                () = &mut draining => break,
                cause = service.displaced() => return Err(cause),
            }
        }
        service.replicas().leave();
        go_away.cancel();
        if !is_served {
            let _ = timeout(FLUSH_TIMEOUT, serving).await;
        }
        info!("stopped");
        Ok(())
    }
}
