//! The table `[serve.limits]`.

use std::num::NonZeroU64;

use serde::Deserialize;

#[cfg(feature = "server")]
use crate::ServiceLimits;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Limits {
    threads_per_user: Option<NonZeroU64>,
    threads_per_tenant: Option<NonZeroU64>,
    runs_per_tenant: Option<NonZeroU64>,
    events_per_thread: Option<NonZeroU64>,
    bytes_per_thread: Option<Size>,
    bytes_per_user: Option<Size>,
    bytes_per_tenant: Option<Size>,
    bytes_per_store: Option<Size>,
    streams_per_user: Option<NonZeroU64>,
    streams_per_tenant: Option<NonZeroU64>,
    bytes_in_flight_per_user: Option<Size>,
    bytes_in_flight_per_tenant: Option<Size>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
struct Size(u64);

impl TryFrom<String> for Size {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match berth_common::values::size(&text)? {
            0 => Err("write a size of more than zero"),
            bytes => Ok(Self(bytes)),
        }
    }
}

#[cfg(feature = "server")]
impl Limits {
    pub(super) fn over_defaults(&self) -> ServiceLimits {
        let count = |given: Option<NonZeroU64>| given.map(NonZeroU64::get);
        let bytes = |given: Option<Size>| given.map(|size| size.0);
        let mut limits = ServiceLimits {
            bytes_per_user: bytes(self.bytes_per_user),
            bytes_per_tenant: bytes(self.bytes_per_tenant),
            ..Default::default()
        };
        for (limit, given) in [
            (&mut limits.threads_per_user, count(self.threads_per_user)),
            (&mut limits.threads_per_tenant, count(self.threads_per_tenant)),
            (&mut limits.runs_per_tenant, count(self.runs_per_tenant)),
            (&mut limits.events_per_thread, count(self.events_per_thread)),
            (&mut limits.bytes_per_thread, bytes(self.bytes_per_thread)),
            (&mut limits.bytes_per_store, bytes(self.bytes_per_store)),
            (&mut limits.streams_per_user, count(self.streams_per_user)),
            (&mut limits.streams_per_tenant, count(self.streams_per_tenant)),
            (&mut limits.bytes_in_flight_per_user, bytes(self.bytes_in_flight_per_user)),
            (&mut limits.bytes_in_flight_per_tenant, bytes(self.bytes_in_flight_per_tenant)),
        ] {
            *limit = given.unwrap_or(*limit);
        }
        limits
    }
}
