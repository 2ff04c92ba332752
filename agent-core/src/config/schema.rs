//! The keys of an agent's TOML file. `docs/agent.md` describes them.

use std::{collections::BTreeMap, num::NonZeroUsize, path::PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::values::{Either, Period};
use crate::{Budget, DecisionKind, Permission, PiiStrategy, Price};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Agent {
    pub(super) model: Option<Either<String, Model>>,
    pub(super) system: Option<String>,
    pub(super) system_file: Option<PathBuf>,
    pub(super) plain: bool,
    pub(super) todos: bool,
    pub(super) python: bool,
    pub(super) general_purpose: Option<bool>,
    pub(super) sandbox: Option<String>,
    pub(super) template: Option<String>,
    pub(super) dir: Option<PathBuf>,
    pub(super) routes: BTreeMap<String, Either<BuiltInBackend, Folder>>,
    pub(super) skills: Vec<String>,
    pub(super) memory: Vec<String>,
    pub(super) embeddings: Option<Embeddings>,
    pub(super) permissions: Vec<Permission>,
    pub(super) interrupt_on: Interrupts,
    pub(super) without_tools: Vec<String>,
    pub(super) without_middleware: Vec<String>,
    pub(super) response_format: Option<PathBuf>,
    pub(super) max_steps: Option<u32>,
    pub(super) max_tokens: Option<u64>,
    pub(super) max_time: Option<Period>,
    pub(super) mcp: BTreeMap<String, Mcp>,
    pub(super) subagents: Vec<Subagent>,
    pub(super) profiles: BTreeMap<String, Profile>,
    pub(super) summarization: Option<Summarization>,
    pub(super) rubric: Option<Rubric>,
    pub(super) pii: Vec<Pii>,
    pub(super) call_limits: Vec<CallLimit>,
    pub(super) tool_retry: Option<ToolRetry>,
    pub(super) async_subagents: Vec<AsyncSubagent>,
    pub(super) serve: Serve,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Serve {
    pub(super) listen: Option<String>,
    pub(super) database: Option<String>,
    pub(super) allow_plaintext: bool,
    pub(super) tls: Option<berth_common::Tls>,
    pub(super) runs_per_user: Option<NonZeroUsize>,
    pub(super) limits: Option<super::limits::Limits>,
    pub(super) agents: BTreeMap<String, PathBuf>,
    pub(super) user_agents: Option<Vec<String>>,
    pub(super) url: Option<String>,
    pub(super) cors_origins: Vec<String>,
    pub(super) prices: BTreeMap<String, Price>,
    pub(super) budget_per_user: Option<Budget>,
    pub(super) budget_per_tenant: Option<Budget>,
    pub(super) delete_audit_after: Option<Period>,
    pub(super) sandbox: Option<bool>,
    pub(super) snapshots: Option<usize>,
}

impl Serve {
    /// Whether it has settings that are the service's, and not one agent's.
    pub(super) fn sets_up_service(&self) -> bool {
        // Every field is named, so that a new one cannot be forgotten here.
        let Self {
            listen,
            database,
            allow_plaintext,
            tls,
            runs_per_user,
            limits,
            agents,
            user_agents,
            url,
            cors_origins,
            prices,
            budget_per_user,
            budget_per_tenant,
            delete_audit_after,
            sandbox: _,
            snapshots: _,
        } = self;
        listen.is_some()
            || database.is_some()
            || *allow_plaintext
            || tls.is_some()
            || runs_per_user.is_some()
            || limits.is_some()
            || !agents.is_empty()
            || user_agents.is_some()
            || url.is_some()
            || !cors_origins.is_empty()
            || !prices.is_empty()
            || budget_per_user.is_some()
            || budget_per_tenant.is_some()
            || delete_audit_after.is_some()
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct AsyncSubagent {
    pub(super) name: String,
    pub(super) description: String,
    pub(super) agent: Option<String>,
    pub(super) url: Option<String>,
    pub(super) token: Option<String>,
    #[serde(default)]
    pub(super) own_guards: bool,
    pub(super) update_strategy: Option<UpdateStrategy>,
    pub(super) wake_parent: Option<bool>,
    #[serde(default)]
    pub(super) fork: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum UpdateStrategy {
    Interrupt,
    Enqueue,
}

pub(super) type Interrupts = BTreeMap<String, Either<bool, Interrupt>>;

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Model {
    pub(super) name: String,
    pub(super) base_url: Option<String>,
    pub(super) api_key: Option<String>,
    pub(super) context_window: Option<u64>,
    pub(super) max_output_tokens: Option<u64>,
    pub(super) reasoning_effort: Option<String>,
    #[serde(default)]
    pub(super) text_only: bool,
    pub(super) max_retries: Option<u32>,
    pub(super) timeout: Option<Period>,
    #[serde(default)]
    pub(super) headers: BTreeMap<String, String>,
    #[serde(default)]
    pub(super) parameters: Map<String, Value>,
    #[serde(default)]
    pub(super) fallbacks: Vec<Either<String, Model>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum BuiltInBackend {
    Store,
    State,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Folder {
    pub(super) dir: PathBuf,
    #[serde(default)]
    pub(super) read_only: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Interrupt {
    pub(super) allowed_decisions: Option<Vec<DecisionKind>>,
    pub(super) description: Option<String>,
    pub(super) decided_by: Option<Decider>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Decider {
    User,
    Reviewers,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Embeddings {
    pub(super) model: String,
    pub(super) base_url: Option<String>,
    pub(super) api_key: Option<String>,
    pub(super) dimensions: Option<u32>,
    #[serde(default)]
    pub(super) query_prefix: String,
    #[serde(default)]
    pub(super) passage_prefix: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Mcp {
    pub(super) command: Option<String>,
    pub(super) args: Vec<String>,
    pub(super) env: BTreeMap<String, String>,
    pub(super) url: Option<String>,
    pub(super) headers: BTreeMap<String, String>,
    pub(super) prefix: String,
    pub(super) on_demand: bool,
    pub(super) subagents_only: bool,
    pub(super) timeout: Option<Period>,
    pub(super) shared: bool,
    pub(super) anonymous: bool,
    pub(super) identity_headers: bool,
    pub(super) files: bool,
    pub(super) idle_timeout: Option<Period>,
    pub(super) max_sessions: Option<usize>,
    pub(super) max_sessions_per_tenant: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Subagent {
    pub(super) name: String,
    pub(super) description: String,
    pub(super) system: Option<String>,
    pub(super) system_file: Option<PathBuf>,
    pub(super) model: Option<Either<String, Model>>,
    pub(super) mcp: Option<Vec<String>>,
    pub(super) tools: Option<Vec<String>>,
    #[serde(default)]
    pub(super) without_tools: Vec<String>,
    #[serde(default)]
    pub(super) skills: Vec<String>,
    pub(super) permissions: Option<Vec<Permission>>,
    pub(super) interrupt_on: Option<Interrupts>,
    pub(super) response_format: Option<PathBuf>,
    #[serde(default)]
    pub(super) fork: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Profile {
    pub(super) base_prompt: Option<String>,
    pub(super) prompt_suffix: Option<String>,
    pub(super) tool_descriptions: BTreeMap<String, String>,
    pub(super) without_tools: Vec<String>,
    pub(super) without_middleware: Vec<String>,
    pub(super) general_purpose: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Summarization {
    pub(super) model: Option<Either<String, Model>>,
    pub(super) trigger_tokens: Option<u64>,
    pub(super) keep_tokens: Option<u64>,
    pub(super) tool: bool,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Rubric {
    pub(super) text: String,
    pub(super) model: Option<Either<String, Model>>,
    pub(super) max_attempts: Option<std::num::NonZeroU32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Pii {
    pub(super) kind: String,
    pub(super) pattern: Option<String>,
    #[serde(default)]
    pub(super) strategy: PiiStrategy,
    pub(super) in_replies: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct CallLimit {
    pub(super) tool: Option<String>,
    #[serde(default)]
    pub(super) model: bool,
    pub(super) max_calls: u32,
    #[serde(default)]
    pub(super) per_thread: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ToolRetry {
    pub(super) tools: Vec<String>,
    pub(super) max_retries: Option<u32>,
    pub(super) first_delay: Option<Period>,
}
