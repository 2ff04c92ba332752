//! `berth.v1.SnapshotService`.

use berth_proto::v1::{*, snapshot_service_server::SnapshotService};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use sha2::{Digest, Sha256};
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Reply, call::{Call, holding}, page::Page};
use crate::{domain::{CallError, snapshot_bytes, validate}, lifecycle::{Seed, Use, Wish}, link::{Chunks, Replies, at_most}, new_id, snapshots::{Files, Snapshots}, store};

#[tonic::async_trait]
impl SnapshotService for Api {
    async fn create_snapshot(
        &self,
        request: Request<CreateSnapshotRequest>,
    ) -> Reply<CreateSnapshotResponse> {
        let (call, CreateSnapshotRequest { sandbox, name, mut request_id }) = self.begin(request)?;
        let target = call.target(sandbox)?;
        validate::note(&name).and(validate::id_or_new(&mut request_id))?;
        // A retry arrives at the same id. No tenant's id or key holds a NUL.
        let id = Sha256::digest(format!("{}\0{}\0{request_id}", target.owner.tenant, target.owner.key));
        let draft = call.draft(format!("{id:.32x}"), target.owner.key.clone(), name);
        let audit = call.record("snapshot.create", &draft.key, &draft.id, &draft.name)?;
        let tar = async {
            let lease = call.sandboxes.lease(&target, Use::Copy).await?;
            let tar = lease.link().pack(lease.record().details.limits.disk).await?;
            Ok(holding(lease, tar))
        };
        let saved = audit.end_with(self.snapshots.save(draft, &call.tenant, tar).await);
        call.sandboxes.rest_again(&target).await;
        Ok(Response::new(CreateSnapshotResponse { snapshot: Some(describe(&saved?)) }))
    }

    async fn get_snapshot(&self, request: Request<GetSnapshotRequest>) -> Reply<GetSnapshotResponse> {
        let (call, request) = self.begin(request)?;
        let snapshot = call.scope().find(&self.snapshots, &request.snapshot_id).await?;
        Ok(Response::new(GetSnapshotResponse { snapshot: Some(describe(&snapshot)) }))
    }

    async fn list_snapshots(&self, request: Request<ListSnapshotsRequest>) -> Reply<ListSnapshotsResponse> {
        let (call, ListSnapshotsRequest { page_size, page_token, key }) = self.begin(request)?;
        let (page, key) = (Page::new(page_size, &page_token)?, call.key_filter(key)?);
        let found =
            call.sandboxes.store.snapshots(&call.tenant.id, &key, page.after, page.to_fetch()).await?;
        let (snapshots, next_page_token) = page.cut(&found, store::Snapshot::position, describe);
        Ok(Response::new(ListSnapshotsResponse { snapshots, next_page_token }))
    }

    async fn delete_snapshot(
        &self,
        request: Request<DeleteSnapshotRequest>,
    ) -> Reply<DeleteSnapshotResponse> {
        let (call, request) = self.begin(request)?;
        let snapshot = call.scope().find(&self.snapshots, &request.snapshot_id).await?;
        let audit = call.record("snapshot.delete", &snapshot.key, &snapshot.id, &snapshot.name)?;
        audit.end_with(self.snapshots.delete(&snapshot).await)?;
        Ok(Response::new(DeleteSnapshotResponse {}))
    }

    async fn restore(&self, request: Request<RestoreRequest>) -> Reply<RestoreResponse> {
        let (call, RestoreRequest { sandbox, snapshot_id, mut request_id }) = self.begin(request)?;
        let target = call.target(sandbox)?;
        validate::id_or_new(&mut request_id)?;
        let audit = call.record("snapshot.restore", &target.owner.key, &snapshot_id, "")?;
        let seed = self.seed(&call, &snapshot_id);
        let record =
            audit.end_with(call.sandboxes.restore(target, seed, format!("restore {request_id}")).await)?;
        Ok(Response::new(RestoreResponse { sandbox: Some(call.describe(&record)) }))
    }

    async fn fork(&self, request: Request<ForkRequest>) -> Reply<ForkResponse> {
        let (call, ForkRequest { sandbox, new_key, mut request_id }) = self.begin(request)?;
        let (target, owner) = (call.target(sandbox)?, call.owner(new_key)?);
        validate::id_or_new(&mut request_id)?;
        let audit = call.record("sandbox.fork", &owner.key, "", &target.owner.key)?;
        let forked = async {
            // Taken first, so that two forks of each other's keys cannot wait for each other.
            let original = call.sandboxes.lease(&target, Use::Copy).await?;
            let domain::Record { labels, details, .. } = original.record().clone();
            let seed = async move {
                let tar = original.link().pack(details.limits.disk).await?;
                Ok(Files { tar: holding(original, tar), plain: false })
            };
            let wish = Wish {
                template: details.template,
                env: details.env,
                allow: details.allow,
                labels,
                limits: details.lowered,
                seed: Some(seed.boxed()),
                fork_id: Some(format!("fork {request_id}")),
                ..Wish::default()
            };
            call.sandboxes.acquire(owner, wish).await
        };
        let forked = audit.end_with(forked.await);
        call.sandboxes.rest_again(&target).await;
        Ok(Response::new(ForkResponse { sandbox: Some(call.describe(&forked?.0)) }))
    }

