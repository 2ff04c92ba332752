//! Calls that save, restore, export and import a sandbox's files.

use berth_proto::v1::*;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use sha2::{Digest, Sha256};

use super::{CallResult, call::Call, page::Page};
use crate::{
    domain::{CallError, snapshot_bytes, validate},
    lifecycle::FileSource,
    link::{Chunks, Replies, at_most},
    new_id,
    snapshots::{Content, Files, Snapshots},
    store,
};

impl Call {
    pub(crate) async fn create_snapshot(
        self,
        request: CreateSnapshotRequest,
    ) -> CallResult<CreateSnapshotResponse> {
        let CreateSnapshotRequest { sandbox, name, mut request_id } = request;
        let target = self.target(sandbox)?;
        self.check_snapshot_name(&name)?;
        validate::id_or_new(&mut request_id)?;
        // The id is derived from the request, so a retry gets the same one. NUL is a safe separator, since
        // no tenant's id or key holds one.
        let id = Sha256::digest(format!("{}\0{}\0{request_id}", target.owner.tenant, target.owner.key));
        let draft = self.draft(format!("{:.32}", hex::encode(id)), target.owner.key.clone(), name);
        let audit = self.begin_audit("snapshot.create", &draft.key, &draft.id, &draft.name)?;
        let sandboxes = &self.service.sandboxes;
        let files = async {
            if self.service.snapshots.keeps_disks() {
                sandboxes.check_room_for_copies()?;
            }
            let files = sandboxes.files_of(&sandboxes.original(&target).await?);
            files.await
        };
        let saved = audit.end_with(self.service.snapshots.save(draft, &self.tenant, files).await);
        self.service.sandboxes.undo_wake_for_copy(&target).await;
        Ok(CreateSnapshotResponse { snapshot: Some(describe(&saved?)) })
    }

    /// E2B's SDKs start a tenant's sandboxes from snapshots by name, so one user must not be able to supply those.
    fn check_snapshot_name(&self, name: &str) -> CallResult<()> {
        if name.starts_with("e2b/") {
            self.require_role(Role::Tenant, "give a snapshot a name that starts with \"e2b/\"")?;
        }
        validate::note(name)
    }

    pub(crate) async fn get_snapshot(self, request: GetSnapshotRequest) -> CallResult<GetSnapshotResponse> {
        let snapshot = self.scope().find(&self.service.snapshots, &request.snapshot_id).await?;
        let snapshot = self.service.snapshots.measured(snapshot).await?;
        Ok(GetSnapshotResponse { snapshot: Some(describe(&snapshot)) })
    }

    pub(crate) async fn list_snapshots(
        self,
        request: ListSnapshotsRequest,
    ) -> CallResult<ListSnapshotsResponse> {
        let ListSnapshotsRequest { page_size, page_token, key } = request;
        let page = Page::new(page_size, &page_token)?;
        let key = self.key_filter(key)?;
        let found = self.service.store.snapshots(&self.tenant.id, &key, page.after, page.to_fetch()).await?;
        let (snapshots, next_page_token) = page.cut(&found, store::Snapshot::position, describe);
        Ok(ListSnapshotsResponse { snapshots, next_page_token })
    }

    pub(crate) async fn delete_snapshot(
        self,
        request: DeleteSnapshotRequest,
    ) -> CallResult<DeleteSnapshotResponse> {
        let snapshot = self.scope().find(&self.service.snapshots, &request.snapshot_id).await?;
        let audit = self.begin_audit("snapshot.delete", &snapshot.key, &snapshot.id, &snapshot.name)?;
        audit.end_with(self.service.snapshots.delete(&snapshot).await)?;
        Ok(DeleteSnapshotResponse {})
    }

    pub(crate) async fn restore_snapshot(self, request: RestoreRequest) -> CallResult<RestoreResponse> {
        let RestoreRequest { sandbox, snapshot_id, mut request_id } = request;
        let target = self.target(sandbox)?;
        validate::id_or_new(&mut request_id)?;
        let audit = self.begin_audit("snapshot.restore", &target.owner.key, &snapshot_id, "")?;
        let files = self.snapshot_files(&snapshot_id);
        let restored = self.service.sandboxes.restore(target, files, format!("restore {request_id}")).await;
        let record = audit.end_with(restored)?;
        Ok(RestoreResponse { sandbox: Some(self.describe(&record)) })
    }

