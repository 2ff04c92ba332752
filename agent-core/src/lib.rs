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

mod agent;
mod approval;
pub mod backend;
mod builder;
mod context;
mod error;
mod event;
mod guards;
mod mcp;
mod message;
mod middleware;
mod model;
mod offloaded;
mod permissions;
mod preview;
mod profile;
mod redaction;
mod service;
mod shared;
mod state;
mod storage;
mod subagents;
mod thread;
mod toolbox;
mod tools;
mod trace;
mod turn;

pub use agent::{Agent, Status};
pub use approval::{Approval, Decision, DecisionKind, Gate};
/// The attribute that an implementation of this crate's traits needs.
pub use async_trait::async_trait;
pub use builder::AgentBuilder;
pub use context::Context;
pub use error::{Error, ErrorKind, Result};
pub use event::{Compacted, Event, Retry, SubagentEvent};
pub use mcp::{McpServer, McpSessions};
pub use message::{Block, Message, Native, Role, ToolCall, ToolResult};
pub use middleware::{
    CallLimit, InterruptOn, Middleware, NextModel, NextTool, Pii, PiiStrategy, ResponseFormat, Summarization,
    ToolRetry,
};
pub use model::{ApiModel, ApiModelBuilder, Model, ModelInfo, ModelRequest, Reply, StopReason, Usage};
pub use offloaded::Offloaded;
pub use permissions::Permission;
pub use profile::Profile;
pub use service::{AgentService, HostedAgent, ServiceLimits, User};
pub use state::{Slot, State};
pub use storage::{Database, InMemory, Store, StoreItem};
pub use subagents::{
    Subagent,
    background::{AsyncSubagent, AsyncSubagents},
};
pub use thread::{Checkpoint, Checkpoints, Standing, Thread, ThreadInfo};
pub use toolbox::Toolbox;
pub use tools::{FunctionTool, Invocation, Todo, TodoStatus, Todos, Tool, ToolError, ToolSpec, tool};

/// Compiles the examples of the manual.
#[cfg(doctest)]
#[doc = include_str!("../../docs/agent-library.md")]
struct Manual;
