//! Which isolation a runtime gives, and what the host's limits must then be.

use berth_proto::v1::Isolation;

use crate::config::Template;

const MIB: u64 = 1 << 20;
/// The memory of gVisor's own kernel and file server.
const GVISOR_MEMORY: u64 = 128 * MIB;
/// What one core can fill between two of the guest's readings, when the host is busy.
const GVISOR_MEMORY_PER_CPU: u64 = 256 * MIB;
/// Each process gets a turn before the guest does, and gVisor hands out memory in blocks of 2 MiB.
const GVISOR_MEMORY_PER_PID: u64 = 6 * MIB;
/// gVisor runs several threads on the host for each of the sandbox's, and some hundreds of its own.
const GVISOR_THREADS_PER_PID: u64 = 8;
const GVISOR_THREADS: u64 = 512;
/// The highest process limit that Linux accepts.
const MOST_PIDS: u64 = 1 << 22;

/// Returns the isolation that a runtime's name, or the path of its program, promises.
pub(super) fn promised_by(name: &str) -> Isolation {
    let name = name.to_ascii_lowercase();
    if name.contains("runsc") || name.contains("gvisor") {
        Isolation::Gvisor
    } else if name.contains("kata") {
        Isolation::Vm
    } else {
        Isolation::Container
    }
}

/// The limits that the host's kernel puts on a whole sandbox.
pub(super) struct HostLimits {
    pub(super) memory: u64,
    pub(super) pids: u64,
}

impl HostLimits {
    /// Under gVisor, a limit that is met on the host ends the whole sandbox. So the guest enforces the
    /// template's limits, and these are a ceiling above them.
    pub(super) fn of(template: &Template, isolation: Isolation) -> Self {
        let pids = u64::from(template.pids);
        if isolation != Isolation::Gvisor {
            return Self { memory: template.memory, pids };
        }
        let for_cpus = GVISOR_MEMORY_PER_CPU * template.cpus.ceil() as u64;
        Self {
            memory: template.memory + GVISOR_MEMORY + for_cpus + GVISOR_MEMORY_PER_PID * pids,
            pids: (GVISOR_THREADS + GVISOR_THREADS_PER_PID * pids).min(MOST_PIDS),
        }
    }
}
