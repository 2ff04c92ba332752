//! Chooses the OCI runtime, such as runc or gVisor's runsc, that runs a template's containers.

use berth_proto::v1::Isolation;

use super::host::Host;
use crate::{
    config::Template,
    runtime::{Result, RuntimeError, isolation::promised_by},
};

/// The name under which gVisor's installer registers it.
const GVISOR: &str = "runsc";

impl Host {
    /// Returns the runtime to ask the engine for, or `None` for the engine's default. A template that names
    /// none gets gVisor if the engine has it.
    pub(super) fn runtime_for<'a>(&self, template: &'a Template) -> Option<&'a str> {
        let has_gvisor = !self.is_podman && self.runtime(GVISOR).is_some();
        template.runtime.as_deref().or(has_gvisor.then_some(GVISOR))
    }

    pub(super) fn isolation(&self, template: &Template) -> Isolation {
        self.isolation_of(self.runtime_name(template))
    }

    /// Whether any container of this engine can be under gVisor.
    pub(super) fn has_gvisor(&self) -> bool {
        self.info.runtimes.iter().flatten().any(|(name, _)| self.isolation_of(name) == Isolation::Gvisor)
    }

    fn isolation_of(&self, name: &str) -> Isolation {
        let path = self.runtime(name).and_then(|runtime| runtime.path.as_deref());
        let program = path.and_then(|path| path.rsplit('/').next()).unwrap_or_default();
        match promised_by(name) {
            Isolation::Container => promised_by(program),
            promised => promised,
        }
    }

    /// Fails unless the engine will run the template's containers as the template asks.
    pub(super) fn check_runtime(&self, template: &Template) -> Result<()> {
        let name = self.runtime_name(template);
        let default = self.default_runtime();
        // The engine finds a containerd shim by its name, without listing it.
        let is_known = name == default || self.runtime(name).is_some() || name.starts_with("io.containerd.");
        let refusal = if self.is_podman && name != default {
            format!(
                "Podman ignores the runtime that a client asks for, and would use {default:?} in place of {name:?}; \
                 set `runtime` in its containers.conf and restart it, or use Docker"
            )
        } else if !is_known {
            let mut known: Vec<&str> = self.info.runtimes.iter().flatten().map(|(name, _)| &**name).collect();
            known.sort_unstable();
            format!(
                "Docker has no runtime {name:?}; add it to Docker's daemon.json and restart the service, or choose from: {}",
                known.join(", ")
            )
        } else {
            return Ok(());
        };
        Err(RuntimeError::Refused(refusal))
    }

    fn runtime_name<'a>(&'a self, template: &'a Template) -> &'a str {
        self.runtime_for(template).unwrap_or(self.default_runtime())
    }

    fn default_runtime(&self) -> &str {
        self.info.default_runtime.as_deref().unwrap_or_default()
    }

    fn runtime(&self, name: &str) -> Option<&bollard::models::Runtime> {
        self.info.runtimes.as_ref()?.get(name)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::host::tests::host, *};

    fn template(runtime: Option<&str>) -> Template {
        Template { runtime: runtime.map(Into::into), ..Template::default() }
    }

    #[test]
    fn a_template_gets_gvisor_unless_it_names_a_runtime() {
        let with_gvisor =
            || host("Engine", json!({"Runtimes": {"runc": {}, "runsc": {}, "safe": {"path": "/bin/runsc"}}}));
        let cases = [
            (host("Engine", json!({})), template(None), Isolation::Container),
            (with_gvisor(), template(None), Isolation::Gvisor),
            (with_gvisor(), template(Some("runc")), Isolation::Container),
            (with_gvisor(), template(Some("safe")), Isolation::Gvisor),
            (with_gvisor(), template(Some("io.containerd.kata.v2")), Isolation::Vm),
        ];
        for (host, template, isolation) in cases {
            host.check_runtime(&template).unwrap();
            assert_eq!(host.isolation(&template), isolation, "{template:?}");
        }
    }

    #[test]
    fn podman_runs_only_its_own_default() {
        let podman =
            host("Podman Engine", json!({"DefaultRuntime": "crun", "Runtimes": {"crun": {}, "runsc": {}}}));
        assert_eq!(podman.isolation(&template(None)), Isolation::Container);
        podman.check_runtime(&template(Some("crun"))).unwrap();
        let refusal = podman.check_runtime(&template(Some("runsc"))).unwrap_err();
        assert!(refusal.to_string().contains("containers.conf"));
    }
}
