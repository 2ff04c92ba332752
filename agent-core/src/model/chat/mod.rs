//! The Chat Completions dialect, as OpenAI and the servers compatible with it speak it.

mod cache_marks;
mod calls;
mod encoded;
mod reply;
mod request;

pub(super) use self::{
    cache_marks::{add_marked_messages, needs_cache_marks},
    encoded::add_messages,
    reply::read,
    request::encode,
};

const DIALECT: &str = "openai-chat";
