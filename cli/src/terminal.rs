//! What Berth itself writes for a person. Progress shows only when stderr is a terminal.

use std::{
    fmt::Display,
    io::{self, Write},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Escapes what a terminal would obey, since names and messages can come from a sandbox or a model.
pub(crate) fn printable(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let escape =
        |c: char| if c.is_control() || reorders(c) { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}

/// Works like [`printable`], keeping line ends and tabs.
pub(crate) fn printable_text(text: &str) -> String {
    let piece = |piece: &str| {
        let body = piece.trim_end_matches(['\n', '\t']);
        printable(body) + &piece[body.len()..]
    };
    text.replace("\r\n", "\n").split_inclusive(['\n', '\t']).map(piece).collect()
}

/// Quotes `text` for a command that the user may paste into a shell. A key is its user's to choose.
pub(crate) fn shell_word(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "@_-.:/+".contains(c);
    if text.chars().all(is_plain) {
        return text.into();
    }
    format!("'{}'", printable(text).replace('\'', r"'\''"))
}

/// Prints a message on stderr.
pub(crate) fn say(message: impl Display) {
    let lines: Vec<String> = message.to_string().lines().map(printable).collect();
    let _ = writeln!(io::stderr(), "berth: {}", lines.join("\n"));
}

/// Prints a result on stdout. A reader that has had enough, such as `head`, is no error.
pub(crate) fn print(text: impl Display) -> io::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

/// Lays out `rows` in columns that line up.
pub(crate) fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<_>> =
        rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
    let width = |column| {
        rows.iter()
            .filter_map(|row| row.get(column))
            .map(|cell: &String| console::measure_text_width(cell))
            .max()
    };
    let widths: Vec<usize> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, &width)| console::pad_str(cell, width, console::Alignment::Left, None));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Shows a spinner if `work` turns out to take a while.
pub(crate) async fn with_spinner<T>(message: &'static str, work: impl Future<Output = T>) -> T {
    tokio::pin!(work);
    if let Ok(result) = tokio::time::timeout(Duration::from_millis(300), &mut work).await {
        return result;
    }
    let spinner = ProgressBar::new_spinner().with_message(message).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    work.await
}

/// A bar that counts bytes, and clears itself when dropped.
pub(crate) fn byte_bar(name: &str, total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => (ProgressBar::new(total), "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}"),
        None => (ProgressBar::no_length(), "{spinner} {msg} {bytes} {bytes_per_sec}"),
    };
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    bar.with_style(style).with_message(printable(name)).with_finish(ProgressFinish::AndClear)
}
