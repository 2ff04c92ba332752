//! Finds out who is calling, and which sandbox they mean.
//!
//! An API key is a token of Berth's. A sandbox's two tokens are signed statements that name the sandbox and the token
//! of Berth's that asked for them. So the service stores neither, and both end when that token does.

use std::time::{Instant, UNIX_EPOCH};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use berth_proto::v1::Reason;
use http::{HeaderMap, Method, Request, Uri, request::Parts};
use sha2::{Digest, Sha256};

use super::{
    Door, Result,
    exchange::{header, query},
    settings::TOKENS_LABEL,
};
use crate::{
    domain::CallError,
    service::{Caller, Service},
};

const ENVD_PORT: u16 = 49983;
const INTERPRETER_PORT: u16 = 49999;
pub(super) const TRAFFIC_HEADER: &str = "e2b-traffic-access-token";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Credential {
    ApiKey,
    AccessToken,
    AccessTokenOrSignature,
    /// The access token or the traffic token, which is all that the SDKs send for contexts.
    EitherToken,
}

/// The two tokens of a sandbox.
#[derive(Clone, Copy)]
pub(super) enum Right {
    /// It runs commands and reaches files.
    Access,
    /// It reaches the sandbox's ports.
    Traffic,
}

/// The sandbox and the port that a request is addressed to, by headers or by a host name such as `PORT-ID.DOMAIN`.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Address {
    pub(super) sandbox_id: Option<String>,
    port: Option<u16>,
}

pub(super) fn host_of<'a>(uri: &'a Uri, headers: &'a HeaderMap) -> &'a str {
    uri.authority().map(|authority| authority.as_str()).or(header(headers, "host")).unwrap_or("localhost")
}

impl Address {
    pub(super) fn of<B>(request: &Request<B>) -> Self {
        let headers = request.headers();
        Self::of_host(host_of(request.uri(), headers)).unwrap_or_else(|| Self {
            sandbox_id: header(headers, "e2b-sandbox-id").map(Into::into),
            port: header(headers, "e2b-sandbox-port").and_then(|port| port.parse().ok()),
        })
    }

    fn of_host(host: &str) -> Option<Self> {
        let (port, id) = host.split_once('.')?.0.split_once('-')?;
        let is_id = id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        Some(Self { port: Some(port.parse().ok()?), sandbox_id: Some(id.to_ascii_lowercase()) })
            .filter(|_| is_id)
    }

    /// Returns the port, if it is one on which a program of the user's may listen.
    pub(super) fn other_port(&self) -> Option<u16> {
        self.port.filter(|port| self.sandbox_id.is_some() && ![0, ENVD_PORT, INTERPRETER_PORT].contains(port))
    }
}

/// Returns the domain for a sandbox's host names, which is the name by which the caller has reached the service.
pub(super) fn domain_for(host: &str) -> String {
    let host = host.strip_prefix("api.").unwrap_or(host);
    // An address has no names below it, while browsers and curl take every name below localhost for this machine.
    ["127.0.0.1", "[::1]"]
        .iter()
        .find_map(|address| {
            host.strip_prefix(address).filter(|rest| rest.is_empty() || rest.starts_with(':'))
        })
        .map_or_else(|| host.into(), |port| format!("localhost{port}"))
}

