//! The rules that providers' servers hold a request to, from their SDKs and their documentation. Every scripted server
//! applies them, so a test fails if the agent sends what a real one would refuse.

use std::collections::HashSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

type Checked = Result<(), String>;

const CHAT_FIELDS: &str = "messages model audio frequency_penalty logit_bias logprobs max_completion_tokens max_tokens \
    metadata modalities n parallel_tool_calls prediction presence_penalty prompt_cache_key reasoning_effort \
    response_format seed service_tier stop store stream stream_options temperature tool_choice tools top_logprobs top_p \
    user verbosity";
const RESPONSES_FIELDS: &str = "include input instructions max_output_tokens max_tool_calls metadata model \
    parallel_tool_calls prompt_cache_key reasoning service_tier store stream stream_options temperature text tool_choice \
    tools top_logprobs top_p truncation user";
const MESSAGES_FIELDS: &str = "max_tokens messages model cache_control metadata output_config service_tier \
    stop_sequences stream system temperature thinking tool_choice tools top_k top_p";

fn require(holds: bool, rule: impl std::fmt::Display) -> Checked {
    if holds { Ok(()) } else { Err(rule.to_string()) }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn is_plain(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
}

/// Returns the first rule of `provider` that the request breaks.
pub(crate) fn check(provider: &str, body: &Value) -> Checked {
    let known_fields = match provider {
        "openai" => RESPONSES_FIELDS,
        "anthropic" => MESSAGES_FIELDS,
        "openai-chat" => CHAT_FIELDS,
        // The others have fields of their own, and ignore the rest.
        _ => "",
    };
    for name in body.as_object().unwrap().keys().filter(|_| !known_fields.is_empty()) {
        require(
            known_fields.split(' ').any(|known| known == name),
            format_args!("unknown parameter {name}"),
        )?;
    }
    let most_bytes = if provider == "gemini" { 20 << 20 } else { 32 << 20 };
    require(body.to_string().len() <= most_bytes, "the request is too large")?;
    require(body["model"].is_string(), "there must be a model")?;
    require(body.get("tools").is_none_or(|tools| !list(tools).is_empty()), "tools cannot be empty")?;
    let mut names = HashSet::new();
    for tool in list(&body["tools"]) {
        let tool = tool.get("function").unwrap_or(tool);
        let name = text(&tool["name"]);
        require(
            is_plain(name) && name.len() <= 64 && names.insert(name),
            format_args!("{name:?} cannot name a tool"),
        )?;
        tool_schema(tool.get("input_schema").unwrap_or(&tool["parameters"]))?;
    }
    match provider {
        "openai" => responses(body),
        "anthropic" => messages(body),
        _ => chat(provider, body),
    }
}

fn tool_schema(schema: &Value) -> Checked {
    require(schema["type"] == "object", "a tool's schema must be an object")?;
    for keyword in ["oneOf", "anyOf", "allOf", "enum", "not"] {
        require(
            schema.get(keyword).is_none(),
            format_args!("a tool's schema cannot have {keyword} at the top"),
        )?;
    }
    patterns(schema)
}

fn patterns(value: &Value) -> Checked {
    require(!text(&value["pattern"]).contains("\\p{"), "a pattern is not a regular expression")?;
    value.as_object().into_iter().flat_map(|fields| fields.values()).chain(list(value)).try_for_each(patterns)
}

fn image(media_type: &str, data: &str, most_bytes: usize) -> Checked {
    require(data.len() <= most_bytes, "an image is too large")?;
    let bytes = BASE64_STANDARD.decode(data).map_err(|_| "an image is not base64")?;
    let start: &[u8] = match media_type {
        "image/png" => b"\x89PNG",
        "image/jpeg" => b"\xff\xd8\xff",
        "image/gif" => b"GIF8",
        "image/webp" => b"RIFF",
        other => return Err(format!("{other} is no type of image")),
    };
    require(bytes.starts_with(start), "an image does not match its type")
}

fn image_url(url: &Value) -> Checked {
    let parts = text(url).strip_prefix("data:").and_then(|rest| rest.split_once(";base64,"));
    parts.map_or(Err("an image's URL is malformed".into()), |(media_type, data)| {
        image(media_type, data, 20 << 20)
    })
}

fn arguments(value: &Value) -> Checked {
    require(
        serde_json::from_str::<Value>(text(value)).is_ok_and(|parsed| parsed.is_object()),
        "arguments must be a JSON object",
    )
}

fn chat(provider: &str, body: &Value) -> Checked {
    let all = list(&body["messages"]);
    require(!all.is_empty(), "there must be a message")?;
    require(body.to_string().matches("\"cache_control\"").count() <= 4, "over 4 cache marks")?;
    let mut open = Vec::new();
    for (index, message) in all.iter().enumerate() {
        let role = text(&message["role"]);
        require(role == "tool" || open.is_empty(), "every call needs a result before the next message")?;
        require(role != "system" || index == 0, "a system message must be the first")?;
        for part in list(&message["content"]).iter().filter(|part| part["type"] == "image_url") {
            require(role == "user", "only a user's message can have an image")?;
            image_url(&part["image_url"]["url"])?;
        }
        let calls = list(&message["tool_calls"]);
        require(!message["content"].is_null() || !calls.is_empty(), "a message needs content or calls")?;
        for call in calls {
            require(is_plain(text(&call["function"]["name"])), "a call's name must be plain")?;
            require(
                !text(&call["id"]).is_empty() && !open.contains(&&call["id"]),
                "a call needs an id of its own",
            )?;
            arguments(&call["function"]["arguments"])?;
            open.push(&call["id"]);
        }
        if let Some(first) = calls.first() {
            require(
                provider != "gemini" || first["extra_content"].is_object(),
                "a call lacks its thought_signature",
            )?;
            require(
                provider != "deepseek" || message["reasoning_content"].is_string(),
                "reasoning_content must be passed back",
            )?;
        }
        if role == "tool" {
            let call = open
                .iter()
                .position(|id| **id == message["tool_call_id"])
                .ok_or("a result answers no call")?;
            open.remove(call);
        }
    }
    require(open.is_empty(), "every call needs a result")
}

fn responses(body: &Value) -> Checked {
    let all = list(&body["input"]);
    require(!all.is_empty(), "there must be input")?;
    require(
        !text(&body["model"]).starts_with("gpt-4") || body["include"].is_null(),
        "this model has no encrypted content",
    )?;
    let mut open = Vec::new();
    for (index, item) in all.iter().enumerate() {
        for part in list(&item["content"])
            .iter()
            .chain(list(&item["output"]))
            .filter(|part| part["type"] == "input_image")
        {
            image_url(&part["image_url"])?;
        }
        match text(&item["type"]) {
            "reasoning" => {
                require(
                    item["encrypted_content"].is_string(),
                    "reasoning that is not stored needs its content",
                )?;
                let is_followed = all.get(index + 1).is_some_and(|next| next["role"] != "user");
                require(is_followed, "reasoning needs the item that followed it")?;
            }
            "function_call" => {
                require(
                    (1..=64).contains(&text(&item["call_id"]).len()),
                    "a call's id has 1 to 64 characters",
                )?;
                require(is_plain(text(&item["name"])), "a call's name must be plain")?;
                arguments(&item["arguments"])?;
                open.push(&item["call_id"]);
            }
            "function_call_output" => {
                let call =
                    open.iter().position(|id| **id == item["call_id"]).ok_or("an output answers no call")?;
                open.remove(call);
            }
            _ => {}
        }
    }
    require(open.is_empty(), "every call needs an output")
}

fn messages(body: &Value) -> Checked {
    let most_tokens = body["max_tokens"].as_u64().ok_or("max_tokens is required")?;
    if let Some(budget) = body["thinking"]["budget_tokens"].as_u64() {
        require(
            (1024..most_tokens).contains(&budget),
            "budget_tokens must be from 1024 to below max_tokens",
        )?;
    }
    require(body.to_string().matches("\"cache_control\"").count() <= 4, "over 4 cache marks")?;
    require(
        list(&body["messages"]).first().is_some_and(|first| first["role"] == "user"),
        "the user must speak first",
    )?;
    let (mut used, mut open) = (HashSet::new(), HashSet::new());
    for message in list(&body["messages"]) {
        let blocks = list(&message["content"]);
        require(!blocks.is_empty(), "a message cannot be empty")?;
        let results = blocks.iter().take_while(|block| block["type"] == "tool_result");
        let answered: HashSet<_> = results.map(|result| text(&result["tool_use_id"])).collect();
        require(
            answered == std::mem::take(&mut open),
            "each call's result must be at the start of the next message",
        )?;
        for block in blocks.iter().chain(blocks.iter().flat_map(|block| list(&block["content"]))) {
            match text(&block["type"]) {
                "text" => require(!text(&block["text"]).trim().is_empty(), "text cannot be blank")?,
                "image" => {
                    image(text(&block["source"]["media_type"]), text(&block["source"]["data"]), 5 << 20)?
                }
                "thinking" => {
                    require(!text(&block["signature"]).is_empty(), "thinking needs its signature")?;
                    require(block["cache_control"].is_null(), "thinking cannot have a cache mark")?;
                }
                "tool_use" => {
                    let id = text(&block["id"]);
                    require(is_plain(id) && used.insert(id), "a call's id must be plain and unique")?;
                    require(block["input"].is_object(), "a call's input must be an object")?;
                    open.insert(id);
                }
                _ => {}
            }
        }
    }
    require(open.is_empty(), "every call needs a result")
}
