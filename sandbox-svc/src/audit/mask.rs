//! Decides what the audit log records of a command. It never records input, file content or the values of
//! variables. It records the command's text, and masks whatever is known or looks to be a secret.

use std::{borrow::Cow, sync::LazyLock};

use berth_proto::v1::{Command, command::Program};
use regex::{Captures, Regex};
use sha2::{Digest, Sha256};

use super::secret::{is_path, is_secret};

const DETAIL_BYTES: usize = 4096;
/// Only this much of a text is searched, which is enough for a secret that begins within the part that is
/// kept.
const SEARCHED_BYTES: usize = DETAIL_BYTES + berth_proto::limits::ARGUMENT_BYTES;
/// Values shorter than this are words such as "1" or "true", and masking those would spoil every record.
const SHORTEST_SECRET: usize = 6;
const MASK: &str = "***";

/// Matches what looks like a secret. The text of each capture group stays unmasked: the fifth comes after
/// the secret, and the others before it.
static SECRETS: LazyLock<Regex> = LazyLock::new(|| {
    let name = "(?:password|passwd|secret|token|api[_-]?key|access[_-]?key|private[_-]?key)";
    let value = r#"(?:"[^"]*"|'[^']*'|[^ \t\r\n"';&|]+)"#;
    let patterns = [
        format!(r#"((?i-u:{name}(?:_\w+)?)["']?[ \t]*[=:][ \t]*){value}"#),
        format!(r"((?i-u:--[\w-]*{name})[ \t]+){value}"),
        r"((?i-u:bearer|authorization: *basic) +)[A-Za-z0-9._~+/=-]{6,}".into(),
        r"(://[^ \t\r\n/:@]*:)[^ \t\r\n/@]+(@)".into(),
        r"(?-u:\b)(?:(?:berth|e2b)_[0-9a-f]{32,}|(?:sk-|gh[pousr]_|github_pat_|xox[a-z]-|AKIA)[A-Za-z0-9_-]{16,})"
            .into(),
        r"-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*".into(),
    ];
    Regex::new(&patterns.join("|")).expect("the patterns are fixed, and a test compiles them")
});

/// A use of a variable, such as `"$API_KEY"`, which shows nothing of its value.
static REFERENCE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"^"?\$\{?[A-Z_]+\}?"?$"#).expect("the pattern is fixed, and a test compiles it")
});

/// Describes a command for its audit record. `variables` are the sandbox's and the template's, and
/// `stored` are the values of its secrets.
pub(crate) fn command_detail<'a>(
    command: &'a Command,
    variables: impl Iterator<Item = (&'a String, &'a String)>,
    stored: &'a [String],
    with_text: bool,
) -> String {
    let text: Cow<str> = match &command.program {
        Some(Program::Script(script)) => script.into(),
        Some(Program::Argv(argv)) => {
            argv.args.iter().map(|arg| quoted(arg)).collect::<Vec<_>>().join(" ").into()
        }
        Some(Program::Cell(cell)) => format!("(python) {}", cell.code).into(),
        None => "".into(),
    };
    if !with_text {
        return format!("sha256:{}", hex::encode(Sha256::digest(text.as_bytes())));
    }
    let variables = command.env.iter().chain(variables);
    // Most commands hold the value of no variable, and finding that out is cheaper than judging it.
    let present =
        variables.filter(|(_, value)| value.contains('\'') || searched(&text).contains(value.as_str()));
    let secrets = present.filter(|(name, value)| is_secret(name, value) || SECRETS.is_match(value));
    let known: Vec<_> = secrets.map(|(_, value)| value).chain(stored).collect();
    let as_quoted: Vec<_> =
        known.iter().filter(|value| value.contains('\'')).map(|value| escaped(value)).collect();
    mask(&text, known.into_iter().chain(&as_quoted))
}

pub(crate) fn mask<'a>(text: &str, known: impl Iterator<Item = &'a String>) -> String {
    let mut kept = Cow::from(searched(text));
    let mut known: Vec<_> = known.filter(|value| value.len() >= SHORTEST_SECRET).collect();
    // The longest is masked first, because one secret may be part of another.
    known.sort_by_key(|value| std::cmp::Reverse(value.len()));
    for value in known {
        if kept.contains(value.as_str()) {
            kept = kept.replace(value, MASK).into();
        }
    }
    let kept = SECRETS.replace_all(&kept, mask_match);
    if kept.len() <= DETAIL_BYTES && text.len() <= SEARCHED_BYTES {
        return kept.into();
    }
    format!("{}... ({} bytes)", &kept[..kept.floor_char_boundary(DETAIL_BYTES)], text.len())
}

