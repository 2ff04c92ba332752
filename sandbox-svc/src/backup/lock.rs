//! Keeps two programs from changing one place of backups at once. A bucket has no locks, so each program writes a
//! file, and gives way if it then sees another's.

use std::{
    io,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use super::Repository;
use crate::{
    Error, new_id,
    storage::{Storage, is_damage},
};

pub(super) const FOLDER: &str = "locks";
const RENEW_EVERY: Duration = Duration::from_mins(1);
const STALE_AFTER: Duration = Duration::from_mins(10);

#[derive(Serialize, Deserialize)]
struct Holder {
    /// The same text means the same machine and the same process ids.
    machine: String,
    pid: u32,
    renewed_at: SystemTime,
}

impl Holder {
    fn own() -> Self {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| new_id());
        let processes = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
        let machine = format!("{} {}", boot.trim(), processes.display());
        Self { machine, pid: std::process::id(), renewed_at: SystemTime::now() }
    }

    fn has_gone(&self) -> bool {
        let has_ended = self.machine == Self::own().machine
            && !std::path::Path::new(&format!("/proc/{}", self.pid)).exists();
        has_ended || self.renewed_at.elapsed().is_ok_and(|age| age > STALE_AFTER)
    }
}

pub(super) struct Lock {
    storage: Storage,
    /// The files of a holder begin with this. It renews by writing a new one, so that none is ever half replaced.
    name: String,
    renewing: AbortOnDropHandle<io::Result<()>>,
}

impl Repository {
    pub(super) async fn lock(&self) -> Result<Lock, Error> {
        let (storage, name) = (self.storage.clone(), new_id());
        storage.put_json(&format!("{FOLDER}/{name}-0"), &Holder::own()).await.map_err(self.failed())?;
        let renewing = AbortOnDropHandle::new(tokio::spawn(keep_renewing(storage.clone(), name.clone())));
        let lock = Lock { storage, name, renewing };
        let Some(other) = lock.other_holder().await.map_err(self.failed())? else { return Ok(lock) };
        lock.release().await;
        Err(Error(format!(
            "another `berth backup` (pid {}) is changing {}; wait for it. If it was killed on another machine, its lock ends within {} minutes",
            other.pid,
            self.name,
            STALE_AFTER.as_secs() / 60
        )))
    }
}

async fn keep_renewing(storage: Storage, name: String) -> io::Result<()> {
    for number in 0.. {
        tokio::time::sleep(RENEW_EVERY).await;
        let last = format!("{FOLDER}/{name}-{number}");
        // A lock that has been taken for stale must stay gone.
        storage.size(&last).await?;
        storage.put_json(&format!("{FOLDER}/{name}-{}", number + 1), &Holder::own()).await?;
        storage.remove(&last).await?;
    }
    Ok(())
}

impl Lock {
    /// Finds another holder who is still there, and removes the locks of those who are not.
    async fn other_holder(&self) -> io::Result<Option<Holder>> {
        let mut files = self.storage.list(FOLDER).await?;
        while let Some((name, _)) = files.pop() {
            let path = format!("{FOLDER}/{name}");
            if name.starts_with(&self.name) {
                continue;
            }
            match self.storage.get_json::<Holder>(&path).await {
                Ok(holder) if !holder.has_gone() => return Ok(Some(holder)),
                // Its holder may have just renewed it under another name.
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                    files = self.storage.list(FOLDER).await?
                }
                Err(cause) if !is_damage(&cause) => return Err(cause),
                _ => self.storage.remove(&path).await?,
            }
        }
        Ok(None)
    }

    async fn own_files(&self) -> io::Result<Vec<String>> {
        let names = self.storage.list(FOLDER).await?.into_iter().map(|(name, _)| name);
        Ok(names.filter(|name| name.starts_with(&self.name)).collect())
    }

    /// Fails if another program may have changed the place meanwhile.
    pub(super) async fn confirm(&self) -> io::Result<()> {
        if self.own_files().await?.is_empty() {
            return Err(io::Error::other("another `berth backup` took over while this one was held up"));
        }
        Ok(())
    }

    /// If this fails, the next program finds that the holder has gone.
    pub(super) async fn release(self) {
        self.renewing.abort();
        for name in self.own_files().await.unwrap_or_default() {
            let _ = self.storage.remove(&format!("{FOLDER}/{name}")).await;
        }
    }
}
