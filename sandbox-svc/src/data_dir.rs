//! The service's data folder: its lock, token, instance name, database and current address.

use std::{
    fs::{self, DirBuilder, File, OpenOptions, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use crate::{Error, config::Name, new_id};

/// A client that only asks whether a service runs holds the lock for a moment.
const LOCK_PATIENCE: Duration = Duration::from_millis(300);

/// A data folder, whether or not a service holds it.
#[derive(Clone, Debug)]
pub struct DataDir(PathBuf);

impl DataDir {
    /// The folder at `path`. Nothing is made yet.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// Where it is.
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
        let text = fs::read_to_string(self.0.join("token")).map_err(|cause| self.unusable(cause))?;
        Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
    }

    /// Copies the token to a file that anyone who can reach `path` may read.
    pub fn share_token(&self, path: &Path) -> Result<(), Error> {
        replace(path, &format!("{}\n", self.token()?), 0o644).map_err(|cause| {
            Error(format!(
                "cannot write the token to {}: {cause}; check that its folder exists and is writable",
                path.display()
            ))
        })
    }

    /// Takes the folder for as long as the returned file is open, and makes the token if need be.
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
                Err(TryLockError::WouldBlock) if began.elapsed() < LOCK_PATIENCE => {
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
        lock.set_len(0)
            .and_then(|()| writeln!(lock, "{}", std::process::id()))
            .map_err(|cause| self.unusable(cause))?;
        if !self.0.join("token").exists() {
            replace(&self.0.join("token"), &format!("{}\n", new_token()), 0o600)
                .map_err(|cause| self.unusable(cause))?;
        }
        Ok(lock)
    }

    /// A name that is unique to this folder. It is not in the database, so that it outlives the loss of that.
    pub(crate) fn instance(&self) -> Result<Name, Error> {
        let path = self.0.join("instance");
        if !path.exists() {
            replace(&path, &format!("{:.12}\n", new_id()), 0o644).map_err(|cause| self.unusable(cause))?;
        }
        let text = fs::read_to_string(&path).map_err(|cause| self.unusable(cause))?;
        Name::try_from(text.trim_start_matches('\u{feff}').trim().to_owned())
            .map_err(|mistake| Error(format!("{}: {mistake}", path.display())))
    }

    pub(crate) fn database(&self) -> PathBuf {
        self.0.join("berth.db")
    }

    pub(crate) fn publish_url(&self, url: &str) -> Result<(), Error> {
        replace(&self.0.join("url"), url, 0o644).map_err(|cause| self.unusable(cause))
    }

    pub(crate) fn withdraw_url(&self) {
        let _ = fs::remove_file(self.0.join("url"));
    }

    fn unusable(&self, cause: io::Error) -> Error {
        Error(format!(
            "cannot use the data folder {}: {cause}; mend its rights, or choose another with --data-dir",
            self.0.display()
        ))
    }
}

/// Two random ids give 244 random bits.
pub(crate) fn new_token() -> String {
    format!("berth_{}{}", new_id(), new_id())
}

/// A reader sees all of the old content or all of the new.
pub(crate) fn replace(path: &Path, content: &str, mode: u32) -> io::Result<()> {
    let draft = path.with_added_extension(new_id());
    let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(&draft)?;
    let written = (file.set_permissions(fs::Permissions::from_mode(mode)))
        .and_then(|()| file.write_all(content.as_bytes()))
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::rename(&draft, path))
        .and_then(|()| {
            File::open(
                path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new(".")),
            )?
            .sync_all()
        });
    written.inspect_err(|_| drop(fs::remove_file(&draft)))
}
