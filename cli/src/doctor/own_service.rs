//! Tries the templates of a config in a service of the doctor's own. It has its own instance name and a
//! temporary data folder, so it touches nothing of a real service, whether or not one runs.

use anyhow::{Context, Result};
use berth_client::Client;
use sandbox_svc::{Config, DataDir, Server, Verdict};
use tokio_util::sync::CancellationToken;

use super::{Report, trial};

pub(super) async fn try_templates(config: Config, names: &[String], report: &mut Report) -> Result<()> {
    let folder = tempfile::tempdir().context("cannot make a temporary folder; set TMPDIR")?;
    let data = DataDir::new(folder.path().join("data"));
    let server = match Server::bind(config.for_trial(), data, &["127.0.0.1:0"]).await {
        Ok(server) => server,
        Err(error) => {
            return report
                .add(Verdict::Broken, format!("a service with this config does not start: {error}"));
        }
    };
    let client = Client::builder().url(server.url()).token(server.token()).build()?;
    let done = CancellationToken::new();
    let trials = async {
        let _stop_the_service = done.drop_guard_ref();
        let client = client;
        for template in client.templates().await?.iter().filter(|template| names.contains(&template.name)) {
            trial::try_template(&client, template, &format!("template {}", template.name), report).await?;
        }
        Ok(())
    };
    let (served, tried) = tokio::join!(server.run(done.cancelled()), trials);
    served?;
    tried
}
