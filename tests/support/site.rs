//! A web server on loopback, which stands for a host outside the sandbox.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use axum::{Router, extract::Request, middleware::map_request, serve::Listener};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use rustls::{ServerConfig, crypto::aws_lc_rs, pki_types::PrivateKeyDer};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub(crate) fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        params.distinguished_name.push(DnType::CommonName, "The test's CA");
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub(crate) fn pem(&self) -> String {
        self.0.pem()
    }

    fn acceptor(&self) -> TlsAcceptor {
        let (key, names) =
            (KeyPair::generate().unwrap(), ["localhost", "127.0.0.1", "*.allowed.test"].map(String::from));
        let certificate = CertificateParams::new(names).unwrap().signed_by(&key, &self.0).unwrap();
        let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate.into()], PrivateKeyDer::Pkcs8(key.serialize_der().into()));
        Arc::new(config.unwrap()).into()
    }
}

pub(crate) struct Site {
    pub(crate) port: u16,
    /// Such as `https://localhost:1234`.
    pub(crate) url: String,
    requests: Arc<Mutex<Vec<String>>>,
    _serving: JoinSet<io::Result<()>>,
}

impl Site {
    /// It speaks HTTPS if it has an `authority`.
    pub(crate) async fn start(routes: Router, authority: Option<&Authority>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, requests) = (listener.local_addr().unwrap().port(), Arc::<Mutex<Vec<String>>>::default());
        let (log, mut serving) = (requests.clone(), JoinSet::new());
        let routes = routes.layer(map_request(move |request: Request| {
            let headers = request.headers().iter();
            let headers = headers.map(|(name, value)| format!("{name}: {}\n", value.to_str().unwrap()));
            log.lock().unwrap().push(format!("{}\n{}", request.uri(), headers.collect::<String>()));
            async { request }
        }));
        match authority.map(Authority::acceptor) {
            Some(acceptor) => serving.spawn(axum::serve(Secure(listener, acceptor), routes).into_future()),
            None => serving.spawn(axum::serve(listener, routes).into_future()),
        };
        let url = format!("http{}://localhost:{port}", if authority.is_some() { "s" } else { "" });
        Self { port, url, requests, _serving: serving }
    }

    /// The paths and headers of the requests since the last call.
    pub(crate) fn take_requests(&self) -> String {
        self.requests.lock().unwrap().drain(..).collect()
    }
}

/// A template's `allow` for these ports on the host's loopback, by name and by address.
pub(crate) fn allow(ports: &[u16]) -> String {
    let rules = ports.iter().flat_map(|port| [format!("localhost:{port}"), format!("127.0.0.1:{port}")]);
    format!("allow = {:?}\n", rules.collect::<Vec<_>>())
}

struct Secure(TcpListener, TlsAcceptor);

impl Listener for Secure {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (socket, address) = Listener::accept(&mut self.0).await;
            if let Ok(stream) = self.1.accept(socket).await {
                return (stream, address);
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }
}
