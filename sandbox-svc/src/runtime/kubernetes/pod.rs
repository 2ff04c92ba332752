//! What a sandbox's pod and claim look like. Every hardening decision is in this file, and all of it
//! passes the `baseline` Pod Security Standard.

use berth_proto::{
    sandbox::{
        DURABLE_FOLDERS, GUEST_FOLDER, GUEST_PROGRAM, GuestSettings, HOST_NAME, NAME_SERVER, NEW_ROOT,
        PRIVATE_FOLDER, RUN_FOLDER, RootFiles, TRUST_FOLDER,
    },
    v1::Isolation,
};
use berth_system::accounts::{GROUP, PASSWD};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{KubernetesRuntime, STOP_SECONDS, inside::CORES_FILE};
use crate::{
    config::{Template, Volume},
    runtime::{
        INSTANCE_LABEL, ONLINE_CORES, Result, RuntimeError, UNIT_LABEL, capabilities, guest_settings,
        is_unit,
        isolation::{HostLimits, promised_by},
        stored_folders,
    },
};

pub(super) const CONTAINER: &str = "sandbox";
const PREFIX: &str = "berth-";
/// Sandboxes are mostly idle, so by default a node's cores are promised ten times over.
const CPU_SHARE: f64 = 0.1;
/// Room on the volume for the guest's ledger, besides a tenth for the file system's own needs.
const PRIVATE_BYTES: u64 = 32 << 20;

pub(super) fn name(unit: &str) -> String {
    format!("{PREFIX}{unit}")
}

pub(super) fn unit_of(name: &str) -> Option<&str> {
    name.strip_prefix(PREFIX).filter(|unit| is_unit(unit))
}

/// The service cannot see a node's kernel, so gVisor is the only other kernel that it can confirm.
pub(super) fn isolation(template: &Template) -> Isolation {
    match template.runtime.as_deref().map(promised_by) {
        Some(Isolation::Gvisor) => Isolation::Gvisor,
        _ => Isolation::Container,
    }
}

/// A sandbox that stays on an image names it by its digest, where that is known.
fn image_of(template: &Template) -> String {
    match &template.kept {
        Some(kept) => kept.trusted_digest().map_or_else(|| kept.reference(), Into::into),
        None => template.image.clone(),
    }
}

/// Whether a read-only image may lack the sandbox's user. Finding out takes a further container at each start,
/// which Berth's own image is spared.
fn needs_accounts(template: &Template) -> bool {
    let name = template.image.rsplit('/').next().unwrap_or_default();
    template.kept.is_none() && (template.e2b_user || name.split([':', '@']).next() != Some("berth-sandbox"))
}

pub(super) fn typed<T: DeserializeOwned>(description: Value) -> Result<T> {
    serde_json::from_value(description)
        .map_err(|cause| RuntimeError::Refused(format!("cannot describe the sandbox: {cause}")))
}

impl KubernetesRuntime {
    fn metadata(&self, unit: &str) -> Value {
        json!({"name": name(unit), "labels": {INSTANCE_LABEL: self.instance, UNIT_LABEL: unit}})
    }

    pub(super) fn describe_claim(&self, unit: &str, template: &Template) -> Value {
        // While the guest replaces its saved changes to the image, it has the old ones and the new.
        let files = if template.kept.is_some() { template.disk * 5 / 2 } else { template.disk };
        let mebibytes = (files + files / 10 + PRIVATE_BYTES).div_ceil(1 << 20);
        json!({
            "metadata": self.metadata(unit),
            "spec": {
                "accessModes": ["ReadWriteOnce"],
                "storageClassName": template.kubernetes.storage_class,
                "resources": {"requests": {"storage": format!("{mebibytes}Mi")}},
            },
        })
    }

