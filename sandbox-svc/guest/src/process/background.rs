//! Remembers across a stop that there were background processes, so the next command can say so.
//!
//! A marker file exists for as long as they live, since a guest that is killed cannot write one on its way
//! out.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Mutex,
};

use berth_proto::{
    sandbox::PRIVATE_FOLDER,
    v1::{Notice, NoticeKind},
};

use super::notice;
use crate::lock;

pub(super) struct Background {
    marker: PathBuf,
    state: Mutex<State>,
}

struct State {
    /// The number of ended commands that still have live descendants.
    commands_with_children: usize,
    /// Whether an earlier stop ended background processes, and no command has reported that yet.
    notice_pending: bool,
}

impl Background {
    pub(super) fn new() -> Self {
        let marker = Path::new(PRIVATE_FOLDER).join("background");
        Self {
            state: Mutex::new(State { commands_with_children: 0, notice_pending: marker.exists() }),
            marker,
        }
    }

    pub(super) fn began(&self) {
        let mut state = lock(&self.state);
        state.commands_with_children += 1;
        if state.commands_with_children == 1 {
            let _ = File::create(&self.marker);
        }
    }

    /// Records that one command's background processes have ended. It is not called when a stop ends them.
    pub(super) fn ended(&self) {
        let mut state = lock(&self.state);
        state.commands_with_children -= 1;
        self.unmark_if_clear(&state);
    }

    pub(super) fn take_notice(&self) -> Option<Notice> {
        let mut state = lock(&self.state);
        std::mem::take(&mut state.notice_pending).then(|| {
            self.unmark_if_clear(&state);
            let message = "The sandbox was stopped before this command, which ended its background processes; \
                           its files are kept, except those in /tmp.";
            notice(NoticeKind::BackgroundEnded, message.into())
        })
    }

    fn unmark_if_clear(&self, state: &State) {
        if state.commands_with_children == 0 && !state.notice_pending {
            let _ = fs::remove_file(&self.marker);
        }
    }
}
