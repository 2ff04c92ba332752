//! Berth's agent harness: a model, its tools and middleware, and a loop over a state that can be saved.
//!
//! ```no_run
//! use agent_core::{Agent, Context, State, model_from_spec};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let sandbox = berth_client::Client::from_env()?.sandbox("ada@example.com").await?;
//! let agent = Agent::builder(model_from_spec("openai-chat:qwen3")?).sandbox(sandbox).build()?;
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
pub mod backend;
mod builder;
mod context;
mod error;
mod event;
mod message;
mod middleware;
mod model;
mod state;
mod toolbox;
mod tools;
mod turn;

pub use agent::{Agent, Status};
/// The attribute that an implementation of this crate's traits needs.
pub use async_trait::async_trait;
pub use builder::AgentBuilder;
pub use context::Context;
pub use error::{Error, ErrorKind, Result};
pub use event::{Event, Retry};
pub use message::{Block, Message, Native, Role, ToolCall, ToolResult};
pub use middleware::{Middleware, NextModel, NextTool};
pub use model::{
    ChatCompletions, ChatCompletionsBuilder, Model, ModelRequest, Reply, StopReason, Usage, model_from_spec,
};
pub use state::State;
pub use toolbox::Toolbox;
pub use tools::{Invocation, Tool, ToolError, ToolSpec};

/// Compiles the examples of the manual.
#[cfg(doctest)]
#[doc = include_str!("../../docs/agent.md")]
struct Manual;
