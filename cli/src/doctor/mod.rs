//! `berth doctor`, which looks at the host or the service, and then tries a sandbox of each template.

mod own_service;
mod trial;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use berth_client::Client;
use sandbox_svc::{Config, DataDir, Finding, Verdict, examine_host, examine_metrics};
use tokio_util::sync::CancellationToken;

use crate::{connect, interrupt::Interrupts, local, terminal};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Check this host with this config, even if BERTH_URL is set
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Check this host with this data folder [default: $BERTH_DATA_DIR, then ~/.local/share/berth]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Only look, and start no sandbox
    #[arg(long)]
    quick: bool,
    /// Check only that a service answers and accepts the token
    #[arg(long, conflicts_with = "config")]
    service_only: bool,
}

/// Prints each finding as it is made, since a trial takes some seconds.
#[derive(Default)]
struct Report {
    is_broken: bool,
    /// After an interruption no further check begins, and the sandbox that is being tried is removed.
    interrupted: CancellationToken,
}

impl Report {
    fn add(&mut self, verdict: Verdict, text: impl ToString) -> Result<()> {
        self.extend([Finding::new(verdict, text)])
    }

    fn extend(&mut self, findings: impl IntoIterator<Item = Finding>) -> Result<()> {
        for finding in findings {
            let mark = match finding.verdict {
                Verdict::Fine => "ok  ",
                Verdict::Warning => "warn",
                Verdict::Broken => "FAIL",
            };
            self.is_broken |= finding.verdict == Verdict::Broken;
            terminal::print(format_args!("{mark}  {}", terminal::printable(&finding.text)))?;
        }
        Ok(())
    }
}

pub(crate) async fn main(args: Args) -> Result<ExitCode> {
    let mut interrupts = Interrupts::new()?;
    let mut report = Report::default();
    let interrupted = report.interrupted.clone();
    {
        let mut examining = std::pin::pin!(examine(args, &mut report));
        tokio::select! {
            examined = &mut examining => examined?,
            code = interrupts.next() => {
                interrupted.cancel();
                examining.await?;
                return Ok(code.into());
            }
        }
    }
    Ok(if report.is_broken { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

async fn examine(args: Args, report: &mut Report) -> Result<()> {
    let is_remote = connect::is_remote();
    let checks_host = !args.service_only && (args.config.is_some() || args.data_dir.is_some() || !is_remote);
    // A service at BERTH_URL reports on its own data folder, which may be another.
    let has_local_data = args.data_dir.is_some() || !is_remote;
    let data = local::data_dir(args.data_dir);
    if checks_host {
        let (config, finding) = examine_config(args.config);
        let is_valid = finding.verdict == Verdict::Fine;
        report.extend([finding])?;
        let host = examine_host(&config, data.as_ref().ok().filter(|_| has_local_data)).await;
        report.extend(host.findings)?;
        if is_valid && !args.quick && !host.ready_templates.is_empty() {
            own_service::try_templates(config, &host.ready_templates, report).await?;
        }
    }
    let tries_service = is_remote && !checks_host && !args.quick;
    if let Err(error) = examine_service(data, args.service_only, tries_service, report).await {
        report.add(Verdict::Broken, error)?;
    }
    Ok(())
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

async fn examine_service(
    data: Result<DataDir>,
    service_only: bool,
    tries: bool,
    report: &mut Report,
) -> Result<()> {
    let (client, place) = if connect::is_remote() {
        (Client::from_env()?, "at BERTH_URL".to_owned())
    } else {
        let data = data?;
        let Some(url) = data.service_url() else {
            let verdict = if service_only { Verdict::Broken } else { Verdict::Fine };
            return report
                .add(verdict, "no local service runs; `berth serve` or the first client command starts one");
        };
        (connect::local_client(&data, url.clone())?, format!("at {url}"))
    };
    let templates = client.templates().await?;
    report.add(Verdict::Fine, format!("the service {place} answers, and accepts the token"))?;
    if service_only || !connect::is_remote() {
        return Ok(());
    }
    // Only an admin's token may read the metrics.
    report.extend(client.metrics().await.iter().flat_map(|text| examine_metrics(text)))?;
    for template in templates {
        let subject = format!("its template {}", template.name);
        if let Some(problem) = &template.problem {
            report.add(Verdict::Broken, format!("{subject}: {problem}"))?;
            continue;
        }
        let text =
            format!("image {} is ready, and its disk limit is {}", template.image, template.disk_limit);
        report.add(Verdict::Fine, format!("{subject}: {text}"))?;
        if tries {
            trial::try_template(&client, &template, &subject, report).await?;
        }
    }
    Ok(())
}
