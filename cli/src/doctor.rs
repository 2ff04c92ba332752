//! `berth doctor`. It starts nothing and changes nothing.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use berth_client::Client;
use sandbox_svc::{Config, Finding, Verdict, examine_host, examine_metrics};

use crate::{connect, local, terminal};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Check this host with this config, even if BERTH_URL is set
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Check only that a service answers and accepts the token
    #[arg(long, conflicts_with = "config")]
    service_only: bool,
}

pub(crate) async fn main(args: Args) -> Result<ExitCode> {
    let mut findings = Vec::new();
    if !args.service_only && (args.config.is_some() || !connect::is_remote()) {
        let (config, finding) = examine_config(args.config);
        findings.push(finding);
        // A service at BERTH_URL reports on its own data folder, which may be another.
        let data = local::data_dir(None).ok().filter(|_| !connect::is_remote());
        findings.extend(examine_host(&config, data.as_ref()).await);
    }
    match examine_service(args.service_only).await {
        Ok(found) => findings.extend(found),
        Err(error) => findings.push(Finding::new(Verdict::Broken, error)),
    }
    for finding in &findings {
        let mark = match finding.verdict {
            Verdict::Fine => "ok  ",
            Verdict::Warning => "warn",
            Verdict::Broken => "FAIL",
        };
        terminal::print(format_args!("{mark}  {}", terminal::printable(&finding.text)))?;
    }
    let broken = findings.iter().any(|finding| finding.verdict == Verdict::Broken);
    Ok(if broken { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Loads the config. If it is broken the defaults are used, so that the other checks still run.
fn examine_config(flag: Option<PathBuf>) -> (Config, Finding) {
    let Some(path) = local::config_path(flag) else {
        return (Config::default(), Finding::new(Verdict::Fine, "no config file, so the defaults apply"));
    };
    match Config::load(&path).and_then(Config::with_environment) {
        Ok(config) => (config, Finding::new(Verdict::Fine, format!("config {} is valid", path.display()))),
        Err(error) => (Config::default(), Finding::new(Verdict::Broken, error)),
    }
}

async fn examine_service(required: bool) -> Result<Vec<Finding>> {
    let (client, place) = if connect::is_remote() {
        (Client::from_env()?, "at BERTH_URL".to_owned())
    } else {
        let data = local::data_dir(None)?;
        let Some(url) = data.service_url() else {
            let verdict = if required { Verdict::Broken } else { Verdict::Fine };
            return Ok(vec![Finding::new(
                verdict,
                "no local service runs; `berth serve` or the first client command starts one",
            )]);
        };
        (connect::local_client(&data, url.clone())?, format!("at {url}"))
    };
    let templates = client.templates().await?;
    let mut findings =
        vec![Finding::new(Verdict::Fine, format!("the service {place} answers, and accepts the token"))];
    if !required && connect::is_remote() {
        // Only an admin's token may read the metrics.
        findings.extend(client.metrics().await.iter().flat_map(|text| examine_metrics(text)));
        findings.extend(templates.into_iter().map(|template| match template.problem {
            Some(problem) => {
                Finding::new(Verdict::Broken, format!("its template {}: {problem}", template.name))
            }
            None => Finding::new(
                Verdict::Fine,
                format!(
                    "its template {}: image {} is ready, and its disk limit is {}",
                    template.name, template.image, template.disk_limit
                ),
            ),
        }));
    }
    Ok(findings)
}
