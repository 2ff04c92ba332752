//! Refuses a request with too many entries before it is decoded. A limit on bytes is not enough,
//! since two bytes on the wire can be an entry that takes dozens in memory.

use berth_proto::{limits, v1::Reason};
use tonic::Status;

use crate::{domain::CallError, guest_rpc::count_fields};

/// The most entries in one request. It is well above every limit on labels, variables and hosts, whose own
/// checks give better messages.
const MOST_ENTRIES: usize = 16 << 10;

/// Whether the method's request has a list or a map, or could be given one by a later version.
pub(super) fn may_have_entries(method: &str) -> bool {
    !matches!(method, "Write" | "Edit" | "WriteStdin")
}

pub(super) fn check(method: &str, message: &[u8]) -> Result<(), Status> {
    // The tags lead to a command's variables, and to a list of allowed hosts.
    let nested: &[u32] = match method {
        "Run" | "Start" => &[3],
        "Acquire" => &[9],
        "SetAllow" => &[2],
        _ => &[],
    };
    let mut limits = vec![(nested, MOST_ENTRIES)];
    if matches!(method, "Run" | "Start") {
        // Each argument counts at least one byte toward the limit on their size.
        limits.push((&[3, 2], limits::ARGUMENTS + MOST_ENTRIES));
    }
    for (nested, most) in limits {
        let count = count_fields(message, nested).ok_or_else(|| {
            crate::domain::validate::invalid(
                "the request is not a valid message; check the client's .proto files",
            )
        })?;
        if count > most {
            let message =
                format!("the request has {count} entries in its lists, and the limit is {most}; send fewer");
            return Err(CallError::new(Reason::TooLarge, message).into());
        }
    }
    Ok(())
}
