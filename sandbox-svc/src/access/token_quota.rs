//! The limit on a tenant's tokens, all of which are held in memory.

use berth_proto::v1::Reason;

use super::{Access, INITIAL_TOKEN};
use crate::{domain::CallError, lock, replicas::Message, store::Token};

/// After a quota is lowered, one call forgets no more than this many.
const MOST_FORGOTTEN: u64 = 100;

impl Access {
    /// An ended token is kept only to be listed, so the one that ended first makes way for a new one. The
    /// caller holds the access lock.
    pub(super) async fn make_room_for(&self, token: &Token) -> Result<(), CallError> {
        let most = self.defaults.tokens;
        let (all, live) = self.store.count_tokens(&token.tenant).await?;
        if all < most || token.id == INITIAL_TOKEN {
            return Ok(());
        }
        if live >= most {
            let remedy = "revoke some, or make ones that expire";
            let message = format!("the tenant is at its quota of {most} tokens (`quota.tokens`); {remedy}");
            return Err(CallError::new(Reason::QuotaExceeded, message));
        }
        let excess = (all + 1 - most).min(MOST_FORGOTTEN);
        for id in self.store.forget_ended_tokens(&token.tenant, excess, INITIAL_TOKEN).await? {
            lock(&self.cache).remove(&id);
            self.replicas.tell(Message::Token { id }).await?;
        }
        Ok(())
    }
}
