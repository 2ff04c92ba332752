//! `berth allow`, `berth port-forward` and `berth preview`.

use std::{net::IpAddr, process::ExitCode, time::Duration};

use anyhow::{Context, Result, bail};
use berth_client::Sandbox;
use serde_json::json;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::{
    connect,
    interrupt::Interrupts,
    report::{Format, time},
    terminal::{printable, say},
    values,
};

#[derive(clap::Subcommand)]
pub(crate) enum NetworkCommand {
    /// Show or narrow the hosts that a sandbox may reach
    Allow {
        key: String,
        /// Such as pypi.org, *.example.com or db.example.com:5432; each must be within the template's list
        #[arg(value_name = "HOST", group = "change")]
        hosts: Vec<String>,
        /// Allow no host
        #[arg(long, group = "change")]
        none: bool,
        /// Allow all that the template does again
        #[arg(long, group = "change")]
        reset: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Carry TCP from a port here to one in a sandbox, until Ctrl-C
    PortForward {
        key: String,
        /// One number is both ports; a local port of 0 is any free one
        #[arg(required = true, value_name = "LOCAL_PORT:SANDBOX_PORT", value_parser = ports)]
        ports: Vec<(u16, u16)>,
        /// Listen here; anyone who can connect reaches the sandbox's port
        #[arg(long, default_value = "127.0.0.1")]
        address: IpAddr,
    },
    /// Print a URL for a web server in a sandbox, which works for anyone who has it
    Preview {
        key: String,
        /// The server's port
        #[arg(required_unless_present = "revoke", value_parser = clap::value_parser!(u16).range(1..))]
        port: Option<u16>,
        /// How long it works [default: 1h]
        #[arg(long, value_name = "DURATION", value_parser = values::period)]
        lifetime: Option<Duration>,
        /// End the URL with this id instead, or all of the sandbox's
        #[arg(long, value_name = "ID", num_args = 0..=1, default_missing_value = "", conflicts_with_all = ["port", "lifetime"])]
        revoke: Option<String>,
        #[command(flatten)]
        format: Format,
    },
}

fn ports(text: &str) -> Result<(u16, u16), &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    let local = if local.is_empty() { Some(0) } else { local.parse().ok() };
    local
        .zip(remote.parse().ok().filter(|port| *port != 0))
        .ok_or("write it as 8080:3000, with ports up to 65535")
}

pub(crate) async fn main(command: NetworkCommand) -> Result<ExitCode> {
    let client = connect::client().await?;
    match command {
        NetworkCommand::Allow { key, hosts, none, reset, format } => {
            let sandbox = client.get(key).await?;
            let info = match (reset, none || !hosts.is_empty()) {
                (true, _) => sandbox.reset_allow().await?,
                (_, true) => sandbox.set_allow(hosts).await?,
                _ => sandbox.info().await?,
            };
            let hosts = match info.allow {
                Some(hosts) => hosts,
                None => client
                    .templates()
                    .await?
                    .into_iter()
                    .filter(|each| each.name == info.template)
                    .flat_map(|each| each.allow)
                    .collect(),
            };
            if hosts.is_empty() && !format.json {
                say("the sandbox may reach no host");
            }
            format.either(
                &json!(hosts),
                hosts.iter().map(|host| printable(host)).collect::<Vec<_>>().join("\n"),
            )
        }
        NetworkCommand::PortForward { key, ports, address } => {
            forward(client.get(key).await?, address, ports).await
        }
        NetworkCommand::Preview { key, port: Some(port), lifetime, format, .. } => {
            let preview = client.get(key).await?.preview(port, lifetime).await?;
            format.either(
                &json!({"id": preview.id, "url": preview.url, "expires_at": time(preview.expires_at)}),
                &preview.url,
            )
        }
        NetworkCommand::Preview { key, revoke, format, .. } => {
            let id = revoke.filter(|id| !id.is_empty());
            let revoked = client.get(key).await?.revoke_previews(id.as_deref()).await?;
            if let (0, Some(id)) = (revoked, id) {
                bail!("the sandbox has no working preview {id:?}; --revoke alone ends them all");
            }
            format.either(&json!({"revoked": revoked}), format!("revoked {revoked}"))
        }
    }
}

async fn forward(sandbox: Sandbox, address: IpAddr, ports: Vec<(u16, u16)>) -> Result<ExitCode> {
    let mut interrupts = Interrupts::new()?;
    let mut listening = JoinSet::new();
    for (local, remote) in ports {
        let listener = TcpListener::bind((address, local)).await;
        let listener = listener
            .with_context(|| format!("cannot listen on port {local}; choose another, or 0 for any"))?;
        say(format!("forwarding {} to port {remote} of the sandbox", listener.local_addr()?));
        listening.spawn(listen(listener, sandbox.clone(), remote));
    }
    Ok(interrupts.next().await.into())
}

async fn listen(listener: TcpListener, sandbox: Sandbox, port: u16) {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => drop(tokio::spawn(carry(socket, sandbox.clone(), port))),
            Err(cause) => {
                say(format!("cannot take a connection: {cause}"));
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn carry(mut socket: TcpStream, sandbox: Sandbox, port: u16) {
    let _ = socket.set_nodelay(true);
    if let Err(error) = async { sandbox.connect(port).await?.carry(&mut socket).await }.await {
        say(error);
        // The connection is reset, so that a download that was cut short does not look complete.
        let _ = socket.set_zero_linger();
    }
}
