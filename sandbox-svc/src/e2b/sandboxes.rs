//! The control plane's routes that make, pause, resume and end sandboxes.
//!
//! E2B's timeout becomes two things: a keep-awake request, since such a sandbox is never idle, and a lifetime.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use berth_proto::v1::*;
use http::StatusCode;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{
    Result,
    access::{Right, domain_for, host_of, sandbox_token},
    exchange::{Exchange, Reply, json_reply, no_content},
    network::{self, Network},
    routes::{VOLUMES, unsupported},
    settings::{Found, SETTINGS_LABEL, Settings, TOKENS_LABEL, find, not_found},
    snapshots,
};
use crate::{
    RequestBody,
    config::DEFAULT_TEMPLATE,
    domain::{CallError, validate},
    new_id,
    service::Call,
};

/// This version has everything that Berth offers, and the SDKs themselves refuse what later ones added.
pub(super) const ENVD_VERSION: &str = "0.5.7";
const DEFAULT_TEMPLATES: [&str; 3] = ["base", "code-interpreter-v1", "code-interpreter"];
const DEFAULT_TIMEOUT: u64 = 300;
const LONGEST_TIMEOUT: u64 = 24 * 3600;
const MOST_FORKS: usize = 20;
const TOKENS_REMEMBERED: usize = 12;

/// Begins a call to the service.
type Calls<'a> = &'a (dyn Fn() -> Call + Sync);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Create {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u64>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    auto_pause: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    network: Option<Network>,
    volume_mounts: Option<Vec<IgnoredAny>>,
    iam: Option<IgnoredAny>,
    mcp: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: Option<bool>,
}

/// The fields of the routes that change a sandbox.
#[derive(Deserialize)]
struct Change {
    timeout: Option<u64>,
    memory: Option<bool>,
    count: Option<usize>,
    #[serde(rename = "pausedRetentionSeconds")]
    retention: Option<u32>,
}

pub(super) async fn create(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let request: Create = exchange.json(body).await?;
    refuse_other_features(&request)?;
    let timeout = checked(request.timeout.unwrap_or(DEFAULT_TIMEOUT))?;
    let (template, snapshot_id) = resolve_template(&exchange, &request.template).await?;
    let network = request.network.unwrap_or_default();
    let settings = Settings {
        template: format!("{:.64}", request.template),
        timeout,
        auto_pause: request.auto_pause == Some(true),
        auto_resume: request.auto_resume.is_some_and(|resume| resume.enabled == Some(true)),
        public: network.allow_public_traffic,
        retention: request.paused_retention_seconds.map(Into::into),
    };
    let mut labels = request.metadata.unwrap_or_default();
    if labels.keys().any(|name| name.starts_with(SETTINGS_LABEL)) {
        return Err(validate::invalid(format!(
            "names that start with {SETTINGS_LABEL:?} are Berth's; use another in `metadata`"
        )));
    }
    labels.insert(SETTINGS_LABEL.into(), json!(settings).to_string());
    labels.insert(TOKENS_LABEL.into(), exchange.caller.grant.token().id.clone());
    let acquire = AcquireRequest {
        key: new_key(&request_id(&exchange), 0),
        allow: network::allow_list(&exchange, &template, network, request.allow_internet_access)?,
        template,
        snapshot_id,
        labels,
        env: request.env_vars.unwrap_or_default(),
        limits: Some(Limits {
            memory_bytes: u64::from(request.memory_mb.unwrap_or(0)) << 20,
            cpus: request.cpu_count.unwrap_or(0).into(),
            ..Limits::default()
        }),
        // If the steps below never happen, the sandbox still goes at its timeout.
        lifetime: seconds(timeout),
        e2b_user: true,
        ..Default::default()
    };
    let made = exchange.call().acquire_sandbox(acquire).await?.sandbox;
    let found = Found { sandbox: made.unwrap_or_default(), settings };
    if let Err(refusal) = finish_new(&exchange, &found, timeout).await {
        let _ = exchange.call().destroy_sandbox(DestroyRequest { sandbox: found.reference() }).await;
        return Err(refusal);
    }
    Ok(json_reply(StatusCode::CREATED, &handle(&exchange, &found)))
}

/// Takes the steps without which a new sandbox is not handed out.
async fn finish_new(exchange: &Exchange, found: &Found, timeout: u64) -> Result<()> {
    if found.settings.public == Some(true) {
        exchange.call().record_public_ports(&found.sandbox)?;
    }
    schedule(&|| exchange.call(), found, timeout).await
}

