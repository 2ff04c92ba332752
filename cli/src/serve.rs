//! `berth serve`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use rustix::process::{Resource, getrlimit, setrlimit};
use sandbox_svc::Server;

use crate::{interrupt::Interrupts, local, telemetry::Telemetry};

const DEFAULT_ADDRESS: &str = "127.0.0.1:7420";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The config [default: $BERTH_CONFIG, then ~/.config/berth/berth.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the token and the database are kept [default: $BERTH_DATA_DIR, then ~/.local/share/berth]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The address to listen on [default: the config's, then 127.0.0.1:7420]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// Listen off loopback without TLS
    #[arg(long)]
    allow_plaintext: bool,
    /// Also write the token here, readable by all, for a volume shared with a client's container
    #[arg(long, value_name = "FILE")]
    write_token: Option<PathBuf>,
    /// Take any free port if the address is in use. For a service that a client command starts.
    #[arg(long, hide = true)]
    any_port: bool,
}

pub(crate) async fn main(args: Args) -> Result<ExitCode> {
    let telemetry = Telemetry::start("berth")?;
    // Each linked sandbox takes a descriptor, and the usual soft limit is 1,024.
    let mut open_files = getrlimit(Resource::Nofile);
    open_files.current = open_files.maximum;
    let _ = setrlimit(Resource::Nofile, open_files);

    let mut interrupts = Interrupts::new()?;
    let mut hangups = interrupts.take_hangup()?;
    let config_path = local::config_path(args.config);
    let mut config = local::config(config_path.clone())?.with_environment()?;
    let data = local::data_dir(args.data_dir)?;
    if args.allow_plaintext {
        config.allow_plaintext();
    }
    let address = args.listen.as_deref().or(config.listen()).unwrap_or(DEFAULT_ADDRESS).to_owned();
    let addresses: Vec<&str> =
        [address.as_str()].into_iter().chain(args.any_port.then_some("127.0.0.1:0")).collect();
    let server = Server::bind(config, data, &addresses).await?;
    if let Some(path) = &args.write_token {
        server.share_token(path)?;
    }
    let reload = server.reloader();
    let reloading = async {
        while hangups.recv().await.is_some() {
            match local::config(config_path.clone()) {
                Ok(config) => reload(config).await,
                Err(mistake) => tracing::error!("the old templates stay in force: {mistake:#}"),
            }
        }
    };
    let until_interrupted = async {
        tokio::select! {
            _ = interrupts.next() => {}
            () = reloading => {}
        }
    };
    server.run(until_interrupted).await?;
    telemetry.finish().await;
    Ok(ExitCode::SUCCESS)
}
