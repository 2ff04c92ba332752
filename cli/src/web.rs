//! `berth console`.

use std::process::ExitCode;

use anyhow::Result;
use berth_client::Client;

use crate::{connect, interrupt::Interrupts, local, terminal::say};

#[derive(clap::Args)]
#[command(after_help = "The console has no token of its own: each person signs in with theirs.")]
pub(crate) struct Args {
    /// The address to listen on
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7423")]
    listen: String,
    /// Listen off loopback; put a reverse proxy with TLS in front
    #[arg(long)]
    allow_plaintext: bool,
    /// The agent service
    #[arg(long, value_name = "URL", env = "BERTH_AGENT_URL", default_value = "http://127.0.0.1:7422")]
    agent_url: String,
}

pub(crate) async fn main(args: Args) -> Result<ExitCode> {
    let mut interrupts = Interrupts::new()?;
    let tokenless = || Client::builder().token("");
    let sandboxes =
        if connect::is_remote() { tokenless().build()? } else { connect::client().await?.with_token("")? };
    let console = berth_console::Console::new(sandboxes, tokenless().url(args.agent_url).build()?);
    let (listener, address) =
        berth_common::listen(&[&args.listen], args.allow_plaintext, "--listen HOST:PORT").await?;
    say(format!("the console is at {}", berth_common::local_url(address, false)));
    if !connect::is_remote() {
        say(format!("sign in with the token in {}", local::data_dir(None)?.path().join("token").display()));
    }
    tokio::select! {
        served = console.serve(listener) => served?,
        _ = interrupts.next() => {}
    }
    Ok(ExitCode::SUCCESS)
}
