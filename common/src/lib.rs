//! What the sandbox service, the agent and the CLI share: reading a config file, the values in one, the
//! files of a `[tls]` table, the rule that plain text stays on loopback, and draining a refused request.

mod config_file;
mod drain;
mod listen;
mod tls;
pub mod values;

pub use config_file::{decode_toml, parse_toml, read_toml};
pub use drain::{DrainOnDrop, drain_on_drop};
pub use listen::{listen, local_url};
pub use tls::{Pems, Tls};

/// A setting that cannot be used. The message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);
