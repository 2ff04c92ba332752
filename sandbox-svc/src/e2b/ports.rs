//! Passes requests for `PORT-ID.DOMAIN` on to that port of the sandbox.

use std::net::IpAddr;

use berth_proto::v1::Reason;
use http::{
    HeaderMap, HeaderValue, Method, Request, Version,
    header::{COOKIE, HOST},
};
use http_body_util::BodyExt;

use super::{
    Door, Result,
    access::{Address, Right, TRAFFIC_HEADER, host_of},
    exchange::{Reply, header},
    sandboxes::resume_for_traffic,
    settings::{self, TOKENS_LABEL, not_found},
};
use crate::{RequestBody, domain::CallError, transport::Connection};

impl Door {
    pub(super) async fn forward(
        &self,
        mut request: Request<RequestBody>,
        address: &Address,
        port: u16,
    ) -> Result<Reply> {
        let id =
            address.sandbox_id.as_deref().filter(|_| request.method() != Method::CONNECT).unwrap_or_default();
        let token = request.headers_mut().remove(TRAFFIC_HEADER);
        let caller = match &token {
            Some(token) => {
                self.with_sandbox_token(token.to_str().unwrap_or_default(), Right::Traffic, address)?.0
            }
            // A visitor gets in for only as long as one of the sandbox's API keys is valid.
            None => {
                let (_, token_ids) =
                    self.service.labelled(TOKENS_LABEL, Some(id)).await?.pop().unwrap_or_default();
                token_ids
                    .split(',')
                    .find_map(|id| self.service.caller_with_id(id))
                    .ok_or_else(|| not_found(id))?
            }
        };
        let connection = request.extensions().get::<std::sync::Arc<Connection>>().cloned();
        let peer = connection.as_ref().map(|connection| connection.peer);
        let call = || self.service.accept(caller.clone(), peer);
        let found = settings::find(call(), id).await?;
        let is_local = || {
            peer.is_some_and(|peer| {
                is_local(peer.ip(), host_of(request.uri(), request.headers()), request.headers())
            })
        };
        if token.is_none() && !found.settings.public.unwrap_or_else(is_local) {
            return Err(CallError::new(
                Reason::Unauthenticated,
                "this sandbox's ports need its `E2B-Traffic-Access-Token`, unless it is created with \
                 `allow_public_traffic` set to true",
            ));
        }
        connection.iter().for_each(|connection| connection.note_authenticated());
        resume_for_traffic(&call, &found).await?;

        let is_secure = self.is_secure || header(request.headers(), "x-forwarded-proto") == Some("https");
        let origin = format!(
            "{}://{}",
            if is_secure { "https" } else { "http" },
            host_of(request.uri(), request.headers())
        );
        as_http1(&mut request);
        let response = call().pass_to_port(found.reference(), port, request, &origin).await?;
        Ok(response.map(|body| body.map_err(Into::into).boxed_unsync()))
    }
}

/// Whether a visitor is on the service's own machine. A reverse proxy is there too, but it passes on a public host
/// name, or says whom it speaks for.
fn is_local(peer: IpAddr, host: &str, headers: &HeaderMap) -> bool {
    let name = host.split(':').next().unwrap_or_default();
    let is_forwarded =
        ["forwarded", "x-forwarded-for", "x-real-ip"].iter().any(|name| headers.contains_key(*name));
    peer.to_canonical().is_loopback() && name.ends_with(".localhost") && !is_forwarded
}

/// A server in a sandbox is spoken to in HTTP/1.1, which has one line for all cookies.
fn as_http1(request: &mut Request<RequestBody>) {
    if request.version() != Version::HTTP_2 {
        return;
    }
    *request.version_mut() = Version::HTTP_11;
    let headers = request.headers_mut();
    headers.remove(HOST);
    let cookies: Vec<&[u8]> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if let Some(Ok(joined)) = (cookies.len() > 1).then(|| HeaderValue::from_bytes(&cookies.join(&b"; "[..])))
    {
        headers.insert(COOKIE, joined);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_direct_visitor_from_this_machine_is_local() {
        let forwarded = HeaderMap::from_iter([("x-forwarded-for".parse().unwrap(), HeaderValue::from(1))]);
        let cases = [
            ("127.0.0.1", "80-a.localhost:7420", HeaderMap::new(), true),
            ("::ffff:127.0.0.1", "80-a.localhost", HeaderMap::new(), true),
            ("192.0.2.1", "80-a.localhost:7420", HeaderMap::new(), false),
            ("127.0.0.1", "80-a.berth.example.com", HeaderMap::new(), false),
            ("127.0.0.1", "127.0.0.1:7420", HeaderMap::new(), false),
            ("127.0.0.1", "80-a.localhost:7420", forwarded, false),
        ];
        for (peer, host, headers, wanted) in cases {
            assert_eq!(is_local(peer.parse().unwrap(), host, &headers), wanted, "{peer} {host}");
        }
    }
}
