//! The commands that call no model: `tools`, `threads`, `show`, `get` and `rm`.

use std::{process::ExitCode, sync::Arc};

use agent_core::{Block, Checkpoints, Message, Role, Standing};
use anyhow::Result;
use serde_json::json;

use super::{
    data::{Data, existing},
    launch::Launch,
    screen::{Screen, show_call, show_usage},
    session::LoadedAgent,
    transfer,
};
use crate::{
    report::{Format, time},
    terminal::{printable_text, table},
};

#[derive(clap::Args)]
pub(crate) struct Tools {
    #[command(flatten)]
    launch: Launch,
    #[command(flatten)]
    list: List,
}

#[derive(clap::Args)]
pub(crate) struct List {
    #[command(flatten)]
    data: Data,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub(crate) struct Show {
    /// The thread
    #[arg(long, value_name = "ID")]
    thread: String,
    /// List its checkpoints instead
    #[arg(long)]
    history: bool,
    #[command(flatten)]
    list: List,
}

#[derive(clap::Args)]
pub(crate) struct One {
    /// The thread
    #[arg(long, value_name = "ID")]
    pub(super) thread: String,
    #[command(flatten)]
    pub(super) data: Data,
}

#[derive(clap::Args)]
pub(crate) struct Get {
    #[command(flatten)]
    of: One,
    /// Files or folders
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<String>,
}

pub(super) async fn tools(Tools { launch, list }: Tools) -> Result<ExitCode> {
    let loaded =
        LoadedAgent::new(&launch.over(Launch::default())?, &list.data, &list.data.open().await?).await?;
    let context = loaded.context(&Arc::new(Screen::default()));
    let request = loaded.agent.preview("PROMPT", &context).await?;
    let system = request.system().join("\n\n");
    let mut parts = vec![("system prompt".to_owned(), system.chars().count(), system)];
    for tool in request.tools() {
        let description = &tool.description;
        let schema = tool.parameters.to_string();
        parts.push((
            tool.name.clone(),
            description.chars().count() + schema.chars().count(),
            format!("{description}\n{schema}"),
        ));
    }
    let texts: String = parts
        .iter()
        .filter(|part| part.1 > 0)
        .map(|(name, _, text)| format!("## {name}\n{text}\n\n"))
        .collect();
    let total = ("total".into(), parts.iter().map(|part| part.1).sum(), String::new());
    let sizes = parts.into_iter().chain([total]).map(|(name, size, _)| vec![name, size.to_string()]);
    let sizes = table([vec!["PART".into(), "CHARACTERS".into()]].into_iter().chain(sizes));
    list.format.either(&loaded.model.body(&request, &context), printable_text(&texts) + &sizes)
}

pub(super) async fn threads(List { data, format }: List) -> Result<ExitCode> {
    let threads = data.open().await?.threads().await?.into_iter().map(|thread| {
        json!({"id": thread.id, "state": thread.standing, "updated_at": time(thread.updated), "checkpoints": thread.checkpoints, "title": thread.title})
    });
    format.list(threads, &["id", "state", "updated_at", "title"])
}

pub(super) async fn show(Show { thread, history, list }: Show) -> Result<ExitCode> {
    let thread = existing(&list.data.open().await?, &thread).await?;
    if history {
        let checkpoints = thread.history().await?.into_iter();
        let rows = checkpoints.map(|each| json!({"number": each.number, "at": time(each.at), "messages": each.messages, "state": each.standing}));
        return list.format.list(rows, &["number", "at", "messages", "state"]);
    }
    let state = thread.state();
    let mut text: String = state.messages().iter().map(transcript).collect();
    text.extend(
        state
            .approvals()
            .iter()
            .map(|approval| format!("Waits for approval: {}\n", show_call(&approval.call))),
    );
    text.extend(state.file_paths().iter().map(|path| format!("File: {path}\n")));
    let object = json!({
        "id": thread.id(), "state": Standing::of(state), "messages": state.messages(), "answer": state.answer(),
        "approvals": state.approvals(), "files": state.file_paths(), "usage": state.usage(),
    });
    list.format.either(&object, printable_text(&text) + &show_usage(state.usage()))
}

pub(super) fn transcript(message: &Message) -> String {
    let author = if message.role == Role::User { "User" } else { "Agent" };
    let line = |block: &Block| match block {
        Block::Text { text, .. } => Some(format!("{author}: {}\n\n", text.trim())),
        Block::ToolCall(call) => Some(format!("> {}\n", show_call(call))),
        Block::ToolResult(result) => {
            Some(format!("  {}\n\n", result.text().trim_end().replace('\n', "\n  ")))
        }
        _ => None,
    };
    message.blocks.iter().filter_map(line).collect()
}

pub(super) async fn get(Get { of, paths }: Get) -> Result<ExitCode> {
    let thread = existing(&of.data.open().await?, &of.thread).await?;
    let sandbox = match thread.state().slot::<Launch>()?.last_sandbox {
        Some((key, _)) => Some(crate::connect::client().await?.get(&key).await?),
        None => None,
    };
    for path in paths {
        transfer::get(&path, sandbox.as_ref(), thread.state()).await?;
    }
    Ok(ExitCode::SUCCESS)
}
