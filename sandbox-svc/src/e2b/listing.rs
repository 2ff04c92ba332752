//! The control plane's routes that describe sandboxes.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant, SystemTime},
};

use berth_proto::v1::{GetSandboxUsageRequest, GetSandboxUsageResponse, ListRequest};
use http::HeaderValue;
use percent_encoding::percent_decode_str;
use prost_types::Timestamp;
use serde_json::{Value, json};

use super::{
    Result,
    exchange::{Exchange, Reply, ok, rfc3339},
    network::EVERYTHING,
    sandboxes::ENVD_VERSION,
    settings::{Found, find},
};
use crate::{RequestBody, domain::validate};

/// The use of the processor is measured over this long.
const SAMPLE_TIME: Duration = Duration::from_millis(200);
const LARGEST_PAGE: u64 = 100;

pub(super) fn page_size(exchange: &Exchange) -> Result<usize> {
    Ok(exchange.number("limit")?.unwrap_or(LARGEST_PAGE).clamp(1, LARGEST_PAGE) as usize)
}

pub(super) async fn page(
    exchange: &Exchange,
    items: Vec<Value>,
    next_token: Option<String>,
) -> Result<Reply> {
    let mut reply = exchange.large_reply(json!(items).to_string().into()).await?;
    if let Some(Ok(token)) = next_token.map(HeaderValue::try_from) {
        reply.headers_mut().insert("x-next-token", token);
    }
    Ok(reply)
}

fn state_of(found: &Found) -> &'static str {
    if found.is_paused() { "paused" } else { "running" }
}

fn detail(found: &Found) -> Value {
    let Found { sandbox, settings } = found;
    let limits = sandbox.limits.unwrap_or_default();
    let mut network = json!({"allowPublicTraffic": settings.public == Some(true)});
    if let Some(allow) = &sandbox.allow {
        network["allowOut"] = json!(allow.hosts);
        network["denyOut"] = json!([EVERYTHING]);
    }
    json!({
        "templateID": settings.template,
        "alias": settings.template,
        "sandboxID": sandbox.id,
        "clientID": "berth",
        "envdVersion": ENVD_VERSION,
        "startedAt": rfc3339(sandbox.created_at),
        "endAt": rfc3339(sandbox.awake_until.or(sandbox.expires_at).or(sandbox.created_at)),
        "cpuCount": limits.cpus.ceil() as u64,
        "memoryMB": limits.memory_bytes >> 20,
        "diskSizeMB": limits.disk_bytes >> 20,
        "state": state_of(found),
        "pausedRetentionSeconds": settings.retention,
        "expiresAt": rfc3339(sandbox.expires_at.filter(|_| found.is_paused())),
        "metadata": found.metadata(),
        "network": network,
        "lifecycle": {"onTimeout": if settings.auto_pause { "pause" } else { "kill" }, "autoResume": settings.auto_resume},
    })
}

pub(super) async fn get(exchange: Exchange, _: RequestBody) -> Result<Reply> {
    ok(&detail(&find(exchange.call(), &exchange.parameter).await?))
}

/// A sandbox's place in a listing, as text that sorts by the time of its creation.
fn position(found: &Found) -> String {
    let Timestamp { seconds, nanos } = found.sandbox.created_at.unwrap_or_default();
    format!("{seconds:012}{nanos:09}{}", found.sandbox.id)
}

pub(super) async fn list(exchange: Exchange, _: RequestBody) -> Result<Reply> {
    let (size, after) = (page_size(&exchange)?, exchange.query("nextToken"));
    let (states, template) = (exchange.query("state"), exchange.query("template"));
    let is_ascending = exchange.query("order").as_deref() == Some("asc");
    let not_a_time = |_| validate::invalid("`startedAfter` must be a time such as 2027-01-31T12:00:00Z");
    let since = exchange
        .query("startedAfter")
        .map(|text| text.parse::<Timestamp>())
        .transpose()
        .map_err(not_a_time)?;
    let instant = |time: Timestamp| (time.seconds, time.nanos);
    let is_wanted = |found: &Found| {
        let follows =
            |after: &String| if is_ascending { position(found) > *after } else { position(found) < *after };
        states.as_ref().is_none_or(|states| states.split(',').any(|state| state == state_of(found)))
            && template
                .as_ref()
                .is_none_or(|name| [&found.settings.template, &found.sandbox.template].contains(&name))
            && since.map(instant) <= found.sandbox.created_at.map(instant)
            && after.as_ref().is_none_or(follows)
    };

    let labels = metadata_filter(&exchange.query("metadata").unwrap_or_default());
    let mut request = ListRequest { labels, page_size: 1000, ..Default::default() };
    let mut first: Vec<Found> = Vec::new();
    // Berth lists sandboxes by key, so all are read, and only one page of them is kept.
    loop {
        let listed = exchange.call().list_sandboxes(request.clone()).await?;
        first.extend(listed.sandboxes.into_iter().filter_map(Found::of).filter(is_wanted));
        first.sort_by_cached_key(position);
        if !is_ascending {
            first.reverse();
        }
        first.truncate(size + 1);
        request.page_token = listed.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
    }
    let next_token = (first.len() > size).then(|| position(&first[size - 1]));
    page(&exchange, first.iter().take(size).map(detail).collect(), next_token).await
}

/// The SDKs encode each name and value, and then encode the pairs as a form.
fn metadata_filter(form: &str) -> BTreeMap<String, String> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    url::form_urlencoded::parse(form.as_bytes())
        .map(|(name, value)| (decode(&name), decode(&value)))
        .collect()
}

/// Berth keeps no history of a sandbox's usage, so this has one sample at most, which is taken now.
pub(super) async fn metrics(exchange: Exchange, _: RequestBody) -> Result<Reply> {
    let found = find(exchange.call(), &exchange.parameter).await?;
    let now = Timestamp::from(SystemTime::now());
    let (start, end) = (exchange.number("start")?.unwrap_or(0), exchange.number("end")?.unwrap_or(u64::MAX));
    // A caller who asks for the time up to now has read its own clock a moment ago.
    if found.is_paused() || !(start..=end.saturating_add(1)).contains(&(now.seconds as u64)) {
        return ok(&json!([]));
    }
    let read = || exchange.call().get_sandbox_usage(GetSandboxUsageRequest { sandbox: found.reference() });
    let cpu_seconds = |usage: &GetSandboxUsageResponse| {
        let time = usage.totals.and_then(|totals| Duration::try_from(totals.cpu_time?).ok());
        time.unwrap_or_default().as_secs_f64()
    };
    let before = read().await?;
    let began = Instant::now();
    tokio::time::sleep(SAMPLE_TIME).await;
    let usage = read().await?;
    let limits = found.sandbox.limits.unwrap_or_default();
    let share = (cpu_seconds(&usage) - cpu_seconds(&before)) / began.elapsed().as_secs_f64() / limits.cpus;
    ok(&json!([{
        "timestamp": rfc3339(Some(now)),
        "timestampUnix": now.seconds,
        "cpuCount": limits.cpus.ceil() as u64,
        "cpuUsedPct": (share * 100.0).clamp(0.0, 100.0),
        "memUsed": usage.memory_bytes,
        "memTotal": limits.memory_bytes,
        "memCache": 0,
        "diskUsed": usage.disk_bytes,
        "diskTotal": limits.disk_bytes,
    }]))
}
