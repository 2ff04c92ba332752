//! Notices that belong to no command, and that the next command to end reports.

use std::{
    fs,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use berth_proto::v1::{Notice, NoticeKind};

use super::notice;
use crate::lock;

struct Pending {
    notice: Notice,
    /// A file that stands for the notice across a stop, and is removed once it has been reported.
    marker: Option<PathBuf>,
}

/// It holds only the latest notice of each kind.
#[derive(Clone, Default)]
pub(crate) struct PendingNotices(Arc<Mutex<Vec<Pending>>>);

impl PendingNotices {
    pub(crate) fn add(&self, kind: NoticeKind, message: String) {
        self.push(Pending { notice: notice(kind, message), marker: None });
    }

    pub(crate) fn add_until_told(&self, kind: NoticeKind, message: String, marker: PathBuf) {
        self.push(Pending { notice: notice(kind, message), marker: Some(marker) });
    }

    fn push(&self, new: Pending) {
        let mut all = lock(&self.0);
        all.retain(|old| old.notice.kind != new.notice.kind || old.marker != new.marker);
        all.push(new);
    }

    pub(super) fn take(&self) -> Vec<Notice> {
        let all = std::mem::take(&mut *lock(&self.0));
        for marker in all.iter().filter_map(|pending| pending.marker.as_ref()) {
            let _ = fs::remove_file(marker);
        }
        all.into_iter().map(|pending| pending.notice).collect()
    }
}
