//! The streams from which `berth backup` makes a backup. Each needs an admin's token.

use berth_proto::v1::{self, export_files_request::What};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use std::sync::Arc;
use tonic::Streaming;

use crate::{
    AgentClient, Client, Error, Result,
    connection::{Connection, call},
};

/// Bytes in order. The stream is not resumed after a fault, since its source has changed meanwhile.
pub type ExportData = BoxStream<'static, Result<Bytes>>;

/// A service's database.
#[non_exhaustive]
pub struct DatabaseExport {
    /// The name of the service's instance.
    pub instance: String,
    /// A digest that tells the service's keys from others.
    pub keys_digest: String,
    /// The rows.
    pub data: ExportData,
}

/// The files of a sandbox or a snapshot.
#[non_exhaustive]
pub struct FilesExport {
    /// The image whose changes the tar holds, as JSON. It is empty if there is none.
    pub image: String,
    /// Whether the tar holds only the content of `/workspace`.
    pub plain: bool,
    /// The tar. Treat it as untrusted.
    pub data: ExportData,
}

fn data_of<T: Send + 'static>(
    connection: &Arc<Connection>,
    replies: Streaming<T>,
    data: fn(T) -> Bytes,
) -> ExportData {
    let connection = connection.clone();
    replies.map_ok(data).map_err(move |status| connection.error(&status)).boxed()
}

async fn first_of<T>(connection: &Connection, replies: &mut Streaming<T>) -> Result<T> {
    replies.message().await.map_err(|status| connection.error(&status))?.ok_or_else(Error::cut_short)
}

impl Client {
    /// Streams the whole database as it is at one instant.
    pub async fn export_database(&self) -> Result<DatabaseExport> {
        let mut replies = call!(self.connection, admin.export_database(v1::ExportDatabaseRequest {}))?;
        let v1::ExportDatabaseResponse { instance, keys_digest, .. } =
            first_of(&self.connection, &mut replies).await?;
        Ok(DatabaseExport {
            instance,
            keys_digest,
            data: data_of(&self.connection, replies, |reply| reply.data),
        })
    }

    /// Streams the files of any tenant's sandbox, which is not woken.
    pub async fn export_files_of_sandbox(&self, id: &str) -> Result<FilesExport> {
        self.export_files(What::SandboxId(id.into())).await
    }

    /// Streams the files of any tenant's snapshot.
    pub async fn export_files_of_snapshot(&self, id: &str) -> Result<FilesExport> {
        self.export_files(What::SnapshotId(id.into())).await
    }

    async fn export_files(&self, what: What) -> Result<FilesExport> {
        let mut replies =
            call!(self.connection, admin.export_files(v1::ExportFilesRequest { what: Some(what) }))?;
        let v1::ExportFilesResponse { image, plain, .. } = first_of(&self.connection, &mut replies).await?;
        Ok(FilesExport { image, plain, data: data_of(&self.connection, replies, |reply| reply.data) })
    }
}

impl AgentClient {
    /// Streams every tenant's threads and memory as they are at one instant.
    pub async fn export_threads(&self) -> Result<ExportData> {
        let replies = call!(self.connection, agents.export_threads(v1::ExportThreadsRequest {}))?;
        Ok(data_of(&self.connection, replies, |reply| reply.data))
    }
}
