//! Berth uses the engine that the `docker` command would use.

use std::{fs, sync::Arc};

use tokio::{
    net::{TcpListener, UnixStream},
    task::JoinHandle,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        RootCertStore, ServerConfig,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::WebPkiClientVerifier,
    },
};

use crate::support::{cli::*, engine::BUSYBOX, proxy::Proxy, *};

/// Runs a program with the home folder's Docker config, and with only these of Docker's variables.
async fn in_home(home: &Service, program: &str, args: &[&str], variables: &[(&str, &str)]) -> Finished {
    let mut command = program_in(program.as_ref(), home.folder(), args);
    command.env_remove("DOCKER_HOST").env_remove("DOCKER_CONTEXT").env_remove("DOCKER_CONFIG");
    finish(command.env("BERTH_CONFIG", "berth.toml").envs(variables.iter().copied())).await
}

#[tokio::test]
async fn variables_and_contexts_choose_the_engine_as_they_do_for_docker() {
    let home = Service::prepare("");
    let host = |name: &str| format!("unix://{}", home.path(name).display());
    let _engines = ["current", "named", "direct"].map(|name| Proxy::to_engine(&home.path(name)));
    for name in ["current", "named"] {
        in_home(
            &home,
            "docker",
            &["context", "create", name, "--docker", &format!("host={}", host(name))],
            &[],
        )
        .await
        .ok();
    }
    in_home(&home, "docker", &["context", "use", "current"], &[]).await.ok();
    let direct = host("direct");
    let choices: [&[(&str, &str)]; 5] = [
        &[],
        &[("DOCKER_CONTEXT", "named")],
        &[("DOCKER_HOST", &direct)],
        &[("DOCKER_HOST", &direct), ("DOCKER_CONTEXT", "named")],
        &[("DOCKER_HOST", ""), ("DOCKER_CONTEXT", "")],
    ];
    for variables in choices {
        let ask = ["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"];
        let dockers = in_home(&home, "docker", &ask, variables).await.ok();
        let report = in_home(&home, BERTH, &["doctor", "--quick"], variables).await.ok();
        assert_has(&report, &format!("answers at {} ", dockers.trim()));
    }
    let unknown = in_home(&home, BERTH, &["run", "--", "true"], &[("DOCKER_CONTEXT", "gone")]).await;
    unknown.assert_fails(125, &["no Docker context \"gone\"", "docker context ls"]);
}

/// Passes connections on to the engine, for a client that has the certificate `client.pem`.
async fn engine_behind_tls(home: &Service) -> (u16, JoinHandle<()>) {
    for name in ["server", "client"] {
        crate::tls::issue(home, name);
        for file in [format!("{name}-ca.pem"), format!("{name}.pem"), format!("{name}.key")] {
            // The `docker` command takes no byte order mark.
            let text = fs::read_to_string(home.path(&file)).unwrap();
            fs::write(home.path(&file), text.trim_start_matches('\u{feff}')).unwrap();
        }
    }
    let certificate = |name| CertificateDer::from_pem_file(home.path(name)).unwrap();
    let mut clients = RootCertStore::empty();
    clients.add(certificate("client-ca.pem")).unwrap();
    let key = PrivateKeyDer::from_pem_file(home.path("server.key")).unwrap();
    let provider = Arc::new(aws_lc_rs::default_provider());
    let verifier = WebPkiClientVerifier::builder_with_provider(clients.into(), provider.clone()).build();
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier.unwrap())
        .with_single_cert(vec![certificate("server.pem")], key);
    let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let socket = engine::socket();
    let serving = tokio::spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            let (near, socket) = (acceptor.accept(near), socket.clone());
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut near.await?, &mut UnixStream::connect(socket).await?).await
            });
        }
    });
    (port, serving)
}

#[tokio::test]
async fn a_context_brings_its_own_certificates() {
    let home = Service::prepare("");
    let (port, serving) = engine_behind_tls(&home).await;
    let endpoint = format!("host=tcp://127.0.0.1:{port},ca=server-ca.pem,cert=client.pem,key=client.key");
    in_home(&home, "docker", &["context", "create", "secure", "--docker", &endpoint], &[]).await.ok();
    let run = ["run", "--image", BUSYBOX, "--", "echo", "over TLS"];
    assert_eq!(in_home(&home, BERTH, &run, &[("DOCKER_CONTEXT", "secure")]).await.ok(), "over TLS\n");
    serving.abort();
}

#[tokio::test]
async fn calls_name_the_version_of_the_api_that_the_engine_has() {
    let mut service = Service::prepare(TEMPLATES).proxied();
    let version = engine::docker(&["version", "--format", "{{.Server.APIVersion}}"]);
    // Berth speaks a version of its own to an engine that is newer than it.
    let newest_spoken = if version.trim() < "1.50" { version.trim() } else { "1.5" };
    service.launch().await;
    service.engine().cut_each_at(&format!("GET /v{newest_spoken}"));
    assert!(service.client().sandbox("ada").await.is_err() && service.engine().snared() > 0);
}
