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
    /// A retry that arrives while the first attempt is at work waits here for its result.
    turns: [Mutex<()>; 64],
}

impl Once {
    pub(super) fn new(ledger: Arc<Ledger>) -> Self {
        Self { ledger, turns: std::array::from_fn(|_| Mutex::new(())) }
    }

    /// A retry must get the first result even when the change would now be refused.
    pub(super) fn is_known(&self, id: &str) -> bool {
        matches!(self.ledger.find(&ledger::of_file_change(id)), Ok(Some(_)))
    }

    /// Blocks. `request` tells this change from others; a `change` that fails may be tried again.
    pub(super) fn run(
        &self,
        id: &str,
        request: &[&[u8]],
        change: impl FnOnce() -> Result<u64, Status>,
    ) -> Result<u64, Status> {
        let (key, request) = (ledger::of_file_change(id), digest(request));
        let _turn = lock(&self.turns[usize::from(key[0]) % self.turns.len()]);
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
