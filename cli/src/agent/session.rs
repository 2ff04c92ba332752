//! A thread with its agent, from opening it to reporting how a run ended.

use std::{
    path::{Path, PathBuf},
    pin::pin,
    sync::Arc,
};

use agent_core::{
    Agent, ApiModel, Attachment, CallerContext, Context, Database, Message, Status, Thread, User,
};
use anyhow::{Result, bail};
use berth_client::Sandbox;
use serde_json::json;

use super::{
    ask::{Keyboard, show_approval},
    data::Data,
    launch::Launch,
    screen::{Screen, show_usage},
    transfer,
};
use crate::{interrupt::Interrupts, terminal::with_spinner};

pub(super) const PAUSED: u8 = 3;

/// An agent, with what it was made from.
pub(super) struct LoadedAgent {
    pub(super) agent: Agent,
    pub(super) model: ApiModel,
    sandbox: Option<Sandbox>,
    works_in_folder: bool,
    user: String,
    caller_context: CallerContext,
}

impl LoadedAgent {
    pub(super) async fn new(launch: &Launch, data: &Data, store: &Database) -> Result<Self> {
        let config = launch.config()?.hide(data.private_folders());
        let factory = config.assemble(store.clone()).await?;
        let mut sandbox = None;
        if let Some(request) = config.sandbox_request() {
            let client = crate::connect::client().await?;
            sandbox = Some(with_spinner("starting the sandbox", client.acquire(request)).await?);
        }
        Ok(Self {
            agent: factory.build(sandbox.clone())?,
            model: factory.model().clone(),
            sandbox,
            works_in_folder: config.works_in_folder(),
            user: launch.user.clone().unwrap_or("default".into()),
            caller_context: CallerContext::new(launch.context.clone().unwrap_or_default()),
        })
    }

    pub(super) fn context(&self, screen: &Arc<Screen>) -> Context {
        let screen = screen.clone();
        let context = Context::new().with(User::new("local", &self.user)).with(self.caller_context.clone());
        context.on_event(move |event| screen.show(&event))
    }
}

pub(super) struct Session {
    pub(super) thread: Thread,
    pub(super) screen: Arc<Screen>,
    /// `None` if nobody is there to be asked.
    pub(super) keyboard: Option<Keyboard>,
    pub(super) interrupts: Interrupts,
    /// The files that go with the next prompt.
    pub(super) attachments: Vec<Attachment>,
    loaded: LoadedAgent,
    /// The pending commands were started somewhere else, so here they would run a second time.
    would_repeat_commands: bool,
    /// What another command needs to go on with this thread.
    flags: String,
}

/// How a run ended, and the exit code of the signal that ended it, if one did.
#[derive(Clone, Copy)]
pub(super) struct Ending(pub(super) Status, pub(super) Option<u8>);

impl Session {
    pub(super) async fn open(
        mut thread: Thread,
        (data, store): (&Data, &Database),
        flags: Launch,
        json: bool,
        keyboard: Option<Keyboard>,
    ) -> Result<Self> {
        let mut launch = flags.over(thread.state().slot()?)?;
        let loaded = LoadedAgent::new(&launch, data, store).await?;
        if let Some(sandbox) = &loaded.sandbox {
            // What cannot be removed now stays in the queue, and is no reason not to run.
            let _ = super::removal::remove_leftovers(store, Some(sandbox)).await;
        }
        let previous_id = launch.last_sandbox.as_ref().map(|(_, id)| id.as_str());
        let current = loaded.sandbox.as_ref();
        let would_repeat_commands = !thread.state_mut().enter_sandbox(previous_id, current.map(Sandbox::id));
        launch.last_sandbox = current.map(|sandbox| (sandbox.key().to_owned(), sandbox.id().to_owned()));
        thread.state_mut().set_slot(&launch)?;
        let flags = [("--thread", Some(thread.id().to_owned())), ("--data-dir", data.flag())];
        let flags = flags
            .into_iter()
            .filter_map(|(flag, value)| Some(format!(" {flag} {}", quoted(&value?))))
            .collect();
        let screen = Arc::new(Screen::new(json));
        screen.line("thread", json!({"id": thread.id()}));
        Ok(Self {
            thread,
            screen,
            keyboard,
            interrupts: Interrupts::new()?,
            attachments: Vec::new(),
            loaded,
            would_repeat_commands,
            flags,
        })
    }

    fn has_pending_calls(&self) -> bool {
        self.thread.state().pending_calls().next().is_some()
    }

    pub(super) fn check_resumable(&self) -> Result<()> {
        if self.would_repeat_commands {
            bail!(
                "the thread has unfinished calls, and its sandbox is not the one that they were made in; check BERTH_URL, \
                 or go on without them: berth agent run{} PROMPT",
                self.flags
            );
        }
        Ok(())
    }

