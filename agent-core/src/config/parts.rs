//! The library's counterpart of each table of the config.

use std::{fs, path::Path};

use berth_client::Client;

use super::{
    AgentConfig, config_error, schema,
    values::{Either, expand},
};
use crate::{
    ApiEmbedder, ApiModel, AsyncSubagent, AsyncSubagents, CallLimit, Error, InterruptOn, McpServer, Pii,
    Profile, ResponseFormat, Result, Rubric, Summarization, ToolRetry,
};

/// Calls a builder's methods for the keys that a config has set.
pub(super) trait With: Sized {
    /// Calls `apply` once for each of `values`, which is often an `Option`.
    fn with<T>(self, values: impl IntoIterator<Item = T>, apply: impl FnMut(Self, T) -> Self) -> Self {
        values.into_iter().fold(self, apply)
    }

    /// Calls `apply` if `condition` holds.
    fn when(self, condition: bool, apply: impl FnOnce(Self) -> Self) -> Self {
        if condition { apply(self) } else { self }
    }
}

impl<T> With for T {}

fn expand_all<'a>(
    pairs: impl IntoIterator<Item = (&'a String, &'a String)>,
) -> Result<Vec<(&'a String, String)>> {
    pairs.into_iter().map(|(name, value)| Ok((name, expand(value)?))).collect()
}

pub(super) fn model(given: &Either<String, schema::Model>) -> Result<ApiModel> {
    let table = match given {
        Either::Short(name) => return ApiModel::new(name),
        Either::Table(table) => table.clone(),
    };
    let fallbacks = table.fallbacks.iter().map(model).collect::<Result<Vec<_>>>()?;
    let model = ApiModel::builder(table.name)
        .with(fallbacks, |model, fallback| model.fallback(fallback))
        .with(table.base_url.as_deref().map(expand).transpose()?, |model, url| model.base_url(url))
        .with(table.api_key.as_deref().map(expand).transpose()?, |model, key| model.api_key(key))
        .with(table.context_window, |model, tokens| model.context_window(tokens))
        .with(table.max_output_tokens, |model, tokens| model.max_output_tokens(tokens))
        .with(table.reasoning_effort, |model, effort| model.reasoning_effort(effort))
        .when(table.text_only, |model| model.text_only())
        .with(table.max_retries, |model, retries| model.max_retries(retries))
        .with(table.timeout, |model, period| model.timeout(period.0))
        .with(expand_all(&table.headers)?, |model, (name, value)| model.header(name, value))
        .with(table.parameters, |model, (name, value)| model.parameter(name, value));
    model.build()
}

pub(super) fn embedder(table: &schema::Embeddings) -> Result<ApiEmbedder> {
    let expanded = |value: &Option<String>| value.as_deref().map(expand).transpose();
    Ok(ApiEmbedder::at(&table.model, expanded(&table.base_url)?, expanded(&table.api_key)?)?
        .with(table.dimensions, ApiEmbedder::dimensions)
        .prefixes(&table.query_prefix, &table.passage_prefix))
}

impl AgentConfig {
    /// The prefixes of the routes that are in the store.
    pub(super) fn store_routes(&self) -> impl Iterator<Item = &String> {
        let routes = self.keys.routes.iter();
        routes
            .filter(|(_, route)| matches!(route, Either::Short(schema::BuiltInBackend::Store)))
            .map(|(prefix, _)| prefix)
    }

    pub(super) fn read_text(&self, path: &Path) -> Result<String> {
        let path = self.folder.join(path);
        let bytes = fs::read(&path).map_err(|cause| {
            Error::config(format!("cannot read {}, which the config names: {cause}", path.display()))
        })?;
        berth_files::decode_text(&path.to_string_lossy(), &bytes).map_err(config_error)
    }

    pub(super) fn system_prompt(&self, text: &Option<String>, file: Option<&Path>) -> Result<Option<String>> {
        match (text, file) {
            (Some(_), Some(_)) => {
                Err(Error::config("the config has both `system` and `system_file`; remove one"))
            }
            (_, Some(file)) => self.read_text(file).map(Some),
            (text, None) => Ok(text.clone()),
        }
    }

    pub(super) fn response_format(&self, file: Option<&Path>) -> Result<Option<ResponseFormat>> {
        let Some(file) = file else { return Ok(None) };
        let schema = serde_json::from_str(&self.read_text(file)?)
            .map_err(|cause| Error::config(format!("{} is not JSON: {cause}", file.display())))?;
        Ok(Some(ResponseFormat::schema("response", schema)))
    }

    pub(super) fn mcp_server(&self, name: &str, mcp: &schema::Mcp) -> Result<McpServer> {
        let server = match (&mcp.command, &mcp.url) {
            (Some(command), None) => {
                let program = if command.contains('/') { self.folder.join(command) } else { command.into() };
                let args = mcp.args.iter().map(|arg| expand(arg)).collect::<Result<Vec<_>>>()?;
                McpServer::stdio(program, args).current_dir(&self.folder)
            }
            (None, Some(url)) => McpServer::http(expand(url)?),
            _ => return Err(Error::config(format!("[mcp.{name}] needs either `command` or `url`"))),
        };
        let server = server
            .prefix(&mcp.prefix)
            .with(expand_all(&mcp.env)?, |server, (name, value)| server.env(name, value))
            .with(expand_all(&mcp.headers)?, |server, (name, value)| server.header(name, value))
            .with(mcp.timeout, |server, period| server.timeout(period.0))
            .when(mcp.anonymous, McpServer::anonymous)
            .when(mcp.identity_headers, McpServer::identity_headers)
            .when(mcp.files, McpServer::files)
            .when(mcp.shared, McpServer::shared)
            .with(mcp.idle_timeout, |server, period| server.idle_timeout(period.0))
            .with(mcp.max_sessions, McpServer::max_sessions)
            .with(mcp.max_sessions_per_tenant, McpServer::max_sessions_per_tenant);
        Ok(server)
    }
}

