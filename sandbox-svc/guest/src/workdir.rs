//! The folder in which commands start, and which relative paths start from.

use std::{
    fs, io,
    os::unix::fs::chown,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use berth_proto::sandbox::{GuestSettings, WORKSPACE};

use crate::user;

static WORKDIR: OnceLock<PathBuf> = OnceLock::new();

/// Chooses the folder. `image_workdir` is where the engine started the guest.
pub(crate) fn choose(settings: &GuestSettings, image_workdir: PathBuf) -> io::Result<()> {
    let of_image =
        Some(image_workdir).filter(|folder| settings.image_user.is_some() && folder != Path::new("/"));
    let folder = settings.workdir.as_ref().map(PathBuf::from).or(of_image);
    let _ = WORKDIR.set(folder.unwrap_or_else(|| WORKSPACE.into()));
    make().map_err(|cause| {
        let folder = get().display();
        io::Error::other(format!(
            "the working folder {folder} is missing and cannot be made ({cause}); \
             add it to the image, or choose a `workdir` under {WORKSPACE}"
        ))
    })
}

pub(crate) fn get() -> &'static Path {
    WORKDIR.get().map_or(Path::new(WORKSPACE), PathBuf::as_path)
}

/// Makes the folder if it is missing. Otherwise a command that deleted it would be the last one to start.
pub(crate) fn make() -> io::Result<()> {
    let folder = get();
    if folder == Path::new(WORKSPACE) || folder.symlink_metadata().is_ok() {
        return Ok(());
    }
    let own = user::own();
    user::act_as(own);
    let made = fs::create_dir_all(folder);
    user::act_as_root();
    match made {
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
            fs::create_dir_all(folder)?;
            chown(folder, Some(own.uid), Some(own.gid))
        }
        // Commands say so for themselves if the disk is too full for the folder.
        Err(cause) if cause.kind() == io::ErrorKind::StorageFull => Ok(()),
        made => made,
    }
}
