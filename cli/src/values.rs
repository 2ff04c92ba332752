//! The kinds of value that flags take.

use std::time::SystemTime;

pub(crate) use berth_common::values::{duration, period, size};

/// A moment in UTC, or how long ago.
pub(crate) fn moment(text: &str) -> Result<SystemTime, &'static str> {
    let ago = || Some(SystemTime::now().checked_sub(duration(text).ok()?)?.max(SystemTime::UNIX_EPOCH));
    let day = || humantime::parse_rfc3339_weak(&format!("{text}T00:00:00")).ok();
    let found = humantime::parse_rfc3339_weak(text).ok().or_else(day).or_else(ago);
    found.ok_or("write how long ago, as 2h, or a time in UTC, as 2030-01-31 or 2030-01-31T09:00:00Z")
}

pub(crate) fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE")
}

/// A name alone takes its value from this program's environment.
pub(crate) fn variable(text: &str) -> Result<(String, String), String> {
    pair(text).or_else(|_| match std::env::var(text) {
        Ok(value) => Ok((text.into(), value)),
        Err(_) => Err(format!("it is not set here; write {text}=VALUE")),
    })
}