    pub(super) fn describe_pod(&self, unit: &str, template: &Template) -> Value {
        let is_kept = template.kept.is_some();
        let settings = GuestSettings {
            in_pod: true,
            root_files: if is_kept { RootFiles::Saved } else { RootFiles::Nowhere },
            // An init container finds out which user that is.
            image_user: template.has_chosen_image().then(String::new),
            ..guest_settings(template)
        };
        let durable = stored_folders(template).chain([("private", PRIVATE_FOLDER)]);
        let mut mounts: Vec<_> = durable
            .map(|(part, folder)| json!({"name": "durable", "subPath": part, "mountPath": folder}))
            .collect();
        mounts.push(json!({"name": "guest", "mountPath": GUEST_FOLDER, "readOnly": true}));
        let mut volumes = vec![
            json!({"name": "durable", "persistentVolumeClaim": {"claimName": name(unit)}}),
            json!({"name": "guest", "emptyDir": {}}),
        ];
        let accounts =
            [("passwd", PASSWD), ("group", GROUP)].into_iter().filter(|_| needs_accounts(template));
        for (file, path) in accounts.chain([(CORES_FILE, ONLINE_CORES)]) {
            mounts.push(json!({"name": "guest", "subPath": file, "mountPath": path, "readOnly": true}));
        }
        // Under gVisor, the guest needs the kernel's own figures to enforce the limit on memory.
        for file in ["meminfo", "cpuinfo"].into_iter().filter(|_| template.runtime.is_none()) {
            mounts.push(json!({"name": "trust", "subPath": file, "mountPath": format!("/proc/{file}"), "readOnly": true}));
        }
        for (index, mount) in template.volumes.iter().enumerate() {
            let Volume::Claim(claim) = &mount.volume else { continue };
            let name = format!("shared-{index}");
            volumes
                .push(json!({"name": name, "persistentVolumeClaim": {"claimName": claim, "readOnly": true}}));
            mounts.push(json!({"name": name, "mountPath": mount.folder, "readOnly": true}));
        }
        // Files in memory belong to no process, so no kill frees them: they must stay well below the limit.
        let in_memory = [
            ("shm", "/dev/shm", template.memory / 8),
            ("run", RUN_FOLDER, 64 << 10),
            ("trust", TRUST_FOLDER, 4 << 20),
        ];
        for (volume, folder, bytes) in in_memory {
            // The size is rounded up to whole pages, or a full volume would be over its limit, and the
            // pod evicted.
            let bytes = bytes.next_multiple_of(64 << 10);
            volumes.push(
                json!({"name": volume, "emptyDir": {"medium": "Memory", "sizeLimit": bytes.to_string()}}),
            );
            mounts.push(json!({"name": volume, "mountPath": folder}));
        }

        let placement = &template.kubernetes;
        let cores = |cpus: f64| format!("{}m", (cpus * 1000.0).ceil());
        let host_limits = HostLimits::of(template, isolation(template));
        let mut resources = json!({
            "limits": {"memory": host_limits.memory.to_string(), "cpu": cores(template.cpus)},
            "requests": {
                "memory": placement.memory_request.unwrap_or(template.memory).min(template.memory).to_string(),
                "cpu": cores(placement.cpu_request.unwrap_or(template.cpus * CPU_SHARE).min(template.cpus)),
            },
        });
        if is_kept {
            // Root can get round the guest's watch, and its root file system is on the node's disk.
            resources["limits"]["ephemeral-storage"] = (2 * template.disk + PRIVATE_BYTES).to_string().into();
            resources["requests"]["ephemeral-storage"] = PRIVATE_BYTES.to_string().into();
        }
        let mut init_containers = self.init_containers(template, &settings);
        for container in &mut init_containers {
            container["resources"] = resources.clone();
        }
        let mut sandbox = self.container(CONTAINER, &image_of(template), &[GUEST_PROGRAM, "init"], is_kept);
        if template.has_chosen_image() {
            // The guest then starts in the image's own working folder, which is how it learns of it.
            sandbox["workingDir"] = Value::Null;
        }
        sandbox["securityContext"]["capabilities"]["add"] = capabilities(template).collect();
        sandbox["args"] = json!(settings.to_args());
        sandbox["volumeMounts"] = json!(mounts);
        sandbox["resources"] = resources;
        let mut spec = self.spec(sandbox, template);
        spec["initContainers"] = json!(init_containers);
        spec["volumes"] = json!(volumes);
        json!({"metadata": self.metadata(unit), "spec": spec})
    }

