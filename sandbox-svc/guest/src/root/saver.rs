//! Saves the changes to a root file system soon after they are made, and says when some may have been lost.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    sync::{Arc, Condvar, Mutex},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use berth_proto::v1::NoticeKind;

use super::{ImageChanges, saves};
use crate::{lock, process::PendingNotices};

const SHORTEST_REST: Duration = Duration::from_secs(1);
/// While commands run, the changes are saved no more often than this.
const BUSY_REST: Duration = Duration::from_secs(15);
/// After a save the thread rests this many times as long as it took, to use little processor time.
const REST_FACTOR: u32 = 9;

pub(crate) struct Saver {
    changes: Arc<ImageChanges>,
    link_memory: u32,
    notices: PendingNotices,
    state: Mutex<State>,
    work_began: Condvar,
    /// This is held during a save or a replay.
    files: Mutex<()>,
}

struct State {
    /// The number of commands and file calls that may be changing files now.
    writers: usize,
    /// How many of those have begun so far.
    begun: u64,
    has_unsaved: bool,
}

/// While one of these exists, files may change.
pub(crate) struct Writer(Arc<Saver>);

impl Drop for Writer {
    fn drop(&mut self) {
        lock(&self.0.state).writers -= 1;
    }
}

/// This file exists while some change may not be saved, since a guest that is lost cannot say so itself.
fn unsaved_marker() -> PathBuf {
    saves::folder().join("unsaved")
}

impl Saver {
    pub(crate) fn start(
        changes: Arc<ImageChanges>,
        is_new_container: bool,
        link_memory: u32,
        notices: PendingNotices,
    ) -> io::Result<Arc<Self>> {
        fs::create_dir_all(saves::folder())?;
        let has_unsaved = unsaved_marker().exists();
        if has_unsaved && is_new_container {
            fs::rename(unsaved_marker(), saves::folder().join("lost"))?;
        }
        let state = Mutex::new(State { writers: 0, begun: 0, has_unsaved: has_unsaved && !is_new_container });
        let saver = Arc::new(Self {
            changes,
            link_memory,
            notices,
            state,
            work_began: Condvar::new(),
            files: Mutex::new(()),
        });
        let own = saver.clone();
        thread::Builder::new().spawn(move || own.keep_saving())?;
        Ok(saver)
    }

    /// Brings the saved changes into a new container, and tells the next command if later ones were lost.
    pub(crate) fn replay(&self) -> io::Result<()> {
        let _files = lock(&self.files);
        if saves::need_replay()? {
            saves::replay(&self.changes)?;
        }
        let lost = saves::folder().join("lost");
        if lost.exists() {
            let message = "The sandbox's container was lost before its latest changes were saved. Its files under \
                           /workspace and /home/sandbox are whole; check the last changes that were made elsewhere.";
            self.notices.add_until_told(NoticeKind::UnsavedChanges, message.into(), lost);
        }
        Ok(())
    }

    pub(crate) fn writer(self: &Arc<Self>) -> Writer {
        let mut state = lock(&self.state);
        state.writers += 1;
        state.begun += 1;
        if !std::mem::replace(&mut state.has_unsaved, true) {
            let _ = File::create(unsaved_marker());
            self.work_began.notify_one();
        }
        Writer(self.clone())
    }

    /// Saves whatever is not saved yet. `is_last` says that nothing can write any more.
    pub(crate) fn save(&self, is_last: bool) -> io::Result<()> {
        let _files = lock(&self.files);
        let (was_quiet, begun) = {
            let state = lock(&self.state);
            if !state.has_unsaved || saves::need_replay()? {
                return Ok(());
            }
            (state.writers == 0, state.begun)
        };
        saves::save(&self.changes, self.link_memory)?;
        let mut state = lock(&self.state);
        if is_last || (was_quiet && state.begun == begun) {
            state.has_unsaved = false;
            let _ = fs::remove_file(unsaved_marker());
        }
        Ok(())
    }

    fn keep_saving(&self) {
        let mut rest = SHORTEST_REST;
        loop {
            drop(self.work_began.wait_while(lock(&self.state), |state| !state.has_unsaved));
            let resting = Instant::now();
            sleep(rest);
            while lock(&self.state).writers > 0 && resting.elapsed() < BUSY_REST {
                sleep(SHORTEST_REST / 4);
            }
            let began = Instant::now();
            if let Err(cause) = self.save(false) {
                let message = format!(
                    "The changes outside /workspace and /home/sandbox could not be saved ({cause}), and would be \
                     lost with the sandbox's container; delete files."
                );
                self.notices.add(NoticeKind::UnsavedChanges, message);
            }
            rest = (began.elapsed() * REST_FACTOR).max(SHORTEST_REST);
        }
    }
}
