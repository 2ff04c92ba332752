//! Tells a variable that holds a secret from one that holds a setting.
//!
//! Masking a setting hides what a command did, and not masking a secret leaks it. The second is
//! worse, so a value that could be either counts as a secret.

use std::sync::LazyLock;

use berth_proto::sandbox::DURABLE_FOLDERS;
use regex::Regex;

/// A word of letters and digits that is this long is more likely a key than a name.
const RANDOM_WORD_BYTES: usize = 8;
/// A word of letters in both cases, or of digits alone, is more likely a key once it is this long.
const LONG_WORD_BYTES: usize = 16;
const SYSTEM_FOLDERS: [&str; 11] =
    ["~", ".", "..", "/dev", "/etc", "/home", "/opt", "/run", "/tmp", "/usr", "/var"];

static SECRET_NAME: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        "secret|passw|passphrase|credential|cookie|(key|token|pass|pwd|auth|jwt|dsn|salt)([_0-9]|$)|(^|_)(pat|pin|pw)(_|$)",
    )
});
/// Variables with these names hold public values that can look random.
static PUBLIC_NAME: LazyLock<Regex> =
    LazyLock::new(|| pattern("(^|_)(branch|commit|dir|file|host|image|model|name|path|sha|version)$"));
/// A value may say what it is, or have punctuation that is common in passwords and rare in settings.
static SECRET_VALUE: LazyLock<Regex> = LazyLock::new(|| pattern("secret|passw|^[!-~]*[!#$%^&][!-~]*$"));

fn pattern(text: &str) -> Regex {
    Regex::new(&format!("(?i-u){text}")).expect("the patterns are fixed, and a test compiles them")
}

pub(super) fn is_secret(name: &str, value: &str) -> bool {
    if is_path(value) {
        return false;
    }
    if SECRET_NAME.is_match(name) {
        return true;
    }
    let mut words = value.split(|character: char| !character.is_ascii_alphanumeric());
    !PUBLIC_NAME.is_match(name) && (SECRET_VALUE.is_match(value) || words.any(looks_random))
}

/// Whether the value is a path in a well-known folder. A leading slash is not enough, since a key in
/// base64 can begin with one.
pub(super) fn is_path(value: &str) -> bool {
    let mut folders = DURABLE_FOLDERS.iter().map(|(_, folder)| *folder).chain(SYSTEM_FOLDERS);
    let is_inside =
        |folder| value.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
    folders.any(is_inside)
}

fn looks_random(word: &str) -> bool {
    let has = |is_of_class: fn(&u8) -> bool| word.as_bytes().iter().any(is_of_class);
    let has_both_cases = has(u8::is_ascii_lowercase) && has(u8::is_ascii_uppercase);
    match (has(u8::is_ascii_alphabetic), has(u8::is_ascii_digit)) {
        (true, true) => word.len() >= RANDOM_WORD_BYTES,
        (true, false) => word.len() >= LONG_WORD_BYTES && has_both_cases,
        (false, _) => word.len() >= LONG_WORD_BYTES,
    }
}
