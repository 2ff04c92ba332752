//! Berth's agent harness: a model, its tools and middleware, and a loop over a state that can be saved.
//!
//! ```no_run
//! use agent_core::{Agent, ApiModel, Context, State};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let sandbox = berth_client::Client::from_env()?.sandbox("ada@example.com").await?;
//! let agent = Agent::builder(ApiModel::new("ollama:qwen3")?).sandbox(sandbox).build()?;
//!
//! let mut state = State::new("Compute 2**100 with Python.");
//! let status = agent.run(&mut state, &Context::new()).await?;
//! println!("{status:?}: {}", state.answer().unwrap_or_default());
//! # Ok(())
//! # }
//! ```
//!
//! Commands run only in a [`Sandbox`](backend::Sandbox). A backend that has only files cannot be
//! given as one:
//!
//! ```compile_fail,E0277
//! # fn example(builder: agent_core::AgentBuilder) {
//! builder.sandbox(agent_core::backend::StateFiles);
//! # }
//! ```
//!
//! # Features
//!
//! All are on by default. With `default-features = false` the crate is the harness alone, and compiles
//! no gRPC server and no SQL.
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `sqlite`, `postgres` | `Database`, on SQLite or on either |
//! | `mcp` | `McpServer` and `McpSessions` |
//! | `documents` | Large images, PDFs, workbooks, Word files and slides in `read_file` |
//! | `server` | `AgentService`, with the three features above |
//! | `config` | `AgentConfig`, which reads `agent.toml`, with `mcp`. With `server`, also `ConfiguredService` |
//!
//! # Layers
//!
//! A module uses only modules of its own layer or of an earlier one, and no modules form a cycle. The
//! file `layers.txt` has the same order, and `scripts/check-layers` checks it.
//!
//! 1. **Basics:** `documents`, `error`, `path`, `shared`, `text` and `user`.
//! 2. **Data:** `conversation` has messages, requests, replies and events, and `state` has all that a run
//!    knows between two steps.
//! 3. **Rules and saving:** `call_limit`, `permissions`, `price` and `redaction` decide what a run may do,
//!    spend and show.
//!    `checkpoint` and `storage` save states. `host` has the traits that a service implements.
//! 4. **The run:** `run` has the [`Context`], and the traits for models, tools, middleware and backends.
//! 5. **Implementations of those traits:** `backend`, `model`, `tools`, `mcp`, `offloaded` and `middleware`.
//! 6. **The loop:** `agent`.
//! 7. **Ways to use the loop:** `attachment`, `subagents`, `thread`, `toolbox` and `builder`.
//! 8. **Built from agents:** `rubric` grades an agent's work, and `service` serves agents over gRPC and HTTP.
//! 9. **Config files:** `config` makes agents and services from TOML.

// The service nests its futures more deeply than the compiler allows by default.
#![recursion_limit = "256"]
// The harness has hooks that only the service calls. The build with all features still finds unused code.
#![cfg_attr(not(feature = "server"), allow(dead_code, unused_imports))]

mod agent;
mod attachment;
pub mod backend;
mod builder;
mod call_limit;
mod checkpoint;
#[cfg(feature = "config")]
mod config;
mod conversation;
#[cfg(feature = "documents")]
mod documents;
mod error;
mod host;
#[cfg(feature = "mcp")]
mod mcp;
mod middleware;
mod model;
mod offloaded;
mod path;
mod permissions;
mod price;
mod redaction;
mod rubric;
mod run;
#[cfg(feature = "server")]
mod service;
mod shared;
mod state;
mod storage;
mod subagents;
mod text;
mod thread;
mod toolbox;
mod tools;
mod user;

pub use agent::{Agent, Status};
/// The attribute that an implementation of this crate's traits needs.
pub use async_trait::async_trait;
pub use attachment::Attachment;
pub use builder::{AgentBuilder, Profile};
pub use call_limit::CallLimit;
pub use checkpoint::{Checkpoint, Checkpoints, Standing, ThreadInfo};
#[cfg(all(feature = "config", feature = "server"))]
pub use config::ConfiguredService;
#[cfg(feature = "config")]
pub use config::{AgentConfig, AgentFactory};
pub use conversation::{
    Approval, Block, Compacted, Decision, DecisionKind, Event, Gate, Invocation, Message, ModelRequest,
    Native, Reply, Retry, Role, StopReason, SubagentEvent, Todo, TodoStatus, ToolCall, ToolResult, ToolSpec,
    Usage,
};
pub use error::{Error, ErrorKind, Result, ToolError};
#[cfg(feature = "mcp")]
pub use mcp::{McpServer, McpSessions};
pub use middleware::{InterruptOn, MemorySearch, ResponseFormat, Summarization, ToolRetry};
pub use model::{ApiEmbedder, ApiModel, ApiModelBuilder};
pub use offloaded::Offloaded;
pub use permissions::Permission;
pub use price::{Budget, BudgetPeriod, Price};
pub use redaction::{Pii, PiiStrategy};
pub use rubric::Rubric;
pub use run::{Context, Middleware, Model, ModelInfo, NextModel, NextTool, Tool};
#[cfg(feature = "server")]
pub use service::{AgentService, HostedAgent, ServiceLimits};
pub use state::{Slot, State};
#[cfg(feature = "database")]
pub use storage::Database;
pub use storage::{Embedder, InMemory, SearchHit, SearchResults, Store, StoreItem};
pub use subagents::{
    Subagent,
    background::{AsyncSubagent, AsyncSubagents},
};
pub use thread::Thread;
pub use toolbox::Toolbox;
pub use tools::{FunctionTool, Todos, tool};
pub use user::{CallerContext, User};

/// Compiles the examples of the manual.
#[cfg(all(doctest, feature = "config", feature = "server"))]
#[doc = include_str!("../../docs/agent-library.md")]
#[doc = include_str!("../../docs/guides/add-a-tool.md")]
struct Manual;
