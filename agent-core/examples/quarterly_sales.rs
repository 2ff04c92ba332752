//! A plan, a subagent that runs a skill's script in a sandbox, and a pause before publishing that
//! another process ends.
//!
//! ```sh
//! export MODEL=anthropic:NAME ANTHROPIC_API_KEY=... BERTH_URL=... BERTH_TOKEN=...
//! cargo run -p agent-core --example quarterly_sales -- start
//! cargo run -p agent-core --example quarterly_sales -- approve    # or: reject
//! ```

use agent_core::{
    Agent, ApiModel, Context, Database, Decision, Event, Message, Status, Subagent, Thread, ToolError,
    backend::{Composite, DiskFiles},
    tool,
};
use schemars::JsonSchema;
use serde::Deserialize;

const FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/quarterly-sales");
const TASK: &str =
    "Have the analyst study sales.csv. Then write report.md, which shows the chart, and publish both.";

#[derive(Deserialize, JsonSchema)]
struct Publication {
    /// The report and its pictures.
    paths: Vec<String>,
}

/// Copies files out of the sandbox, into ./published.
async fn publish(Publication { paths }: Publication, context: Context) -> Result<String, ToolError> {
    let failed = |error: std::io::Error| ToolError::new(format!("publishing failed: {error}"));
    std::fs::create_dir_all("published").map_err(failed)?;
    for path in &paths {
        let name = std::path::Path::new(path)
            .file_name()
            .ok_or_else(|| ToolError::new(format!("{path} is not a file")))?;
        let content = context.files().download(path, &context).await?;
        std::fs::write(std::path::Path::new("published").join(name), content).map_err(failed)?;
    }
    Ok(format!("Published {} files.", paths.len()))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = ApiModel::new(std::env::var("MODEL").or(Err("set MODEL to PROVIDER:NAME"))?)?;
    let sandbox = berth_client::Client::from_env()?.sandbox("quarterly-sales").await?;
    let skills = DiskFiles::new(format!("{FILES}/skills"))?.read_only();
    let analyst = Subagent::new("analyst", "Analyses a sales CSV and draws a chart.")
        .system("Analyse the data that you are pointed to. Report the figures, and the path of each file that you made.")
        .skills("/skills")
        .tools([]);
    let agent = Agent::builder(model)
        .sandbox(Composite::new(sandbox.clone()).route("/skills", skills)?)
        .todos()
        .subagent(analyst)
        .tool(tool("publish", "Publish a finished report.", publish))
        .interrupt_on("publish")
        .build()?;

    let mut thread = Thread::open(Database::open("sales.db").await?, "sales").await?;
    match std::env::args().nth(1).as_deref() {
        Some("start") => {
            sandbox.write("sales.csv", std::fs::read(format!("{FILES}/sales.csv"))?).await?;
            thread.state_mut().prompt(Message::user(TASK));
        }
        Some("approve") => thread.state_mut().decide_all([Decision::Approve])?,
        Some("reject") => thread.state_mut().decide_all([Decision::reject("Not yet.")])?,
        _ => return Err("usage: quarterly_sales start|approve|reject".into()),
    }
    match thread.run(&agent, &Context::new().on_event(|event| show(&event, ""))).await? {
        Status::Finished => println!("{}", thread.state().answer().unwrap_or_default()),
        status => println!("The run {status}."),
    }
    for approval in thread.state().approvals() {
        println!("To approve or reject: {} {}", approval.call.name, approval.call.arguments);
    }
    Ok(())
}

fn show(event: &Event, from: &str) {
    match event {
        Event::Todos(todos) => todos.iter().for_each(|todo| eprintln!("{todo}")),
        Event::ToolStarted(call) => eprintln!("{from}> {}", call.name),
        Event::Warning(text) => eprintln!("{text}"),
        Event::Subagent(inner) => show(&inner.event, &format!("[{}] ", inner.name)),
        _ => {}
    }
}
