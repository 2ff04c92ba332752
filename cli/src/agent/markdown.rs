//! Draws a model's Markdown on a terminal. Escape sequences and HTML in it stay text.

use console::{Alignment, Style, measure_text_width, pad_str, style};
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

use crate::terminal::{printable, printable_text};

const OPTIONS: Options = Options::ENABLE_TABLES.union(Options::ENABLE_TASKLISTS);
/// Deeper lists and quotes get no more indent, and a wider cell does not widen its column.
const WIDEST: usize = 60;

/// Draws a reply one block at a time, since a table or a list can be laid out only once it is whole.
#[derive(Default)]
pub(super) struct MarkdownStream {
    pending: String,
    /// How much was pending when it was last parsed.
    parsed_bytes: usize,
}

impl MarkdownStream {
    /// Returns the blocks that this text completes.
    pub(super) fn push(&mut self, text: &str) -> String {
        self.pending += text;
        // A long block is parsed less and less often, which keeps the work in proportion to its length.
        if self.pending.len() < self.parsed_bytes + self.parsed_bytes / 16 {
            return String::new();
        }
        let mut depth = 0;
        let mut last_block = 0;
        // Half a line can look like the start of another block.
        let whole_lines = &self.pending[..self.pending.rfind('\n').unwrap_or(0)];
        for (event, range) in Parser::new_ext(whole_lines, OPTIONS).into_offset_iter() {
            if depth == 0 {
                last_block = whole_lines[..range.start].rfind('\n').map_or(0, |end| end + 1);
            }
            depth += i32::from(matches!(event, Event::Start(_))) - i32::from(matches!(event, Event::End(_)));
        }
        let complete: String = self.pending.drain(..last_block).collect();
        self.parsed_bytes = self.pending.len();
        render(&complete)
    }

    pub(super) fn finish(&mut self) -> String {
        render(&std::mem::take(self).pending)
    }
}

#[derive(Default)]
struct Drawing {
    output: String,
    /// The text of the paragraph or the cell that is being read.
    text: String,
    styles: Vec<Style>,
    /// What begins the next line, for each list item and quote that is open.
    margins: Vec<String>,
    /// The next number of each open list, if it has numbers.
    lists: Vec<Option<u64>>,
    links: Vec<String>,
    rows: Vec<Vec<String>>,
    alignments: Vec<pulldown_cmark::Alignment>,
}

pub(super) fn render(markdown: &str) -> String {
    let mut drawing = Drawing::default();
    for event in Parser::new_ext(markdown, OPTIONS) {
        match event {
            Event::Start(tag) => drawing.start(tag),
            Event::End(tag) => drawing.end(tag),
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => {
                drawing.add(&text, drawing.style())
            }
            Event::Code(text) => drawing.add(&text, drawing.style().cyan()),
            Event::SoftBreak | Event::HardBreak => drawing.text.push('\n'),
            Event::TaskListMarker(is_done) => drawing.text += if is_done { "[x] " } else { "[ ] " },
            Event::Rule => {
                drawing.text += &"─".repeat(40);
                drawing.end_block();
            }
            _ => {}
        }
    }
    drawing.output
}

impl Drawing {
    fn style(&self) -> Style {
        self.styles.last().cloned().unwrap_or_default()
    }

    fn add(&mut self, text: &str, style: Style) {
        let styled =
            |line: &str| if line.is_empty() { String::new() } else { style.apply_to(line).to_string() };
        self.text += &printable_text(text).split('\n').map(styled).collect::<Vec<_>>().join("\n");
    }

    fn flush(&mut self) {
        for line in std::mem::take(&mut self.text).lines() {
            for margin in self.margins.iter_mut().take(WIDEST / 2) {
                self.output += margin;
                // A bullet is for the first line of its item alone.
                if !margin.starts_with('│') {
                    *margin = " ".repeat(measure_text_width(margin));
                }
            }
            self.output += &format!("{line}\n");
        }
    }

    fn end_block(&mut self) {
        self.flush();
        if self.margins.is_empty() {
            self.output.push('\n');
        }
    }

