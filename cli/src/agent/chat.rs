//! `berth agent chat`.

use std::{process::ExitCode, sync::Arc};

use agent_core::Todos;
use anyhow::{Result, bail};

use super::{
    ask::{Keyboard, Typed},
    run::Start,
    screen::Screen,
    session::{Ending, Session, attachment},
};

const HELP: &str = "/attach LOCAL sends a file with the next prompt, /put LOCAL and /get PATH copy files, /todos shows the \
    plan, /resume goes on, /quit or Ctrl-D ends. Ctrl-C stops a run.";
const INTERRUPTED: u8 = 128 + 2;

#[derive(clap::Args)]
pub(crate) struct Chat {
    #[command(flatten)]
    start: Start,
}

pub(super) async fn chat(Chat { start }: Chat) -> Result<ExitCode> {
    let (mut session, _lock) = start.open(false, Some(Keyboard::new()?)).await?;
    session.screen = Arc::new(Screen::for_chat());
    session.screen.note(&format!("thread {}. {HELP}", session.thread.id()));
    if !session.thread.state().is_finished() {
        session.screen.say("this thread's last run is unfinished; /resume goes on with it");
    }
    while let Some(keyboard) = &mut session.keyboard {
        let typed = tokio::select! {
            typed = keyboard.read("> ", "") => typed?,
            code = session.interrupts.next() => return Ok(code.into()),
        };
        let line = match typed {
            Typed::Line(line) if line.trim() != "/quit" => line,
            Typed::Interrupt => continue,
            _ => break,
        };
        match handle_line(line.trim(), &mut session).await {
            Ok(Some(signal)) if signal != INTERRUPTED => return Ok(signal.into()),
            Ok(_) => {}
            Err(error) => session.screen.say(&format!("{error:#}")),
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns the exit code of the signal that stopped the run, if one did.
async fn handle_line(line: &str, session: &mut Session) -> Result<Option<u8>> {
    let (word, rest) = line.split_once(' ').map_or((line, ""), |(word, rest)| (word, rest.trim()));
    match (word, rest) {
        ("", _) => {}
        ("/attach", path) if !path.is_empty() => session.attachments.push(attachment(path.as_ref())?),
        ("/put", path) if !path.is_empty() => {
            session.put(&[path.into()]).await?;
            if !session.thread.state().messages().is_empty() && session.check_resumable().is_ok() {
                session.save().await?;
            }
        }
        ("/get", path) if !path.is_empty() => {
            session.check_transfers(true)?;
            session.get(&[path.into()]).await;
        }
        ("/todos", "") => session
            .thread
            .state()
            .slot::<Todos>()?
            .0
            .iter()
            .for_each(|todo| session.screen.note(&todo.to_string())),
        ("/resume", "") if session.thread.state().is_finished() => bail!("there is nothing to go on with"),
        ("/resume", "") => {
            session.check_resumable()?;
            return run(session).await;
        }
        // A prompt may well begin with a path.
        (word, "") if word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic)) => {
            bail!(HELP)
        }
        _ => {
            session.prompt(line.into()).await?;
            return run(session).await;
        }
    }
    Ok(None)
}

async fn run(session: &mut Session) -> Result<Option<u8>> {
    let ending @ Ending(_, signal) = session.run().await?;
    session.report(ending)?;
    Ok(signal)
}
