//! Prepares the sandbox's folders and system files when the guest starts.

use std::{
    env,
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink},
    path::Path,
};

use berth_proto::sandbox::{
    DURABLE_FOLDERS, GUEST_PROGRAM, GuestSettings, HOME, HOST_ADDRESS, HOST_NAME, NAME_SERVER,
    PRIVATE_FOLDER, RUN_FOLDER, TMP, TRUST_FOLDER, VAR_TMP,
};
use berth_system::accounts::{Account, Accounts, GROUP, PASSWD};

use crate::{pod, user};

/// This folder comes before `/usr/bin` in every usual `PATH`, also in the one that a login shell sets.
pub(crate) const SUDO_FOLDER: &str = "/usr/local/bin";

/// Chooses the sandbox's own user. A chosen image keeps its `USER` unless that is root, and that user's home.
pub(crate) fn choose_user(settings: &GuestSettings) -> Account {
    let accounts = Accounts::read();
    let account = user_of_image(settings, &accounts);
    if settings.e2b_user { accounts.for_e2b(account) } else { account }
}

fn user_of_image(settings: &GuestSettings, accounts: &Accounts) -> Account {
    let usual = accounts.usual(settings.root);
    let Some(mut name) = settings.image_user.clone() else { return usual };
    if settings.in_pod {
        name = pod::image_user();
    }
    let of_image =
        accounts.find(&name).filter(|found| found.uid != 0 && !settings.root && user::is_possible(found));
    let listed = || {
        accounts
            .find(&usual.uid.to_string())
            .filter(|found| found.uid == usual.uid && user::is_possible(found))
    };
    let mut account = of_image.or_else(listed).unwrap_or(usual);
    // Where the image sets no `HOME`, the engine has given the guest root's.
    let named_home =
        env::var("HOME").ok().filter(|home| home.starts_with('/') && home != "/" && home != "/root");
    if let Some(home) = named_home {
        account.home = home;
    } else if !account.home.starts_with('/') || account.home == "/" || !Path::new(&account.home).is_dir() {
        account.home = HOME.into();
    }
    account
}

/// Lists the user in the image's files. Where those are read-only, the service has mounted corrected ones.
pub(crate) fn add_user(account: &Account) {
    let before = Accounts::read();
    let after = before.with(account);
    let _ = fs::create_dir("/etc");
    for (path, old, new) in [(PASSWD, before.passwd, after.passwd), (GROUP, before.group, after.group)] {
        if old != new {
            let _ = fs::write(path, new);
        }
        // Where the image has no such file, Podman makes one that only root can read.
        if fs::metadata(path).is_ok_and(|found| found.mode() & 0o004 == 0) {
            let _ = fs::set_permissions(path, Permissions::from_mode(0o644));
        }
    }
}

/// Writes the files that the engine would have mounted, for a root that has taken the place of the engine's.
pub(crate) fn write_network_files() -> io::Result<()> {
    let hosts = format!(
        "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n{HOST_ADDRESS} {HOST_NAME}\n"
    );
    let files = [
        ("hosts", hosts),
        ("hostname", format!("{HOST_NAME}\n")),
        ("resolv.conf", format!("nameserver {NAME_SERVER}\n")),
    ];
    fs::create_dir_all("/etc")?;
    for (name, content) in files {
        let path = Path::new("/etc").join(name);
        // The image may have a link there.
        let _ = fs::remove_file(&path);
        fs::write(path, content)?;
    }
    let _ = symlink("/proc/mounts", "/etc/mtab");
    Ok(())
}

/// Puts Berth's `sudo` in the sandbox, unless its user has put something else there.
pub(crate) fn add_sudo() {
    let _ = fs::create_dir_all(SUDO_FOLDER);
    let _ = symlink(GUEST_PROGRAM, Path::new(SUDO_FOLDER).join("sudo"));
}

/// Gives the guest's folders and the user's their owners and modes. `keeps_owners` says that a folder which
/// is root's has been made so on purpose.
pub(crate) fn prepare_folders(account: &Account, keeps_owners: bool) -> io::Result<()> {
    // Kubernetes makes its volumes writable by all.
    for (folder, mode) in [(PRIVATE_FOLDER, 0o700), (RUN_FOLDER, 0o700), (TRUST_FOLDER, 0o755)] {
        fs::set_permissions(folder, Permissions::from_mode(mode))?;
    }
    for (_, folder) in DURABLE_FOLDERS {
        if !keeps_owners && fs::metadata(folder)?.uid() != account.uid {
            // Only a new folder is still root's, and it has whatever mode its volume has.
            let _ = fs::set_permissions(folder, Permissions::from_mode(0o755));
            chown(folder, Some(account.uid), Some(account.gid))?;
        }
    }
    for folder in [TMP, VAR_TMP] {
        if !fs::metadata(folder).is_ok_and(|found| found.mode() & 0o7777 == 0o1777) {
            let _ = fs::create_dir_all(folder);
            let _ = fs::set_permissions(folder, Permissions::from_mode(0o1777));
        }
    }
    empty(TMP);
    Ok(())
}

/// Deletes what is in a folder, as far as it can.
pub(crate) fn empty(folder: &str) {
    let delete_all = || {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        entries.filter(|entry| berth_files::disk::delete(&entry.path()).is_err()).count() == 0
    };
    if !delete_all() {
        // Without CAP_FOWNER, root cannot delete the user's files from the user's own sticky folder.
        user::act_as(user::own());
        delete_all();
        user::act_as_root();
        delete_all();
    }
}
