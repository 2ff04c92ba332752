//! The sessions of one MCP server: one for each user, started on demand and ended when idle.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{
    sync::OnceCell,
    time::{Instant, sleep},
};

use super::{McpServer, connection::Connection};
use crate::{User, shared::Handle};

const LONGEST_SWEEP_PAUSE: Duration = Duration::from_secs(30);

/// Whose calls a session serves.
#[derive(Clone, PartialEq)]
pub(super) enum Owner {
    /// The session has only listed the tools, and goes to the first caller.
    Nobody,
    Everyone,
    User(User),
    Thread(String),
    Conversation(String),
}

impl Owner {
    fn tenant(&self) -> Option<&str> {
        match self {
            Self::User(user) => Some(&user.tenant_id),
            _ => None,
        }
    }
}

pub(super) struct Pool {
    pub(super) server: McpServer,
    entries: Handle<Vec<Entry>>,
}

struct Entry {
    owner: Owner,
    session: Arc<Session>,
    calls: usize,
    used_at: Instant,
}

struct Session {
    id: String,
    /// It is filled outside the pool's lock, so that a slow start holds up no other user.
    connection: OnceCell<Connection>,
}

impl Entry {
    fn new(owner: Owner, connection: Option<Connection>) -> Self {
        let session =
            Session { id: uuid::Uuid::new_v4().to_string(), connection: OnceCell::new_with(connection) };
        Self { owner, session: Arc::new(session), calls: 0, used_at: Instant::now() }
    }

    /// Whether its server has gone away, or never started.
    fn is_dead(&self) -> bool {
        self.session.connection.get().map_or(self.calls == 0, Connection::is_closed)
    }

    /// A session that is in a call ends with that call.
    async fn close(self) {
        let connection = Arc::into_inner(self.session).and_then(|session| session.connection.into_inner());
        if let Some(connection) = connection {
            connection.close().await;
        }
    }
}

impl Pool {
    /// Makes a pool whose first session is `unused`, which must have served no call.
    pub(super) fn start(server: McpServer, unused: Connection) -> Arc<Self> {
        let owner = if server.is_shared { Owner::Everyone } else { Owner::Nobody };
        let pause = (server.idle_timeout / 4).min(LONGEST_SWEEP_PAUSE);
        let pool = Arc::new(Self { server, entries: Handle::new(vec![Entry::new(owner, Some(unused))]) });
        tokio::spawn(end_idle_sessions(Arc::downgrade(&pool), pause));
        pool
    }

    /// The owner's session, which is kept for as long as the lease is. The error is for the model.
    pub(super) async fn lease(&self, owner: Owner) -> Result<Lease, String> {
        let (lease, evicted) = self.reserve(owner)?;
        if let Some(evicted) = evicted {
            evicted.close().await;
        }
        Ok(lease)
    }

    /// Finds or adds the owner's session. It also returns the session that had to make room, if one did.
    fn reserve(&self, owner: Owner) -> Result<(Lease, Option<Entry>), String> {
        let mut entries = self.entries.lock();
        entries.retain(|entry| !entry.is_dead());
        let find = |owner: &Owner| entries.iter().position(|entry| entry.owner == *owner);
        let mut evicted = None;
        let index = match find(&owner).or_else(|| find(&Owner::Nobody)) {
            Some(index) => index,
            None => {
                evicted = self.to_evict(&entries, owner.tenant())?.map(|index| entries.swap_remove(index));
                entries.push(Entry::new(Owner::Nobody, None));
                entries.len() - 1
            }
        };
        let entry = &mut entries[index];
        entry.owner = owner;
        entry.calls += 1;
        Ok((Lease { entries: self.entries.clone(), session: entry.session.clone() }, evicted))
    }

    /// The session that must end before `tenant` gets another, if any must. It is the longest idle of the
    /// tenant that has the most, so that a tenant with many users does not push out the others.
    fn to_evict(&self, entries: &[Entry], tenant: Option<&str>) -> Result<Option<usize>, String> {
        let mut counts: HashMap<Option<&str>, usize> = HashMap::new();
        for entry in entries {
            *counts.entry(entry.owner.tenant()).or_default() += 1;
        }
        let own = counts.get(&tenant).copied().unwrap_or_default();
        let is_tenant_full = tenant.is_some() && own >= self.server.max_sessions_per_tenant;
        let (setting, limit) = if is_tenant_full {
            ("max_sessions_per_tenant", self.server.max_sessions_per_tenant)
        } else if entries.len() >= self.server.max_sessions {
            ("max_sessions", self.server.max_sessions)
        } else {
            return Ok(None);
        };
        let candidates = entries
            .iter()
            .enumerate()
            .filter(|(_, entry)| entry.calls == 0 && (!is_tenant_full || entry.owner.tenant() == tenant));
        match candidates.max_by_key(|(_, entry)| (counts[&entry.owner.tenant()], entry.used_at.elapsed())) {
            Some((index, _)) => Ok(Some(index)),
            None => Err(format!(
                "the tool's server is at its limit of {limit} sessions, all of them in a call, so this call \
                 was not made; try again later, or ask the operator to raise `{setting}`"
            )),
        }
    }

    async fn end(&self, is_over: impl Fn(&Entry) -> bool) {
        let ended: Vec<_> = self.entries.lock().extract_if(.., |entry| is_over(entry)).collect();
        join_all(ended.into_iter().map(Entry::close)).await;
    }
}

async fn end_idle_sessions(pool: Weak<Pool>, pause: Duration) {
    loop {
        sleep(pause).await;
        let Some(pool) = pool.upgrade().filter(|pool| !pool.server.is_shared) else { return };
        let limit = pool.server.idle_timeout;
        pool.end(|entry| entry.calls == 0 && entry.used_at.elapsed() >= limit).await;
    }
}

/// One call's hold on a session.
pub(super) struct Lease {
    entries: Handle<Vec<Entry>>,
    session: Arc<Session>,
}

impl Lease {
    pub(super) fn id(&self) -> &str {
        &self.session.id
    }

    pub(super) async fn connect(&self, server: &McpServer) -> Result<&Connection, String> {
        self.session
            .connection
            .get_or_try_init(|| Connection::open(server))
            .await
            .map_err(|failure| failure.cause)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut entries = self.entries.lock();
        if let Some(entry) = entries.iter_mut().find(|entry| Arc::ptr_eq(&entry.session, &self.session)) {
            entry.calls -= 1;
            entry.used_at = Instant::now();
        }
    }
}

/// Ends users' MCP sessions before they are idle, as when a user is erased.
///
/// It reaches every server that was called by a run with this in its [context](crate::Context::with).
/// Clones are the same value.
#[derive(Clone, Default)]
pub struct McpSessions(Handle<Vec<Weak<Pool>>>);

impl McpSessions {
    /// A value that has seen no call.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ends the sessions of the users for whom `is_chosen` is true. Their next calls get new ones.
    pub async fn end(&self, is_chosen: impl Fn(&User) -> bool) {
        let pools: Vec<_> = self.0.lock().iter().filter_map(Weak::upgrade).collect();
        for pool in pools {
            pool.end(|entry| matches!(&entry.owner, Owner::User(user) if is_chosen(user))).await;
        }
    }

    pub(super) fn add(&self, pool: &Arc<Pool>) {
        let mut pools = self.0.lock();
        let pool = Arc::downgrade(pool);
        if !pools.iter().any(|known| known.ptr_eq(&pool)) {
            pools.retain(|known| known.strong_count() > 0);
            pools.push(pool);
        }
    }
}

impl fmt::Debug for McpSessions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("McpSessions").finish_non_exhaustive()
    }
}
