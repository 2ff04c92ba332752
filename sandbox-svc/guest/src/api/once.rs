//! Makes a change to a file happen at most once for each request id.

use std::sync::{Arc, Mutex};

use berth_proto::{error, v1::Reason};
use tonic::Status;

use crate::{
    ledger::{self, Finished, Ledger, digest},
    lock,
};

pub(super) struct Once {
    ledger: Arc<Ledger>,
    /// Each id maps to one of these, so a retry that arrives during the first attempt waits for its result.
    locks: [Mutex<()>; 64],
}

impl Once {
    pub(super) fn new(ledger: Arc<Ledger>) -> Self {
        Self { ledger, locks: std::array::from_fn(|_| Mutex::new(())) }
    }

    /// A retry must get the first result even when the change would now be refused.
    pub(super) fn is_known(&self, id: &str) -> bool {
        matches!(self.ledger.find(&ledger::of_file_change(id)), Ok(Some(_)))
    }

    /// Runs `change` unless `id` has been used, and blocks until there is a result. `request` tells this
    /// change from others under the same id. A change that fails may be tried again.
    pub(super) fn run(
        &self,
        id: &str,
        request: &[&[u8]],
        change: impl FnOnce() -> Result<u64, Status>,
    ) -> Result<u64, Status> {
        let key = ledger::of_file_change(id);
        let request = digest(request);
        let _guard = lock(&self.locks[usize::from(key[0]) % self.locks.len()]);
        if let Some(first) = self.ledger.find(&key)? {
            if first.request != request && first.request != ledger::ANY_REQUEST {
                return Err(error(
                    Reason::IdReused,
                    format!("request id {id:?} was used for a different change; choose a new id"),
                ));
            }
            return first.result.map(|result| result.count).ok_or_else(|| {
                error(
                    Reason::OutcomeUnknown,
                    "the sandbox restarted or lost its storage after this change began; read the file to see whether it was made",
                )
            });
        }
        let record = self.ledger.begin(key, request)?;
        let result = change();
        match result {
            Ok(count) => self.ledger.finish(record, Finished { count, ..Finished::default() }),
            Err(_) => self.ledger.forget(record),
        }
        result
    }
}
