//! Holds each sandbox to the isolation that its template asks for. An engine can accept a runtime's name and
//! use another, so the guest is asked which kernel it has, before it runs anything of its user's.

use berth_proto::v1::{Cause, Isolation, Reason};
use tracing::warn;

use super::{Sandboxes, driver::Driver};
use crate::{
    config::Template,
    domain::{CallError, Record, Transition},
    link::Link,
};

impl Sandboxes {
    /// Returns the isolation of a guest that has just started, or fails if it is not the template's.
    pub(super) fn confirm_isolation(&self, link: &Link, template: &Template) -> Result<Isolation, CallError> {
        let expected = self.runtime.isolation(template);
        let kernel = link.greeting().kernel.clone().unwrap_or_default();
        let is_hosts = self.runtime.host_kernel().is_none_or(|release| release == kernel.release);
        let runtime = template.runtime.as_deref().unwrap_or("runsc");
        let message = match (expected, kernel.gvisor) {
            (Isolation::Gvisor, true) | (Isolation::Container, false) => return Ok(expected),
            (Isolation::Vm, false) if !is_hosts => return Ok(expected),
            (_, true) => "the sandbox started under gVisor, which needs other limits than Berth gave it; \
                 set the template's `runtime` to a name with `runsc` or `gvisor` in it"
                .to_owned(),
            (_, false) => format!(
                "the runtime {runtime:?} was ignored, and the sandbox started on the host's kernel (Linux {}), so it \
                 was not used; check which program the engine runs under that name",
                kernel.release
            ),
        };
        Err(CallError::new(Reason::SandboxFailed, message))
    }
}

impl Driver {
    /// Stops a sandbox whose template has come to name a runtime with a kernel of its own, and says whether
    /// it did. A template that names none ends no command for the sake of a better default.
    pub(super) async fn stop_if_less_isolated(&mut self, record: &Record) -> Result<bool, CallError> {
        let template = self.sandboxes.template_or_default(record);
        let wanted = self.sandboxes.runtime.isolation(&template);
        let is_demanded = template.runtime.is_some() && wanted != Isolation::Container;
        if !is_demanded || record.details.isolation == i32::from(wanted) {
            return Ok(false);
        }
        warn!("the template now asks for another isolation; the next call restarts the sandbox with it");
        self.end(Transition::Stop(Cause::TemplateChanged)).await?;
        Ok(true)
    }
}
