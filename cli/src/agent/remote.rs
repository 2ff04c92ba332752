//! `berth thread`: the client of `berth agent serve`.

use std::{io, process::ExitCode};

use agent_core::Decision as Chosen;
use anyhow::{Result, bail};
use berth_client::{AgentClient, Approval, Decision, NewThread, Prompt, ThreadInfo, ThreadStatus};
use serde_json::{Value, json};

use super::{
    accounts,
    inspect::transcript,
    memory,
    run::{Decisions, EXIT_CODES, Extras, read_prompt},
    screen::Screen,
    session::PAUSED,
    transfer::read_attachment,
};
use crate::{
    connect,
    interrupt::Interrupts,
    report::{Format, time},
    terminal::{printable, printable_text},
};

#[derive(clap::Subcommand)]
pub(crate) enum ThreadCommand {
    /// Give a thread a prompt, and show its run; Ctrl-C leaves the run going
    #[command(after_help = EXIT_CODES)]
    Run {
        /// Go on in this thread [default: a new one]
        #[arg(long, value_name = "ID", conflicts_with_all = ["user", "agent"])]
        thread: Option<String>,
        /// Whose new thread; a key's token needs none
        #[arg(long)]
        user: Option<String>,
        /// Which of the service's agents [default: default]
        #[arg(long)]
        agent: Option<String>,
        /// If the thread is running, cancel that run first
        #[arg(long, group = "busy")]
        interrupt: bool,
        /// If the thread is running, wait behind that run
        #[arg(long, group = "busy")]
        enqueue: bool,
        #[command(flatten)]
        extras: Extras,
        /// Print the thread's id and leave
        #[arg(long, short)]
        detach: bool,
        /// The task, or - to read it from stdin
        prompt: String,
        #[command(flatten)]
        format: Format,
    },
    /// Decide the calls that wait, or go on after a failure or a cancel
    #[command(after_help = EXIT_CODES)]
    Resume {
        #[command(flatten)]
        one: One,
        #[command(flatten)]
        decisions: Decisions,
        /// The person who decides, for the audit record
        #[arg(long, value_name = "NAME")]
        reviewer: Option<String>,
        /// Decide only if this is the id of the first call that waits; a reviewer must give it
        #[arg(long, value_name = "ID")]
        approval: Option<String>,
    },
    /// Show a thread's last run, to its end
    #[command(after_help = EXIT_CODES)]
    Watch {
        #[command(flatten)]
        one: One,
        /// Begin with this event instead
        #[arg(long, value_name = "N")]
        offset: Option<u64>,
    },
    /// End a thread's run and its commands
    Cancel(One),
    /// List threads, newest first
    Ls {
        /// Only this user's
        #[arg(long)]
        user: Option<String>,
        /// Only those that wait for a decision
        #[arg(long, conflicts_with = "user")]
        waiting: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Print a thread's conversation
    Show(One),
    /// List a thread's runs, newest first
    Runs(One),
    /// Write one of a thread's files to stdout
    Cat { id: String, path: String },
    /// List what a thread can go back to
    Points(One),
    /// Take a thread and its files back to a point, after saving what that replaces
    Rewind {
        #[command(flatten)]
        one: One,
        point: u64,
        /// Leave the files as they are
        #[arg(long)]
        keep_files: bool,
    },
    /// Copy a thread and its sandbox, and print the copy's id
    Branch {
        #[command(flatten)]
        one: One,
        /// As they were at this point [default: now]
        point: Option<u64>,
        /// Copy the files as they are now
        #[arg(long)]
        keep_files: bool,
    },
    /// Delete a thread with its snapshots and, for a branch, its sandbox
    Rm { id: String },
    /// List, read, write, search and erase a user's memory
    #[command(subcommand)]
    Memory(memory::MemoryCommand),
    /// List decisions and calls of business tools, newest first
    Audit(accounts::Audit),
    /// Show tokens and their cost, by user and model
    Spending(accounts::Spending),
    /// Show the budget of a user or of the tenant, or replace the config's
    Budget(accounts::BudgetArgs),
}

#[derive(clap::Args)]
pub(crate) struct One {
    id: String,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn thread(command: ThreadCommand) -> Result<ExitCode> {
    let client = connect::agents()?;
    match command {
        ThreadCommand::Run { thread, user, agent, interrupt, enqueue, extras, detach, prompt, format } => {
            let mut prompt = Prompt::new(read_prompt(prompt)?);
            for path in &extras.attach {
                let (name, content) = read_attachment(path)?;
                prompt = prompt.attach(name, content);
            }
            if let Some(context) = extras.context {
                prompt = prompt.context(json!(context).to_string());
            }
            let new = NewThread::new().user(user.unwrap_or_default()).agent(agent.unwrap_or_default());
            let id = match thread {
                Some(id) => id,
                None => client.create_thread(new).await?.id,
            };
            let prompt = match (interrupt, enqueue) {
                (true, _) => prompt.interrupt(),
                (_, true) => prompt.enqueue(),
                _ => prompt,
            };
            let thread = client.start(&id, prompt).await?;
            if detach {
                format.either(&describe(&thread), id)
            } else {
                follow(&client, &id, thread.run_offset, format).await
            }
        }
        ThreadCommand::Resume { one: One { id, format }, decisions, reviewer, approval } => {
            let approvals = client.thread(&id).await?.approvals;
            let chosen = decisions.list(approvals.len())?.unwrap_or_default();
            if !chosen.is_empty() && chosen.len() != approvals.len() {
                bail!("{} calls wait; give one decision for each, with --decisions", approvals.len());
            }
            if !chosen.is_empty() {
                check_reviewed(&approvals, approval.as_deref())?;
            }
            let decisions = approvals.iter().zip(chosen).map(decision).collect::<Result<Vec<_>>>()?;
            let thread = client.review(&id, &reviewer.unwrap_or_default(), decisions).await?;
            follow(&client, &id, thread.run_offset, format).await
        }
        ThreadCommand::Watch { one: One { id, format }, offset } => {
            follow(&client, &id, offset.unwrap_or(client.thread(&id).await?.run_offset), format).await
        }
        ThreadCommand::Cancel(One { id, format }) => format.either(&describe(&client.cancel(&id).await?), ""),
        ThreadCommand::Ls { user, waiting, format } => {
            let threads =
                if waiting { client.waiting().await? } else { client.threads(user.as_deref()).await? };
            format.list(threads.iter().map(describe), &["id", "user", "status", "updated_at", "title"])
        }
        ThreadCommand::Show(One { id, format }) => {
            let messages = client.messages(&id).await?;
            let messages =
                messages.iter().map(|json| serde_json::from_str(json)).collect::<Result<Vec<_>, _>>()?;
            let mut object = describe(&client.thread(&id).await?);
            object["messages"] = json!(messages);
            format.either(
                &object,
                printable_text(messages.iter().map(transcript).collect::<String>().trim_end()),
            )
        }
        ThreadCommand::Runs(One { id, format }) => {
            let runs = client.runs(&id).await?.into_iter().map(|run| {
                let status =
                    if run.status == ThreadStatus::Idle { "queued".into() } else { run.status.to_string() };
                json!({
                    "id": run.id, "status": status, "error": run.error, "created_at": time(run.created_at),
                    "started_at": run.started_at.map(time), "ended_at": run.ended_at.map(time),
                })
            });
            format.list(runs, &["id", "status", "created_at", "ended_at"])
        }
        ThreadCommand::Memory(command) => memory::run(&client, command).await,
        ThreadCommand::Audit(args) => accounts::audit(&client, args).await,
        ThreadCommand::Spending(args) => accounts::spending(&client, args).await,
        ThreadCommand::Budget(args) => accounts::budget(&client, args).await,
        ThreadCommand::Cat { id, path } => {
            let content = io::Cursor::new(client.file(&id, &path).await?);
            crate::copy::host::pour(Box::new(content), tokio::io::stdout()).await?;
            Ok(ExitCode::SUCCESS)
        }
        ThreadCommand::Points(One { id, format }) => {
            let points = client.thread(&id).await?.points.into_iter().map(|point| {
                let before = point.prompt.unwrap_or("(a rewind)".into());
                json!({"number": point.number, "at": time(point.at), "has_files": point.has_files, "before": before})
            });
            format.list(points, &["number", "at", "has_files", "before"])
        }
        ThreadCommand::Rewind { one: One { id, format }, point, keep_files } => {
            let thread = client.rewind(&id, point, keep_files).await?;
            let undo = thread.points.last().map_or(0, |last| last.number);
            format.either(&describe(&thread), format!("rewound; what that replaced is point {undo}"))
        }
        ThreadCommand::Branch { one: One { id, format }, point, keep_files } => {
            let branch = client.branch(&id, point, keep_files).await?;
            format.either(&describe(&branch), &branch.id)
        }
        ThreadCommand::Rm { id } => Ok(client.delete_thread(&id).await.map(|()| ExitCode::SUCCESS)?),
    }
}

/// While a reviewer reads one call, the user can have it replaced by another.
fn check_reviewed(approvals: &[berth_client::Approval], seen: Option<&str>) -> Result<()> {
    let Some(first) = approvals.first() else { return Ok(()) };
    let needs_id = seen.is_some() || approvals.iter().any(|approval| approval.needs_reviewer);
    if needs_id && seen != Some(&first.id) {
        let calls: Vec<_> =
            approvals.iter().map(|call| printable(&format!("{} {}", call.tool, call.arguments))).collect();
        bail!(
            "what waits now is {}; if that is what you have reviewed, add --approval {}",
            calls.join(" and "),
            first.id
        );
    }
    Ok(())
}

fn decision((Approval { id, .. }, chosen): (&Approval, Chosen)) -> Result<Decision> {
    Ok(match chosen {
        Chosen::Approve => Decision::approve(id),
        Chosen::Edit { name: None, arguments, .. } => Decision::edit(id, arguments.to_string()),
        Chosen::Reject { message, .. } => Decision::reject(id, message),
        Chosen::Respond { message, .. } => Decision::respond(id, message),
        _ => bail!("an agent service lets an edit change only the arguments; leave out `name`"),
    })
}

async fn follow(client: &AgentClient, id: &str, offset: u64, format: Format) -> Result<ExitCode> {
    let screen = Screen::new(format.json);
    let mut interrupts = Interrupts::new()?;
    let mut events = client.events(id, offset);
    screen.line("thread", json!({"id": id}));
    loop {
        let event = tokio::select! {
            event = events.next() => event?,
            code = interrupts.next() => {
                screen.say(&format!("the run goes on; `berth thread watch {id}` shows it, and `cancel` ends it"));
                return Ok(code.into());
            }
        };
        let Some(event) = event else { break };
        let data: Value = serde_json::from_str(&event.data)?;
        match serde_json::from_value(json!({"type": event.kind, "data": data})) {
            Ok(event) => screen.show(&event),
            Err(_) => screen.line(&event.kind, data),
        }
    }
    let thread = client.thread(id).await?;
    screen.line("end", describe(&thread));
    let code = match thread.status {
        ThreadStatus::Finished => screen.answer(thread.answer.as_deref().unwrap_or_default()).map(|()| 0)?,
        ThreadStatus::Idle | ThreadStatus::Running => 0,
        ThreadStatus::Waiting => {
            for Approval { description, tool, arguments, .. } in &thread.approvals {
                screen.say(&printable(&format!("{}: {tool} {arguments}", description.trim_end_matches('.'))));
            }
            let needs_reviewer = thread.approvals.iter().any(|approval| approval.needs_reviewer);
            let (who, flags) = match thread.approvals.first().filter(|_| needs_reviewer) {
                Some(first) => (
                    "a reviewer, with a tenant's token, can go on",
                    format!("--reviewer NAME --approval {} ", first.id),
                ),
                None => ("go on", String::new()),
            };
            screen.say(&format!(
                "{who} with: berth thread resume {id} {flags}--approve (or --reject, --edit, --respond)"
            ));
            PAUSED
        }
        _ => {
            screen.say(thread.error.as_deref().unwrap_or("the run was cancelled"));
            1
        }
    };
    if !format.json {
        screen.note(&format!("thread {id}: {} tokens in, {} out", thread.input_tokens, thread.output_tokens));
    }
    Ok(code.into())
}

fn describe(thread: &ThreadInfo) -> Value {
    let approval = |Approval { id, tool, arguments, description, allowed, needs_reviewer, .. }: &Approval| {
        json!({
            "id": id, "tool": tool, "arguments": arguments, "description": description, "allowed": allowed,
            "needs_reviewer": needs_reviewer,
        })
    };
    json!({
        "id": thread.id, "user": thread.user, "agent": thread.agent, "title": thread.title,
        "status": thread.status.to_string(), "answer": thread.answer, "error": thread.error,
        "approvals": thread.approvals.iter().map(approval).collect::<Value>(),
        "sandbox_key": thread.sandbox_key, "parent_id": thread.parent_id, "run_offset": thread.run_offset,
        "usage": {"input_tokens": thread.input_tokens, "output_tokens": thread.output_tokens},
        "created_at": time(thread.created_at), "updated_at": time(thread.updated_at),
    })
}
