//! One side of a copy.

use std::{
    ffi::{OsStr, OsString},
    fmt, io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::PathBuf,
};

use anyhow::{Context, Result, bail};
use berth_client::{EntryKind, ErrorKind, Sandbox};
use futures_util::stream;

use super::{Reader, host, reader};

pub(crate) enum Place {
    Local(PathBuf),
    Sandbox(Sandbox, String),
    /// Stdin as a source, and stdout as a destination. A folder goes to stdout as a tar.
    Stdio,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    File {
        size: u64,
        mode: u32,
    },
    Folder,
    /// A pipe or a device.
    Stream,
}

/// Splits `KEY:PATH`. A key may hold colons and slashes, so `:/` is looked for first.
pub(super) fn split_key(text: &str) -> Option<(&str, String)> {
    if ["/", "./", "../"].iter().any(|local| text.starts_with(local)) {
        return None;
    }
    let colon = text.find(":/").or_else(|| text.find(':').filter(|&colon| !text[..colon].contains('/')))?;
    let path = Some(&text[colon + 1..]).filter(|path| !path.is_empty());
    Some((&text[..colon], path.unwrap_or(".").into()))
}

impl Place {
    pub(super) fn local(text: &str) -> Self {
        if text == "-" { Self::Stdio } else { Self::Local(text.into()) }
    }

    fn path(&self) -> &[u8] {
        match self {
            Self::Local(path) => path.as_os_str().as_bytes(),
            Self::Sandbox(_, path) => path.as_bytes(),
            Self::Stdio => b"",
        }
    }

    pub(super) fn ends_with_slash(&self) -> bool {
        self.path().ends_with(b"/")
    }

    /// Returns the last part of the path as the user typed it. A name that a sandbox reports is never used.
    pub(crate) fn name(&self) -> Option<OsString> {
        let last = self.path().rsplit(|&byte| byte == b'/').find(|part| !part.is_empty())?;
        (!matches!(last, b"." | b".." | b"~")).then(|| OsStr::from_bytes(last).into())
    }

    pub(super) fn child(self, name: &OsStr) -> Result<Self> {
        Ok(match self {
            // A link is refused, since an earlier copy out of a sandbox may have planted it.
            Self::Local(folder) if folder.join(name).is_symlink() => {
                bail!(
                    "{} is a symbolic link; remove it, or give its full name to write through it",
                    folder.join(name).display()
                )
            }
            Self::Local(folder) => Self::Local(folder.join(name)),
            Self::Sandbox(sandbox, folder) => {
                let name = name.to_str().with_context(|| {
                    format!("the name {name:?} is not UTF-8; rename it, or copy its folder")
                })?;
                Self::Sandbox(sandbox, format!("{}/{name}", folder.trim_end_matches('/')))
            }
            Self::Stdio => Self::Stdio,
        })
    }

    /// Returns what is at the path, or `None` if nothing is.
    pub(super) async fn kind(&self) -> Result<Option<Kind>> {
        Ok(Some(match self {
            Self::Local(path) => match path.metadata() {
                Ok(found) if found.is_dir() => Kind::Folder,
                Ok(found) if found.is_file() => Kind::File { size: found.len(), mode: found.mode() },
                Ok(_) => Kind::Stream,
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                Err(error) => return Err(error).context(format!("cannot use {self}")),
            },
            Self::Sandbox(sandbox, path) => match sandbox.stat(path).await {
                Ok(found) if found.kind == EntryKind::Directory => Kind::Folder,
                Ok(found) => Kind::File { size: found.size, mode: found.mode },
                Err(error) if error.kind() == ErrorKind::FileNotFound => return Ok(None),
                Err(error) => return Err(error.into()),
            },
            Self::Stdio => Kind::Stream,
        }))
    }

    pub(super) async fn existing_kind(&self) -> Result<Kind> {
        self.kind().await?.with_context(|| match self {
            Self::Sandbox(..) => {
                format!("{self} was not found in the sandbox; a relative path starts at its working folder")
            }
            _ => format!("{self} was not found; check the path"),
        })
    }

    pub(super) async fn file(&self) -> Result<Reader> {
        Ok(match self {
            Self::Local(path) => {
                Box::new(tokio::fs::File::open(path).await.with_context(|| format!("cannot read {self}"))?)
            }
            Self::Sandbox(sandbox, path) => {
                reader(stream::try_unfold(sandbox.download(path).await?, |mut download| async {
                    Ok(download.chunk().await?.map(|chunk| (chunk, download)))
                }))
            }
            Self::Stdio => Box::new(tokio::io::stdin()),
        })
    }

    pub(super) async fn tree(&self) -> Result<Reader> {
        Ok(match self {
            Self::Local(path) => reader(host::pack(path.clone())),
            Self::Sandbox(sandbox, path) => {
                reader(stream::try_unfold(sandbox.download_tree(path).await?, |mut download| async {
                    Ok(download.chunk().await?.map(|chunk| (chunk, download)))
                }))
            }
            Self::Stdio => Box::new(tokio::io::stdin()),
        })
    }

    pub(super) async fn put_file(self, content: Reader, mode: Option<u32>) -> Result<()> {
        match self {
            Self::Local(path) => host::write_file(&path, content, mode).await,
            Self::Sandbox(sandbox, path) => Ok(sandbox.upload(&path, mode, content).await.map(drop)?),
            Self::Stdio => host::pour(content, tokio::io::stdout()).await,
        }
    }

    pub(super) async fn put_tree(self, tar: Reader) -> Result<()> {
        match self {
            Self::Local(path) => host::unpack(&path, tar).await,
            Self::Sandbox(sandbox, path) => Ok(sandbox.upload_tree(&path, tar).await.map(drop)?),
            Self::Stdio => host::pour(tar, tokio::io::stdout()).await,
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stdio => formatter.write_str("-"),
            _ => formatter.write_str(&String::from_utf8_lossy(self.path())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_keys_from_local_paths() {
        let cases = [
            ("ada@example.com:/workspace/a:b", Some(("ada@example.com", "/workspace/a:b"))),
            ("org:42/ada:/tmp", Some(("org:42/ada", "/tmp"))),
            ("ada:notes.txt", Some(("ada", "notes.txt"))),
            ("ada:", Some(("ada", "."))),
            ("./a:/b", None),
            ("logs/10:30.txt", None),
            ("notes.txt", None),
        ];
        for (text, expected) in cases {
            assert_eq!(split_key(text), expected.map(|(key, path)| (key, path.to_owned())), "{text}");
        }
    }
}