fn refuse_other_features(request: &Create) -> Result<()> {
    if request.volume_mounts.as_ref().is_some_and(|mounts| !mounts.is_empty()) {
        Err(unsupported(VOLUMES))
    } else if request.iam.is_some() {
        Err(unsupported("Berth has no `iam`; give the sandbox a credential with `berth secret set`"))
    } else if request.mcp.is_some() {
        Err(unsupported("Berth has no MCP gateway; start the server with a command, or use `berth mcp`"))
    } else {
        Ok(())
    }
}

/// Returns the template of Berth's that a name stands for, and the id of its snapshot if it names one.
async fn resolve_template(exchange: &Exchange, name: &str) -> Result<(String, String)> {
    let Err(unknown) = exchange.service.allowed_hosts(name) else { return Ok((name.into(), String::new())) };
    if DEFAULT_TEMPLATES.contains(&name) {
        return Ok((DEFAULT_TEMPLATE.into(), String::new()));
    }
    let snapshot = snapshots::find(exchange, name).await?.ok_or(unknown)?;
    Ok((snapshot.template, snapshot.id))
}

/// A request that the SDK repeats has the same id, and so finds what its first attempt made.
pub(super) fn request_id(exchange: &Exchange) -> String {
    let of_key =
        |key| format!("{:.32}", hex::encode(Sha256::digest(format!("{} {key}", exchange.head.uri.path()))));
    exchange.header("idempotency-key").map_or_else(new_id, of_key)
}

fn new_key(request_id: &str, index: usize) -> String {
    format!("e2b-{:.20}", hex::encode(Sha256::digest(format!("{request_id} {index}"))))
}

fn checked(timeout: u64) -> Result<u64> {
    if timeout > LONGEST_TIMEOUT {
        return Err(validate::invalid(
            "Timeout cannot be greater than 24 hours; set it again before it passes",
        ));
    }
    Ok(timeout.max(1))
}

fn seconds(count: u64) -> Option<prost_types::Duration> {
    Duration::from_secs(count).try_into().ok()
}

/// Wakes the sandbox, and has it killed or paused `timeout` seconds from now.
async fn schedule(call: Calls<'_>, found: &Found, timeout: u64) -> Result<()> {
    let Settings { auto_pause, retention, .. } = found.settings;
    let awake =
        KeepAwakeRequest { sandbox: found.reference(), duration: seconds(timeout), then_pause: auto_pause };
    call().keep_awake(awake).await?;
    let lifetime = if auto_pause { retention.map(|retention| timeout + retention) } else { Some(timeout) };
    let renew = RenewRequest { sandbox: found.reference(), lifetime: lifetime.and_then(seconds) };
    call().renew_sandbox(renew).await.map(drop)
}

/// Fails for a paused sandbox, unless it resumes by itself.
pub(super) async fn resume_for_traffic(call: Calls<'_>, found: &Found) -> Result<()> {
    match (found.is_paused(), found.settings.auto_resume) {
        (false, _) => Ok(()),
        (true, true) => schedule(call, found, found.settings.timeout.max(DEFAULT_TIMEOUT)).await,
        (true, false) => Err(not_found(&found.sandbox.id)),
    }
}

fn handle(exchange: &Exchange, found: &Found) -> Value {
    let token = |right| sandbox_token(&exchange.service, &exchange.caller, &found.sandbox.id, right);
    json!({
        "templateID": found.settings.template,
        "sandboxID": found.sandbox.id,
        "clientID": "berth",
        "envdVersion": ENVD_VERSION,
        // Without a domain, an older SDK would send the user's code to E2B's own service.
        "domain": domain_for(host_of(&exchange.head.uri, &exchange.head.headers)),
        "envdAccessToken": token(Right::Access),
        "trafficAccessToken": token(Right::Traffic),
    })
}

pub(super) async fn connect(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let request: Change = exchange.json(body).await?;
    let timeout = checked(request.timeout.unwrap_or(DEFAULT_TIMEOUT))?;
    let found = find(exchange.call(), &exchange.parameter).await?;
    if found.is_paused() && request.memory == Some(false) {
        exchange.call().stop_sandbox(StopRequest { sandbox: found.reference() }).await?;
    }
    let ends_at = found.sandbox.awake_until.and_then(|time| SystemTime::try_from(time).ok());
    if found.is_paused() || ends_at.is_none_or(|end| end < SystemTime::now() + Duration::from_secs(timeout)) {
        schedule(&|| exchange.call(), &found, timeout).await?;
    }
    remember_token(&exchange, &found).await?;
    let status = if found.is_paused() { StatusCode::CREATED } else { StatusCode::OK };
    Ok(json_reply(status, &handle(&exchange, &found)))
}

