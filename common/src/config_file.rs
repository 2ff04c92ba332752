//! Reads a config file as editors save it, and says where a mistake is.

use std::{fs, path::Path};

use serde::de::DeserializeOwned;

use crate::Error;

/// Reads any of Berth's TOML files. An error names the file, the line and the key.
pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let name = path.display();
    let bytes = fs::read(path)
        .map_err(|cause| Error(format!("cannot read the config file {name}: {cause}; check the path")))?;
    decode_toml(bytes)
        .and_then(|text| parse_toml(&text))
        .map_err(|mistake| Error(format!("{name}, {mistake}")))
}

/// Turns a file's bytes into text with plain line ends. Windows editors add a byte order mark, and
/// PowerShell writes UTF-16. An error names the line.
pub fn decode_toml(bytes: Vec<u8>) -> Result<String, String> {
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

/// Parses the text of a TOML file. An error names the line and the key.
pub fn parse_toml<T: DeserializeOwned>(text: &str) -> Result<T, String> {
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
    use std::collections::BTreeMap;

    use super::*;

    type Tables = BTreeMap<String, BTreeMap<String, u32>>;

    #[test]
    fn windows_encodings_read_like_plain_utf8() {
        let plain = "# 沙盒\n[limits]\nsteps = 2\n";
        let crlf = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
        let little = crlf.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big = crlf.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [plain.into(), crlf.clone().into_bytes(), little, big] {
            assert_eq!(decode_toml(bytes).unwrap(), plain);
        }
        assert!(decode_toml(b"a = 1\n# \xc9\xb3\xba\n".into()).unwrap_err().starts_with("line 2"));
    }

    #[test]
    fn a_mistake_names_its_line_and_its_key() {
        let wrong_type = parse_toml::<Tables>("[limits]\nsteps = true\n").unwrap_err();
        assert!(wrong_type.starts_with("line 2, key `limits.steps`"), "{wrong_type}");
        let unquoted = parse_toml::<Tables>("[limits]\ntoken = secret\n").unwrap_err();
        assert!(unquoted.starts_with("line 2, at `token`") && !unquoted.contains("secret"), "{unquoted}");
    }
}
