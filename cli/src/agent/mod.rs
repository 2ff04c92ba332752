//! `berth agent`: the harness, from flags or a TOML file.

mod accounts;
mod ask;
mod chat;
mod data;
mod diff;
mod doctor;
mod inspect;
mod launch;
mod markdown;
mod memory;
mod migrate;
mod remote;
mod removal;
mod run;
mod screen;
#[cfg(feature = "agent-server")]
mod serve;
mod session;
mod transfer;

use std::process::ExitCode;

pub(crate) use self::remote::{ThreadCommand, thread};
use crate::telemetry::Telemetry;

#[derive(clap::Subcommand)]
pub(crate) enum AgentCommand {
    /// Give the agent a task, and print its answer
    Run(run::Run),
    /// Go on with a thread that was paused, stopped or killed
    Resume(run::Resume),
    /// Talk with the agent
    Chat(chat::Chat),
    /// Print the system prompt and tools that the model is sent, with their sizes
    Tools(inspect::Tools),
    /// Try what the agent needs of a model, and say what works
    Doctor(doctor::Doctor),
    /// List threads
    Threads(inspect::List),
    /// Print a thread's conversation
    Show(inspect::Show),
    /// Copy a thread's files into the current folder
    Get(inspect::Get),
    /// Delete a thread; its sandbox stays
    Rm(inspect::One),
    /// Serve the agent to many users; `berth thread` and `berth console` drive it
    #[cfg(feature = "agent-server")]
    Serve(serve::Serve),
    /// Copy a stopped agent service's threads and store from SQLite into an empty Postgres
    Migrate(migrate::Migrate),
}

impl AgentCommand {
    /// Whether the command serves many users, and so needs a runtime with several threads.
    pub(crate) fn is_server(&self) -> bool {
        match self {
            #[cfg(feature = "agent-server")]
            Self::Serve(_) => true,
            _ => false,
        }
    }
}

pub(crate) async fn main(command: AgentCommand) -> anyhow::Result<ExitCode> {
    let telemetry = Telemetry::start("berth-agent")?;
    let code = match command {
        AgentCommand::Run(args) => run::run(args).await,
        AgentCommand::Resume(args) => run::resume(args).await,
        AgentCommand::Chat(args) => chat::chat(args).await,
        AgentCommand::Tools(args) => inspect::tools(args).await,
        AgentCommand::Doctor(args) => doctor::doctor(args).await,
        AgentCommand::Threads(args) => inspect::threads(args).await,
        AgentCommand::Show(args) => inspect::show(args).await,
        AgentCommand::Get(args) => inspect::get(args).await,
        AgentCommand::Rm(args) => removal::remove(args).await,
        #[cfg(feature = "agent-server")]
        AgentCommand::Serve(args) => serve::serve(args).await,
        AgentCommand::Migrate(args) => migrate::migrate(args).await,
    };
    telemetry.finish().await;
    code
}
