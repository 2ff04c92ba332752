//! The service's data folder: its lock, token, instance name, database and current address.

use std::{
    fs::{self, DirBuilder, File, OpenOptions, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, symlink},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use crate::{
    Error, Identity,
    host::{is_disk_full, replace_file},
};

/// How long a service waits for the folder's lock. A client that only asks whether a service runs holds
/// the lock for a moment.
const LOCK_TIMEOUT: Duration = Duration::from_millis(300);

/// A data folder, whether or not a service holds it.
#[derive(Clone, Debug)]
pub struct DataDir(PathBuf);

impl DataDir {
    /// The folder at `path`. Nothing is made yet.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// The folder's path.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Makes the folder, for its owner alone, if it is missing.
    pub fn create(&self) -> Result<(), Error> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0).map_err(|cause| self.unusable(cause))
    }

    /// The URL of the service that holds this folder, if one does and is listening.
    pub fn service_url(&self) -> Option<String> {
        self.is_held().then(|| fs::read_to_string(self.0.join("url")).ok()).flatten()
    }

    /// Whether a service holds this folder, listening or not.
    pub fn is_held(&self) -> bool {
        File::open(self.0.join("lock"))
            .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// The administrator's token, which the first start makes.
    pub fn token(&self) -> Result<String, Error> {
        self.identity().token()
    }

    /// The identity in this folder, which the service uses unless the config names an `identity_dir`.
    pub(crate) fn identity(&self) -> Identity {
        Identity::new(&self.0)
    }

    /// Links this folder's `token` to the identity's. Clients on this machine look for the token here,
    /// wherever the config keeps it.
    pub(crate) fn point_to_token(&self, identity: &Identity) -> Result<(), Error> {
        let own = self.identity().token_path();
        let point = || {
            let real = identity.token_path().canonicalize()?;
            if own.is_symlink() {
                fs::remove_file(&own)?;
            } else if own.canonicalize().is_ok_and(|own| own == real) {
                return Ok(());
            } else if own.exists() {
                // This token is from before the config named another folder.
                fs::rename(&own, own.with_extension("old"))?;
            }
            symlink(real, &own)
        };
        point().map_err(|cause| self.unusable(cause))
    }

    /// Undoes [`Self::point_to_token`], for a config that no longer names another folder.
    pub(crate) fn take_back_token(&self) -> Result<(), Error> {
        let own = self.identity().token_path();
        let old = own.with_extension("old");
        if own.is_symlink() && old.exists() {
            fs::rename(old, own).map_err(|cause| self.unusable(cause))?;
        }
        Ok(())
    }

    /// Takes the folder for as long as the returned file is open.
    pub(crate) async fn hold(&self) -> Result<File, Error> {
        self.create()?;
        let path = self.0.join("lock");
        let mut lock = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path)
            .map_err(|cause| self.unusable(cause))?;
        let began = Instant::now();
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(cause)) => return Err(self.unusable(cause)),
                Err(TryLockError::WouldBlock) if began.elapsed() < LOCK_TIMEOUT => {
                    tokio::time::sleep(Duration::from_millis(10)).await
                }
                Err(TryLockError::WouldBlock) => {
                    let pid = fs::read_to_string(path).unwrap_or_default();
                    return Err(Error(format!(
                        "another Berth service (pid {}) is using {}; stop it, or choose another folder with --data-dir",
                        pid.trim(),
                        self.0.display(),
                    )));
                }
            }
        }
        self.withdraw_url();
        // The pid is only for the message above, and a full disk must not keep the service from starting.
        let _ = lock.set_len(0).and_then(|()| writeln!(lock, "{}", std::process::id()));
        Ok(lock)
    }

    pub(crate) fn snapshots(&self) -> PathBuf {
        self.0.join("snapshots")
    }

    /// The folder in which the restore of a backup is put together.
    pub(crate) fn restoring(&self) -> PathBuf {
        self.0.join("restoring")
    }

    pub(crate) fn check_not_restoring(&self) -> Result<(), Error> {
        if self.restoring().exists() {
            let folder = self.0.display();
            return Err(Error(format!(
                "the restore of a backup into {folder} was cut short; run `berth backup restore` again"
            )));
        }
        Ok(())
    }

    /// Whether a service has ever kept its database here.
    pub fn has_database(&self) -> bool {
        self.database().exists()
    }

    pub(crate) fn database(&self) -> PathBuf {
        self.0.join("berth.db")
    }

    pub(crate) fn publish_url(&self, url: &str) -> Result<(), Error> {
        replace_file(&self.0.join("url"), url, 0o644).map_err(|cause| self.unusable(cause))
    }

    /// Where previews were last served, if the config named no address.
    pub(crate) fn preview_address(&self) -> Option<String> {
        fs::read_to_string(self.0.join("preview-address")).ok()
    }

    /// A failure, such as on a full disk, only means that the next start picks a new port.
    pub(crate) fn remember_preview_address(&self, address: &str) {
        if self.preview_address().as_deref() != Some(address) {
            let _ = replace_file(&self.0.join("preview-address"), address, 0o644);
        }
    }

    pub(crate) fn withdraw_url(&self) {
        let _ = fs::remove_file(self.0.join("url"));
    }

    pub(crate) fn unusable(&self, cause: io::Error) -> Error {
        let remedy = if is_disk_full(&cause) { "free some room on its disk" } else { "mend its rights" };
        Error(format!(
            "cannot use the data folder {}: {cause}; {remedy}, or choose another with --data-dir",
            self.0.display()
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_clients_find_the_token_of_whichever_identity_is_in_use() {
        let root = tempfile::tempdir().unwrap();
        let data = DataDir::new(root.path().join("data"));
        let shared = Identity::new(root.path().join("shared"));
        data.create().unwrap();
        data.identity().complete().unwrap();
        let first = data.identity().token().unwrap();
        for identity in [&data.identity(), &data.identity(), &shared, &shared] {
            identity.complete().unwrap();
            let token = identity.token().unwrap();
            data.point_to_token(identity).unwrap();
            assert_eq!(data.identity().token().unwrap(), token);
        }
        data.take_back_token().unwrap();
        assert_eq!(data.identity().token().unwrap(), first);
    }
}
