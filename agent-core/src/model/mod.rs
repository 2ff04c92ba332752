//! Models behind the HTTP APIs of providers.

mod api;
mod chat;
mod embeddings;
mod failure;
#[cfg(test)]
pub(crate) mod fuzz;
mod http;
mod messages;
mod provider;
mod recovery;
mod responses;
mod retry;
mod settings;
mod window;
mod wire;

pub use self::{api::ApiModel, embeddings::ApiEmbedder, settings::ApiModelBuilder};
pub(crate) use self::{
    http::{header_map, http_client},
    messages::{can_enforce, strip_thinking},
};
