//! Reads the config file as editors save it, and says where a mistake is.

use std::{fs, path::Path};

use serde::de::DeserializeOwned;

use super::{Config, SnapshotLocation};
use crate::Error;

impl Config {
    /// Reads a TOML file. An error names the file, the line and the key.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let mut config: Self = read_toml(path)?;
        let tls = config
            .tls
            .iter_mut()
            .flat_map(|tls| [&mut tls.cert, &mut tls.key].into_iter().chain(&mut tls.client_ca));
        let snapshots = match &mut config.snapshots {
            Some(SnapshotLocation::Folder(folder)) => Some(folder),
            _ => None,
        };
        for file in tls.chain(&mut config.egress.ca_files).chain(&mut config.identity_dir).chain(snapshots) {
            *file = path.parent().unwrap_or(path).join(&file);
        }
        Ok(config)
    }
}

/// Reads any of Berth's TOML files. An error names the file, the line and the key.
pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let name = path.display();
    let bytes = fs::read(path)
        .map_err(|cause| Error(format!("cannot read the config file {name}: {cause}; check the path")))?;
    decode(bytes).and_then(|text| parse(&text)).map_err(|mistake| Error(format!("{name}, {mistake}")))
}

/// Windows editors add a byte order mark, and PowerShell writes UTF-16.
fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let utf16 = |units: &[u8], order: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = units.as_chunks().0.iter().map(|&unit| order(unit)).collect();
        String::from_utf16(&units)
            .map_err(|_| "line 1: this is not valid UTF-16; save the file as UTF-8".to_owned())
    };
    let text = match bytes.as_slice() {
        [0xff, 0xfe, units @ ..] => utf16(units, u16::from_le_bytes)?,
        [0xfe, 0xff, units @ ..] => utf16(units, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|cause| {
            let line = line_at(cause.as_bytes(), cause.utf8_error().valid_up_to());
            format!("line {line}: this is not UTF-8 text; save the file as UTF-8")
        })?,
    };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let line_of =
        |error: &toml::de::Error| line_at(text.as_bytes(), error.span().map_or(0, |span| span.start));
    let document = toml::Deserializer::parse(text).map_err(|error| {
        let line = line_of(&error);
        // Only the part before `=` is shown, as a value may be a secret.
        let source = text.lines().nth(line - 1).unwrap_or_default();
        let key: String = source.split('=').next().unwrap_or_default().trim().chars().take(60).collect();
        format!("line {line}, at `{key}`: {}", error.message())
    })?;
    serde_path_to_error::deserialize(document).map_err(|error| {
        let message = error.inner().message().replace("unknown field", "unknown key");
        format!("line {}, key `{}`: {message}", line_of(error.inner()), error.path())
    })
}

fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}

#[cfg(test)]
mod tests {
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
