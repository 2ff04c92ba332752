//! The [`Context`] of a run, and the traits that a program implements to take part in one.
//!
//! These types refer to each other, so they share a module. Each method of a [`Model`], a [`Tool`], a
//! [`Middleware`] or a backend takes the context. The context in turn holds the run's backend, and the
//! guards of every agent above it, which include their middleware. The implementations of the traits, and
//! the loop that calls them, lie in higher layers.

mod asking;
pub(crate) mod backend;
mod context;
pub(crate) mod guards;
mod metering;
mod middleware;
mod model;
mod on_demand;
mod registry;
pub(crate) mod schema;
pub(crate) mod slips;
mod tool;
pub(crate) mod trace;

pub use self::{
    context::Context,
    middleware::{Middleware, NextModel, NextTool},
    model::{Model, ModelInfo},
    tool::Tool,
};
pub(crate) use self::{
    context::StateLocation,
    middleware::{APPROVALS_MIDDLEWARE, Guard},
    registry::{Entry, NAME_BYTES, Registry, check_name, is_name_character},
    tool::{EXECUTE, Output, PYTHON, RESULT_CHARS, object_schema, runs_code, text_output},
};
