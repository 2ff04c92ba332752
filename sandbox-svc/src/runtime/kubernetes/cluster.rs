//! The connection to the API server.

use std::time::Duration;

use berth_proto::limits::CHUNK_BYTES;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use k8s_openapi::api::core::v1::{Event, PersistentVolumeClaim, Pod};
use kube::{
    Api, Client, Config,
    api::{AttachParams, ListParams},
    client::ConfigExt,
};
use tokio::time::timeout;
use tokio_util::io::InspectReader;

use super::pod::CONTAINER;
use crate::runtime::{Result, RuntimeError, Stream};

const CALL_PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Cluster {
    pub(super) pods: Api<Pod>,
    pub(super) claims: Api<PersistentVolumeClaim>,
    events: Api<Event>,
    pub(super) version: String,
}

impl Cluster {
    /// As the pod's service account, or else as `KUBECONFIG` says.
    pub(super) async fn connect(namespace: &str) -> Result<Self> {
        let unusable = |cause: &dyn std::fmt::Display| {
            RuntimeError::Unavailable(format!(
                "cannot find a Kubernetes cluster ({cause}); run the service in a pod with a service account, or set KUBECONFIG"
            ))
        };
        let config = Config::infer().await.map_err(|cause| unusable(&cause))?;
        let client = client(&config).map_err(|cause| unusable(&cause))?;
        let (pods, claims) =
            (Api::namespaced(client.clone(), namespace), Api::namespaced(client.clone(), namespace));
        let mut cluster =
            Self { pods, claims, events: Api::namespaced(client.clone(), namespace), version: String::new() };
        cluster.version = cluster.call("read its version", client.apiserver_version()).await?.git_version;
        Ok(cluster)
    }

    /// `deed` follows "to".
    pub(super) async fn call<T>(&self, deed: &str, call: impl Future<Output = kube::Result<T>>) -> Result<T> {
        let away = |cause: &dyn std::fmt::Display| {
            RuntimeError::Unavailable(format!(
                "cannot reach Kubernetes to {deed} ({cause}); check its API server, and try again"
            ))
        };
        match timeout(CALL_PATIENCE, call).await.map_err(|cause| away(&cause))? {
            Ok(answer) => Ok(answer),
            Err(kube::Error::Api(status)) if status.message.contains("exceeded quota") => {
                Err(RuntimeError::Full(format!(
                    "Kubernetes refused to {deed}: {}; raise the namespace's ResourceQuota",
                    status.message
                )))
            }
            Err(kube::Error::Api(status)) if (400..500).contains(&status.code) && status.code != 429 => {
                Err(RuntimeError::Refused(format!(
                    "Kubernetes refused to {deed}: {}; check the template, the namespace and the service's Role",
                    status.message
                )))
            }
            Err(cause) => Err(away(&cause)),
        }
    }

    /// The stdin and stdout of a program in the pod. Unlike a container's own, they are not logged.
    pub(super) async fn exec(&self, pod: &str, command: &[&str]) -> Result<Box<dyn Stream>> {
        let options = AttachParams::default().container(CONTAINER).stdin(true).stdout(true).stderr(false);
        let options = options.max_stdin_buf_size(CHUNK_BYTES / 4).max_stdout_buf_size(CHUNK_BYTES / 4);
        let mut process =
            self.call("open a link", self.pods.exec(pod, command.iter().copied(), &options)).await?;
        let unattached = || RuntimeError::Refused("Kubernetes did not attach to the sandbox's relay".into());
        let (output, input) = process.stdout().zip(process.stdin()).ok_or_else(unattached)?;
        // Dropping the process ends the connection.
        let output = InspectReader::new(output, move |_| {
            let _held = &process;
        });
        Ok(Box::new(tokio::io::join(output, input)))
    }

    /// Only an event says why a volume does not mount, or a pod gets no network.
    pub(super) async fn last_warning(&self, uid: &str) -> Option<String> {
        let options = ListParams::default().fields(&format!("involvedObject.uid={uid},type=Warning"));
        let events = self.call("list events", self.events.list(&options)).await.ok()?.items;
        events.into_iter().max_by_key(|event| event.last_timestamp.clone())?.message
    }
}

/// kube's own client leaves Nagle's algorithm on, which would hold a link's small writes for 40 ms.
fn client(config: &Config) -> kube::Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CALL_PATIENCE / 3));
    let mut builder = legacy::Client::builder(TokioExecutor::new());
    let https =
        builder.pool_timer(TokioTimer::new()).build(config.rustls_https_connector_with_connector(tcp)?);
    let service = tower::ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(tower::BoxError::from)
        .service(https);
    Ok(Client::new(service, &config.default_namespace))
}

/// Takes one status code as "there was nothing to do".
pub(super) async fn unless<T>(
    code: u16,
    call: impl Future<Output = kube::Result<T>>,
) -> kube::Result<Option<T>> {
    match call.await {
        Err(kube::Error::Api(status)) if status.code == code => Ok(None),
        answer => answer.map(Some),
    }
}
