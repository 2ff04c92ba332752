//! Reading a `SKILL.md`.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::text::first_chars;

const NAME_CHARS: usize = 64;
const DESCRIPTION_CHARS: usize = 1024;
const NOTE_CHARS: usize = 500;
const CAUSE_CHARS: usize = 200;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Skill {
    pub(super) name: String,
    pub(super) description: String,
    /// Its licence, compatibility and allowed tools, which are shown and never enforced.
    pub(super) notes: Vec<String>,
    /// The tools that reading it brings in.
    pub(super) tools: Vec<String>,
    /// The path of the skill's `SKILL.md`.
    pub(super) path: String,
}

/// The line, from 1, and what is wrong with it.
pub(super) type Mistake = (u64, String);

/// The front matter and the body.
pub(super) fn split(text: &str) -> Result<(&str, &str), Mistake> {
    let is_fence = |line: &str| line.trim_end() == "---";
    let start = text.len() - text.trim_start().len();
    let mut end = start;
    for (index, line) in text[start..].split_inclusive('\n').enumerate() {
        match (index, is_fence(line)) {
            (0, false) => break,
            // The first fence stays, as YAML takes it and the line numbers are then the file's.
            (1.., true) => return Ok((&text[..end], &text[end + line.len()..])),
            _ => end += line.len(),
        }
    }
    Err((1, "the file must begin with `name:` and `description:` between two lines of ---".into()))
}

pub(super) fn parse(text: &str) -> Result<Skill, Mistake> {
    let yaml = split(text)?.0;
    let lenient = |error| serde_saphyr::from_str(&with_quoted_values(yaml)).map_err(|_| error);
    let fields: Value = serde_saphyr::from_str(yaml).or_else(lenient).map_err(|error| {
        // It can quote any amount of the file.
        let cause = error.without_snippet().to_string().replace(char::is_control, " ");
        let cause = first_chars(&cause, CAUSE_CHARS);
        (
            error.location().map_or(1, |at| at.line()),
            format!("this is not valid YAML ({cause}); quote a value that holds `: `"),
        )
    })?;
    let required = |key: &str, most| match words(&fields[key]) {
        words if words.is_empty() => {
            Err((line_of(text, key), format!("`{key}` is missing or empty; add it")))
        }
        words => Ok(first_chars(&words, most).to_owned()),
    };
    let note = |key: &str| {
        Some(words(&fields[key]))
            .filter(|words| !words.is_empty())
            .map(|words| format!("{key}: {}", first_chars(&words, NOTE_CHARS)))
    };
    Ok(Skill {
        name: required("name", NOTE_CHARS)?,
        description: required("description", DESCRIPTION_CHARS)?,
        notes: ["license", "compatibility", "allowed-tools"].into_iter().filter_map(note).collect(),
        tools: words(&fields["metadata"]["include_tools"])
            .split([' ', ','])
            .filter(|name| !name.is_empty())
            .map(Into::into)
            .collect(),
        path: String::new(),
    })
}

/// People write a sentence such as `description: Use when: ...`, which is not YAML, and other agents take it. This makes
/// each such value a block of text, together with the indented lines that continue it.
fn with_quoted_values(yaml: &str) -> String {
    let as_block = |line: &str| {
        let (key, value) = line.split_once(": ")?;
        let is_field = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        let is_prose = !value.trim_start().starts_with(['[', '{', '"', '\'', '|', '>', '&', '!'])
            && !value.trim().is_empty();
        (is_field && is_prose).then(|| format!("{key}: >-\n {}", value.trim()))
    };
    yaml.lines().map(|line| as_block(line).unwrap_or_else(|| line.into()) + "\n").collect()
}

/// A name that breaks the convention is reported, but its skill still loads.
pub(super) fn check_name(name: &str, directory: &str, text: &str) -> Option<Mistake> {
    let is_word =
        |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() && !c.is_uppercase());
    let is_usual = name == directory && name.chars().count() <= NAME_CHARS && name.split('-').all(is_word);
    let advice =
        "`name` should be its folder's name, in up to 64 lowercase letters, digits and single hyphens";
    (!is_usual).then(|| (line_of(text, "name"), advice.into()))
}

fn line_of(text: &str, key: &str) -> u64 {
    let is_key = |line: &str| line.strip_prefix(key).is_some_and(|rest| rest.trim_start().starts_with(':'));
    text.lines().position(is_key).map_or(1, |index| index as u64 + 1)
}

/// A value on one line, so that it cannot pose as another entry of the prompt's list.
fn words(value: &Value) -> String {
    match value {
        Value::Null | Value::Object(_) => String::new(),
        Value::String(text) => text.split_whitespace().collect::<Vec<_>>().join(" "),
        Value::Array(items) => items.iter().map(words).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_quotes_little_of_a_long_value() {
        let (line, what) =
            parse(&format!("---\nname: a\ndescription: [{}.5]\n---\n", "1".repeat(2000))).unwrap_err();
        assert!(line == 3 && what.len() < 300, "{line}: {what}");
    }

    #[test]
    fn fuzz_front_matter() {
        let samples = [
            "---\nname: sales-report\ndescription: Charts sales\nlicense: MIT\n---\nBody\n",
            "\r\n---\r\nname: \"漢\\n字\"\r\ndescription: >\r\n  Two\r\n  lines\r\nallowed-tools: [a, 1.5, true]\r\n--- \r\n",
            "---\nx: &x [a, b]\ny: &y [*x, *x]\nz: &z {k: *y}\n<<: *z\nname: *x\ndescription: |\n  Kept\nmetadata:\n  include_tools: *y\n---",
        ];
        let words = [
            "---\n",
            "\n",
            "\r",
            "[",
            "]",
            "{a: ",
            "- ",
            "? ",
            ": ",
            "\"",
            "'",
            "&x ",
            "*y, ",
            "!!binary ",
            "#",
            "\t",
            "\u{2028}",
            "\u{feff}",
            "\\e",
            "\\0",
            ".inf",
            "1e999",
            "name: b\n",
            "...\n",
            "%YAML 1.2\n",
        ];
        berth_fuzz::run(1500, |rng| {
            let mut lines: Vec<_> = rng.pick(&samples).split_inclusive('\n').collect();
            if rng.one_in(3) {
                rng.rearrange(&mut lines);
            }
            let text = rng.mutate_text(&lines.concat(), &words);
            let skill = match parse(&text) {
                Ok(skill) => skill,
                Err((line, what)) => {
                    assert!(
                        (1..=1 + text.matches(['\n', '\r']).count()).contains(&(line as usize)),
                        "{line} {text:?}"
                    );
                    assert!(what.chars().count() <= 1000 && !what.contains(char::is_control), "{what:?}");
                    return false;
                }
            };
            let (front, body) = split(&text).unwrap();
            assert!(text.starts_with(front) && text.ends_with(body) && front.len() + body.len() < text.len());
            // These go into every request, each on a line of the prompt.
            for shown in [&skill.name, &skill.description].into_iter().chain(&skill.notes) {
                assert!((1..=DESCRIPTION_CHARS).contains(&shown.chars().count()), "{text:?}");
                assert!(!shown.contains(['\n', '\r', '\u{85}', '\u{2028}']), "{text:?}");
            }
            assert!(
                check_name(&skill.name, &skill.name, &text).is_some()
                    || !skill.name.contains(['/', '.', ' '])
            );
            true
        });
    }
}
