//! What a sandbox's container looks like. Every hardening decision is in this file.

use std::{collections::HashMap, path::Path, time::Duration};

use berth_proto::{
    sandbox::{
        GUEST_PROGRAM, GuestSettings, HOST_ADDRESS, HOST_NAME, NAME_SERVER, RUN_FOLDER, RootFiles,
        TRUST_FOLDER,
    },
    v1::Isolation,
};
use bollard::models::{
    ContainerCreateBody, ContainerInspectResponse, HealthConfig, HostConfig, HostConfigLogConfig, Mount,
    MountType, MountVolumeOptions,
};
use sha2::{Digest, Sha256};

use super::{DockerRuntime, engine::Image, host_disk, shared, storage::Storage};
use crate::{
    config::Template,
    runtime::{INSTANCE_LABEL, UNIT_LABEL, capabilities, isolation::HostLimits},
};

/// Marks what belongs to a `berth run`, which may share its instance with a service.
pub(super) const THROWAWAY_LABEL: &str = "berth.throwaway";
pub(super) const GVISOR_LABEL: &str = "berth.gvisor";
/// Says where the changes to the root file system are kept, if they are.
const ROOT_LABEL: &str = "berth.root";
const ON_DISK: &str = "on-disk";
/// A hash of the rest of the description, which shows when a container is out of date.
const REVISION_LABEL: &str = "berth.revision";

/// A throwaway container has a volume here, and the guest is copied into it before the first start. With a
/// volume further down, that copy would leave this folder to an owner that `userns-remap` locks out.
pub(super) const THROWAWAY_FOLDER: &str = "/.berth";
pub(super) const THROWAWAY_GRACE: Duration = Duration::from_secs(10);

pub(super) fn name(unit: &str) -> String {
    format!("berth-{unit}")
}

pub(super) fn is_current(existing: &ContainerInspectResponse, wanted: &ContainerCreateBody) -> bool {
    let revision = |labels: Option<&HashMap<String, String>>| labels?.get(REVISION_LABEL).cloned();
    revision(existing.config.as_ref().and_then(|config| config.labels.as_ref()))
        == revision(wanted.labels.as_ref())
}

fn label<'a>(container: &'a ContainerInspectResponse, name: &str) -> Option<&'a str> {
    Some(container.config.as_ref()?.labels.as_ref()?.get(name)?)
}

pub(super) fn is_under_gvisor(container: &ContainerInspectResponse) -> bool {
    label(container, GVISOR_LABEL).is_some()
}

pub(super) fn has_root_on_disk(container: &ContainerInspectResponse) -> bool {
    label(container, ROOT_LABEL) == Some(ON_DISK)
}

/// Whether the container's own layer has the only copy of root's changes, as in one that Berth 0.1 made.
pub(super) fn holds_only_copy(container: &ContainerInspectResponse) -> bool {
    let is_writable = container.host_config.as_ref().is_some_and(|host| host.readonly_rootfs == Some(false));
    is_writable && label(container, ROOT_LABEL).is_none() && label(container, THROWAWAY_LABEL).is_none()
}

/// Mounts a file or a folder of the engine's host.
pub(super) fn bind(source: impl AsRef<Path>, target: &str) -> Mount {
    Mount {
        typ: Some(MountType::BIND),
        source: Some(source.as_ref().display().to_string()),
        target: Some(target.into()),
        ..Default::default()
    }
}

/// What a container is made from.
pub(super) struct Plan<'a> {
    pub(super) unit: &'a str,
    pub(super) template: &'a Template,
    pub(super) image: &'a Image,
    pub(super) storage: &'a Storage,
    pub(super) settings: &'a GuestSettings,
    pub(super) system_files: Vec<Mount>,
}

/// Mounts a volume, which the engine makes, empty and labelled, if it is missing.
pub(super) fn mount(volume: Option<String>, folder: &str, labels: &HashMap<String, String>) -> Mount {
    Mount {
        typ: Some(MountType::VOLUME),
        source: volume,
        target: Some(folder.into()),
        volume_options: Some(MountVolumeOptions {
            no_copy: Some(true),
            labels: Some(labels.clone()),
            ..Default::default()
        }),
        ..Default::default()
    }
}

impl DockerRuntime {
    pub(super) fn labels(&self, name: &str, value: &str) -> HashMap<String, String> {
        pairs([(INSTANCE_LABEL, &self.instance), (name, value)])
    }

    pub(super) fn unit_labels(&self, unit: &str) -> HashMap<String, String> {
        let mut labels = self.labels(UNIT_LABEL, unit);
        labels.extend(self.throwaway.then(|| (THROWAWAY_LABEL.into(), String::new())));
        labels
    }

