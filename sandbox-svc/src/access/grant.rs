//! A token that is in use. Open calls can wait on it, in order to stop when it expires or is revoked.

use std::time::SystemTime;

use berth_proto::v1::Reason;
use tokio::sync::watch;

use crate::{clock::sleep_until, domain::CallError, store::Token};

pub(crate) struct Grant(watch::Sender<Token>);

impl Grant {
    pub(super) fn new(token: Token) -> Self {
        Self(watch::Sender::new(token))
    }

    pub(crate) fn token(&self) -> watch::Ref<'_, Token> {
        self.0.borrow()
    }

    /// Whether `stored` is this same token, which may have another expiry or have been revoked.
    pub(super) fn is_for(&self, stored: &Token) -> bool {
        let own = self.token();
        (&own.hash, &own.tenant) == (&stored.hash, &stored.tenant)
    }

    /// Makes the token expire at `at`, unless it expires earlier. A token's life is never extended.
    pub(super) fn end_at(&self, at: SystemTime, revoked: bool) {
        self.0.send_modify(|token| {
            token.expires_at = Some(token.expires_at.map_or(at, |old| old.min(at)));
            token.revoked |= revoked;
        });
    }

    pub(crate) fn check(&self) -> Result<(), CallError> {
        let token = self.token();
        let ending = match token.expires_at {
            _ if token.revoked => "been revoked",
            Some(end) if end <= SystemTime::now() => "expired",
            _ => return Ok(()),
        };
        let remedy = if token.created_by.is_empty() {
            "to get a new one, delete the `token` file in the service's data folder and restart the service"
        } else {
            "ask for a new one, which `berth token create` makes"
        };
        Err(CallError::new(Reason::Unauthenticated, format!("token {} has {ending}; {remedy}", token.id)))
    }

    /// Resolves when the token stops being accepted.
    pub(crate) async fn ended(&self) -> CallError {
        let mut changes = self.0.subscribe();
        loop {
            if let Err(error) = self.check() {
                return error;
            }
            let end = self.token().expires_at;
            tokio::select! {
                _ = changes.changed() => {}
                () = sleep_until(end) => {}
            }
        }
    }
}
