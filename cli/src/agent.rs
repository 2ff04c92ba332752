//! `berth agent`: the answer goes to stdout, and the work that led to it to stderr.

use std::{
    io::{self, Write},
    pin::pin,
    process::ExitCode,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use agent_core::{Agent, Context, Event, State, Status, StopReason, model_from_spec};
use berth_client::Acquire;

use crate::{interrupt::Interrupts, terminal::printable};

/// How much of a call or a result is shown.
const PREVIEW_CHARS: usize = 160;

#[derive(clap::Subcommand)]
pub(crate) enum AgentCommand {
    /// Give a model one task, and print its answer
    Run(Run),
}

#[derive(clap::Args)]
pub(crate) struct Run {
    /// The model, as openai-chat:NAME; it uses OPENAI_BASE_URL and OPENAI_API_KEY
    #[arg(long, value_name = "PROVIDER:NAME")]
    model: String,
    /// Work in this key's sandbox; without one the model cannot run commands, and its files are not kept
    #[arg(long, value_name = "KEY")]
    sandbox: Option<String>,
    /// The template for a new sandbox
    #[arg(long, requires = "sandbox")]
    template: Option<String>,
    /// The system prompt
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Give up after this many model calls
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    max_steps: u32,
    /// The task
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    prompt: String,
}

pub(crate) async fn main(command: AgentCommand) -> anyhow::Result<ExitCode> {
    let AgentCommand::Run(options) = command;
    let mut interrupts = Interrupts::new()?;
    let agent = tokio::select! {
        agent = build(&options) => agent?,
        code = interrupts.next() => return Ok(code.into()),
    };

    let cut_off = Arc::new(AtomicBool::new(false));
    let context = Context::new().on_event({
        let cut_off = cut_off.clone();
        move |event| {
            if let Event::Reply(reply) = &event {
                cut_off.store(
                    matches!(reply.stop, StopReason::Length | StopReason::Filtered),
                    Ordering::Relaxed,
                );
            }
            show(&event);
        }
    });
    let mut state = State::new(options.prompt);
    let status = {
        let mut run = pin!(agent.run(&mut state, &context));
        tokio::select! {
            status = &mut run => status?,
            code = interrupts.next() => {
                context.cancel();
                // The run stops its commands, unless a second signal says not to wait for that.
                tokio::select! { _ = run => {}, _ = interrupts.next() => {} }
                return Ok(code.into());
            }
        }
    };

    if status != Status::Finished {
        note(&format!("berth: no answer after {} model calls; raise --max-steps", options.max_steps));
        return Ok(ExitCode::FAILURE);
    }
    print_answer(&state.answer().unwrap_or_default())?;
    if cut_off.load(Ordering::Relaxed) {
        note(
            "berth: the answer is incomplete: the model server cut it off at its output limit or content filter",
        );
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

/// The model comes first, so that a wrong one makes no sandbox.
async fn build(options: &Run) -> anyhow::Result<Agent> {
    let mut agent = Agent::builder(model_from_spec(&options.model)?).max_steps(options.max_steps);
    if let Some(system) = &options.system {
        agent = agent.system(system);
    }
    if let Some(key) = &options.sandbox {
        let acquire = Acquire::new(key).template(options.template.as_deref().unwrap_or_default());
        agent = agent.sandbox(crate::connect::client().await?.acquire(acquire).await?);
    }
    Ok(agent.build()?)
}

fn show(event: &Event) {
    match event {
        Event::ToolStarted(call) => note(&preview(&format!("> {} {}", call.name, call.arguments))),
        Event::ToolFinished(result) => {
            let text = result.text();
            let mut lines = text.lines();
            note(&preview(&format!("  {}", lines.next().unwrap_or_default())));
            // The last line says how a command ended.
            if let Some(last) = lines.next_back() {
                let skipped = if lines.next().is_some() { "... " } else { "" };
                note(&preview(&format!("  {skipped}{last}")));
            }
        }
        Event::Retry(retry) => note(&format!("berth: {}; retrying in {:.1?}", retry.reason, retry.delay)),
        _ => {}
    }
}

fn preview(line: &str) -> String {
    match line.char_indices().nth(PREVIEW_CHARS) {
        Some((end, _)) => format!("{}...", &line[..end]),
        None => line.to_owned(),
    }
}

/// A closed stderr is no reason to abandon a run.
fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}

/// A pipe gets the exact text. A terminal must not obey escape sequences that a model wrote.
fn print_answer(answer: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    let mut text = answer.strip_suffix('\n').unwrap_or(answer).to_owned();
    if io::IsTerminal::is_terminal(&stdout) {
        let line = |line: &str| line.split('\t').map(printable).collect::<Vec<_>>().join("\t");
        text = text.lines().map(line).collect::<Vec<_>>().join("\n");
    }
    match writeln!(stdout, "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
