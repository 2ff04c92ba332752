//! One accepted call: what its token allows, its audit record, and passing it on to a guest.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use berth_proto::{
    limits,
    v1::{Reason, Role, SandboxRef},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use prost::Message;
use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::task_tracker::TaskTrackerToken};

use super::{Service, slices::Sliced};
use crate::{
    access::{Grant, Tenant},
    audit::{OpenRecord, failure, mask},
    domain::{CallError, Owner, validate},
    lifecycle::{Lease, Purpose, Target},
    link::{GUEST_TIMEOUT, Link, Method, Replies, holding, within},
    lock,
    store::AuditEntry,
};

/// How often a request that is safe to repeat is sent to a guest whose link keeps being cut.
const ATTEMPTS: usize = 3;

/// An authenticated caller.
#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) grant: Arc<Grant>,
    /// The tenant that the caller acts in. Only for an admin can it differ from the token's.
    pub(crate) tenant: Arc<Tenant>,
}

/// A call that a front door has accepted. Its public methods are all that the service can do.
pub(crate) struct Call {
    pub(super) service: Arc<Service>,
    pub(super) grant: Arc<Grant>,
    pub(super) tenant: Arc<Tenant>,
    pub(super) peer: Option<SocketAddr>,
    /// A drain waits until this is dropped.
    pub(super) _open: TaskTrackerToken,
}

/// Returns an audit record's detail for a call that names `user`.
pub(super) fn with_user(detail: &str, user: &str) -> String {
    if user.is_empty() { detail.into() } else { format!("(as {user}) {detail}") }
}

impl Call {
    pub(super) fn role(&self) -> Role {
        self.grant.token().role
    }

    /// Returns the only key that the caller may reach, if its token is a key's token.
    pub(super) fn only_key(&self) -> Option<String> {
        (self.role() == Role::Key).then(|| self.grant.token().key.clone())
    }

    /// Fails unless the caller has at least this role. `operation` completes the sentence "this token may
    /// not".
    pub(super) fn require_role(&self, least_role: Role, operation: &str) -> Result<(), CallError> {
        match (self.role(), least_role) {
            (Role::Admin, _) | (Role::Tenant, Role::Tenant) => Ok(()),
            (_, Role::Admin) => Err(self.forbid("", operation, "an admin's")),
            _ => Err(self.forbid("", operation, "a tenant's")),
        }
    }

    /// Records a denied operation in the audit log, and returns the error that says whose token it needs.
    pub(super) fn forbid(&self, key: &str, operation: &str, whose: &str) -> CallError {
        let refusal =
            CallError::new(Reason::Forbidden, format!("this token may not {operation}; use {whose} token"));
        if let Ok(mut audit) = self.begin_audit("denied", key, "", operation) {
            audit.end(failure(&refusal), false);
        }
        refusal
    }

    /// Returns the owner for this key, if the caller may reach it. A refusal does not reveal whether the
    /// key has a sandbox.
    pub(super) fn owner(&self, key: String) -> Result<Owner, CallError> {
        validate::key(&key)?;
        if self.only_key().is_some_and(|own| own != key) {
            return Err(self.forbid(&key, "reach another key", "that key's or a tenant's"));
        }
        Ok(Owner { tenant: self.tenant.id.clone(), key })
    }

    /// Returns the key by which a listing is filtered. An empty one stands for every key, but a key's token
    /// gets only its own.
    pub(super) fn key_filter(&self, key: String) -> Result<String, CallError> {
        if key.is_empty() { Ok(self.only_key().unwrap_or_default()) } else { Ok(self.owner(key)?.key) }
    }

    pub(super) fn target(&self, reference: Option<SandboxRef>) -> Result<Target, CallError> {
        let SandboxRef { key, id } = reference.unwrap_or_default();
        Ok(Target { owner: self.owner(key)?, id: Some(id).filter(|id| !id.is_empty()) })
    }

    pub(super) fn audit_entry(&self, action: &str, key: &str, id: &str, detail: String) -> AuditEntry {
        AuditEntry {
            tenant: self.tenant.id.clone(),
            token: self.grant.token().id.clone(),
            peer: self.peer.map(|peer| peer.to_string()).unwrap_or_default(),
            action: action.into(),
            key: key.into(),
            id: id[..id.floor_char_boundary(limits::ID_BYTES)].into(),
            detail,
            ..AuditEntry::default()
        }
    }

    /// Begins an audit record. Call this before the operation, so that nothing is done without a record.
    pub(super) fn begin_audit(
        &self,
        action: &str,
        key: &str,
        id: &str,
        detail: &str,
    ) -> Result<OpenRecord, CallError> {
        let masked = mask(detail, std::iter::empty());
        self.service.audit.begin(self.audit_entry(action, key, id, masked))
    }

    /// Passes on a request that is safe to repeat, and repeats it if the link is cut.
    pub(super) async fn call_guest<Q, R>(
        &self,
        target: &Target,
        purpose: Purpose,
        method: Method,
        time_limit: Duration,
        request: Q,
    ) -> Result<R, CallError>
    where
        Q: Message + Clone + 'static,
        R: Message + Default + 'static,
    {
        let lease = self.service.sandboxes.lease(target, purpose).await?;
        let (reply, _) = self.call_leased_guest(lease, method, time_limit, request).await?;
        Ok(reply)
    }

