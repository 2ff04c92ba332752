//! The providers that `provider:model` can name.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    Chat,
    Responses,
    Messages,
}

impl Dialect {
    pub(super) fn path(self) -> &'static str {
        match self {
            Self::Chat => "/chat/completions",
            Self::Responses => "/responses",
            Self::Messages => "/v1/messages",
        }
    }

    /// The fields of a request that no parameter may replace.
    pub(super) fn own_fields(self) -> &'static [&'static str] {
        match self {
            Self::Chat => &["model", "messages", "tools", "stream", "stream_options"],
            Self::Responses => &["model", "input", "instructions", "tools", "stream", "previous_response_id"],
            Self::Messages => &["model", "messages", "system", "tools", "stream"],
        }
    }
}

#[derive(Debug)]
pub(super) struct Provider {
    pub(super) name: &'static str,
    pub(super) dialect: Dialect,
    pub(super) url: &'static str,
    /// The start of its variables' names, which end in `_API_KEY` and `_BASE_URL`.
    pub(super) variables: &'static str,
}

const fn provider(
    name: &'static str,
    dialect: Dialect,
    variables: &'static str,
    url: &'static str,
) -> Provider {
    Provider { name, dialect, url, variables }
}

pub(super) const PROVIDERS: [Provider; 10] = [
    provider("openai", Dialect::Responses, "OPENAI", "https://api.openai.com/v1"),
    provider("openai-chat", Dialect::Chat, "OPENAI", "https://api.openai.com/v1"),
    provider("anthropic", Dialect::Messages, "ANTHROPIC", "https://api.anthropic.com"),
    provider("deepseek", Dialect::Chat, "DEEPSEEK", "https://api.deepseek.com"),
    provider("qwen", Dialect::Chat, "DASHSCOPE", "https://dashscope.aliyuncs.com/compatible-mode/v1"),
    provider("siliconflow", Dialect::Chat, "SILICONFLOW", "https://api.siliconflow.cn/v1"),
    provider("ollama", Dialect::Chat, "OLLAMA", "http://localhost:11434/v1"),
    provider("vllm", Dialect::Chat, "VLLM", "http://localhost:8000/v1"),
    provider("openrouter", Dialect::Chat, "OPENROUTER", "https://openrouter.ai/api/v1"),
    provider("gemini", Dialect::Chat, "GEMINI", "https://generativelanguage.googleapis.com/v1beta/openai"),
];
