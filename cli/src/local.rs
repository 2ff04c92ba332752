//! Where the service on this machine keeps its config and its data.

use std::{env, path::PathBuf};

use anyhow::{Context, Result};
use sandbox_svc::{Config, DataDir};

pub(crate) fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Returns the data folder: the flag's, or else `BERTH_DATA_DIR`, or else `~/.local/share/berth`.
pub(crate) fn data_dir(flag: Option<PathBuf>) -> Result<DataDir> {
    let path =
        flag.or_else(|| variable("BERTH_DATA_DIR")).or_else(|| user_folder("XDG_DATA_HOME", ".local/share"));
    let path = path.context("there is no home folder to keep Berth's data in; set BERTH_DATA_DIR")?;
    Ok(DataDir::new(std::path::absolute(path)?))
}

/// Returns the config's path: the flag's, or else `BERTH_CONFIG`, or else `~/.config/berth/berth.toml` if
/// it exists.
pub(crate) fn config_path(flag: Option<PathBuf>) -> Option<PathBuf> {
    let usual =
        || Some(user_folder("XDG_CONFIG_HOME", ".config")?.join("berth.toml")).filter(|path| path.exists());
    flag.or_else(|| variable("BERTH_CONFIG")).or_else(usual)
}

pub(crate) fn config(flag: Option<PathBuf>) -> Result<Config> {
    match config_path(flag) {
        Some(path) => Ok(Config::load(&path)?),
        None => Ok(Config::default()),
    }
}

fn user_folder(xdg: &str, in_home: &str) -> Option<PathBuf> {
    let base = variable(xdg).or_else(|| Some(env::home_dir()?.join(in_home)))?;
    Some(base.join("berth"))
}
