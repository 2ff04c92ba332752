//! Signs people in. The token stays on the server, and the browser gets two random values that together
//! identify its session.
//!
//! The first is an HttpOnly cookie. The page keeps the second, the proof, and sends it as a header, which
//! no other site can do. Cookies ignore ports, so a sandbox's server on a forwarded port receives the
//! cookie. That is why even reading needs the proof, and why the proof is given out only at sign-in.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use axum::{
    Json,
    body::Bytes,
    extract::{FromRequestParts, State},
    http::{
        HeaderMap,
        header::{COOKIE, ORIGIN, SET_COOKIE},
        request::Parts,
    },
    response::IntoResponse,
};
use berth_client::Client;
use berth_proto::v1::Reason;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use crate::{Console, failure::Failure};

const COOKIE_NAME: &str = "berth_session";
const PROOF_HEADER: &str = "x-berth-proof";
const LIFETIME: Duration = Duration::from_hours(12);
/// Each token may have this many sessions. Opening one more ends its oldest.
const MAX_SESSIONS: usize = 32;

type Key = [u8; 32];

#[derive(Default)]
pub(crate) struct Sessions(Mutex<HashMap<Key, Stored>>);

struct Stored {
    token: String,
    token_id: String,
    expires_at: Instant,
    ended: CancellationToken,
}

impl Stored {
    fn is_live(&self) -> bool {
        Instant::now() < self.expires_at
    }
}

impl Drop for Stored {
    fn drop(&mut self) {
        self.ended.cancel();
    }
}

impl Sessions {
    fn lock(&self) -> MutexGuard<'_, HashMap<Key, Stored>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn open(&self, key: Key, token: String, token_id: String, lifetime: Duration) {
        let mut sessions = self.lock();
        sessions.retain(|_, each| each.is_live());
        let own = || sessions.iter().filter(|(_, each)| each.token_id == token_id);
        let oldest = own().min_by_key(|(_, each)| each.expires_at).map(|(key, _)| *key);
        if let Some(oldest) = oldest.filter(|_| own().count() >= MAX_SESSIONS) {
            sessions.remove(&oldest);
        }
        let stored = Stored {
            token,
            token_id,
            expires_at: Instant::now() + lifetime,
            ended: CancellationToken::new(),
        };
        // Streams that are still open when the session expires must end too.
        let expiry = stored.ended.clone().drop_guard();
        tokio::spawn(stored.ended.clone().run_until_cancelled_owned(async move {
            tokio::time::sleep(lifetime).await;
            drop(expiry);
        }));
        sessions.insert(key, stored);
    }
}

/// A request's session, as clients with its token.
pub(crate) struct Session {
    pub(crate) sandboxes: Client,
    pub(crate) agents: Client,
    pub(crate) ended: CancellationToken,
    key: Key,
}

impl FromRequestParts<Arc<Console>> for Session {
    type Rejection = Failure;

    async fn from_request_parts(request: &mut Parts, console: &Arc<Console>) -> Result<Self, Failure> {
        let headers = &request.headers;
        let sessions = console.sessions.lock();
        check_site(headers)?;
        let cookies = headers.get_all(COOKIE).iter().filter_map(|value| value.to_str().ok());
        let cookies = cookies.flat_map(|line| line.split(';')).filter_map(|pair| pair.trim().split_once('='));
        let proof = text(headers, PROOF_HEADER).unwrap_or_default();
        let found = cookies.filter(|(name, _)| *name == COOKIE_NAME).find_map(|(_, cookie)| {
            sessions.get_key_value(&key(cookie, proof)).filter(|(_, stored)| stored.is_live())
        });
        let (key, stored) = found.ok_or_else(|| Failure::new(Reason::Unauthenticated, "sign in first"))?;
        // The services let only an admin act in another tenant.
        let client = |base: &Client| {
            let client = base.with_token(&stored.token)?;
            text(headers, "x-berth-tenant").map_or(Ok(client.clone()), |tenant| client.in_tenant(tenant))
        };
        let sandboxes = client(&console.sandboxes)?;
        let agents = client(&console.agents)?;
        Ok(Self { sandboxes, agents, ended: stored.ended.clone(), key: *key })
    }
}

pub(crate) async fn sign_in(
    State(console): State<Arc<Console>>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<impl IntoResponse, Failure> {
    check_site(&headers)?;
    if !headers.contains_key(PROOF_HEADER) {
        return Err(Failure::new(Reason::Forbidden, "sign in from the console's own page"));
    }
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    let token = body["token"].as_str().unwrap_or_default().trim();
    let client = console.sandboxes.with_token(token);
    let client = client.map_err(|error| Failure::new(Reason::Unauthenticated, error.to_string()))?;
    let token_id = client.who_am_i().await?.id;

    let cookie = uuid::Uuid::new_v4().simple().to_string();
    let proof = uuid::Uuid::new_v4().simple().to_string();
    console.sessions.open(key(&cookie, &proof), token.into(), token_id, LIFETIME);
    let secure = if text(&headers, ORIGIN.as_str()).is_some_and(|origin| origin.starts_with("https:")) {
        "; Secure"
    } else {
        ""
    };
    let cookie = format!("{COOKIE_NAME}={cookie}; HttpOnly; SameSite=Strict; Path=/{secure}");
    Ok(([(SET_COOKIE, cookie)], Json(json!({"proof": proof}))))
}

pub(crate) async fn sign_out(State(console): State<Arc<Console>>, session: Session) -> impl IntoResponse {
    console.sessions.lock().remove(&session.key);
    ([(SET_COOKIE, format!("{COOKIE_NAME}=; Max-Age=0; Path=/"))], Json(json!({})))
}

/// Returns the session's key. It is a hash, so that the time a lookup takes reveals nothing of either value.
fn key(cookie: &str, proof: &str) -> Key {
    Sha256::digest(json!([cookie, proof]).to_string()).into()
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().filter(|value| !value.is_empty())
}

fn check_site(headers: &HeaderMap) -> Result<(), Failure> {
    match text(headers, "sec-fetch-site") {
        None | Some("same-origin") => Ok(()),
        Some(_) => Err(Failure::new(Reason::Forbidden, "only the console's own pages may ask this")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_session_and_its_streams_end_with_its_lifetime() {
        let sessions = Sessions::default();
        let open = |number, lifetime| sessions.open([number; 32], String::new(), "id".into(), lifetime);
        open(1, LIFETIME);
        open(2, Duration::from_millis(1));
        let ended = sessions.lock()[&[2; 32]].ended.clone();
        tokio::time::timeout(Duration::from_secs(60), ended.cancelled()).await.unwrap();
        assert_eq!([1, 2].map(|number| sessions.lock()[&[number; 32]].is_live()), [true, false]);
        open(3, LIFETIME);
        assert_eq!(sessions.lock().len(), 2);
    }
}
