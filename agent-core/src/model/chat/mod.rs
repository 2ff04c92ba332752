//! The Chat Completions dialect, as OpenAI and the servers compatible with it speak it.

mod calls;
mod encoded;
mod reply;
mod request;

pub(super) use self::{encoded::add_messages, reply::read, request::encode};

const DIALECT: &str = "openai-chat";