    pub(super) fn describe(&self, plan: Plan<'_>) -> ContainerCreateBody {
        let Plan { unit, template, image, storage, settings, system_files } = plan;
        let mut labels = self.unit_labels(unit);
        let mut mounts = self.storage_mounts(unit, template, storage, &labels);
        mounts.push(if self.throwaway {
            mount(None, THROWAWAY_FOLDER, &labels)
        } else {
            Mount { read_only: Some(true), ..self.guest_mount() }
        });
        mounts.extend(system_files);
        mounts.extend(shared::mounts(template));
        if let Storage::Disk(disk) = storage {
            mounts.push(host_disk::mount(disk));
        }
        if let (Storage::Disk(disk), RootFiles::OnDisk) = (storage, settings.root_files) {
            mounts.extend(self.root_mounts(disk, image));
        }
        if !self.throwaway && template.kept.is_none() {
            let taken: Vec<&str> =
                mounts.iter().filter_map(|mount| mount.target.as_deref()).chain(["/dev/shm"]).collect();
            mounts.extend(self.image_mounts(unit, image, &taken, &labels));
        }
        let is_writable = match settings.root_files {
            RootFiles::Saved => true,
            // The guest leaves the engine's root, and so writes nothing to it.
            RootFiles::OnDisk => false,
            // A throwaway container gets no system files, so its guest has to list the user in the image's own.
            RootFiles::Nowhere => self.throwaway && (template.kept.is_some() || !image.is_berths),
        };
        let isolation = self.engine.host.isolation(template);
        let mut body = ContainerCreateBody {
            image: Some(image.id.clone()),
            hostname: Some(HOST_NAME.into()),
            user: Some("0:0".into()),
            working_dir: Some("/".into()),
            entrypoint: Some(vec![GUEST_PROGRAM.into(), "init".into()]),
            cmd: Some(settings.to_args()),
            stop_signal: Some("SIGTERM".into()),
            healthcheck: Some(HealthConfig { test: Some(vec!["NONE".into()]), ..Default::default() }),
            host_config: Some(HostConfig {
                mounts: Some(mounts),
                auto_remove: Some(self.throwaway),
                runtime: self.engine.host.runtime_for(template).map(Into::into),
                readonly_rootfs: Some(!is_writable),
                cap_add: Some(
                    capabilities(template)
                        .chain(set_up_capabilities(settings, isolation))
                        .map(Into::into)
                        .collect(),
                ),
                ..confinement(template, HostLimits::of(template, isolation))
            }),
            ..Default::default()
        };
        let mut canonical = serde_json::json!(body);
        canonical.sort_all_objects();
        labels.insert(
            REVISION_LABEL.into(),
            format!("{:.16}", hex::encode(Sha256::digest(canonical.to_string()))),
        );
        labels.extend((isolation == Isolation::Gvisor).then(|| (GVISOR_LABEL.into(), String::new())));
        match settings.root_files {
            RootFiles::Nowhere => {}
            RootFiles::OnDisk => labels.extend(pairs([(ROOT_LABEL, ON_DISK)])),
            RootFiles::Saved => labels.extend(pairs([(ROOT_LABEL, "saved")])),
        }
        body.labels = Some(labels);
        body
    }
}

/// Lists what the guest needs to carry connections and to make its mounts.
fn set_up_capabilities(settings: &GuestSettings, isolation: Isolation) -> Vec<&'static str> {
    if isolation != Isolation::Gvisor {
        // This lets the guest connect a program's own socket, so that the socket keeps its options.
        return Vec::from_iter(settings.network.then_some("SYS_PTRACE"));
    }
    // These are rights in gVisor's kernel alone, and the guest gives them up before any command runs.
    settings.network.then_some("NET_ADMIN").into_iter().chain(["SYS_ADMIN", "SETPCAP"]).collect()
}

fn confinement(template: &Template, limits: HostLimits) -> HostConfig {
    let memory = template.memory as i64;
    // Files in memory belong to no process, so no kill frees them: they must stay well below the limit.
    let in_memory = |bytes: i64| format!("rw,nosuid,nodev,mode=1777,size={bytes},nr_inodes={}", bytes / 4096);
    HostConfig {
        network_mode: Some("none".into()),
        dns: Some(vec![NAME_SERVER.into()]),
        // The host's search domains would show in the sandbox, and turn each failed lookup into several.
        dns_search: Some(vec![".".into()]),
        extra_hosts: Some(vec![format!("{HOST_NAME}:{HOST_ADDRESS}")]),
        ipc_mode: Some("private".into()),
        cap_drop: Some(vec!["ALL".into()]),
        security_opt: Some(vec!["no-new-privileges".into()]),
        init: Some(false),
        memory: Some(limits.memory as i64),
        memory_swap: Some(limits.memory as i64),
        nano_cpus: Some((template.cpus * 1e9) as i64),
        pids_limit: Some(limits.pids as i64),
        tmpfs: Some(pairs([
            ("/dev/shm", &in_memory(memory / 8)),
            (RUN_FOLDER, "mode=700,size=65536"),
            (TRUST_FOLDER, "mode=755,size=4m"),
        ])),
        // System V memory belongs to no process either, so it must go when its last process does, and its
        // queues stay small.
        sysctls: Some(pairs([
            ("kernel.shm_rmid_forced", "1"),
            ("kernel.msgmni", "64"),
            ("kernel.sem", "250 32000 32 128"),
            // The sandbox's user may serve on any port, since nobody else is on its network.
            ("net.ipv4.ip_unprivileged_port_start", "0"),
        ])),
        // Only the guest can write to the log, but the engine's default has no limit.
        log_config: Some(HostConfigLogConfig {
            typ: Some("json-file".into()),
            config: Some(pairs([("max-size", "1m")])),
        }),
        ..Default::default()
    }
}

fn pairs<const N: usize>(pairs: [(&str, &str); N]) -> HashMap<String, String> {
    pairs.map(|(name, value)| (name.into(), value.into())).into()
}