    /// The first of these brings the guest. The others run it in the sandbox's image, to read what the
    /// sandbox's own container will not see.
    fn init_containers(&self, template: &Template, settings: &GuestSettings) -> Vec<Value> {
        let guest_mount = json!({"name": "guest", "mountPath": GUEST_FOLDER});
        let install =
            ["berth", "in-pod", "install", &settings.cores.to_string(), &settings.memory_bytes.to_string()];
        let mut installer = self.container("guest", &self.guest_image, &install, false);
        installer["volumeMounts"] = json!([guest_mount, {"name": "trust", "mountPath": TRUST_FOLDER}]);
        let step = |name| {
            let mut container =
                self.container(name, &image_of(template), &[GUEST_PROGRAM, "prepare-pod", name], false);
            container["args"] = json!(settings.to_args());
            container["volumeMounts"] = json!([guest_mount]);
            container
        };
        let mut containers = vec![installer];
        containers.extend(needs_accounts(template).then(|| step("accounts")));
        if template.has_chosen_image() {
            let mut user = step("user");
            user["securityContext"]["runAsUser"] = Value::Null;
            user["securityContext"]["runAsGroup"] = Value::Null;
            let mut seed = step("seed");
            let seeded =
                DURABLE_FOLDERS.into_iter().filter(|(_, folder)| settings.seeded_folders().contains(folder));
            let targets = seeded.map(|(part, folder)| (part, format!("{NEW_ROOT}{folder}")));
            let stored = targets.chain([("private", PRIVATE_FOLDER.into())]);
            let mounts =
                stored.map(|(part, folder)| json!({"name": "durable", "subPath": part, "mountPath": folder}));
            seed["volumeMounts"] = mounts.chain([guest_mount.clone()]).collect();
            seed["securityContext"]["capabilities"]["add"] = json!(["DAC_OVERRIDE"]);
            containers.extend([user, seed]);
        }
        containers
    }

    pub(super) fn container(&self, name: &str, image: &str, command: &[&str], writable: bool) -> Value {
        json!({
            "name": name,
            "image": image,
            "imagePullPolicy": self.settings.image_pull_policy,
            "command": command,
            "workingDir": "/",
            // Anyone may write this file, on the node's disk, so it is where only the guest can reach.
            "terminationMessagePath": format!("{RUN_FOLDER}/last-words"),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "runAsUser": 0,
                "runAsGroup": 0,
                "readOnlyRootFilesystem": !writable,
                "allowPrivilegeEscalation": false,
                "capabilities": {"drop": ["ALL"]},
            },
        })
    }

    pub(super) fn spec(&self, container: Value, template: &Template) -> Value {
        json!({
            "containers": [container],
            "runtimeClassName": template.runtime,
            "nodeSelector": template.kubernetes.node_selector,
            "tolerations": template.kubernetes.tolerations,
            "imagePullSecrets": Value::from_iter(self.settings.image_pull_secrets.iter().map(|name| json!({"name": name}))),
            // A guest that ends is a stop that the service must know of.
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": STOP_SECONDS,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "hostname": HOST_NAME,
            // The guest answers lookups itself.
            "dnsPolicy": "None",
            "dnsConfig": {"nameservers": [NAME_SERVER]},
            "securityContext": {
                "seccompProfile": {"type": "RuntimeDefault"},
                "sysctls": [{"name": "kernel.shm_rmid_forced", "value": "1"}, {"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}],
            },
        })
    }
}
