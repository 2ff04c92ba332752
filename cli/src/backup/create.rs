//! `berth backup create`.

use std::{num::NonZeroUsize, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, ensure};
use berth_client::{Client, Error, ErrorKind, ExportData};
use bytesize::ByteSize;
use futures_util::{StreamExt, TryStreamExt};
use sandbox_svc::{
    DataDir, Identity,
    backup::{Data, Export, Failure, Keys, NewBackup, Repository, Source, Subject},
};

use super::{Place, agents, contents, describe, progress::Bar, prune, report_problems};
use crate::{connect, local, report::Format, terminal::say};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    place: Place,
    /// Then delete all but this many backups
    #[arg(long, value_name = "N")]
    keep: Option<NonZeroUsize>,
    /// Include the key that opens secrets, and the admin's token. They are read on this machine.
    #[arg(long)]
    with_keys: bool,
    /// The folder that has them, if the service has an `identity_dir`
    #[arg(long, value_name = "DIR", requires = "with_keys")]
    identity_dir: Option<PathBuf>,
    /// Share nothing with earlier backups, as after `verify` has found damage
    #[arg(long)]
    full: bool,
    /// The service's data folder on this machine [default: $BERTH_DATA_DIR, then ~/.local/share/berth]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

pub(super) async fn main(args: Args) -> Result<ExitCode> {
    // With a remote service, a folder that nobody has named has nothing to do with it.
    let is_local =
        !connect::is_remote() || args.data_dir.is_some() || local::variable("BERTH_DATA_DIR").is_some();
    let data = local::data_dir(args.data_dir)?;
    ensure!(
        connect::is_remote() || data.is_held() || data.has_database(),
        "no service has used {}; name the service's folder with --data-dir, or set BERTH_URL",
        data.path().display()
    );
    let service = Service(connect::client_of(&data).await?);
    let keys = match args.with_keys {
        true => Keys::From(Identity::new(args.identity_dir.unwrap_or_else(|| data.path().into()))),
        false => Keys::LeftOut,
    };

    let repository = Repository::create(&args.place.place).await?;
    let bar = Bar::new("saving");
    let mut backup = repository.begin(args.full, &bar).await?;
    add_agent_data(&mut backup, Some(&data).filter(|_| is_local)).await?;
    let made = backup.finish(&service, keys).await?;
    drop(bar);

    say(format!(
        "saved {}; {} in all, and {} added",
        contents(&made),
        ByteSize(made.bytes),
        ByteSize(made.added_bytes)
    ));
    if made.agent_databases.is_empty() && connect::is_remote() {
        say("this backup has no agent service's data; to include that, set BERTH_AGENT_URL");
    }
    super::name_local_images(&made, "keep it with `docker save`");
    prune(&repository, args.keep).await?;
    args.format.either(&describe(&made), &made.id)?;
    Ok(report_problems(&[made]))
}

async fn add_agent_data(backup: &mut NewBackup<'_>, data: Option<&DataDir>) -> Result<()> {
    let mut files = vec![agents::OF_LOCAL_RUNS];
    if local::variable("BERTH_AGENT_URL").is_some() {
        let rows =
            connect::agents_of(data)?.export_threads().await.context("cannot back the agent service up")?;
        backup.add_agent_database(agents::OF_SERVICE, data_of(rows)).await?;
    } else {
        files.push(agents::OF_SERVICE);
    }
    for name in files {
        if let Some(path) = data.map(|data| data.path().join(name)).filter(|path| path.exists()) {
            backup.add_agent_database(name, agents::read(&path).await?).await?;
        }
    }
    Ok(())
}

struct Service(Client);

#[async_trait::async_trait]
impl Source for Service {
    async fn database(&self) -> Result<(String, String, Data), Failure> {
        let export = self.0.export_database().await.map_err(failure)?;
        Ok((export.instance, export.keys_digest, data_of(export.data)))
    }

    async fn files(&self, subject: Subject<'_>) -> Result<Export, Failure> {
        let opened = match subject {
            Subject::Sandbox(id) => self.0.export_files_of_sandbox(id).await,
            Subject::Snapshot(id) => self.0.export_files_of_snapshot(id).await,
        };
        let export = match opened {
            Ok(export) => export,
            // A service that has gone would otherwise be waited for once for each sandbox.
            Err(error) if error.kind() == ErrorKind::Unavailable && self.0.identify().await.is_err() => {
                return Err(Failure::Whole(error.to_string()));
            }
            Err(error) => return Err(failure(error)),
        };
        Ok(Export { image: export.image, plain: export.plain, data: data_of(export.data) })
    }
}

fn data_of(data: ExportData) -> Data {
    // A sandbox that has lost its link looks as if it had gone, so only a new request can tell.
    data.map_err(|error| Failure::Part(error.to_string())).boxed()
}

fn failure(error: Error) -> Failure {
    match error.kind() {
        ErrorKind::SandboxNotFound | ErrorKind::SnapshotNotFound => Failure::Gone,
        ErrorKind::Unauthenticated | ErrorKind::Forbidden => Failure::Whole(error.to_string()),
        _ => Failure::Part(error.to_string()),
    }
}
