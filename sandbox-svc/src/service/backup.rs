//! The calls with which `berth backup create` reads all that the service has.

use berth_proto::v1::{export_files_request::What, *};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{CallResult, call::Call};
use crate::{
    domain::{CallError, KeptImage, validate},
    lifecycle::Target,
    link::{Chunks, Replies},
    storage::chunks::in_messages,
};

impl Call {
    pub(crate) async fn export_database(self) -> CallResult<Replies<ExportDatabaseResponse>> {
        self.require_role(Role::Admin, "back the service up")?;
        let audit = self.begin_audit("backup.database", "", "", "")?;
        audit.end_with(Ok::<_, CallError>(()))?;
        self.service.audit.flush_all().await?;
        let (instance, keys_digest) = self.service.identity.clone();
        let first = ExportDatabaseResponse { instance, keys_digest, ..Default::default() };
        let rows = self.service.store.dump().map_err(CallError::from);
        let data = rows.map_ok(|rows| stream::iter(in_messages(&rows.into())).map(Ok)).try_flatten();
        let rest = data.map_ok(|data| ExportDatabaseResponse { data, ..Default::default() });
        Ok(self.stream(stream::iter([Ok(first)]).chain(rest).boxed()))
    }

    pub(crate) async fn export_files(
        self,
        request: ExportFilesRequest,
    ) -> CallResult<Replies<ExportFilesResponse>> {
        self.require_role(Role::Admin, "back the service up")?;
        let what = request.what.ok_or_else(|| validate::invalid("name a `sandbox_id` or a `snapshot_id`"))?;
        let (What::SandboxId(id) | What::SnapshotId(id)) = &what;
        let audit = self.begin_audit("backup.files", "", id, "")?;
        let (tar, plain, image) = audit.end_with(match &what {
            What::SandboxId(id) => self.tar_of_sandbox(id).await,
            What::SnapshotId(id) => self.tar_of_snapshot(id).await,
        })?;
        let image = image.map(|image| serde_json::json!(image).to_string()).unwrap_or_default();
        let first = ExportFilesResponse { image, plain, ..Default::default() };
        let rest = tar.map_ok(|data| ExportFilesResponse { data, ..Default::default() });
        Ok(self.stream(stream::iter([Ok(first)]).chain(rest).boxed()))
    }

    async fn tar_of_sandbox(&self, id: &str) -> CallResult<(Chunks, bool, Option<KeptImage>)> {
        let sandboxes = &self.service.sandboxes;
        let record = self.service.store.find_by_id(id).await?;
        let record = record.ok_or_else(|| CallError::destroyed(format!("no sandbox has the id {id:?}")))?;
        let files =
            sandboxes.files_of(&sandboxes.original_for_backup(&Target::exactly(&record)).await?).await?;
        let image = files.image.clone();
        let (tar, plain) = self.service.snapshots.tar_of(files).await?;
        Ok((tar, plain, image))
    }

    async fn tar_of_snapshot(&self, id: &str) -> CallResult<(Chunks, bool, Option<KeptImage>)> {
        let snapshot =
            self.service.snapshots.find(id).await?.ok_or_else(|| super::snapshots::not_found(id))?;
        Ok((self.service.snapshots.read(&snapshot, 0).await?, snapshot.plain, snapshot.image))
    }
}
