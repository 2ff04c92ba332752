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
    api::{AttachParams, ListParams, PostParams},
    client::ConfigExt,
    core::response::reason,
};
use tokio::time::timeout;
use tokio_util::io::InspectReader;

use super::{pod::CONTAINER, retry};
use crate::runtime::{Result, RuntimeError, Stream};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const QUEUED_REQUESTS: usize = 1024;

pub(super) struct Cluster {
    pub(super) pods: Api<Pod>,
    pub(super) claims: Api<PersistentVolumeClaim>,
    events: Api<Event>,
    pub(super) version: String,
}

impl Cluster {
    /// Connects as the pod's service account, or else as `KUBECONFIG` says.
    pub(super) async fn connect(namespace: &str) -> Result<Self> {
        Self::connect_with(&Config::infer().await.map_err(no_cluster)?, namespace).await
    }

    async fn connect_with(config: &Config, namespace: &str) -> Result<Self> {
        let client = client(config).map_err(no_cluster)?;
        let mut cluster = Self {
            pods: Api::namespaced(client.clone(), namespace),
            claims: Api::namespaced(client.clone(), namespace),
            events: Api::namespaced(client.clone(), namespace),
            version: String::new(),
        };
        cluster.version = cluster.call("read its version", client.apiserver_version()).await?.git_version;
        Ok(cluster)
    }

    /// Runs a call with a time limit, and words its error. `action` follows "to" there, as in "read a pod".
    pub(super) async fn call<T>(
        &self,
        action: &str,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T> {
        let unavailable = |cause: &dyn std::fmt::Display| {
            RuntimeError::Unavailable(format!(
                "cannot reach Kubernetes to {action} ({cause}); check its API server, and try again"
            ))
        };
        match timeout(CALL_TIMEOUT, call).await.map_err(|cause| unavailable(&cause))? {
            Ok(answer) => Ok(answer),
            Err(kube::Error::Api(status)) if status.message.contains("exceeded quota") => {
                Err(RuntimeError::Full(format!(
                    "Kubernetes refused to {action}: {}; raise the namespace's ResourceQuota",
                    status.message
                )))
            }
            Err(kube::Error::Api(status))
                if (400..500).contains(&status.code) && !matches!(status.code, 409 | 429) =>
            {
                Err(RuntimeError::Refused(format!(
                    "Kubernetes refused to {action}: {}; check the template, the namespace and the service's Role",
                    status.message
                )))
            }
            Err(cause) => Err(unavailable(&cause)),
        }
    }

    /// Makes a pod. The caller has made sure that no pod has this name. So if one exists now, an attempt
    /// that was answered with a server error has made it after all.
    pub(super) async fn create_pod(&self, pod: &Pod) -> Result<Pod> {
        let options = PostParams::default();
        match self.call("make a pod", unless_exists(self.pods.create(&options, pod))).await? {
            Some(made) => Ok(made),
            None => {
                self.call("read a pod", self.pods.get(pod.metadata.name.as_deref().unwrap_or_default())).await
            }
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

    /// The pod's latest warning. Only an event says why a volume does not mount, or a pod gets no
    /// network.
    pub(super) async fn last_warning(&self, uid: &str) -> Option<String> {
        let options = ListParams::default().fields(&format!("involvedObject.uid={uid},type=Warning"));
        let events = self.call("list events", self.events.list(&options)).await.ok()?.items;
        events.into_iter().max_by_key(|event| event.last_timestamp.clone())?.message
    }
}

fn no_cluster(cause: impl std::fmt::Display) -> RuntimeError {
    RuntimeError::Unavailable(format!(
        "cannot find a Kubernetes cluster ({cause}); run the service in a pod with a service account, or set KUBECONFIG"
    ))
}

/// kube's own client leaves Nagle's algorithm on, which would hold a link's small writes for 40 ms.
fn client(config: &Config) -> kube::Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CALL_TIMEOUT / 3));
    let mut builder = legacy::Client::builder(TokioExecutor::new());
    let https =
        builder.pool_timer(TokioTimer::new()).build(config.rustls_https_connector_with_connector(tcp)?);
    let service = tower::ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(tower::BoxError::from)
        .service(https);
    // The buffer makes the service one that each request can clone, to call it again.
    let service = tower::buffer::Buffer::new(service, QUEUED_REQUESTS);
    let retrying = tower::service_fn(move |request| retry::send(service.clone(), request));
    Ok(Client::new(retrying, &config.default_namespace))
}

/// Gives `None` if the object to be deleted is not there.
pub(super) async fn unless_missing<T>(
    call: impl Future<Output = kube::Result<T>>,
) -> kube::Result<Option<T>> {
    match call.await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
        answer => answer.map(Some),
    }
}