    type ExportSnapshotStream = Replies<ExportSnapshotResponse>;

    async fn export_snapshot(
        &self,
        request: Request<ExportSnapshotRequest>,
    ) -> Reply<Self::ExportSnapshotStream> {
        let (call, request) = self.begin(request)?;
        let snapshot = call.scope().find(&self.snapshots, &request.snapshot_id).await?;
        let audit = call.record("snapshot.export", &snapshot.key, &snapshot.id, &snapshot.name)?;
        let tar = audit.end_with(self.snapshots.read(&snapshot, request.offset).await)?;
        Ok(Response::new(call.stream(tar).map_ok(|data| ExportSnapshotResponse { data }).boxed()))
    }

    async fn import_snapshot(
        &self,
        request: Request<Streaming<ImportSnapshotRequest>>,
    ) -> Reply<ImportSnapshotResponse> {
        use import_snapshot_request::Part;
        let (call, mut messages) = self.begin(request)?;
        let Some(Part::Header(header)) = messages.message().await?.and_then(|message| message.part) else {
            return Err(validate::no_header());
        };
        validate::note(&header.name)?;
        let draft = call.draft(new_id(), call.key_filter(header.key)?, header.name);
        let audit = call.record("snapshot.import", &draft.key, &draft.id, &draft.name)?;
        let tar: Chunks = Box::pin(stream::try_unfold(messages, async |mut messages| {
            match messages.next().await.map(validate::piece).transpose()?.map(|message| message.part) {
                Some(Some(Part::Data(data))) => Ok(Some((data, messages))),
                Some(Some(Part::Commit(_))) => Ok(None),
                _ => Err(validate::invalid(
                    "an import is a `header`, its `data` and then a `commit`; nothing was stored",
                )),
            }
        }));
        let largest_disk = call.sandboxes.config.templates.values().map(|template| template.disk).max();
        let too_large = || {
            CallError::new(
                Reason::TooLarge,
                "the tar is over twice the largest template's disk limit; leave files out of it",
            )
        };
        let tar = at_most(tar, snapshot_bytes(largest_disk.unwrap_or_default()), too_large);
        let saved = audit.end_with(self.snapshots.save(draft, &call.tenant, async { Ok(tar) }).await)?;
        Ok(Response::new(ImportSnapshotResponse { snapshot: Some(describe(&saved)) }))
    }
}

impl Api {
    /// The snapshot is looked up only if its files turn out to be needed.
    pub(super) fn seed(&self, call: &Call, id: &str) -> Seed {
        let (snapshots, scope, id) = (self.snapshots.clone(), call.scope(), id.to_owned());
        async move { snapshots.files(scope.find(&snapshots, &id).await?).await }.boxed()
    }
}

/// The snapshots that a caller may use. Any other looks as if it did not exist.
struct Scope {
    tenant: String,
    key: Option<String>,
}

impl Scope {
    async fn find(&self, snapshots: &Snapshots, id: &str) -> Result<store::Snapshot, Status> {
        let allowed = |found: &store::Snapshot| {
            found.tenant == self.tenant && self.key.as_ref().is_none_or(|key| *key == found.key)
        };
        snapshots.find(id).await?.filter(allowed).ok_or_else(|| {
            CallError::new(
                Reason::SnapshotNotFound,
                format!("no snapshot has the id {id:?}; `berth snapshot ls` lists them"),
            )
        })
    }
}

impl Call {
    fn scope(&self) -> Scope {
        Scope { tenant: self.tenant.id.clone(), key: self.only_key() }
    }

    fn draft(&self, id: String, key: String, name: String) -> store::Snapshot {
        let (tenant, created_at) = (self.tenant.id.clone(), store::stored_now());
        store::Snapshot { id, tenant, key, name, size: 0, sha256: String::new(), plain: false, created_at }
    }
}

fn describe(snapshot: &store::Snapshot) -> Snapshot {
    let store::Snapshot { id, key, name, size, sha256, created_at, .. } = snapshot.clone();
    Snapshot { id, key, name, size_bytes: size, sha256, created_at: Some(created_at.into()) }
}
