//! The steps that run in a pod's init containers, which see the image with nothing mounted over it. The service
//! cannot read an image on Kubernetes, so they leave what they find beside the guest's program.

use std::{fs, io};

use berth_proto::sandbox::{GUEST_FOLDER, GuestSettings, NEW_ROOT};
use berth_system::accounts::Accounts;
use rustix::process::{getgid, getuid};

use crate::seed;

/// Carries out the step that the first argument names. The rest are the guest's settings.
pub(crate) fn prepare(mut args: impl Iterator<Item = String>) -> io::Result<()> {
    let step = args.next().unwrap_or_default();
    let settings = GuestSettings::parse(args).map_err(io::Error::other)?;
    match step.as_str() {
        // This step runs as the image's own user.
        "user" => fs::write(user_file(), format!("{}:{}", getuid().as_raw(), getgid().as_raw())),
        "accounts" => {
            let image = Accounts::read();
            let usual = image.usual(settings.root);
            let corrected = image.with(&if settings.e2b_user { image.for_e2b(usual) } else { usual });
            fs::write(format!("{GUEST_FOLDER}/passwd"), corrected.passwd)?;
            fs::write(format!("{GUEST_FOLDER}/group"), corrected.group)
        }
        "seed" if seed::is_due(&settings) => seed::copy(&settings, "", NEW_ROOT),
        "seed" => Ok(()),
        _ => Err(io::Error::other(format!("unknown step {step:?}"))),
    }
}

/// Returns the image's user, as `UID:GID`.
pub(crate) fn image_user() -> String {
    fs::read_to_string(user_file()).unwrap_or_default()
}

fn user_file() -> String {
    format!("{GUEST_FOLDER}/image-user")
}
