//! Who is calling. It is decided from the headers, before any of the request's body is read.

use berth_proto::{error, v1::Reason};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tonic::{Request, Status, service::Interceptor};

const DEFAULT_TENANT: &str = "default";

#[derive(Clone, Debug)]
pub(crate) struct Caller {
    pub(crate) tenant: String,
}

#[derive(Clone)]
pub(crate) struct Authenticator {
    token_hash: [u8; 32],
}

impl Authenticator {
    pub(crate) fn new(token: &str) -> Self {
        Self { token_hash: Sha256::digest(token).into() }
    }
}

impl Interceptor for Authenticator {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let header = request.metadata().get("authorization").and_then(|value| value.to_str().ok());
        let token = header
            .and_then(|header| header.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let Some((_, token)) = token else {
            return Err(refusal("the call has no `authorization: Bearer TOKEN` metadata"));
        };
        if !bool::from(Sha256::digest(token.trim()).ct_eq(&self.token_hash)) {
            return Err(refusal("the service does not accept this token"));
        }
        request.extensions_mut().insert(Caller { tenant: DEFAULT_TENANT.into() });
        Ok(request)
    }
}

pub(super) fn refusal(cause: &str) -> Status {
    error(
        Reason::Unauthenticated,
        format!("{cause}; set BERTH_TOKEN to the content of the `token` file in the service's data folder"),
    )
}
