//! Keeps the latest network requests that the service blocked, so that the commands which ran meanwhile
//! can report them. Many tools show only "403".

use std::{collections::VecDeque, sync::Mutex, time::Instant};

use berth_proto::v1::{Notice, NoticeKind};

use super::notice;
use crate::lock;

const KEPT: usize = 5;

#[derive(Default)]
pub(crate) struct Blocked(Mutex<VecDeque<(Instant, String)>>);

impl Blocked {
    pub(crate) fn add(&self, message: String) {
        let mut recent = lock(&self.0);
        recent.retain(|(_, old)| *old != message);
        if recent.len() == KEPT {
            recent.pop_front();
        }
        recent.push_back((Instant::now(), message));
    }

    pub(super) fn since(&self, start: Instant) -> Vec<Notice> {
        let recent = lock(&self.0);
        recent
            .iter()
            .filter(|(at, _)| *at >= start)
            .map(|(_, message)| notice(NoticeKind::Blocked, message.clone()))
            .collect()
    }
}
