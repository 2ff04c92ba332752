//! The names of instances, tenants and templates.

use serde::Deserialize;

/// A name that is safe in a label, a volume's name and a log line.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Name(String);

impl Name {
    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if name.len() <= 63
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(allowed)
        {
            return Ok(Self(name));
        }
        Err(format!(
            "{name:?} is not a name; use 1 to 63 letters, digits, `-`, `_` and `.`, starting with a letter or digit"
        ))
    }
}
