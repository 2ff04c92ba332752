//! Bounds the memory that calls hold in the guest. It is the sandbox's own memory, so without a
//! bound the kernel would kill the user's commands to make room for it.
//!
//! Each kind of call has a pool of its own, so that downloads which nobody reads delay neither
//! commands nor snapshots. Small requests with small replies are not counted.

mod admission;
mod pool;

use std::{sync::Arc, time::Duration};

use self::pool::LONGEST_WAIT;
pub(crate) use self::pool::{Pool, Share};

const MIB: usize = 1 << 20;
/// Each pool is this fraction of the sandbox's memory.
const POOL_DIVISOR: u64 = 16;
const SMALLEST_POOL: usize = 8 * MIB;
/// A caller is refused once no client has moved any of a pool's data for this long.
const STALL_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) struct Budget {
    /// This pool is for uploads and downloads of files and trees.
    transfers: Arc<Pool>,
    /// This pool is for the large requests and replies of calls that wait for neither a client nor a command.
    pub(crate) calls: Arc<Pool>,
    /// This pool is for input that commands have not read yet.
    input: Arc<Pool>,
    /// This pool is for streams of output.
    pub(crate) output: Arc<Pool>,
    snapshots: Arc<Pool>,
    /// This pool is for data sent to a connection whose program is not reading.
    pub(crate) connections: Arc<Pool>,
    /// This pool is for the data of requests that are waiting for one of the other pools.
    waiting: Arc<Pool>,
    /// One snapshot may use this many bytes for the names of files that have hard links.
    pub(crate) link_memory: u32,
}

impl Budget {
    pub(crate) fn new(memory_bytes: u64) -> Self {
        let bytes = ((memory_bytes / POOL_DIVISOR) as usize).max(SMALLEST_POOL);
        Self {
            transfers: Pool::new("uploads and downloads", bytes, STALL_PATIENCE),
            calls: Pool::new("file calls", bytes, LONGEST_WAIT),
            input: Pool::new("input that commands have not read", bytes, STALL_PATIENCE),
            output: Pool::new("readers of output", bytes, STALL_PATIENCE),
            // This pool is more patient, since a fork's snapshot makes no progress while the new sandbox
            // starts.
            snapshots: Pool::new("snapshots and forks", bytes, LONGEST_WAIT),
            connections: Pool::new("data that its programs have not read", 2 * bytes, STALL_PATIENCE),
            waiting: Pool::new("requests that wait", bytes, STALL_PATIENCE),
            link_memory: u32::try_from(4 * bytes).unwrap_or(u32::MAX / 2),
        }
    }
}
