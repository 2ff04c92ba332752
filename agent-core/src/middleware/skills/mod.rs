//! Skills: listed in the system prompt, and read by the model when it needs one.

mod front_matter;
mod mirror;

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::front_matter::Skill;
use crate::{
    Context, Error, Event, Message, Middleware, ModelRequest, NextModel, Reply, Result, Slot, State, Tool,
    backend::{BackendError, BackendErrorKind, EntryKind, Files},
    path,
    run::backend::read_text,
    text::first_chars,
};

pub(crate) const NAME: &str = "skills";
const SHOWN_PROBLEMS: usize = 20;

pub(crate) struct Skills {
    pub(crate) sources: Vec<String>,
    /// The backend behind the agent's permissions, so that a denied file is not copied to where the shell can
    /// read it.
    pub(crate) readable: Arc<dyn Files>,
    pub(crate) tools: Vec<Arc<dyn Tool>>,
}

/// The skills are listed once for a thread, so that its system prompt stays the same.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Index {
    sources: Vec<String>,
    skills: BTreeMap<String, Skill>,
    problems: Vec<String>,
}

impl Slot for Index {
    const KEY: &'static str = "berth.skills";
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Pinned {
    waiting: Vec<String>,
    shown: Vec<String>,
}

impl Slot for Pinned {
    const KEY: &'static str = "berth.pinned";
}

impl State {
    /// Gives the model this skill's instructions before its next reply, without waiting for it to ask.
    pub fn pin_skill(&mut self, name: impl Into<String>) -> Result<()> {
        let mut pinned: Pinned = self.slot()?;
        pinned.waiting.push(name.into());
        self.set_slot(&pinned)
    }

    /// Has skills and memory loaded again before the next reply. That costs one miss of the prompt cache.
    pub fn reload_instructions(&mut self) {
        let mut slots = self.slots.lock();
        slots.remove::<Index>();
        slots.remove::<super::memory::Loaded>();
    }

    /// Prepares the state for a run in the sandbox with the id `current`, when its last run was in
    /// `previous`. `None` stands for no sandbox. If the two differ, skills and memory are loaded again.
    ///
    /// It returns whether the state's pending calls can be resumed there. They cannot if a command was
    /// started in the previous sandbox, because another one would run it a second time. A new
    /// [prompt](Self::prompt) is always safe.
    #[must_use]
    pub fn enter_sandbox(&mut self, previous: Option<&str>, current: Option<&str>) -> bool {
        if previous == current {
            return true;
        }
        self.reload_instructions();
        !self.has_open_commands()
    }
}

impl Skills {
    async fn load(&self, context: &Context) -> Result<Index> {
        let mut index = Index { sources: self.sources.clone(), ..Index::default() };
        for source in &self.sources {
            let listing = context.files().ls(source, context).await;
            let Some(listing) = index.unless_failed(listing, "cannot list the skills in", source)? else {
                continue;
            };
            for entry in listing.entries.into_iter().filter(|entry| entry.kind != EntryKind::File) {
                self.load_one(&entry.path, &mut index, context).await?;
            }
            if context.files().read(&path::join(source, "SKILL.md"), 0, 0, context).await.is_ok() {
                index.problems.push(format!("{source} is itself a skill; name the folder that holds it"));
            }
        }
        Ok(index)
    }

    async fn load_one(&self, directory: &str, index: &mut Index, context: &Context) -> Result<()> {
        let mut file = path::join(directory, "SKILL.md");
        let text = match read_text(context.files(), &file, context).await {
            Err(error)
                if matches!(error.kind(), BackendErrorKind::NotFound | BackendErrorKind::NotADirectory) =>
            {
                return Ok(());
            }
            text => index.unless_failed(text, "skipped the skill in", directory)?,
        };
        let Some(text) = text else { return Ok(()) };
        let skill = match front_matter::parse(&text) {
            Ok(skill) => skill,
            Err((line, cause)) => {
                index.problems.push(format!("skipped the skill {file}, line {line}: {cause}"));
                return Ok(());
            }
        };
        if let Some((line, advice)) = front_matter::check_name(&skill.name, path::name(directory), &text) {
            context.emit(Event::Warning(format!("{file}, line {line}: {advice}")));
        }
        if let Some(sandbox) = context.sandbox().filter(|_| !context.scope.backend.shell_reaches(directory)) {
            let copy = mirror::mirror(&*self.readable, directory, sandbox, context).await;
            if let Some(copy) = index.unless_failed(copy, "the shell cannot run the scripts in", directory)? {
                file = path::join(&copy, "SKILL.md");
            }
        }
        index.skills.insert(skill.name.clone(), Skill { path: file, ..skill });
        Ok(())
    }
}

impl Index {
    fn unless_failed<T>(
        &mut self,
        result: Result<T, BackendError>,
        what: &str,
        path: &str,
    ) -> Result<Option<T>> {
        match result {
            Err(error) if error.kind() != BackendErrorKind::Unavailable => {
                self.problems.push(format!("{what} {path}: {error}"));
                Ok(None)
            }
            result => Ok(Some(result?)),
        }
    }
}

#[async_trait]
impl Middleware for Skills {
    fn name(&self) -> Option<&str> {
        Some(NAME)
    }

