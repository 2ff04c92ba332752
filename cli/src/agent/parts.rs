//! The library's counterpart of each table of the config.

use std::{fs, path::Path, sync::Arc};

use agent_core::{
    ApiModel, AsyncSubagent, AsyncSubagents, CallLimit, InterruptOn, McpServer, Pii, Profile, ResponseFormat,
    Summarization, Tool, ToolRetry,
};
use anyhow::{Context, Result, bail};
use berth_client::Client;

use super::config::{self, Config, Either};

/// Applies a builder's method if there is a value for it.
pub(super) trait With: Sized {
    fn with<T>(self, values: impl IntoIterator<Item = T>, apply: impl FnMut(Self, T) -> Self) -> Self {
        values.into_iter().fold(self, apply)
    }
}

impl<T> With for T {}

/// Puts the value of each `${NAME}` in, so that secrets stay out of the file.
pub(super) fn expand(text: &str) -> Result<String> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${")
        && let Some((name, after)) = after.split_once('}')
    {
        let value = std::env::var(name)
            .ok()
            .with_context(|| format!("the config uses ${{{name}}}, which is not set; set it"))?;
        expanded += &(before.to_owned() + &value);
        rest = after;
    }
    Ok(expanded + rest)
}

fn expand_all<'a>(
    pairs: impl IntoIterator<Item = (&'a String, &'a String)>,
) -> Result<Vec<(&'a String, String)>> {
    pairs.into_iter().map(|(name, value)| Ok((name, expand(value)?))).collect()
}

pub(super) fn model(given: &Either<String, config::Model>) -> Result<ApiModel> {
    let table = match given {
        Either::Short(name) => return Ok(ApiModel::new(name)?),
        Either::Table(table) => table.clone(),
    };
    let model = ApiModel::builder(table.name)
        .with(table.base_url.as_deref().map(expand).transpose()?, |model, url| model.base_url(url))
        .with(table.api_key.as_deref().map(expand).transpose()?, |model, key| model.api_key(key))
        .with(table.context_window, |model, tokens| model.context_window(tokens))
        .with(table.max_output_tokens, |model, tokens| model.max_output_tokens(tokens))
        .with(table.reasoning_effort, |model, effort| model.reasoning_effort(effort))
        .with(table.text_only.then_some(()), |model, ()| model.text_only())
        .with(table.max_retries, |model, retries| model.max_retries(retries))
        .with(table.timeout, |model, period| model.timeout(period.0))
        .with(expand_all(&table.headers)?, |model, (name, value)| model.header(name, value))
        .with(table.parameters, |model, (name, value)| model.parameter(name, value));
    Ok(model.build()?)
}

impl Config {
    pub(super) fn read_text(&self, path: &Path) -> Result<String> {
        let path = self.folder.join(path);
        let bytes = fs::read(&path)
            .with_context(|| format!("cannot read {}, which the config names", path.display()))?;
        Ok(berth_files::decode_text(&path.to_string_lossy(), &bytes)?)
    }

    pub(super) fn prompt(&self, text: &Option<String>, file: Option<&Path>) -> Result<Option<String>> {
        match (text, file) {
            (Some(_), Some(_)) => bail!("the config has both `system` and `system_file`; remove one"),
            (_, Some(file)) => self.read_text(file).map(Some),
            (text, None) => Ok(text.clone()),
        }
    }

    pub(super) fn format(&self, file: Option<&Path>) -> Result<Option<ResponseFormat>> {
        let Some(file) = file else { return Ok(None) };
        let schema = serde_json::from_str(&self.read_text(file)?)
            .with_context(|| format!("{} is not JSON", file.display()))?;
        Ok(Some(ResponseFormat::schema("response", schema)))
    }

    pub(super) async fn connect(&self, name: &str, mcp: &config::Mcp) -> Result<Vec<Arc<dyn Tool>>> {
        let server = match (&mcp.command, &mcp.url) {
            (Some(command), None) => {
                let program = if command.contains('/') { self.folder.join(command) } else { command.into() };
                let args = mcp.args.iter().map(|arg| expand(arg)).collect::<Result<Vec<_>>>()?;
                McpServer::stdio(program, args).current_dir(&self.folder)
            }
            (None, Some(url)) => McpServer::http(expand(url)?),
            _ => bail!("[mcp.{name}] needs either `command` or `url`"),
        };
        let server = server
            .prefix(&mcp.prefix)
            .with(expand_all(&mcp.env)?, |server, (name, value)| server.env(name, value))
            .with(expand_all(&mcp.headers)?, |server, (name, value)| server.header(name, value))
            .with(mcp.timeout, |server, period| server.timeout(period.0))
            .with(mcp.shared.then_some(()), |server, ()| server.shared())
            .with(mcp.idle_timeout, |server, period| server.idle_timeout(period.0))
            .with(mcp.max_sessions, McpServer::max_sessions)
            .with(mcp.max_sessions_per_tenant, McpServer::max_sessions_per_tenant);
        server.connect().await.with_context(|| format!("[mcp.{name}]"))
    }
}

