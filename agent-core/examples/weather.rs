//! Typed tools called in parallel, a report on the state backend, and memory for each user.
//!
//! ```sh
//! export MODEL=anthropic:NAME ANTHROPIC_API_KEY=...
//! cargo run -p agent-core --example weather -- ada
//! cargo run -p agent-core --example weather -- ada "Remember that I live in Lagos."
//! cargo run -p agent-core --example weather -- ada "Where do I live?"
//! cargo run -p agent-core --example weather -- bob "Where do I live?"
//! ```

use agent_core::{
    Agent, ApiModel, Context, Database, Event, ToolError,
    backend::{Composite, StateFiles, StoreFiles},
    tool,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const TASK: &str =
    "Compare the weather in Lagos, Lima, Oslo, Osaka and Perth, and save a short report to /report.md.";
/// Made up, so that the example needs no second key.
const SAMPLES: [(&str, i32, &str); 5] = [
    ("Lagos", 31, "humid"),
    ("Lima", 22, "overcast"),
    ("Oslo", -4, "snow"),
    ("Osaka", 9, "clear"),
    ("Perth", 34, "windy"),
];

struct User(String);

#[derive(Deserialize, JsonSchema)]
struct Place {
    /// In English, such as Oslo.
    city: String,
}

#[derive(Serialize)]
struct Weather {
    celsius: i32,
    sky: &'static str,
}

async fn get_weather(Place { city }: Place, _: Context) -> Result<Weather, ToolError> {
    let sample = SAMPLES.into_iter().find(|(name, ..)| name.eq_ignore_ascii_case(&city));
    let unknown = || {
        ToolError::new(format!(
            "there is no data for {city}; try {}",
            SAMPLES.map(|sample| sample.0).join(", ")
        ))
    };
    sample.map(|(_, celsius, sky)| Weather { celsius, sky }).ok_or_else(unknown)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let (user, prompt) =
        (args.next().ok_or("usage: weather USER [PROMPT]")?, args.next().unwrap_or(TASK.into()));
    let model = ApiModel::new(std::env::var("MODEL").or(Err("set MODEL to PROVIDER:NAME"))?)?;

    let memories = StoreFiles::new(Database::open("weather.db").await?, |context| {
        Some(vec![context.get::<User>()?.0.clone()])
    });
    let agent = Agent::builder(model)
        .tool(tool("get_weather", "Sample weather for one city.", get_weather).repeatable())
        .files(Composite::new(StateFiles).route("/memories/", memories)?)
        .memory("/memories/AGENTS.md")
        .build()?;

    let context = Context::new().with(User(user)).on_event(|event| {
        if let Event::ToolStarted(call) = event {
            eprintln!("> {} {:?}", call.name, call.arguments);
        }
    });
    let state = agent.ask(prompt, &context).await?;
    println!("{}", state.answer().unwrap_or_default());
    if let Some(report) = state.file("/report.md") {
        std::fs::write("report.md", report)?;
        eprintln!("Wrote report.md");
    }
    Ok(())
}
