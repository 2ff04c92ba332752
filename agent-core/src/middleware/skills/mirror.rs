//! Copying a skill into the sandbox when it lives where the shell cannot see it.

use crate::{
    Context,
    backend::{BackendError, BackendErrorKind, Command, EntryKind, Files, Sandbox},
    path,
};

const MOST_ENTRIES: usize = 1000;
const MOST_BYTES: usize = 64 << 20;

/// Copies a skill's directory into the sandbox, and returns the directory of the copy.
pub(super) async fn mirror(
    files: &dyn Files,
    directory: &str,
    sandbox: &dyn Sandbox,
    context: &Context,
) -> Result<String, BackendError> {
    let copy = path::join(sandbox.working_directory(), &format!(".skills/{}", path::name(directory)));
    let mut ahead = vec![directory.to_owned()];
    let mut entries = 0;
    let mut bytes = 0;
    let mut scripts = String::new();
    while let Some(next) = ahead.pop() {
        for entry in files.ls(&next, context).await?.entries {
            entries += 1;
            check_size(entries, bytes)?;
            match entry.kind {
                EntryKind::Directory if path::name(&entry.path) != ".git" => ahead.push(entry.path),
                EntryKind::File | EntryKind::Symlink => {
                    let content = files.download(&entry.path, context).await?;
                    let target = path::join(&copy, path::inside(directory, &entry.path).unwrap_or_default());
                    if content.starts_with(b"#!")
                        || (entry.kind == EntryKind::File && entry.mode & 0o100 != 0)
                    {
                        scripts += &format!(" '{}'", target.replace('\'', r"'\''"));
                    }
                    bytes += content.len();
                    check_size(entries, bytes)?;
                    sandbox.write(&target, content, context).await?;
                }
                _ => {}
            }
        }
    }
    if !scripts.is_empty() {
        let command = Command::new(uuid::Uuid::new_v4().simple().to_string(), format!("chmod +x{scripts}"));
        sandbox.execute(&command, context).await?;
    }
    Ok(copy)
}

fn check_size(entries: usize, bytes: usize) -> Result<(), BackendError> {
    if entries > MOST_ENTRIES || bytes > MOST_BYTES {
        let message =
            format!("it has over {MOST_ENTRIES} files or {} MiB; make it smaller", MOST_BYTES >> 20);
        return Err(BackendError::new(BackendErrorKind::Other, message));
    }
    Ok(())
}
