//! What a sandbox's container looks like. Every hardening decision is in this file.

use std::{collections::HashMap, time::Duration};

use berth_proto::{
    sandbox::{GUEST_PROGRAM, GuestSettings, RUN_FOLDER, TRUST_FOLDER},
    v1::{DiskLimit, Isolation},
};
use bollard::models::{
    ContainerCreateBody, ContainerInspectResponse, HealthConfig, HostConfig, HostConfigLogConfig, Mount,
    MountType, MountVolumeOptions,
};
use sha2::{Digest, Sha256};

use super::{DockerRuntime, engine::Image, storage::Storage};
use crate::{
    config::Template,
    runtime::{INSTANCE_LABEL, UNIT_LABEL, capabilities, isolation::HostLimits},
};

/// Marks what belongs to a `berth run`, which may share its instance with a service.
pub(super) const THROWAWAY_LABEL: &str = "berth.throwaway";
pub(super) const GVISOR_LABEL: &str = "berth.gvisor";
/// A hash of the rest of the description, which shows when a container is out of date.
const REVISION_LABEL: &str = "berth.revision";

/// A throwaway container has a volume here, and the guest is copied into it before the first start. With a
/// volume further down, that copy would leave this folder to an owner that `userns-remap` locks out.
pub(super) const THROWAWAY_FOLDER: &str = "/.berth";
const THROWAWAY_GRACE: Duration = Duration::from_secs(10);

pub(super) fn name(unit: &str) -> String {
    format!("berth-{unit}")
}

pub(super) fn is_current(existing: &ContainerInspectResponse, wanted: &ContainerCreateBody) -> bool {
    let revision = |labels: Option<&HashMap<String, String>>| labels?.get(REVISION_LABEL).cloned();
    revision(existing.config.as_ref().and_then(|config| config.labels.as_ref()))
        == revision(wanted.labels.as_ref())
}

pub(super) fn is_under_gvisor(container: &ContainerInspectResponse) -> bool {
    let labels = container.config.as_ref().and_then(|config| config.labels.as_ref());
    labels.is_some_and(|labels| labels.contains_key(GVISOR_LABEL))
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

    pub(super) fn describe(
        &self,
        unit: &str,
        template: &Template,
        image: &Image,
        storage: &Storage,
    ) -> ContainerCreateBody {
        let settings = GuestSettings {
            memory_bytes: template.memory,
            pids: template.pids.into(),
            disk_bytes: template.disk,
            hard_disk: storage.limit(template) == DiskLimit::Hard,
            root: template.root,
            exit_unlinked: self.throwaway.then_some(THROWAWAY_GRACE),
            in_pod: false,
        };
        let mut labels = self.unit_labels(unit);
        let mut mounts = self.storage_mounts(unit, storage, &labels);
        mounts.push(if self.throwaway {
            mount(None, THROWAWAY_FOLDER, &labels)
        } else {
            Mount { read_only: Some(true), ..self.guest_mount() }
        });
        if !self.throwaway && !template.root {
            let taken: Vec<&str> = mounts
                .iter()
                .filter_map(|mount| mount.target.as_deref())
                .chain(["/tmp", "/dev/shm"])
                .collect();
            mounts.extend(self.image_mounts(unit, image, &taken, &labels));
        }
        let isolation = self.engine.host.isolation(template);
        let mut body = ContainerCreateBody {
            image: Some(image.id.clone()),
            hostname: Some("sandbox".into()),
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
        body.labels = Some(labels);
        body
    }
}

fn confinement(template: &Template, limits: HostLimits) -> HostConfig {
    let memory = template.memory as i64;
    // Files in memory belong to no process, so no kill frees them: they must stay well below the limit.
    let in_memory = |bytes: i64| format!("rw,nosuid,nodev,mode=1777,size={bytes},nr_inodes={}", bytes / 4096);
    HostConfig {
        readonly_rootfs: Some(!template.root),
        network_mode: Some("none".into()),
        ipc_mode: Some("private".into()),
        cap_drop: Some(vec!["ALL".into()]),
        cap_add: Some(capabilities(template).map(Into::into).collect()),
        security_opt: Some(vec!["no-new-privileges".into()]),
        init: Some(false),
        memory: Some(limits.memory as i64),
        memory_swap: Some(limits.memory as i64),
        nano_cpus: Some((template.cpus * 1e9) as i64),
        pids_limit: Some(limits.pids as i64),
        tmpfs: Some(pairs([
            ("/tmp", &format!("exec,{}", in_memory(memory / 4))),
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