    pub(super) async fn prompt(&mut self, text: String) -> Result<()> {
        if self.has_pending_calls() && !self.would_repeat_commands {
            self.screen.say("ending the thread's unfinished calls first");
            let cancelled = self.loaded.context(&self.screen);
            cancelled.cancel();
            let _ = self.thread.run(&self.loaded.agent, &cancelled).await?;
        }
        self.would_repeat_commands = false;
        let mut prompt = Message::user(text);
        let context = self.loaded.context(&self.screen);
        for attachment in std::mem::take(&mut self.attachments) {
            self.loaded.agent.attach(attachment, &mut prompt, self.thread.state(), &context).await?;
        }
        self.thread.state_mut().prompt(prompt);
        Ok(())
    }

    pub(super) fn check_transfers(&self, wanted: bool) -> Result<()> {
        if wanted && self.loaded.works_in_folder {
            bail!(
                "the agent works in a folder of this machine, so there is nothing to put or get; use that folder"
            );
        }
        Ok(())
    }

    pub(super) async fn put(&mut self, paths: &[PathBuf]) -> Result<()> {
        self.check_transfers(!paths.is_empty())?;
        for path in paths {
            transfer::put(path, self.loaded.sandbox.as_ref(), self.thread.state_mut()).await?;
        }
        Ok(())
    }

    /// Gets whatever exists, and says whether that was all.
    pub(super) async fn get(&self, paths: &[String]) -> bool {
        let mut got_all = true;
        for path in paths {
            if let Err(error) = transfer::get(path, self.loaded.sandbox.as_ref(), self.thread.state()).await {
                self.screen.say(&format!("{error:#}"));
                got_all = false;
            }
        }
        got_all
    }

    /// Runs until it ends, or pauses with nobody to decide.
    pub(super) async fn run(&mut self) -> Result<Ending> {
        loop {
            let ending = self.run_until_signal().await?;
            if ending.0 != Status::Paused || self.keyboard.is_none() {
                return Ok(ending);
            }
            for approval in self.thread.state().approvals() {
                let Some(keyboard) = &mut self.keyboard else { return Ok(ending) };
                let decision = tokio::select! {
                    decision = keyboard.decide(&approval) => decision?,
                    code = self.interrupts.next() => return Ok(Ending(Status::Paused, Some(code))),
                };
                let Some(decision) = decision else { return Ok(ending) };
                self.thread.state_mut().decide(&approval.id, decision)?;
                self.save().await?;
            }
        }
    }

    /// Saves the thread between runs, with no personal data that its agent redacts.
    pub(super) async fn save(&mut self) -> Result<()> {
        let cleaned = self.loaded.agent.redact(self.thread.state_mut());
        self.thread.save().await?;
        Ok(cleaned?)
    }

    async fn run_until_signal(&mut self) -> Result<Ending> {
        let context = self.loaded.context(&self.screen);
        let mut run = pin!(self.thread.run(&self.loaded.agent, &context));
        tokio::select! {
            status = &mut run => Ok(Ending(status?, None)),
            code = self.interrupts.next() => {
                context.cancel();
                // The run stops its commands, unless a second signal says not to wait for that.
                tokio::select! { _ = run => {}, _ = self.interrupts.next() => {} }
                Ok(Ending(Status::Cancelled, Some(code)))
            }
        }
    }

    pub(super) fn will_get(&mut self, paths: &[String]) -> Result<()> {
        self.flags.extend(paths.iter().map(|path| format!(" --get {}", quoted(path))));
        self.check_transfers(!paths.is_empty())
    }

    pub(super) fn resume_command(&self) -> String {
        format!("berth agent resume{}", self.flags)
    }

    /// Returns the exit code.
    pub(super) fn report(&self, Ending(status, signal): Ending) -> Result<u8> {
        let state = self.thread.state();
        let screen = &self.screen;
        let resume = self.resume_command();
        let end = json!({"status": status, "answer": state.answer(), "approvals": state.approvals(), "usage": state.usage()});
        screen.line("end", end);
        let (code, advice) = match status {
            Status::Finished => {
                screen.answer(&state.answer().unwrap_or_default())?;
                (0, None)
            }
            Status::Paused => {
                state.approvals().iter().filter(|_| !screen.json).for_each(show_approval);
                (
                    PAUSED,
                    Some(format!(
                        "the run {status}; go on with: {resume} --approve (or --reject, --edit, --respond)"
                    )),
                )
            }
            Status::StepLimit => (1, Some(format!("the run {status}; go on with: {resume} --max-steps N"))),
            Status::TokenLimit => (1, Some(format!("the run {status}; go on with: {resume} --max-tokens N"))),
            _ => (1, Some(format!("the run {status}; go on with: {resume}"))),
        };
        advice.inspect(|advice| screen.say(advice));
        if !screen.json {
            screen.note(&format!("thread {}: {}", self.thread.id(), show_usage(state.usage())));
        }
        Ok(signal.unwrap_or(code))
    }
}

pub(super) fn attachment(local: &Path) -> Result<Attachment> {
    let (name, content) = transfer::read_attachment(local)?;
    Ok(Attachment::new(&name, content)?)
}

/// For a command that is to be pasted into a shell.
fn quoted(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "-_.@/".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
