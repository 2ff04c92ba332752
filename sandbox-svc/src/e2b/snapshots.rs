//! The control plane's routes for snapshots, which E2B treats as templates.

use berth_proto::v1::{CreateSnapshotRequest, DeleteSnapshotRequest, ListSnapshotsRequest, Reason, Snapshot};
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Result,
    exchange::{Exchange, Reply, json_reply, no_content},
    listing::{page, page_size},
    sandboxes::request_id,
    settings,
};
use crate::{
    RequestBody,
    domain::{CallError, validate},
};

const NAME_BYTES: usize = 128;

/// A snapshot that was made through this front door. Its name in Berth is `e2b/SANDBOX_ID/TEMPLATE/NAME`.
pub(super) struct Saved {
    pub(super) id: String,
    sandbox_id: String,
    pub(super) template: String,
    name: String,
}

impl Saved {
    fn of(snapshot: Snapshot) -> Option<Self> {
        let mut parts = snapshot.name.strip_prefix("e2b/")?.splitn(3, '/').map(String::from);
        Some(Self {
            sandbox_id: parts.next()?,
            template: parts.next()?,
            name: parts.next()?,
            id: snapshot.id,
        })
    }

    /// E2B gives a name with no tag the tag `default`.
    fn is_called(&self, wanted: &str) -> bool {
        let untagged = |name| str::trim_end_matches(name, ":default");
        untagged(wanted) == self.id || (!self.name.is_empty() && untagged(wanted) == untagged(&self.name))
    }

    fn describe(&self) -> Value {
        json!({"snapshotID": self.id, "names": Vec::from_iter(Some(&self.name).filter(|name| !name.is_empty()))})
    }
}

/// Finds the snapshot with this id, or the newest with this name.
pub(super) async fn find(exchange: &Exchange, wanted: &str) -> Result<Option<Saved>> {
    let mut request = ListSnapshotsRequest { page_size: 1000, ..Default::default() };
    let mut newest = None;
    loop {
        let listed = exchange.call().list_snapshots(request.clone()).await?;
        newest = listed
            .snapshots
            .into_iter()
            .filter_map(Saved::of)
            .rfind(|saved| saved.is_called(wanted))
            .or(newest);
        request.page_token = listed.next_page_token;
        if request.page_token.is_empty() {
            return Ok(newest);
        }
    }
}

#[derive(Deserialize)]
struct Create {
    name: Option<String>,
}

pub(super) async fn create(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let name = exchange.json::<Create>(body).await?.name.unwrap_or_default();
    validate::size("the name", name.len(), NAME_BYTES, "use a shorter one")?;
    let found = settings::find(exchange.call(), &exchange.parameter).await?;
    let name = format!("e2b/{}/{}/{name}", found.sandbox.id, found.sandbox.template);
    let request =
        CreateSnapshotRequest { sandbox: found.reference(), name, request_id: request_id(&exchange) };
    let saved = exchange.call().create_snapshot(request).await?.snapshot.and_then(Saved::of);
    Ok(json_reply(StatusCode::CREATED, &saved.as_ref().map(Saved::describe).unwrap_or_default()))
}

pub(super) async fn list(exchange: Exchange, _: RequestBody) -> Result<Reply> {
    let (sandbox_id, name, size) =
        (exchange.query("sandboxID"), exchange.query("name"), page_size(&exchange)?);
    let is_wanted = |saved: &Saved| {
        sandbox_id.as_ref().is_none_or(|id| *id == saved.sandbox_id)
            && name.as_ref().is_none_or(|name| saved.is_called(name))
    };
    let mut page_token = exchange.query("nextToken").unwrap_or_default();
    let mut items = Vec::new();
    loop {
        let request =
            ListSnapshotsRequest { page_size: (size - items.len()) as u32, page_token, key: String::new() };
        let listed = exchange.call().list_snapshots(request).await?;
        items.extend(
            listed
                .snapshots
                .into_iter()
                .filter_map(Saved::of)
                .filter(is_wanted)
                .map(|saved| saved.describe()),
        );
        page_token = listed.next_page_token;
        if page_token.is_empty() || items.len() == size {
            return page(&exchange, items, Some(page_token).filter(|token| !token.is_empty())).await;
        }
    }
}

pub(super) async fn delete(exchange: Exchange, _: RequestBody) -> Result<Reply> {
    let missing = || {
        CallError::new(
            Reason::SnapshotNotFound,
            "there is no such snapshot; only the operator can remove a template",
        )
    };
    let snapshot_id = find(&exchange, &exchange.parameter).await?.ok_or_else(missing)?.id;
    exchange.call().delete_snapshot(DeleteSnapshotRequest { snapshot_id }).await?;
    no_content()
}
