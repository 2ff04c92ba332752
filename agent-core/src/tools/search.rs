//! The tools that find files and lines.

use std::{num::NonZeroU64, sync::Arc};

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::json;

use super::bound::{Kept, keep_lines};
use crate::{
    Context, Invocation, Tool, ToolCall, ToolSpec,
    backend::{Entry, EntryKind, Files, Found, Match, Search, Truncation},
    run::{Output, object_schema, text_output},
    text::first_chars,
};

/// One minified file must not crowd out every other match.
const MATCH_CHARS: usize = 1000;
const IGNORED_HEADING: &str = "[In ignored files, such as dependencies:]";
const NAMED_FILES: usize = 10;

pub(super) struct Ls(pub(super) Arc<dyn Files>);

#[async_trait]
impl Tool for Ls {
    fn spec(&self) -> ToolSpec {
        let description = "List a directory, one absolute path a line. Directories end in /.";
        let properties =
            json!({"path": {"type": "string", "description": "Use . for the working directory."}});
        ToolSpec::new("ls", description, object_schema(properties, &["path"]))
    }

    fn is_repeatable(&self, _: &ToolCall) -> bool {
        true
    }

    async fn call(&self, invocation: &Invocation, context: &Context) -> Output {
        #[derive(Deserialize)]
        struct Arguments {
            path: Option<String>,
        }
        let Arguments { path } = invocation.call.parse()?;
        let listing = self.0.ls(given(path).as_deref().unwrap_or("."), context).await?;
        text_output(show_entries(&listing.entries, listing.truncated.then_some(Truncation::Limit), context))
    }
}

pub(super) struct Glob(pub(super) Arc<dyn Files>);

#[async_trait]
impl Tool for Glob {
    fn spec(&self) -> ToolSpec {
        let description = "Find files by name. A pattern with no slash, like *.py, matches names at any depth; one with \
            a slash, like src/**/*.rs, matches paths relative to path. ?, [a-z] and {a,b} work too. Wildcards skip names \
            that start with a dot.";
        let properties = json!({
            "pattern": {"type": "string"},
            "path": {"type": "string", "description": "Directory to search. Default: the working directory."},
        });
        ToolSpec::new("glob", description, object_schema(properties, &["pattern"]))
    }

    fn is_repeatable(&self, _: &ToolCall) -> bool {
        true
    }

    async fn call(&self, invocation: &Invocation, context: &Context) -> Output {
        #[derive(Deserialize)]
        struct Arguments {
            pattern: String,
            path: Option<String>,
        }
        let Arguments { pattern, path } = invocation.call.parse()?;
        let found = self.0.glob(&pattern, given(path).as_deref(), context).await?;
        text_output(show_entries(&found.items, found.truncation, context))
    }
}

pub(super) struct Grep(pub(super) Arc<dyn Files>);

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum OutputMode {
    #[default]
    FilesWithMatches,
    Content,
    Count,
}

#[async_trait]
impl Tool for Grep {
    fn spec(&self) -> ToolSpec {
        let description = "Search files for literal, case-sensitive text. It is not a regular expression: escape \
            nothing, and make one call for each alternative. It follows no links, and skips .git.";
        let properties = json!({
            "pattern": {"type": "string"},
            "path": {"type": "string", "description": "File or directory to search. Default: the working directory."},
            "glob": {"type": "string", "description": "Search only files that match, like *.py."},
            "output_mode": {
                "type": "string",
                "enum": ["files_with_matches", "content", "count"],
                "description": "Paths (the default), numbered matching lines, or a count for each file.",
            },
            "max_count": {"type": "integer", "description": "Most lines, or in the other modes most files. Default 1000."},
        });
        ToolSpec::new("grep", description, object_schema(properties, &["pattern"]))
    }

    fn is_repeatable(&self, _: &ToolCall) -> bool {
        true
    }

    async fn call(&self, invocation: &Invocation, context: &Context) -> Output {
        #[derive(Deserialize)]
        struct Arguments {
            pattern: String,
            path: Option<String>,
            glob: Option<String>,
            output_mode: Option<OutputMode>,
            max_count: Option<NonZeroU64>,
        }
        let Arguments { pattern, path, glob, output_mode, max_count } = invocation.call.parse()?;
        let mut search = Search { path: given(path), glob: given(glob), ..Search::new(pattern) };
        search.max_count = max_count.map_or(search.max_count, NonZeroU64::get);
        let mode = output_mode.unwrap_or_default();
        search.one_per_file = mode != OutputMode::Content;
        let found = self.0.grep(&search, context).await?;
        let files: Vec<_> = found.items.chunk_by(|a, b| a.path == b.path).collect();
        // A backend that returns every line may have stopped in the middle of any file.
        let may_be_more = found.truncation.is_some_and(|cause| cause != Truncation::Limit)
            || (found.truncation.is_some() && files.len() < found.items.len());
        let lines = files.iter().map(|matches| {
            (matches[0].is_ignored, show_matches(matches, mode, &search.pattern, may_be_more))
        });
        let nothing = if looks_like_regex(&search.pattern) {
            "No matches found. The pattern is literal text, not a regular expression."
        } else {
            "No matches found"
        };
        text_output(show(lines.collect(), nothing, found.truncation, context) + &skipped(&found))
    }
}

