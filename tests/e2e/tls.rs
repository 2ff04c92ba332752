//! TLS, mutual TLS, and the refusal of plain text off loopback.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

use crate::support::{cli::*, *};

/// Writes `NAME-ca.pem`, and `NAME.pem` and `NAME.key`, which that CA has signed for 127.0.0.1.
pub(crate) fn issue(service: &Service, name: &str) {
    let mut authority = CertificateParams::new([]).unwrap();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, name);
    let (ca, key) = (
        CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap(),
        KeyPair::generate().unwrap(),
    );
    let cert = CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &ca).unwrap();
    for (ending, pem) in [("-ca.pem", ca.pem()), (".pem", cert.pem()), (".key", key.serialize_pem())] {
        // As a Windows editor would save it.
        fs::write(service.path(&format!("{name}{ending}")), format!("\u{feff}{}", pem.replace('\n', "\r\n")))
            .unwrap();
    }
}

#[tokio::test]
async fn tls_checks_the_service_and_mutual_tls_the_client() {
    let tls = "[tls]\ncert = \"server.pem\"\nkey = \"server.key\"\n";
    let mut service = Service::prepare(tls);
    ["server", "client", "stranger"].iter().for_each(|name| issue(&service, name));
    service.launch().await;
    let exec = async |service: &Service, env: &[(&str, &str)]| {
        finish(service.command(&["exec", "ada", "--", "echo", "hi"]).envs(env.iter().copied())).await
    };
    let trusting = ("BERTH_CA_FILE", "server-ca.pem");
    assert_eq!(exec(&service, &[trusting]).await.ok(), "hi\n");
    exec(&service, &[("BERTH_CA_FILE", "stranger-ca.pem")]).await.assert_fails(125, &["BERTH_CA_FILE"]);
    exec(&service, &[("BERTH_URL", &service.url.replace("https", "http"))])
        .await
        .assert_fails(125, &["https://"]);

    service.configure(&format!("{tls}client_ca = \"client-ca.pem\""));
    service.restart().await;
    let identity = |cert, key| [trusting, ("BERTH_CLIENT_CERT_FILE", cert), ("BERTH_CLIENT_KEY_FILE", key)];
    assert_eq!(exec(&service, &identity("client.pem", "client.key")).await.ok(), "hi\n");
    exec(&service, &[trusting]).await.assert_fails(125, &["certificate"]);
    exec(&service, &identity("stranger.pem", "stranger.key")).await.assert_fails(125, &["certificate"]);
    let without_token = [&identity("client.pem", "client.key")[..], &[("BERTH_TOKEN", "wrong")]].concat();
    exec(&service, &without_token).await.assert_fails(125, &["does not accept"]);

    service.kill();
    for (key, words) in [("client.key", "key of `tls.cert`"), ("server.pem", "PEM"), ("absent", "absent")] {
        service.configure(&tls.replace("server.key", key));
        finish(&mut service.serve_command()).await.assert_fails(1, &[words]);
    }
}

#[tokio::test]
async fn plain_text_off_loopback_is_refused_before_anything_listens() {
    for (config, listen) in [("", "0.0.0.0:0"), ("metrics_listen = \"0.0.0.0:0\"", "127.0.0.1:0")] {
        let mut service = Service::prepare(config);
        service.url = format!("http://{listen}");
        finish(&mut service.serve_command()).await.assert_fails(1, &["plain text", "allow_plaintext"]);
    }
}
