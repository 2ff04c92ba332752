//! `berth secret`.

use std::{
    io::{self, IsTerminal, Read},
    process::ExitCode,
};

use anyhow::{Context, Result, bail};
use berth_client::{NewSecret, Secret};
use clap::builder::NonEmptyStringValueParser;
use serde_json::{Value, json};

use crate::{
    connect,
    report::{Format, time},
    terminal::say,
};

#[derive(clap::Subcommand)]
pub(crate) enum SecretCommand {
    /// Bind a value from stdin to a host and a header; sandboxes get a placeholder in the variable NAME
    Set {
        name: String,
        /// The one host that gets it, as HOST or HOST:PORT
        #[arg(long)]
        host: String,
        /// The request header in which the placeholder is replaced
        #[arg(long, value_name = "NAME", default_value = "Authorization")]
        header: String,
        /// Only for this key's sandbox [default: all of the tenant's]
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        key: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// List secrets, without their values
    Ls(Format),
    /// Remove a secret
    Rm {
        name: String,
        /// The key that it was set for
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        key: Option<String>,
    },
}

pub(crate) async fn main(command: SecretCommand) -> Result<ExitCode> {
    let client = connect::client().await?;
    match command {
        SecretCommand::Set { name, host, header, key, format } => {
            let mut secret = NewSecret::new(name, read_value()?, host).header(header);
            if let Some(key) = key {
                secret = secret.key(key);
            }
            format.either(&describe(&client.set_secret(secret).await?), "")
        }
        SecretCommand::Ls(format) => {
            let secrets = client.secrets().await?;
            for secret in &secrets {
                if let Some(problem) = &secret.problem {
                    say(format!("{}: {problem}", secret.name));
                }
            }
            format.list(secrets.iter().map(describe), &["name", "key", "host", "header", "updated_at"])
        }
        SecretCommand::Rm { name, key } => {
            if !client.delete_secret(&name, key.as_deref()).await? {
                bail!("there is no such secret; `berth secret ls` lists them, with the --key of each");
            }
            Ok(ExitCode::SUCCESS)
        }
    }
}

/// Reads the value from stdin. It is never an argument, which other users and the shell's history would see.
fn read_value() -> Result<String> {
    if io::stdin().is_terminal() {
        let terminal = console::Term::stderr();
        terminal.write_str("Value: ")?;
        return Ok(terminal.read_secure_line().context("cannot read the value; pipe it in")?.trim().into());
    }
    let mut bytes = Vec::new();
    io::stdin().take(1 << 20).read_to_end(&mut bytes)?;
    Ok(berth_files::decode_text("stdin", &bytes)?.trim().into())
}

fn describe(secret: &Secret) -> Value {
    let Secret { name, key, host, header, placeholder, problem, .. } = secret;
    json!({
        "name": name, "key": key, "host": host, "header": header, "placeholder": placeholder,
        "updated_at": time(secret.updated_at), "problem": problem,
    })
}
