//! What the engine says of its host, and whether sandboxes can be confined there.

use std::env::consts::ARCH;

use bollard::models::{SystemInfo, SystemInfoCgroupDriverEnum, SystemInfoCgroupVersionEnum, SystemVersion};

use crate::{
    Finding, Verdict,
    runtime::{Result, RuntimeError},
};

const OLDEST_API: (u32, u32) = (1, 41);
const DELEGATION: &str = "if the engine is rootless, use cgroup v2 and have systemd delegate it";

pub(super) struct Host {
    pub(super) info: SystemInfo,
    pub(super) is_podman: bool,
    api_version: String,
    /// Whether the host is known to have no swap space, so that there is none to limit.
    lacks_swap: bool,
}

impl Host {
    pub(super) fn new(version: SystemVersion, info: SystemInfo, lacks_swap: bool) -> Self {
        let is_podman =
            version.components.iter().flatten().any(|component| component.name.contains("Podman"));
        Self { info, is_podman, api_version: version.api_version.unwrap_or_default(), lacks_swap }
    }

    /// The engine's name, for messages.
    pub(super) fn product(&self) -> &'static str {
        if self.is_podman { "Podman" } else { "Docker" }
    }

    pub(super) fn has_security_option(&self, name: &str) -> bool {
        let wanted = format!("name={name}");
        let mut options = self.info.security_options.iter().flatten();
        options.any(|option| option.split(',').next() == Some(&wanted) && !option.contains("unconfined"))
    }

    pub(super) fn findings(&self, endpoint: &str) -> Vec<Finding> {
        let product = self.product();
        let version = self.info.server_version.as_deref().unwrap_or("?");
        let api = &self.api_version;
        let numbers =
            api.split_once('.').and_then(|(major, minor)| Some((major.parse().ok()?, minor.parse().ok()?)));
        if numbers < Some(OLDEST_API) {
            let text = format!(
                "{product} {version} has API {api}, and Berth needs 1.41; upgrade to Docker 20.10 or Podman 5, or later"
            );
            return vec![Finding::new(Verdict::Broken, text)];
        }
        let cgroup = self.info.cgroup_version.map(|version| version.to_string()).unwrap_or_default();
        let text = format!("{product} {version} answers at {endpoint} (API {api}, cgroup v{cgroup})");
        let mut findings = vec![Finding::new(Verdict::Fine, text)];
        findings.extend(self.faults().into_iter().map(|fault| Finding::new(Verdict::Broken, fault)));
        if !self.has_security_option("seccomp") {
            let text = format!("{product} applies no seccomp filter; enable its default profile");
            findings.push(Finding::new(Verdict::Warning, text));
        }
        findings
    }

    /// Lists what keeps sandboxes from running, or from being confined, each with its remedy.
    fn faults(&self) -> Vec<String> {
        let info = &self.info;
        let product = self.product();
        let mut faults = Vec::new();
        if let Some(theirs) = info.architecture.as_deref().map(rust_name).filter(|&theirs| theirs != ARCH) {
            faults.push(format!(
                "{product}'s host is {theirs}, and this `berth` carries a guest for {ARCH}; use a `berth` built for {theirs}"
            ));
        }
        // Podman always says that it cannot limit the CPU. It fails to start a container if that is true.
        let limits_cpu = info.cpu_cfs_quota.filter(|_| !self.is_podman);
        for (works, limit, controller) in [
            (info.memory_limit, "memory", "memory"),
            (limits_cpu, "CPU", "cpu"),
            (info.pids_limit, "processes", "pids"),
        ] {
            if works == Some(false) {
                faults.push(format!(
                    "{product} cannot limit {limit} on this host; enable the `{controller}` cgroup controller, and {DELEGATION}"
                ));
            }
        }
        // Under cgroup v2, which has a swap limit, Podman can still report that there is none.
        let is_misreported = self.is_podman && info.cgroup_version == Some(SystemInfoCgroupVersionEnum::_2);
        if info.swap_limit == Some(false) && !self.lacks_swap && !is_misreported {
            faults.push(format!(
                "{product} cannot limit swap on this host, so a sandbox could pass its memory limit; \
                 boot the host with `swapaccount=1`, or use cgroup v2"
            ));
        }
        let has_delegation = info.cgroup_version == Some(SystemInfoCgroupVersionEnum::_2)
            && info.cgroup_driver == Some(SystemInfoCgroupDriverEnum::SYSTEMD);
        if self.has_security_option("rootless") && !has_delegation {
            faults.push(format!(
                "rootless {product} ignores every limit here; use cgroup v2, and start it in a systemd user session"
            ));
        }
        faults
    }

    /// Fails if a warning from the creation of a container says that the engine left out one of its limits.
    pub(super) fn check_warnings(&self, warnings: &[String]) -> Result<()> {
        let drops_limit = |warning: &&String| {
            let text = warning.to_ascii_lowercase();
            let is_harmless = text.contains("swap") && self.lacks_swap;
            ["discard", "not support", "ignored"].iter().any(|words| text.contains(words)) && !is_harmless
        };
        match warnings.iter().find(drops_limit) {
            None => Ok(()),
            Some(warning) => Err(RuntimeError::Refused(format!(
                "{} would run the sandbox without one of its limits ({warning}); enable that cgroup controller, and {DELEGATION}",
                self.product()
            ))),
        }
    }

    pub(super) fn check_cpus(&self, cpus: f64) -> Result<()> {
        match self.info.ncpu {
            Some(cores) if cpus > cores as f64 => Err(RuntimeError::Refused(format!(
                "`cpus` is {cpus}, and {}'s host has {cores}; lower it in the template",
                self.product()
            ))),
            _ => Ok(()),
        }
    }
}

