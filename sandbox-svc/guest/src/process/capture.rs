//! Copies a command's output to a file in the sandbox.

use std::{path::PathBuf, sync::Arc};

use berth_files::disk::Replacement;
use berth_proto::v1::{self, Captured, Notice, NoticeKind};
use berth_system::accounts::Account;
use tonic::Status;

use super::{Processes, notice};
use crate::api::paths::{failed_change, resolve};

/// If writing the file fails, the command runs on and its output is still kept in memory as usual.
pub(super) struct Capture {
    path: PathBuf,
    account: Arc<Account>,
    threshold: u64,
    max_bytes: u64,
    /// Output held back until it is known to pass the threshold.
    held: Vec<u8>,
    seen: u64,
    file: Option<Replacement>,
    written: u64,
    failure: Option<Status>,
}

impl Capture {
    pub(super) fn new(request: &v1::Capture, account: &Arc<Account>) -> Result<Self, Status> {
        Ok(Self {
            path: resolve(&request.path, account)?,
            account: account.clone(),
            threshold: request.threshold_bytes.into(),
            max_bytes: if request.max_bytes == 0 { u64::MAX } else { request.max_bytes },
            held: Vec::new(),
            seen: 0,
            file: None,
            written: 0,
            failure: None,
        })
    }

    pub(super) async fn write(&mut self, data: &[u8], shared: &Processes) {
        let wanted = self.max_bytes.saturating_sub(self.seen).min(data.len() as u64);
        self.seen += data.len() as u64;
        if self.failure.is_some() {
            return;
        }
        self.held.extend_from_slice(&data[..wanted as usize]);
        if self.seen > self.threshold && !self.held.is_empty() {
            self.failure = self.flush(shared).await.err();
        }
    }

    async fn flush(&mut self, shared: &Processes) -> Result<(), Status> {
        let data = std::mem::take(&mut self.held);
        let path = self.path.clone();
        let length = data.len() as u64;
        shared.disk.reserve(length).await?;
        let file = self.file.take();
        let append = move || {
            let mut file = match file {
                Some(file) => file,
                None => Replacement::begin(&path, None).map_err(failed_change(&path))?,
            };
            file.write(&data).map_err(failed_change(&path))?;
            Ok(file)
        };
        self.file = Some(shared.threads.run_as(&self.account, append).await?);
        self.written += length;
        Ok(())
    }

    pub(super) async fn finish(mut self, shared: &Processes) -> (Option<Captured>, Option<Notice>) {
        if self.threshold == 0 && self.seen == 0 {
            self.failure = self.flush(shared).await.err();
        }
        let mut captured = None;
        if let Some(file) = self.file {
            let path = self.path.clone();
            match shared
                .threads
                .run_as(&self.account, move || file.commit().map_err(failed_change(&path)))
                .await
            {
                Ok(_) => {
                    captured =
                        Some(Captured { path: self.path.to_string_lossy().into(), size_bytes: self.written })
                }
                Err(failure) => self.failure = Some(failure),
            }
        }
        let describe =
            |failure: Status| format!("The output could not be saved in full: {}", failure.message());
        (captured, self.failure.map(|failure| notice(NoticeKind::CaptureFailed, describe(failure))))
    }
}