/// Models fill an optional argument with an empty string.
fn given(argument: Option<String>) -> Option<String> {
    argument.filter(|argument| !argument.is_empty())
}

fn looks_like_regex(pattern: &str) -> bool {
    pattern.contains(['\\', '|', '['])
        || pattern.contains(".*")
        || pattern.starts_with('^')
        || pattern.ends_with('$')
}

fn show_entries(entries: &[Entry], truncation: Option<Truncation>, context: &Context) -> String {
    let line =
        |entry: &Entry| show_path(&entry.path) + if entry.kind == EntryKind::Directory { "/" } else { "" };
    show(
        entries.iter().map(|entry| (entry.is_ignored, line(entry))).collect(),
        "No files found",
        truncation,
        context,
    )
}

/// The matches of one file.
fn show_matches(matches: &[Match], mode: OutputMode, pattern: &str, may_be_more: bool) -> String {
    let mut path = show_path(&matches[0].path);
    path.extend(matches[0].guessed_encoding.iter().map(|name| format!(" (read as {name:.20}, a guess)")));
    let row = |found: &Match| format!("\n  {}: {}", found.line, excerpt(&found.text, pattern));
    let count = matches[0].further_lines.saturating_add(matches.len() as u64);
    match mode {
        OutputMode::FilesWithMatches => path,
        OutputMode::Count if may_be_more => format!("{path}: at least {count}"),
        OutputMode::Count => format!("{path}: {count}"),
        OutputMode::Content => format!("{path}:{}", matches.iter().map(row).collect::<String>()),
    }
}

/// Names the files that were not searched.
fn skipped(found: &Found<Match>) -> String {
    let named: Vec<_> =
        found.binary_files.iter().take(NAMED_FILES).map(|path| show_path(first_chars(path, 150))).collect();
    let more =
        match found.further_binary_files.saturating_add((found.binary_files.len() - named.len()) as u64) {
            _ if named.is_empty() => return String::new(),
            0 => String::new(),
            count => format!(" and {count} more"),
        };
    format!(
        "\n[Not searched, as they are not text: {}{more}. read_file shows images and documents.]",
        named.join(", ")
    )
}

fn excerpt(line: &str, pattern: &str) -> String {
    let line = line.trim_start_matches('\u{feff}');
    if first_chars(line, MATCH_CHARS).len() == line.len() {
        return line.to_owned();
    }
    let start = line.floor_char_boundary(line.find(pattern).unwrap_or(0).saturating_sub(MATCH_CHARS / 4));
    format!("[part of a long line] {}", first_chars(&line[start..], MATCH_CHARS))
}

/// A name with a line break in it would read as two, so it is shown as a JSON string.
fn show_path(path: &str) -> String {
    if path.contains(char::is_control) { json!(path).to_string() } else { path.to_owned() }
}

/// Each line comes with whether it is about an ignored file. Those come last, so that a cut takes them first.
fn show(
    lines: Vec<(bool, String)>,
    nothing: &str,
    truncation: Option<Truncation>,
    context: &Context,
) -> String {
    let (ignored, own): (Vec<_>, Vec<_>) = lines.into_iter().partition(|(is_ignored, _)| *is_ignored);
    let heading = (!ignored.is_empty()).then(|| (true, IGNORED_HEADING.to_owned()));
    let lines: Vec<_> = own.into_iter().chain(heading).chain(ignored).map(|(_, line)| line).collect();
    let all = if lines.is_empty() { nothing.to_owned() } else { lines.join("\n") };
    let mut shown = match keep_lines(&all, context) {
        Kept::All => all,
        Kept::Lines(kept) | Kept::PartOfFirstLine(kept) => {
            format!("{kept}\n[results truncated: narrow the search]")
        }
    };
    shown += match truncation {
        None => "",
        Some(Truncation::Time) => "\n[stopped early, out of time: search a smaller directory]",
        Some(Truncation::Unreadable) => {
            "\n[some files or directories could not be read, so there may be more results]"
        }
        Some(_) => "\n[stopped early, at a limit: there are more results]",
    };
    shown
}
