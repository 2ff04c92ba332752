//! Parses each kind of value in the config. A value is checked as it is read, so that an error can name
//! its line.

use std::{collections::BTreeMap, time::Duration};

use berth_proto::limits;
use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, de::Error};

use super::{
    Config, Template,
    template::{MIN_CPUS, MIN_DISK, MIN_MEMORY, MIN_PIDS},
};
use crate::{
    FOREVER,
    domain::{Name, check_image_name, validate},
};

pub(super) fn templates<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<String, Template>, D::Error> {
    let named = BTreeMap::<Name, Template>::deserialize(input)?;
    if named.is_empty() {
        return Ok(Config::default().templates);
    }
    Ok(named.into_iter().map(|(name, template)| (name.as_str().into(), template)).collect())
}

pub(super) fn address<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let address = String::deserialize(input)?;
    match address.rsplit_once(':') {
        Some((host, port)) if !host.contains('/') && port.parse::<u16>().is_ok() => Ok(Some(address)),
        _ => Err(Error::custom(format!("{address:?} is not an address; write it as \"127.0.0.1:7420\""))),
    }
}

pub(super) fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    parse_duration(&toml::Value::deserialize(input)?).map_err(Error::custom)
}

fn parse_duration(value: &toml::Value) -> Result<Duration, String> {
    let parsed = value.as_str().and_then(|text| humantime::parse_duration(text.trim()).ok());
    let parsed = parsed.map(|duration| duration.min(FOREVER));
    parsed.ok_or_else(|| format!("{value} is not a duration; write it as \"30s\", \"5m\" or \"1h\""))
}

pub(super) fn period<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    match duration(input)? {
        Duration::ZERO => Err(Error::custom("this cannot be zero; write it as \"30s\", \"5m\" or \"1h\"")),
        period => Ok(period),
    }
}

/// Zero is refused because it means "at once" to some people and "never" to others.
pub(super) fn period_or_never<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    let value = toml::Value::deserialize(input)?;
    if value.as_str().is_some_and(|text| text.trim().eq_ignore_ascii_case("never")) {
        return Ok(None);
    }
    match parse_duration(&value) {
        Ok(Duration::ZERO) => {
            Err(Error::custom("this cannot be zero; write a time such as \"5m\", or \"never\""))
        }
        Ok(period) => Ok(Some(period)),
        Err(mistake) => Err(Error::custom(format!("{mistake}, or \"never\""))),
    }
}

pub(super) fn connections<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    match u32::deserialize(input)? {
        count @ 1..=512 => Ok(count),
        count => Err(Error::custom(format!("{count} is not a number of connections; use 1 to 512"))),
    }
}

pub(super) fn some_size<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    size(input, 0).map(Some)
}

/// Reads a limit on data in flight. Less than 8 MiB would not hold one transfer.
pub(super) fn some_buffer<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    size(input, 8 << 20).map(Some)
}

pub(super) fn some_amount<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    match f64::deserialize(input)? {
        amount @ 0.0..=1e9 => Ok(Some(amount)),
        amount => Err(Error::custom(format!(
            "{amount} is not an amount; use 0 or more, or leave the key out for no limit"
        ))),
    }
}

pub(super) fn image<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let image = String::deserialize(input)?;
    check_image_name(&image).map_err(Error::custom)?;
    Ok(image)
}

pub(super) fn folder<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    check_folder(&String::deserialize(input)?).map(Some).map_err(Error::custom)
}

/// Checks the path of a folder in a sandbox, and returns it with no needless slash.
pub(super) fn check_folder(folder: &str) -> Result<String, String> {
    let parts: Vec<&str> = folder.trim().split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let is_plain =
        !parts.contains(&"..") && !folder.contains(char::is_control) && validate::folder(folder).is_ok();
    if folder.trim().starts_with('/') && is_plain {
        return Ok(format!("/{}", parts.join("/")));
    }
    Err(format!("{folder:?} is not a folder in the sandbox; write its whole path, as \"/data\""))
}

pub(super) fn script<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let script = String::deserialize(input)?;
    if script.contains('\0') || script.len() > limits::SCRIPT_BYTES {
        return Err(Error::custom(
            "this script is too long or holds a NUL; put it in the image, and name its file",
        ));
    }
    Ok(script)
}

pub(super) fn memory<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    size(input, MIN_MEMORY)
}

pub(super) fn disk<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    size(input, MIN_DISK)
}

fn size<'de, D: Deserializer<'de>>(input: D, least: u64) -> Result<u64, D::Error> {
    let value = toml::Value::deserialize(input)?;
    let bytes = match &value {
        toml::Value::String(text) => text.trim().parse().ok().map(|size: ByteSize| size.as_u64()),
        other => other.as_integer().and_then(|bytes| bytes.try_into().ok()),
    };
    let example = "write it as \"512MiB\" or \"2GiB\"";
    match bytes.filter(|&bytes| bytes < 1 << 50) {
        // A bare number is nearly always meant as megabytes.
        Some(bytes @ 1..1_000_000) if least == 0 && value.is_integer() => {
            Err(Error::custom(format!("{bytes} would be a number of bytes; {example}")))
        }
        Some(bytes) if bytes >= least => Ok(bytes),
        Some(bytes) => Err(Error::custom(format!(
            "{bytes} bytes is too little, as at least {}MiB is needed; {example}",
            least >> 20
        ))),
        None => Err(Error::custom(format!("{value} is not a size; {example}"))),
    }
}

pub(super) fn cpus<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    match f64::deserialize(input)? {
        cpus @ MIN_CPUS..=4096.0 => Ok(cpus),
        cpus => Err(Error::custom(format!("{cpus} is not a number of cores; use 0.01 or more, such as 1.5"))),
    }
}

pub(super) fn pids<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    match u32::deserialize(input)? {
        pids @ MIN_PIDS.. => Ok(pids),
        pids => Err(Error::custom(format!("{pids} processes are too few; allow at least {MIN_PIDS}"))),
    }
}

pub(super) fn env<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<String, String>, D::Error> {
    let env = BTreeMap::deserialize(input)?;
    validate::env(&env).map_err(|error| Error::custom(error.message()))?;
    Ok(env)
}
