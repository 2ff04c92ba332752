//! Reads `berth.toml`. The paths in it start from the file's own folder.

use std::path::Path;

use berth_common::read_toml;

use super::{Config, SnapshotLocation};
use crate::Error;

impl Config {
    /// Reads a TOML file. An error names the file, the line and the key.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let mut config: Self = read_toml(path)?;
        config.resolve_mounts().map_err(|mistake| Error(format!("{}: {mistake}", path.display())))?;
        let tls = config
            .tls
            .iter_mut()
            .flat_map(|tls| [&mut tls.cert, &mut tls.key].into_iter().chain(&mut tls.client_ca));
        let snapshots = match &mut config.snapshots {
            Some(SnapshotLocation::Folder(folder)) => Some(folder),
            _ => None,
        };
        let folders = config.identity_dir.iter_mut().chain(&mut config.disks).chain(snapshots);
        for file in tls.chain(&mut config.egress.ca_files).chain(folders) {
            *file = path.parent().unwrap_or(path).join(&file);
        }
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use berth_common::{decode_toml as decode, parse_toml as parse};

    use super::*;

    const SAMPLE: &str = "# 沙盒\ninstance = \"dev\"\n[templates.small]\nmemory = \"128MiB\"\ncpus = 2\n";

    #[test]
    fn windows_encodings_read_like_plain_utf8() {
        let crlf = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
        let little = crlf.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big = crlf.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [SAMPLE.into(), crlf.clone().into_bytes(), little, big] {
            let config = parse::<Config>(&decode(bytes).unwrap()).unwrap();
            let small = &config.templates["small"];
            assert_eq!((small.memory, small.cpus, small.pids), (128 << 20, 2.0, 256));
            assert_eq!(config.instance.unwrap().as_str(), "dev");
        }
        assert!(decode(b"a = 1\n# \xc9\xb3\xba\n".into()).unwrap_err().starts_with("line 2"));
    }

    #[test]
    fn a_mistake_names_its_line_its_key_and_the_remedy() {
        let cases = [
            ("memroy = \"1GiB\"", "templates.default.memroy", "`memory`"),
            ("memory = \"lots\"", "templates.default.memory", "\"512MiB\""),
            ("memory = 512", "templates.default.memory", "at least"),
            ("memory = 1GiB", "memory", "quoted"),
            ("cpus = 0", "templates.default.cpus", "0.01"),
            ("cpus = nan", "templates.default.cpus", "0.01"),
            ("connections = 513", "templates.default.connections", "1 to 512"),
            ("disk = \"7MiB\"", "templates.default.disk", "at least 8MiB"),
            ("pids = 3", "templates.default.pids", "at least"),
            ("stop_after = \"0s\"", "templates.default.stop_after", "never"),
            ("pause_after = 300", "templates.default.pause_after", "\"5m\""),
            ("allow = [\"https://a.example\"]", "templates.default.allow", "no scheme"),
            ("image = \"a b\"", "templates.default.image", "NAME:TAG"),
            ("env = { \"A=B\" = \"c\" }", "templates.default.env", "`=`"),
        ];
        for (line, key, remedy) in cases {
            let error = parse::<Config>(&format!("\n[templates.default]\n{line}\n")).unwrap_err();
            assert!(error.starts_with("line 3") && error.contains(key) && error.contains(remedy), "{error}");
        }
    }
}
