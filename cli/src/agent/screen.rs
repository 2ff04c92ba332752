//! Showing a run: the answer on stdout and the work on stderr, or everything as JSON lines.

use std::{
    io::{self, IsTerminal, Write},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use agent_core::{Event, ToolCall, Usage};
use console::style;
use serde_json::{Value, json};

use super::{
    diff,
    markdown::{self, MarkdownStream},
};
use crate::terminal::{self, printable, printable_text};

/// How much of a call or a result is shown.
const PREVIEW_CHARS: usize = 160;

#[derive(Default)]
pub(super) struct Screen {
    pub(super) json: bool,
    /// Whether text goes to stdout as it arrives. A pipe gets the answer alone.
    streams: bool,
    mid_line: AtomicBool,
    /// The text of the last reply is on stdout already.
    has_shown_reply: AtomicBool,
    /// It is set if replies are drawn as Markdown, and edits as diffs.
    markdown: Option<Mutex<MarkdownStream>>,
}

impl Screen {
    pub(super) fn new(json: bool) -> Self {
        Self { json, streams: !json && io::stdout().is_terminal(), ..Self::default() }
    }

    pub(super) fn for_chat() -> Self {
        let screen = Self::new(false);
        Self { markdown: screen.streams.then(Mutex::default), ..screen }
    }

    pub(super) fn line(&self, kind: &str, data: Value) {
        if self.json {
            let _ = terminal::print(json!({"type": kind, "data": data}));
        }
    }

    pub(super) fn show(&self, event: &Event) {
        if let Event::Reply(reply) = event {
            self.has_shown_reply.store(self.streams && reply.message.tool_calls().next().is_none(), Relaxed);
        }
        match event {
            _ if self.json => drop(terminal::print(json!(event))),
            Event::TextDelta(text) if self.markdown.is_some() => self.draw(|stream| stream.push(text)),
            Event::TextDelta(text) if self.streams && !text.is_empty() => {
                let mut stdout = io::stdout();
                let _ = write!(stdout, "{}", printable_text(text)).and_then(|()| stdout.flush());
                self.mid_line.store(!text.ends_with('\n'), Relaxed);
            }
            _ => self.describe(event, ""),
        }
    }

    fn describe(&self, event: &Event, from: &str) {
        let note = |line: &str| self.note(&preview(&format!("{from}{line}")));
        match event {
            Event::Reply(reply)
                if reply.message.tool_calls().next().is_some() && !(self.streams && from.is_empty()) =>
            {
                reply.message.text().lines().filter(|line| !line.trim().is_empty()).take(2).for_each(note);
            }
            Event::Reply(_) => self.end_line(),
            Event::ToolStarted(call)
                if self.markdown.is_some()
                    && let Some((path, lines)) = diff::of_edit(call) =>
            {
                note(&format!("> edit_file {path}"));
                let _ = write!(io::stderr(), "{lines}");
            }
            Event::ToolStarted(call) if call.name != "write_todos" => note(&format!("> {}", show_call(call))),
            Event::ToolFinished(result) if !result.text().starts_with("Updated todo list") => {
                let text = result.text();
                let mut lines = text.lines();
                note(&format!("  {}", lines.next().unwrap_or_default()));
                // The last line says how a command ended.
                if let Some(last) = lines.next_back() {
                    note(&format!("  {}{last}", if lines.next().is_some() { "... " } else { "" }));
                }
            }
            Event::Todos(todos) => todos.iter().for_each(|todo| note(&todo.to_string())),
            Event::Compacted(compacted) => {
                note(&format!("(summarized {} earlier messages)", compacted.messages))
            }
            Event::Retry(retry) => self.say(&format!("{}; retrying in {:.1?}", retry.reason, retry.delay)),
            Event::Warning(text) => self.say(text),
            Event::Subagent(inner) => self.describe(&inner.event, &format!("{from}[{}] ", inner.name)),
            _ => {}
        }
    }

    fn draw(&self, take: impl FnOnce(&mut MarkdownStream) -> String) {
        if let Some(Ok(mut stream)) = self.markdown.as_ref().map(Mutex::lock) {
            let _ = write!(io::stdout(), "{}", take(&mut stream));
        }
    }

    fn end_line(&self) {
        self.draw(MarkdownStream::finish);
        if self.mid_line.swap(false, Relaxed) {
            let _ = terminal::print("");
        }
    }

    /// A closed stderr is no reason to abandon a run.
    pub(super) fn note(&self, line: &str) {
        self.end_line();
        let _ = writeln!(io::stderr(), "{}", style(printable(line)).dim().for_stderr());
    }

    pub(super) fn say(&self, message: &str) {
        self.end_line();
        terminal::say(message);
    }

    /// A pipe gets the exact text. A terminal must not obey escape sequences that a model wrote.
    pub(super) fn answer(&self, answer: &str) -> io::Result<()> {
        let answer = answer.strip_suffix('\n').unwrap_or(answer);
        match self.streams {
            _ if self.json || self.has_shown_reply.swap(false, Relaxed) => Ok(()),
            true if self.markdown.is_some() => terminal::print(markdown::render(answer).trim_end()),
            true => terminal::print(printable_text(answer)),
            false => terminal::print(answer),
        }
    }
}

pub(super) fn show_call(call: &ToolCall) -> String {
    let arguments = call.parse::<Value>().unwrap_or_default();
    let code = match &*call.name {
        "execute" => arguments["command"].as_str(),
        "python" => arguments["code"].as_str(),
        _ => None,
    };
    match code {
        Some(code) => format!("{} {code}", call.name),
        None => format!("{} {}", call.name, call.arguments),
    }
}

pub(super) fn show_usage(usage: Usage) -> String {
    format!(
        "{} tokens in ({} cached), {} out",
        usage.input_tokens, usage.cache_read_tokens, usage.output_tokens
    )
}

fn preview(line: &str) -> String {
    match line.char_indices().nth(PREVIEW_CHARS) {
        Some((end, _)) => format!("{}...", &line[..end]),
        None => line.to_owned(),
    }
}
