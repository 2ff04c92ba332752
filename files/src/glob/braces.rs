//! Brace expansion, as a shell does it before it looks at any file.

use crate::limits::{BRACE_EXPANSIONS, EXPANDED_PATTERN_BYTES};

/// Returns the patterns that `pattern` stands for, or `None` if they are too many or too long.
pub(super) fn expand(pattern: &str) -> Option<Vec<String>> {
    let mut finished = Vec::new();
    let mut finished_bytes = 0;
    let mut pending = vec![pattern.to_owned()];
    while let Some(pattern) = pending.pop() {
        let Some(marks) = find_group(&pattern) else {
            finished_bytes += pattern.len();
            if finished_bytes > EXPANDED_PATTERN_BYTES {
                return None;
            }
            finished.push(pattern);
            continue;
        };
        let choices = marks.windows(2).map(|pair| &pattern[pair[0] + 1..pair[1]]);
        if finished.len() + pending.len() + choices.len() > BRACE_EXPANSIONS {
            return None;
        }
        let before = &pattern[..marks[0]];
        let after = &pattern[marks[marks.len() - 1] + 1..];
        pending.extend(choices.map(|choice| [before, choice, after].concat()));
    }
    Some(finished)
}

/// Returns the positions of the braces and commas of the leftmost group. Braces that are unclosed or hold
/// no comma are no group.
fn find_group(pattern: &str) -> Option<Vec<usize>> {
    let mut open: Vec<Vec<usize>> = Vec::new();
    let mut leftmost: Option<Vec<usize>> = None;
    let mut bytes = pattern.bytes().enumerate();
    while let Some((position, byte)) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'{' => open.push(vec![position]),
            b',' => {
                if let Some(marks) = open.last_mut() {
                    marks.push(position);
                }
            }
            b'}' => {
                if let Some(mut marks) = open.pop()
                    && marks.len() > 1
                    && leftmost.as_ref().is_none_or(|other| marks[0] < other[0])
                {
                    marks.push(position);
                    leftmost = Some(marks);
                }
            }
            _ => {}
        }
    }
    leftmost
}