    fn start(&mut self, tag: Tag<'_>) {
        let mut style = self.style();
        if !matches!(tag, Tag::Emphasis | Tag::Strong | Tag::Link { .. } | Tag::Image { .. }) {
            self.flush();
        }
        match tag {
            Tag::Heading { .. } => style = style.bold().underlined(),
            Tag::Strong => style = style.bold(),
            Tag::Emphasis => style = style.italic(),
            Tag::CodeBlock(_) => style = style.cyan(),
            Tag::BlockQuote(_) => self.margins.push("│ ".into()),
            Tag::List(first) => self.lists.push(first),
            Tag::Item => self.margins.push(match self.lists.last_mut() {
                Some(Some(number)) => format!("{}. ", std::mem::replace(number, *number + 1)),
                _ => "• ".into(),
            }),
            Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } => self.links.push(printable(&dest_url)),
            Tag::Table(alignments) => self.alignments = alignments,
            Tag::TableHead | Tag::TableRow => {
                style = if self.rows.is_empty() { style.bold() } else { style };
                self.rows.push(Vec::new());
            }
            _ => {}
        }
        self.styles.push(style);
    }

    fn end(&mut self, tag: TagEnd) {
        self.styles.pop();
        match tag {
            TagEnd::Paragraph | TagEnd::Heading(_) | TagEnd::CodeBlock | TagEnd::HtmlBlock => {
                self.end_block()
            }
            TagEnd::Item => {
                self.flush();
                self.margins.pop();
            }
            TagEnd::BlockQuote(_) => {
                self.margins.pop();
                self.end_block();
            }
            TagEnd::List(_) => {
                self.lists.pop();
                self.end_block();
            }
            TagEnd::Link | TagEnd::Image => {
                if let Some(url) = self.links.pop().filter(|url| !self.text.ends_with(url)) {
                    self.text += &style(format!(" ({url})")).dim().to_string();
                }
            }
            TagEnd::TableCell => {
                let cell = std::mem::take(&mut self.text);
                self.rows.last_mut().into_iter().for_each(|row| row.push(cell.clone()));
            }
            TagEnd::Table => self.table(),
            _ => {}
        }
    }

    fn table(&mut self) {
        let rows = std::mem::take(&mut self.rows);
        let width = |column| {
            let cells = rows.iter().filter_map(|row| row.get(column));
            cells.map(|cell: &String| measure_text_width(cell)).max().unwrap_or(0).min(WIDEST)
        };
        let widths: Vec<_> = (0..self.alignments.len()).map(width).collect();
        for (index, row) in rows.iter().enumerate() {
            let pad = |((cell, width), side): ((&String, &usize), &pulldown_cmark::Alignment)| {
                let side = if *side == pulldown_cmark::Alignment::Right {
                    Alignment::Right
                } else {
                    Alignment::Left
                };
                pad_str(cell, *width, side, None).into_owned()
            };
            let cells: Vec<_> = row.iter().zip(&widths).zip(&self.alignments).map(pad).collect();
            self.text += &format!("{}\n", cells.join(" │ ").trim_end());
            if index == 0 {
                let rules: Vec<_> = widths.iter().map(|width| "─".repeat(*width)).collect();
                self.text += &format!("{}\n", rules.join("─┼─"));
            }
        }
        self.end_block();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REPLY: &str = "# Sales\n\nUp **4%**, and 2 * 3 is `6`. <b>&#27;[2J\n\n| Region | Sum |\n| --- | --: |\n| 東 | 5 |\n\n\
        1. one\n   - [a](x.pdf)\n2. two\n\n```sh\nls\n\n# not a heading\n```\n\n> so\n";
    const DRAWN: &str = "Sales\n\nUp 4%, and 2 * 3 is 6. <b>\\u{1b}[2J\n\nRegion │ Sum\n───────┼────\n東     │   5\n\n\
        1. one\n   • a (x.pdf)\n2. two\n\nls\n\n# not a heading\n\n│ so\n\n";

    #[test]
    fn a_reply_is_drawn_the_same_however_it_is_cut() {
        let characters: Vec<_> = REPLY.chars().collect();
        for size in [1, 2, 7, 1000] {
            let mut stream = MarkdownStream::default();
            let drawn: String =
                characters.chunks(size).map(|piece| stream.push(&String::from_iter(piece))).collect();
            assert_eq!(console::strip_ansi_codes(&(drawn + &stream.finish())), DRAWN, "{size}");
        }
    }
}
