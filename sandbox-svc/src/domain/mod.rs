//! The service's own types and rules. Nothing here does I/O, and every other module may use it.

mod address;
mod error;
mod finding;
mod image;
mod label;
mod limits;
mod name;
mod record;
mod rule;
mod state;
mod transition;
pub(crate) mod validate;

pub use self::finding::{Finding, Verdict};
pub(crate) use self::{
    address::is_public,
    error::{CallError, Detail},
    image::{
        ImagePattern, KEPT_REPOSITORY, KeptImage, PULLED_REPOSITORY, check_image_name, short_image_name,
    },
    label::Label,
    limits::{Limits, snapshot_bytes},
    name::Name,
    record::{Details, Owner, Record},
    rule::{Destination, Host, Rule},
    state::State,
    transition::{Transition, Wake},
};
