//! Checks that this host can run sandboxes, and says how to mend what it lacks.

use crate::{
    Config, DataDir, Finding, Verdict,
    domain::Label,
    host::Disk,
    reserve::{Disks, Role},
    runtime,
};

/// Looks at the engine, the disks and each template's image. It changes nothing.
pub async fn examine_host(config: &Config, data: Option<&DataDir>) -> Vec<Finding> {
    let examine_disks = |runtime: Option<&dyn runtime::Runtime>| {
        Disks::new(config, data, runtime).measure().map(|(role, disk)| role.examine(disk)).collect::<Vec<_>>()
    };
    let runtime = match runtime::connect(config, "doctor", false, None).await {
        Ok(runtime) => runtime,
        Err(error) => return [vec![Finding::new(Verdict::Broken, error)], examine_disks(None)].concat(),
    };
    let mut findings = runtime.findings();
    findings.extend(examine_disks(Some(&*runtime)));
    if let Err(error) = crate::listener::tls(config) {
        findings.push(Finding::new(Verdict::Broken, error));
    }
    if let Err(error) = config.check_sharing() {
        findings.push(Finding::new(Verdict::Broken, error));
    }
    // On Kubernetes the images are not checked, because only a node can tell whether it can have an
    // image.
    for (name, template) in config.templates.iter().filter(|_| config.kubernetes.is_none()) {
        findings.push(match runtime.check(template).await {
            Ok(_) => {
                let limit = runtime.disk_limit(template).label();
                Finding::new(
                    Verdict::Fine,
                    format!(
                        "template {name}: image {} is ready, and its disk limit is {limit}",
                        template.image
                    ),
                )
            }
            Err(error) => Finding::new(Verdict::Broken, format!("template {name}: {error}")),
        });
    }
    findings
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
