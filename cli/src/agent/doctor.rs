//! `berth agent doctor`: tries each thing that the agent needs of a model, with a few small requests.

use std::{
    path::PathBuf,
    process::ExitCode,
    sync::{Arc, Mutex},
    time::Duration,
};

use agent_core::{
    Agent, AgentBuilder, AgentConfig, ApiModel, Block, Context, ErrorKind, Event, Invocation, Message, Model,
    Reply, ResponseFormat, Role, State, Tool, ToolError, ToolSpec, async_trait,
};
use anyhow::{Result, bail, ensure};
use serde_json::json;

use crate::{report::Format, terminal::with_spinner};

const ORANGE_SQUARE: &[u8] = include_bytes!("orange.png");
/// The largest prefix that a provider needs before it caches is about 4,000 tokens.
const CACHED_LINES: u32 = 450;
/// A smaller hit can be the start of any request, and shows nothing about the long prefix.
const FEWEST_CACHED_TOKENS: u64 = 1024;
const MOST_STEPS: u32 = 4;

#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if any check fails. The checks cost about 15,000 tokens.")]
pub(crate) struct Doctor {
    /// Such as anthropic:NAME, openai:NAME or ollama:NAME
    #[arg(long, value_name = "PROVIDER:NAME", required_unless_present = "config")]
    model: Option<String>,
    /// An agent's TOML file, of which only the model is used
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The longest time for each check
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = crate::values::period)]
    timeout: Duration,
    #[command(flatten)]
    format: Format,
}

pub(super) async fn doctor(args: Doctor) -> Result<ExitCode> {
    let config = args.config.map(AgentConfig::load).transpose()?.unwrap_or_default();
    let config = args.model.into_iter().fold(config, AgentConfig::model);
    let trial = Trial { model: Alone(config.api_model()?), events: Arc::default() };
    let mut rows = Vec::new();
    for name in ["tool call", "parallel calls", "image", "reasoning", "cache", "structured answer"] {
        let result =
            with_spinner("checking the model", tokio::time::timeout(args.timeout, trial.check(name))).await;
        let result =
            result.unwrap_or_else(|_| bail!("it did not end within {:?}; raise --timeout", args.timeout));
        // Every other check would fail in the same way.
        let is_unusable = result.as_ref().is_err_and(|error| {
            let kind = error.downcast_ref::<agent_core::Error>().map(agent_core::Error::kind);
            rows.is_empty()
                && matches!(
                    kind,
                    Some(ErrorKind::Unauthenticated | ErrorKind::Quota | ErrorKind::ModelUnavailable)
                )
        });
        let verdict = if result.is_ok() { "passed" } else { "failed" };
        let mut detail = result.unwrap_or_else(|error| error.to_string());
        detail.extend(trial.take_retries().last().map(|reason| format!(" (retried, since {reason})")));
        rows.push(json!({"check": name, "result": verdict, "detail": detail}));
        if is_unusable {
            break;
        }
    }
    let has_failed = rows.iter().any(|row| row["result"] == "failed");
    args.format.list(rows, &["check", "result", "detail"])?;
    Ok(ExitCode::from(u8::from(has_failed)))
}

/// A model without its fallbacks, which would hide its faults.
#[derive(Clone)]
struct Alone(ApiModel);

#[async_trait]
impl Model for Alone {
    fn info(&self) -> agent_core::ModelInfo {
        self.0.info()
    }

    async fn reply(
        &self,
        request: &agent_core::ModelRequest,
        context: &Context,
    ) -> agent_core::Result<Reply> {
        self.0.reply(request, context).await
    }
}

struct Trial {
    model: Alone,
    events: Arc<Mutex<Vec<Event>>>,
}

impl Trial {
    /// Returns what was seen, or fails with the cause.
    async fn check(&self, name: &str) -> Result<String> {
        match name {
            "tool call" => self.tool_call().await,
            "parallel calls" => self.parallel_calls().await,
            "image" => self.image().await,
            "reasoning" => self.reasoning().await,
            "cache" => self.cache().await,
            _ => self.structured_answer().await,
        }
    }

    fn agent(&self) -> AgentBuilder {
        Agent::plain(self.model.clone()).max_steps(MOST_STEPS)
    }

    async fn run(&self, agent: AgentBuilder, mut state: State) -> Result<State> {
        let events = self.events.clone();
        let context = Context::new()
            .on_event(move |event| events.lock().into_iter().for_each(|mut all| all.push(event.clone())));
        let status = agent.build()?.run(&mut state, &context).await?;
        ensure!(state.is_finished(), "the model {status}, and gave no answer");
        Ok(state)
    }

    fn retries(&self) -> Vec<String> {
        let events = self.events.lock().map(|events| events.clone()).unwrap_or_default();
        events
            .into_iter()
            .filter_map(|event| if let Event::Retry(retry) = event { Some(retry.reason) } else { None })
            .collect()
    }

    fn take_retries(&self) -> Vec<String> {
        let retries = self.retries();
        self.events.lock().into_iter().for_each(|mut events| events.clear());
        retries
    }

