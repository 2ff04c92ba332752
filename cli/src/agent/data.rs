//! Where threads are kept.

use std::{
    fs::{self, File, TryLockError},
    path::PathBuf,
};

use agent_core::{Database, Thread};
use anyhow::{Context, Result, bail};
use sha2::{Digest, Sha256};

#[derive(Clone, clap::Args)]
pub(super) struct Data {
    /// The folder for threads and the store [default: ~/.local/share/berth]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

impl Data {
    pub(super) fn folder(&self) -> Result<PathBuf> {
        let folder = crate::local::data_dir(self.data_dir.clone())?;
        folder.create()?;
        Ok(folder.path().into())
    }

    /// This folder and the usual one, which has the local sandbox service's token.
    pub(super) fn private_folders(&self) -> Vec<PathBuf> {
        let folders = [self.data_dir.clone(), None].into_iter().flat_map(crate::local::data_dir);
        folders.map(|folder| folder.path().into()).collect()
    }

    pub(super) async fn open(&self) -> Result<Database> {
        Ok(Database::open(self.folder()?.join("agent.db")).await?)
    }

    pub(super) fn service_file(&self) -> Result<PathBuf> {
        Ok(self.folder()?.join("agent-service.db"))
    }

    /// The flag, if it was given.
    pub(super) fn flag(&self) -> Option<String> {
        self.data_dir.as_ref().map(|dir| dir.to_string_lossy().into())
    }

    /// Checkpoints would stop a second process too, but only after it had begun.
    pub(super) fn lock_thread(&self, thread: &str) -> Result<ThreadLock> {
        let path = self.folder()?.join(format!("thread-{:.32}.lock", hex::encode(Sha256::digest(thread))));
        let file = File::create(&path)
            .with_context(|| format!("cannot write {}; choose another --data-dir", path.display()))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("the thread {thread:?} is running in another process; wait for that, or stop it")
            }
            locked => Ok(locked.map(|()| ThreadLock { path, _file: file })?),
        }
    }
}

pub(super) struct ThreadLock {
    path: PathBuf,
    _file: File,
}

impl Drop for ThreadLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

pub(super) async fn existing(store: &Database, id: &str) -> Result<Thread> {
    let thread = Thread::open(store.clone(), id).await?;
    if thread.state().messages().is_empty() {
        bail!("there is no thread {id:?}; `berth agent threads` lists them, for the same --data-dir");
    }
    Ok(thread)
}