    pub(crate) async fn export_snapshot(
        self,
        request: ExportSnapshotRequest,
    ) -> CallResult<Replies<ExportSnapshotResponse>> {
        let snapshot = self.scope().find(&self.service.snapshots, &request.snapshot_id).await?;
        let audit = self.begin_audit("snapshot.export", &snapshot.key, &snapshot.id, &snapshot.name)?;
        let tar = audit.end_with(self.service.snapshots.read(&snapshot, request.offset).await)?;
        Ok(self.stream(tar).map_ok(|data| ExportSnapshotResponse { data }).boxed())
    }

    pub(crate) async fn import_snapshot(
        self,
        mut messages: Replies<ImportSnapshotRequest>,
    ) -> CallResult<ImportSnapshotResponse> {
        use import_snapshot_request::Part;
        let Some(Part::Header(header)) = messages.try_next().await?.and_then(|message| message.part) else {
            return Err(validate::no_header());
        };
        self.check_snapshot_name(&header.name)?;
        let draft = self.draft(new_id(), self.key_filter(header.key)?, header.name);
        let audit = self.begin_audit("snapshot.import", &draft.key, &draft.id, &draft.name)?;
        let tar: Chunks = Box::pin(stream::try_unfold(messages, async |mut messages| {
            let message = messages.next().await.map(validate::piece).transpose()?;
            match message.map(|message| message.part) {
                Some(Some(Part::Data(data))) => Ok(Some((data, messages))),
                Some(Some(Part::Commit(_))) => Ok(None),
                _ => Err(validate::invalid(
                    "an import is a `header`, its `data` and then a `commit`; nothing was stored",
                )),
            }
        }));
        let largest_disk = self.service.sandboxes.templates().values().map(|template| template.disk).max();
        let too_large = || {
            CallError::new(
                Reason::TooLarge,
                "the tar is over twice the largest template's disk limit; leave files out of it",
            )
        };
        let tar = at_most(tar, snapshot_bytes(largest_disk.unwrap_or_default()), too_large);
        let saved = audit.end_with(
            self.service
                .snapshots
                .save(draft, &self.tenant, async {
                    Ok(Files { content: Content::Tar { tar, plain: true }, image: None })
                })
                .await,
        )?;
        Ok(ImportSnapshotResponse { snapshot: Some(describe(&saved)) })
    }
}

impl Call {
    /// Returns the files of a snapshot. The snapshot is looked up only if they turn out to be needed.
    pub(super) fn snapshot_files(&self, id: &str) -> FileSource {
        let snapshots = self.service.snapshots.clone();
        let scope = self.scope();
        let id = id.to_owned();
        let files = async move {
            let snapshot = scope.find(&snapshots, &id).await?;
            snapshots.files(snapshot).await
        };
        files.boxed()
    }

    fn scope(&self) -> Scope {
        Scope { tenant: self.tenant.id.clone(), key: self.only_key() }
    }

    /// Describes a snapshot that is about to be written. Its size and digest are not known yet.
    fn draft(&self, id: String, key: String, name: String) -> store::Snapshot {
        let tenant = self.tenant.id.clone();
        let created_at = store::stored_now();
        store::Snapshot {
            id,
            tenant,
            key,
            name,
            size: 0,
            sha256: String::new(),
            form: store::Form::Chunks,
            stored_bytes: 0,
            hidden: false,
            plain: false,
            image: None,
            created_at,
        }
    }
}

/// The snapshots that a caller may use. Any other looks as if it did not exist.
struct Scope {
    tenant: String,
    key: Option<String>,
}

impl Scope {
    async fn find(&self, snapshots: &Snapshots, id: &str) -> Result<store::Snapshot, CallError> {
        let allowed = |found: &store::Snapshot| {
            !found.hidden
                && found.tenant == self.tenant
                && self.key.as_ref().is_none_or(|key| *key == found.key)
        };
        snapshots.find(id).await?.filter(allowed).ok_or_else(|| not_found(id))
    }
}

pub(super) fn not_found(id: &str) -> CallError {
    CallError::new(
        Reason::SnapshotNotFound,
        format!("no snapshot has the id {id:?}; `berth snapshot ls` lists them"),
    )
}

fn describe(snapshot: &store::Snapshot) -> Snapshot {
    let store::Snapshot { id, key, name, size, sha256, stored_bytes, image, created_at, .. } =
        snapshot.clone();
    let image = image.map(|image| image.name).unwrap_or_default();
    Snapshot {
        id,
        key,
        name,
        image,
        size_bytes: size,
        stored_bytes,
        sha256,
        created_at: Some(created_at.into()),
    }
}
