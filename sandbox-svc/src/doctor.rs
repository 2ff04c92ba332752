//! Checks that this host can run sandboxes, and says how to mend what it lacks.

use crate::{
    Config, DataDir, Finding, Verdict,
    domain::Label,
    host::Disk,
    reserve::{Disks, Role},
    runtime,
};

/// What a look at the host has found.
pub struct Examination {
    /// The result of each check.
    pub findings: Vec<Finding>,
    /// The templates for which nothing that was found keeps a sandbox from starting.
    pub ready_templates: Vec<String>,
}

/// Looks at the engine, the disks and each template's image. It changes nothing.
pub async fn examine_host(config: &Config, data: Option<&DataDir>) -> Examination {
    let examine_disks = |runtime: Option<&dyn runtime::Runtime>| {
        Disks::new(config, data, runtime).measure().map(|(role, disk)| role.examine(disk)).collect::<Vec<_>>()
    };
    let runtime = match runtime::connect(config, "doctor", false, None).await {
        Ok(runtime) => runtime,
        Err(error) => {
            let findings = [vec![Finding::new(Verdict::Broken, error)], examine_disks(None)].concat();
            return Examination { findings, ready_templates: Vec::new() };
        }
    };
    let mut findings = runtime.findings();
    let can_confine = findings.iter().all(|finding| finding.verdict != Verdict::Broken);
    findings.extend(examine_disks(Some(&*runtime)));
    if let Err(error) = crate::listener::tls(config) {
        findings.push(Finding::new(Verdict::Broken, error));
    }
    if let Err(error) = config.check_sharing() {
        findings.push(Finding::new(Verdict::Broken, error));
    }
    let mut ready_templates = Vec::new();
    for (name, template) in &config.templates {
        if let Err(error) = runtime.check(template).await {
            findings.push(Finding::new(Verdict::Broken, format!("template {name}: {error}")));
            continue;
        }
        ready_templates.extend(can_confine.then(|| name.clone()));
        // On Kubernetes the image has not been checked, because only a node can tell whether it can have it.
        if config.kubernetes.is_none() {
            let limit = runtime.disk_limit(template).label();
            let text =
                format!("template {name}: image {} is ready, and its disk limit is {limit}", template.image);
            findings.push(Finding::new(Verdict::Fine, text));
        }
    }
    Examination { findings, ready_templates }
}

/// Looks at the disks of a service that may run elsewhere, as its metrics show them.
pub fn examine_metrics(text: &str) -> Vec<Finding> {
    let examine = |role: Role| {
        let value = |name| {
            let start = format!("berth_disk_{name}_bytes{{disk=\"{}\"}} ", role.name());
            text.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok())
        };
        Some(role.examine(Disk { free: value("free")?, size: value("size")? }))
    };
    Role::ALL.into_iter().filter_map(examine).collect()
}
