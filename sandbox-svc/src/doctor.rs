//! Checks that this host can run sandboxes, and says how to mend what it lacks.

use crate::{Config, runtime, words};

/// The result of one check.
#[derive(Clone, Debug)]
pub struct Finding {
    /// How it went.
    pub verdict: Verdict,
    /// What was found and, unless it is fine, the remedy.
    pub text: String,
}

/// How a check went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Nothing to do.
    Fine,
    /// Sandboxes run, with less protection than they could have.
    Warning,
    /// Sandboxes cannot run.
    Broken,
}

impl Finding {
    /// A finding.
    pub fn new(verdict: Verdict, text: impl ToString) -> Self {
        Self { verdict, text: text.to_string() }
    }
}

/// Looks at the engine and at each template's image. It changes nothing.
pub async fn examine_host(config: &Config) -> Vec<Finding> {
    let runtime = match runtime::connect(config, "doctor", false, None).await {
        Ok(runtime) => runtime,
        Err(error) => return vec![Finding::new(Verdict::Broken, error)],
    };
    let mut findings = runtime.findings();
    findings.extend(crate::listener::tls(config).err().map(|error| Finding::new(Verdict::Broken, error)));
    findings.extend(config.check_sharing().err().map(|error| Finding::new(Verdict::Broken, error)));
    // Only a node can tell whether it can have an image.
    for (name, template) in config.templates.iter().filter(|_| config.kubernetes.is_none()) {
        findings.push(match runtime.check(template).await {
            Ok(_) => {
                let limit = words(runtime.disk_limit(template));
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