    /// Does what [`Self::call_guest`] does, with a lease that the caller has taken. It also says whether
    /// the reply is to the first attempt.
    pub(super) async fn call_leased_guest<Q, R>(
        &self,
        lease: Lease,
        method: Method,
        time_limit: Duration,
        request: Q,
    ) -> Result<(R, bool), CallError>
    where
        Q: Message + Clone + 'static,
        R: Message + Default + 'static,
    {
        let attempt = |link: Link, is_first| {
            let request = request.clone();
            async move {
                let reply = within(time_limit, link.unary(method, request)).await?;
                Ok((reply, is_first))
            }
        };
        let (_lease, answer) = self.repeat(lease, attempt).await?;
        Ok(answer)
    }

    /// Passes on a request for a stream. If the link is cut midway, the client must resume the stream,
    /// since only it knows what has arrived.
    pub(super) async fn stream_from_guest<Q, R>(
        self,
        target: &Target,
        purpose: Purpose,
        method: Method,
        time_limit: Duration,
        request: Q,
    ) -> Result<Replies<R>, CallError>
    where
        Q: Message + Clone + 'static,
        R: Message + Default + 'static,
    {
        let attempt = |link: Link, _| {
            let request = request.clone();
            async move { link.replies(method, request, time_limit).await }
        };
        let lease = self.service.sandboxes.lease(target, purpose).await?;
        let (lease, replies) = self.repeat(lease, attempt).await?;
        Ok(self.stream(holding(lease, replies)))
    }

    /// Keeps the call open for as long as `replies` is read. A stream whose reader has stalled is never
    /// polled, so it would not notice that its token has ended. A separate task therefore waits for that,
    /// and drops the stream and all that it holds.
    pub(super) fn stream<R: 'static>(self, replies: Replies<R>) -> Replies<R> {
        let shared = Arc::new(Mutex::new(replies));
        let replies = Arc::downgrade(&shared);
        let dropped = CancellationToken::new();
        let guard = dropped.clone().drop_guard();
        tokio::spawn(dropped.run_until_cancelled_owned(async move {
            let refusal = self.grant.ended().await;
            if let Some(replies) = replies.upgrade() {
                *lock(&replies) = stream::once(async { Err(refusal) }).boxed();
            }
            drop(self);
        }));
        holding(guard, stream::poll_fn(move |context| lock(&shared).poll_next_unpin(context)).boxed())
    }

    /// Passes on a client's stream, whose `first` message has been read. Any failure resets the
    /// guest's stream, which then changes nothing.
    pub(super) async fn upload_to_guest<Q, R>(
        &self,
        target: &Target,
        method: Method,
        first: Q,
        rest: Replies<Q>,
    ) -> Result<R, CallError>
    where
        Q: Message + Sliced + 'static,
        R: Message + Default + 'static,
    {
        let lease = self.service.sandboxes.lease(target, Purpose::Work).await?;
        self.service.sandboxes.check_room_for_writes(lease.record())?;
        let rest = rest
            .map(validate::piece)
            .map_ok(|message| stream::iter(message.sliced().into_iter().map(Ok::<Q, CallError>)));
        let messages = stream::iter([Ok(first)]).chain(rest.try_flatten().boxed());
        lease.link().feed(method, messages, GUEST_TIMEOUT).await
    }

    /// Runs `attempt`, and runs it again on a new lease if the link is cut. The flag is true for the first
    /// attempt.
    async fn repeat<T, F>(
        &self,
        mut lease: Lease,
        attempt: impl Fn(Link, bool) -> F,
    ) -> Result<(Lease, T), CallError>
    where
        F: Future<Output = Result<T, CallError>>,
    {
        let mut attempts = 1;
        loop {
            match attempt(lease.link().clone(), attempts == 1).await {
                Err(error) if attempts < ATTEMPTS && error.reason() == Reason::Unavailable => {
                    // The call can fail a moment before the link knows that it is closed.
                    let _ = timeout(Duration::from_millis(100), lease.link().closed()).await;
                    let target = Target::exactly(lease.record());
                    let again = self.service.sandboxes.lease(&target, lease.purpose()).await;
                    // A refusal would tell the caller that nothing ran, though the cut attempt may have.
                    lease = again.map_err(|refusal| if refusal.may_have_run() { refusal } else { error })?;
                    attempts += 1;
                }
                result => return result.map(|reply| (lease, reply)),
            }
        }
    }
}

/// Runs `change` to its end even if the caller hangs up.
pub(super) async fn run_to_completion<T: Send + 'static>(
    audit: OpenRecord,
    change: impl Future<Output = Result<T, CallError>> + Send + 'static,
) -> Result<T, CallError> {
    let task = tokio::spawn(async { audit.end_with(change.await) });
    task.await.unwrap_or_else(|_| Err(CallError::shutting_down()))
}
