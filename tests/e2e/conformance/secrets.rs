//! Secrets reach their host, and nothing else.

use std::fs;

use axum::{Router, http::HeaderMap, routing::get};
use berth_client::{Acquire, ErrorKind, NewSecret};

use crate::support::{
    site::{Authority, Site, allow},
    *,
};

const VALUE: &str = "sk-greengage-0123456789";
const PLACEHOLDER: &str = "berth-secret-API_KEY-placeholder";

/// Quotes the header back, as some servers do when they refuse a key.
fn echo() -> Router {
    Router::new().route(
        "/",
        get(async |headers: HeaderMap| {
            let quoted = headers.get("authorization").map_or("", |value| value.to_str().unwrap()).to_owned();
            ([("x-quoted", quoted.clone())], quoted)
        }),
    )
}

fn curl(site: &Site) -> String {
    format!("curl -sSi -H \"Authorization: Bearer $API_KEY\" -H \"X-Other: $API_KEY\" {}", site.url)
}

async fn service_for(authority: &Authority, ports: &[u16]) -> Service {
    let config = format!("egress.ca_files = ['ca.pem']\n[templates.default]\n{}", allow(ports));
    let mut service = Service::prepare(&config);
    fs::write(service.path("ca.pem"), authority.pem()).unwrap();
    service.env.push(("BERTH_LOG", "trace".into()));
    service.started().await
}

#[tokio::test]
async fn only_its_host_gets_a_secret_and_it_is_kept_nowhere() {
    let authority = Authority::new();
    let (bound, other) =
        (Site::start(echo(), Some(&authority)).await, Site::start(echo(), Some(&authority)).await);
    let mut service = service_for(&authority, &[bound.port, other.port]).await;
    let sandbox = service.sandbox("default").await;
    fs::write(service.path("value"), format!("\u{feff}{VALUE}\r\n")).unwrap();
    let mut set =
        service.command(&["secret", "set", "API_KEY", "--host", &format!("localhost:{}", bound.port)]);
    cli::finish(set.stdin(fs::File::open(service.path("value")).unwrap())).await.ok();

    for _ in ["at once", "after a restart"] {
        let reply = sh(&sandbox, &curl(&bound)).await;
        assert_eq!(reply.matches(&format!("Bearer {}", "*".repeat(VALUE.len()))).count(), 2, "{reply}");
        let request = bound.take_requests();
        assert_has(&request, &format!("authorization: Bearer {VALUE}\n"));
        assert_has(&request, &format!("x-other: {PLACEHOLDER}\n"));
        service.restart().await;
    }
    let python = "import os, urllib.request as u; u.urlopen(u.Request(URL, headers={'Authorization': os.environ['API_KEY']}))";
    sh(&sandbox, &format!("python -c \"{}\"", python.replace("URL", &format!("'{}'", bound.url)))).await;
    assert_has(&bound.take_requests(), VALUE);
    // As git sends a token: `printf x:sk-greengage-0123456789 | base64`.
    run(&sandbox, &format!("curl -s -u x:$API_KEY {} > reply", bound.url)).await;
    assert_has(&bound.take_requests(), "Basic eDpzay1ncmVlbmdhZ2UtMDEyMzQ1Njc4OQ==");
    assert_has(&sh(&sandbox, "cat reply").await, "Basic ****");

    assert_has(&sh(&sandbox, &curl(&other)).await, PLACEHOLDER);
    sh(&sandbox, &format!("{} -H 'Host: localhost:{}'", curl(&other), bound.port)).await;
    let issuer = |site: &Site| format!("curl -sv {} 2>&1 | grep issuer", site.url);
    assert_has(&sh(&sandbox, &issuer(&other)).await, "The test's CA");
    assert_has(&sh(&sandbox, &issuer(&bound)).await, "Berth sandbox proxy");
    let stranger = service.tenant("stranger").await.acquire(Acquire::new("default")).await.unwrap();
    assert_has(&sh(&stranger, &format!("API_KEY={PLACEHOLDER}; {}", curl(&bound))).await, PLACEHOLDER);
    assert!(!(other.take_requests() + &bound.take_requests()).contains(VALUE));

    let inside = "env; cat /proc/*/environ; tar c /workspace ~ /tmp /.berth/trust; true";
    let inside = sh(&sandbox, &format!("({inside}) 2>/dev/null")).await;
    assert!(inside.contains(PLACEHOLDER) && !inside.contains(VALUE));
    let listed =
        service.berth(&["secret", "ls", "--json"]).await.ok() + &service.berth(&["audit"]).await.ok();
    assert!(listed.contains("secret.set") && !listed.contains(VALUE));
    assert!(service.holds("API_KEY") && !service.holds(VALUE));

    service.berth(&["secret", "rm", "API_KEY"]).await.ok();
    assert_eq!(sh(&sandbox, "echo ${API_KEY-unset}").await, "unset\n");
    assert_has(&sh(&sandbox, &format!("API_KEY={PLACEHOLDER}; {}", curl(&bound))).await, PLACEHOLDER);
}

#[tokio::test]
async fn a_secret_needs_verified_tls_its_key_and_the_services_keys() {
    let authority = Authority::new();
    let (good, plain) = (Site::start(echo(), Some(&authority)).await, Site::start(echo(), None).await);
    let impostor = Site::start(echo(), Some(&Authority::new())).await;
    let mut service = service_for(&authority, &[good.port, plain.port, impostor.port]).await;
    let (client, sandbox) = (service.client(), service.sandbox("default").await);
    let secret = |site: &Site| NewSecret::new("API_KEY", VALUE, format!("localhost:{}", site.port));
    client.set_secret(secret(&plain)).await.unwrap();
    assert_has(&sh(&sandbox, &curl(&plain)).await, PLACEHOLDER);
    client.set_secret(secret(&impostor)).await.unwrap();
    let refused = run(&sandbox, &format!("{} -k", curl(&impostor))).await;
    assert_has(&format!("{:?}", refused.outcome.notices), "certificate");
    client.set_secret(secret(&good).key("someone-else")).await.unwrap();
    assert_has(&sh(&sandbox, &curl(&good)).await, PLACEHOLDER);
    assert!(![&good, &plain, &impostor].map(Site::take_requests).concat().contains(VALUE));

    for (secret, words) in [
        (NewSecret::new("A", VALUE, "*.berth.test"), "host"),
        (NewSecret::new("A B", VALUE, "berth.test"), "name"),
        (NewSecret::new("A", format!("{VALUE}\r\nHost: x"), "berth.test"), "value"),
        (NewSecret::new("A", VALUE, "berth.test").header("Host"), "header"),
    ] {
        assert_fails(client.set_secret(secret).await, ErrorKind::InvalidArgument, words);
    }
    assert_fails(client.set_secret(secret(&good).key("")).await, ErrorKind::InvalidKey, "empty");
    assert_fails(client.delete_secret("API_KEY", Some("")).await, ErrorKind::InvalidKey, "empty");

    fs::remove_file(service.path("data/keys.json")).unwrap();
    service.restart().await;
    assert_has(client.secrets().await.unwrap()[0].problem.as_ref().unwrap(), "keys.json");
}
