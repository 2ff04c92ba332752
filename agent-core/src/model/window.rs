//! Asks a server how many tokens its model can hold, where the server tells.

use std::time::Duration;

use serde_json::{Value, json};

use super::{http::Endpoint, provider::Dialect, settings::Settings, wire::items};

const ANSWER_TIME: Duration = Duration::from_secs(5);
const LOAD_TIME: Duration = Duration::from_mins(5);
/// A smaller number is not a window that an agent could work in, and so is some other figure.
const SMALLEST: u64 = 1024;

/// What a server has told of its model.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Told {
    pub(super) context_window: Option<u64>,
    pub(super) max_output_tokens: Option<u64>,
}

/// Returns `None` if the server gave no answer, so that it is asked again later.
pub(super) async fn ask(settings: &Settings, endpoint: &Endpoint) -> Option<Told> {
    let Settings { provider, name, is_official, .. } = settings;
    let get = async |path: &str| endpoint.look_up(path, None, ANSWER_TIME).await;
    let (window, max_output_tokens) = match (provider.dialect, provider.name) {
        (Dialect::Messages, _) if !name.contains(['/', '?', '#']) => {
            let model = get(&format!("models/{name}")).await?;
            (model["max_input_tokens"].as_u64(), model["max_tokens"].as_u64())
        }
        (_, "ollama") => {
            // The window is a setting of the server, which shows only once the model is loaded. This loads it.
            endpoint
                .look_up("../api/generate", Some(json!({"model": name, "stream": false})), LOAD_TIME)
                .await?;
            let loaded = get("../api/ps").await?;
            let is_it = |model: &&Value| model["name"] == *name || model["name"] == format!("{name}:latest");
            (items(&loaded["models"]).find(is_it).and_then(|model| model["context_length"].as_u64()), None)
        }
        (Dialect::Messages, _) => (None, None),
        (_, provider) if *is_official && provider != "openrouter" => (None, None),
        _ => {
            let listed = get("models").await?;
            let only = items(&listed["data"]).next().filter(|_| listed["data"][1].is_null());
            let model =
                items(&listed["data"]).find(|model| model["id"] == *name).or(only).unwrap_or(&Value::Null);
            let window = match model["owned_by"].as_str() {
                Some("llamacpp") => get("../props").await?["default_generation_settings"]["n_ctx"].as_u64(),
                _ => ["max_model_len", "context_length", "context_window"]
                    .iter()
                    .find_map(|field| model[field].as_u64()),
            };
            (window, None)
        }
    };
    let usable = |tokens: Option<u64>| tokens.filter(|&tokens| tokens >= SMALLEST);
    Some(Told { context_window: usable(window), max_output_tokens: usable(max_output_tokens) })
}