pub(super) fn interrupts(table: &schema::Interrupts) -> Vec<InterruptOn> {
    let rule = |(tool, value): (&String, &Either<bool, schema::Interrupt>)| match value {
        Either::Short(wanted) => wanted.then(|| InterruptOn::new(tool)),
        Either::Table(table) => Some(
            InterruptOn::new(tool)
                .with(table.allowed_decisions.clone(), InterruptOn::allow)
                .with(table.decided_by.filter(|who| *who == schema::Decider::Reviewers), |rule, _| {
                    rule.by_reviewers()
                })
                .with(table.description.clone(), |rule, text| rule.describe(move |_, _| text.clone())),
        ),
    };
    table.iter().filter_map(rule).collect()
}

pub(super) fn profile(table: &schema::Profile) -> Profile {
    Profile::new()
        .with(&table.base_prompt, Profile::base_prompt)
        .with(&table.prompt_suffix, Profile::prompt_suffix)
        .with(&table.tool_descriptions, |profile, (tool, text)| profile.tool_description(tool, text))
        .with(&table.without_tools, Profile::without_tool)
        .with(&table.without_middleware, Profile::without_middleware)
        .with(table.general_purpose, Profile::general_purpose)
}

pub(super) fn summarization(table: &schema::Summarization) -> Result<Summarization> {
    Ok(Summarization::new()
        .with(table.model.as_ref().map(model).transpose()?, Summarization::model)
        .with(table.trigger_tokens, Summarization::trigger_tokens)
        .with(table.keep_tokens, Summarization::keep_tokens)
        .when(table.tool, Summarization::with_tool))
}

pub(super) fn rubric(table: &schema::Rubric, own_model: &ApiModel) -> Result<Rubric> {
    let grader = table.model.as_ref().map_or_else(|| Ok(own_model.clone()), model)?;
    Ok(Rubric::new(&table.text, grader)
        .with(table.max_attempts, |rubric, most| rubric.max_attempts(most.get())))
}

pub(super) fn pii(table: &schema::Pii) -> Result<Pii> {
    let pii = match &table.pattern {
        Some(pattern) => Pii::custom(&table.kind, pattern)?,
        None => Pii::new(&table.kind)?,
    };
    let pii = pii.strategy(table.strategy);
    Ok(match table.in_replies {
        None => pii,
        Some(true) => pii.in_replies(),
        Some(false) => pii.not_in_replies(),
    })
}

pub(super) fn call_limit(table: &schema::CallLimit) -> Result<CallLimit> {
    let limit = match (&table.tool, table.model) {
        (None, false) => CallLimit::tools(table.max_calls),
        (None, true) => CallLimit::model(table.max_calls),
        (Some(tool), false) => CallLimit::tool(tool, table.max_calls),
        (Some(_), true) => {
            return Err(Error::config("a call limit has both `tool` and `model`; make it two limits"));
        }
    };
    Ok(limit.when(table.per_thread, CallLimit::per_thread))
}

pub(super) fn tool_retry(table: &schema::ToolRetry) -> ToolRetry {
    ToolRetry::new(&table.tools)
        .with(table.max_retries, ToolRetry::max_retries)
        .with(table.first_delay, |retry, period| retry.first_delay(period.0))
}

pub(super) fn async_subagents(tables: &[schema::AsyncSubagent]) -> Result<AsyncSubagents> {
    AsyncSubagents::new(tables.iter().map(async_subagent).collect::<Result<Vec<_>>>()?)
}

fn async_subagent(table: &schema::AsyncSubagent) -> Result<AsyncSubagent> {
    let remote = match (&table.url, &table.token) {
        (None, None) => None,
        (Some(url), Some(token)) => {
            let client = Client::builder().url(expand(url)?).token(expand(token)?);
            Some(client.build_agents().map_err(config_error)?)
        }
        // Berth's own token must not go to another service by default.
        _ => {
            let name = &table.name;
            return Err(Error::config(format!(
                "the async subagent {name} needs both `url` and `token`, or neither"
            )));
        }
    };
    let enqueues = table.update_strategy == Some(schema::UpdateStrategy::Enqueue);
    Ok(AsyncSubagent::new(&table.name, &table.description)
        .with(&table.agent, AsyncSubagent::agent)
        .with(remote, AsyncSubagent::remote)
        .when(table.own_guards, AsyncSubagent::with_own_guards)
        .when(enqueues, AsyncSubagent::enqueue_updates)
        .when(table.wake_parent == Some(false), AsyncSubagent::without_waking)
        .when(table.fork, AsyncSubagent::fork))
}
