//! The files that make a service the same one across restarts and replicas: the admin's token, the keys
//! and the instance's name. They are not in the database, so they outlive its loss, and a copy of the
//! database alone reveals no secret.

mod keys;

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

pub(crate) use self::keys::Keys;
use crate::{Error, domain::Name, host::replace_file, new_id};

const MIN_TOKEN_BYTES: usize = 16;
const TOKEN: &str = "token";
const INSTANCE: &str = "instance";
const KEYS: &str = "keys.json";

/// A folder with a service's admin token, keys and instance name.
#[derive(Clone, Debug)]
pub struct Identity(PathBuf);

impl Identity {
    /// The folder at `path`. Nothing is made yet.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// Makes whichever files are missing, and checks the others.
    pub fn complete(&self) -> Result<(), Error> {
        self.create()?;
        let files = [(TOKEN, new_token(), 0o600), (INSTANCE, format!("{:.12}", new_id()), 0o644)];
        for (name, content, mode) in files {
            if !self.0.join(name).exists() {
                replace_file(&self.0.join(name), &format!("{content}\n"), mode)
                    .map_err(self.unusable(name))?;
            }
        }
        if self.token()?.len() < MIN_TOKEN_BYTES {
            return Err(Error(format!(
                "the token in {} is under {MIN_TOKEN_BYTES} characters; delete the file to get a new one",
                self.0.join(TOKEN).display()
            )));
        }
        self.keys().map(drop)
    }

    /// Copies the files of `source` into this folder. It fails if a file is here already with other
    /// content.
    pub(crate) fn copy_from(&self, source: &Self) -> Result<(), Error> {
        self.create()?;
        for name in [TOKEN, INSTANCE, KEYS] {
            let content = source.read(name)?;
            if !self.0.join(name).exists() {
                replace_file(&self.0.join(name), &format!("{content}\n"), 0o600)
                    .map_err(self.unusable(name))?;
            } else if self.read(name)? != content {
                return Err(Error(format!(
                    "{} differs from the one in {}; name an empty folder as `identity_dir`",
                    self.0.join(name).display(),
                    source.0.display(),
                )));
            }
        }
        Ok(())
    }

    /// Returns the token and the keys by their files' names, if the keys are those with this digest.
    pub(crate) fn secret_files(&self, keys_digest: &str) -> Result<BTreeMap<String, String>, Error> {
        if !self.has_keys() || self.keys()?.digest != keys_digest {
            return Err(Error(format!(
                "{} does not have the service's keys; run this where the service runs, and name their folder with \
                 --data-dir or --identity-dir",
                self.0.display()
            )));
        }
        [TOKEN, KEYS].into_iter().map(|name| Ok((name.into(), self.read(name)?))).collect()
    }

    /// Writes those of the identity's files that `files` has.
    pub(crate) fn write_files(&self, files: &BTreeMap<String, String>) -> Result<(), Error> {
        for name in [TOKEN, INSTANCE, KEYS] {
            if let Some(content) = files.get(name) {
                replace_file(&self.0.join(name), &format!("{content}\n"), 0o600)
                    .map_err(self.unusable(name))?;
            }
        }
        Ok(())
    }

    pub(crate) fn has_keys(&self) -> bool {
        self.0.join(KEYS).exists()
    }

    pub(crate) fn token_path(&self) -> PathBuf {
        self.0.join(TOKEN)
    }

    pub(crate) fn token(&self) -> Result<String, Error> {
        self.read(TOKEN)
    }

    pub(crate) fn instance(&self) -> Result<Name, Error> {
        Name::try_from(self.read(INSTANCE)?)
            .map_err(|mistake| Error(format!("{}: {mistake}", self.0.join(INSTANCE).display())))
    }

    pub(crate) fn keys(&self) -> Result<Keys, Error> {
        Keys::load(Some(&self.0.join(KEYS)))
    }

    fn create(&self) -> Result<(), Error> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0).map_err(self.unusable(""))
    }

    fn read(&self, name: &str) -> Result<String, Error> {
        let text = fs::read_to_string(self.0.join(name)).map_err(self.unusable(name))?;
        Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
    }

    fn unusable(&self, name: impl AsRef<Path>) -> impl Fn(io::Error) -> Error {
        let path = self.0.join(name);
        move |cause| {
            Error(format!(
                "cannot use {}: {cause}; mend its rights, or make it with `berth identity DIR`",
                path.display()
            ))
        }
    }
}

/// Makes a token's secret. Its two random ids give 244 random bits.
pub(crate) fn new_token() -> String {
    format!("berth_{}{}", new_id(), new_id())
}
