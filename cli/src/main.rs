//! The `berth` command.

// Some helpers serve only the agent's commands, which a smaller build leaves out.
#![cfg_attr(not(feature = "agent-server"), allow(dead_code))]

#[cfg(feature = "agent")]
mod agent;
mod backup;
mod completions;
mod connect;
mod copy;
mod doctor;
mod e2b;
mod exec;
mod follow;
mod image;
mod interrupt;
mod local;
#[cfg(feature = "agent")]
mod mcp;
mod migrate;
mod monitor;
mod network;
mod python;
mod recover;
mod report;
mod run;
mod sandboxes;
mod secret;
mod serve;
mod shell;
mod snapshot;
mod telemetry;
mod tenant;
mod terminal;
mod token;
mod user;
mod values;
mod web;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// From `exec`, `run` and `python`, whose other codes are the command's own.
const OWN_ERROR: u8 = 125;

/// Private, durable, limited containers for the users of AI agents.
///
/// Client commands use the service at BERTH_URL, with BERTH_TOKEN. Without BERTH_URL they use a
/// service on this machine, and start it if need be.
#[derive(Parser)]
#[command(name = "berth", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command in a new sandbox, and leave nothing behind
    Run(run::Args),
    /// Run a command in a key's sandbox, which is made if there is none
    Exec(exec::Args),
    /// Run Python in a key's sandbox, with the variables of earlier calls
    Python(python::Args),
    /// Open a shell in a key's sandbox, or attach to it again
    Shell(shell::Args),
    /// Copy a file or folder into, out of or between sandboxes
    Cp(copy::Args),
    #[command(flatten)]
    Sandbox(sandboxes::SandboxCommand),
    #[command(flatten)]
    Network(network::NetworkCommand),
    /// Give sandboxes the use of a secret, without its value
    #[command(subcommand)]
    Secret(secret::SecretCommand),
    /// Save, restore, export and import a sandbox's files
    #[command(subcommand)]
    Snapshot(snapshot::SnapshotCommand),
    #[command(flatten)]
    Monitor(monitor::MonitorCommand),
    /// Make, list and end tokens
    #[command(subcommand)]
    Token(token::TokenCommand),
    /// List and remove tenants, and set their quotas
    #[command(subcommand)]
    Tenant(tenant::TenantCommand),
    /// Erase a user's data
    #[command(subcommand)]
    User(user::UserCommand),
    /// Back up a whole service, and bring it back
    #[command(subcommand)]
    Backup(backup::BackupCommand),
    /// Give workspaces and snapshots back to their owners after the database was lost
    Recover(recover::Args),
    /// Point E2B's SDKs at this service
    #[command(subcommand)]
    E2b(e2b::E2bCommand),
    /// Serve a sandbox's tools to an MCP client, over stdio
    #[cfg(feature = "agent")]
    Mcp(mcp::Args),
    /// Run an agent
    #[command(subcommand)]
    #[cfg(feature = "agent")]
    Agent(Box<agent::AgentCommand>),
    /// Drive the threads of `berth agent serve`, at BERTH_AGENT_URL
    #[command(subcommand)]
    #[cfg(feature = "agent")]
    Thread(agent::ThreadCommand),
    /// Serve the web console
    Console(web::Args),
    /// Build Berth's container images
    #[command(subcommand)]
    Image(image::ImageCommand),
    /// Run the sandbox service
    Serve(serve::Args),
    /// Make the token, keys and instance name that a service's replicas share
    Identity(migrate::IdentityArgs),
    /// Copy a stopped service's database to Postgres, and its snapshots to shared storage
    Migrate(migrate::Args),
    #[command(hide = true)]
    #[cfg(feature = "kubernetes")]
    InPod { args: Vec<String> },
    /// Say what is missing, and how to mend it
    Doctor(doctor::Args),
    /// Print the script with which a shell completes `berth` commands
    Completions(completions::Args),
}

fn main() -> ExitCode {
    let passes_codes =
        std::env::args_os().nth(1).is_some_and(|name| name == "exec" || name == "run" || name == "python");
    let failure = |usual| ExitCode::from(if passes_codes { OWN_ERROR } else { usual });
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() { failure(2) } else { ExitCode::SUCCESS };
        }
    };
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    block_on(cli.command).unwrap_or_else(|error| {
        terminal::say(format!("{error:#}"));
        failure(1)
    })
}

fn block_on(command: Command) -> anyhow::Result<ExitCode> {
    let mut builder = match &command {
        Command::Serve(_) => tokio::runtime::Builder::new_multi_thread(),
        #[cfg(feature = "agent")]
        Command::Agent(agent) if agent.is_server() => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(dispatch(command));
    // A read of stdin cannot be cancelled, and must not keep the program alive.
    runtime.shutdown_background();
    result
}

async fn dispatch(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Run(args) => run::main(args).await,
        Command::Exec(args) => exec::main(args).await,
        Command::Python(args) => python::main(args).await,
        Command::E2b(command) => e2b::main(command).await,
        Command::Shell(args) => shell::main(args).await,
        Command::Network(command) => network::main(command).await,
        Command::Secret(command) => secret::main(command).await,
        Command::Cp(args) => copy::main(args).await,
        Command::Sandbox(command) => sandboxes::main(command).await,
        Command::Snapshot(command) => snapshot::main(command).await,
        Command::Monitor(command) => monitor::main(command).await,
        Command::Token(command) => token::main(command).await,
        Command::Tenant(command) => tenant::main(command).await,
        Command::User(command) => user::main(command).await,
        Command::Backup(command) => backup::main(command).await,
        Command::Recover(args) => recover::main(args).await,
        #[cfg(feature = "agent")]
        Command::Mcp(args) => mcp::main(args).await,
        #[cfg(feature = "agent")]
        Command::Agent(command) => agent::main(*command).await,
        #[cfg(feature = "agent")]
        Command::Thread(command) => agent::thread(command).await,
        Command::Console(args) => web::main(args).await,
        Command::Image(command) => image::main(command).await,
        Command::Serve(args) => serve::main(args).await,
        Command::Identity(args) => migrate::identity(args),
        Command::Migrate(args) => migrate::main(args).await,
        #[cfg(feature = "kubernetes")]
        Command::InPod { args } => Ok(sandbox_svc::run_in_pod(&args).map(|()| ExitCode::SUCCESS)?),
        Command::Doctor(args) => doctor::main(args).await,
        Command::Completions(args) => completions::main(&args),
    }
}
