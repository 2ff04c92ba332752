//! `berth token`.

use std::{
    process::ExitCode,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use berth_client::{NewToken, Token};
use clap::builder::NonEmptyStringValueParser;
use serde_json::{Value, json};

use crate::{
    connect,
    report::{Format, time},
    values,
};

#[derive(clap::Subcommand)]
pub(crate) enum TokenCommand {
    /// Make a token, and print its secret, which is not shown again
    Create(CreateArgs),
    /// List the tokens that you may manage
    Ls {
        /// Only this tenant's
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Describe the token in use
    Show(Format),
    /// Bring a token's end forward
    Expire {
        /// From `berth token ls`
        id: String,
        /// How long it still lasts
        #[arg(long, value_name = "DURATION", value_parser = values::duration, default_value = "0")]
        after: Duration,
        #[command(flatten)]
        format: Format,
    },
    /// End a token now, and its open calls
    Revoke {
        /// From `berth token ls`
        id: String,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(clap::Args)]
pub(crate) struct CreateArgs {
    /// The tenant, which is made if need be [default: your own]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    tenant: Option<String>,
    /// Narrow it to this key's sandbox, so that it can be given to that user's agent
    #[arg(long)]
    key: Option<String>,
    /// The one template that a key's token may use [default: default]
    #[arg(long, value_name = "NAME", requires = "key")]
    template: Option<String>,
    /// Let it do everything, in every tenant
    #[arg(long, conflicts_with = "key")]
    admin: bool,
    /// How long it lasts, such as 30d [default: for ever]
    #[arg(long, value_name = "DURATION", value_parser = values::period)]
    expires_after: Option<Duration>,
    /// A note on it
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn main(command: TokenCommand) -> Result<ExitCode> {
    let client = connect::client().await?;
    match command {
        TokenCommand::Create(args) => {
            let mut wanted = if args.admin { NewToken::new().admin() } else { NewToken::new() };
            wanted =
                wanted.tenant(args.tenant.unwrap_or_default()).template(args.template.unwrap_or_default());
            wanted = wanted.name(args.name.unwrap_or_default());
            if let Some(key) = args.key {
                wanted = wanted.key(key);
            }
            if let Some(duration) = args.expires_after {
                wanted = wanted.expires_after(duration);
            }
            let (token, secret) = client.create_token(wanted).await?;
            let mut object = describe(&token);
            object["secret"] = secret.as_str().into();
            args.format.either(&object, secret)
        }
        TokenCommand::Ls { tenant, format } => {
            let mut tokens = client.tokens(tenant.as_deref()).await?;
            tokens.sort_by_key(|token| token.created_at);
            format.list(
                tokens.iter().map(describe),
                &["id", "tenant", "role", "key", "state", "expires_at", "name"],
            )
        }
        TokenCommand::Show(format) => format.object(&describe(&client.who_am_i().await?)),
        TokenCommand::Expire { id, after, format } => {
            format.either(&describe(&client.expire_token(&id, after).await?), "")
        }
        TokenCommand::Revoke { id, format } => format.either(&describe(&client.revoke_token(&id).await?), ""),
    }
}

fn describe(token: &Token) -> Value {
    let state = match token.expires_at {
        _ if token.revoked => "revoked",
        Some(end) if end <= SystemTime::now() => "expired",
        _ => "active",
    };
    json!({
        "id": token.id,
        "tenant": token.tenant,
        "role": token.role.to_string(),
        "key": token.key,
        "template": token.template,
        "name": token.name,
        "state": state,
        "created_at": time(token.created_at),
        "created_by": token.created_by,
        "expires_at": token.expires_at.map(time),
    })
}
