//! Putting files where the agent works, and getting them out.

use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use agent_core::State;
use anyhow::{Context, Result, bail};
use berth_client::Sandbox;

use crate::copy::{Place, copy};

/// A thread's own files are all in memory while it runs.
const STATE_BYTES: u64 = 64 << 20;
/// An agent service takes no more than this with one prompt.
const ATTACHMENT_BYTES: u64 = 32 << 20;

/// Returns a local file's name and content.
pub(super) fn read_attachment(local: &Path) -> Result<(String, Vec<u8>)> {
    let mut content = Vec::new();
    let read =
        fs::File::open(local).and_then(|file| file.take(ATTACHMENT_BYTES + 1).read_to_end(&mut content));
    if read.with_context(|| format!("cannot read {}", local.display()))? as u64 > ATTACHMENT_BYTES {
        bail!(
            "{} is over {} MiB; copy it to the sandbox with `berth cp`",
            local.display(),
            ATTACHMENT_BYTES >> 20
        );
    }
    Ok((local.file_name().unwrap_or_default().to_string_lossy().into(), content))
}

pub(super) async fn put(local: &Path, sandbox: Option<&Sandbox>, state: &mut State) -> Result<()> {
    let put = match sandbox {
        Some(sandbox) => {
            copy(
                Place::Local(local.into()),
                Place::Sandbox(sandbox.clone(), format!("{}/", sandbox.workdir())),
            )
            .await
        }
        None => put_in_state(local, state),
    };
    put.with_context(|| format!("cannot put {}", local.display()))
}

fn put_in_state(local: &Path, state: &mut State) -> Result<()> {
    let top = Path::new("/").join(Place::Local(local.into()).name().unwrap_or_default());
    let mut ahead = vec![(local.to_owned(), top, fs::metadata(local)?)];
    let mut bytes = 0;
    while let Some((from, to, found)) = ahead.pop() {
        if found.is_dir() {
            for entry in fs::read_dir(&from)? {
                let entry = entry?;
                ahead.push((entry.path(), to.join(entry.file_name()), entry.metadata()?));
            }
        } else if found.is_file() {
            bytes += found.len();
            if bytes > STATE_BYTES {
                bail!(
                    "it is over {} MiB, too much to keep in a thread; use --sandbox or --dir",
                    STATE_BYTES >> 20
                );
            }
            state.write_file(&to.to_string_lossy(), fs::read(&from)?)?;
        } else {
            crate::terminal::say(format!("left out {}, which is not a regular file", from.display()));
        }
    }
    Ok(())
}

/// Into the current folder.
pub(super) async fn get(path: &str, sandbox: Option<&Sandbox>, state: &State) -> Result<()> {
    let wanted = Path::new("/").join(path);
    let is_on_route =
        path.starts_with('/') && state.file_paths().iter().any(|file| Path::new(file).starts_with(&wanted));
    let got = match sandbox.filter(|_| !is_on_route) {
        Some(sandbox) => copy(Place::Sandbox(sandbox.clone(), path.into()), Place::Local("./".into())).await,
        None => get_from_state(path, state),
    };
    got.with_context(|| format!("cannot get {path}"))
}

fn get_from_state(path: &str, state: &State) -> Result<()> {
    let wanted: PathBuf = Path::new("/").join(path).components().collect();
    let all = state.file_paths();
    let above = wanted.parent().unwrap_or(&wanted);
    let found: Vec<_> = all.iter().filter(|file| Path::new(file).starts_with(&wanted)).collect();
    if found.is_empty() {
        bail!("the thread has no such file; `berth agent show` lists its files");
    }
    for file in found {
        let local = std::path::absolute(Path::new(file).strip_prefix(above)?)?;
        berth_files::disk::write(&local, &state.file(file).unwrap_or_default())?;
    }
    Ok(())
}
