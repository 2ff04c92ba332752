//! The words in which a command's result tells of the limits that were met while it ran.

use berth_proto::{
    sandbox::GuestSettings,
    v1::{Notice, NoticeKind},
};

use super::notice;
use crate::{gvisor, size};

pub(super) fn killed_for_memory(settings: &GuestSettings, kills: u64) -> Notice {
    let limit = size(settings.memory_bytes);
    let killer = if gvisor::is_kernel() { "Berth" } else { "the kernel" };
    let message = format!(
        "The sandbox reached its memory limit of {limit}, and {killer} killed {kills} of its processes."
    );
    notice(NoticeKind::MemoryLimit, message)
}

pub(super) fn ended_by_host(settings: &GuestSettings) -> Notice {
    let message = format!(
        "The sandbox last stopped because it went far past its memory limit of {}, and its host ended it; \
         its files are kept, except those in /tmp.",
        size(settings.memory_bytes)
    );
    notice(NoticeKind::MemoryLimit, message)
}

pub(super) fn killed_for_processes(settings: &GuestSettings) -> Notice {
    let pids = settings.pids;
    let message =
        format!("The command passed the sandbox's limit of {pids} processes and threads, and was killed.");
    notice(NoticeKind::ProcessLimit, message)
}

pub(super) fn at_process_limit(settings: &GuestSettings) -> Notice {
    let pids = settings.pids;
    let message = if gvisor::is_kernel() {
        format!(
            "The sandbox was at or just under its limit of {pids} processes and threads; \
             gVisor does not say whether any could not start."
        )
    } else if settings.in_pod {
        "The sandbox reached its node's limit on processes and threads, so some could not start.".into()
    } else {
        format!("The sandbox reached its limit of {pids} processes and threads, so some could not start.")
    };
    notice(NoticeKind::ProcessLimit, message)
}

pub(super) fn at_disk_limit(settings: &GuestSettings) -> Notice {
    let limit = size(settings.disk_bytes);
    notice(
        NoticeKind::DiskLimit,
        format!("The sandbox reached its disk limit of {limit}; delete files to go on."),
    )
}

pub(super) fn host_is_full() -> Notice {
    let message = "The host's disk is nearly full, so the sandbox cannot use all of its disk limit; \
                   delete files, or ask the operator for more room.";
    notice(NoticeKind::DiskLimit, message.into())
}

pub(super) fn paused_for_host() -> Notice {
    let message =
        "The command was paused for a time, since the service was down and the host's disk was nearly full.";
    notice(NoticeKind::DiskLimit, message.into())
}
