//! `berth python`.

use std::{
    fs::{self, File},
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use berth_client::{Acquire, CellResult, Command, Event, Sandbox};

use crate::{
    connect,
    follow::follow_command,
    interrupt::Interrupts,
    terminal::{self, with_spinner},
    values,
};

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 1 after an exception; 124 after a timeout; 125 for an error of Berth's own."
)]
pub(crate) struct Args {
    /// Whose sandbox; it is made if there is none
    key: String,
    /// The code [default: read it from stdin]
    #[arg(short = 'c', value_name = "CODE", allow_hyphen_values = true)]
    code: Option<String>,
    /// The set of variables to use
    #[arg(long, value_name = "NAME", default_value = "default")]
    context: String,
    /// Save plots and other images in this local folder
    #[arg(long, value_name = "FOLDER")]
    images: Option<PathBuf>,
    /// Interrupt the code after this long, such as 30s or 5m
    #[arg(long, value_name = "DURATION", value_parser = values::period)]
    timeout: Option<Duration>,
    /// Set a variable for this code; NAME alone passes on yours
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = values::variable)]
    env: Vec<(String, String)>,
    /// Run at most once under this id; a second use attaches to the first run
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    id: Option<String>,
    /// The template for a new sandbox [default: default]
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    /// Drop the context's variables, and run no code
    #[arg(long, conflicts_with_all = ["code", "list"])]
    restart: bool,
    /// List the contexts, and run no code
    #[arg(long, conflicts_with = "code")]
    list: bool,
}

pub(crate) async fn main(args: Args) -> Result<ExitCode> {
    if args.restart || args.list {
        let sandbox = connect::client().await?.get(args.key).await?;
        if args.list {
            list(&sandbox).await?;
        } else {
            let existed = sandbox.restart_context(&args.context).await?;
            ensure!(existed, "there is no context {:?}; `--list` shows them", args.context);
        }
        return Ok(ExitCode::SUCCESS);
    }
    let code = args.code.map_or_else(read_code, Ok)?;
    let mut command = Command::python_in(args.context, code);
    for (name, value) in args.env {
        command = command.env(name, value);
    }
    if let Some(timeout) = args.timeout {
        command = command.timeout(timeout);
    }
    if let Some(folder) = &args.images {
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    let client = connect::client().await?;
    let acquire = Acquire::new(args.key).template(args.template.unwrap_or_default());
    let sandbox = with_spinner("starting the sandbox", client.acquire(acquire)).await?;
    let show = |event| match event {
        Event::Result(result) => show_result(&result, args.images.as_deref()),
        Event::Error(error) if error.traceback.contains(&error.name) => {
            writeln!(io::stderr(), "{}", error.traceback.trim_end())
        }
        Event::Error(error) => writeln!(io::stderr(), "{}: {}", error.name, error.value),
        _ => Ok(()),
    };
    Ok(follow_command(&sandbox, command, args.id, false, &mut Interrupts::new()?, show).await?.into())
}

fn read_code() -> Result<String> {
    ensure!(!io::stdin().is_terminal(), "there is no code; give it with -c, or on stdin");
    let code =
        io::read_to_string(io::stdin()).context("cannot read the code from stdin; save it as UTF-8")?;
    Ok(code.trim_start_matches('\u{feff}').into())
}

async fn list(sandbox: &Sandbox) -> Result<()> {
    let heading = ["NAME", "RUNNING", "FOLDER"].map(String::from).to_vec();
    let rows = sandbox.contexts().await?.into_iter().map(|context| {
        let running = if context.running { "yes" } else { "no" };
        vec![context.name, running.into(), context.working_dir]
    });
    Ok(terminal::print(terminal::table([heading].into_iter().chain(rows)))?)
}

fn show_result(result: &CellResult, folder: Option<&Path>) -> io::Result<()> {
    let formats = [
        ("png", result.png.as_deref()),
        ("jpg", result.jpeg.as_deref()),
        ("svg", result.svg.as_deref().map(str::as_bytes)),
    ];
    let image = formats.into_iter().find_map(|(ending, data)| Some((ending, data?)));
    match (image, folder) {
        (Some((ending, data)), Some(folder)) => {
            terminal::say(format!("saved {}", save(folder, ending, data)?.display()))
        }
        (Some(_), None) => terminal::say("the code showed an image; to save it, give `--images FOLDER`"),
        (None, _) => writeln!(io::stdout(), "{}", result.text.as_deref().unwrap_or_default())?,
    }
    Ok(())
}

/// Saves an image under the first number that is free, so that it replaces no file.
fn save(folder: &Path, ending: &str, data: &[u8]) -> io::Result<PathBuf> {
    let mut number = 0;
    loop {
        number += 1;
        let path = folder.join(format!("image-{number}.{ending}"));
        match File::create_new(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            file => return file?.write_all(data).map(|()| path),
        }
    }
}