fn searched(text: &str) -> &str {
    &text[..text.floor_char_boundary(SEARCHED_BYTES)]
}

/// Masks what [`SECRETS`] found, unless it only says where a secret is.
fn mask_match(found: &Captures<'_>) -> String {
    let before = (1..=4).find_map(|group| found.get(group)).map_or("", |group| group.as_str());
    let after = found.get(5).map_or("", |group| group.as_str());
    let value = &found[0][before.len()..found[0].len() - after.len()];
    if is_path(value.trim_matches(['"', '\''])) || REFERENCE.is_match(value) {
        return found[0].into();
    }
    format!("{before}{MASK}{after}")
}

fn quoted(arg: &str) -> Cow<'_, str> {
    if !arg.is_empty() && arg.chars().all(|c| c.is_alphanumeric() || "-_./=:,@%+".contains(c)) {
        return arg.into();
    }
    format!("'{}'", escaped(arg)).into()
}

fn escaped(text: &str) -> String {
    text.replace('\'', r"'\''")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_masked_and_the_rest_is_kept() {
        let known = ["hunter22".to_owned(), "hunter22-and-more".into(), "1".into()];
        let cases = [
            ("echo hunter22-and-more hunter22 1", "echo *** *** 1"),
            ("AWS_SECRET_ACCESS_KEY=abc/d python x.py", "AWS_SECRET_ACCESS_KEY=*** python x.py"),
            ("login --password 'a b'; ls", "login --password ***; ls"),
            (r#"{"api_key": "abc", "n": 2}"#, r#"{"api_key": ***, "n": 2}"#),
            ("curl -H 'Authorization: Bearer abc.def' u", "curl -H 'Authorization: Bearer ***' u"),
            ("git clone https://ada:pw@host/r", "git clone https://ada:***@host/r"),
            (
                "TOKEN_FILE=/workspace/t go --token \"$TOKEN\"",
                "TOKEN_FILE=/workspace/t go --token \"$TOKEN\"",
            ),
            ("x berth_0123456789abcdef0123456789abcdef y", "x *** y"),
            (
                "grep -c token notes.txt; tokenizer=2 http://h:80/a",
                "grep -c token notes.txt; tokenizer=2 http://h:80/a",
            ),
        ];
        for (text, masked) in cases {
            assert_eq!(mask(text, known.iter()), masked);
        }
    }

    #[test]
    fn only_variables_that_hold_secrets_are_masked() {
        let variables = [
            ("DIR", "/workspace", false),
            ("PWD", "/workspace/run20261229", false),
            ("GOOGLE_APPLICATION_CREDENTIALS", "/home/sandbox/key.json", false),
            ("STAGE", "production", false),
            ("REGION", "us-east-1", false),
            ("BASE_URL", "https://api.example.com/v1", false),
            ("GIT_AUTHOR_NAME", "Ada Lovelace", false),
            ("GIT_COMMIT", "21ab2ec97f0d4c1b8a3e", false),
            ("PGPASSWORD", "correct horse", true),
            ("apiKey", "letmein", true),
            ("GITHUB_PAT", "letmein", true),
            ("AWS_SECRET_ACCESS_KEY", "/JalrXUtnFEMI/K7MDENG", true),
            ("DATABASE", "postgres://ada:pw@host/db", true),
            ("HOOK", "https://hooks.example.com/T024BE7LD/x9Kq2mZp", true),
            ("X", "my-secret", true),
            ("X", "hunter22", true),
            ("X", "tr0ub&dor!", true),
        ];
        for (name, value, is_masked) in variables {
            let script = format!("use {value}/old");
            let program = Some(Program::Script(script.clone()));
            let command =
                Command { program, env: [(name.into(), value.into())].into(), ..Default::default() };
            let expected = if is_masked { "use ***/old" } else { &script };
            assert_eq!(command_detail(&command, std::iter::empty(), &[], true), expected, "{name}");
        }
    }

    #[test]
    fn quoting_an_argument_does_not_unmask_it() {
        let argv = berth_proto::v1::Argv { args: vec!["mysql".into(), "-pit's-mine".into()] };
        let command = Command { program: Some(Program::Argv(argv)), ..Default::default() };
        assert_eq!(
            command_detail(&command, std::iter::empty(), &["it's-mine".to_owned()], true),
            "mysql '-p***'"
        );
    }

    #[test]
    fn a_secret_across_the_cut_leaves_no_part() {
        let secret = "s3cr3t".repeat(10);
        let text = format!("{}{secret}{}", "漢".repeat(1360), "y".repeat(5000));
        let masked = mask(&text, [secret].iter());
        assert!(!masked.contains("s3c") && masked.ends_with("... (9140 bytes)"), "{masked}");
    }
}