/// Gives `None` if the object to be made is there already. A 409 with another reason made nothing.
pub(super) async fn unless_exists<T>(call: impl Future<Output = kube::Result<T>>) -> kube::Result<Option<T>> {
    match call.await {
        Err(kube::Error::Api(status)) if status.reason == reason::ALREADY_EXISTS => Ok(None),
        answer => answer.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::{
        collections::VecDeque,
        sync::{Arc, Mutex},
        time::Instant,
    };

    use axum::{Json, Router, http::StatusCode, response::IntoResponse};
    use k8s_openapi::apimachinery::pkg::version::Info;
    use kube::api::DeleteParams;
    use serde_json::json;

    use super::*;
    use crate::lock;

    /// A status code, the reason in the body, and the seconds of `Retry-After`.
    type ErrorReply = (u16, &'static str, u64);

    /// An API server that answers with the queued failures, and then with success.
    #[derive(Default)]
    struct FakeServer {
        failures: Mutex<VecDeque<ErrorReply>>,
        /// The method and body of each request.
        requests: Mutex<Vec<(String, String)>>,
    }

    impl FakeServer {
        async fn start() -> (Arc<Self>, Cluster) {
            let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url = format!("http://{}", listener.local_addr().unwrap());
            let server = Arc::new(Self::default());
            let shared = server.clone();
            let answer = move |method: http::Method, uri: http::Uri, body: String| {
                std::future::ready(shared.answer(&method, &uri, body))
            };
            tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
            let cluster = Cluster::connect_with(&Config::new(url.parse().unwrap()), "berth").await.unwrap();
            (server, cluster)
        }

        fn answer(&self, method: &http::Method, uri: &http::Uri, body: String) -> axum::response::Response {
            if uri.path() == "/version" {
                return Json(Info::default()).into_response();
            }
            lock(&self.requests).push((method.to_string(), body));
            let Some((code, reason, seconds)) = lock(&self.failures).pop_front() else {
                return Json(json!({"metadata": {"name": "one", "uid": "made"}})).into_response();
            };
            let status = json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": reason});
            (StatusCode::from_u16(code).unwrap(), [("retry-after", seconds.to_string())], Json(status))
                .into_response()
        }

        fn fail_with(&self, failures: &[ErrorReply]) {
            lock(&self.requests).clear();
            *lock(&self.failures) = failures.iter().copied().collect();
        }

        fn methods(&self) -> Vec<String> {
            lock(&self.requests).iter().map(|(method, _)| method.clone()).collect()
        }
    }

    async fn make_claim(cluster: &Cluster) -> Result<Option<PersistentVolumeClaim>> {
        let claim = serde_json::from_value(json!({"metadata": {"name": "one"}})).unwrap();
        cluster
            .call("make a claim", unless_exists(cluster.claims.create(&PostParams::default(), &claim)))
            .await
    }

    #[tokio::test]
    async fn a_conflict_is_retried_and_never_taken_for_an_object_that_exists() {
        let (server, cluster) = FakeServer::start().await;
        server.fail_with(&[(409, "Conflict", 0), (409, "Conflict", 0)]);
        assert!(make_claim(&cluster).await.unwrap().is_some());
        assert_eq!(server.methods(), ["POST"; 3]);
        assert!(lock(&server.requests).iter().all(|(_, body)| body.contains("one")));

        server.fail_with(&[(409, "AlreadyExists", 0)]);
        assert!(make_claim(&cluster).await.unwrap().is_none());

        // This wait is longer than the call may take, so the answer goes to the caller.
        server.fail_with(&[(409, "Conflict", 3600)]);
        assert!(matches!(make_claim(&cluster).await, Err(RuntimeError::Unavailable(_))));
    }

    #[tokio::test]
    async fn throttling_and_server_errors_are_retried_and_refusals_are_not() {
        let (server, cluster) = FakeServer::start().await;
        server.fail_with(&[(429, "TooManyRequests", 1), (503, "ServiceUnavailable", 0), (500, "", 0)]);
        let began = Instant::now();
        cluster.call("delete a pod", cluster.pods.delete("one", &DeleteParams::default())).await.unwrap();
        assert!(began.elapsed() >= Duration::from_secs(1));
        assert_eq!(server.methods(), ["DELETE"; 4]);

        server.fail_with(&[(403, "Forbidden", 0)]);
        assert!(matches!(make_claim(&cluster).await, Err(RuntimeError::Refused(_))));
        assert_eq!(server.methods(), ["POST"]);
    }

    #[tokio::test]
    async fn a_pod_that_was_made_despite_a_server_error_is_used() {
        let (server, cluster) = FakeServer::start().await;
        server.fail_with(&[(504, "Timeout", 0), (409, "AlreadyExists", 0)]);
        let pod = serde_json::from_value(json!({"metadata": {"name": "one"}})).unwrap();
        assert_eq!(cluster.create_pod(&pod).await.unwrap().metadata.uid.as_deref(), Some("made"));
        assert_eq!(server.methods(), ["POST", "POST", "GET"]);
    }
}