pub(super) fn interrupts(table: &config::Interrupts) -> Vec<InterruptOn> {
    let rule = |(tool, value): (&String, &Either<bool, config::Interrupt>)| match value {
        Either::Short(wanted) => wanted.then(|| InterruptOn::new(tool)),
        Either::Table(table) => Some(
            InterruptOn::new(tool)
                .with(table.allowed_decisions.clone(), InterruptOn::allow)
                .with(table.description.clone(), |rule, text| rule.describe(move |_, _| text.clone())),
        ),
    };
    table.iter().filter_map(rule).collect()
}

pub(super) fn profile(table: &config::Profile) -> Profile {
    Profile::new()
        .with(&table.base_prompt, Profile::base_prompt)
        .with(&table.prompt_suffix, Profile::prompt_suffix)
        .with(&table.tool_descriptions, |profile, (tool, text)| profile.tool_description(tool, text))
        .with(&table.without_tools, Profile::without_tool)
        .with(&table.without_middleware, Profile::without_middleware)
        .with(table.general_purpose, Profile::general_purpose)
}

pub(super) fn summarization(table: &config::Summarization) -> Result<Summarization> {
    Ok(Summarization::new()
        .with(table.model.as_ref().map(model).transpose()?, Summarization::model)
        .with(table.trigger_tokens, Summarization::trigger_tokens)
        .with(table.keep_tokens, Summarization::keep_tokens)
        .with(table.tool.then_some(()), |summarization, ()| summarization.with_tool()))
}

pub(super) fn pii(table: &config::Pii) -> Result<Pii> {
    let pii = table
        .pattern
        .as_ref()
        .map_or_else(|| Pii::new(&table.kind), |pattern| Pii::custom(&table.kind, pattern))?;
    let pii = pii.strategy(table.strategy);
    Ok(match table.in_replies {
        None => pii,
        Some(true) => pii.in_replies(),
        Some(false) => pii.not_in_replies(),
    })
}

pub(super) fn call_limit(table: &config::CallLimit) -> Result<CallLimit> {
    let limit = match (&table.tool, table.model) {
        (None, false) => CallLimit::tools(table.max_calls),
        (None, true) => CallLimit::model(table.max_calls),
        (Some(tool), false) => CallLimit::tool(tool, table.max_calls),
        (Some(_), true) => bail!("a call limit has both `tool` and `model`; make it two limits"),
    };
    Ok(limit.with(table.per_thread.then_some(()), |limit, ()| limit.per_thread()))
}

pub(super) fn tool_retry(table: &config::ToolRetry) -> ToolRetry {
    ToolRetry::new(&table.tools)
        .with(table.max_retries, ToolRetry::max_retries)
        .with(table.first_delay, |retry, period| retry.first_delay(period.0))
}

pub(super) fn async_subagents(tables: &[config::AsyncSubagent]) -> Result<Option<AsyncSubagents>> {
    let subagent = |table: &config::AsyncSubagent| {
        let remote = match (&table.url, &table.token) {
            (None, None) => None,
            (Some(url), Some(token)) => {
                Some(Client::builder().url(expand(url)?).token(expand(token)?).build_agents()?)
            }
            // Berth's own token must not go to another service by default.
            _ => anyhow::bail!("the async subagent {} needs both `url` and `token`, or neither", table.name),
        };
        let enqueues = table.update_strategy == Some(config::UpdateStrategy::Enqueue);
        Ok(AsyncSubagent::new(&table.name, &table.description)
            .with(&table.agent, AsyncSubagent::agent)
            .with(remote, AsyncSubagent::remote)
            .with(table.own_guards.then_some(()), |subagent, ()| subagent.with_own_guards())
            .with(enqueues.then_some(()), |subagent, ()| subagent.enqueue_updates())
            .with(table.wake_parent.filter(|wakes| !wakes), |subagent, _| subagent.without_waking())
            .with(table.fork.then_some(()), |subagent, ()| subagent.fork()))
    };
    let all = tables.iter().map(subagent).collect::<Result<Vec<_>>>()?;
    Ok((!all.is_empty()).then(|| AsyncSubagents::new(all)).transpose()?)
}
