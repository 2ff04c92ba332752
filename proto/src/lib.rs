//! Berth's gRPC definitions and generated code.
//!
//! The `.proto` files of `berth.v1` are the stable interface. This crate is internal: its structs
//! gain fields as the API does, so Rust programs should use `berth-client`.

mod effect;
pub mod limits;
pub mod sandbox;
mod status;
pub mod tunnel;

pub use effect::may_have_run;
use sha2::{Digest, Sha256};
pub use status::{
    destroyed, error, error_with_hint, reason_of, removed_tenant_of, retry_hint, says_destroyed,
    shorten_message, tenant_removed,
};

/// The public API.
#[allow(missing_docs)]
pub mod v1 {
    tonic::include_proto!("berth.v1");
}

/// What only the service and the guest say to each other.
pub use private::v1 as guest;

// The generated code finds `berth.v1` two modules up.
#[allow(missing_docs)]
mod private {
    pub mod v1 {
        tonic::include_proto!("berth.guest.v1");
    }
}

/// The descriptors of the sandbox service's public API, for reflection.
pub const DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/berth.v1.bin"));
/// Those of the agent service.
pub const AGENT_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agents.bin"));

/// What stands for a user in a [`v1::Erasure`].
pub fn user_digest(tenant_id: &str, key: &str) -> String {
    hex::encode(Sha256::digest(format!("{tenant_id}\0{key}")))
}

impl v1::Output {
    /// The offset of whatever follows this piece.
    pub fn next_offset(&self) -> u64 {
        use v1::output::Piece;
        self.offset.saturating_add(match &self.piece {
            Some(Piece::Stdout(data) | Piece::Stderr(data)) => data.len() as u64,
            Some(Piece::Gap(size)) => *size,
            None => 0,
        })
    }
}
