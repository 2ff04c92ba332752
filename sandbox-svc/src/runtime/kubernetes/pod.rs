//! What a sandbox's pod and claim look like. Every hardening decision is in this file, and all of it
//! passes the `baseline` Pod Security Standard.

use berth_proto::{
    sandbox::{
        DURABLE_FOLDERS, GUEST_FOLDER, GUEST_PROGRAM, GuestSettings, PRIVATE_FOLDER, RUN_FOLDER, TRUST_FOLDER,
    },
    v1::Isolation,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{KubernetesRuntime, STOP_SECONDS};
use crate::{
    config::Template,
    runtime::{
        INSTANCE_LABEL, Result, RuntimeError, UNIT_LABEL, capabilities, is_unit,
        isolation::{HostLimits, promised_by},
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

pub(super) fn typed<T: DeserializeOwned>(description: Value) -> Result<T> {
    serde_json::from_value(description)
        .map_err(|cause| RuntimeError::Refused(format!("cannot describe the sandbox: {cause}")))
}

impl KubernetesRuntime {
    fn metadata(&self, unit: &str) -> Value {
        json!({"name": name(unit), "labels": {INSTANCE_LABEL: self.instance, UNIT_LABEL: unit}})
    }

    pub(super) fn describe_claim(&self, unit: &str, template: &Template) -> Value {
        let mebibytes = (template.disk + template.disk / 10 + PRIVATE_BYTES).div_ceil(1 << 20);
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
        let settings = GuestSettings {
            memory_bytes: template.memory,
            pids: template.pids.into(),
            disk_bytes: template.disk,
            root: template.root,
            in_pod: true,
            ..Default::default()
        };
        let durable = DURABLE_FOLDERS.into_iter().chain([("private", PRIVATE_FOLDER)]);
        let mut mounts: Vec<_> = durable
            .map(|(part, folder)| json!({"name": "durable", "subPath": part, "mountPath": folder}))
            .collect();
        mounts.push(json!({"name": "guest", "mountPath": GUEST_FOLDER, "readOnly": true}));
        let mut volumes = vec![
            json!({"name": "durable", "persistentVolumeClaim": {"claimName": name(unit)}}),
            json!({"name": "guest", "emptyDir": {}}),
        ];
        // Files in memory belong to no process, so no kill frees them: they must stay well below the limit.
        let in_memory = [
            ("tmp", "/tmp", template.memory / 4),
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
        if template.root {
            // Root can get round the guest's watch, and its root file system is on the node's disk.
            resources["limits"]["ephemeral-storage"] = (2 * template.disk + PRIVATE_BYTES).to_string().into();
            resources["requests"]["ephemeral-storage"] = PRIVATE_BYTES.to_string().into();
        }
        let mut installer =
            self.container("guest", &self.guest_image, &["berth", "in-pod", "install"], false);
        installer["volumeMounts"] = json!([{"name": "guest", "mountPath": GUEST_FOLDER}]);
        installer["resources"] = resources.clone();
        let mut sandbox = self.container(CONTAINER, &template.image, &[GUEST_PROGRAM, "init"], template.root);
        sandbox["securityContext"]["capabilities"]["add"] = capabilities(template).collect();
        sandbox["args"] = json!(settings.to_args());
        sandbox["volumeMounts"] = json!(mounts);
        sandbox["resources"] = resources;
        let mut spec = self.spec(sandbox, template);
        spec["initContainers"] = json!([installer]);
        spec["volumes"] = json!(volumes);
        json!({"metadata": self.metadata(unit), "spec": spec})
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
            "hostname": "sandbox",
            // Names are looked up by the service's proxy.
            "dnsPolicy": "None",
            "dnsConfig": {"nameservers": ["127.0.0.1"]},
            "securityContext": {
                "runAsUser": 0,
                "runAsGroup": 0,
                "seccompProfile": {"type": "RuntimeDefault"},
                "sysctls": [{"name": "kernel.shm_rmid_forced", "value": "1"}],
            },
        })
    }
}