/// Returns the variables with which E2B's SDKs reach the service at `url`, as the owner of `token`.
pub fn e2b_variables(url: &str, token: &str) -> [(&'static str, String); 4] {
    let url = url.trim_end_matches('/');
    let host = url.split_once("://").map_or(url, |(_, host)| host);
    [
        ("E2B_API_URL", url.into()),
        ("E2B_SANDBOX_URL", url.into()),
        ("E2B_DOMAIN", domain_for(host)),
        ("E2B_API_KEY", format!("e2b_{}", hex::encode(token))),
    ]
}

pub(super) fn sandbox_token(service: &Service, caller: &Caller, sandbox_id: &str, right: Right) -> String {
    let token = caller.grant.token().clone();
    let purpose = match right {
        Right::Access => "access",
        Right::Traffic => "traffic",
    };
    // The hash keeps a token that takes over an id, as the data folder's does, from taking over its sandboxes' tokens.
    let signature =
        service.sign(&format!("e2b {purpose} {sandbox_id} {} {}", token.id, hex::encode(&token.hash)));
    format!("{sandbox_id}.{}.{signature}", token.id)
}

fn refusal(cause: &str) -> CallError {
    CallError::new(Reason::Unauthenticated, cause)
}

fn is_same(given: &str, wanted: &str) -> bool {
    verify_slices_are_equal(given.as_bytes(), wanted.as_bytes()).is_ok()
}

impl Door {
    /// Returns the caller, and for any credential but an API key the id of the sandbox that it is for.
    pub(super) async fn identify(
        &self,
        credential: Credential,
        head: &Parts,
        address: &Address,
    ) -> Result<(Caller, Option<String>)> {
        let (access, traffic) =
            (header(&head.headers, "x-access-token"), header(&head.headers, TRAFFIC_HEADER));
        let signature = query(&head.uri, "signature");
        let (caller, id) = match (credential, access, traffic, signature) {
            (Credential::ApiKey, ..) => return Ok((self.with_api_key(&head.headers)?, None)),
            (_, Some(token), ..) => self.with_sandbox_token(token, Right::Access, address)?,
            (Credential::EitherToken, _, Some(token), _) => {
                self.with_sandbox_token(token, Right::Traffic, address)?
            }
            (Credential::AccessTokenOrSignature, .., Some(signature)) => {
                self.with_signature(head, &signature, address).await?
            }
            _ => {
                return Err(refusal(
                    "the request has no `X-Access-Token`; use the one that create or connect returned",
                ));
            }
        };
        Ok((caller, Some(id)))
    }

    fn with_api_key(&self, headers: &HeaderMap) -> Result<Caller> {
        const REMEDY: &str = "set E2B_API_KEY to the one that `berth e2b env` prints";
        let key = header(headers, "x-api-key")
            .or_else(|| header(headers, "authorization")?.strip_prefix("Bearer "));
        let key = key.ok_or_else(|| refusal(&format!("the request has no API key; {REMEDY}")))?;
        // Some SDKs accept only keys of this form.
        let decoded =
            key.strip_prefix("e2b_").and_then(|digits| String::from_utf8(hex::decode(digits).ok()?).ok());
        let caller = self.service.authenticate(decoded.as_deref().unwrap_or(key), None, None);
        caller.map_err(|_| {
            refusal(&format!("the API key is not a token of this service, or has ended; {REMEDY}"))
        })
    }

    pub(super) fn with_sandbox_token(
        &self,
        token: &str,
        right: Right,
        address: &Address,
    ) -> Result<(Caller, String)> {
        let check = || {
            let mut parts = token.split('.');
            let (sandbox_id, caller) = (parts.next()?, self.service.caller_with_id(parts.next()?)?);
            let is_addressed = address.sandbox_id.as_ref().is_none_or(|addressed| addressed == sandbox_id);
            let is_signed = is_same(token, &sandbox_token(&self.service, &caller, sandbox_id, right));
            (is_addressed && is_signed).then(|| (caller, sandbox_id.into()))
        };
        check().ok_or_else(|| {
            refusal("the token is not this sandbox's, or its API key has ended; connect again")
        })
    }

    async fn with_signature(
        &self,
        head: &Parts,
        signature: &str,
        address: &Address,
    ) -> Result<(Caller, String)> {
        let field = |name| query(&head.uri, name).unwrap_or_default();
        let operation = if head.method == Method::GET { "read" } else { "write" };
        let start = Sha256::new_with_prefix(format!("{}:{operation}:{}:", field("path"), field("username")));
        let expiry = query(&head.uri, "signature_expiration");
        let end = expiry.as_ref().map(|expiry| format!(":{expiry}")).unwrap_or_default();
        // A client may have left the signature's plus signs as they are, which a query reads as spaces.
        let signature = signature.replace(' ', "+");
        let signer = |(sandbox_id, token_ids): (String, String)| {
            let mut callers = token_ids.split(',').filter_map(|id| self.service.caller_with_id(id));
            let has_signed = |caller: &Caller| {
                let token = sandbox_token(&self.service, caller, &sandbox_id, Right::Access);
                let digest = start.clone().chain_update(token).chain_update(&end).finalize();
                is_same(&signature, &format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest)))
            };
            Some((callers.find(has_signed)?, sandbox_id))
        };
        let found = match &address.sandbox_id {
            Some(id) => self.service.labelled(TOKENS_LABEL, Some(id)).await?.into_iter().find_map(signer),
            // Under E2B_SANDBOX_URL, nothing but the signature says which sandbox is meant.
            None => {
                let _turn = self.signature_search.acquire().await;
                let began = Instant::now();
                let found = self.service.labelled(TOKENS_LABEL, None).await?.into_iter().find_map(signer);
                if found.is_none() {
                    tokio::time::sleep(began.elapsed() * 4).await;
                }
                found
            }
        };
        let found = found.ok_or_else(|| refusal("invalid signature; ask the sandbox for a new URL"))?;
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        if expiry.is_some_and(|expiry| !expiry.parse::<u64>().is_ok_and(|expiry| expiry >= now)) {
            return Err(refusal("signature is already expired"));
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "0123456789abcdef0123456789abcdef";

    #[test]
    fn only_a_port_and_an_id_make_a_sandboxs_host_name() {
        let port = |host: &str| Address::of_host(host).map(|address| address.other_port());
        assert_eq!(port(&format!("8000-{ID}.localhost:7420")), Some(Some(8000)));
        assert_eq!(port(&format!("49983-{ID}.example.net")), Some(None));
        for host in
            ["10-0-0-1.example.net", "api.example.net", &format!("70000-{ID}.net"), &format!("80-{ID}")]
        {
            assert_eq!(port(host), None, "{host}");
        }
    }

    #[test]
    fn the_domain_follows_the_name_that_was_used() {
        let cases =
            [("127.0.0.1:7420", "localhost:7420"), ("127.0.0.10:1", "127.0.0.10:1"), ("api.a.net", "a.net")];
        for (host, domain) in cases {
            assert_eq!(domain_for(host), domain);
        }
    }

    #[test]
    fn fuzz_an_address_and_its_route() {
        berth_fuzz::run(2000, |rng| {
            let host = rng.mutate_text(&format!("8000-{ID}.localhost:7420"), &["-", ".", "65536", "é"]);
            let path = rng.mutate_text("/sandboxes/a%20b/pause", &["/", "%", "%ff", "{id}", "*"]);
            if let Some((_, parameter)) = super::super::routes::find(&Method::POST, &path) {
                assert!(parameter.len() <= 3 * path.len());
            }
            let address = Address::of_host(&host);
            address.iter().for_each(|address| {
                assert!(host.to_ascii_lowercase().contains(address.sandbox_id.as_ref().unwrap()))
            });
            address.is_some()
        });
    }
}