    async fn tool_call(&self) -> Result<String> {
        let state = self
            .run(self.agent().tool(Stock), State::new("How many pears are in stock? Use the tool."))
            .await?;
        ensure!(most_calls(&state) > 0, "it called no tool, and answered {}", answer(&state));
        ensure!(
            says(&state, "417"),
            "it called the tool, but its answer {} lacks the result",
            answer(&state)
        );
        Ok("it called a tool, and answered from the result".into())
    }

    async fn parallel_calls(&self) -> Result<String> {
        let prompt =
            "How many pears, and how many plums, are in stock? Make both tool calls at once, in one reply.";
        let state = self.run(self.agent().tool(Stock), State::new(prompt)).await?;
        ensure!(most_calls(&state) > 1, "no reply had more than {} call(s)", most_calls(&state));
        ensure!(says(&state, "417") && says(&state, "862"), "its answer {} lacks a result", answer(&state));
        Ok("it made two calls in one reply, and used both results".into())
    }

    async fn image(&self) -> Result<String> {
        let blocks = vec![
            Block::text("What colour is this image? Answer in one English word."),
            Block::image("image/png", ORANGE_SQUARE),
        ];
        let state =
            self.run(self.agent(), State::from_messages(vec![Message::new(Role::User, blocks)])).await?;
        let was_left_out = self
            .retries()
            .iter()
            .any(|reason| reason.ends_with("images out") || reason.ends_with("the images"));
        ensure!(!was_left_out, "the server refused the image; set `text_only`");
        ensure!(says(&state, "orange"), "it called an orange square {}", answer(&state));
        Ok("it named the colour of an image".into())
    }

    async fn reasoning(&self) -> Result<String> {
        let prompt =
            "Think it through. If 391 is a prime, look up the stock of pears, and otherwise that of plums.";
        let state = self.run(self.agent().tool(Stock), State::new(prompt)).await?;
        let is_reasoning = |block: &Block| match block {
            Block::Reasoning { native, .. } => native.is_some(),
            Block::ToolCall(call) => {
                call.native.as_ref().is_some_and(|native| native.fields.contains_key("extra_content"))
            }
            _ => false,
        };
        let mut with_calls = state.messages().iter().filter(|message| message.tool_calls().next().is_some());
        ensure!(
            with_calls.any(|message| message.blocks.iter().any(is_reasoning)),
            "no call came with reasoning to pass back; if the model can reason, set `reasoning_effort` in a config"
        );
        ensure!(
            self.retries().iter().all(|reason| !reason.contains("earlier reasoning")),
            "the server refused its own reasoning"
        );
        Ok("the server took its reasoning back with a tool's result".into())
    }

    async fn cache(&self) -> Result<String> {
        let run = uuid::Uuid::new_v4();
        let lines = (0..CACHED_LINES).map(|number| format!("\nShelf {number} of the store is empty."));
        let agent = self.agent().system(format!("This is trial {run}.{}", lines.collect::<String>()));
        let mut state = self.run(agent.clone(), State::new("Say yes.")).await?;
        let first = state.usage();
        state.prompt(Message::user("Say yes again."));
        let cached = self.run(agent, state).await?.usage().cache_read_tokens - first.cache_read_tokens;
        ensure!(
            cached >= FEWEST_CACHED_TOKENS,
            "the server reported {cached} cached tokens for a repeated prefix that it counted as {} tokens",
            first.input_tokens
        );
        Ok(format!("{cached} tokens of a repeated prefix came from the cache"))
    }

    async fn structured_answer(&self) -> Result<String> {
        let schema =
            json!({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]});
        let agent =
            self.agent().max_steps(MOST_STEPS + 1).response_format(ResponseFormat::schema("answer", schema));
        let state = self.run(agent, State::new("What is the capital of France?")).await?;
        ensure!(says(&state, "paris"), "its answer fits the schema, but is {}", answer(&state));
        Ok(format!("it answered {}", state.answer().unwrap_or_default()))
    }
}

fn most_calls(state: &State) -> usize {
    state.messages().iter().map(|message| message.tool_calls().count()).max().unwrap_or(0)
}

fn says(state: &State, word: &str) -> bool {
    state.answer().is_some_and(|answer| answer.to_lowercase().contains(word))
}

fn answer(state: &State) -> String {
    format!("{:?}", format!("{:.80}", state.answer().unwrap_or_default()))
}

/// A tool whose results a model cannot guess.
struct Stock;

#[async_trait]
impl Tool for Stock {
    fn spec(&self) -> ToolSpec {
        let parameters =
            json!({"type": "object", "properties": {"fruit": {"type": "string"}}, "required": ["fruit"]});
        ToolSpec::new("stock", "Get the number in stock of one fruit.", parameters)
    }

    async fn call(&self, invocation: &Invocation, _: &Context) -> Result<Vec<Block>, ToolError> {
        let is_pear = invocation.call.arguments.to_lowercase().contains("pear");
        Ok(vec![Block::text(if is_pear { "417" } else { "862" })])
    }
}
