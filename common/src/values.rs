//! Durations and sizes, as flags and config files write them. An error says how to write one.

use std::time::Duration;

use bytesize::ByteSize;

/// Parses a duration. A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(|| humantime::parse_duration(text).ok()).ok_or("write it as 500ms, 30s, 5m or 7d")
}

/// Parses a duration of more than zero.
pub fn period(text: &str) -> Result<Duration, &'static str> {
    match duration(text) {
        Ok(period) if !period.is_zero() => Ok(period),
        _ => Err("write it as 500ms, 30s or 5m, and more than zero"),
    }
}

/// Parses a number of bytes. It needs a unit, since a bare number is nearly always meant as megabytes.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let has_unit = text == "0" || text.ends_with(char::is_alphabetic);
    match text.parse::<ByteSize>() {
        Ok(size) if has_unit => Ok(size.as_u64()),
        _ => Err("write it with a unit, as 512MiB or 2GiB"),
    }
}
