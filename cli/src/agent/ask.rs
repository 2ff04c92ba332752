//! Reading what a person types: prompts, and decisions.

use std::io::{self, IsTerminal, Write};

use agent_core::{Approval, Decision, DecisionKind};
use anyhow::Result;
use rustyline::{Behavior, DefaultEditor, error::ReadlineError};

use crate::terminal::{printable, say};

pub(super) struct Keyboard(Option<DefaultEditor>);

pub(super) enum Typed {
    Line(String),
    Interrupt,
    End,
}

impl Keyboard {
    pub(super) fn new() -> Result<Self> {
        // With the answer going to a file, the prompt must still reach the terminal.
        let behavior = if io::stdin().is_terminal() { Behavior::PreferTerm } else { Behavior::Stdio };
        Ok(Self(Some(DefaultEditor::with_config(
            rustyline::Config::builder().behavior(behavior).auto_add_history(true).build(),
        )?)))
    }

    /// Off the runtime's thread, so that connections are served meanwhile.
    pub(super) async fn read(&mut self, prompt: &str, initial: &str) -> Result<Typed> {
        let Some(mut editor) = self.0.take() else { return Ok(Typed::End) };
        let prompt = if io::stdin().is_terminal() { prompt } else { "" }.to_owned();
        let initial = initial.to_owned();
        let reading = tokio::task::spawn_blocking(move || {
            (editor.readline_with_initial(&prompt, (&initial, "")), editor)
        });
        let (line, editor) = reading.await?;
        self.0 = Some(editor);
        match line {
            Ok(line) => Ok(Typed::Line(line)),
            Err(ReadlineError::Interrupted) => Ok(Typed::Interrupt),
            Err(ReadlineError::Eof) => Ok(Typed::End),
            Err(error) => Err(error.into()),
        }
    }

    async fn line(&mut self, prompt: &str, initial: &str) -> Result<Option<String>> {
        Ok(match self.read(prompt, initial).await? {
            Typed::Line(line) => Some(line.trim().into()),
            Typed::Interrupt | Typed::End => None,
        })
    }

    /// `None` leaves the call waiting.
    pub(super) async fn decide(&mut self, approval: &Approval) -> Result<Option<Decision>> {
        let choices = [
            (DecisionKind::Approve, "y", "[y]es"),
            (DecisionKind::Reject, "n", "[n]o"),
            (DecisionKind::Edit, "e", "[e]dit"),
            (DecisionKind::Respond, "r", "[r]espond"),
        ];
        let choices: Vec<_> =
            choices.into_iter().filter(|choice| approval.gate.allowed.contains(&choice.0)).collect();
        let menu = choices.iter().map(|choice| choice.2).collect::<Vec<_>>().join(", ");
        show_approval(approval);
        loop {
            let Some(typed) = self.line(&format!("Run it? {menu}: "), "").await? else { return Ok(None) };
            let typed = typed.to_lowercase();
            let chosen =
                choices.iter().find(|(_, key, word)| typed == *key || typed == word.replace(['[', ']'], ""));
            return Ok(match chosen.map(|choice| choice.0) {
                Some(DecisionKind::Approve) => Some(Decision::Approve),
                Some(DecisionKind::Reject) => self.line("Reason, if any: ", "").await?.map(Decision::reject),
                Some(DecisionKind::Respond) => self.line("Result: ", "").await?.map(Decision::respond),
                Some(DecisionKind::Edit) => {
                    let Some(text) = self.line("Arguments: ", &printable(&approval.call.arguments)).await?
                    else {
                        continue;
                    };
                    match serde_json::from_str(&text) {
                        Ok(arguments @ serde_json::Value::Object(_)) => Some(Decision::edit(arguments)),
                        _ => {
                            say("the arguments must be a JSON object");
                            continue;
                        }
                    }
                }
                _ => {
                    say(format!("answer {menu}"));
                    continue;
                }
            });
        }
    }
}

/// All of the arguments: nobody can approve what they cannot see.
pub(super) fn show_approval(Approval { subagents, call, gate, .. }: &Approval) {
    let from: String = subagents.iter().map(|name| format!("[{name}] ")).collect();
    let heading = printable(&format!("{from}{}", gate.description));
    let call = match super::diff::of_edit(call).filter(|_| io::stderr().is_terminal()) {
        Some((path, lines)) => format!("edit_file {path}\n{}", lines.trim_end()),
        None => printable(&format!("{} {}", call.name, call.arguments)),
    };
    let _ = writeln!(io::stderr(), "{}\n  {call}", console::style(heading).yellow().bold().for_stderr());
}
