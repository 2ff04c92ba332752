//! What the guest does only under gVisor, which is a kernel of its own.
//!
//! The host's cgroup holds all of gVisor, so a limit that is met there ends the whole sandbox. The service
//! therefore sets the host's limits higher than the template's, and the guest enforces the template's.

mod killer;
mod shared_memory;
mod usage;
mod watch;

use std::sync::LazyLock;

pub(crate) use self::{usage::Usage, watch::LimitWatch};

/// Returns whether the sandbox's kernel is gVisor's.
pub(crate) fn is_kernel() -> bool {
    static IS_KERNEL: LazyLock<bool> = LazyLock::new(|| {
        let names = rustix::system::uname();
        // gVisor claims a fixed date for its build, and its later releases also give their name.
        names.version().to_string_lossy().contains("Sun Jan 10 15:06:54 PST 2016")
            || names.release().to_string_lossy().contains("gvisor")
    });
    *IS_KERNEL
}
