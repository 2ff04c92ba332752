//! Where Podman's version of Docker's API needs a container to be described differently.

use bollard::models::{ContainerCreateBody, Mount, MountType, VolumeCreateRequest};

use super::engine::Engine;
use crate::runtime::Result;

/// Podman gives a container with a read-only root this folder in memory, with no limit on its size.
const UNASKED_FOLDER: &str = "/run";
/// Podman passes its own values of these to every container, and a proxy's address can hold a password.
const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy"];

impl Engine {
    /// Rewrites the description so that Podman makes what Docker would. Podman ignores the options of a
    /// mount, so this also makes the named volumes, with their labels.
    pub(super) async fn adapt_for_podman(&self, body: &mut ContainerCreateBody) -> Result<()> {
        let names = PROXY_VARIABLES.into_iter().flat_map(|name| [name.to_owned(), name.to_uppercase()]);
        body.env.get_or_insert_default().extend(names.map(|name| format!("{name}=")));

        let host = body.host_config.get_or_insert_default();
        // Podman refuses these where there is no network, so the sandbox has them as system files.
        (host.dns, host.dns_search, host.extra_hosts) = (None, None, None);
        let in_memory = host.tmpfs.get_or_insert_default();
        for options in in_memory.values_mut() {
            let known = options.split(',').filter(|option| !option.starts_with("nr_inodes="));
            *options = known.chain(["notmpcopyup"]).collect::<Vec<_>>().join(",");
        }
        if host.readonly_rootfs == Some(true) {
            in_memory.insert(UNASKED_FOLDER.into(), "mode=755,size=1m,notmpcopyup".into());
        }

        let is_named_volume =
            |mount: &mut Mount| mount.typ == Some(MountType::VOLUME) && mount.source.is_some();
        let named: Vec<Mount> = host.mounts.get_or_insert_default().extract_if(.., is_named_volume).collect();
        for mount in named {
            let options = mount.volume_options.unwrap_or_default();
            let name = mount.source.unwrap_or_default();
            let folder = mount.target.unwrap_or_default();
            let access = if mount.read_only == Some(true) { "ro" } else { "rw" };
            let copy = if options.no_copy == Some(true) { ",nocopy" } else { "" };
            host.binds.get_or_insert_default().push(format!("{name}:{folder}:{access}{copy}"));
            let request =
                VolumeCreateRequest { name: Some(name), labels: options.labels, ..Default::default() };
            self.api.create_volume(request).await.map_err(self.failed("create a volume"))?;
        }
        Ok(())
    }
}
