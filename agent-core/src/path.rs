//! Paths as text, with no regard to links.

use crate::error::{BackendError, BackendErrorKind};

const PATH_BYTES: usize = 4095;

/// The absolute form of `path`, starting at `base` if it is relative. `..` stops at the root.
pub(crate) fn absolute(base: &str, path: &str) -> Result<String, BackendError> {
    if path.is_empty() || path.len() > PATH_BYTES || path.contains('\0') {
        let message = format!("a path must have 1 to {PATH_BYTES} bytes, and no NUL");
        return Err(BackendError::new(BackendErrorKind::Other, message));
    }
    let base = if path.starts_with('/') { "" } else { base };
    let mut names = Vec::new();
    for name in base.split('/').chain(path.split('/')) {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    Ok(format!("/{}", names.join("/")))
}

/// What follows `directory` in `path`: nothing, or a slash and more. `None` if it is not inside.
pub(crate) fn inside<'a>(directory: &str, path: &'a str) -> Option<&'a str> {
    let rest = path.strip_prefix(directory.trim_end_matches('/'))?;
    (rest.is_empty() || rest.starts_with('/')).then_some(rest)
}

pub(crate) fn join(directory: &str, rest: &str) -> String {
    match (directory.trim_end_matches('/'), rest.trim_start_matches('/')) {
        ("", "") => "/".into(),
        (directory, "") => directory.into(),
        (directory, rest) => format!("{directory}/{rest}"),
    }
}

pub(crate) fn name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// The directories above an absolute path, without the root.
pub(crate) fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').skip(1).map(|(end, _)| &path[..end])
}
