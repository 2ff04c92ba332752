//! The kinds of value that flags take.

use std::time::{Duration, SystemTime};

use bytesize::ByteSize;

/// A bare number is seconds.
pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(|| humantime::parse_duration(text).ok()).ok_or("write it as 500ms, 30s, 5m or 7d")
}

pub(crate) fn period(text: &str) -> Result<Duration, &'static str> {
    duration(text)
        .ok()
        .filter(|period| !period.is_zero())
        .ok_or("write it as 500ms, 30s or 5m, and more than zero")
}

pub(crate) fn size(text: &str) -> Result<u64, &'static str> {
    // A bare number is nearly always meant as megabytes.
    let has_unit = text == "0" || text.ends_with(char::is_alphabetic);
    text.parse()
        .ok()
        .filter(|_| has_unit)
        .map(|size: ByteSize| size.as_u64())
        .ok_or("write it with a unit, as 512MiB or 2GiB")
}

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
