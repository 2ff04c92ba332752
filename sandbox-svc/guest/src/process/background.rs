//! Remembers across a stop that there were background processes, so the next command can say so.
//!
//! The mark is on disk for as long as they live, since a guest that is killed writes no last word.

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
    mark: PathBuf,
    state: Mutex<State>,
}

struct State {
    /// Ended commands whose children live.
    families: usize,
    untold: bool,
}

impl Background {
    pub(super) fn new() -> Self {
        let mark = Path::new(PRIVATE_FOLDER).join("background");
        Self { state: Mutex::new(State { families: 0, untold: mark.exists() }), mark }
    }

    pub(super) fn began(&self) {
        let mut state = lock(&self.state);
        state.families += 1;
        if state.families == 1 {
            let _ = File::create(&self.mark);
        }
    }

    /// Not for those that a stop ends.
    pub(super) fn ended(&self) {
        let mut state = lock(&self.state);
        state.families -= 1;
        self.unmark_if_clear(&state);
    }

    pub(super) fn take_notice(&self) -> Option<Notice> {
        let mut state = lock(&self.state);
        std::mem::take(&mut state.untold).then(|| {
            self.unmark_if_clear(&state);
            let message = "The sandbox was stopped before this command, which ended its background processes; \
                           its files are kept, except those in /tmp.";
            notice(NoticeKind::BackgroundEnded, message.into())
        })
    }

    fn unmark_if_clear(&self, state: &State) {
        if state.families == 0 && !state.untold {
            let _ = fs::remove_file(&self.mark);
        }
    }
}