    fn tools(&self) -> Vec<Arc<dyn Tool>> {
        self.tools.clone()
    }

    async fn before_model(&self, state: &mut State, context: &Context) -> Result<()> {
        if state.slot::<Index>()?.sources != self.sources {
            let index = self.load(context).await?;
            index.problems.iter().for_each(|problem| context.emit(Event::Warning(problem.clone())));
            state.set_slot(&index)?;
        }
        let mut pinned: Pinned = state.slot()?;
        while !pinned.waiting.is_empty() {
            let name = pinned.waiting.remove(0);
            let Index { skills, .. } = state.slot()?;
            let Some(skill) = skills.get(&name) else {
                state.set_slot(&pinned)?;
                let known = Vec::from_iter(skills.into_keys()).join(", ");
                return Err(Error::config(format!(
                    "there is no skill {name:?} to pin; the skills are: {known}"
                )));
            };
            let text = read_text(context.files(), &skill.path, context).await?;
            let body = front_matter::split(&text).map_or(&*text, |(_, body)| body);
            state.push(Message::user(format!(
                "Use the skill {name}, from {}:\n\n{}",
                skill.path,
                body.trim()
            )));
            pinned.shown.push(name);
            state.set_slot(&pinned)?;
        }
        Ok(())
    }

    fn instructions(&self, context: &Context) -> Result<Option<String>> {
        let Index { skills, problems, .. } = context.slot()?;
        if skills.is_empty() && problems.is_empty() {
            return Ok(None);
        }
        let mut text = "Skills are instructions for certain kinds of task. When one fits, read all of its SKILL.md first \
            and follow it. Paths in it are relative to its folder."
            .to_owned();
        for Skill { name, description, notes, path, .. } in skills.values() {
            text += &format!("\n- {name} ({path}): {description}");
            text.extend(notes.iter().map(|note| format!(" [{note}]")));
        }
        text.extend(
            problems
                .iter()
                .take(SHOWN_PROBLEMS)
                .map(|problem| format!("\nWarning: {}", first_chars(problem, 1000))),
        );
        Ok(Some(text))
    }

    async fn wrap_model_call(
        &self,
        mut request: ModelRequest,
        context: &Context,
        next: NextModel<'_>,
    ) -> Result<Reply> {
        if !self.tools.is_empty() {
            let Index { skills, .. } = context.slot()?;
            let Pinned { shown, .. } = context.slot()?;
            let read = files_read(request.messages(), context.files().working_directory());
            let in_use =
                skills.values().filter(|skill| read.contains(&skill.path) || shown.contains(&skill.name));
            let wanted: Vec<_> = in_use.flat_map(|skill| &skill.tools).collect();
            let names = self.tools.iter().map(|tool| tool.spec().name);
            let hidden: Vec<_> = names.filter(|name| !wanted.contains(&name)).collect();
            request.tools_mut().retain(|tool| !hidden.contains(&tool.name));
        }
        next.run(request, context).await
    }
}

/// Lists the absolute paths that the model has given to `read_file`.
fn files_read(messages: &[Message], working_directory: &str) -> Vec<String> {
    let mut paths = Vec::new();
    for call in messages.iter().flat_map(Message::tool_calls) {
        if call.name == "read_file"
            && let Ok(arguments) = call.parse::<Value>()
            && let Some(given) = arguments["file_path"].as_str()
            && let Ok(absolute) = path::absolute(working_directory, given)
        {
            paths.push(absolute);
        }
    }
    paths
}
