//! Keeps the figures in the sandbox's `/proc/meminfo` current.

use std::{fs::File, io, os::unix::fs::FileExt, sync::Arc, time::Duration};

use berth_system::machine::{MEMINFO, meminfo, replacement};

use crate::process::Processes;

const WHILE_BUSY: Duration = Duration::from_millis(200);
const WHILE_IDLE: Duration = Duration::from_secs(1);

pub(crate) fn keep_current(processes: Arc<Processes>, limit_bytes: u64) -> io::Result<()> {
    let file = File::options().write(true).open(replacement(MEMINFO))?;
    tokio::spawn(async move {
        loop {
            let (_, commands) = processes.clock.read();
            tokio::time::sleep(if commands > 0 { WHILE_BUSY } else { WHILE_IDLE }).await;
            let _ = file.write_all_at(meminfo(limit_bytes, processes.counters.memory_bytes()).as_bytes(), 0);
        }
    });
    Ok(())
}