/// Podman names architectures as Go does, and Docker as `uname` does.
fn rust_name(architecture: &str) -> &str {
    match architecture {
        "amd64" => "x86_64",
        "arm64" => "aarch64",
        other => other,
    }
}

#[cfg(test)]
pub(super) mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A host that can do everything, but for `changes`.
    pub(in crate::runtime::docker) fn host(product: &str, changes: Value) -> Host {
        let mut info = json!({
            "Architecture": ARCH, "MemoryLimit": true, "SwapLimit": true, "CpuCfsQuota": true, "PidsLimit": true,
            "CgroupVersion": "2", "CgroupDriver": "systemd", "SecurityOptions": ["name=seccomp,profile=builtin"],
            "DefaultRuntime": "runc", "Runtimes": {"runc": {"path": "runc"}},
        });
        info.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let version = json!({"ApiVersion": "1.41", "Components": [{"Name": product, "Version": "1"}]});
        Host::new(serde_json::from_value(version).unwrap(), serde_json::from_value(info).unwrap(), false)
    }

    #[test]
    fn a_host_that_cannot_confine_a_sandbox_is_refused_with_the_remedy() {
        let rootless = json!(["name=seccomp", "name=rootless"]);
        let cases = [
            ("Engine", json!({"SwapLimit": false}), "swapaccount=1"),
            ("Engine", json!({"CpuCfsQuota": false}), "`cpu` cgroup"),
            ("Engine", json!({"PidsLimit": false}), "`pids` cgroup"),
            ("Engine", json!({"MemoryLimit": false}), "`memory` cgroup"),
            ("Engine", json!({"Architecture": "s390x"}), "built for s390x"),
            ("Podman Engine", json!({"SecurityOptions": rootless, "CgroupVersion": "1"}), "use cgroup v2"),
            (
                "Podman Engine",
                json!({"SecurityOptions": rootless, "CgroupDriver": "cgroupfs"}),
                "user session",
            ),
        ];
        for (product, changes, remedy) in cases {
            let findings = host(product, changes).findings("here");
            assert_eq!(findings[1].verdict, Verdict::Broken);
            assert!(findings[1].text.contains(remedy), "{findings:?}");
        }
    }

    #[test]
    fn what_only_looks_like_a_fault_is_accepted() {
        let go_name = if ARCH == "x86_64" { "amd64" } else { "arm64" };
        let podman =
            host("Podman Engine", json!({"CpuCfsQuota": false, "SwapLimit": false, "Architecture": go_name}));
        let without_swap = Host { lacks_swap: true, ..host("Engine", json!({"SwapLimit": false})) };
        for host in [podman, without_swap] {
            assert_eq!(host.faults(), [""; 0]);
        }
    }

    #[test]
    fn a_warning_that_a_limit_was_dropped_is_a_refusal() {
        let swap = "Your kernel does not support swap limit capabilities or the cgroup is not mounted.";
        let mut host = host("Engine", json!({}));
        assert!(host.check_warnings(&["PIDs limit discarded.".into()]).is_err());
        assert!(host.check_warnings(&[swap.into()]).is_err());
        assert!(host.check_warnings(&["IPv4 forwarding is disabled.".into()]).is_ok());
        host.lacks_swap = true;
        assert!(host.check_warnings(&[swap.into()]).is_ok());
    }
}
