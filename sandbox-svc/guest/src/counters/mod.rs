//! What the sandbox uses, and how often it has met its limits.

mod cgroup;

use std::{io, sync::Arc};

use berth_proto::sandbox::GuestSettings;

use self::cgroup::Cgroup;
use crate::gvisor::{self, LimitWatch};

/// On Linux the container's cgroup enforces the limits and counts. Under gVisor the guest does both.
pub(crate) struct Counters {
    cgroup: Cgroup,
    watch: Option<Arc<LimitWatch>>,
}

impl Counters {
    pub(crate) fn start(settings: &GuestSettings) -> io::Result<Self> {
        let watch = gvisor::is_kernel().then(|| LimitWatch::start(settings)).transpose()?;
        Ok(Self { cgroup: Cgroup::find(), watch })
    }

    /// Returns the watch on the limits, which only a sandbox under gVisor has.
    pub(crate) fn watch(&self) -> Option<&Arc<LimitWatch>> {
        self.watch.as_ref()
    }

    /// Returns how many processes have been killed at the memory limit.
    pub(crate) fn oom_kills(&self) -> u64 {
        self.watch().map_or_else(|| self.cgroup.oom_kills(), |watch| watch.kills())
    }

    /// Returns a count that rises whenever the process limit is met.
    pub(crate) fn times_at_process_limit(&self) -> u64 {
        self.watch().map_or_else(|| self.cgroup.refused_forks(), |watch| watch.times_at_process_limit())
    }

    pub(crate) fn memory_bytes(&self) -> u64 {
        self.watch().map_or_else(|| self.cgroup.memory_bytes(), |watch| watch.memory_bytes())
    }

    pub(crate) fn cpu_millis(&self) -> u64 {
        self.cgroup.cpu_millis()
    }

    /// Returns the number of processes and threads.
    pub(crate) fn pids(&self) -> u64 {
        if self.watch.is_some() { gvisor::Usage::read().tasks } else { self.cgroup.pids() }
    }
}
