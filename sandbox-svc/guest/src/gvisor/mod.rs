//! What the guest does only under gVisor, which is a kernel of its own.
//!
//! The host's cgroup holds all of gVisor, so a limit that is met there ends the whole sandbox. The service
//! therefore sets the host's limits higher than the template's, and the guest enforces the template's.

mod killer;
mod shared_memory;
mod usage;
mod watch;

use std::{io, sync::LazyLock};

use rustix::thread::{CapabilitySet, capabilities, remove_capability_from_bounding_set, set_capabilities};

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

/// Mounts the sandbox's own description of its machine, if the guest may. On Linux, that is done from outside.
pub(crate) fn describe_machine() -> io::Result<()> {
    if is_kernel() && capabilities(None)?.effective.contains(CapabilitySet::SYS_ADMIN) {
        usage::MemoryInfo::open()?;
        berth_system::machine::mount_replacements()?;
    }
    Ok(())
}

/// Gives up the capabilities that only the set-up of the mounts and the network needs, so that root's commands
/// never get them. A container has them only if it was meant for gVisor. No other thread may exist yet.
pub(crate) fn drop_set_up_rights() -> io::Result<()> {
    let for_set_up = CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN | CapabilitySet::SETPCAP;
    let mut sets = capabilities(None)?;
    if !sets.permitted.contains(CapabilitySet::SETPCAP) {
        return Ok(());
    }
    for_set_up.iter().try_for_each(remove_capability_from_bounding_set)?;
    sets.effective -= for_set_up;
    sets.permitted -= for_set_up;
    sets.inheritable -= for_set_up;
    Ok(set_capabilities(None, sets)?)
}
