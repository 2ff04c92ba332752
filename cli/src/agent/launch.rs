//! The flags that choose an agent. A thread keeps them, so that `resume` needs none.

use std::{path::PathBuf, time::Duration};

use agent_core::{AgentConfig, Slot};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Default, clap::Args, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Launch {
    /// The agent's TOML file; flags win over it
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Work in this key's sandbox, which lets the model run commands
    #[arg(long, value_name = "KEY")]
    pub(super) sandbox: Option<String>,
    /// The template for a new sandbox
    #[arg(long)]
    template: Option<String>,
    /// Work on the files of this folder, with no commands
    #[arg(long, value_name = "FOLDER", conflicts_with = "sandbox")]
    dir: Option<PathBuf>,
    /// The system prompt
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Let the model keep a plan
    #[arg(long)]
    todos: bool,
    /// Give the model a Python interpreter in the sandbox, which keeps variables and shows plots
    #[arg(long)]
    python: bool,
    /// What a finished task looks like; a grader sends the agent back until its work meets this
    #[arg(long, value_name = "TEXT")]
    rubric: Option<String>,
    /// Whose files the `store` routes hold [default: default]
    #[arg(long, value_name = "NAME")]
    pub(super) user: Option<String>,
    #[command(flatten)]
    pub(super) tuning: Tuning,
    /// What the tools get as the application's context.
    #[arg(skip)]
    pub(super) context: Option<Map<String, Value>>,
    /// The key and id of the sandbox that the thread last used.
    #[arg(skip)]
    pub(super) last_sandbox: Option<(String, String)>,
}

/// What may change while calls are pending.
#[derive(Clone, Default, clap::Args, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Tuning {
    /// Such as anthropic:NAME, openai:NAME or ollama:NAME; openai-chat:NAME uses OPENAI_BASE_URL
    #[arg(long, value_name = "PROVIDER:NAME")]
    model: Option<String>,
    /// Stop after this many model calls [default: 1000]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_steps: Option<u32>,
    /// Stop once the prompt has cost this many tokens
    #[arg(long, value_name = "N")]
    max_tokens: Option<u64>,
    /// Stop after this long
    #[arg(long, value_name = "TIME", value_parser = crate::values::period)]
    max_time: Option<Duration>,
}

impl Slot for Launch {
    const KEY: &'static str = "berth.launch";
}

impl From<Tuning> for Launch {
    fn from(tuning: Tuning) -> Self {
        Self { tuning, ..Self::default() }
    }
}

impl Launch {
    pub(super) fn of_file(config: Option<PathBuf>, tuning: Tuning) -> Self {
        Self { config, tuning, ..Self::default() }
    }

    pub(super) fn with_context(self, context: Option<Map<String, Value>>) -> Self {
        Self { context, ..self }
    }

    /// These flags, and the thread's where there are none.
    pub(super) fn over(self, saved: Self) -> Result<Self> {
        let new = self.tuning;
        let old = saved.tuning;
        let keeps_place = self.sandbox.is_none() && self.dir.is_none();
        Ok(Self {
            config: self.config.map(std::path::absolute).transpose()?.or(saved.config),
            sandbox: if keeps_place { saved.sandbox } else { self.sandbox },
            dir: if keeps_place { saved.dir } else { self.dir.map(std::path::absolute).transpose()? },
            template: self.template.or(saved.template),
            system: self.system.or(saved.system),
            todos: self.todos || saved.todos,
            python: self.python || saved.python,
            rubric: self.rubric.or(saved.rubric),
            user: self.user.or(saved.user),
            context: self.context.or(saved.context),
            tuning: Tuning {
                model: new.model.or(old.model),
                max_steps: new.max_steps.or(old.max_steps),
                max_tokens: new.max_tokens.or(old.max_tokens),
                max_time: new.max_time.or(old.max_time),
            },
            last_sandbox: saved.last_sandbox,
        })
    }

    /// Loads the config file, if there is one, and overrides it with these flags.
    pub(super) fn config(&self) -> Result<AgentConfig> {
        let mut config = match &self.config {
            Some(path) => AgentConfig::load(path)?,
            None => AgentConfig::default(),
        };
        if let Some(key) = &self.sandbox {
            config = config.sandbox(key);
        }
        if let Some(folder) = &self.dir {
            config = config.dir(folder);
        }
        if let Some(name) = &self.template {
            config = config.template(name);
        }
        if let Some(text) = &self.system {
            config = config.system(text);
        }
        if let Some(text) = &self.rubric {
            config = config.rubric(text);
        }
        if self.python {
            config = config.python();
        }
        if self.todos {
            config = config.todos();
        }
        if let Some(name) = self.tuning.model.as_ref().filter(|name| !name.is_empty()) {
            config = config.model(name);
        }
        if let Some(steps) = self.tuning.max_steps {
            config = config.max_steps(steps);
        }
        if let Some(tokens) = self.tuning.max_tokens {
            config = config.max_tokens(tokens);
        }
        if let Some(time) = self.tuning.max_time {
            config = config.max_time(time);
        }
        Ok(config)
    }
}
