//! `berth agent run` and `berth agent resume`.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    process::ExitCode,
};

use agent_core::{Decision, Status, Thread};
use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Map, Value, json};

use super::{
    ask::Keyboard,
    data::{self, Data},
    launch::{Launch, Tuning},
    screen::Screen,
    session::{Session, attachment},
};

pub(super) const EXIT_CODES: &str =
    "Exits with 0 for an answer, 3 while a call waits for approval, and 1 for an error or a limit.";

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES)]
pub(crate) struct Run {
    #[command(flatten)]
    start: Start,
    #[command(flatten)]
    output: Output,
    /// The task, or - to read it from stdin
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    prompt: String,
}

/// What `run` and `chat` share.
#[derive(clap::Args)]
pub(super) struct Start {
    #[command(flatten)]
    launch: Launch,
    /// Go on in this thread, or begin it [default: a new one]
    #[arg(long, value_name = "ID")]
    thread: Option<String>,
    /// First copy a file or folder to where the agent works
    #[arg(long, value_name = "LOCAL")]
    put: Vec<PathBuf>,
    #[command(flatten)]
    extras: Extras,
    #[command(flatten)]
    data: Data,
}

/// What goes with a prompt.
#[derive(clap::Args)]
pub(crate) struct Extras {
    /// Send an image or another file with the prompt
    #[arg(long, value_name = "LOCAL")]
    pub(super) attach: Vec<PathBuf>,
    /// A JSON object for the tools, which the model does not see
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    pub(super) context: Option<Map<String, Value>>,
}

#[derive(clap::Args)]
struct Output {
    /// Copy a file or folder into the current folder when the run has finished
    #[arg(long, value_name = "PATH")]
    get: Vec<String>,
    /// Print every event as a line of JSON, and never ask
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES)]
pub(crate) struct Resume {
    /// The thread to go on with
    #[arg(long, value_name = "ID")]
    thread: String,
    #[command(flatten)]
    decisions: Decisions,
    #[command(flatten)]
    tuning: Tuning,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    data: Data,
}

#[derive(clap::Args)]
#[group(multiple = false)]
pub(crate) struct Decisions {
    /// Run every call that waits
    #[arg(long)]
    approve: bool,
    /// Refuse every call that waits
    #[arg(long, value_name = "REASON", num_args = 0..=1, default_missing_value = "")]
    reject: Option<String>,
    /// Run the one call that waits with these arguments instead
    #[arg(long, value_name = "JSON")]
    edit: Option<String>,
    /// Answer the one call that waits in its tool's place
    #[arg(long, value_name = "TEXT")]
    respond: Option<String>,
    /// One for each call that waits, like [{"type":"approve"},{"type":"reject","message":"no"}]
    #[arg(long = "decisions", value_name = "JSON")]
    each: Option<String>,
}

impl Decisions {
    /// One for each call that waits, or none.
    pub(super) fn list(self, waiting: usize) -> Result<Option<Vec<Decision>>> {
        let decisions = match self {
            Self { approve: true, .. } => vec![Decision::Approve; waiting],
            Self { reject: Some(message), .. } => vec![Decision::reject(message); waiting],
            Self { respond: Some(message), .. } => vec![Decision::respond(message)],
            Self { edit: Some(text), .. } => {
                vec![Decision::edit(serde_json::from_str::<Value>(&text).context("--edit is not JSON")?)]
            }
            Self { each: Some(text), .. } => {
                serde_json::from_str(&text).context("--decisions is not a list of decisions")?
            }
            _ => return Ok(None),
        };
        if waiting == 0 {
            bail!("no call waits for approval in this thread; resume it without a decision");
        }
        Ok(Some(decisions))
    }
}

impl Start {
    pub(super) async fn open(
        self,
        json: bool,
        keyboard: Option<Keyboard>,
    ) -> Result<(Session, data::ThreadLock)> {
        for path in &self.put {
            std::fs::metadata(path).with_context(|| format!("cannot put {}", path.display()))?;
        }
        let attachments = self.extras.attach.iter().map(|path| attachment(path)).collect::<Result<_>>()?;
        let id = self.thread.unwrap_or_else(|| format!("{:.12}", uuid::Uuid::new_v4().simple().to_string()));
        let store = self.data.open().await?;
        let lock = self.data.lock_thread(&id)?;
        let mut session = Session::open(
            Thread::open(store.clone(), &id).await?,
            (&self.data, &store),
            self.launch.with_context(self.extras.context),
            json,
            keyboard,
        )
        .await?;
        session.put(&self.put).await?;
        session.attachments = attachments;
        Ok((session, lock))
    }
}

impl Output {
    fn keyboard(&self) -> Result<Option<Keyboard>> {
        (!self.json && io::stdin().is_terminal() && io::stderr().is_terminal())
            .then(Keyboard::new)
            .transpose()
    }

    async fn finish(&self, mut session: Session) -> Result<ExitCode> {
        let ending = session.run().await;
        let ending = ending.map_err(|error| {
            anyhow!("{error:#}\nThe thread is saved; go on with: {}", session.resume_command())
        })?;
        let got_all = ending.0 != Status::Finished || session.get(&self.get).await;
        Ok(session.report(ending)?.max(u8::from(!got_all)).into())
    }
}

pub(super) async fn run(args: Run) -> Result<ExitCode> {
    let screen = Screen::new(args.output.json);
    begin(args).await.inspect_err(|error| screen.line("error", json!(format!("{error:#}"))))
}

pub(super) async fn resume(args: Resume) -> Result<ExitCode> {
    let screen = Screen::new(args.output.json);
    go_on(args).await.inspect_err(|error| screen.line("error", json!(format!("{error:#}"))))
}

pub(super) fn read_prompt(mut prompt: String) -> Result<String> {
    if prompt == "-" {
        let mut bytes = Vec::new();
        io::Read::read_to_end(&mut io::stdin(), &mut bytes)?;
        prompt = berth_files::decode_text("stdin", &bytes)?;
    }
    if prompt.trim().is_empty() {
        bail!("the prompt is empty; say what the agent is to do");
    }
    Ok(prompt)
}

async fn begin(Run { start, output, prompt }: Run) -> Result<ExitCode> {
    let prompt = read_prompt(prompt)?;
    let (mut session, _lock) = start.open(output.json, output.keyboard()?).await?;
    session.will_get(&output.get)?;
    session.prompt(prompt).await?;
    output.finish(session).await
}

async fn go_on(Resume { thread, decisions, tuning, output, data }: Resume) -> Result<ExitCode> {
    let store = data.open().await?;
    let _lock = data.lock_thread(&thread)?;
    let thread = data::existing(&store, &thread).await?;
    let mut session =
        Session::open(thread, (&data, &store), tuning.into(), output.json, output.keyboard()?).await?;
    if let Some(decisions) = decisions.list(session.thread.state().approvals().len())? {
        session.thread.state_mut().decide_all(decisions)?;
    }
    session.check_resumable()?;
    session.will_get(&output.get)?;
    output.finish(session).await
}
