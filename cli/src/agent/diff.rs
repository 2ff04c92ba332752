//! Shows an edit as a diff.

use std::time::Duration;

use agent_core::ToolCall;
use console::style;
use serde::Deserialize;
use similar::{ChangeTag, TextDiff};

use crate::terminal::{printable, printable_text};

/// A call with any other argument is shown as it is, so that nothing of it is hidden.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Edit {
    file_path: String,
    old_string: String,
    new_string: String,
    #[serde(default)]
    replace_all: bool,
}

/// Returns what the call changes, and the lines of the change.
pub(super) fn of_edit(call: &ToolCall) -> Option<(String, String)> {
    let edit: Edit = call.parse().ok().filter(|_| call.name == "edit_file")?;
    let diff =
        TextDiff::configure().timeout(Duration::from_secs(1)).diff_lines(&edit.old_string, &edit.new_string);
    let mut lines = String::new();
    for change in diff.iter_all_changes() {
        let line =
            style(format!("  {} {}", change.tag(), printable_text(change.value()).trim_end_matches('\n')));
        let line = match change.tag() {
            ChangeTag::Delete => line.red(),
            ChangeTag::Insert => line.green(),
            ChangeTag::Equal => line.dim(),
        };
        lines += &format!("{}\n", line.for_stderr());
    }
    let everywhere = if edit.replace_all { " (every occurrence)" } else { "" };
    Some((printable(&edit.file_path) + everywhere, lines))
}