async fn remember_token(exchange: &Exchange, found: &Found) -> Result<()> {
    let own = exchange.caller.grant.token().id.clone();
    let known: Vec<&str> =
        found.sandbox.labels.get(TOKENS_LABEL).iter().flat_map(|ids| ids.split(',')).collect();
    if known.contains(&own.as_str()) {
        return Ok(());
    }
    let latest: Vec<&str> = [own.as_str()].into_iter().chain(known).take(TOKENS_REMEMBERED).collect();
    let labels = [(TOKENS_LABEL.into(), latest.join(","))].into();
    let request = SetLabelsRequest { sandbox: found.reference(), labels, remove: Vec::new() };
    exchange.call().set_labels(request).await.map(drop)
}

pub(super) async fn set_timeout(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let request: Change = exchange.json(body).await?;
    let timeout = checked(request.timeout.ok_or_else(|| validate::invalid("give a `timeout`, in seconds"))?)?;
    let found = find(exchange.call(), &exchange.parameter).await?;
    if found.is_paused() {
        return Err(not_found(&found.sandbox.id));
    }
    schedule(&|| exchange.call(), &found, timeout).await?;
    no_content()
}

pub(super) async fn set_retention(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let request: Change = exchange.json(body).await?;
    let found = find(exchange.call(), &exchange.parameter).await?;
    let retention = request.retention.map(|seconds| u64::from(seconds.max(1)));
    let settings = Settings { retention, ..found.settings.clone() };
    let labels = [(SETTINGS_LABEL.into(), json!(settings).to_string())].into();
    exchange
        .call()
        .set_labels(SetLabelsRequest { sandbox: found.reference(), labels, remove: Vec::new() })
        .await?;
    // Any other sandbox keeps its lifetime, which is its timeout.
    if found.is_paused() || settings.auto_pause {
        let pauses_at = found.sandbox.awake_until.and_then(|time| SystemTime::try_from(time).ok());
        let runs_for =
            pauses_at.filter(|_| !found.is_paused()).and_then(|at| at.duration_since(SystemTime::now()).ok());
        let lifetime =
            retention.and_then(|retention| seconds(retention + runs_for.unwrap_or_default().as_secs()));
        exchange.call().renew_sandbox(RenewRequest { sandbox: found.reference(), lifetime }).await?;
    }
    no_content()
}

pub(super) async fn pause(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let request: Change = exchange.json(body).await?;
    let found = find(exchange.call(), &exchange.parameter).await?;
    if found.is_paused() {
        return Err(CallError::new(Reason::SandboxExists, "the sandbox is paused already"));
    }
    // The lifetime changes first, so that no failure leaves a paused sandbox to be destroyed at its old timeout.
    let lifetime = found.settings.retention.and_then(|retention| seconds(retention.max(1)));
    exchange.call().renew_sandbox(RenewRequest { sandbox: found.reference(), lifetime }).await?;
    let end_processes = request.memory == Some(false);
    exchange.call().pause_sandbox(PauseRequest { sandbox: found.reference(), end_processes }).await?;
    no_content()
}

pub(super) async fn kill(exchange: Exchange, _: RequestBody) -> Result<Reply> {
    let found = find(exchange.call(), &exchange.parameter).await?;
    exchange.call().destroy_sandbox(DestroyRequest { sandbox: found.reference() }).await?;
    no_content()
}

pub(super) async fn fork(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let request: Change = exchange.json(body).await?;
    let timeout = checked(request.timeout.unwrap_or(DEFAULT_TIMEOUT))?;
    let count = request.count.unwrap_or(1);
    if !(1..=MOST_FORKS).contains(&count) {
        return Err(validate::invalid(format!("`count` must be from 1 to {MOST_FORKS}")));
    }
    let original = find(exchange.call(), &exchange.parameter).await?;
    remember_token(&exchange, &original).await?;
    // A copy has no lifetime until it is scheduled, so the work goes on even if the caller hangs up.
    let forking = tokio::spawn(async move {
        let request_id = request_id(&exchange);
        let further_keys = (1..count).map(|index| new_key(&request_id, index)).collect();
        let fork = ForkRequest {
            sandbox: original.reference(),
            new_key: new_key(&request_id, 0),
            further_keys,
            request_id,
        };
        let forked = exchange.call().fork_sandbox(fork).await?;
        let mut results = Vec::new();
        for sandbox in forked.sandbox.into_iter().chain(forked.further_sandboxes) {
            let copy = Found { sandbox, settings: original.settings.clone() };
            results.push(match finish_new(&exchange, &copy, timeout).await {
                Ok(()) => json!({"sandbox": handle(&exchange, &copy)}),
                Err(refusal) => {
                    let _ =
                        exchange.call().destroy_sandbox(DestroyRequest { sandbox: copy.reference() }).await;
                    json!({"error": {"code": 400, "message": refusal.message()}})
                }
            });
        }
        Ok(json_reply(StatusCode::CREATED, &json!(results)))
    });
    forking.await.unwrap_or_else(|_| Err(CallError::shutting_down()))
}
