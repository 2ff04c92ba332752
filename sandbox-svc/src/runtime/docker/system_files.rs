//! Files that are mounted over a container's own, so that programs learn the truth about their user and their
//! machine. They are kept beside the guest in its volume, each under the hash of its content.

use std::{
    collections::{HashMap, HashSet},
    fs,
    io::Read,
    sync::LazyLock,
};

use berth_proto::{
    sandbox::{GUEST_FOLDER, HOST_ADDRESS, HOST_NAME, NAME_SERVER},
    v1::Isolation,
};
use berth_system::{
    accounts::{Accounts, GROUP, PASSWD},
    machine::{CPUINFO, MEMINFO, cpuinfo, meminfo},
};
use bollard::{
    models::{Mount, Volume},
    query_parameters::DownloadFromContainerOptions,
};
use futures_util::TryStreamExt;
use sha2::{Digest, Sha256};

use super::{
    DockerRuntime,
    container::bind,
    engine::{Image, found},
};
use crate::{
    config::Template,
    lock,
    runtime::{ONLINE_CORES, Result, RuntimeError, online_cores},
};

const LARGEST_FILE: usize = 4 << 20;

/// What this service has put in the guest's volume.
#[derive(Default)]
pub(super) struct Delivered {
    /// When that volume was made. One that has been made again has none of the files.
    volume_made_at: Option<String>,
    names: HashSet<String>,
    /// The corrected account files of each image, by its id and by whether they are for E2B's user. It is `None` where
    /// they need no correction.
    accounts: HashMap<(String, bool), Option<Accounts>>,
}

fn name_of(content: &str) -> String {
    format!("system-{:.24}", hex::encode(Sha256::digest(content)))
}

/// A root that is kept can be written, so its guest corrects the accounts there itself.
fn needs_accounts(image: &Image, template: &Template) -> bool {
    template.kept.is_none() && (!image.is_berths || template.e2b_user)
}

fn mounts(volume: &Volume, files: &[(&str, String)]) -> Vec<Mount> {
    let mount = |(path, content): &(&str, String)| Mount {
        read_only: Some(true),
        ..bind(format!("{}/{}", volume.mountpoint, name_of(content)), path)
    };
    files.iter().map(mount).collect()
}

impl DockerRuntime {
    /// Lists each file's path in the sandbox, with its content.
    fn system_files(&self, template: &Template, accounts: Option<Accounts>) -> Vec<(&'static str, String)> {
        let cores = template.cpus.ceil() as u64;
        let mut files = vec![(ONLINE_CORES, online_cores(cores))];
        // Where the service can mount, it puts the guest's own files here, whose figures are kept current.
        if self.hard_disks.is_err() && self.engine.host.isolation(template) == Isolation::Container {
            static HOST_CORES: LazyLock<Option<String>> = LazyLock::new(|| fs::read_to_string(CPUINFO).ok());
            let kernel = rustix::system::uname();
            let is_same_host =
                self.engine.host.info.kernel_version.as_deref() == kernel.release().to_str().ok();
            files.push((MEMINFO, meminfo(template.memory, 0)));
            files.extend(
                HOST_CORES.iter().filter(|_| is_same_host).map(|host| (CPUINFO, cpuinfo(host, cores))),
            );
        }
        files.extend(
            accounts.into_iter().flat_map(|accounts| [(PASSWD, accounts.passwd), (GROUP, accounts.group)]),
        );
        if self.engine.host.is_podman {
            // Podman writes neither of these for a container that has no network.
            files.push(("/etc/resolv.conf", format!("nameserver {NAME_SERVER}\n")));
            files.push((
                "/etc/hosts",
                format!("127.0.0.1 localhost\n::1 localhost\n{HOST_ADDRESS} {HOST_NAME}\n"),
            ));
        }
        files
    }

    /// Returns the mounts of the system files, if the volume has them all.
    pub(super) fn delivered_files(
        &self,
        volume: &Volume,
        image: &Image,
        template: &Template,
    ) -> Option<Vec<Mount>> {
        let delivered = lock(&self.delivered);
        let accounts = if needs_accounts(image, template) {
            delivered.accounts.get(&(image.id.clone(), template.e2b_user))?.clone()
        } else {
            None
        };
        let files = self.system_files(template, accounts);
        let has_all = files.iter().all(|(_, content)| delivered.names.contains(&name_of(content)));
        (has_all && delivered.volume_made_at == volume.created_at).then(|| mounts(volume, &files))
    }

    /// Puts the system files in the guest's volume, through the container that has the volume's name.
    pub(super) async fn deliver_files(
        &self,
        name: &str,
        image: &Image,
        template: &Template,
    ) -> Result<Vec<Mount>> {
        let mut accounts = None;
        if needs_accounts(image, template) {
            let (passwd, group) = (self.read_file(name, PASSWD).await?, self.read_file(name, GROUP).await?);
            if let Some(before) = passwd.zip(group).map(|(passwd, group)| Accounts { passwd, group }) {
                let usual = before.usual(false);
                let user = if template.e2b_user { before.for_e2b(usual) } else { usual };
                accounts = Some(before.with(&user)).filter(|after| *after != before);
            }
            lock(&self.delivered).accounts.insert((image.id.clone(), template.e2b_user), accounts.clone());
        }
        let files = self.system_files(template, accounts);
        let gone =
            || RuntimeError::Refused("the guest's volume was removed as it was filled; try again".into());
        let volume = self.engine.volume(name).await?.ok_or_else(gone)?;
        let mut missing = Vec::new();
        for (_, content) in &files {
            // A file that is there must not be written again, since a container may be about to mount it.
            if self.read_file(name, &format!("{GUEST_FOLDER}/{}", name_of(content))).await?.as_ref()
                != Some(content)
            {
                missing.push((name_of(content), content.as_bytes()));
            }
        }
        let missing: Vec<_> = missing.iter().map(|(name, content)| (name.as_str(), *content)).collect();
        if !missing.is_empty() {
            self.copy_into(name, GUEST_FOLDER, &missing, 0o444).await?;
        }
        let mut delivered = lock(&self.delivered);
        if std::mem::replace(&mut delivered.volume_made_at, volume.created_at.clone()) != volume.created_at {
            delivered.names.clear();
        }
        delivered.names.extend(files.iter().map(|(_, content)| name_of(content)));
        Ok(mounts(&volume, &files))
    }

    /// Reads a container's text file. One that is missing is empty, and anything other than such a file is `None`.
    async fn read_file(&self, container: &str, path: &str) -> Result<Option<String>> {
        let options = DownloadFromContainerOptions { path: path.into() };
        let mut pieces = self.engine.api.download_from_container(container, Some(options));
        let mut tar = Vec::new();
        loop {
            match found(pieces.try_next().await).map_err(self.engine.failed("read a file of the image"))? {
                None => return Ok(Some(String::new())),
                Some(None) => break,
                Some(Some(_)) if tar.len() > LARGEST_FILE => return Ok(None),
                Some(Some(piece)) => tar.extend(piece),
            }
        }
        let mut archive = tar::Archive::new(&tar[..]);
        let first = archive.entries().ok().and_then(|mut entries| entries.next()?.ok());
        let mut text = String::new();
        let file = first.filter(|entry| entry.header().entry_type().is_file());
        Ok(file.and_then(|mut file| file.read_to_string(&mut text).ok()).map(|_| text))
    }
}
