//! OpenAI's Responses dialect. Nothing is stored at the provider, so every request has the whole history.

mod reply;
mod request;

pub(super) use self::{reply::read, request::encode};

const DIALECT: &str = "openai-responses";
